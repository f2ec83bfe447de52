//! What the bodies take from the heap: each itself, its list of pages, and its slot in the store.
//!
//! The allocator cannot give back a page on which one body is left. So the heap of those that have gone stays
//! charged, for the next ones, for as long as the others are enough to hold it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::budget::Budget;
use crate::base::operation::PAGE_BYTES;

const BODY_BYTES: usize = 160;
const PLACES_PER_PAGE: u64 = (PAGE_BYTES / BODY_BYTES) as u64;

/// The places that are charged, above 32 bits for those in use. No other memory is published through it.
#[derive(Default)]
pub struct BodyHeap(AtomicU64);

impl BodyHeap {
    pub fn add(&self, bodies: usize, budget: &Budget) {
        let (old, new) = self.change(bodies as i64);
        if new > old {
            budget.charge((new - old) * BODY_BYTES);
        }
    }

    pub fn remove(&self, bodies: usize, budget: &Budget) {
        let (old, new) = self.change(-(bodies as i64));
        if new < old {
            budget.refund((old - new) * BODY_BYTES);
        }
    }

    /// Returns the places that were charged, and those that are now.
    fn change(&self, bodies: i64) -> (usize, usize) {
        let changed = |word: u64| {
            let used = u64::from(word as u32).strict_add_signed(bodies);
            (word >> 32).clamp(used, used * PLACES_PER_PAGE) << 32 | used
        };
        let old = self.0.update(Relaxed, Relaxed, changed);
        ((old >> 32) as usize, (changed(old) >> 32) as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_places_stay_charged_until_too_few_bodies_are_left_to_hold_them() {
        let (heap, budget) = (BodyHeap::default(), Budget::new(1 << 30, 1));
        heap.add(1000, &budget);
        heap.remove(750, &budget);
        heap.add(250, &budget);
        assert_eq!(budget.used(), 1000 * BODY_BYTES);
        heap.remove(498, &budget);
        assert!((PAGE_BYTES..=2 * PAGE_BYTES).contains(&budget.used()));
        heap.remove(2, &budget);
        assert_eq!(budget.used(), 0);
    }
}
