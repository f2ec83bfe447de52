//! The replies of rounds that have run, and that wait for values from flash.
//!
//! The reads of a round run side by side, a *window* of them at a time. The next window starts when the
//! socket has taken the last, so a large multi-get or a client that does not read holds little memory.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use super::jobs::{Jobs, Owner, READ_TIMEOUT_MICROS};
use crate::base::counters::Event;
use crate::base::operation::PAGE_BYTES;
use crate::shard::client::{Clients, Reply};
use crate::shard::context::{ConnectionId, Context};
use crate::shard::output::Output;
use crate::shard::replies::{Deferred, Part, Replies};
use crate::shard::route::{Attempt, Router};
use crate::store::flash_read::{Read, ReadFailure};
use crate::store::{KeyHasher, Pool};

const WINDOW_BYTES_MAX: usize = 4 << 20;
/// No larger than a round's replies from RAM, so it need not queue behind large ones for memory.
const SMALL_WINDOW_BYTES: usize = 64 << 10;
/// A client that has not taken a window for this long cannot keep extents from being used again.
const SLOW_CLIENT_MICROS: u64 = 1_000_000;
/// Nor does a handover wait longer than this for it.
const STUCK_CLIENT_MICROS: u64 = 20_000;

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
    /// It counts among the transfers that wait for room, so that stalled ones are dropped.
    awaits_room: bool,
    /// Reads that have failed, whose items are still to be removed.
    failed: Vec<Read>,
}

impl WaitingReplies {
    pub fn new(pool: &Arc<Pool>) -> Self {
        let (queued, reading, ready, sending, failed) = Default::default();
        let (hasher, pool) = (pool.hasher(), Arc::clone(pool));
        Self {
            pool,
            hasher,
            queued,
            reading,
            ready,
            sending,
            last_number: 0,
            checked_second: 0,
            awaits_room: false,
            failed,
        }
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

    /// Starts the windows for which there is room, oldest first.
    pub fn start(&mut self, jobs: &mut Jobs, clients: &mut Clients, cx: &Context) {
        let now_micros = cx.now.micros;
        if mem::replace(&mut self.checked_second, cx.now.seconds) != cx.now.seconds {
            self.give_up_overdue(now_micros);
            for (&id, waiting) in &self.sending {
                clients.note_orphans_behind(id, waiting.replies.orphaned_bytes());
            }
        }
        let (share, mut next, mut awaits_room) = (self.pool.transit_share(), 0, false);
        while let Some(waiting) = self.queued.get_mut(next).filter(|_| !jobs.is_full(now_micros)) {
            let transit = &self.pool.transit;
            (waiting.parts, waiting.held_bytes) =
                waiting.replies.measure_window(WINDOW_BYTES_MAX.min(share / 16));
            // Reads always have half a share. The rest may be values from RAM in these very replies.
            let is_full = transit.bytes() >= share && transit.flash_bytes() >= share / 2;
            if waiting.held_bytes > SMALL_WINDOW_BYTES && (awaits_room || is_full) {
                (next, awaits_room) = (next + 1, true);
                continue;
            }
            let waiting = self.queued.remove(next).expect("it was just looked at");
            self.start_window(waiting, jobs, now_micros);
        }
        match (mem::replace(&mut self.awaits_room, awaits_room), awaits_room) {
            (false, true) => self.pool.transit.start_waiting(),
            (true, false) => self.pool.transit.stop_waiting(),
            _ => {}
        }
    }

    fn start_window(&mut self, mut waiting: Waiting, jobs: &mut Jobs, now_micros: u64) {
        self.pool.transit.take(waiting.held_bytes);
        self.pool.transit.add_flash(waiting.held_bytes);
        (self.last_number, waiting.progress_micros) = (self.last_number + 1, now_micros);
        for part in 0..waiting.parts {
            let read = waiting.replies.deferred_mut(part).and_then(|deferred| deferred.read.take());
            if let Some(read) = read.filter(|read| !jobs.is_stalled(read, now_micros)) {
                waiting.unfinished += 1;
                jobs.start(Owner::Reply { round: self.last_number, part }, read, now_micros);
            }
        }
        match waiting.unfinished {
            0 => self.ready.push_back(waiting),
            _ => _ = self.reading.insert(self.last_number, waiting),
        }
    }

    /// A reply that has lost its read becomes a miss.
    fn give_up_overdue(&mut self, now_micros: u64) {
        let has_waited = |waiting: &Waiting, micros| now_micros >= waiting.progress_micros + micros;
        let overdue = self.reading.extract_if(.., |_, waiting| has_waited(waiting, READ_TIMEOUT_MICROS));
        self.ready.extend(overdue.map(|(_, waiting)| waiting));
        for waiting in self.sending.values_mut().filter(|waiting| has_waited(waiting, SLOW_CLIENT_MICROS)) {
            waiting.replies.drop_reads(Read::holds_up_writes);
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
            self.pool.transit.remove_flash(waiting.held_bytes);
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
                self.sending.insert(
                    waiting.connection,
                    Waiting { unfinished: 0, progress_micros: cx.now.micros, ..waiting },
                );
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

    /// Whether any will be sent without waiting for a client that is stuck.
    pub fn is_under_way(&self, now_micros: u64) -> bool {
        let is_moving = |waiting: &Waiting| now_micros < waiting.progress_micros + STUCK_CLIENT_MICROS;
        !(self.queued.is_empty() && self.reading.is_empty() && self.ready.is_empty())
            || self.sending.values().any(is_moving)
    }

    pub fn has_unfinished_sends(&self) -> bool {
        !self.sending.is_empty()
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
