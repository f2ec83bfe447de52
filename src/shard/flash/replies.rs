//! The replies of rounds that have run, and that wait for values from flash.
//!
//! The reads of a round run side by side, a *window* of them at a time. The next window starts when the
//! socket has taken the last, so a large multi-get or a client that does not read holds little memory.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use super::jobs::{Jobs, Owner, PATIENCE_MICROS};
use crate::base::counters::Event;
use crate::base::operation::PAGE_BYTES;
use crate::shard::client::{Clients, Reply};
use crate::shard::context::{ConnectionId, Context};
use crate::shard::output::Output;
use crate::shard::replies::{Deferred, Part, Replies};
use crate::shard::route::{Attempt, Router};
use crate::store::flash::{Read, ReadFailure};
use crate::store::{KeyHasher, Pool};

const WINDOW_BYTES_MAX: usize = 4 << 20;

struct Waiting {
    connection: ConnectionId,
    replies: Replies,
    /// How many of the parts of the replies the window covers, and how many of their reads are out.
    parts: usize,
    unfinished: usize,
    /// What the window has taken of the memory for transfers.
    held_bytes: usize,
    progress_micros: u64,
}

pub struct WaitingReplies {
    pool: Arc<Pool>,
    hasher: KeyHasher,
    queued: VecDeque<Waiting>,
    reading: BTreeMap<u64, Waiting>,
    ready: VecDeque<Waiting>,
    sending: BTreeMap<ConnectionId, Waiting>,
    last_number: u64,
    checked_second: u32,
    /// Reads that have failed, whose items are still to be removed.
    failed: Vec<Read>,
}

impl WaitingReplies {
    pub fn new(pool: &Arc<Pool>) -> Self {
        let (queued, reading, ready, sending, failed) = Default::default();
        let (hasher, pool) = (pool.hasher(), Arc::clone(pool));
        Self { pool, hasher, queued, reading, ready, sending, last_number: 0, checked_second: 0, failed }
    }

    pub fn take_from(&mut self, output: &mut Output, cx: &Context) {
        let progress_micros = cx.now.micros;
        self.queued.extend(output.drain_unready().map(|(connection, replies)| Waiting {
            connection,
            replies,
            parts: 0,
            unfinished: 0,
            held_bytes: 0,
            progress_micros,
        }));
    }

    pub fn resume(&mut self, id: ConnectionId, cx: &Context) -> bool {
        let waiting = self.sending.remove(&id);
        waiting
            .map(|waiting| self.queued.push_back(Waiting { progress_micros: cx.now.micros, ..waiting }))
            .is_some()
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.sending.remove(&id);
    }

    /// Starts the windows for which there is room, oldest first, and gives up on those that have waited too long.
    pub fn start(&mut self, jobs: &mut Jobs, cx: &Context) {
        let now_micros = cx.now.micros;
        let is_overdue = |waiting: &Waiting| now_micros >= waiting.progress_micros + PATIENCE_MICROS;
        if mem::replace(&mut self.checked_second, cx.now.seconds) != cx.now.seconds {
            let overdue = self.reading.extract_if(.., |_, waiting| is_overdue(waiting));
            self.ready.extend(overdue.map(|(_, waiting)| waiting));
        }
        let share = self.pool.transit_share();
        while let Some(waiting) = self.queued.front_mut() {
            let bytes;
            (waiting.parts, bytes) = waiting.replies.measure_window(WINDOW_BYTES_MAX.min(share / 4));
            if jobs.is_stalled(now_micros) || is_overdue(waiting) {
                self.ready.extend(self.queued.pop_front());
                continue;
            } else if jobs.is_idle() {
                // One window always may, however large its first value and whatever others hold.
                self.pool.transit.take(bytes);
            } else if jobs.is_full() || !self.pool.transit.try_take(bytes, share) {
                return;
            }
            self.last_number += 1;
            (waiting.held_bytes, waiting.progress_micros) = (bytes, now_micros);
            for part in 0..waiting.parts {
                if let Some(read) =
                    waiting.replies.deferred_mut(part).and_then(|deferred| deferred.read.take())
                {
                    waiting.unfinished += 1;
                    jobs.start(Owner::Reply { round: self.last_number, part }, read, now_micros);
                }
            }
            self.reading.extend(self.queued.pop_front().map(|waiting| (self.last_number, waiting)));
        }
    }

    pub fn finish(&mut self, number: u64, part: usize, read: Read, cx: &Context) {
        let Some(waiting) = self.reading.get_mut(&number) else { return };
        waiting.replies.deferred_mut(part).expect("the read was taken from there").read = Some(read);
        waiting.unfinished -= 1;
        waiting.progress_micros = cx.now.micros;
        if waiting.unfinished == 0 {
            self.ready.extend(self.reading.remove(&number));
        }
    }

    /// Writes the windows that have been read, while the output has room.
    pub fn write(
        &mut self,
        router: &mut Router,
        clients: &mut Clients,
        output: &mut Output,
        cx: &mut Context,
    ) {
        while let Some(mut waiting) = self.ready.pop_front_if(|_| !output.is_full()) {
            self.pool.transit.give_back(mem::take(&mut waiting.held_bytes));
            for _ in 0..waiting.parts {
                let (before, part) = waiting.replies.pop_part();
                output.put(before);
                match part {
                    Part::Body(body) => output.commit(0, Some((0, &body))),
                    Part::Deferred(deferred) => self.render(*deferred, router, output, cx),
                }
            }
            if let Some(rest) = waiting.replies.last_bytes() {
                output.put(rest);
                clients.reply(waiting.connection, Reply::Whole(Vec::new()), output, cx);
            } else {
                clients.reply(waiting.connection, Reply::Part(Vec::new()), output, cx);
                self.sending.insert(waiting.connection, Waiting { unfinished: 0, ..waiting });
            }
        }
        let Self { failed, hasher, .. } = self;
        failed.retain(|read| !restore(read, hasher, router, cx));
    }

    fn render(&mut self, mut deferred: Deferred, router: &mut Router, output: &mut Output, cx: &mut Context) {
        let read = deferred.read.take();
        cx.counters.count(Event::FlashWanted);
        match read.as_ref().and_then(Read::outcome).zip(read) {
            Some((Ok(()), read)) => {
                if deferred.is_read_often {
                    restore(&read, &self.hasher, router, cx);
                }
                let rest = &mut [0; PAGE_BYTES];
                let (pages, rest) = read.into_parts(rest);
                let rendered = deferred.render(output.room(), Some(rest));
                return output.commit_from(rendered, pages);
            }
            Some((Err(ReadFailure::NoMemory), _)) => {}
            Some((Err(_), read)) => self.failed.push(read),
            None => cx.counters.count(Event::FlashAbandoned),
        }
        cx.counters.count(Event::FlashMiss);
        let rendered = deferred.render(output.room(), None);
        output.commit(rendered.len, None);
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.reading.is_empty() && self.ready.is_empty() && self.sending.is_empty()
    }

    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn has_retries(&self) -> bool {
        !self.queued.is_empty() || !self.failed.is_empty()
    }
}

/// False if the partition is taken.
fn restore(read: &Read, hasher: &KeyHasher, router: &mut Router, cx: &mut Context) -> bool {
    let partition = hasher.shard(read.key().hash);
    router
        .visit(partition, Attempt::Spinning, cx, |store, cx| store.restore(&mut cx.counters, read, true))
        .is_some()
}
