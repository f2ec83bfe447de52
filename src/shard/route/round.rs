//! A round that could not run to its end at once, with its own copy of what is left of it.
//!
//! The round itself travels to the partition of its next request, so no request can overtake another,
//! and its replies gather in order wherever it goes.

use std::mem;

use super::copies::{Copies, Loan, Lookup};
use super::execute::{self, Executed, Origin};
use super::steps::{StepExtras, Steps};
use crate::base::counters::Event;
use crate::base::operation::{Key, Now, Op, Refusal, Refused};
use crate::observe::peer::Peer;
use crate::protocol::reply::ReplyBuffer;
use crate::shard::context::{ConnectionId, Context};
use crate::shard::replies::Replies;
use crate::store::Store;
use crate::store::flash_read::Read;

#[derive(Default)]
pub struct Round {
    pub connection: ConnectionId,
    pub peer: Peer,
    pub steps: Steps,
    pub replies: Replies,
    /// The bytes of its requests, and those expected of its replies.
    pub weight: usize,
    /// It pauses once its replies hold this much of values.
    pub value_bytes_max: usize,
    next: usize,
    /// No copy could answer the next request. True if the item is to be borrowed.
    wants_loan: Option<bool>,
    /// With the step that took it, and the value.
    loan: Option<(Loan, usize)>,
    lent_value: Vec<u8>,
    /// The read that the next request waits for, and later the same read when it has ended.
    pub read: Option<Box<Read>>,
}

/// Rounds whose next requests are for one partition, on their way through its channel and back.
#[derive(Default)]
pub struct Batch {
    pub origin: usize,
    pub partition: usize,
    /// The later of the clocks of the two ends.
    pub time: Now,
    #[allow(clippy::vec_box, reason = "a round moves between lists at each step")]
    pub rounds: Vec<Box<Round>>,
}

impl Round {
    /// Records that the first request has had its look at the hot copies.
    pub fn missed_copy(&mut self, wants_loan: bool) {
        self.wants_loan = Some(wants_loan);
    }

    /// Runs the next requests that need no partition. Returns the partition of the one after them, or
    /// `None` at the end of the round.
    pub fn run_locally(
        &mut self,
        copies: &mut Copies,
        cx: &mut Context,
        room: &mut ReplyBuffer,
    ) -> Option<usize> {
        if let Some((loan, step)) = self.loan.take() {
            copies.install(&loan, self.steps.get(step, &[]).0.key, &self.lent_value);
        }
        while self.next < self.steps.len() {
            let target = self.steps.target(self.next);
            let (partition, (request, extras)) = (target.partition.into(), self.steps.get(self.next, &[]));
            let len = if target.is_answer() {
                execute::answer(extras, room)
            } else if !target.is_hot || self.wants_loan.is_some() {
                return Some(partition);
            } else {
                match copies.look_up(Key { bytes: request.key, hash: target.hash }, partition, cx.now.seconds)
                {
                    Lookup::Hit(item) => {
                        execute::from_copy(item, cx, (request, Origin::Parked(&self.peer)), extras, room)
                    }
                    Lookup::Miss { wants_loan } => {
                        cx.counters.count(Event::Forwarded);
                        self.missed_copy(wants_loan);
                        return Some(partition);
                    }
                }
            };
            self.replies.push(&room[..len], None);
            self.next += 1;
        }
        None
    }

    /// Runs the next request and those that follow it in the same partition, and counts them.
    pub fn run_in(&mut self, store: &mut Store, cx: &mut Context, room: &mut ReplyBuffer) -> usize {
        let (first, partition) = (self.next, self.steps.target(self.next).partition);
        loop {
            let hash = self.steps.target(self.next).hash;
            if let Some(read) = self.read.take()
                && !store.restore(&mut cx.counters, *read)
            {
                self.refuse_next();
            }
            let (request, extras) = self.steps.get(self.next, &[]);
            match execute::in_store(store, cx, (request, extras), (hash, Origin::Parked(&self.peer)), room) {
                Executed::Answered(len, body) => self.replies.push(&room[..len], body),
                Executed::Deferred(deferred) => self.replies.defer(deferred.pin(store, hash)),
                Executed::Blocked(read) => {
                    self.read = Some(read);
                    return self.next - first;
                }
            }
            if mem::take(&mut self.wants_loan) == Some(true)
                && let Some((loan, value)) = Loan::take(store, Key { bytes: request.key, hash })
            {
                value.clone_into(&mut self.lent_value);
                self.loan = Some((loan, self.next));
            }
            self.next += 1;
            let next = (self.next < self.steps.len()).then(|| self.steps.target(self.next));
            if next.is_none_or(|next| next.partition != partition || next.is_hot) || self.must_pause() {
                return self.next - first;
            }
        }
    }

    /// Whether its replies so far must be sent before a further request runs in a partition.
    pub fn must_pause(&self) -> bool {
        self.replies.value_bytes() >= self.value_bytes_max
    }

    pub fn has_ended(&self) -> bool {
        self.next == self.steps.len()
    }

    /// Makes the next request fail for want of memory.
    pub fn refuse_next(&mut self) {
        if let (_, Some(StepExtras::Options(options, body))) = self.steps.get(self.next, &[]) {
            let refused = match options.op {
                Op::Write(write) => write.refused(Refusal::NoMemory, 0),
                _ => Refused { why: Refusal::NoMemory, removes: false, value_len: 0 },
            };
            (options.op, *body) = (Op::Refuse(refused), None);
        }
    }

    pub fn partition(&self) -> usize {
        self.steps.target(self.next).partition.into()
    }

    fn hash(&self) -> u64 {
        self.steps.target(self.next).hash
    }

    pub fn clear(&mut self) {
        self.steps.clear();
        self.replies.clear();
        self.next = 0;
    }
}

/// Runs the next requests of all `rounds` in their partition, and counts them.
pub fn run_all(
    rounds: &mut [Box<Round>],
    store: &mut Store,
    cx: &mut Context,
    room: &mut ReplyBuffer,
) -> usize {
    let run_group = |group: &mut [Box<Round>]| {
        group.iter().for_each(|round| store.prefetch_item(round.hash()));
        group.iter_mut().map(|round| round.run_in(store, cx, room)).sum::<usize>()
    };
    rounds.chunks_mut(PREFETCH_GROUP).map(run_group).sum()
}

/// Requests whose trips to memory overlap. With many more, the processor drops prefetches.
pub const PREFETCH_GROUP: usize = 16;
