//! A shard's own memory: a stack of bytes, charged to `-m` as it grows.
//!
//! The resident part has no holes, so all of it but the top can lie in huge pages, and giving
//! memory back never breaks one up in the middle. Only its shard touches it, which on a NUMA host
//! puts it on that shard's node.

use std::ptr::NonNull;
use std::sync::Arc;

use super::pool::Pool;
use crate::base::operation::PAGE_BYTES;
use crate::sys::mapping::{HUGE_PAGE_BYTES, Mapping};

/// Address space comes in pieces of this size. Nothing stored may straddle two.
pub const REGION_BYTES: usize = 32 << 20;

pub struct Arena {
    regions: Vec<Mapping>,
    resident: usize,
    pool: Arc<Pool>,
}

impl Arena {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { regions: Vec::new(), resident: 0, pool: Arc::clone(pool) }
    }

    pub fn resident(&self) -> usize {
        self.resident
    }

    #[inline]
    pub fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        &self.onward(offset)[..len]
    }

    #[inline]
    pub fn bytes_mut(&mut self, offset: usize, len: usize) -> &mut [u8] {
        &mut self.onward_mut(offset)[..len]
    }

    /// From `offset` to the end of its region, for callers that learn the length from the bytes.
    #[inline(always)]
    pub fn onward(&self, offset: usize) -> &[u8] {
        &self.regions[offset / REGION_BYTES].bytes()[offset % REGION_BYTES..]
    }

    #[inline(always)]
    pub fn onward_mut(&mut self, offset: usize) -> &mut [u8] {
        &mut self.regions[offset / REGION_BYTES].bytes_mut()[offset % REGION_BYTES..]
    }

    pub fn pointer(&self, offset: usize) -> NonNull<u8> {
        let base = self.regions[offset / REGION_BYTES].base();
        base.map_addr(|address| address.saturating_add(offset % REGION_BYTES))
    }

    /// Makes at least the first `needed` bytes usable, whether or not the budget has room.
    pub fn grow_to(&mut self, needed: usize) {
        while self.resident < needed {
            if self.resident == self.regions.len() * REGION_BYTES {
                self.regions.push(Mapping::new(REGION_BYTES));
            }
            let extent = self.resident - self.resident % HUGE_PAGE_BYTES;
            // A huge page at once would inflate a small cache, or take a full one past its limit.
            let take_whole = self.resident == extent
                && (extent > 0 || self.pool.large_pages)
                && self.pool.budget.has_room(2 * HUGE_PAGE_BYTES);
            let extent_end = extent + HUGE_PAGE_BYTES;
            let top =
                if take_whole { extent_end } else { needed.next_multiple_of(PAGE_BYTES).min(extent_end) };
            if top == extent_end {
                self.regions[extent / REGION_BYTES].advise_huge(extent % REGION_BYTES, true);
            }
            self.pool.charge(top - self.resident);
            self.resident = top;
        }
    }

    /// Gives back up to one huge page of what lies above `needed`. False if there was nothing.
    pub fn shrink_toward(&mut self, needed: usize) -> bool {
        let needed = needed.next_multiple_of(PAGE_BYTES);
        if self.resident <= needed {
            return false;
        }
        let extent = (self.resident - 1) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        let top = needed.max(extent);
        let region_start = extent - extent % REGION_BYTES;
        if top == region_start {
            self.regions.pop();
        } else {
            let region = &mut self.regions[extent / REGION_BYTES];
            if self.resident == extent + HUGE_PAGE_BYTES {
                region.advise_huge(extent - region_start, false);
            }
            region.release(top - region_start..self.resident - region_start);
        }
        self.pool.budget.refund(self.resident - top);
        self.resident = top;
        true
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.pool.budget.refund(self.resident);
    }
}
