//! A partition's own memory: a stack of bytes, charged to `-m` as it grows.
//!
//! The resident part has no holes, so all of it but the top can lie in huge pages, and giving
//! memory back never breaks one up in the middle.

use std::ptr::NonNull;
use std::sync::Arc;

use super::pool::Pool;
use crate::base::operation::PAGE_BYTES;
use crate::sys::mapping::{is_address_space_limited, out_of_memory};
/// Address space comes in pieces of this size. Nothing stored may straddle two.
pub use crate::sys::region::REGION_BYTES;
use crate::sys::region::{HUGE_PAGE_BYTES, Region, Untouched};

pub struct Arena {
    regions: Vec<Region>,
    resident: usize,
    /// Where the last growth began, until somebody has been asked to fault it in.
    untouched_from: Option<usize>,
    pool: Arc<Pool>,
}

impl Arena {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { regions: Vec::new(), resident: 0, untouched_from: None, pool: Arc::clone(pool) }
    }

    pub fn resident(&self) -> usize {
        self.resident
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
    ///
    /// For small steps that cannot wait. The pool's headroom is there for them, and items make it good.
    pub fn grow_to(&mut self, needed: usize) {
        if needed > self.resident && !self.can_grow_to(needed) {
            self.pool.stop_growing();
        }
        if !self.grow(needed) {
            out_of_memory(needed - self.resident);
        }
    }

    /// The same, unless the system is short of memory.
    #[must_use]
    pub fn try_grow_to(&mut self, needed: usize) -> bool {
        let has_grown = self.can_grow_to(needed) && self.grow(needed);
        if !has_grown {
            self.pool.warn_of_shortage();
        }
        has_grown
    }

    /// Whether the system would have the pool's headroom left.
    fn can_grow_to(&self, needed: usize) -> bool {
        let is_reserved = needed <= self.regions.len().max(1) * REGION_BYTES;
        self.pool.has_headroom(needed.saturating_sub(self.resident))
            && (is_reserved || self.pool.has_address_space(REGION_BYTES))
    }

    /// A huge page at once would inflate a small cache, or take a full one past its limit.
    pub fn grows_by_huge_page(&self) -> bool {
        self.resident.is_multiple_of(HUGE_PAGE_BYTES)
            && (self.resident > 0 || self.pool.large_pages)
            && self.pool.budget.has_room(2 * HUGE_PAGE_BYTES)
    }

    #[inline(always)]
    pub fn has_untouched(&self) -> bool {
        self.untouched_from.is_some()
    }

    /// If so, it cannot shrink for now.
    pub fn is_being_touched(&self) -> bool {
        self.resident > 0 && self.regions[(self.resident - 1) / REGION_BYTES].is_being_touched()
    }

    pub fn take_untouched(&mut self) -> Option<Untouched> {
        // Every lookup reads this cache line, so it is written only if there is something to take.
        let start = self.untouched_from?;
        self.untouched_from = None;
        (start < self.resident).then(|| self.regions[start / REGION_BYTES].untouched(start % REGION_BYTES))
    }

    fn grow(&mut self, needed: usize) -> bool {
        while self.resident < needed {
            if self.resident == self.regions.len() * REGION_BYTES {
                // More at once as it grows, since the kernel allows a process only so many mappings.
                let count = if is_address_space_limited() { 1 } else { 1 + self.regions.len() / 2 };
                let Some(more) = Region::reserve(count) else { return false };
                self.regions.extend(more);
            }
            let extent = self.resident - self.resident % HUGE_PAGE_BYTES;
            let take_whole = self.grows_by_huge_page();
            let extent_end = extent + HUGE_PAGE_BYTES;
            let top =
                if take_whole { extent_end } else { needed.next_multiple_of(PAGE_BYTES).min(extent_end) };
            if !self.regions[extent / REGION_BYTES].grow(top - (extent - extent % REGION_BYTES)) {
                return false;
            }
            self.pool.charge(top - self.resident);
            (self.untouched_from, self.resident) = (Some(self.resident), top);
        }
        true
    }

    /// Gives back up to one huge page of what lies above `needed`, unless it is being faulted in. False if
    /// there was nothing.
    pub fn shrink_toward(&mut self, needed: usize) -> bool {
        let needed = needed.next_multiple_of(PAGE_BYTES);
        if self.resident <= needed {
            return false;
        }
        let extent = (self.resident - 1) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES;
        let top = needed.max(extent);
        if !self.regions[extent / REGION_BYTES].shrink(top - (extent - extent % REGION_BYTES)) {
            return true;
        }
        self.pool.budget.refund(self.resident - top);
        self.resident = top;
        if top > 0 && top.is_multiple_of(REGION_BYTES) && is_address_space_limited() {
            self.regions.truncate(top / REGION_BYTES);
        }
        true
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.pool.budget.refund(self.resident);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_arena_takes_few_of_the_kernels_mappings() {
        // Nothing is touched, so this is only address space.
        let (mut arena, bytes) = (Arena::new(&Pool::new(usize::MAX / 2, 1, false, 0)), 32 << 30);
        arena.grow_to(bytes);
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let starts: Vec<_> = maps
            .lines()
            .map(|line| usize::from_str_radix(line.split('-').next().unwrap(), 16).unwrap())
            .collect();
        let mapping_of =
            |offset| starts.partition_point(|&start| start <= arena.pointer(offset).addr().get());
        let mut mappings: Vec<_> = (0..bytes).step_by(HUGE_PAGE_BYTES).map(mapping_of).collect();
        mappings.dedup();
        assert!(mappings.len() <= 24, "{}", mappings.len());
    }
}
