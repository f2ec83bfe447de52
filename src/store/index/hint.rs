//! Lets any thread start loading a key's bucket without entering the partition.
//!
//! The numbers here may be out of date, which only wastes a prefetch. So accesses are relaxed.

use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::Relaxed};

use super::tables::{self, SLOT_BYTES, SLOTS_PER_REGION, Tables};

/// Enough for 100 million items in a partition. Tables beyond get no hint.
const REGIONS: usize = 127;

#[repr(C, align(64))]
pub struct IndexHint {
    tables: AtomicU32,
    mask: AtomicU32,
    /// By region, where table 0 would start if all tables before the region's lay right below it.
    origins: [AtomicPtr<u8>; REGIONS],
}

impl Default for IndexHint {
    fn default() -> Self {
        Self {
            tables: AtomicU32::new(0),
            mask: AtomicU32::new(0),
            origins: std::array::from_fn(|_| AtomicPtr::default()),
        }
    }
}

impl IndexHint {
    /// Call it whenever a table has been added or removed.
    pub(super) fn publish(&self, tables: &Tables) {
        let last = tables.count() - 1;
        if let Some(origin) = self.origins.get(last / SLOTS_PER_REGION) {
            origin.store(tables.start(last).wrapping_sub(last * SLOT_BYTES), Relaxed);
        }
        self.tables.store(tables.count() as u32, Relaxed);
        self.mask.store(tables::mask_for(tables.count()) as u32, Relaxed);
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        let (count, mask) = (self.tables.load(Relaxed), self.mask.load(Relaxed));
        let number = tables::number_of(hash, count as usize, mask as usize);
        if let Some(origin) = self.origins.get((number as u32 / SLOTS_PER_REGION as u32) as usize) {
            tables::prefetch_bucket(origin.load(Relaxed).wrapping_add(number * SLOT_BYTES), hash);
        }
    }
}
