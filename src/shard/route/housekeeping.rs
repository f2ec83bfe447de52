//! When a shard enters its own partition for housekeeping, and what it does if that is taken.
//!
//! Timed work, such as expiry, is the owner's. But when memory is short and another partition is the
//! one to free some, a shard does that itself, and so never depends on that partition's owner.

use std::sync::Arc;
use std::{hint, mem};

use super::router::Router;
use super::visitor::Attempt;
use crate::base::counters::Event;
use crate::shard::context::Context;
use crate::store::{Pool, Store, WorkLeft};

/// How often a busy shard looks for housekeeping while memory is not short.
const INTERVAL_MICROS: u64 = 1_000;
const RETRY_MICROS: u64 = 200;
/// An owner that has been kept out for this long reserves its partition, so that it cannot starve.
const KEPT_OUT_MICROS_MAX: u64 = 10_000;
/// A few tenths of a millisecond, for which the shard's connections wait.
pub const SLICES_PER_TURN: usize = 48;
/// Replies and new requests wait for a turn's housekeeping. So it does this little, and one slice more for
/// each so many bytes received, which keeps it ahead of the writes.
const SLICES_MIN: usize = 2;
const INPUT_BYTES_PER_SLICE: u64 = 512;
/// Between two slices: long enough for a thread that spins on another core to get in.
const PAUSE_SPINS: u32 = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
enum HousekeepingState {
    Done,
    HasMore,
    /// Memory is short, and the partition that could free some is taken or waits for spills.
    Waiting,
}

pub struct Housekeeping {
    shard: usize,
    pool: Arc<Pool>,
    state: HousekeepingState,
    kept_out_since: Option<u64>,
    due_at: u64,
    /// As counted at the last slices.
    bytes_read: u64,
}

/// A shard's way into its own partition, for one short piece of work at a time.
pub struct OwnPartition<'a> {
    housekeeping: &'a mut Housekeeping,
    router: &'a mut Router,
}

impl OwnPartition<'_> {
    /// `None` if the partition is taken. The shard then tries again in a later turn.
    pub fn visit<T>(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut Store, &mut Context) -> T,
    ) -> Option<T> {
        let Housekeeping { shard, kept_out_since, .. } = self.housekeeping;
        let attempts = match *kept_out_since {
            None => &[Attempt::First, Attempt::Patient][..],
            Some(since) if cx.now.micros < since + KEPT_OUT_MICROS_MAX => &[Attempt::First],
            Some(_) => &[Attempt::Reserving],
        };
        let mut work = Some(work);
        let result = attempts.iter().find_map(|&attempt| {
            self.router.visit(*shard, attempt, cx, |store, cx| work.take().expect("it runs once")(store, cx))
        });
        *kept_out_since = kept_out_since.or(Some(cx.now.micros)).filter(|_| result.is_none());
        result
    }

    /// The requests that have run inside it since the last call.
    pub fn take_requests(&mut self) -> u64 {
        self.router.take_partition_requests()
    }

    /// Call it between two visits.
    pub fn let_others_in(&mut self, cx: &mut Context) {
        self.router.revisit(cx);
        if self.housekeeping.pool.budget.partitions() > 1 {
            (0..PAUSE_SPINS).for_each(|_| hint::spin_loop());
        }
    }

    /// Does some slices of housekeeping, here or wherever memory is to be freed.
    pub fn run_slices(&mut self, cx: &mut Context) {
        let run_slice =
            |store: &mut Store, cx: &mut Context| store.housekeeping().run_slice(&mut cx.counters);
        let (mut elsewhere, mut state) = (None, HousekeepingState::HasMore);
        let bytes_read = cx.counters.in_class(Event::BytesRead, 0);
        let input_bytes =
            bytes_read.saturating_sub(mem::replace(&mut self.housekeeping.bytes_read, bytes_read));
        let earned = SLICES_MIN + (input_bytes / INPUT_BYTES_PER_SLICE) as usize;
        let is_starved = self.housekeeping.pool.budget.is_starved();
        for _ in 0..if is_starved { SLICES_PER_TURN } else { earned.min(SLICES_PER_TURN) } {
            self.housekeeping.pool.update_curve();
            let work_left = match elsewhere {
                None => self.visit(cx, run_slice),
                Some(partition) => self.router.visit(partition, Attempt::Spinning, cx, run_slice),
            };
            match (work_left, elsewhere) {
                (Some(WorkLeft::More), None) => {}
                // Once there is room, the rest is its owner's.
                (Some(WorkLeft::More), Some(_)) if !self.housekeeping.pool.budget.has_room(0) => {}
                (Some(WorkLeft::More | WorkLeft::None), Some(_)) => elsewhere = None,
                (Some(WorkLeft::Elsewhere(partition)), None) => elsewhere = Some(partition),
                (Some(WorkLeft::None), None) => state = HousekeepingState::Done,
                (Some(WorkLeft::Elsewhere(_) | WorkLeft::Waiting) | None, _) => {
                    state = HousekeepingState::Waiting
                }
            }
            if state != HousekeepingState::HasMore {
                break;
            }
            self.let_others_in(cx);
        }
        self.housekeeping.pool.update_curve();
        (self.housekeeping.state, self.housekeeping.due_at) = (state, cx.now.micros + INTERVAL_MICROS);
    }

    /// Runs `work`, waiting for the partition if need be. For use while not serving.
    pub fn visit_patiently<T>(
        &mut self,
        cx: &mut Context,
        work: impl FnOnce(&mut Store, &mut Context) -> T,
    ) -> T {
        let mut work = Some(work);
        loop {
            let once = |store: &mut Store, cx: &mut Context| work.take().expect("it runs once")(store, cx);
            match self.router.visit(self.housekeeping.shard, Attempt::Reserving, cx, once) {
                Some(result) => return result,
                None => std::thread::yield_now(),
            }
        }
    }
}

impl Housekeeping {
    pub fn new(shard: usize, pool: &Arc<Pool>) -> Self {
        Self {
            shard,
            pool: Arc::clone(pool),
            state: HousekeepingState::Done,
            kept_out_since: None,
            due_at: 0,
            bytes_read: 0,
        }
    }

    #[inline]
    pub fn own_partition<'a>(&'a mut self, router: &'a mut Router) -> OwnPartition<'a> {
        OwnPartition { housekeeping: self, router }
    }

    pub fn make_due(&mut self) {
        self.due_at = 0;
    }

    #[inline]
    pub fn is_due(&self, now_micros: u64) -> bool {
        self.state != HousekeepingState::Done || now_micros >= self.due_at || !self.pool.budget.has_room(0)
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.state == HousekeepingState::HasMore
    }

    #[inline]
    pub fn is_kept_out(&self) -> bool {
        self.kept_out_since.is_some()
    }

    pub fn sleep_micros_max(&self) -> u64 {
        if self.state == HousekeepingState::Done && !self.is_kept_out() { u64::MAX } else { RETRY_MICROS }
    }
}
