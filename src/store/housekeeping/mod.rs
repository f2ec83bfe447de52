//! Decides when a partition frees memory, and how.
//!
//! Waste goes first, in whichever partition it lies. Only then are items evicted, from the partitions
//! whose items on probation are about the oldest of all. With keys spread evenly that is every partition, so
//! in the usual case each reuses its own segments and no memory changes hands.

mod compaction;
mod eviction;
mod expiry;
mod ghosts;
mod quotas;
mod spill;
mod victims;
mod waste;

use std::sync::Arc;

use self::eviction::Evictor;
pub use self::quotas::may_grow;
pub use self::spill::{can_spill, is_movable, locator_of};
use self::waste::{SPARE_SEGMENTS_MAX, Waste, WasteCollector};
use super::access::StoreAccess;
use super::chores::Chores;
use super::hot;
use super::items::{Found, Items};
use super::memory::budget::{HAS_NOTHING, HAS_WASTE, ReclaimRank};
use super::memory::pool::Pool;
use super::tenants::Ledger;
use crate::base::counters::Event;
use crate::base::operation::Now;
use crate::base::tenant::Tenant;

/// One for the next write, and one for the items that freeing a segment moves.
const SPARE_SEGMENTS_MIN: usize = 2;
/// Spare memory that an arena may keep while the cache is not full: the rest of a huge page, and some.
const SPARE_BYTES_WHEN_NOT_FULL: usize = 3 << 20;

/// With less garbage than this a full cache evicts rather than compacts.
const GARBAGE_PERCENT_WHEN_FULL: usize = 10;
const GARBAGE_PERCENT_WITHOUT_EVICTIONS: usize = 2;
const GARBAGE_PERCENT_WHEN_NOT_FULL: usize = 50;

/// A write does one slice of freeing memory. Only when writes have outrun that does it do up to this many.
const SLICES_PER_WRITE_MAX: usize = 256;
/// How often a partition looks whether a tenant's writes to others have taken it past its maximum.
const QUOTA_CHECK_MICROS: u64 = 10_000;
/// An item leaves the hot table when it has not been read there for this long.
const HOT_IDLE_SECONDS: u32 = 2;

/// What is left to do after a slice of housekeeping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkLeft {
    None,
    More,
    /// Memory is short, and that other partition is the one to free some.
    Elsewhere(usize),
    /// Spilled values must first be written, or another thread finish a chore.
    Waiting,
}

pub struct Housekeeper {
    pool: Arc<Pool>,
    partition: usize,
    evicts: bool,
    spills: bool,
    /// An item that is being changed must not spill, so for the moment none does.
    is_paused: bool,
    evictor: Evictor,
    collector: WasteCollector,
    /// What is to be done outside the latch, apart from what the items have.
    chores: Chores,
    /// Scratch for the items of the segment at hand.
    found: Vec<Found>,
    published: ReclaimRank,
    /// The garbage and spare bytes at that time.
    published_unused_bytes: usize,
    /// What the oldest victim of all was when last looked up. It only gets younger.
    oldest_seen: ReclaimRank,
    /// The second in which the hot table was last looked over.
    hot_aged_at: u32,
    quotas_due_at: u64,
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
            spills: spill::has_tier(pool),
            is_paused: false,
            evictor: Evictor::new(pool, evicts),
            collector: WasteCollector::default(),
            chores: Chores::default(),
            found: Vec::new(),
            published: HAS_NOTHING,
            published_unused_bytes: 0,
            oldest_seen: 0,
            hot_aged_at: 0,
            quotas_due_at: if pool.tenants().is_some() { 0 } else { u64::MAX },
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
        self.evicts || self.spills && self.published != HAS_NOTHING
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
        let flushed = items.take_all().into_flushed(self.evictor.reset(&self.pool));
        self.collector.add_flushed(flushed);
        self.publish(items, now);
    }

    pub fn take_chores(&mut self, items: &mut Items, chores: &mut Chores) {
        if items.has_done_slice() {
            (chores.flushed, chores.surplus_of) = (self.chores.flushed.take(), self.chores.surplus_of.take());
            chores.untouched.extend(self.evictor.ghost_arena_mut().take_untouched());
        }
        items.take_chores(chores);
    }

    /// Does what the last slice has left to do, for work that goes on without leaving the partition.
    fn run_chores(&mut self, items: &mut Items) {
        items.free_bodies();
        if items.has_done_slice() {
            self.chores.run(&self.pool);
        }
    }

    /// Publishes the rank if it may be far off. That is cheaper than working it out after each write.
    #[inline]
    pub fn publish_changes(&mut self, items: &Items, now: Now) {
        self.is_paused = false;
        if unused_bytes(items) > self.published_unused_bytes + self.pool.segment_bytes
            || (self.evicts || self.spills) && self.published == HAS_NOTHING
            || items.len() == 0
        {
            self.publish(items, now);
        }
    }

    /// Does a bounded slice of whatever is due.
    #[inline]
    pub fn run_slice(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        self.is_paused = false;
        self.run_chores(cx.items);
        cx.items.note_slice();
        let work_left = if self.hot_aged_at != cx.now.seconds && cx.items.hot_table().is_some() {
            self.age_hot_items(cx)
        } else if cx.now.micros >= self.quotas_due_at && !self.pool.budget.is_overdrawn() {
            self.check_quotas(cx)
        } else if self.pool.budget.has_room(0) {
            self.free_waste(cx)
        } else {
            self.free_memory(cx)
        };
        if !self.is_busy() {
            self.publish(cx.items, cx.now);
        }
        work_left
    }

    /// Whether some segment is half done.
    #[inline]
    fn is_busy(&self) -> bool {
        self.evictor.is_busy() || self.collector.is_busy()
    }

    /// Tells the policy of the reads that the hot table has answered, and frees the slots that had none.
    fn age_hot_items(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        self.hot_aged_at = cx.now.seconds;
        for slot in 0..hot::SLOTS {
            let Some(mut found) = cx.items.find_hot(slot).map(|found| cx.items.with_hot_reads(found)) else {
                continue;
            };
            let read_at = cx.items.hot_table().map_or(0, |table| table.last_read(slot).0);
            if read_at + HOT_IDLE_SECONDS <= cx.now.seconds {
                cx.items.withdraw(found);
            } else {
                found.header.set_mark(self.evictor.note_use(cx.items, &found, cx.now.seconds));
                cx.items.mark(found.address, &found.header);
            }
        }
        WorkLeft::More
    }

    /// Other work has its turn between two slices of this, which may take long.
    #[cold]
    fn check_quotas(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        let tenant = quotas::find_excess(cx.items, cx.now.seconds);
        if !tenant.is_some_and(|tenant| quotas::shrink(cx, tenant, None, self.evicts)) {
            self.quotas_due_at = cx.now.micros + QUOTA_CHECK_MICROS;
        } else if !self.pool.budget.has_room(0) {
            self.quotas_due_at = cx.now.micros + 1;
        }
        WorkLeft::More
    }

    /// Called before a write of a tenant that has a maximum looks its key up. That key's item stays as it is,
    /// since its value may just have been brought back for the write.
    pub fn keep_to_max(&mut self, cx: &mut StoreAccess, tenant: Tenant, hash: u64) {
        let is_far_over =
            |ledger: &Ledger| ledger.account(tenant).is_some_and(|it| it.is_far_over(ledger.tenants()));
        for _ in 0..SLICES_PER_WRITE_MAX {
            if !quotas::shrink(cx, tenant, Some(hash), self.evicts)
                || !cx.items.ledger().is_some_and(is_far_over)
            {
                break;
            }
        }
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
        let spare_segments = |items: &Items| items.log().frames().spare_bytes() / segment_bytes;
        for _ in 0..SLICES_PER_WRITE_MAX {
            let was_busy = self.is_busy();
            if !was_busy && self.pool.budget.has_room(segment_bytes) || self.free_memory(cx) != WorkLeft::More
            {
                break;
            }
            if !self.is_busy() {
                cx.counters.count(Event::DirectReclaim);
                self.publish(cx.items, cx.now);
            }
            if spare_segments(cx.items) > 0 {
                return;
            } else if self.can_free() && !self.pool.budget.is_overdrawn() {
                break;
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
            self.run_chores(cx.items);
            cx.items.note_slice();
            match self.waste_when_full(cx.items, cx.now) {
                Some(waste) if self.reclaim(cx, waste) == WorkLeft::More => {}
                Some(_) => break,
                None if self.evicts && !self.is_paused && self.evictor.has_victims(cx.items) => {
                    self.evictor.evict(cx, &mut self.found, false);
                }
                None => break,
            }
        }
        self.publish(cx.items, cx.now);
    }

    /// Whether a value may grow by `bytes` of pages. It may overdraw the budget, but only once.
    pub fn can_afford(&mut self, cx: &mut StoreAccess, bytes: usize) -> bool {
        cx.items.free_bodies();
        if !self.can_free() {
            let frames = cx.items.log().frames();
            return frames.spare_bytes() >= frames.frame_bytes()
                && (bytes == 0 || self.pool.budget.has_room(bytes));
        }
        while bytes > 0 && self.pool.budget.is_overdrawn() && self.free_memory(cx) == WorkLeft::More {
            self.run_chores(cx.items);
        }
        bytes == 0 || self.pool.budget.used() <= self.pool.budget.ceiling() + self.pool.transit_share()
    }

    /// Frees memory until there is room for `bytes`, in this partition alone. False if that takes waiting for spills.
    pub fn make_room_alone(&mut self, cx: &mut StoreAccess, bytes: usize) -> bool {
        self.run_chores(cx.items);
        self.publish(cx.items, cx.now);
        while !self.pool.budget.has_room(bytes) {
            match self.free_memory(cx) {
                WorkLeft::More => {
                    self.run_chores(cx.items);
                    self.publish(cx.items, cx.now);
                }
                work_left => return work_left != WorkLeft::Waiting,
            }
        }
        true
    }

    fn free_memory(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        self.run_chores(cx.items);
        cx.items.note_slice();
        if self.evictor.is_busy() {
            return self.evict(cx);
        }
        if let Some(waste) = self.waste_when_full(cx.items, cx.now) {
            return self.reclaim(cx, waste);
        }
        self.publish(cx.items, cx.now);
        let mine = self.published;
        let is_among_oldest = |oldest: ReclaimRank| mine <= oldest + cx.now.micros.saturating_sub(oldest) / 8;
        let budget = &self.pool.budget;
        // Spilling a value loses nothing, so in need it does not wait for this partition's turn.
        let is_urgent = self.spills
            && budget.is_overdrawn()
            && self.evictor.planner().can_make_room(cx.items, cx.now.micros);
        if !is_urgent && (budget.has_waste() || mine == HAS_NOTHING || !is_among_oldest(self.oldest_seen)) {
            match budget.first_to_give(self.partition) {
                (HAS_NOTHING, _) => return WorkLeft::None,
                (oldest, partition) if oldest == HAS_WASTE || !is_among_oldest(oldest) => {
                    return WorkLeft::Elsewhere(partition);
                }
                (oldest, _) => self.oldest_seen = oldest,
            }
        }
        self.evict(cx)
    }

    fn evict(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        if !self.is_paused && self.evictor.evict(cx, &mut self.found, true) {
            WorkLeft::More
        } else {
            WorkLeft::Waiting
        }
    }

    fn free_waste(&mut self, cx: &mut StoreAccess) -> WorkLeft {
        if self.evictor.is_busy() {
            return self.evict(cx);
        }
        // An arena that holds next to nothing needs no huge page, unless `-L` asks for one.
        let spare_bytes_max = |used: usize| match self.pool.large_pages {
            true => SPARE_BYTES_WHEN_NOT_FULL,
            false => SPARE_BYTES_WHEN_NOT_FULL.min(self.spare_bytes_when_full() + 2 * used),
        };
        if let Some(waste) = self.collector.find(
            (cx.items, &self.evictor),
            cx.now,
            spare_bytes_max,
            GARBAGE_PERCENT_WHEN_NOT_FULL,
        ) {
            return self.reclaim(cx, waste);
        }
        if self.spills && spill::spill_idle(cx, &mut self.found) {
            return WorkLeft::More;
        }
        if self.pool.has_surplus(cx.now.seconds) {
            self.chores.surplus_of = Some(cx.now.seconds);
            return WorkLeft::More;
        }
        WorkLeft::None
    }

    #[inline]
    fn waste_when_full(&self, items: &Items, now: Now) -> Option<Waste> {
        let percent = if self.evicts { GARBAGE_PERCENT_WHEN_FULL } else { GARBAGE_PERCENT_WITHOUT_EVICTIONS };
        self.collector.find((items, &self.evictor), now, |_| self.spare_bytes_when_full(), percent)
    }

    #[inline]
    fn spare_bytes_when_full(&self) -> usize {
        SPARE_SEGMENTS_MAX * self.pool.segment_bytes
    }

    fn reclaim(&mut self, cx: &mut StoreAccess, waste: Waste) -> WorkLeft {
        let Self { collector, evictor, chores, found, .. } = self;
        if collector.reclaim(cx, waste, (evictor, chores, found)) {
            WorkLeft::More
        } else {
            WorkLeft::Waiting
        }
    }

    #[inline]
    fn rank(&self, items: &Items, now: Now) -> ReclaimRank {
        if self.waste_when_full(items, now).is_some() {
            return HAS_WASTE;
        }
        self.evictor.oldest_micros(items, now.micros).map_or(HAS_NOTHING, |micros| micros + 1)
    }

    #[inline]
    fn publish(&mut self, items: &Items, now: Now) {
        self.published_unused_bytes = unused_bytes(items);
        let rank = self.rank(items, now);
        if rank != self.published {
            self.pool.budget.publish(self.partition, self.published, rank);
            self.published = rank;
        }
    }
}
