//! The replies of rounds that have run, and that wait for values from flash.
//!
//! The reads of a round run side by side, and their pages count among the transfers. A round pauses once
//! its replies hold a few MiB, so a large multi-get holds little memory and pins few extents.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use super::jobs::{Jobs, Owner, READ_TIMEOUT_MICROS};
use crate::base::counters::Event;
use crate::base::operation::PAGE_BYTES;
use crate::shard::client::Clients;
use crate::shard::context::{ConnectionId, Context};
use crate::shard::output::Output;
use crate::shard::piece::Piece;
use crate::shard::replies::{Deferred, Part, Replies};
use crate::shard::route::{Attempt, Router};
use crate::store::{KeyHasher, Pool};
use crate::store::{Read, ReadFailure};

/// No larger than a round's replies from RAM, so it need not queue behind large ones for memory.
const SMALL_READS_BYTES: usize = 64 << 10;
/// Twice what a successor takes of unsent values at least.
const FROZEN_BYTES_MIN: usize = 16 << 20;

struct WaitingReply {
    connection: ConnectionId,
    replies: Replies,
    /// How many of its reads are out.
    unfinished: usize,
    /// What they take of the memory for transfers.
    bytes: usize,
    progress_micros: u64,
}

pub struct WaitingReplies {
    pool: Arc<Pool>,
    hasher: KeyHasher,
    /// They wait only for a place in the disk's queue.
    small: VecDeque<WaitingReply>,
    large: VecDeque<WaitingReply>,
    /// Room goes to the oldest and the newest in turn, so that neither waits for a whole crowd.
    takes_newest: bool,
    reading: BTreeMap<u64, WaitingReply>,
    ready: VecDeque<WaitingReply>,
    last_number: u64,
    checked_second: u32,
    /// It counts among the transfers that wait for room, so that stalled ones make way.
    awaits_room: bool,
    /// Reads that have failed, whose items are still to be removed.
    failed: Vec<Read>,
}

impl WaitingReplies {
    pub fn new(pool: &Arc<Pool>) -> Self {
        let (small, large, reading, ready, failed) = Default::default();
        let (hasher, pool) = (pool.hasher(), Arc::clone(pool));
        Self {
            pool,
            hasher,
            small,
            large,
            takes_newest: false,
            reading,
            ready,
            last_number: 0,
            checked_second: 0,
            awaits_room: false,
            failed,
        }
    }

    pub fn take_from(&mut self, output: &mut Output) {
        for (connection, mut replies) in output.drain_unready() {
            let bytes = replies.reads().flat_map(|(_, read)| read.as_ref().map(Read::page_bytes)).sum();
            let queue = if bytes > SMALL_READS_BYTES { &mut self.large } else { &mut self.small };
            queue.push_back(WaitingReply { connection, replies, unfinished: 0, bytes, progress_micros: 0 });
        }
    }

    /// Starts the reads of the rounds for which there is room.
    pub fn start(&mut self, jobs: &mut Jobs, clients: &mut Clients, cx: &mut Context) {
        let (now_micros, share) = (cx.now.micros, self.pool.transit_share());
        if mem::replace(&mut self.checked_second, cx.now.seconds) != cx.now.seconds {
            // A reply that has lost its read becomes a miss.
            let is_overdue =
                |waiting: &WaitingReply| now_micros >= waiting.progress_micros + READ_TIMEOUT_MICROS;
            let overdue = self.reading.extract_if(.., |_, waiting| is_overdue(waiting));
            self.ready.extend(overdue.map(|(_, waiting)| waiting));
        }
        while let Some(waiting) = self.small.pop_front_if(|_| !jobs.is_full(now_micros)) {
            self.start_reads(waiting, jobs, now_micros);
        }
        let mut awaits_room = false;
        while !self.large.is_empty() && !jobs.is_full(now_micros) {
            // Reads always have half a share. The rest may be values from RAM in these very replies.
            let (bytes, flash_bytes) = (self.pool.transit.bytes(), self.pool.transit.flash_bytes());
            awaits_room = !clients.is_frozen() && bytes >= share && flash_bytes >= share / 2;
            if awaits_room {
                break;
            }
            let next = if self.takes_newest { self.large.pop_back() } else { self.large.pop_front() };
            let waiting = next.expect("checked above");
            self.takes_newest = !self.takes_newest;
            // No room will come free any more, and all clients are waiting for the handover.
            if clients.is_frozen() && flash_bytes + waiting.bytes > (2 * share).max(FROZEN_BYTES_MIN) {
                clients.abort(waiting.connection, cx);
            } else {
                self.start_reads(waiting, jobs, now_micros);
            }
        }
        match (mem::replace(&mut self.awaits_room, awaits_room), awaits_room) {
            (false, true) => self.pool.transit.start_waiting(),
            (true, false) => self.pool.transit.stop_waiting(),
            _ => {}
        }
    }

    fn start_reads(&mut self, mut waiting: WaitingReply, jobs: &mut Jobs, now_micros: u64) {
        self.pool.transit.take(waiting.bytes);
        self.pool.transit.add_flash(waiting.bytes);
        (self.last_number, waiting.progress_micros) = (self.last_number + 1, now_micros);
        for (part, read) in waiting.replies.reads() {
            if let Some(read) = read.take().filter(|read| !jobs.is_stalled(read, now_micros)) {
                waiting.unfinished += 1;
                jobs.start(Owner::Reply { round: self.last_number, part }, read, now_micros);
            }
        }
        match waiting.unfinished {
            0 => self.ready.push_back(waiting),
            _ => _ = self.reading.insert(self.last_number, waiting),
        }
    }

    pub fn finish(&mut self, number: u64, part: usize, read: Read, cx: &Context) {
        let Some(waiting) = self.reading.get_mut(&number) else { return };
        waiting.replies.return_read(part, read);
        waiting.unfinished -= 1;
        waiting.progress_micros = cx.now.micros;
        if waiting.unfinished == 0 {
            self.ready.extend(self.reading.remove(&number));
        }
    }

    /// Writes the replies whose values have been read, while the output has room.
    pub fn write(
        &mut self,
        router: &mut Router,
        clients: &mut Clients,
        output: &mut Output,
        cx: &mut Context,
    ) {
        while let Some(mut waiting) = self.ready.pop_front_if(|_| !output.is_full()) {
            if waiting.replies.has_failed_reload() {
                // The client may have the start of that value, so it cannot be told of a miss.
                cx.counters.count(Event::FlashAbandoned);
                clients.abort(waiting.connection, cx);
            } else {
                while let Some((before, part)) = waiting.replies.pop_part() {
                    output.put(before);
                    match part {
                        Part::Piece(piece) => output.push(piece),
                        Part::Deferred(deferred) => self.render(*deferred, router, output, cx),
                        Part::Reload(read, range) => {
                            put_range(read.expect("it has not failed"), range, output)
                        }
                    }
                }
                output.put(waiting.replies.last_bytes());
                output.seal(waiting.connection);
                if waiting.replies.value_bytes() > 0 {
                    clients.restart_progress(waiting.connection, cx);
                }
            }
            self.pool.transit.remove_flash(waiting.bytes);
            self.pool.transit.give_back(waiting.bytes);
        }
        let Self { failed, hasher, .. } = self;
        failed.retain(|read| !recache(read, hasher, router, cx));
    }

    fn render(&mut self, mut deferred: Deferred, router: &mut Router, output: &mut Output, cx: &mut Context) {
        let read = deferred.read.take();
        cx.counters.count(Event::FlashWanted);
        match read.as_ref().and_then(Read::outcome).zip(read) {
            Some((Ok(()), read)) => {
                // While others wait for room, a second copy would only push out values that replies hold.
                if deferred.is_read_often && self.pool.transit.waiting() == 0 {
                    recache(&read, &self.hasher, router, cx);
                }
                let (len, rest) = (read.locator().len as usize, &mut [0; PAGE_BYTES]);
                let (pages, rest) = read.into_parts(0..len, rest);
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
        self.small.is_empty() && self.large.is_empty() && self.reading.is_empty() && self.ready.is_empty()
    }

    pub fn has_work(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn has_retries(&self) -> bool {
        !(self.small.is_empty() && self.large.is_empty() && self.failed.is_empty())
    }
}

fn put_range(read: Read, range: Range<usize>, output: &mut Output) {
    let rest = &mut [0; PAGE_BYTES];
    let (pages, rest) = read.into_parts(range, rest);
    pages.into_iter().for_each(|(body, offset)| output.push(Piece::Body(body, offset)));
    output.put(rest);
}

/// False if the partition is taken.
fn recache(read: &Read, hasher: &KeyHasher, router: &mut Router, cx: &mut Context) -> bool {
    let partition = hasher.partition(read.key().hash);
    router
        .visit(partition, Attempt::Spinning, cx, |store, cx| store.flash().recache(&mut cx.counters, read))
        .is_some()
}
