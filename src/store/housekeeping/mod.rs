//! Decides when a partition frees memory, and how.
//!
//! Waste goes first, in whichever partition it lies. Only then are items evicted, from the partitions
//! whose items on probation are about the oldest of all. With keys spread evenly that is every partition, so
//! in the usual case each reuses its own segments and no memory changes hands.

mod compaction;
mod eviction;
mod expiry;
mod ghosts;
mod spill;

use std::sync::Arc;

use self::compaction::Compactor;
use self::eviction::Evictor;
use super::access::StoreAccess;
use super::items::{FlushedMemory, Found, Items};
use super::memory::budget::{HAS_NOTHING, HAS_WASTE, ReclaimRank};
use super::memory::pool::Pool;
use crate::base::counters::Event;
use crate::base::operation::Now;

/// One for the next write, and one for the items that freeing a segment moves.
const SPARE_SEGMENTS_MIN: usize = 2;
const SPARE_SEGMENTS_MAX: usize = 4;
/// Spare memory that an arena may keep while the cache is not full: the rest of a huge page, and some.
const SPARE_BYTES_WHEN_NOT_FULL: usize = 3 << 20;

/// With less garbage than this a full cache evicts rather than compacts.
const GARBAGE_PERCENT_WHEN_FULL: usize = 10;
const GARBAGE_PERCENT_WITHOUT_EVICTIONS: usize = 2;
const GARBAGE_PERCENT_WHEN_NOT_FULL: usize = 50;

/// A step handles at most a segment or a table, in a few tenths of a millisecond at worst.
const STEPS_PER_SLICE: usize = 2;
const STEPS_PER_WRITE_MAX: usize = 12;

/// What is left to do after a slice of housekeeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkLeft {
    None,
    More,
    /// Memory is short, and that other partition is the one to free some.
    Elsewhere(usize),
    /// Memory is short, and the flash tier must first write what it has been given.
    Waiting,
}

#[derive(Clone, Copy)]
enum Waste {
    FlushedMemory,
    Expired,
    SpareSegments,
    SpareIndex,
    SparseIndex,
    Garbage { percent: usize },
}

pub struct Housekeeper {
    pool: Arc<Pool>,
    partition: usize,
    evicts: bool,
    has_flash: bool,
    /// An item that is being changed must not move to flash, so for the moment none does.
    is_paused: bool,
    evictor: Evictor,
    compactor: Compactor,
    remains: Vec<FlushedMemory>,
    /// Scratch for the items of the segment at hand.
    found: Vec<Found>,
    published: ReclaimRank,
    /// The garbage and spare bytes at that time.
    published_unused_bytes: usize,
    /// What the oldest victim of all was when last looked up. It only gets younger.
    oldest_seen: ReclaimRank,
    /// The second in which idle pages were last given back.
    pages_released_at: u32,
}

#[inline]
fn unused_bytes(items: &Items) -> usize {
    items.log().garbage_bytes() + items.log().frames().spare_bytes()
}

impl Housekeeper {
    pub fn new(pool: &Arc<Pool>, partition: usize, evicts: bool) -> Self {
        Self {
            pool: Arc::clone(pool),
            partition,
            evicts,
            has_flash: pool.flash().is_some(),
            is_paused: false,
            evictor: Evictor::new(pool, evicts),
            compactor: Compactor::default(),
            remains: Vec::new(),
            found: Vec::new(),
            published: HAS_NOTHING,
            published_unused_bytes: 0,
            oldest_seen: 0,
            pages_released_at: 0,
        }
    }

    #[inline]
    pub fn evicts(&self) -> bool {
        self.evicts
    }

    /// Keeps every value in RAM until the next `publish_changes` or `run_slice`.
    pub fn pause_spills(&mut self) {
        self.is_paused = true;
    }

    /// Whether it can count on freeing more than waste.
    fn can_free(&self) -> bool {
        self.evicts || self.has_flash && self.published != HAS_NOTHING
    }

    #[inline]
    pub fn evictor(&self) -> &Evictor {
        &self.evictor
    }

    #[inline]
    pub fn evictor_mut(&mut self) -> &mut Evictor {
        &mut self.evictor
    }

    /// Empties the partition at once. Its memory goes back in slices.
    pub fn discard_all(&mut self, items: &mut Items, now: Now) {
        let mut remains = items.take_all().into_remains(self.evictor.reset(&self.pool));
        if remains.release_slice() {
            self.remains.push(remains);
        }
        self.publish(items, now);
    }

    /// Publishes the standing if it may be far off. That is cheaper than working it out after each write.
    #[inline]
    pub fn publish_changes(&mut self, items: &Items, now: Now) {
        self.is_paused = false;
        if unused_bytes(items) > self.published_unused_bytes + self.pool.segment_bytes
            || (self.evicts || self.has_flash) && self.published == HAS_NOTHING
            || items.len() == 0
        {
            self.publish(items, now);
        }
    }

    /// Does a bounded slice of whatever is due.
    #[inline]
    pub fn run_slice(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        self.is_paused = false;
        for _ in 0..STEPS_PER_SLICE {
            let work_left = if self.pool.budget.has_room(0) { self.tidy(cx) } else { self.free_memory(cx) };
            self.publish(cx.items, cx.now);
            if work_left != WorkLeft::More {
                return work_left;
            }
        }
        WorkLeft::More
    }

    /// Called before a write looks its key up, since this may move items.
    #[inline]
    pub fn keep_spare_segments(&mut self, cx: &mut StoreAccess) {
        let frames = cx.items.log().frames();
        if frames.spare_bytes() < SPARE_SEGMENTS_MIN * frames.frame_bytes() {
            self.find_spare_segment(cx);
        }
    }

    #[cold]
    fn find_spare_segment(&mut self, cx: &mut StoreAccess) {
        let segment_bytes = cx.items.log().frames().frame_bytes();
        for step in 0..STEPS_PER_WRITE_MAX {
            if self.pool.budget.has_room(segment_bytes) || self.free_memory(cx) != WorkLeft::More {
                break;
            }
            cx.counters.add(Event::DirectReclaim, usize::from(step == 0));
            if cx.items.log().frames().spare_bytes() >= SPARE_SEGMENTS_MIN * segment_bytes {
                return self.publish(cx.items, cx.now);
            }
        }
        self.publish(cx.items, cx.now);
        let may_grow =
            self.can_free() || self.pool.budget.has_room(segment_bytes) || self.pool.budget.has_waste();
        if may_grow && !cx.items.log_mut().frames_mut().add_spare() {
            self.reuse_segments(cx);
        }
    }

    /// The system gives no more memory, whatever the budget says, so the partition lives on what it has.
    fn reuse_segments(&mut self, cx: &mut StoreAccess) {
        while cx.items.log().frames().spare_bytes() < SPARE_SEGMENTS_MIN * self.pool.segment_bytes {
            match self.waste_when_full(cx.items, cx.now) {
                Some(waste) => self.reclaim(cx, waste),
                None if self.evicts && cx.items.len() > 0 && !self.is_paused => {
                    self.evictor.evict(cx, &mut self.found, false);
                }
                None => break,
            }
        }
        self.publish(cx.items, cx.now);
    }

    /// Whether a value may grow by `bytes` of pages. It may overdraw the budget, but only once.
    pub fn can_afford(&mut self, cx: &mut StoreAccess, bytes: usize) -> bool {
        if !self.can_free() {
            let frames = cx.items.log().frames();
            return frames.spare_bytes() >= frames.frame_bytes()
                && (bytes == 0 || self.pool.budget.has_room(bytes));
        }
        while bytes > 0 && self.pool.budget.is_overdrawn() && self.free_memory(cx) == WorkLeft::More {}
        bytes == 0 || self.pool.budget.used() <= self.pool.budget.ceiling() + self.pool.transit_share()
    }

    /// Frees memory until there is room for `bytes`, in this partition alone. False if that takes waiting for flash.
    pub fn make_room_alone(&mut self, cx: &mut StoreAccess, bytes: usize) -> bool {
        self.publish(cx.items, cx.now);
        while !self.pool.budget.has_room(bytes) {
            match self.free_memory(cx) {
                WorkLeft::More => self.publish(cx.items, cx.now),
                work_left => return work_left != WorkLeft::Waiting,
            }
        }
        true
    }

    fn free_memory(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        if let Some(waste) = self.waste_when_full(cx.items, cx.now) {
            self.reclaim(cx, waste);
            return WorkLeft::More;
        }
        self.publish(cx.items, cx.now);
        let mine = self.published;
        let is_among_oldest = |oldest: ReclaimRank| mine <= oldest + cx.now.micros.saturating_sub(oldest) / 8;
        let budget = &self.pool.budget;
        // Moving a value to flash loses nothing, so in need it does not wait for this partition's turn.
        let is_urgent = self.has_flash
            && budget.is_overdrawn()
            && self.evictor.planner().can_make_room(cx.items, cx.now.micros);
        if !is_urgent && (budget.has_waste() || mine == HAS_NOTHING || !is_among_oldest(self.oldest_seen)) {
            match budget.first_to_give() {
                (HAS_NOTHING, _) => return WorkLeft::None,
                (oldest, shard) if oldest == HAS_WASTE || !is_among_oldest(oldest) => {
                    return WorkLeft::Elsewhere(shard);
                }
                (oldest, _) => self.oldest_seen = oldest,
            }
        }
        if !self.is_paused && self.evictor.evict(cx, &mut self.found, true) {
            WorkLeft::More
        } else {
            WorkLeft::Waiting
        }
    }

    fn tidy(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        // An arena that holds next to nothing needs no huge page, unless `-L` asks for one.
        let spare_bytes_max = |used: usize| match self.pool.large_pages {
            true => SPARE_BYTES_WHEN_NOT_FULL,
            false => SPARE_BYTES_WHEN_NOT_FULL.min(self.spare_bytes_when_full() + 2 * used),
        };
        if let Some(waste) = self.waste(cx.items, cx.now, spare_bytes_max, GARBAGE_PERCENT_WHEN_NOT_FULL) {
            self.reclaim(cx, waste);
            return WorkLeft::More;
        }
        if self.has_flash && spill::spill_idle(cx, &mut self.found) {
            return WorkLeft::More;
        }
        if self.pages_released_at != cx.now.seconds {
            if self.pool.release_surplus(cx.now.seconds) {
                return WorkLeft::More;
            }
            self.pages_released_at = cx.now.seconds;
        }
        WorkLeft::None
    }

    #[inline]
    fn waste_when_full(&self, items: &Items, now: Now) -> Option<Waste> {
        let percent = if self.evicts { GARBAGE_PERCENT_WHEN_FULL } else { GARBAGE_PERCENT_WITHOUT_EVICTIONS };
        self.waste(items, now, |_| self.spare_bytes_when_full(), percent)
    }

    #[inline]
    fn spare_bytes_when_full(&self) -> usize {
        SPARE_SEGMENTS_MAX * self.pool.segment_bytes
    }

    /// `spare_bytes_max` is given the bytes that an arena has in use.
    #[inline]
    fn waste(
        &self,
        items: &Items,
        now: Now,
        spare_bytes_max: impl Fn(usize) -> usize,
        percent: usize,
    ) -> Option<Waste> {
        let is_too_spare = |spare: usize, resident: usize| spare > spare_bytes_max(resident - spare);
        let (log, index) = (items.log(), items.index());
        let segment_bytes = log.frames().frame_bytes();
        if !self.remains.is_empty() {
            Some(Waste::FlushedMemory)
        } else if is_too_spare(log.frames().spare_bytes(), log.frames().resident()) {
            Some(Waste::SpareSegments)
        } else if items.calendar().is_due(now.seconds) {
            Some(Waste::Expired)
        } else if is_too_spare(index.spare_bytes(), index.resident()) {
            Some(Waste::SpareIndex)
        } else if log.garbage_bytes() > log.segments_in_use() * segment_bytes * percent / 100 + segment_bytes
        {
            Some(Waste::Garbage { percent })
        } else if index.is_oversized() || self.evictor.is_oversized(items.resident_len()) {
            Some(Waste::SparseIndex)
        } else {
            None
        }
    }

    fn reclaim(&mut self, cx: &mut StoreAccess, waste: Waste) {
        match waste {
            Waste::FlushedMemory => _ = self.remains.pop_if(|remains| !remains.release_slice()),
            Waste::Expired => expiry::sweep(cx, &mut self.found),
            Waste::SpareSegments => cx.items.trim_segments(SPARE_SEGMENTS_MAX),
            Waste::SpareIndex => cx.items.trim_index(),
            Waste::SparseIndex if cx.items.index().is_oversized() => cx.items.merge_tables(),
            Waste::SparseIndex => self.evictor.fit_ghosts(cx.items),
            Waste::Garbage { percent } => self.compactor.compact(cx, &mut self.found, percent),
        }
    }

    #[inline]
    fn standing(&self, items: &Items, now: Now) -> ReclaimRank {
        if self.waste_when_full(items, now).is_some() {
            return HAS_WASTE;
        }
        self.evictor.seniority_micros(items, now.micros).map_or(HAS_NOTHING, |micros| micros + 1)
    }

    #[inline]
    fn publish(&mut self, items: &Items, now: Now) {
        self.published_unused_bytes = unused_bytes(items);
        let standing = self.standing(items, now);
        if standing != self.published {
            self.pool.budget.publish(self.partition, self.published, standing);
            self.published = standing;
        }
    }
}
