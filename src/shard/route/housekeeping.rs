//! When a shard enters its own partition for housekeeping, and what it does if that is taken.
//!
//! Timed work, such as expiry, is the owner's. But when memory is short and another partition is the
//! one to free some, a shard does that itself, and so never depends on that partition's owner.

use std::sync::Arc;

use super::router::Router;
use super::visitor::Attempt;
use crate::shard::context::Context;
use crate::store::{Pool, Store, WorkLeft};

/// How often a busy shard looks for housekeeping while memory is not short.
const INTERVAL_MICROS: u64 = 1_000;
const RETRY_MICROS: u64 = 200;
/// An owner that has been kept out for this long reserves its partition, so that it cannot starve.
const KEPT_OUT_MICROS_MAX: u64 = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Done,
    HasMore,
    /// Memory is short, and the partition that could free some is taken or waits for flash.
    Waiting,
    KeptOut {
        since: u64,
    },
}

pub struct Housekeeping {
    shard: usize,
    pool: Arc<Pool>,
    state: State,
    due_at: u64,
}

impl Housekeeping {
    pub fn new(shard: usize, pool: &Arc<Pool>) -> Self {
        Self { shard, pool: Arc::clone(pool), state: State::Done, due_at: 0 }
    }

    pub fn make_due(&mut self) {
        self.due_at = 0;
    }

    #[inline]
    pub fn is_due(&self, now_micros: u64) -> bool {
        self.state != State::Done || now_micros >= self.due_at || !self.pool.budget.has_room(0)
    }

    /// Runs `other_work` and a slice of housekeeping in the shard's own partition, unless that is taken.
    pub fn run(
        &mut self,
        router: &mut Router,
        cx: &mut Context,
        other_work: impl FnOnce(&mut Store, &mut Context),
    ) {
        let since = if let State::KeptOut { since } = self.state { since } else { cx.now.micros };
        let attempt =
            if cx.now.micros < since + KEPT_OUT_MICROS_MAX { Attempt::First } else { Attempt::Reserving };
        let work_left = router.visit(self.shard, attempt, cx, |store, cx| {
            other_work(store, cx);
            store.keep_house(&mut cx.counters)
        });
        self.due_at = cx.now.micros + INTERVAL_MICROS;
        self.state = match work_left {
            None => State::KeptOut { since },
            Some(WorkLeft::None) => State::Done,
            Some(WorkLeft::More) => State::HasMore,
            Some(WorkLeft::Waiting) => State::Waiting,
            Some(WorkLeft::Elsewhere(partition)) => {
                match router
                    .visit(partition, Attempt::Spinning, cx, |store, cx| store.keep_house(&mut cx.counters))
                {
                    Some(WorkLeft::None | WorkLeft::More) => State::HasMore,
                    Some(WorkLeft::Elsewhere(_) | WorkLeft::Waiting) | None => State::Waiting,
                }
            }
        };
    }

    /// Runs `work` in the shard's own partition, waiting for it if need be. For use while not serving.
    pub fn run_patiently<T>(
        &self,
        router: &mut Router,
        cx: &mut Context,
        work: impl FnOnce(&mut Store, &mut Context) -> T,
    ) -> T {
        let mut work = Some(work);
        loop {
            let once = |store: &mut _, cx: &mut _| work.take().expect("it runs once")(store, cx);
            match router.visit(self.shard, Attempt::Reserving, cx, once) {
                Some(result) => return result,
                None => std::thread::yield_now(),
            }
        }
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.state == State::HasMore
    }

    #[inline]
    pub fn is_kept_out(&self) -> bool {
        matches!(self.state, State::KeptOut { .. })
    }

    pub fn sleep_micros_max(&self) -> u64 {
        if self.state == State::Done { u64::MAX } else { RETRY_MICROS }
    }
}
