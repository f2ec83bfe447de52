//! The whole pages of a large value. What is left over lies inline, with the item's header.
//!
//! A body never changes while a reply refers to it, and stays charged to `-m` until the last
//! reference goes.

use std::mem;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use super::idle::RUN_PAGES;
use super::page::{self, Page};
use super::page_cache::PageCache;
use super::pool::Pool;
use crate::base::operation::PAGE_BYTES;
use crate::store::flash::Pinned;
use crate::sys::mapping::prefetch;

/// More gain nothing.
const PREFETCHED_PAGES: usize = 4;

/// Where a body's pages come from, and go back to.
enum Supply {
    Pool(Arc<Pool>),
    Cache(Arc<PageCache>),
}

impl Supply {
    fn pool(&self) -> &Pool {
        match self {
            Self::Pool(pool) => pool,
            Self::Cache(cache) => cache.pool(),
        }
    }

    fn cache(&self) -> Option<&PageCache> {
        if let Self::Cache(cache) = self { Some(cache) } else { None }
    }
}

pub struct Body {
    pages: Vec<Page>,
    orphaned: AtomicBool,
    /// It is in transit on the account of its cache's shard.
    is_own_orphan: AtomicBool,
    is_from_flash: bool,
    /// The same value on flash, if only replies hold this one.
    source: Mutex<Option<Arc<Pinned>>>,
    supply: Supply,
}

impl Body {
    /// Growing by multiples of this gets adjacent pages.
    pub const RUN_BYTES: usize = RUN_PAGES * PAGE_BYTES;

    /// An empty body that expects to grow to `len` bytes.
    pub fn new(pool: &Arc<Pool>, len: usize) -> Self {
        pool.add_bodies(1);
        Self::with_supply(Supply::Pool(Arc::clone(pool)), len)
    }

    /// Copies the whole pages of `bytes`, if it has any, and returns the rest. `None` if the system refuses.
    pub fn split<'a>(pool: &Arc<Pool>, bytes: &'a [u8]) -> Option<(Option<Self>, &'a [u8])> {
        if bytes.len() < PAGE_BYTES {
            return Some((None, bytes));
        }
        let mut body = Self::new(pool, bytes.len());
        let rest = body.grow(bytes.len() / PAGE_BYTES).then(|| body.fill(0, bytes))?;
        Some((Some(body), rest))
    }

    /// An empty body from a shard's cache, if that has room for such values.
    pub fn from_cache(cache: &Arc<PageCache>, len: usize) -> Self {
        match cache.start_body(len / PAGE_BYTES) {
            true => Self::with_supply(Supply::Cache(Arc::clone(cache)), len),
            false => Self::new(cache.pool(), len),
        }
    }

    fn with_supply(supply: Supply, len: usize) -> Self {
        let (orphaned, is_own_orphan, is_from_flash, source) = Default::default();
        Self {
            pages: Vec::with_capacity(len / PAGE_BYTES),
            orphaned,
            is_own_orphan,
            is_from_flash,
            source,
            supply,
        }
    }

    pub fn len(&self) -> usize {
        self.pages.len() * PAGE_BYTES
    }

    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// Adds pages, whether or not the budget has room. The caller must fill them.
    ///
    /// False if the system refuses the memory.
    #[must_use]
    pub fn grow(&mut self, pages: usize) -> bool {
        self.take_cached(pages) || self.supply.pool().take_pages(pages, &mut self.pages)
    }

    /// The same, unless it would pass the limit.
    #[must_use]
    pub fn try_grow(&mut self, pages: usize) -> bool {
        self.take_cached(pages) || self.supply.pool().try_take_pages(pages, &mut self.pages)
    }

    fn take_cached(&mut self, pages: usize) -> bool {
        self.supply.cache().is_some_and(|cache| cache.take(pages, &mut self.pages))
    }

    /// Takes over the pages of `other`, and their charge.
    pub fn append(&mut self, mut other: Self) {
        self.pages.append(&mut other.pages);
    }

    /// Moves `carry`, which is shorter than a page, in at the front, and as many bytes out of the end into it.
    pub fn shift_in(&mut self, carry: &mut [u8]) {
        if carry.is_empty() {
            return;
        }
        let (mut pushed_out, len) = ([0; PAGE_BYTES], carry.len());
        for page in self.pages.iter_mut().map(Page::bytes_mut) {
            pushed_out[..len].copy_from_slice(&page[PAGE_BYTES - len..]);
            page.copy_within(..PAGE_BYTES - len, len);
            page[..len].copy_from_slice(carry);
            carry.copy_from_slice(&pushed_out[..len]);
        }
    }

    /// Copies as much of `bytes` to `offset` as there are pages for, and returns the rest.
    pub fn fill<'a>(&mut self, offset: usize, mut bytes: &'a [u8]) -> &'a [u8] {
        // One long copy is cheaper than one for each page, since it need not load what it overwrites.
        for room in self.slices_mut(offset.min(self.len())..offset + bytes.len()) {
            let part;
            (part, bytes) = bytes.split_at(room.len().min(bytes.len()));
            room[..part.len()].copy_from_slice(part);
        }
        bytes
    }

    /// Starts loading the first line of a few pages. Each may need a walk of the page tables, and those overlap.
    pub fn prefetch(&self) {
        self.pages.iter().take(PREFETCHED_PAGES).for_each(|page| prefetch(page.start().as_ptr()));
    }

    /// The bytes from `offset` on, a page at a time.
    pub fn chunks(&self, offset: usize) -> impl Iterator<Item = &[u8]> {
        let mut skip = offset % PAGE_BYTES;
        self.pages[offset / PAGE_BYTES..].iter().map(move |page| &page.bytes()[mem::take(&mut skip)..])
    }

    pub fn pages_mut(&mut self, first: usize) -> impl Iterator<Item = &mut [u8]> {
        self.pages[first..].iter_mut().map(|page| &mut page.bytes_mut()[..])
    }

    /// Keeps only the first `pages`.
    pub fn truncate(&mut self, pages: usize) {
        self.supply.pool().give_back_pages(self.pages.split_off(pages), 0);
    }

    /// For a value that only a reply will hold, which therefore counts as in transit.
    pub fn into_orphan(self) -> Arc<Self> {
        let body = Arc::new(self);
        Arc::clone(&body).disown();
        body
    }

    /// The same for a value that has been read from flash.
    pub fn into_flash_orphan(mut self, source: Arc<Pinned>) -> Arc<Self> {
        (self.is_from_flash, self.source) = (true, Mutex::new(Some(source)));
        self.supply.pool().transit.add_flash(self.len());
        self.into_orphan()
    }

    /// Where on flash the value can be read again. It is held for no longer than a clone takes.
    pub fn source(&self) -> MutexGuard<'_, Option<Arc<Pinned>>> {
        self.source.lock().expect("a panic aborts the process")
    }

    /// Whether its pages are blocks of the disk, in the first of which the value may start anywhere.
    pub fn is_from_flash(&self) -> bool {
        self.is_from_flash
    }

    /// The bytes from `offset` on, with adjacent pages as one slice.
    pub fn slices(&self, offset: usize) -> impl Iterator<Item = &[u8]> {
        let mut skip = offset % PAGE_BYTES;
        page::joined(&self.pages[offset / PAGE_BYTES..]).map(move |bytes| &bytes[mem::take(&mut skip)..])
    }

    pub fn slices_mut(&mut self, range: Range<usize>) -> impl Iterator<Item = &mut [u8]> {
        let (mut skip, mut left) = (range.start % PAGE_BYTES, range.len());
        page::joined_mut(&mut self.pages[range.start / PAGE_BYTES..]).map_while(move |bytes| {
            let room = &mut bytes[mem::take(&mut skip)..];
            let len = room.len().min(left);
            left -= len;
            (len > 0).then(|| &mut room[..len])
        })
    }

    /// Drops the store's reference. If a reply still holds one, the body now counts as in transit.
    pub(in crate::store) fn disown(self: Arc<Self>) {
        if Arc::strong_count(&self) > 1 {
            let (pool, len) = (self.supply.pool(), self.len());
            let take = |cache: &PageCache| {
                pool.transit.try_take_own(cache.shard(), len, pool.own_transit_bytes_max())
            };
            match self.supply.cache().is_some_and(take) {
                true => self.is_own_orphan.store(true, Relaxed),
                false => pool.transit.add_orphan(len),
            }
            // Relaxed: dropping the `Arc` orders these before the `drop` that reads them.
            self.orphaned.store(true, Relaxed);
        }
    }

    pub fn is_orphan(&self) -> bool {
        self.orphaned.load(Relaxed)
    }
}

impl Drop for Body {
    fn drop(&mut self) {
        let (pool, cache, len) = (self.supply.pool(), self.supply.cache(), self.len());
        if let Some(cache) = cache.filter(|_| self.is_own_orphan.load(Relaxed)) {
            pool.transit.give_back_own(cache.shard(), len);
        } else if self.is_orphan() {
            pool.transit.remove_orphan(len);
        }
        if self.is_from_flash {
            pool.transit.remove_flash(len);
        }
        if !cache.is_some_and(|cache| cache.end_body(&mut self.pages)) {
            pool.give_back_pages(mem::take(&mut self.pages), 1);
        }
    }
}
