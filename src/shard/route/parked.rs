//! The rounds that wait for a partition.
//!
//! A sweep goes over those partitions. At each it runs the next requests of every round that waits
//! there, or, if the partition is still taken, posts those rounds to its channel as one batch.

#![allow(clippy::vec_box, reason = "a round moves between lists at each step")]

use std::collections::VecDeque;
use std::mem;

use super::copies::Copies;
use super::partitions::Partitions;
use super::round::{self, Batch, Round};
use super::visitor::{Attempt, Visitor};
use crate::base::counters::Event;
use crate::protocol::reply::{REPLY_BYTES_MAX, ReplyBuffer};
use crate::shard::context::Context;
use crate::shard::output::Output;
use crate::sys::inbox::Letter;

/// What a shard may have parked, as requests and as the bytes that they and their replies should take.
const REQUESTS_MAX: usize = 2048;
const BYTES_MAX: usize = 384 << 10;
/// A sender tries again this often, in case the thread that was to run its batch, or to wake it, has
/// been descheduled outside the partition.
const RETRY_MICROS: u64 = 1_000;
const SPARES_KEPT: usize = 64;

#[derive(Default)]
struct Queue {
    rounds: Vec<Box<Round>>,
    batches_away: u32,
}

pub struct Parked {
    shard: usize,
    always_forwards: bool,
    /// By partition.
    queues: Vec<Queue>,
    /// The partitions that have rounds, so that a sweep's cost does not grow with idle ones.
    due: VecDeque<usize>,
    complete: VecDeque<Box<Round>>,
    /// They need a read from flash. Until they are back they do not count, so they keep no other round out.
    blocked: Vec<Box<Round>>,
    batches_away: usize,
    retry_at: u64,
    requests: usize,
    bytes: usize,
    spare_rounds: Vec<Box<Round>>,
    spare_batches: Vec<Letter<Batch>>,
}

impl Parked {
    pub fn new(shard: usize, partitions: usize, always_forwards: bool) -> Self {
        Self {
            shard,
            always_forwards,
            queues: (0..partitions).map(|_| Queue::default()).collect(),
            due: VecDeque::new(),
            complete: VecDeque::new(),
            blocked: Vec::new(),
            batches_away: 0,
            retry_at: 0,
            requests: 0,
            bytes: 0,
            spare_rounds: Vec::new(),
            spare_batches: Vec::new(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.requests == 0
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.requests >= REQUESTS_MAX || self.bytes >= BYTES_MAX
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.complete.is_empty() || !self.due.is_empty()
    }

    pub fn sleep_micros_max(&self) -> u64 {
        if self.batches_away > 0 && !self.always_forwards { RETRY_MICROS } else { u64::MAX }
    }

    /// `None` if requests for the partition must go through its channel.
    #[inline(always)]
    pub fn attempt_for(&self, partition: usize) -> Option<Attempt> {
        if self.always_forwards && partition != self.shard {
            return None;
        }
        // A holder that has outlasted one spin is probably not running, and is not waited for again.
        let is_slow = |queue: &Queue| !queue.rounds.is_empty() || queue.batches_away > 0;
        Some(if !self.is_empty() && is_slow(&self.queues[partition]) {
            Attempt::Once
        } else {
            Attempt::Spinning
        })
    }

    pub fn new_round(&mut self) -> Box<Round> {
        self.spare_rounds.pop().unwrap_or_default()
    }

    /// Counts a round until its replies are written, wherever it waits.
    pub fn count(&mut self, round: &Round) {
        self.requests += round.steps.len();
        self.bytes += round.weight;
    }

    pub fn park(&mut self, round: Box<Round>) {
        self.count(&round);
        self.enqueue(round.partition(), round);
    }

    fn discount(&mut self, round: &Round) {
        self.requests -= round.steps.len();
        self.bytes -= round.weight;
    }

    pub fn pop_blocked(&mut self) -> Option<Box<Round>> {
        self.blocked.pop()
    }

    fn enqueue(&mut self, partition: usize, round: Box<Round>) {
        let rounds = &mut self.queues[partition].rounds;
        if rounds.is_empty() {
            self.due.push_back(partition);
        }
        rounds.push(round);
    }

    pub fn move_on(
        &mut self,
        rounds: &mut Vec<Box<Round>>,
        copies: &mut Copies,
        cx: &mut Context,
        room: &mut ReplyBuffer,
    ) {
        for mut round in rounds.drain(..) {
            if round.read.is_some() {
                self.discount(&round);
                self.blocked.push(round);
                continue;
            }
            match round.run_locally(copies, cx, room) {
                Some(partition) => self.enqueue(partition, round),
                None => self.complete.push_back(round),
            }
        }
    }

    /// Takes every round as far as it can go now.
    pub fn sweep(
        &mut self,
        partitions: &Partitions,
        visitor: &mut Visitor,
        copies: &mut Copies,
        cx: &mut Context,
        room: &mut ReplyBuffer,
    ) {
        if self.batches_away > 0 && !self.always_forwards && cx.now.micros >= self.retry_at {
            self.retry_at = cx.now.micros + RETRY_MICROS;
            for (partition, _) in self.queues.iter().enumerate().filter(|(_, queue)| queue.batches_away > 0) {
                visitor.run(partition, Attempt::First, cx, |_, _| {});
            }
        }
        for mut batch in partitions.collect_returns(self.shard) {
            self.batches_away -= 1;
            self.queues[batch.partition].batches_away -= 1;
            cx.now = cx.now.later(batch.time);
            self.move_on(&mut batch.rounds, copies, cx, room);
            self.spare_batches.push(batch);
        }
        while let Some(partition) = self.due.pop_front() {
            let mut batch = self.spare_batches.pop().unwrap_or_else(|| Letter::new(Batch::default()));
            mem::swap(&mut batch.rounds, &mut self.queues[partition].rounds);
            let run = |store: &mut _, cx: &mut _| round::run_all(&mut batch.rounds, store, cx, room);
            match self.attempt_for(partition).and_then(|attempt| visitor.run(partition, attempt, cx, run)) {
                Some(requests) => {
                    cx.counters.add(Event::Visit, if partition == self.shard { 0 } else { requests });
                    self.move_on(&mut batch.rounds, copies, cx, room);
                    self.spare_batches.push(batch);
                }
                None => {
                    (batch.origin, batch.partition, batch.time) = (self.shard, partition, cx.now);
                    self.post(batch, partitions, visitor, cx);
                }
            }
        }
    }

    fn post(
        &mut self,
        batch: Letter<Batch>,
        partitions: &Partitions,
        visitor: &mut Visitor,
        cx: &mut Context,
    ) {
        let partition = batch.partition;
        if self.batches_away == 0 {
            self.retry_at = cx.now.micros + RETRY_MICROS;
        }
        self.batches_away += 1;
        self.queues[partition].batches_away += 1;
        cx.counters.count(Event::BatchSent);
        partitions.post(batch);
        match self.attempt_for(partition) {
            Some(attempt) => _ = visitor.run(partition, attempt, cx, |_, _| {}),
            None => cx.to_nudge.push(partition),
        }
    }

    /// Writes the replies of the rounds that have ended, while the output has room.
    pub fn write_complete(&mut self, output: &mut Output) {
        while let Some(mut round) = self.complete.pop_front_if(|_| !output.is_full()) {
            output.append(round.connection, &mut round.replies);
            self.discount(&round);
            round.clear();
            self.spare_rounds.push(round);
        }
    }

    /// Frees what a burst has left behind.
    pub fn shrink(&mut self) {
        self.spare_rounds.retain(|round| round.replies.capacity() <= REPLY_BYTES_MAX);
        self.spare_rounds.truncate(SPARES_KEPT);
        self.spare_batches.truncate(SPARES_KEPT);
    }
}
