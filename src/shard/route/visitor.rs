//! A thread's stays in the partitions: one at a time, each short, and none leaving work forgotten.

use std::hint;
use std::sync::Arc;

use super::round::{RoundBatch, RoutedPartitions};
use crate::base::counters::Event;
use crate::partition::Stay;
use crate::shard::context::Context;
use crate::shard::expansion::Expansion;
use crate::store::{Chores, Pool, Store};
use crate::sys::preemption;

/// A microsecond or two: enough for a holder that is running to finish its requests.
const SPINS: u32 = 48;
/// Enough for a slice of housekeeping. A holder that runs no request in this time seems stalled.
const PATIENT_SPINS: u32 = 8 * SPINS;
const PATIENT_PERIODS: u32 = 4;
/// What a stay runs of parked rounds, its own or those in the channel.
pub const STAY_REQUESTS_MAX: usize = 16;

/// A partition's score rises when a first try finds it taken, and falls when one finds it free.
const CONTENDED_SCORE: u8 = 8;
const SCORE_MAX: u8 = 32;
const NOWHERE: usize = usize::MAX;

/// How hard to try for a latch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Once,
    Spinning,
    /// Until its holder seems stalled.
    Patient,
    /// Once, even if it is reserved for its owner.
    First,
    /// The same, and reserving it on failure. Only for its owner.
    Reserving,
}

/// What a thread keeps between its visits.
pub struct VisitorState {
    /// Partitions whose channel had mail as this thread left them.
    pub to_revisit: Vec<usize>,
    /// By partition.
    scores: Box<[u8]>,
    chores: Chores,
}

impl VisitorState {
    pub fn new(partitions: usize) -> Self {
        Self { to_revisit: Vec::new(), scores: vec![0; partitions].into(), chores: Chores::default() }
    }
}

pub struct Visitor<'a> {
    partitions: &'a RoutedPartitions,
    state: &'a mut VisitorState,
    stay: Option<Stay<'a, RoundBatch>>,
    partition: usize,
    has_written: bool,
}

impl<'a> Visitor<'a> {
    #[inline(always)]
    pub fn new(partitions: &'a RoutedPartitions, state: &'a mut VisitorState) -> Self {
        Self { partitions, state, stay: None, partition: NOWHERE, has_written: false }
    }

    #[inline(always)]
    pub fn partitions(&self) -> &'a RoutedPartitions {
        self.partitions
    }

    #[inline(always)]
    pub fn is_in(&self, partition: usize) -> bool {
        self.partition == partition
    }

    /// Whether this thread has lately found it taken more often than free.
    #[inline(always)]
    pub fn is_contended(&self, partition: usize) -> bool {
        self.state.scores[partition] >= CONTENDED_SCORE
    }

    /// Leaves the last partition, and says whether it got into this one.
    #[inline(always)]
    pub fn enter(&mut self, number: usize, attempt: Attempt, cx: &mut Context) -> bool {
        self.leave(cx);
        let partition = self.partitions.get(number);
        self.stay = match attempt {
            Attempt::Once => partition.try_enter(),
            Attempt::First | Attempt::Reserving => partition.try_enter_first(attempt == Attempt::Reserving),
            Attempt::Spinning | Attempt::Patient => {
                let (stay, score) = (partition.try_enter(), &mut self.state.scores[number]);
                *score = if stay.is_some() { score.saturating_sub(1) } else { SCORE_MAX.min(*score + 1) };
                let (spins, periods) =
                    if attempt == Attempt::Patient { (PATIENT_SPINS, PATIENT_PERIODS) } else { (SPINS, 1) };
                stay.or_else(|| partition.spin(spins, periods))
            }
        };
        if self.stay.is_some() {
            self.partition = number;
            preemption::point();
        }
        self.stay.is_some()
    }

    /// Brings the partition's clock and this thread's together. Call it before running anything there.
    #[inline(always)]
    pub fn synchronize(&mut self, cx: &mut Context) {
        let store = self.store();
        store.set_time(cx.now);
        // Having seen an item expire here, this thread must not find one of the same age alive elsewhere.
        if store.now().seconds > cx.now.seconds {
            cx.now = store.now();
        }
    }

    #[inline(always)]
    pub fn store(&mut self) -> &mut Stay<'a, RoundBatch> {
        self.stay.as_mut().expect("it has entered a partition")
    }

    /// Call it after a request that may have written. It leaves if that has done housekeeping.
    #[inline(always)]
    pub fn note_write(&mut self, cx: &mut Context) {
        self.has_written = true;
        if self.store().has_done_slice() {
            hint::cold_path();
            self.leave(cx);
        }
    }

    /// Enters, runs `work` and leaves. `None` if the partition is taken.
    #[inline]
    pub fn run<T>(
        &mut self,
        partition: usize,
        attempt: Attempt,
        cx: &mut Context,
        work: impl FnOnce(&mut Stay<RoundBatch>, &mut Context) -> T,
    ) -> Option<T> {
        self.enter(partition, attempt, cx).then(|| {
            self.synchronize(cx);
            let result = work(self.store(), cx);
            self.has_written = true;
            self.leave(cx);
            result
        })
    }

    /// Leaves, expands the value of a read, and lets `reply` render it. A value that is read often is then made
    /// plain, unless its partition is taken.
    #[inline(never)]
    pub fn finish_read(
        &mut self,
        partition: usize,
        mut expansion: Box<Expansion>,
        cx: &mut Context,
        reply: impl FnOnce(&Expansion, &Arc<Pool>),
    ) {
        self.leave(cx);
        cx.expansions.expand(expansion.value_mut(), (self.partitions.pool(), cx.now), &mut cx.counters);
        reply(&expansion, self.partitions.pool());
        if expansion.is_worth_restoring() {
            self.run(partition, Attempt::Once, cx, |stay, cx| expansion.restore(stay, &mut cx.counters));
        }
        cx.expansions.end(expansion);
    }

    /// It must be called before the visitor is dropped.
    #[inline(always)]
    pub fn leave(&mut self, cx: &mut Context) {
        let Some(mut stay) = self.stay.take() else { return };
        preemption::point();
        if stay.has_mail() {
            run_channel(self.partitions, &mut stay, cx);
            self.has_written = true;
        }
        let has_chores = self.has_written && end_writes(&mut stay, &mut self.state.chores);
        preemption::point();
        let pending = stay.release();
        if pending.has_mail || pending.wakes_owner {
            hint::cold_path();
            self.state.to_revisit.extend(pending.has_mail.then_some(self.partition));
            cx.to_nudge.extend(pending.wakes_owner.then_some(self.partition));
        }
        let partition = std::mem::replace(&mut self.partition, NOWHERE);
        self.has_written = false;
        preemption::point();
        if has_chores && self.state.chores.run(self.partitions.pool()) {
            cx.to_nudge.push(partition);
        }
    }
}

#[inline(never)]
fn end_writes(store: &mut Store, chores: &mut Chores) -> bool {
    store.housekeeping().end_writes(chores)
}

/// Runs a few of the requests in the channel. The rest wait for the next stay.
#[cold]
fn run_channel(partitions: &RoutedPartitions, stay: &mut Stay<RoundBatch>, cx: &mut Context) {
    let mut requests_left = STAY_REQUESTS_MAX;
    stay.read_mail(|stay, mut batch| {
        // A batch may be younger than this thread's reading of the clock.
        stay.set_time(cx.now.later(batch.time));
        cx.with_room(|cx, room| batch.run(stay, &mut requests_left, cx, room));
        (batch.time, cx.now) = (stay.now(), stay.now());
        if !batch.has_run() {
            return Some(batch);
        }
        cx.counters.count(Event::BatchSent);
        cx.to_nudge.push(batch.origin);
        partitions.send_back(batch.origin, batch);
        preemption::point();
        None
    });
}
