//! A shard's own supply of pages, so that a large value costs no write to a cache line that all shards share.
//!
//! What it holds is charged to the budget, and changes hands with the pool in bundles. A body goes back to
//! the cache that it came from, whichever thread frees it, so a shard gets back what it uses.

use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;

use super::idle::{RUN_PAGES, sort_out_runs};
use super::page::Page;
use super::pool::{PAGE_COST_BYTES, Pool};

/// The overhead of this many bodies is charged at once.
const BUNDLE_BODIES: usize = 32;

pub struct PageCache {
    pool: Arc<Pool>,
    shard: usize,
    /// Only ever tried. Whoever finds it taken deals with the pool.
    free: CachePadded<Mutex<FreeList>>,
}

#[derive(Default)]
struct FreeList {
    /// Kept apart as among the pool's idle pages. The next to be taken are last.
    runs: Vec<Page>,
    scattered: Vec<Page>,
    /// How many bodies' overhead is paid for.
    bodies: usize,
    /// It holds up to twice this. Zero while it is not in use, when it takes nothing back.
    bundle_pages: usize,
}

impl FreeList {
    fn len(&self) -> usize {
        self.runs.len() + self.scattered.len()
    }

    fn add(&mut self, pages: &mut Vec<Page>) {
        if pages.len() < RUN_PAGES {
            self.scattered.append(pages);
        } else {
            sort_out_runs(pages.drain(..), &mut self.runs, &mut self.scattered);
        }
    }

    /// It must have so many.
    fn take(&mut self, count: usize, into: &mut Vec<Page>) {
        let Self { runs, scattered, .. } = self;
        let in_runs = runs.len().min(count / RUN_PAGES * RUN_PAGES);
        if in_runs > 0 {
            into.extend(runs.drain(runs.len() - in_runs..));
        }
        if scattered.len() < count - in_runs {
            scattered.extend(runs.drain(runs.len() - RUN_PAGES..));
        }
        into.extend(scattered.drain(scattered.len() - (count - in_runs)..));
    }

    /// Leaves at most `kept`: those that were used last, and may be in a processor's cache.
    fn take_surplus(&mut self, kept: usize) -> Vec<Page> {
        let kept_in_runs =
            self.runs.len().min((kept - self.scattered.len().min(kept / 2)) / RUN_PAGES * RUN_PAGES);
        let scattered = self.scattered.drain(..self.scattered.len().saturating_sub(kept - kept_in_runs));
        self.runs.drain(..self.runs.len() - kept_in_runs).chain(scattered).collect()
    }
}

impl PageCache {
    pub fn new(pool: &Arc<Pool>, shard: usize) -> Arc<Self> {
        Arc::new(Self { pool: Arc::clone(pool), shard, free: CachePadded::default() })
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn shard(&self) -> usize {
        self.shard
    }

    /// Pays for a body that will have `pages`. False if that is too many for it.
    pub(super) fn start_body(&self, pages: usize) -> bool {
        let (Ok(mut free), budget) = (self.free.try_lock(), &self.pool.budget) else { return false };
        if free.bundle_pages == 0 && pages * PAGE_COST_BYTES <= budget.credit_each() {
            free.bundle_pages = budget.credit_each() / PAGE_COST_BYTES;
            budget.grant_credit(free.bundle_pages * PAGE_COST_BYTES);
        }
        if pages > free.bundle_pages || free.bundle_pages == 0 {
            return false;
        }
        if free.bodies == 0 {
            self.pool.add_bodies(BUNDLE_BODIES);
            free.bodies = BUNDLE_BODIES;
        }
        free.bodies -= 1;
        true
    }

    /// Appends `count` pages that have been charged, or else none.
    pub(super) fn take(&self, count: usize, into: &mut Vec<Page>) -> bool {
        let Some(mut free) = self.free.try_lock().ok().filter(|free| count <= free.bundle_pages) else {
            return false;
        };
        if free.len() < count {
            let (more, mut bundle) = (free.bundle_pages + count - free.len(), Vec::new());
            if !self.pool.try_take_pages(more, &mut bundle) {
                return false;
            }
            free.add(&mut bundle);
        }
        free.take(count, into);
        true
    }

    /// Takes the pages of a body that has gone, and its charge. False if it leaves them.
    pub(super) fn end_body(&self, pages: &mut Vec<Page>) -> bool {
        let Some(mut free) = self.free.try_lock().ok().filter(|free| free.bundle_pages > 0) else {
            return false;
        };
        free.add(pages);
        free.bodies += 1;
        if free.len() > 2 * free.bundle_pages || free.bodies > 4 * BUNDLE_BODIES {
            let kept_pages = free.bundle_pages;
            self.give_back(&mut free, kept_pages, BUNDLE_BODIES);
        }
        true
    }

    fn give_back(&self, free: &mut FreeList, kept_pages: usize, kept_bodies: usize) {
        let bodies = free.bodies.saturating_sub(kept_bodies);
        free.bodies -= bodies;
        self.pool.give_back_pages(free.take_surplus(kept_pages), bodies);
    }

    /// Gives all back to the pool, and takes nothing until it is next used. Call it once a second.
    pub fn empty(&self) {
        if let Some(mut free) = self.free.try_lock().ok().filter(|free| free.bundle_pages > 0) {
            self.give_back(&mut free, 0, 0);
            self.pool.budget.end_credit(std::mem::take(&mut free.bundle_pages) * PAGE_COST_BYTES);
        }
    }
}

impl Drop for PageCache {
    fn drop(&mut self) {
        self.empty();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::operation::PAGE_BYTES;
    use crate::store::Body;

    #[test]
    fn values_that_arrive_side_by_side_stay_in_few_pieces_and_all_pages_go_back() {
        let (pool, mut rng) = (Pool::new(1 << 30, 1, false, 0), fastrand::Rng::with_seed(1));
        let (cache, used) = (PageCache::new(&pool, 0), pool.budget.used());
        let mut values = Vec::from_iter((0..100).map(|_| Body::new(&pool, 0)));
        for _ in 0..1000 {
            let mut arriving: [_; 4] = std::array::from_fn(|_| Body::from_cache(&cache, 37 * PAGE_BYTES));
            for pages in [2, 2, 4 * RUN_PAGES, 1] {
                assert!(arriving.iter_mut().all(|body| body.try_grow(pages)));
            }
            arriving.into_iter().for_each(|body| values[rng.usize(..100)] = body);
        }
        let pieces: usize = values.drain(..).map(|body| body.slices(0).count()).sum();
        assert!(pieces <= 100 * 10, "{pieces} pieces");
        cache.empty();
        assert_eq!(pool.budget.used(), used);
    }
}
