//! Remembers the keys that were evicted lately.
//!
//! A bucket is a word with three entries, and a new entry pushes the oldest out. An entry is an 11-bit
//! fingerprint above a [`Ghost`]. A wrong answer only puts an item in another queue.

use std::sync::Arc;

use crate::store::memory::arena::Arena;
use crate::store::memory::pool::Pool;
use crate::store::policy::Ghost;
use crate::sys::mapping::prefetch;

const BUCKET_BYTES: usize = 8;
const ENTRY_BITS: u32 = 21;
const FINGERPRINT_BITS: u32 = ENTRY_BITS - Ghost::BITS;
const RESIZE_STEP_BUCKETS: usize = 8 << 10;

pub struct Ghosts {
    arena: Arena,
    buckets: usize,
    wanted_buckets: usize,
}

/// Mixed, because the keys of one partition agree in some of the high bits.
#[inline]
fn fingerprint(hash: u64) -> u64 {
    (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FINGERPRINT_BITS)).max(1)
}

impl Ghosts {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { arena: Arena::new(pool), buckets: 0, wanted_buckets: 0 }
    }

    /// Moves a step toward a size that suits a cache of `items` and `bytes`: two entries for each item
    /// if that takes under 0.4% of the memory, and at least a byte for each.
    ///
    /// Resizing scrambles the contents, so it starts only when the size is well off. Above all it is
    /// slow to shrink: items get fewer when larger ones arrive, which is when ghosts are needed most.
    pub fn adapt(&mut self, items: usize, bytes: usize) {
        let ideal = (bytes / 256 / BUCKET_BYTES).clamp(items / BUCKET_BYTES, items * 2 / 3);
        let ideal = ideal.clamp(8, u32::MAX as usize);
        if ideal > self.wanted_buckets * 3 / 2 || ideal < self.wanted_buckets / 4 {
            self.wanted_buckets = ideal;
        }
        if self.buckets != self.wanted_buckets {
            let least = self.buckets.saturating_sub(RESIZE_STEP_BUCKETS);
            self.buckets = self.wanted_buckets.clamp(least, self.buckets + RESIZE_STEP_BUCKETS);
            self.arena.grow_to(self.buckets * BUCKET_BYTES);
            self.arena.shrink_toward(self.buckets * BUCKET_BYTES);
        }
    }

    /// If so, `adapt` shrinks it.
    pub fn is_oversized(&self, items: usize) -> bool {
        self.buckets > RESIZE_STEP_BUCKETS + 3 * items
    }

    #[inline]
    fn offset(&self, hash: u64) -> Option<usize> {
        let bucket = (u64::from(hash as u32) * self.buckets as u64) >> 32;
        (self.buckets > 0).then_some(bucket as usize * BUCKET_BYTES)
    }

    #[inline]
    fn bucket(&mut self, hash: u64) -> Option<&mut [u8; BUCKET_BYTES]> {
        self.arena.onward_mut(self.offset(hash)?).first_chunk_mut()
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        if let Some(offset) = self.offset(hash) {
            prefetch(self.arena.onward(offset).as_ptr());
        }
    }

    #[inline]
    pub fn remember(&mut self, hash: u64, ghost: Ghost) {
        if let Some(bucket) = self.bucket(hash) {
            let entry = fingerprint(hash) << Ghost::BITS | u64::from(ghost.bits());
            *bucket = (u64::from_le_bytes(*bucket) << ENTRY_BITS | entry).to_le_bytes();
        }
    }

    /// The key's bucket, where in it its entry starts, and its ghost.
    #[inline]
    fn find(&mut self, hash: u64) -> Option<(&mut [u8; BUCKET_BYTES], u32, Ghost)> {
        let bucket = self.bucket(hash)?;
        let (word, wanted) = (u64::from_le_bytes(*bucket), fingerprint(hash));
        let matches = |shift: &u32| word >> (shift + Ghost::BITS) & ((1 << FINGERPRINT_BITS) - 1) == wanted;
        let shift = [0, ENTRY_BITS, 2 * ENTRY_BITS].into_iter().find(matches)?;
        Some((bucket, shift, Ghost::from_bits((word >> shift) as u16)?))
    }

    /// Lets `change` alter the key's ghost, if it has one.
    #[inline]
    pub fn update(&mut self, hash: u64, change: impl FnOnce(&mut Ghost)) {
        let Some((bucket, shift, old)) = self.find(hash) else { return };
        let mut new = old;
        change(&mut new);
        if new != old {
            *bucket =
                (u64::from_le_bytes(*bucket) ^ u64::from(old.bits() ^ new.bits()) << shift).to_le_bytes();
        }
    }

    #[inline]
    pub fn take(&mut self, hash: u64) -> Option<Ghost> {
        let (bucket, shift, ghost) = self.find(hash)?;
        let (word, newer) = (u64::from_le_bytes(*bucket), (1 << shift) - 1);
        // The older entries close the gap, so that the next one pushes nothing out.
        let older = (word & (u64::MAX >> 1)) >> ENTRY_BITS & !newer;
        *bucket = (older | word & newer).to_le_bytes();
        Some(ghost)
    }

    pub fn resident(&self) -> usize {
        self.arena.resident()
    }

    pub fn arena_mut(&mut self) -> &mut Arena {
        &mut self.arena
    }

    pub fn into_arena(self) -> Arena {
        self.arena
    }
}
