//! Where in the arena each segment lies.
//!
//! Items are addressed by segment, so a segment can move to another frame without the index
//! noticing. That is how the arena shrinks: its top segment moves into a hole.

use std::sync::Arc;

use crate::store::memory::arena::Arena;
use crate::store::memory::pool::Pool;

const VACANT: u32 = u32::MAX;
/// The next huge page is taken this far ahead, so that it is resident before any write needs it.
const HUGE_PAGE_LEAD_BYTES: usize = 512 << 10;
/// Memory goes back in pieces of this many frames, each with a system call.
const TRIMMED_FRAMES_MIN: usize = 8;

/// Aligned, so that what a lookup reads here shares no cache line with what each write changes.
#[repr(align(64))]
pub struct Frames {
    arena: Arena,
    frame_bytes: usize,
    /// By segment.
    frame_of: Vec<u32>,
    /// By frame.
    segment_of: Vec<u32>,
    /// Vacant frames, and stale entries for frames that have since been cut off the top.
    holes: Vec<u32>,
    vacant: usize,
}

impl Frames {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self {
            arena: Arena::new(pool),
            frame_bytes: pool.segment_bytes,
            frame_of: Vec::new(),
            segment_of: Vec::new(),
            holes: Vec::new(),
            vacant: 0,
        }
    }

    #[inline]
    pub fn frame_bytes(&self) -> usize {
        self.frame_bytes
    }

    pub fn resident(&self) -> usize {
        self.arena.resident()
    }

    #[inline(always)]
    pub fn arena_mut(&mut self) -> &mut Arena {
        &mut self.arena
    }

    /// Bytes that are paid for and hold no segment.
    #[inline]
    pub fn spare_bytes(&self) -> usize {
        self.arena.resident() - (self.segment_of.len() - self.vacant) * self.frame_bytes
    }

    /// From `offset` on, to beyond the end of the segment.
    #[inline(always)]
    pub fn bytes(&self, segment: u32, offset: usize) -> &[u8] {
        self.arena.onward(self.frame_of[segment as usize] as usize * self.frame_bytes + offset)
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self, segment: u32, offset: usize) -> &mut [u8] {
        self.arena.onward_mut(self.frame_of[segment as usize] as usize * self.frame_bytes + offset)
    }

    /// False if the system is short of memory.
    #[must_use]
    pub fn add_spare(&mut self) -> bool {
        self.arena.try_grow_to(self.arena.resident() + self.frame_bytes)
    }

    fn pop_hole(&mut self) -> Option<u32> {
        let frames = self.segment_of.len();
        std::iter::from_fn(|| self.holes.pop()).find(|&frame| (frame as usize) < frames)
    }

    pub fn assign(&mut self, segment: u32) {
        let frame = match self.pop_hole() {
            Some(hole) => {
                self.vacant -= 1;
                hole
            }
            None => {
                self.segment_of.push(VACANT);
                self.arena.grow_to(self.segment_of.len() * self.frame_bytes);
                self.segment_of.len() as u32 - 1
            }
        };
        self.segment_of[frame as usize] = segment;
        if self.frame_of.len() <= segment as usize {
            self.frame_of.resize(segment as usize + 1, VACANT);
        }
        self.frame_of[segment as usize] = frame;
    }

    /// Call it when a frame has been taken.
    pub fn grow_ahead(&mut self) {
        if self.spare_bytes() < HUGE_PAGE_LEAD_BYTES && self.arena.grows_by_huge_page() {
            _ = self.add_spare();
        }
    }

    pub fn vacate(&mut self, segment: u32) {
        let frame = std::mem::replace(&mut self.frame_of[segment as usize], VACANT);
        self.segment_of[frame as usize] = VACANT;
        self.holes.push(frame);
        self.vacant += 1;
    }

    /// Gives a slice of the spare memory beyond `keep` frames back to the system.
    pub fn trim(&mut self, keep: usize, scratch: &mut Vec<u8>) {
        for _ in 0..self.vacant.saturating_sub(keep).min(TRIMMED_FRAMES_MIN) {
            let occupant = self.segment_of.pop().expect("a vacant frame implies a frame");
            if occupant == VACANT {
                self.vacant -= 1;
            } else {
                scratch.clear();
                scratch.extend_from_slice(&self.bytes(occupant, 0)[..self.frame_bytes]);
                self.assign(occupant);
                self.bytes_mut(occupant, 0)[..scratch.len()].copy_from_slice(scratch);
                break;
            }
        }
        let frames = self.segment_of.len() + keep.saturating_sub(self.vacant);
        if self.vacant <= keep || self.arena.resident() >= (frames + TRIMMED_FRAMES_MIN) * self.frame_bytes {
            self.arena.shrink_toward(frames * self.frame_bytes);
        }
    }

    pub fn into_arena(self) -> Arena {
        self.arena
    }
}
