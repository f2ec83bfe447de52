//! Decides when this shard frees memory, and how.
//!
//! Waste goes first, on whichever shard it lies. Only then are items evicted, by the shards whose
//! next victims are about the oldest of all. With keys spread evenly that is every shard, so in the
//! usual case each reuses its own segments and no memory changes hands.

use super::Store;
use super::budget::{HAS_NOTHING, HAS_WASTE, Standing};
use crate::base::counters::Event;

/// One for the next write, and one for the items that freeing a segment moves.
const SPARE_SEGMENTS_MIN: usize = 2;
const SPARE_SEGMENTS_MAX: usize = 4;
/// Spare memory that an arena may keep while the cache is not full: the rest of a huge page, and some.
const SPARE_BYTES_AT_EASE: usize = 3 << 20;

/// With less garbage than this a full cache evicts rather than compacts.
const GARBAGE_PERCENT_WHEN_FULL: usize = 10;
const GARBAGE_PERCENT_WITHOUT_EVICTIONS: usize = 2;
const GARBAGE_PERCENT_AT_EASE: usize = 50;

/// A step handles at most a segment or a table, in a few tenths of a millisecond at worst.
const STEPS_PER_SLICE: usize = 2;
const STEPS_PER_WRITE_MAX: usize = 12;

pub struct Progress {
    published: Standing,
    /// What the oldest victim of all was when last looked up. It only gets younger.
    oldest_seen: Standing,
    pub compaction_hand: usize,
    pub reprieves: u32,
    /// The second in which idle pages were last given back.
    pages_released_at: u32,
}

impl Default for Progress {
    fn default() -> Self {
        Self {
            published: HAS_NOTHING,
            oldest_seen: 0,
            compaction_hand: 0,
            reprieves: 0,
            pages_released_at: 0,
        }
    }
}

/// What is left to do after a slice of housekeeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chore {
    None,
    More,
    /// Memory is short, and it is this shard's turn to free some.
    Ask(usize),
}

#[derive(Clone, Copy)]
enum Waste {
    Remains,
    Expired,
    SpareSegments,
    SpareIndex,
    SparseIndex,
    Garbage { percent: usize },
}

impl Store {
    /// Does a bounded slice of whatever is due.
    #[inline]
    pub fn keep_house(&mut self) -> Chore {
        for _ in 0..STEPS_PER_SLICE {
            let chore = if self.pool.budget.has_room(0) { self.tidy() } else { self.free_memory() };
            self.publish();
            if chore != Chore::More {
                return chore;
            }
        }
        Chore::More
    }

    /// Whether requests must wait for housekeeping, here or on another shard.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.pool.budget.is_overdrawn() && self.can_any_shard_free_memory()
    }

    pub fn can_any_shard_free_memory(&self) -> bool {
        self.standing() != HAS_NOTHING || self.pool.budget.first_to_give().0 != HAS_NOTHING
    }

    /// Called before a write looks its key up, since this may move items.
    #[inline]
    pub(super) fn keep_spare_segments(&mut self) {
        let frames = &self.contents.log.frames;
        if frames.spare_bytes() < SPARE_SEGMENTS_MIN * frames.frame_bytes() {
            self.find_spare_segment();
        }
    }

    #[cold]
    fn find_spare_segment(&mut self) {
        let segment_bytes = self.contents.log.frames.frame_bytes();
        for step in 0..STEPS_PER_WRITE_MAX {
            if self.pool.budget.has_room(segment_bytes) || self.free_memory() != Chore::More {
                break;
            }
            self.counters.add(Event::DirectReclaim, usize::from(step == 0));
            if self.contents.log.frames.spare_bytes() >= SPARE_SEGMENTS_MIN * segment_bytes {
                return self.publish();
            }
        }
        self.publish();
        if self.rules.evictions || self.pool.budget.has_room(segment_bytes) || self.pool.budget.has_waste() {
            self.contents.log.frames.add_spare();
        }
    }

    /// Whether a value may grow by `bytes` of pages. It may overdraw the budget, but only once.
    pub(super) fn can_afford(&mut self, bytes: usize) -> bool {
        if !self.rules.evictions {
            let frames = &self.contents.log.frames;
            return frames.spare_bytes() >= frames.frame_bytes()
                && (bytes == 0 || self.pool.budget.has_room(bytes));
        }
        while bytes > 0 && self.pool.budget.is_overdrawn() && self.free_memory() == Chore::More {}
        bytes == 0 || self.pool.budget.used() <= self.pool.budget.limit() + self.pool.transit_share()
    }

    /// Frees memory until there is room, without asking other shards. For use while not serving.
    pub fn make_room_alone(&mut self) {
        self.publish();
        while !self.pool.budget.has_room(0) && self.free_memory() == Chore::More {
            self.publish();
        }
    }

    fn free_memory(&mut self) -> Chore {
        if let Some(waste) = self.waste_when_full() {
            self.reclaim(waste);
            return Chore::More;
        }
        self.publish();
        let mine = self.progress.published;
        let is_among_oldest = |oldest: Standing| mine <= oldest + self.now.micros.saturating_sub(oldest) / 8;
        let budget = &self.pool.budget;
        if budget.has_waste() || mine == HAS_NOTHING || !is_among_oldest(self.progress.oldest_seen) {
            match budget.first_to_give() {
                (HAS_NOTHING, _) => return Chore::None,
                (oldest, shard) if oldest == HAS_WASTE || !is_among_oldest(oldest) => {
                    return Chore::Ask(shard);
                }
                (oldest, _) => self.progress.oldest_seen = oldest,
            }
        }
        self.evict();
        Chore::More
    }

    fn tidy(&mut self) -> Chore {
        // An arena that holds next to nothing needs no huge page, unless `-L` asks for one.
        let spare_bytes_max = |used: usize| match self.pool.large_pages {
            true => SPARE_BYTES_AT_EASE,
            false => SPARE_BYTES_AT_EASE.min(self.spare_bytes_when_full() + 2 * used),
        };
        if let Some(waste) = self.waste(spare_bytes_max, GARBAGE_PERCENT_AT_EASE) {
            self.reclaim(waste);
            return Chore::More;
        }
        // Once a second, so that a steady flow of large values keeps reusing its pages.
        if self.progress.pages_released_at != self.now.seconds {
            if self.pool.idle_bytes() > self.pool.budget.reserve() && self.pool.pages.release(usize::MAX) {
                return Chore::More;
            }
            self.progress.pages_released_at = self.now.seconds;
        }
        Chore::None
    }

    #[inline]
    fn waste_when_full(&self) -> Option<Waste> {
        let percent =
            if self.rules.evictions { GARBAGE_PERCENT_WHEN_FULL } else { GARBAGE_PERCENT_WITHOUT_EVICTIONS };
        self.waste(|_| self.spare_bytes_when_full(), percent)
    }

    #[inline]
    fn spare_bytes_when_full(&self) -> usize {
        SPARE_SEGMENTS_MAX * self.contents.log.frames.frame_bytes()
    }

    /// `spare_bytes_max` is given the bytes that an arena has in use.
    #[inline]
    fn waste(&self, spare_bytes_max: impl Fn(usize) -> usize, percent: usize) -> Option<Waste> {
        let is_too_spare = |spare: usize, resident: usize| spare > spare_bytes_max(resident - spare);
        let (log, index) = (&self.contents.log, &self.contents.index);
        let segment_bytes = log.frames.frame_bytes();
        if !self.remains.is_empty() {
            Some(Waste::Remains)
        } else if is_too_spare(log.frames.spare_bytes(), log.frames.resident()) {
            Some(Waste::SpareSegments)
        } else if self.contents.calendar.is_due(self.now.seconds) {
            Some(Waste::Expired)
        } else if is_too_spare(index.tables.spare_bytes(), index.tables.resident()) {
            Some(Waste::SpareIndex)
        } else if log.garbage_bytes() > log.segments_in_use() * segment_bytes * percent / 100 + segment_bytes
        {
            Some(Waste::Garbage { percent })
        } else if index.is_oversized() || self.contents.ghosts.is_oversized(index.len()) {
            Some(Waste::SparseIndex)
        } else {
            None
        }
    }

    fn reclaim(&mut self, waste: Waste) {
        let contents = &mut self.contents;
        match waste {
            Waste::Remains => _ = self.remains.pop_if(|remains| !remains.release_slice()),
            Waste::Expired => self.sweep(),
            Waste::SpareSegments => contents.log.frames.trim(SPARE_SEGMENTS_MAX, &mut contents.scratch),
            Waste::SpareIndex => contents.index.tables.trim(),
            Waste::SparseIndex if contents.index.is_oversized() => contents.index.merge(&contents.log),
            Waste::SparseIndex => contents.ghosts.adapt(contents.index.len()),
            Waste::Garbage { percent } => self.compact(percent),
        }
    }

    #[inline]
    fn standing(&self) -> Standing {
        if self.waste_when_full().is_some() {
            return HAS_WASTE;
        }
        let victim = self.next_victim().filter(|_| self.rules.evictions);
        victim.map_or(HAS_NOTHING, |segment| self.contents.log.segments()[segment as usize].born + 1)
    }

    #[inline]
    fn publish(&mut self) {
        let standing = self.standing();
        if standing != self.progress.published {
            self.pool.budget.publish(self.shard, self.progress.published, standing);
            self.progress.published = standing;
        }
    }
}
