//! A shard's own supply of pages, so that a large value costs no write to a cache line that all shards share.
//!
//! What it holds is charged to the budget, and changes hands with the pool in bundles. A body goes back to
//! the cache that it came from, whichever thread frees it, so a shard gets back what it uses.

use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;

use super::page::Page;
use super::pool::{BODY_OVERHEAD_BYTES, PAGE_COST_BYTES, Pool};

/// The overhead of this many bodies is charged at once.
const BUNDLE_BODIES: usize = 32;

pub struct PageCache {
    pool: Arc<Pool>,
    shard: usize,
    /// Only ever tried. Whoever finds it taken deals with the pool.
    stock: CachePadded<Mutex<Stock>>,
}

#[derive(Default)]
struct Stock {
    /// The next to be taken is last.
    pages: Vec<Page>,
    /// How many bodies' overhead is paid for.
    bodies: usize,
    /// It holds up to twice this. Zero while it is not in use, when it takes nothing back.
    bundle_pages: usize,
}

impl PageCache {
    pub fn new(pool: &Arc<Pool>, shard: usize) -> Arc<Self> {
        Arc::new(Self { pool: Arc::clone(pool), shard, stock: CachePadded::default() })
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn shard(&self) -> usize {
        self.shard
    }

    /// Pays for a body that will have `pages`. False if that is too many for it.
    pub(super) fn start_body(&self, pages: usize) -> bool {
        let (Ok(mut stock), budget) = (self.stock.try_lock(), &self.pool.budget) else { return false };
        if stock.bundle_pages == 0 && pages * PAGE_COST_BYTES <= budget.credit_each() {
            stock.bundle_pages = budget.credit_each() / PAGE_COST_BYTES;
            budget.grant_credit(stock.bundle_pages * PAGE_COST_BYTES);
        }
        if pages > stock.bundle_pages || stock.bundle_pages == 0 {
            return false;
        }
        if stock.bodies == 0 {
            budget.charge(BUNDLE_BODIES * BODY_OVERHEAD_BYTES);
            stock.bodies = BUNDLE_BODIES;
        }
        stock.bodies -= 1;
        true
    }

    /// Appends `count` pages that have been charged, or else none.
    pub(super) fn take(&self, count: usize, into: &mut Vec<Page>) -> bool {
        let Some(mut stock) = self.stock.try_lock().ok().filter(|stock| count <= stock.bundle_pages) else {
            return false;
        };
        if stock.pages.len() < count {
            let (more, mut bundle) = (stock.bundle_pages + count - stock.pages.len(), Vec::new());
            if !self.pool.try_take_pages(more, &mut bundle) {
                return false;
            }
            stock.pages.splice(..0, bundle.into_iter().rev());
        }
        let kept = stock.pages.len() - count;
        into.extend(stock.pages.drain(kept..).rev());
        true
    }

    /// Takes the pages of a body that has gone, and its charge. False if it leaves them.
    pub(super) fn end_body(&self, pages: &mut Vec<Page>) -> bool {
        let Some(mut stock) = self.stock.try_lock().ok().filter(|stock| stock.bundle_pages > 0) else {
            return false;
        };
        stock.pages.extend(pages.drain(..).rev());
        stock.bodies += 1;
        if stock.pages.len() > 2 * stock.bundle_pages || stock.bodies > 4 * BUNDLE_BODIES {
            let kept_pages = stock.bundle_pages;
            self.give_back(&mut stock, kept_pages, BUNDLE_BODIES);
        }
        true
    }

    /// The pages that stay are those that were used last, and may be in a processor's cache.
    fn give_back(&self, stock: &mut Stock, kept_pages: usize, kept_bodies: usize) {
        let (pages, bodies) =
            (stock.pages.len().saturating_sub(kept_pages), stock.bodies.saturating_sub(kept_bodies));
        stock.bodies -= bodies;
        self.pool.give_back_pages(stock.pages.drain(..pages).rev().collect(), bodies * BODY_OVERHEAD_BYTES);
    }

    /// Gives all back to the pool, and takes nothing until it is next used. Call it once a second.
    pub fn empty(&self) {
        if let Some(mut stock) = self.stock.try_lock().ok().filter(|stock| stock.bundle_pages > 0) {
            self.give_back(&mut stock, 0, 0);
            self.pool.budget.end_credit(std::mem::take(&mut stock.bundle_pages) * PAGE_COST_BYTES);
        }
    }
}

impl Drop for PageCache {
    fn drop(&mut self) {
        self.empty();
    }
}
