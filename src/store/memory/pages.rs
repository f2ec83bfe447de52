//! The pages that large values are made of, shared by all shards.
//!
//! One shard fills a value and another frees it, so these cannot belong to an arena. They change
//! hands in bundles, at one queue operation for many pages.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_queue::SegQueue;

use crate::base::operation::PAGE_BYTES;
use crate::sys::mapping::{self, Mapping};

const BUNDLE_PAGES_MAX: usize = 128;
/// 4 TiB then take a quarter of the default `vm.max_map_count`.
const MAPPING_BYTES_MAX: usize = 256 << 20;

/// Exclusive ownership of one page. It must not outlive its bank: `Body` holds both.
pub struct Page(NonNull<[u8; PAGE_BYTES]>);

// SAFETY: a page is plain bytes with one owner, like a `Box<[u8]>`.
unsafe impl Send for Page {}
// SAFETY: as above.
unsafe impl Sync for Page {}

impl Page {
    pub fn bytes(&self) -> &[u8; PAGE_BYTES] {
        // SAFETY: the bank made one `Page` for this address, and keeps it mapped.
        unsafe { self.0.as_ref() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8; PAGE_BYTES] {
        // SAFETY: as above, and `&mut self` rules out a second view.
        unsafe { self.0.as_mut() }
    }
}

#[derive(Default)]
pub struct PageBank {
    /// Unused but still resident, so the next value takes no page faults.
    idle: SegQueue<Vec<Page>>,
    /// Never less than what `idle` holds.
    idle_pages: AtomicUsize,
    released: SegQueue<Vec<Page>>,
    mappings: SegQueue<Mapping>,
    mapped_bytes: AtomicUsize,
}

impl PageBank {
    pub fn idle_bytes(&self) -> usize {
        self.idle_pages.load(Relaxed) * PAGE_BYTES
    }

    /// Appends `count` pages with unspecified contents, or as many as it has.
    pub fn take(&self, count: usize, into: &mut Vec<Page>) {
        let taken = Self::take_from(&self.idle, count, into);
        self.idle_pages.fetch_sub(taken, Relaxed);
        Self::take_from(&self.released, count - taken, into);
    }

    fn take_from(bundles: &SegQueue<Vec<Page>>, count: usize, into: &mut Vec<Page>) -> usize {
        let mut taken = 0;
        while taken < count
            && let Some(mut bundle) = bundles.pop()
        {
            let share = bundle.len().min(count - taken);
            into.extend(bundle.drain(bundle.len() - share..));
            taken += share;
            if !bundle.is_empty() {
                bundles.push(bundle);
            }
        }
        taken
    }

    /// Little at first, because a mapping counts against limits whether it is used or not, and then
    /// more, because the kernel allows a process only so many.
    pub fn next_mapping_bytes(&self) -> usize {
        (self.mapped_bytes.load(Relaxed) / 16).min(MAPPING_BYTES_MAX)
    }

    /// Gets at least `bytes` of new pages, and at least a few. False if the system refuses.
    pub fn map(&self, bytes: usize) -> bool {
        let bytes = bytes.max(1).next_multiple_of(BUNDLE_PAGES_MAX * PAGE_BYTES);
        let Some(mapping) = Mapping::try_new(bytes) else { return false };
        let first = mapping.base().cast::<[u8; PAGE_BYTES]>();
        self.mappings.push(mapping);
        self.mapped_bytes.fetch_add(bytes, Relaxed);
        for bundle in (0..bytes / PAGE_BYTES).step_by(BUNDLE_PAGES_MAX) {
            // SAFETY: every index is that of a page inside the new mapping, and is used once.
            let page = |index| Page(unsafe { first.add(index) });
            self.released.push((bundle..bundle + BUNDLE_PAGES_MAX).map(page).collect());
        }
        true
    }

    pub fn give_back(&self, mut pages: Vec<Page>) {
        self.idle_pages.fetch_add(pages.len(), Relaxed);
        while pages.len() > BUNDLE_PAGES_MAX {
            self.idle.push(pages.split_off(pages.len() - BUNDLE_PAGES_MAX));
        }
        if !pages.is_empty() {
            pages.shrink_to(BUNDLE_PAGES_MAX);
            self.idle.push(pages);
        }
    }

    /// Returns about `bytes` of idle pages to the system. False if none were idle.
    pub fn release(&self, bytes: usize) -> bool {
        let mut pages = Vec::new();
        let count = Self::take_from(&self.idle, bytes.div_ceil(PAGE_BYTES).min(BUNDLE_PAGES_MAX), &mut pages);
        pages.sort_unstable_by_key(|page| page.0);
        for run in pages.chunk_by(|low, high| low.0.as_ptr().wrapping_add(1) == high.0.as_ptr()) {
            // SAFETY: the run is adjacent pages that this function owns.
            unsafe { mapping::release(run[0].0.cast(), run.len() * PAGE_BYTES) };
        }
        if count > 0 {
            self.idle_pages.fetch_sub(count, Relaxed);
            self.released.push(pages);
        }
        count > 0
    }
}
