//! A shard's own supply of pages, so that a large value costs no write to a cache line that all shards share.
//!
//! What it holds is charged to the budget, and changes hands with the pool in bundles. A body goes back to
//! the cache that it came from, whichever thread frees it, so a shard gets back what it uses.

use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;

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
    /// The next to be taken is last.
    pages: Vec<Page>,
    /// How many bodies' overhead is paid for.
    bodies: usize,
    /// It holds up to twice this. Zero while it is not in use, when it takes nothing back.
    bundle_pages: usize,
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
        if free.pages.len() < count {
            let (more, mut bundle) = (free.bundle_pages + count - free.pages.len(), Vec::new());
            if !self.pool.try_take_pages(more, &mut bundle) {
                return false;
            }
            free.pages.splice(..0, bundle.into_iter().rev());
        }
        let kept = free.pages.len() - count;
        into.extend(free.pages.drain(kept..).rev());
        true
    }

    /// Takes the pages of a body that has gone, and its charge. False if it leaves them.
    pub(super) fn end_body(&self, pages: &mut Vec<Page>) -> bool {
        let Some(mut free) = self.free.try_lock().ok().filter(|free| free.bundle_pages > 0) else {
            return false;
        };
        free.pages.extend(pages.drain(..).rev());
        free.bodies += 1;
        if free.pages.len() > 2 * free.bundle_pages || free.bodies > 4 * BUNDLE_BODIES {
            let kept_pages = free.bundle_pages;
            self.give_back(&mut free, kept_pages, BUNDLE_BODIES);
        }
        true
    }

    /// The pages that stay are those that were used last, and may be in a processor's cache.
    fn give_back(&self, free: &mut FreeList, kept_pages: usize, kept_bodies: usize) {
        let (pages, bodies) =
            (free.pages.len().saturating_sub(kept_pages), free.bodies.saturating_sub(kept_bodies));
        free.bodies -= bodies;
        self.pool.give_back_pages(free.pages.drain(..pages).rev().collect(), bodies);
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
