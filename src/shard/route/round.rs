//! A round that could not run to its end at once, with its own copy of what is left of it.
//!
//! The round itself travels to the partition of its next request, so no request can overtake another,
//! and its replies gather in order wherever it goes.

use std::sync::Arc;

use super::execute::{self, Executed, RequestOrigin};
use super::hot_reads::HotReads;
use super::steps::{Heat, StepExtras, Steps, Target};
use crate::base::operation::{Key, Now, Op, Refusal, Refused};
use crate::base::tenant::{self, STORED_KEY_BYTES_MAX, Tenant};
use crate::observe::peer::Peer;
use crate::partition::Stay;
use crate::protocol::reply::ReplyBuffer;
use crate::shard::context::{ConnectionId, Context};
use crate::shard::expansion::{ExpandedPages, Expansion};
use crate::shard::replies::Replies;
use crate::store::{NoRoom, Pool, Read, Store};

pub type RoutedPartitions = crate::partition::Partitions<RoundBatch>;

/// A round pauses once its replies hold this much of values, or a sixteenth of the share for transfers.
pub const VALUE_BYTES_MAX: usize = 4 << 20;
/// With more replies than this, a round copies no large value into them.
const COPIED_BYTES_MAX: usize = 128 << 10;

#[derive(Default)]
pub struct Round {
    pub connection: ConnectionId,
    pub peer: Peer,
    /// `None` on a server without tenants.
    pub tenant: Option<Tenant>,
    pub steps: Steps,
    pub replies: Replies,
    /// The bytes of its requests, and those expected of its replies.
    pub weight: usize,
    /// It pauses once its replies hold this much of values.
    pub value_bytes_max: usize,
    next: usize,
    /// The read that the next request waits for, and later the same read when it has ended.
    pub read: Option<Box<Read>>,
    /// A value that the last stay has copied out, and that is to be expanded before the round goes on.
    unexpanded: Option<(usize, Box<Expansion>)>,
    /// The value that the next request changes.
    expanded: Option<Box<Expansion>>,
}

/// Rounds whose next requests are for one partition, on their way through its channel and back.
#[derive(Default)]
pub struct RoundBatch {
    pub origin: usize,
    pub partition: usize,
    /// The later of the clocks of the two ends.
    pub time: Now,
    #[allow(clippy::vec_box, reason = "a round moves between lists at each step")]
    pub rounds: Vec<Box<Round>>,
    /// How many of them have had their turn, and how many requests that has run.
    done: usize,
    requests: usize,
}

impl RoundBatch {
    /// Runs the next requests of its rounds, for as long as the stay has `requests_left`.
    pub fn run(
        &mut self,
        stay: &mut Stay<Self>,
        requests_left: &mut usize,
        cx: &mut Context,
        room: &mut ReplyBuffer,
    ) {
        let rounds = &mut self.rounds[self.done..];
        rounds.iter().take(*requests_left).for_each(|round| stay.prefetch_item(round.hash(), 0));
        for round in rounds {
            if *requests_left == 0 || stay.has_done_slice() {
                return;
            }
            let requests = round.run_in(stay, *requests_left, cx, room);
            *requests_left -= requests;
            (self.done, self.requests) = (self.done + 1, self.requests + requests);
        }
    }

    pub fn has_run(&self) -> bool {
        self.done == self.rounds.len()
    }

    /// Takes out the rounds that have had their turn, and says how many requests they ran.
    pub fn take_done(&mut self) -> (usize, impl Iterator<Item = Box<Round>>) {
        (std::mem::take(&mut self.requests), self.rounds.drain(..std::mem::take(&mut self.done)))
    }
}

fn refusal(op: &Op) -> Op {
    Op::Refuse(match op {
        Op::Write(write) => write.refused(Refusal::NoMemory, 0),
        _ => Refused { why: Refusal::NoMemory, removes: false, value_len: 0 },
    })
}

impl Round {
    /// Runs the next requests that need no partition. Returns the partition of the one after them, or
    /// `None` at the end of the round. The thread must be in no partition.
    pub fn run_locally(
        &mut self,
        (hot_reads, partitions): (&mut HotReads, &RoutedPartitions),
        cx: &mut Context,
        room: &mut ReplyBuffer,
    ) -> Option<usize> {
        let key_buffer = &mut [0; STORED_KEY_BYTES_MAX];
        while self.next < self.steps.len() {
            let (target, (request, extras)) = (self.steps.target(self.next), self.steps.get(self.next, &[]));
            let partition = usize::from(target.partition);
            if target.is_answer() {
                let len = execute::answer(extras, room);
                self.replies.push(&room[..len], None);
            } else if target.heat.is_read()
                && partitions.get(partition).may_publish(target.hash)
                && let Some((rendered, pages)) = hot_reads.answer(
                    (
                        partitions,
                        partition,
                        Key {
                            bytes: tenant::stored_key(self.tenant, request.key, key_buffer),
                            hash: target.hash,
                        },
                    ),
                    (request, extras.as_deref()),
                    (RequestOrigin::Parked(&self.peer), cx),
                    (room, self.replies.len() < COPIED_BYTES_MAX),
                )
            {
                self.replies.push_copied(room, rendered, pages);
                cx.tenant_counters.record_hot_read(self.tenant);
            } else {
                return Some(partition);
            }
            self.next += 1;
        }
        None
    }

    /// Runs the next request and those that follow it in the same partition, and counts them.
    pub fn run_in(
        &mut self,
        store: &mut Stay<RoundBatch>,
        requests_max: usize,
        cx: &mut Context,
        room: &mut ReplyBuffer,
    ) -> usize {
        let (first, partition) = (self.next, self.steps.target(self.next).partition);
        let key_buffer = &mut [0; STORED_KEY_BYTES_MAX];
        loop {
            let Target { hash, heat, .. } = self.steps.target(self.next);
            let no_room = self.restore(store, cx).err();
            let (request, extras) = self.steps.get(self.next, &[]);
            let key = Key { bytes: tenant::stored_key(self.tenant, request.key, key_buffer), hash };
            let subject = (key, RequestOrigin::Parked(&self.peer), self.tenant);
            let executed = match (no_room, extras) {
                (Some(NoRoom { may_be_number }), Some(StepExtras::Options(options, body))) => {
                    if may_be_number && matches!(options.op, Op::Count(_)) {
                        options.op = refusal(&options.op);
                    }
                    execute::without_room(store, cx, (options, request.data, body), subject, room)
                }
                (_, extras) => execute::in_store(store, cx, (request, extras), subject, room),
            };
            match executed {
                Executed::Answered(len, body) => self.replies.push(&room[..len], body),
                Executed::Deferred(deferred) => self.replies.defer(deferred.pin(store, key)),
                Executed::Compressed(mut expansion) => {
                    expansion.copy_out(store, key);
                    store.count_requests(expansion.is_read().into());
                    self.next += usize::from(expansion.is_read());
                    self.unexpanded = Some((partition.into(), expansion));
                    return self.next - first;
                }
                Executed::Blocked(read) => {
                    self.read = Some(read);
                    return self.next - first;
                }
            }
            store.count_requests(1);
            if heat == Heat::Nominee {
                store.nominate(key);
            }
            self.next += 1;
            let next = (self.next < self.steps.len()).then(|| self.steps.target(self.next));
            if next.is_none_or(|next| next.partition != partition || next.heat.is_hot_read())
                || self.next - first == requests_max
                || store.has_done_slice()
                || self.must_pause()
            {
                return self.next - first;
            }
        }
    }

    /// Makes the value plain that it has brought along for its next request, if any.
    #[inline]
    fn restore(&mut self, store: &mut Store, cx: &mut Context) -> Result<(), NoRoom> {
        if let Some(read) = self.read.take() {
            return store.forms().restore(&mut cx.counters, *read);
        }
        self.expanded.take().map_or(Ok(()), |expansion| expansion.restore(store, &mut cx.counters))
    }

    /// The value that the last stay has left to be expanded, and its partition.
    pub fn take_unexpanded(&mut self) -> Option<(usize, Box<Expansion>)> {
        self.unexpanded.take()
    }

    /// Adds the reply of the read that has left it.
    pub fn push_expanded(&mut self, expansion: &Expansion, room: &mut ReplyBuffer, pool: &Arc<Pool>) {
        match expansion.render(room, self.replies.len() < COPIED_BYTES_MAX, pool) {
            (rendered, ExpandedPages::ToCopy(pages)) => self.replies.push_copied(room, rendered, pages),
            (rendered, ExpandedPages::Shared(body)) => {
                self.replies.push(&room[..rendered.len], rendered.body_at.zip(Some(&body)));
                // No other reply shares these pages, and the cache has made no room for them. So they weigh as
                // much as a round may hold, and a client that does not read keeps no more.
                self.replies.weigh(VALUE_BYTES_MAX);
            }
        }
    }

    /// Takes the value along that its next request changes.
    pub fn set_expanded(&mut self, expansion: Box<Expansion>) {
        self.expanded = Some(expansion);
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
            (options.op, *body) = (refusal(&options.op), None);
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
