//! Which segment of a partition is looked through next for values to compress.
//!
//! Each segment is scanned once after it has joined a queue, when the newest part of the partition has passed
//! it. Its compressed items and then the rest move to segments that stand beside it, so that no item's place in
//! its queue changes, and the segment is freed whole.

use super::codec::VALUE_BYTES_MAX;
use crate::store::log::{Cursor, Log};
use crate::store::memory::pool::Pool;

/// The newest values are the likeliest to be read or replaced, so one part in this many stays plain. A
/// transfer compresses those too, which is its margin if its own dictionaries turn out a little worse.
const YOUNG_PART: usize = 16;
/// All is scanned again, at most once a second, when one part in this many has escaped the scan.
const MISSED_PART: usize = 16;
/// A value takes at most one part in this many of a partition, which bounds the buffers in a small cache.
const VALUE_PART: usize = 64;
/// After segments in which all values were of kinds that do not compress, up to this many are passed over.
const SKIPPED_MAX: u32 = 7;
/// A segment is emptied if compression has left one part in this many of it unused.
const UNUSED_PART: usize = 8;
/// A shard that has had something to scan looks for more by itself for this long.
const POLLING_MICROS: u64 = 100_000;

pub enum ScanStep {
    /// Copy values out from here on, and call `advance`.
    Copy(Cursor),
    /// Move the remaining items from here on, and call `advance`.
    Move(Cursor),
    /// A segment has been passed over, with so many bytes.
    Skipped(usize),
    Done,
}

#[derive(Default)]
pub struct Scan {
    /// Where the next slice begins.
    cursor: Option<Cursor>,
    is_moving: bool,
    has_copied: bool,
    has_compressed: bool,
    /// How many more segments are passed over, and how many were the last time.
    skips_left: u32,
    skips: u32,
    readied: u64,
    restarted_at: u32,
    polled_until: u64,
}

fn partition_bytes(pool: &Pool) -> usize {
    pool.budget.limit() / pool.budget.partitions()
}

impl Scan {
    pub fn value_bytes_max(pool: &Pool) -> usize {
        VALUE_BYTES_MAX.min(partition_bytes(pool) / VALUE_PART)
    }

    /// Starts again from the oldest segments if a kind has become ready since the last call.
    pub fn follow_dictionaries(&mut self, log: &mut Log, readied: u64) {
        if std::mem::replace(&mut self.readied, readied) != readied {
            log.restart_scan();
            (self.skips_left, self.skips) = (0, 0);
        }
    }

    /// The same if it has nothing else to do, and has missed much.
    pub fn make_up(&mut self, log: &mut Log, pool: &Pool, second: u32) -> bool {
        let is_due = log.missed_bytes() > partition_bytes(pool) / MISSED_PART && second > self.restarted_at;
        if is_due {
            log.restart_scan();
            self.restarted_at = second;
        }
        is_due
    }

    /// If it `is_urgent`, it leaves nothing out.
    pub fn next(&mut self, log: &mut Log, pool: &Pool, is_urgent: bool) -> ScanStep {
        if let Some(cursor) = self.cursor {
            if !log.is_at_end(cursor) {
                return if self.is_moving { ScanStep::Move(cursor) } else { ScanStep::Copy(cursor) };
            }
            let unused =
                log.segment_at(cursor).map_or(0, |segment| pool.segment_bytes - segment.live_bytes as usize);
            if self.has_compressed && !self.is_moving && unused >= pool.segment_bytes / UNUSED_PART {
                log.close(cursor.segment);
                (self.cursor, self.is_moving) = (Some(log.cursor(cursor.segment)), true);
                return ScanStep::Move(log.cursor(cursor.segment));
            }
            self.skips = if self.has_copied { 0 } else { SKIPPED_MAX.min(2 * self.skips + 1) };
            (self.cursor, self.skips_left) = (None, self.skips);
        }
        let young_bytes = if is_urgent { 2 * pool.segment_bytes } else { partition_bytes(pool) / YOUNG_PART };
        let Some((cursor, bytes)) = log.take_unscanned(young_bytes) else { return ScanStep::Done };
        if self.skips_left > 0 && !is_urgent {
            self.skips_left -= 1;
            return ScanStep::Skipped(bytes);
        }
        (self.cursor, self.is_moving, self.has_copied, self.has_compressed) =
            (Some(cursor), false, false, false);
        ScanStep::Copy(cursor)
    }

    /// `is_promising` unless the slice had only values of kinds that are passed over.
    pub fn advance(&mut self, cursor: Cursor, is_promising: bool) {
        self.cursor = Some(cursor);
        self.has_copied |= is_promising;
    }

    /// In the segment of the last slice.
    pub fn cursor(&self) -> Option<Cursor> {
        self.cursor
    }

    pub fn note_compressed(&mut self) {
        self.has_compressed = true;
    }

    /// Says that the partition's shard has just had work here, and returns until when it is to look for more.
    pub fn keep_polling(&mut self, now_micros: u64) -> u64 {
        self.polled_until = now_micros + POLLING_MICROS;
        self.polled_until
    }

    /// Whether there is something to scan that the partition's shard may sleep through.
    #[inline]
    pub fn is_unattended(&self, log: &Log, pool: &Pool, now_micros: u64) -> bool {
        now_micros >= self.polled_until && log.oldest_unscanned(partition_bytes(pool) / YOUNG_PART).is_some()
    }
}
