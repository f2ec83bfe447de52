//! The pages that large values are made of, shared by all shards.
//!
//! One shard fills a value and another frees it, so these cannot belong to an arena.
//!
//! A system page may hold several of ours: 4 or 16 on some Arm kernels. It can go back to the system
//! only whole, so an unused page beside a used one is *stranded*, and stays charged to `-m`.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_queue::SegQueue;

use super::budget::Budget;
use super::idle::{BUNDLE_PAGES_MAX, Bundles, IdlePages};
use super::page::Page;
use crate::base::operation::PAGE_BYTES;
use crate::sys::mapping::{self, Mapping};
use crate::sys::region::HUGE_PAGE_BYTES;

const BLOCK_PAGES: usize = HUGE_PAGE_BYTES / PAGE_BYTES;
/// A bank smaller than this uses no huge pages.
const SMALL_BANK_BYTES: usize = 8 << 20;
/// 4 TiB then take a quarter of the default `vm.max_map_count`.
const MAPPING_BYTES_MAX: usize = 256 << 20;

pub struct PageBank {
    system_page_bytes: usize,
    idle: IdlePages,
    /// By the number of their system page. Only ever tried.
    stranded: Mutex<BTreeMap<usize, Vec<Page>>>,
    stranded_pages: AtomicUsize,
    /// Whole system pages, each with its parts side by side.
    released: Bundles,
    /// Never touched, and each in the place of one huge page.
    blocks: SegQueue<Vec<Page>>,
    mappings: SegQueue<Mapping>,
    mapped_bytes: AtomicUsize,
}

impl PageBank {
    pub fn new(system_page_bytes: usize) -> Self {
        assert!((BUNDLE_PAGES_MAX * PAGE_BYTES).is_multiple_of(system_page_bytes));
        Self {
            system_page_bytes,
            idle: IdlePages::default(),
            stranded: Mutex::default(),
            stranded_pages: AtomicUsize::new(0),
            released: Bundles::default(),
            blocks: SegQueue::new(),
            mappings: SegQueue::new(),
            mapped_bytes: AtomicUsize::new(0),
        }
    }

    pub fn stranded_bytes(&self) -> usize {
        self.stranded_pages.load(Relaxed) * PAGE_BYTES
    }

    pub fn idle_bytes(&self) -> usize {
        self.idle.count() * PAGE_BYTES
    }

    /// Appends `count` pages with unspecified contents, or as many as it has.
    pub fn take(&self, mut count: usize, into: &mut Vec<Page>, budget: &Budget) {
        if self.stranded_bytes() > 0 {
            count -= self.take_stranded(count, into, budget);
        }
        loop {
            count -= self.idle.take(count, into);
            count -= self.take_released(count, into);
            let Some(block) = (count > 0).then(|| self.blocks.pop()).flatten() else { return };
            // A huge page saves page faults and TLB misses, but all of it becomes resident at once.
            if budget.used() + self.idle_bytes() + HUGE_PAGE_BYTES <= budget.limit() {
                // SAFETY: a block is the pages of one aligned huge page, and this function owns them.
                unsafe { mapping::populate_huge(block[0].start(), HUGE_PAGE_BYTES) };
                self.idle.add(block);
            } else {
                self.released.push(block);
            }
        }
    }

    fn take_released(&self, count: usize, into: &mut Vec<Page>) -> usize {
        // Writing to one page makes its whole system page resident, so the others there become idle.
        let taken = self.released.take(count.next_multiple_of(self.system_page_bytes / PAGE_BYTES), into);
        if taken > count {
            self.idle.add(into.split_off(into.len() - (taken - count)));
        }
        taken.min(count)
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

    /// Little at first, because a mapping counts against limits whether it is used or not, and then
    /// more, because the kernel allows a process only so many.
    pub fn next_mapping_bytes(&self) -> usize {
        match self.mapped_bytes.load(Relaxed) {
            ..SMALL_BANK_BYTES => 0,
            mapped => (mapped / 16).min(MAPPING_BYTES_MAX).next_multiple_of(HUGE_PAGE_BYTES),
        }
    }

    /// Gets at least `bytes` of new pages, and at least a few. False if the system refuses.
    pub fn map(&self, bytes: usize) -> bool {
        let bytes = bytes.max(1).next_multiple_of(BUNDLE_PAGES_MAX * PAGE_BYTES);
        let Some(mapping) = Mapping::try_new(bytes) else { return false };
        let first = mapping.base().cast::<[u8; PAGE_BYTES]>();
        self.mappings.push(mapping);
        self.mapped_bytes.fetch_add(bytes, Relaxed);
        // SAFETY: every index is that of a page inside the new mapping, which the bank keeps, and is used once.
        let page = |index| unsafe { Page::new(first.add(index)) };
        let mut start = 0;
        while start < bytes / PAGE_BYTES {
            let to_boundary = BLOCK_PAGES - (first.addr().get() / PAGE_BYTES + start) % BLOCK_PAGES;
            let pages: Vec<_> = (start..bytes / PAGE_BYTES).take(to_boundary).map(page).collect();
            start += pages.len();
            // Larger system pages have far larger huge pages.
            match pages.len() == BLOCK_PAGES && self.system_page_bytes == PAGE_BYTES {
                true => self.blocks.push(pages),
                false => self.released.push(pages),
            }
        }
        true
    }

    pub fn give_back(&self, pages: Vec<Page>) {
        self.idle.add(pages);
    }

    pub fn has_surplus(&self, second: u32) -> bool {
        self.idle.has_surplus(second)
    }

    /// Releases a few of the idle pages that recent values have not needed. False if there are none.
    pub fn release_surplus(&self, second: u32, budget: &Budget) -> bool {
        self.idle.claim_surplus(second) && self.release(usize::MAX, budget)
    }

    /// Returns about `bytes` of idle pages to the system, or strands them. False if it moved none.
    pub fn release(&self, bytes: usize, budget: &Budget) -> bool {
        let mut pages = Vec::new();
        let count = self.idle.remove(bytes.div_ceil(PAGE_BYTES).min(BUNDLE_PAGES_MAX), &mut pages);
        if self.system_page_bytes > PAGE_BYTES && !self.complete_system_pages(&mut pages, budget) {
            self.give_back(pages);
            return false;
        }
        pages.sort_unstable_by_key(Page::start);
        for run in pages.chunk_by(Page::precedes) {
            // SAFETY: the run is adjacent pages that this function owns.
            unsafe { mapping::release(run[0].start(), run.len() * PAGE_BYTES) };
        }
        self.released.push(pages);
        count > 0
    }

    /// Strands `pages`, and puts in their place the system pages that are then wholly unused.
    ///
    /// False, with nothing changed, if another thread is at it.
    fn complete_system_pages(&self, pages: &mut Vec<Page>, budget: &Budget) -> bool {
        let Ok(mut stranded) = self.stranded.try_lock() else { return false };
        let (count, mut whole) = (pages.len(), Vec::new());
        for page in pages.drain(..) {
            let number = page.start().addr().get() / self.system_page_bytes;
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
        let mut pages: Vec<_> = std::iter::from_fn(|| bank.blocks.pop()).flatten().collect();
        bank.released.take(usize::MAX, &mut pages);
        pages.sort_unstable_by_key(Page::start);
        pages.drain(..pages[0].start().align_offset(system_page_bytes) / PAGE_BYTES);
        pages.truncate(PAGES);
        bank.released.push(pages);
        bank
    }

    fn take(bank: &PageBank, count: usize, budget: &Budget) -> Vec<Page> {
        let mut pages = Vec::new();
        bank.take(count, &mut pages, budget);
        pages
    }

    fn bank_of(bytes: usize) -> PageBank {
        let bank = PageBank::new(mapping::system_page_bytes());
        assert!(bank.map(bytes));
        bank
    }

    #[test]
    fn every_page_is_handed_out_once_and_no_more_lie_idle_than_the_budget_has_free() {
        for free_bytes in [HUGE_PAGE_BYTES / 2, HUGE_PAGE_BYTES] {
            let (bank, budget, mut starts) = (bank_of(7 << 20), Budget::new(free_bytes, 1), Vec::new());
            for _ in 0..20 {
                starts.extend(take(&bank, 100, &budget).iter().map(Page::start));
                assert!(bank.idle_bytes() <= free_bytes);
            }
            assert_eq!([starts.len(), BTreeSet::from_iter(&starts).len()], [(7 << 20) / PAGE_BYTES; 2]);
        }
    }

    #[test]
    fn large_values_stay_in_few_pieces_however_often_they_are_replaced() {
        let (bank, budget) = (bank_of(32 << 20), Budget::new(1 << 30, 1));
        let (mut rng, mut values) =
            (fastrand::Rng::with_seed(1), Vec::from_iter((0..20).map(|_| Vec::new())));
        for _ in 0..20_000 {
            let pages = take(&bank, rng.usize(64..256), &budget);
            bank.give_back(std::mem::replace(&mut values[rng.usize(..20)], pages));
        }
        let pieces: usize = values.iter().map(|pages| pages.chunk_by(Page::precedes).count()).sum();
        assert!(pieces * 4 < values.iter().flatten().count(), "{pieces} pieces");
    }

    #[test]
    fn idle_pages_go_back_only_when_a_whole_second_has_not_needed_them() {
        let (bank, budget) = (bank_of(16 << 20), Budget::new(1 << 30, 1));
        for second in 1..4 {
            bank.give_back(take(&bank, 4096, &budget));
            assert!(!bank.release_surplus(second, &budget));
        }
        while bank.release_surplus(4, &budget) {}
        assert_eq!(bank.idle_bytes(), 0);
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
                let mut released = Vec::new();
                bank.released.take(usize::MAX, &mut released);
                let number = |page: &Page| page.start().addr().get() / system_page_bytes;
                let absent: BTreeSet<_> = released.iter().map(number).collect();
                bank.released.push(released);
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
