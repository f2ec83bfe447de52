//! When a shard compresses the cold values of its own partition: in idle turns, and for a bounded share of
//! the time while it is busy.

use std::sync::Arc;

use super::context::Context;
use super::route::OwnPartition;
use super::shared::Shared;
use crate::base::counters::Event;
use crate::store::{self, Compressor, Effort, Pool};
use crate::transfer::warming::FillState;

/// A busy shard spends one part in this many of its time on it, and no more than so much in one turn.
const BUSY_PART: u64 = 4;
const TURN_NANOS_MAX: i64 = 500_000;
/// What a turn without requests spends, for which the next request may wait.
const IDLE_TURN_NANOS: i64 = 30_000;
/// About what a slice of the scan takes.
const SLICE_NANOS: u64 = 3_000;
/// How often a shard that has caught up looks for more while it is awake, and how soon it wakes for that.
const INTERVAL_MICROS: u64 = 1_000;
const POLL_MICROS: u64 = 10_000;
const RETRY_MICROS: u64 = 200;
/// Its buffers are freed after this long without work.
const IDLE_SECONDS: u32 = 10;

pub struct Compression {
    compressor: Compressor,
    pool: Arc<Pool>,
    has_more: bool,
    /// The partition or the dictionaries were taken.
    is_waiting: bool,
    has_batch_to_put_back: bool,
    is_short: bool,
    is_urgent: bool,
    /// What it may still spend while busy, as of `ran_at`.
    credit_nanos: i64,
    ran_at: u64,
    due_at: u64,
    /// The shard's count of requests at that time.
    requests: u64,
    /// Until then no writer wakes this shard, so it must look by itself.
    polls_until: u64,
    worked_at: u32,
}

impl Compression {
    /// `None` if compression is off.
    pub fn new(shard: usize, shared: &Shared) -> Option<Box<Self>> {
        Some(Box::new(Self {
            compressor: Compressor::new(shared.dictionaries.as_ref()?, shard),
            pool: Arc::clone(&shared.pool),
            has_more: false,
            is_waiting: false,
            has_batch_to_put_back: false,
            is_short: false,
            is_urgent: false,
            credit_nanos: 0,
            ran_at: 0,
            due_at: 0,
            requests: 0,
            polls_until: 0,
            worked_at: 0,
        }))
    }

    #[inline]
    pub fn is_due(&self, now_micros: u64) -> bool {
        now_micros >= self.due_at
    }

    #[inline(never)]
    pub fn run(&mut self, partition: &mut OwnPartition, shared: &Shared, cx: &mut Context) {
        let elapsed_nanos =
            (cx.now.micros - std::mem::replace(&mut self.ran_at, cx.now.micros)).min(1_000_000) * 1_000;
        let requests = cx.counters.in_class(Event::Request, 0);
        let is_busy = std::mem::replace(&mut self.requests, requests) != requests;
        // Replies wait for what this turn does, so it takes a share only once idle turns have failed to come.
        let credit_max = if is_busy && self.has_more { TURN_NANOS_MAX } else { 0 };
        self.credit_nanos = credit_max.min(self.credit_nanos + (elapsed_nanos / BUSY_PART) as i64);
        let was_short = std::mem::replace(&mut self.is_short, store::needs_compression(&self.pool));
        let is_filling =
            || self.pool.backlog.expects_excess() || shared.warming.fill_state() == FillState::Copying;
        self.is_urgent = self.is_short && is_filling();
        let (effort, allowed_nanos) = match (self.is_urgent, is_busy) {
            (true, true) => (Effort::Urgent, self.credit_nanos),
            (true, false) => (Effort::Urgent, TURN_NANOS_MAX),
            (false, true) => (Effort::Busy, self.credit_nanos),
            (false, false) => (Effort::Idle, IDLE_TURN_NANOS),
        };
        let mut spent_nanos = 0;
        (self.has_more, self.is_waiting) = (self.is_short, false);
        while self.has_more && spent_nanos < allowed_nanos {
            let Some(nanos) = self.run_batch(partition, effort, cx) else {
                self.is_waiting = true;
                break;
            };
            spent_nanos += nanos as i64;
            partition.let_others_in(cx);
        }
        self.credit_nanos -= if is_busy { spent_nanos } else { 0 };
        self.due_at = if self.has_more || self.is_urgent { 0 } else { cx.now.micros + INTERVAL_MICROS };
        if self.is_urgent && !self.has_more {
            self.compressor.hurry();
        }
        if self.is_short || was_short {
            self.compressor.publish(self.is_short.then_some(self.has_more));
        }
    }

    /// Returns about how long it took, or `None` if the partition or the dictionaries are taken.
    fn run_batch(&mut self, partition: &mut OwnPartition, effort: Effort, cx: &mut Context) -> Option<u64> {
        self.put_back(partition, cx)?;
        let batch = self.compressor.start_batch(self.pool.flushes.read(cx.now.seconds).generation())?;
        let Some(polls_until) =
            partition.visit(cx, |store, _| store.compression().copy_out(batch, effort))?
        else {
            self.has_more = false;
            return Some(0);
        };
        (self.polls_until, self.worked_at) = (polls_until, cx.now.seconds);
        let nanos = self.compressor.compress(&mut cx.counters);
        self.has_batch_to_put_back = nanos > 0;
        self.put_back(partition, cx);
        Some(SLICE_NANOS + nanos)
    }

    fn put_back(&mut self, partition: &mut OwnPartition, cx: &mut Context) -> Option<()> {
        if self.has_batch_to_put_back {
            partition.visit(cx, |store, cx| {
                store.compression().put_back(self.compressor.batch(), &mut cx.counters)
            })?;
            self.has_batch_to_put_back = false;
        }
        Some(())
    }

    /// Call it once a second.
    pub fn age(&mut self, cx: &Context) {
        let (second, flushes) = (cx.now.seconds, &self.pool.flushes);
        self.compressor.age(
            flushes.read(second).generation(),
            second,
            second >= self.worked_at + IDLE_SECONDS,
            &cx.counters,
        );
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_more && !self.is_waiting
    }

    #[inline]
    pub fn sleep_micros_max(&self, now_micros: u64) -> u64 {
        if !self.is_short && now_micros >= self.polls_until {
            return u64::MAX;
        }
        // A writer may have woken it in a turn in which it did not look.
        let may_have_missed = self.is_short && (now_micros > self.ran_at || self.pool.backlog.is_training());
        if self.is_waiting {
            RETRY_MICROS
        } else if self.is_urgent {
            INTERVAL_MICROS
        } else if now_micros < self.polls_until || may_have_missed {
            POLL_MICROS
        } else {
            u64::MAX
        }
    }
}
