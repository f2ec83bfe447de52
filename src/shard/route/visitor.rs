//! A thread's stay in the partitions: one at a time, and leaving none with work undone.

use std::hint;

use super::partitions::Partitions;
use super::round;
use crate::base::counters::Event;
use crate::shard::context::Context;
use crate::store::Store;
use crate::sys::latch::Guard;
use crate::sys::preemption;

/// A few microseconds: enough for a holder that is running to finish its requests.
const SPINS_MAX: u32 = 48;
const NOWHERE: usize = usize::MAX;

/// How hard to try for a latch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Once,
    Spinning,
    /// Once, even if it is reserved for its owner.
    First,
    /// The same, and reserving it on failure. Only for its owner.
    Reserving,
}

pub struct Visitor<'a> {
    partitions: &'a Partitions,
    /// Partitions whose channel got a batch just as this thread left them.
    to_revisit: &'a mut Vec<usize>,
    guard: Option<Guard<'a, Store>>,
    partition: usize,
    has_written: bool,
}

impl<'a> Visitor<'a> {
    #[inline(always)]
    pub fn new(partitions: &'a Partitions, to_revisit: &'a mut Vec<usize>) -> Self {
        Self { partitions, to_revisit, guard: None, partition: NOWHERE, has_written: false }
    }

    #[inline(always)]
    pub fn is_in(&self, partition: usize) -> bool {
        self.partition == partition
    }

    /// Leaves the last partition, and says whether it got into this one.
    #[inline(always)]
    pub fn enter(&mut self, partition: usize, attempt: Attempt, cx: &mut Context) -> bool {
        self.leave(cx);
        let latch = self.partitions.latch(partition);
        self.guard = match attempt {
            Attempt::Once => latch.try_enter(),
            Attempt::Spinning => latch.try_enter().or_else(|| spin(self.partitions, partition)),
            Attempt::First | Attempt::Reserving => latch.try_enter_first(attempt == Attempt::Reserving),
        };
        if self.guard.is_some() {
            self.partition = partition;
            preemption::point();
        }
        self.guard.is_some()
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
    pub fn store(&mut self) -> &mut Store {
        self.guard.as_mut().expect("it has entered a partition")
    }

    #[inline(always)]
    pub fn note_write(&mut self, is_write: bool) {
        self.has_written |= is_write;
    }

    /// Enters, runs `work` and leaves. `None` if the partition is taken.
    #[inline]
    pub fn run<T>(
        &mut self,
        partition: usize,
        attempt: Attempt,
        cx: &mut Context,
        work: impl FnOnce(&mut Store, &mut Context) -> T,
    ) -> Option<T> {
        self.enter(partition, attempt, cx).then(|| {
            self.synchronize(cx);
            let result = work(self.store(), cx);
            self.note_write(true);
            self.leave(cx);
            result
        })
    }

    /// It must be called before the visitor is dropped.
    #[inline(always)]
    pub fn leave(&mut self, cx: &mut Context) {
        let Some(mut guard) = self.guard.take() else { return };
        preemption::point();
        if guard.take_mail() {
            run_channel(self.partitions, self.partition, &mut guard, cx);
            self.has_written = true;
        }
        if self.has_written {
            self.has_written = false;
            guard.publish_changes();
        }
        preemption::point();
        let duties = guard.release();
        if duties.has_mail || duties.wakes_owner {
            hint::cold_path();
            self.to_revisit.extend(duties.has_mail.then_some(self.partition));
            cx.to_nudge.extend(duties.wakes_owner.then_some(self.partition));
        }
        self.partition = NOWHERE;
        preemption::point();
    }
}

#[cold]
fn spin(partitions: &Partitions, partition: usize) -> Option<Guard<'_, Store>> {
    let latch = partitions.latch(partition);
    (0..SPINS_MAX).find_map(|_| {
        hint::spin_loop();
        latch.looks_free().then(|| latch.try_enter())?
    })
}

/// Runs the batches that have come so far. Later ones wait for the next holder, which bounds a stay.
#[cold]
fn run_channel(partitions: &Partitions, partition: usize, store: &mut Store, cx: &mut Context) {
    for mut batch in partitions.collect(partition) {
        // A batch may be younger than this thread's reading of the clock.
        store.set_time(cx.now.later(batch.time));
        cx.with_room(|cx, room| _ = round::run_all(&mut batch.rounds, store, cx, room));
        (batch.time, cx.now) = (store.now(), store.now());
        cx.counters.count(Event::BatchSent);
        cx.to_nudge.push(batch.origin);
        partitions.send_back(batch);
        preemption::point();
    }
}
