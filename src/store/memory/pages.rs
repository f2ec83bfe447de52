//! The pages that large values are made of, shared by all shards.
//!
//! One shard fills a value and another frees it, so these cannot belong to an arena. They change
//! hands in bundles, at one queue operation for many pages.
//!
//! A system page may hold several of ours: 4 or 16 on some Arm kernels. It can go back to the system
//! only whole, so an unused page beside a used one is *stranded*, and stays charged to `-m`.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_queue::SegQueue;

use super::budget::Budget;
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

pub struct PageBank {
    system_page_bytes: usize,
    /// Unused but still resident, so the next value takes no page faults.
    idle: SegQueue<Vec<Page>>,
    /// Never less than what `idle` holds.
    idle_pages: AtomicUsize,
    /// By the number of their system page. Only ever tried.
    stranded: Mutex<BTreeMap<usize, Vec<Page>>>,
    stranded_pages: AtomicUsize,
    /// Whole system pages, each with its parts side by side.
    released: SegQueue<Vec<Page>>,
    mappings: SegQueue<Mapping>,
    mapped_bytes: AtomicUsize,
}

impl PageBank {
    pub fn new(system_page_bytes: usize) -> Self {
        assert!((BUNDLE_PAGES_MAX * PAGE_BYTES).is_multiple_of(system_page_bytes));
        Self {
            system_page_bytes,
            idle: SegQueue::new(),
            idle_pages: AtomicUsize::new(0),
            stranded: Mutex::default(),
            stranded_pages: AtomicUsize::new(0),
            released: SegQueue::new(),
            mappings: SegQueue::new(),
            mapped_bytes: AtomicUsize::new(0),
        }
    }

    pub fn stranded_bytes(&self) -> usize {
        self.stranded_pages.load(Relaxed) * PAGE_BYTES
    }

    pub fn idle_bytes(&self) -> usize {
        self.idle_pages.load(Relaxed) * PAGE_BYTES
    }

    /// Appends `count` pages with unspecified contents, or as many as it has.
    pub fn take(&self, mut count: usize, into: &mut Vec<Page>, budget: &Budget) {
        if self.stranded_bytes() > 0 {
            count -= self.take_stranded(count, into, budget);
        }
        let taken = Self::take_from(&self.idle, count, into);
        self.idle_pages.fetch_sub(taken, Relaxed);
        count -= taken;
        // Writing to one page makes its whole system page resident, so the others there become idle.
        let whole = count.next_multiple_of(self.system_page_bytes / PAGE_BYTES);
        if whole == count {
            Self::take_from(&self.released, count, into);
        } else {
            let mut pages = Vec::with_capacity(whole);
            Self::take_from(&self.released, whole, &mut pages);
            into.extend(pages.drain(..count.min(pages.len())));
            self.give_back(pages);
        }
    }

    #[cold]
    fn take_stranded(&self, count: usize, into: &mut Vec<Page>, budget: &Budget) -> usize {
        let Ok(mut stranded) = self.stranded.try_lock() else { return 0 };
        let mut taken = 0;
        while taken < count
            && let Some(mut first) = stranded.first_entry()
        {
            into.extend(first.get_mut().pop());
            taken += 1;
            if first.get().is_empty() {
                first.remove();
            }
        }
        self.stranded_pages.fetch_sub(taken, Relaxed);
        budget.refund(taken * PAGE_BYTES);
        taken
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

    /// Returns about `bytes` of idle pages to the system, or strands them. False if it moved none.
    pub fn release(&self, bytes: usize, budget: &Budget) -> bool {
        let mut pages = Vec::new();
        let count = Self::take_from(&self.idle, bytes.div_ceil(PAGE_BYTES).min(BUNDLE_PAGES_MAX), &mut pages);
        if self.system_page_bytes > PAGE_BYTES && !self.complete_system_pages(&mut pages, budget) {
            self.idle_pages.fetch_sub(count, Relaxed);
            self.give_back(pages);
            return false;
        }
        pages.sort_unstable_by_key(|page| page.0);
        for run in pages.chunk_by(|low, high| low.0.as_ptr().wrapping_add(1) == high.0.as_ptr()) {
            // SAFETY: the run is adjacent pages that this function owns.
            unsafe { mapping::release(run[0].0.cast(), run.len() * PAGE_BYTES) };
        }
        self.idle_pages.fetch_sub(count, Relaxed);
        if !pages.is_empty() {
            self.released.push(pages);
        }
        count > 0
    }

    /// Strands `pages`, and puts in their place the system pages that are then wholly unused.
    ///
    /// False, with nothing changed, if another thread is at it.
    fn complete_system_pages(&self, pages: &mut Vec<Page>, budget: &Budget) -> bool {
        let Ok(mut stranded) = self.stranded.try_lock() else { return false };
        let (count, mut whole) = (pages.len(), Vec::new());
        for page in pages.drain(..) {
            let number = page.0.addr().get() / self.system_page_bytes;
            let neighbours = stranded.entry(number).or_default();
            neighbours.push(page);
            if neighbours.len() * PAGE_BYTES == self.system_page_bytes {
                whole.extend(stranded.remove(&number).into_iter().flatten());
            }
        }
        self.stranded_pages.store(self.stranded_pages.load(Relaxed) + count - whole.len(), Relaxed);
        budget.charge(count * PAGE_BYTES);
        budget.refund(whole.len() * PAGE_BYTES);
        *pages = whole;
        true
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const PAGES: usize = 1024;

    /// A bank whose system pages are larger than this host's may be, and aligned as theirs would be.
    fn bank_with(system_page_bytes: usize) -> PageBank {
        let bank = PageBank::new(system_page_bytes);
        assert!(bank.map((PAGES + 1) * PAGE_BYTES));
        let mut pages: Vec<_> = std::iter::from_fn(|| bank.released.pop()).flatten().collect();
        pages.drain(..pages[0].0.cast::<u8>().align_offset(system_page_bytes) / PAGE_BYTES);
        pages.truncate(PAGES);
        bank.released.push(pages);
        bank
    }

    #[test]
    fn every_resident_page_is_used_idle_or_charged_whatever_the_systems_page_size() {
        for system_page_bytes in [4 << 10, 16 << 10, 64 << 10] {
            let (bank, budget) = (bank_with(system_page_bytes), Budget::new(usize::MAX / 2, 1));
            let (mut rng, mut values) = (fastrand::Rng::with_seed(1), Vec::<Vec<Page>>::new());
            let mut most_stranded = 0;
            for _ in 0..3000 {
                match rng.u8(..5) {
                    0 | 1 if values.len() < 40 => {
                        let (count, mut pages) = (rng.usize(1..20), Vec::new());
                        bank.take(count, &mut pages, &budget);
                        assert_eq!(pages.len(), count);
                        values.push(pages);
                    }
                    2 | 3 if !values.is_empty() => {
                        bank.give_back(values.swap_remove(rng.usize(..values.len())))
                    }
                    _ => _ = bank.release(rng.usize(..64 << 10), &budget),
                }
                let released: Vec<_> = std::iter::from_fn(|| bank.released.pop()).collect();
                let number = |page: &Page| page.0.addr().get() / system_page_bytes;
                let absent: BTreeSet<_> = released.iter().flatten().map(number).collect();
                released.into_iter().for_each(|bundle| bank.released.push(bundle));
                assert!(values.iter().flatten().all(|page| !absent.contains(&number(page))));
                assert_eq!(
                    PAGES * PAGE_BYTES - absent.len() * system_page_bytes,
                    values.iter().flatten().count() * PAGE_BYTES + bank.idle_bytes() + budget.used()
                );
                most_stranded = most_stranded.max(bank.stranded_bytes());
            }
            assert_eq!(most_stranded > 0, system_page_bytes > PAGE_BYTES);

            values.into_iter().for_each(|pages| bank.give_back(pages));
            while bank.release(usize::MAX, &budget) {}
            assert_eq!((bank.idle_bytes(), bank.stranded_bytes(), budget.used()), (0, 0, 0));
        }
    }
}
