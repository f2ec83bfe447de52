//! A segment of the log, and the ways to name a place in one.

use crate::base::holdings::Queue;

/// A segment number above a 16-bit offset. Forty bits in all, so a partition can hold a terabyte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub u64);

impl Address {
    #[inline]
    pub fn new(segment: u32, offset: usize) -> Self {
        Self(u64::from(segment) << 16 | offset as u64)
    }

    #[inline]
    pub fn segment(self) -> u32 {
        (self.0 >> 16) as u32
    }

    #[inline]
    pub fn offset(self) -> usize {
        self.0 as usize & 0xffff
    }
}

/// When an item joined its queue.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueuedAt {
    pub micros: u64,
    /// By the log's own clock.
    pub(super) clock: u64,
}

/// Where an appended item goes.
#[derive(Clone, Copy)]
pub enum Place {
    Newest(Queue),
    /// About where this segment stands, so that being compacted does not make an item young.
    Beside(u32),
    /// The same for the items of a segment that is being scanned for compression.
    Scanned(u32),
}

#[derive(Clone, Copy)]
pub struct Segment {
    /// Nothing before this offset is live.
    pub start: u32,
    pub end: u32,
    pub live_bytes: u32,
    /// What its live items have in pages.
    pub body_bytes: u64,
    pub queue: Queue,
    /// That of its oldest item.
    pub arrival: QueuedAt,
    /// The log's `written_bytes` when it joined its queue.
    pub(super) written_at: u64,
    /// Numbers are used again, and this is not.
    pub(super) serial: u32,
    pub(super) older: u32,
    pub(super) newer: u32,
}

/// A place in a segment, for work that takes several stays. The segment may be freed in between.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub segment: u32,
    pub offset: u32,
    pub(super) serial: u32,
}
