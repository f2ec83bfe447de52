//! Remembers the keys that were evicted from probation lately, as in S3-FIFO.
//!
//! One 16-bit fingerprint a slot, overwritten by the next key that lands there. A wrong answer only
//! puts an item in the other queue.

use std::sync::Arc;

use crate::store::memory::arena::Arena;
use crate::store::memory::pool::Pool;
use crate::sys::mapping::prefetch;

const RESIZE_STEP_SLOTS: usize = 32 << 10;

pub struct Ghosts {
    arena: Arena,
    slots: usize,
    wanted_slots: usize,
}

impl Ghosts {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { arena: Arena::new(pool), slots: 0, wanted_slots: 0 }
    }

    /// Moves a step toward a size that suits a cache of `items`. Resizing scrambles the contents,
    /// so it starts only when the size is well off. Above all it is slow to shrink: items get fewer
    /// when larger ones arrive, which is when ghosts are needed most.
    pub fn adapt(&mut self, items: usize) {
        let ideal = (items / 2).clamp(1, u32::MAX as usize);
        if ideal > self.wanted_slots * 3 / 2 || ideal < self.wanted_slots / 4 {
            self.wanted_slots = ideal;
        }
        if self.slots != self.wanted_slots {
            let (least, most) =
                (self.slots.saturating_sub(RESIZE_STEP_SLOTS), self.slots + RESIZE_STEP_SLOTS);
            self.slots = self.wanted_slots.clamp(least, most);
            self.arena.grow_to(self.slots * 2);
            self.arena.shrink_toward(self.slots * 2);
        }
    }

    pub fn is_oversized(&self, items: usize) -> bool {
        self.slots > RESIZE_STEP_SLOTS + 2 * items
    }

    #[inline]
    fn locate(&self, hash: u64) -> Option<(usize, [u8; 2])> {
        let slot = (u64::from(hash as u32) * self.slots as u64) >> 32;
        // Mixed, because the keys of one shard agree in some of the high bits.
        let fingerprint = (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as u16;
        (self.slots > 0).then_some((slot as usize * 2, fingerprint.max(1).to_le_bytes()))
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        if let Some((offset, _)) = self.locate(hash) {
            prefetch(self.arena.bytes(offset, 2).as_ptr());
        }
    }

    #[inline]
    pub fn remember(&mut self, hash: u64) {
        if let Some((offset, fingerprint)) = self.locate(hash) {
            self.arena.bytes_mut(offset, 2).copy_from_slice(&fingerprint);
        }
    }

    #[inline]
    pub fn take(&mut self, hash: u64) -> bool {
        self.locate(hash).is_some_and(|(offset, fingerprint)| {
            let slot = self.arena.bytes_mut(offset, 2);
            let found = *slot == fingerprint;
            if found {
                slot.fill(0);
            }
            found
        })
    }

    pub fn resident(&self) -> usize {
        self.arena.resident()
    }

    pub fn into_arena(self) -> Arena {
        self.arena
    }
}
