//! Lets any thread start loading a key's bucket without entering the partition.
//!
//! The numbers here may be out of date, which only wastes a prefetch. So accesses are relaxed.

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};

use super::tables::{self, Tables};
use crate::store::memory::arena::REGION_BYTES;

/// Enough for 100 million items in a partition. Tables beyond get no hint.
const REGIONS: usize = 127;

#[repr(C, align(64))]
pub struct IndexHint {
    tables: AtomicUsize,
    regions: [AtomicPtr<u8>; REGIONS],
}

impl Default for IndexHint {
    fn default() -> Self {
        Self { tables: AtomicUsize::new(0), regions: std::array::from_fn(|_| AtomicPtr::default()) }
    }
}

impl IndexHint {
    /// Call it whenever a table has been added or removed.
    pub(super) fn publish(&self, tables: &Tables) {
        let last = tables.count() - 1;
        let offset = tables::slot_offset(last);
        if let Some(region) = self.regions.get(offset / REGION_BYTES) {
            region.store(tables.start(last).wrapping_sub(offset % REGION_BYTES), Relaxed);
        }
        self.tables.store(tables.count(), Relaxed);
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        let count = self.tables.load(Relaxed);
        let offset = tables::slot_offset(tables::number_of(hash, count, tables::mask_for(count)));
        if let Some(region) = self.regions.get(offset / REGION_BYTES) {
            tables::prefetch_bucket(region.load(Relaxed).wrapping_add(offset % REGION_BYTES), hash);
        }
    }
}
