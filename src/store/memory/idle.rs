//! Pages that no value uses but that are still resident, so that the next value takes no page faults.
//!
//! Adjacent pages are much cheaper to copy than scattered ones. Taken and returned in any amounts they
//! would soon all be scattered, so *runs* of them are kept apart, and broken only for want of others.

use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use crossbeam_queue::SegQueue;

use super::page::Page;

pub const BUNDLE_PAGES_MAX: usize = 128;
pub const RUN_PAGES: usize = 8;
/// How many more may stay idle than the last second needed, since demand varies.
const MARGIN_PAGES: usize = 1024;

/// Appends the whole runs among `pages` to `runs`, and the others to `scattered`.
pub fn sort_out_runs(pages: impl IntoIterator<Item = Page>, runs: &mut Vec<Page>, scattered: &mut Vec<Page>) {
    let mut drop_unfinished_run =
        |runs: &mut Vec<Page>| scattered.extend(runs.drain(runs.len() / RUN_PAGES * RUN_PAGES..));
    for page in pages {
        if runs.last().is_some_and(|last| !last.precedes(&page)) {
            drop_unfinished_run(runs);
        }
        runs.push(page);
    }
    drop_unfinished_run(runs);
}

/// Pages change hands in bundles, at one queue operation for many.
#[derive(Default)]
pub struct Bundles(SegQueue<Vec<Page>>);

impl Bundles {
    pub fn push(&self, mut pages: Vec<Page>) {
        while pages.len() > BUNDLE_PAGES_MAX {
            self.0.push(pages.split_off(pages.len() - BUNDLE_PAGES_MAX));
        }
        if !pages.is_empty() {
            pages.shrink_to(BUNDLE_PAGES_MAX);
            self.0.push(pages);
        }
    }

    /// Appends `count` pages, or as many as there are, and returns how many.
    pub fn take(&self, count: usize, into: &mut Vec<Page>) -> usize {
        let mut taken = 0;
        while taken < count
            && let Some(mut bundle) = self.0.pop()
        {
            let share = bundle.len().min(count - taken);
            into.extend(bundle.drain(bundle.len() - share..));
            taken += share;
            self.push(bundle);
        }
        taken
    }
}

#[derive(Default)]
pub struct IdlePages {
    /// Only whole runs go in and out.
    runs: Bundles,
    scattered: Bundles,
    /// Never less than what the queues hold.
    count: AtomicUsize,
    /// The lowest count that a `take` has left in this second, or `usize::MAX`.
    count_min: AtomicUsize,
    second: AtomicU32,
    surplus: AtomicUsize,
}

impl IdlePages {
    pub fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// Appends `count` pages for a value, or as many as there are, and returns how many.
    pub fn take(&self, count: usize, into: &mut Vec<Page>) -> usize {
        let taken = self.remove(count, into);
        self.count_min.fetch_min(self.count(), Relaxed);
        taken
    }

    /// The same for pages that are to go back to the system.
    pub fn remove(&self, count: usize, into: &mut Vec<Page>) -> usize {
        let mut taken = self.runs.take(count / RUN_PAGES * RUN_PAGES, into);
        taken += self.scattered.take(count - taken, into);
        if taken < count {
            let mut run = Vec::new();
            let share = self.runs.take(RUN_PAGES, &mut run).min(count - taken);
            into.extend(run.drain(..share));
            self.scattered.push(run);
            taken += share;
        }
        self.count.fetch_sub(taken, Relaxed);
        taken
    }

    pub fn add(&self, pages: Vec<Page>) {
        self.count.fetch_add(pages.len(), Relaxed);
        if pages.len() < RUN_PAGES {
            return self.scattered.push(pages);
        }
        let (mut runs, mut scattered) = (Vec::with_capacity(pages.len()), Vec::new());
        sort_out_runs(pages, &mut runs, &mut scattered);
        self.runs.push(runs);
        self.scattered.push(scattered);
    }

    /// False if `claim_surplus` is known to fail.
    pub fn has_surplus(&self, second: u32) -> bool {
        self.second.load(Relaxed) < second || self.surplus.load(Relaxed) > 0
    }

    /// Whether the caller may remove a bundle, because no value of the last second has needed it.
    ///
    /// So a steady flow of large values keeps its pages, and their huge pages stay whole.
    pub fn claim_surplus(&self, second: u32) -> bool {
        if self.second.fetch_max(second, Relaxed) < second {
            let unused = self.count_min.swap(usize::MAX, Relaxed).saturating_sub(MARGIN_PAGES);
            self.surplus.store(unused.min(self.count()), Relaxed);
        }
        let claim = |pages: usize| (pages > 0).then(|| pages.saturating_sub(BUNDLE_PAGES_MAX));
        self.surplus.fetch_update(Relaxed, Relaxed, claim).is_ok()
    }
}
