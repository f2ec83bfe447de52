//! The segments that items are packed into, and the queues they stand in.
//!
//! Items are appended to an open segment and never move within one. A segment is freed the moment
//! its last item dies.

pub mod calendar;
mod frames;
pub mod record;
mod segment;

use std::sync::Arc;

use self::frames::Frames;
pub use self::segment::{Address, Cursor, Place, QueuedAt, Segment};
use super::memory::arena::Arena;
use super::memory::pool::Pool;
use super::policy::Position;
use crate::base::holdings::Queue;

const NONE: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Ends {
    oldest: u32,
    newest: u32,
    /// Open for each kind of [`Place`].
    open: [u32; 3],
    /// Neither this nor a newer one has been scanned for compression.
    unscanned: u32,
    /// The clock at which its younger half began, when last worked out.
    middle: u64,
    /// Live items, their bodies included.
    bytes: usize,
}

pub struct Log {
    frames: Frames,
    segments: Vec<Segment>,
    unused_numbers: Vec<u32>,
    last_serial: u32,
    queues: [Ends; Queue::EVERY.len()],
    /// Counts the bytes that were added. Those that replace deleted, overwritten or expired ones do
    /// not count, so that a key which is rewritten all the time does not age the others.
    clock: u64,
    evicted_bytes: u64,
    /// Counts all bytes that have joined a queue.
    written_bytes: u64,
    /// About how much the scan has passed without seeing it, since it last started.
    missed_bytes: usize,
    /// Dead records in segments that are not free yet.
    garbage_bytes: usize,
}

impl Log {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self {
            frames: Frames::new(pool),
            segments: Vec::new(),
            unused_numbers: Vec::new(),
            last_serial: 0,
            queues: [Ends {
                oldest: NONE,
                newest: NONE,
                open: [NONE; 3],
                unscanned: NONE,
                middle: u64::MAX,
                bytes: 0,
            }; Queue::EVERY.len()],
            clock: 0,
            evicted_bytes: 0,
            written_bytes: 0,
            missed_bytes: 0,
            garbage_bytes: 0,
        }
    }

    /// Makes the cursors of the log that it replaces lead nowhere.
    pub fn continue_serials(&mut self, old: &Self) {
        self.last_serial = old.last_serial;
    }

    /// At the first record of a segment that may be live.
    pub fn cursor(&self, number: u32) -> Cursor {
        let Segment { start, serial, .. } = self.segments[number as usize];
        Cursor { segment: number, offset: start, serial }
    }

    /// `None` if the cursor's segment has been freed.
    pub fn segment_at(&self, cursor: Cursor) -> Option<&Segment> {
        self.segments.get(cursor.segment as usize).filter(|it| it.serial == cursor.serial && it.end > 0)
    }

    /// The live records of a segment from `cursor` on, oldest first. Each moves the cursor past itself.
    #[inline]
    pub fn live_from<'a>(&'a self, cursor: &'a mut Cursor) -> impl Iterator<Item = (Address, &'a [u8])> {
        let segment = self.segment_at(*cursor);
        let bytes = segment.map_or(&[][..], |it| &self.frames.bytes(cursor.segment, 0)[..it.end as usize]);
        std::iter::from_fn(move || {
            while let Some(rest @ [_, ..]) = bytes.get(cursor.offset as usize..) {
                let ((len, is_live), offset) = (record::measure(rest), cursor.offset as usize);
                cursor.offset += len as u32;
                if is_live {
                    return Some((Address::new(cursor.segment, offset), rest));
                }
            }
            None
        })
    }

    /// Whether no record follows the cursor.
    pub fn is_at_end(&self, cursor: Cursor) -> bool {
        self.segment_at(cursor).is_none_or(|segment| cursor.offset >= segment.end)
    }

    /// From the record at `address` on, to beyond the end of its segment.
    #[inline(always)]
    pub fn record(&self, address: Address) -> &[u8] {
        self.frames.bytes(address.segment(), address.offset())
    }

    #[inline(always)]
    pub fn record_mut(&mut self, address: Address) -> &mut [u8] {
        self.frames.bytes_mut(address.segment(), address.offset())
    }

    /// By number. One that is not in use has no live bytes and ends at zero.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Records that nothing before `start` is live in a segment, and when what follows was stored.
    pub fn advance_start(&mut self, number: u32, start: u32, arrival: QueuedAt) {
        let segment = &mut self.segments[number as usize];
        (segment.start, segment.arrival) = (start, arrival);
    }

    #[inline]
    pub fn frames(&self) -> &Frames {
        &self.frames
    }

    pub fn frames_mut(&mut self) -> &mut Frames {
        &mut self.frames
    }

    pub fn into_arena(self) -> Arena {
        self.frames.into_arena()
    }

    pub fn segments_in_use(&self) -> usize {
        self.segments.len() - self.unused_numbers.len()
    }

    pub fn garbage_bytes(&self) -> usize {
        self.garbage_bytes
    }

    pub fn bytes_in(&self, queue: Queue) -> usize {
        self.queues[queue as usize].bytes
    }

    pub fn oldest(&self, queue: Queue) -> Option<u32> {
        Some(self.queues[queue as usize].oldest).filter(|&segment| segment != NONE)
    }

    /// The next segment of its queue.
    pub fn newer(&self, segment: u32) -> Option<u32> {
        Some(self.segments[segment as usize].newer).filter(|&segment| segment != NONE)
    }

    /// Those that may still be appended to.
    pub fn open_segments(&self) -> impl Iterator<Item = u32> {
        self.queues.iter().flat_map(|ends| ends.open).filter(|&segment| segment != NONE)
    }

    #[inline]
    pub fn live_bytes(&self) -> usize {
        self.queues.iter().map(|ends| ends.bytes).sum()
    }

    #[inline]
    pub fn first_arrival(&self, queue: Queue) -> Option<QueuedAt> {
        self.segments.get(self.queues[queue as usize].oldest as usize).map(|segment| segment.arrival)
    }

    /// The bytes that were added since the oldest item of a queue joined it.
    #[inline]
    pub fn age(&self, queue: Queue) -> Option<u64> {
        self.first_arrival(queue).map(|arrival| self.clock - arrival.clock)
    }

    pub fn find_middles(&mut self) {
        for queue in Queue::ALL {
            self.queues[queue as usize].middle = self.clock - self.age(queue).unwrap_or(0) / 2;
        }
    }

    /// Whether a segment was in the younger half of its queue at the last `find_middles`, or is newer.
    #[inline(always)]
    pub fn is_young(&self, segment: u32) -> bool {
        let segment = &self.segments[segment as usize];
        segment.arrival.clock > self.queues[segment.queue as usize].middle
    }

    /// Where an item of `segment` stands, which may know its own arrival.
    #[inline(always)]
    pub fn position(&self, segment: u32, own: Option<QueuedAt>) -> Position {
        let Segment { queue, arrival, .. } = self.segments[segment as usize];
        let clock = arrival.clock.max(own.map_or(0, |own| own.clock));
        Position { queue, age: self.clock - clock, queue_age: self.age(queue).unwrap_or(0) }
    }

    /// The arrival of an item that is about to be appended with `added_bytes` that are new to the log.
    #[inline]
    pub fn arrive(&mut self, added_bytes: usize, micros: u64) -> QueuedAt {
        self.clock = self.clock.max(self.evicted_bytes + (self.live_bytes() + added_bytes) as u64);
        QueuedAt { micros, clock: self.clock }
    }

    pub fn note_eviction(&mut self, size: u32) {
        self.evicted_bytes += u64::from(size);
    }

    /// Whether appending `len` bytes would take no new segment.
    pub fn has_room(&self, queue: Queue, len: usize) -> bool {
        self.fits(self.queues[queue as usize].open[0], len)
    }

    #[inline]
    fn fits(&self, segment: u32, len: usize) -> bool {
        self.segments
            .get(segment as usize)
            .is_some_and(|open| open.end as usize + len <= self.frames.frame_bytes())
    }

    /// Makes room for a record of `len` bytes whose item has `body_len` more elsewhere.
    #[inline(always)]
    pub fn append(&mut self, place: Place, len: usize, body_len: usize, arrival: QueuedAt) -> Address {
        let (queue, lane) = match place {
            Place::Newest(queue) => {
                self.written_bytes += (len + body_len) as u64;
                (queue, 0)
            }
            Place::Beside(segment) => {
                self.missed_bytes += if self.is_unscanned(segment) { len + body_len } else { 0 };
                (self.segments[segment as usize].queue, 1)
            }
            Place::Scanned(segment) => (self.segments[segment as usize].queue, 2),
        };
        let mut number = self.queues[queue as usize].open[lane];
        if !self.fits(number, len) {
            number = self.open(queue, place, arrival);
            self.queues[queue as usize].open[lane] = number;
        }
        let segment = &mut self.segments[number as usize];
        let address = Address::new(number, segment.end as usize);
        segment.end += len as u32;
        segment.live_bytes += len as u32;
        segment.body_bytes += body_len as u64;
        self.queues[queue as usize].bytes += len + body_len;
        address
    }

    #[cold]
    fn open(&mut self, queue: Queue, place: Place, now: QueuedAt) -> u32 {
        let (older, arrival, written_at) = match place {
            Place::Newest(_) => (self.queues[queue as usize].newest, now, self.written_bytes),
            Place::Beside(number) | Place::Scanned(number) => {
                let Segment { arrival, written_at, .. } = self.segments[number as usize];
                (number, arrival, written_at)
            }
        };
        self.last_serial = self.last_serial.wrapping_add(1);
        let segment = Segment {
            serial: self.last_serial,
            start: 0,
            end: 0,
            live_bytes: 0,
            body_bytes: 0,
            queue,
            arrival,
            written_at,
            older: NONE,
            newer: NONE,
        };
        let number = self.unused_numbers.pop().unwrap_or_else(|| {
            self.segments.push(segment);
            self.segments.len() as u32 - 1
        });
        assert!(number < 1 << 24, "a partition holds at most 2^24 segments; use more shards");
        self.segments[number as usize] = segment;
        self.frames.assign(number);
        self.frames.grow_ahead();
        self.link_after(older, number);
        if let Place::Newest(_) = place {
            self.await_scan(number);
        }
        number
    }

    /// Accounts for `len` bytes of the record at `address`, and `body_len` elsewhere, having died.
    #[inline]
    pub fn discard(&mut self, address: Address, len: usize, body_len: usize) {
        let number = address.segment();
        let segment = &mut self.segments[number as usize];
        assert!(len <= segment.live_bytes as usize, "more of a segment dies than is live");
        segment.live_bytes -= len as u32;
        segment.body_bytes -= body_len as u64;
        self.queues[segment.queue as usize].bytes -= len + body_len;
        self.garbage_bytes += len;
        if segment.live_bytes == 0 {
            assert_eq!(segment.body_bytes, 0, "pages outlive their records");
            self.garbage_bytes -= segment.end as usize;
            (segment.start, segment.end) = (0, 0);
            self.close(number);
            self.unlink(number);
            self.frames.vacate(number);
            self.unused_numbers.push(number);
        }
    }

    pub fn resize_body(&mut self, address: Address, old_len: usize, len: usize) {
        let segment = &mut self.segments[address.segment() as usize];
        segment.body_bytes = segment.body_bytes - old_len as u64 + len as u64;
        let queue = &mut self.queues[segment.queue as usize];
        queue.bytes = queue.bytes - old_len + len;
    }

    /// Appends no more to `segment`.
    pub fn close(&mut self, segment: u32) {
        let queue = self.segments[segment as usize].queue;
        for open in &mut self.queues[queue as usize].open {
            if *open == segment {
                *open = NONE;
            }
        }
    }

    /// Appends no more to segments that were opened over `age` ago. Their items are judged together.
    ///
    /// A cold segment stays open, since it may last very long and its empty end would be lost all that time.
    pub fn close_older_than(&mut self, age: u64) {
        for queue in Queue::ALL {
            let [newest, ..] = &mut self.queues[queue as usize].open;
            if self.segments.get(*newest as usize).is_some_and(|open| self.clock - open.arrival.clock > age) {
                *newest = NONE;
            }
        }
    }

    /// False for a segment that was closed early. Its empty end counts as no garbage, so no compaction frees it.
    pub fn is_mostly_filled(&self, segment: u32) -> bool {
        self.segments[segment as usize].end as usize >= self.frames.frame_bytes() / 4 * 3
    }

    /// Makes a segment the newest of `queue`.
    pub fn requeue(&mut self, number: u32, queue: Queue, micros: u64) {
        self.close(number);
        self.unlink(number);
        let segment = &mut self.segments[number as usize];
        let bytes = segment.live_bytes as usize + segment.body_bytes as usize;
        self.queues[segment.queue as usize].bytes -= bytes;
        self.queues[queue as usize].bytes += bytes;
        (segment.queue, segment.arrival) = (queue, QueuedAt { micros, clock: self.clock });
        self.written_bytes += bytes as u64;
        self.segments[number as usize].written_at = self.written_bytes;
        self.link_after(self.queues[queue as usize].newest, number);
        self.await_scan(number);
    }

    /// For the newest segment of its queue.
    fn await_scan(&mut self, number: u32) {
        let unscanned = &mut self.queues[self.segments[number as usize].queue as usize].unscanned;
        if *unscanned == NONE {
            *unscanned = number;
        }
    }

    fn is_unscanned(&self, number: u32) -> bool {
        let Segment { queue, written_at, .. } = self.segments[number as usize];
        self.segments
            .get(self.queues[queue as usize].unscanned as usize)
            .is_some_and(|first| first.written_at <= written_at)
    }

    /// The segment that has waited longest for the scan, if `young_bytes` have been written since.
    pub fn oldest_unscanned(&self, young_bytes: usize) -> Option<u32> {
        let written_at = |&number: &u32| self.segments[number as usize].written_at;
        let firsts = self.queues.iter().map(|ends| ends.unscanned).filter(|&number| number != NONE);
        firsts
            .min_by_key(written_at)
            .filter(|oldest| written_at(oldest) + young_bytes as u64 <= self.written_bytes)
    }

    /// Moves the scan past that segment, and returns its start and its live bytes.
    pub fn take_unscanned(&mut self, young_bytes: usize) -> Option<(Cursor, usize)> {
        let number = self.oldest_unscanned(young_bytes)?;
        let (segment, span) = (self.segments[number as usize], self.live_bytes() as u64 / 16);
        let ends = &mut self.queues[segment.queue as usize];
        ends.unscanned = segment.newer;
        if ends.open[0] == number {
            self.missed_bytes += self.frames.frame_bytes() - segment.end as usize;
        }
        // Its items must not join a segment that stands far from theirs, nor their own.
        let is_far = |open: &Segment| open.arrival.clock.abs_diff(segment.arrival.clock) > span;
        if ends.open[2] == number || self.segments.get(ends.open[2] as usize).is_some_and(is_far) {
            ends.open[2] = NONE;
        }
        Some((self.cursor(number), segment.live_bytes as usize + segment.body_bytes as usize))
    }

    pub fn restart_scan(&mut self) {
        self.queues.iter_mut().for_each(|ends| ends.unscanned = ends.oldest);
        self.missed_bytes = 0;
    }

    pub fn missed_bytes(&self) -> usize {
        self.missed_bytes
    }

    /// Something that the scan has passed, or will pass, is worth a later look.
    pub fn note_missed(&mut self, bytes: usize) {
        self.missed_bytes += bytes;
    }

    fn link_after(&mut self, older: u32, number: u32) {
        let queue = self.segments[number as usize].queue;
        let newer = self.segments.get(older as usize).map_or(NONE, |segment| segment.newer);
        self.join(queue, older, number);
        self.join(queue, number, newer);
    }

    fn unlink(&mut self, number: u32) {
        let Segment { queue, older, newer, written_at, .. } = self.segments[number as usize];
        if self.queues[queue as usize].unscanned == number {
            // Where eviction has caught up with the scan, that goes on with new items, which have longest to stay.
            let (behind, live_bytes) = ((self.written_bytes - written_at) as usize, self.live_bytes());
            let skips = older == NONE && behind > live_bytes / 8;
            self.queues[queue as usize].unscanned = if skips { NONE } else { newer };
            self.missed_bytes += if skips { self.bytes_in(queue) } else { 0 };
        }
        self.join(queue, older, newer);
    }

    fn join(&mut self, queue: Queue, older: u32, newer: u32) {
        let ends = &mut self.queues[queue as usize];
        *self.segments.get_mut(older as usize).map_or(&mut ends.oldest, |segment| &mut segment.newer) = newer;
        *self.segments.get_mut(newer as usize).map_or(&mut ends.newest, |segment| &mut segment.older) = older;
    }
}
