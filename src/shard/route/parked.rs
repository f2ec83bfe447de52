//! The rounds that wait for a partition.
//!
//! A sweep goes over those partitions. At each it runs the next requests of every round that waits
//! there in one visit, or, if the partition's holder seems stalled, posts those rounds to its channel as
//! one batch. Rounds wait for a contended partition without trying it, so that they go in together.
//!
//! A round whose replies hold many large values *pauses*: the rest of it runs when the socket has taken
//! those. So a slow client keeps only a few values from being freed, however many it has asked for.

#![allow(clippy::vec_box, reason = "a round moves between lists at each step")]

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use super::hot_reads::HotReads;
use super::round::{Round, RoundBatch};
use super::visitor::{Attempt, STAY_REQUESTS_MAX, Visitor};
use crate::base::counters::Event;
use crate::partition::Stay;
use crate::protocol::reply::{REPLY_BYTES_MAX, ReplyBuffer};
use crate::shard::context::{ConnectionId, Context};
use crate::shard::output::Output;
use crate::shard::piece::Piece;
use crate::sys::inbox::Envelope;

/// What a shard may have parked, as requests and as the bytes that they and their replies should take.
const REQUESTS_MAX: usize = 2048;
const BYTES_MAX: usize = 384 << 10;
/// A sender tries again this often, in case the thread that was to run its batch, or to wake it, has
/// been descheduled outside the partition.
const RETRY_MICROS: u64 = 1_000;
const SPARES_KEPT: usize = 64;

/// What parked rounds are run with.
pub struct Runner<'a> {
    pub visitor: Visitor<'a>,
    pub hot_reads: &'a mut HotReads,
    pub cx: &'a mut Context,
    pub room: &'a mut ReplyBuffer,
}

#[derive(Default)]
struct ParkedQueue {
    rounds: Vec<Box<Round>>,
    batches_away: u32,
}

pub struct Parked {
    shard: usize,
    always_forwards: bool,
    /// By partition.
    queues: Vec<ParkedQueue>,
    /// The partitions that have rounds, so that a sweep's cost does not grow with idle ones.
    due: VecDeque<usize>,
    /// They have ended or must pause, and their replies are to be written.
    complete: VecDeque<Box<Round>>,
    /// They do not count either, since they wait for their clients.
    paused: BTreeMap<ConnectionId, Box<Round>>,
    newly_paused: Vec<ConnectionId>,
    value_bytes_max: usize,
    /// They need a value to be read. Until they are back they do not count, so they keep no other round out.
    blocked: Vec<Box<Round>>,
    batches_away: usize,
    retry_at: u64,
    requests: usize,
    bytes: usize,
    spare_rounds: Vec<Box<Round>>,
    spare_batches: Vec<Envelope<RoundBatch>>,
}

impl Parked {
    pub fn new(shard: usize, partitions: usize, always_forwards: bool, value_bytes_max: usize) -> Self {
        Self {
            shard,
            always_forwards,
            queues: (0..partitions).map(|_| ParkedQueue::default()).collect(),
            due: VecDeque::new(),
            complete: VecDeque::new(),
            paused: BTreeMap::new(),
            newly_paused: Vec::new(),
            value_bytes_max,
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

    /// Whether a round must wait for the next sweep, and not try the partition by itself.
    ///
    /// It `has_company` if other rounds may come to wait there too.
    #[inline(always)]
    pub fn must_wait(&self, partition: usize, visitor: &Visitor, has_company: bool) -> bool {
        self.always_forwards && partition != self.shard || visitor.is_contended(partition) && has_company
    }

    /// A holder that has outlasted one spin may not be running, and is not waited for again.
    #[inline(always)]
    pub fn attempt_for(&self, partition: usize) -> Attempt {
        let is_slow = |queue: &ParkedQueue| !queue.rounds.is_empty() || queue.batches_away > 0;
        if !self.is_empty() && is_slow(&self.queues[partition]) { Attempt::Once } else { Attempt::Spinning }
    }

    pub fn new_round(&mut self) -> Box<Round> {
        let mut round = self.spare_rounds.pop().unwrap_or_default();
        round.value_bytes_max = self.value_bytes_max;
        round
    }

    /// What a round's replies may hold of values before it pauses.
    #[inline]
    pub fn value_bytes_max(&self) -> usize {
        self.value_bytes_max
    }

    /// A connection whose round has paused since the last call.
    #[inline]
    pub fn pop_paused(&mut self) -> Option<ConnectionId> {
        self.newly_paused.pop()
    }

    pub fn paused(&self) -> Vec<ConnectionId> {
        self.paused.keys().copied().collect()
    }

    /// False unless the connection has a paused round. With the `backlog` of a socket that has not taken
    /// the replies so far, the round runs to its end.
    pub fn resume(&mut self, id: ConnectionId, backlog: Option<VecDeque<Piece>>) -> bool {
        let Some(mut round) = self.paused.remove(&id) else { return false };
        if let Some(backlog) = backlog {
            round.replies.push_backlog(backlog);
            round.value_bytes_max = usize::MAX;
        }
        self.park(round);
        true
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.paused.remove(&id);
    }

    /// Counts a round until its replies are written, wherever it waits.
    pub fn count(&mut self, round: &Round) {
        self.requests += round.steps.len();
        self.bytes += round.weight;
    }

    pub fn park(&mut self, round: Box<Round>) {
        self.count(&round);
        if round.must_pause() {
            self.complete.push_back(round)
        } else {
            self.enqueue(round.partition(), round)
        }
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

    /// Takes a round as far as it can go by itself.
    pub fn move_on(&mut self, mut round: Box<Round>, runner: &mut Runner) {
        let Runner { visitor, hot_reads, cx, room } = runner;
        while round.read.is_none() {
            match round.take_unexpanded() {
                None => {}
                Some((partition, expansion)) if expansion.is_read() => {
                    visitor.finish_read(partition, expansion, cx, |expansion, pool| {
                        round.push_expanded(expansion, room, pool)
                    })
                }
                Some((_, mut expansion)) => {
                    cx.expansions.expand(
                        expansion.value_mut(),
                        (visitor.partitions().pool(), cx.now),
                        &mut cx.counters,
                    );
                    round.set_expanded(expansion);
                }
            }
            let next = round.run_locally((hot_reads, visitor.partitions()), cx, room);
            let Some(partition) = next.filter(|_| !round.must_pause()) else {
                return self.complete.push_back(round);
            };
            let attempt = (!self.must_wait(partition, visitor, true)).then(|| self.attempt_for(partition));
            let run = |stay: &mut Stay<_>, cx: &mut _| round.run_in(stay, STAY_REQUESTS_MAX, cx, room);
            match attempt.and_then(|attempt| visitor.run(partition, attempt, cx, run)) {
                Some(requests) => self.count_forwarded(partition, requests, true, cx),
                None => return self.enqueue(partition, round),
            }
        }
        self.discount(&round);
        self.blocked.push(round);
    }

    fn count_forwarded(&self, partition: usize, requests: usize, is_visit: bool, cx: &mut Context) {
        if partition != self.shard {
            cx.counters.add(Event::Forwarded, requests);
            cx.counters.add(Event::Visit, if is_visit { requests } else { 0 });
        }
    }

    /// Moves the rounds on that have had their turn in a batch.
    fn unpack(&mut self, batch: &mut RoundBatch, is_visit: bool, runner: &mut Runner) {
        let (partition, (requests, rounds)) = (batch.partition, batch.take_done());
        self.count_forwarded(partition, requests, is_visit, runner.cx);
        rounds.for_each(|round| self.move_on(round, runner));
    }

    /// Takes every round as far as it can go now.
    pub fn sweep(&mut self, runner: &mut Runner) {
        if self.batches_away > 0 && !self.always_forwards && runner.cx.now.micros >= self.retry_at {
            self.retry_at = runner.cx.now.micros + RETRY_MICROS;
            for (partition, _) in self.queues.iter().enumerate().filter(|(_, queue)| queue.batches_away > 0) {
                runner.visitor.run(partition, Attempt::First, runner.cx, |_, _| {});
            }
        }
        for mut batch in runner.visitor.partitions().collect_returns(self.shard) {
            self.batches_away -= 1;
            self.queues[batch.partition].batches_away -= 1;
            runner.cx.now = runner.cx.now.later(batch.time);
            self.unpack(&mut batch, false, runner);
            self.spare_batches.push(batch);
        }
        while let Some(partition) = self.due.pop_front() {
            let mut batch = self.spare_batches.pop().unwrap_or_else(|| Envelope::new(RoundBatch::default()));
            mem::swap(&mut batch.rounds, &mut self.queues[partition].rounds);
            (batch.origin, batch.partition) = (self.shard, partition);
            self.visit(&mut batch, runner);
            // The table may have got the keys of some while they waited.
            let Runner { visitor, hot_reads, cx, room } = runner;
            let has_moved = |round: &mut Box<Round>| {
                round.read.is_none()
                    && round.run_locally((hot_reads, visitor.partitions()), cx, room) != Some(partition)
            };
            let moved: Vec<_> = batch.rounds.extract_if(.., has_moved).collect();
            moved.into_iter().for_each(|round| self.move_on(round, runner));
            if batch.rounds.is_empty() { self.spare_batches.push(batch) } else { self.post(batch, runner) }
        }
    }

    /// Runs a batch in as few stays as it can, and leaves in it the rounds that did not get in.
    fn visit(&mut self, batch: &mut RoundBatch, runner: &mut Runner) {
        let partition = batch.partition;
        let attempt = if self.queues[partition].batches_away > 0 { Attempt::Once } else { Attempt::Patient };
        while !batch.rounds.is_empty() && !self.must_wait(partition, &runner.visitor, false) {
            let run =
                |stay: &mut Stay<_>, cx: &mut _| batch.run(stay, &mut { STAY_REQUESTS_MAX }, cx, runner.room);
            if runner.visitor.run(partition, attempt, runner.cx, run).is_none() {
                return;
            }
            self.unpack(batch, true, runner);
        }
    }

    fn post(&mut self, mut batch: Envelope<RoundBatch>, Runner { visitor, cx, .. }: &mut Runner) {
        let partition = batch.partition;
        if self.batches_away == 0 {
            self.retry_at = cx.now.micros + RETRY_MICROS;
        }
        self.batches_away += 1;
        self.queues[partition].batches_away += 1;
        cx.counters.count(Event::BatchSent);
        batch.time = cx.now;
        visitor.partitions().get(partition).post(batch);
        if self.must_wait(partition, visitor, false) {
            cx.to_nudge.push(partition);
        } else {
            visitor.run(partition, Attempt::Once, cx, |_, _| {});
        }
    }

    /// Writes the replies of the rounds that have ended or must pause, while the output has room.
    pub fn write_complete(&mut self, output: &mut Output) {
        while let Some(mut round) = self.complete.pop_front_if(|_| !output.is_full()) {
            output.append(round.connection, &mut round.replies);
            self.discount(&round);
            if round.has_ended() {
                round.clear();
                self.spare_rounds.push(round);
            } else {
                round.replies.clear();
                self.newly_paused.push(round.connection);
                self.paused.insert(round.connection, round);
            }
        }
    }

    /// Frees what a burst has left behind.
    pub fn shrink(&mut self) {
        self.spare_rounds.retain(|round| round.replies.capacity() <= REPLY_BYTES_MAX);
        self.spare_rounds.truncate(SPARES_KEPT);
        self.spare_batches.truncate(SPARES_KEPT);
    }
}
