//! What is remembered of an evicted item.
//!
//! ```text
//!  9         8       7 6    0
//! | counted | queue+1 | tick |
//! ```
//!
//! In place of the queue, zero stands for a value of a flood, which was on probation.

use crate::base::holdings::Queue;

/// A turnover is the eviction of as many bytes as the cache holds.
pub const TICKS_PER_TURNOVER: u16 = 32;
/// The tick wraps around after twice as many.
const TURNOVERS_MAX: u16 = 2;

const TICK: u16 = 0x7f;
const QUEUE_SHIFT: u32 = 7;
const COUNTED: u16 = 1 << 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ghost(u16);

impl Ghost {
    pub const BITS: u32 = 10;

    #[inline]
    pub(super) fn new(queue: Queue, tick: u64) -> Self {
        Self((queue as u16 + 1) << QUEUE_SHIFT | tick as u16 & TICK)
    }

    #[inline]
    pub(super) fn of_flood(tick: u64) -> Self {
        // A tick older, rather than no ghost at all.
        Self(if tick as u16 & TICK == 0 { TICK } else { tick as u16 & TICK })
    }

    /// Ignores the bits above its own. Zero is no ghost.
    #[inline]
    pub fn from_bits(bits: u16) -> Option<Self> {
        Some(Self(bits & ((1 << Self::BITS) - 1))).filter(|ghost| ghost.0 != 0)
    }

    #[inline]
    pub fn bits(self) -> u16 {
        self.0
    }

    /// The queue that evicted it.
    pub fn queue(self) -> Queue {
        Queue::ALL[usize::from(self.0 >> QUEUE_SHIFT & 3).saturating_sub(1)]
    }

    pub(super) fn is_of_flood(self) -> bool {
        self.0 >> QUEUE_SHIFT & 3 == 0
    }

    /// How long ago it was evicted, unless that is too long to matter.
    pub(super) fn turnovers(self, tick: u64) -> Option<f32> {
        let ticks = (tick as u16).wrapping_sub(self.0) & TICK;
        (ticks < TURNOVERS_MAX * TICKS_PER_TURNOVER).then(|| f32::from(ticks) / f32::from(TICKS_PER_TURNOVER))
    }

    /// Whether a read has missed it.
    pub(super) fn was_read(self) -> bool {
        self.0 & COUNTED != 0
    }

    /// True the first time.
    pub(super) fn count_once(&mut self) -> bool {
        let is_first = !self.was_read();
        self.0 |= COUNTED;
        is_first
    }
}
