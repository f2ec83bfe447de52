//! Gathers requests into one batch for each destination, and returns replies in request order.
//!
//! A connection has one round of requests out at a time. Its replies are written only when all of
//! them are back, so they leave in order, in one send, and after every request has taken effect.

use std::collections::VecDeque;
use std::mem;

use super::batch::Batch;
use super::shared::Message;
use super::{ConnectionId, Shard};
use crate::base::counters::Event;
use crate::protocol::reply::Room;

/// What a shard may have out, as requests and as the bytes that they and their replies should take.
const REQUESTS_IN_FLIGHT_MAX: usize = 2048;
const BYTES_IN_FLIGHT_MAX: usize = 384 << 10;

const NONE: u32 = u32::MAX;

/// The origin's side of a batch.
#[derive(Default)]
struct Slot {
    /// Empty while the batch is away.
    batch: Batch,
    rounds: Vec<u32>,
    /// Rounds that have not written their replies out yet.
    readers: usize,
}

#[derive(Default)]
struct Round {
    connection: ConnectionId,
    /// For each request in order, its batch's slot and its number there.
    tickets: Vec<(u32, u32)>,
    slots: Vec<u32>,
    batches_away: usize,
    weight: usize,
}

/// Vectors keep their capacity when their place is used again, which a slab would not allow.
#[derive(Default)]
struct Recycler<T> {
    places: Vec<T>,
    free: Vec<u32>,
}

impl<T: Default> Recycler<T> {
    fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.places.push(T::default());
            self.places.len() as u32 - 1
        })
    }

    /// Frees the memory of the places that are not in use, all but the next `keep`.
    fn shrink(&mut self, keep: usize) {
        self.free.iter().rev().skip(keep).for_each(|&place| self.places[place as usize] = T::default());
    }
}

pub struct Router {
    slots: Recycler<Slot>,
    rounds: Recycler<Round>,
    /// By destination, the slot being filled. The last is for replies that are ready at once.
    open: Vec<u32>,
    /// The destinations that have one, so that a turn's cost does not grow with idle shards.
    opened: Vec<usize>,
    complete: VecDeque<u32>,
    requests_in_flight: usize,
    bytes_in_flight: usize,
}

impl Router {
    pub fn new(shards: usize) -> Self {
        Self {
            slots: Recycler::default(),
            rounds: Recycler::default(),
            open: vec![NONE; shards + 1],
            opened: Vec::new(),
            complete: VecDeque::new(),
            requests_in_flight: 0,
            bytes_in_flight: 0,
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.requests_in_flight >= REQUESTS_IN_FLIGHT_MAX || self.bytes_in_flight >= BYTES_IN_FLIGHT_MAX
    }

    pub fn is_idle(&self) -> bool {
        self.rounds.free.len() == self.rounds.places.len() && self.slots.free.len() == self.slots.places.len()
    }

    pub fn has_replies_to_write(&self) -> bool {
        !self.complete.is_empty()
    }

    #[inline]
    pub fn start_round(&mut self, connection: ConnectionId) -> u32 {
        let round = self.rounds.take();
        self.rounds.places[round as usize].connection = connection;
        round
    }

    /// Lets `push` add a request to the batch for `destination`.
    #[inline(always)]
    pub fn route(&mut self, round: u32, destination: usize, push: impl FnOnce(&mut Batch) -> u32) {
        if self.open[destination] == NONE {
            self.open[destination] = self.slots.take();
            self.opened.push(destination);
        }
        let slot_number = self.open[destination];
        let (slot, state) =
            (&mut self.slots.places[slot_number as usize], &mut self.rounds.places[round as usize]);
        if slot.rounds.last() != Some(&round) {
            slot.rounds.push(round);
            slot.readers += 1;
            state.slots.push(slot_number);
            state.batches_away += 1;
        }
        state.tickets.push((slot_number, push(&mut slot.batch)));
    }

    pub fn route_reply(&mut self, round: u32, reply: &[u8]) {
        self.route(round, self.open.len() - 1, |batch| batch.push_reply(reply));
    }

    /// `weight` is the bytes of the round's requests, and those expected of its replies.
    #[inline]
    pub fn end_round(&mut self, round: u32, weight: usize) {
        let round = &mut self.rounds.places[round as usize];
        round.weight = weight;
        self.requests_in_flight += round.tickets.len();
        self.bytes_in_flight += weight;
    }

    fn accept(&mut self, batch: Batch) {
        let slot = &mut self.slots.places[batch.slot as usize];
        slot.batch = batch;
        for number in slot.rounds.drain(..) {
            let round = &mut self.rounds.places[number as usize];
            round.batches_away -= 1;
            if round.batches_away == 0 {
                self.complete.push_back(number);
            }
        }
    }

    pub fn shrink(&mut self, keep: usize) {
        self.slots.shrink(keep);
        self.rounds.shrink(32 * keep);
    }
}

impl Shard {
    /// Sends off the batches of this turn. This shard's own is run last, while the others travel.
    pub(super) fn dispatch(&mut self) {
        while let Some(destination) = self.router.opened.pop() {
            let slot = mem::replace(&mut self.router.open[destination], NONE);
            let mut batch = mem::take(&mut self.router.slots.places[slot as usize].batch);
            (batch.origin, batch.slot, batch.sent_at) = (self.number, slot, self.now);
            if destination == self.number {
                self.work.push_back(batch);
            } else if destination == self.shared.shards() {
                self.router.accept(batch);
            } else {
                self.counters.count(Event::BatchSent);
                self.send(destination, Message::Work(batch));
            }
        }
    }

    /// Runs the batches that have arrived, in order, unless memory must be freed first.
    pub(super) fn run_batches(&mut self) {
        while !self.work.is_empty() && !self.shared.pool.budget.is_starved() {
            let mut batch = self.work.pop_front().expect("checked above");
            // It may have come after this turn's time was read, and must not see what has expired since.
            if batch.sent_at.seconds > self.now.seconds {
                self.set_time(batch.sent_at);
            }
            self.execute_batch(&mut batch);
            if batch.origin == self.number {
                self.router.accept(batch);
            } else {
                self.counters.count(Event::BatchSent);
                self.send(batch.origin, Message::Done(batch));
            }
        }
    }

    pub(super) fn batch_returned(&mut self, batch: Batch) {
        for (loan, range) in &batch.loans {
            self.copies.install(loan, batch.lent(range.clone()));
        }
        self.router.accept(batch);
    }

    pub(super) fn write_complete_rounds(&mut self) {
        while !self.output.is_full()
            && let Some(number) = self.router.complete.pop_front()
        {
            let Router { rounds, slots, .. } = &mut self.router;
            let round = &mut rounds.places[number as usize];
            let requests = round.tickets.len();
            for (slot, reply) in round.tickets.drain(..) {
                let (bytes, body) = slots.places[slot as usize].batch.reply(reply);
                let room: &mut Room = self.output.room();
                room[..bytes.len()].copy_from_slice(bytes);
                self.output.commit(bytes.len(), body.map(|(at, body)| (*at, body)));
            }
            for number in round.slots.drain(..) {
                let slot = &mut slots.places[number as usize];
                slot.readers -= 1;
                if slot.readers == 0 {
                    slot.batch.clear();
                    slots.free.push(number);
                }
            }
            let (connection, weight) = (round.connection, round.weight);
            rounds.free.push(number);
            self.router.requests_in_flight -= requests;
            self.router.bytes_in_flight -= weight;
            self.finish_round(connection, requests);
        }
    }
}
