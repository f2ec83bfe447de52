//! One partition of the cache, and the pool that all partitions share.
//!
//! It knows no protocol and does no I/O: it applies an operation at a time that it is given. One
//! thread uses it at a time, though not always the same one. [`Store`] only wires the parts together.

mod access;
mod cas;
mod chores;
mod commands;
pub mod flash;
pub mod flash_read;
mod hot;
mod housekeeping;
mod index;
mod items;
mod journal;
mod log;
mod memory;
mod mrc;
mod policy;
mod portable;
mod sampler;
mod scan;
mod survey;
mod tracking;

use std::sync::Arc;

pub use chores::Chores;
pub use commands::Applied;
pub use hot::{HotCopy, HotTable};
pub use housekeeping::WorkLeft;
pub use index::IndexHint;
pub use journal::Lease;
pub use log::record::HEADER_BYTES;
pub use memory::body::Body;
pub use memory::hasher::KeyHasher;
pub use memory::page_cache::PageCache;
pub use memory::pool::Pool;
pub use memory::transit::{Permit, Transit};
pub use portable::Portable;
pub use scan::{Verdict, Walk};
pub use survey::Survey;
pub use tracking::CopyState;

use self::access::StoreAccess;
use self::cas::CasSequence;
use self::commands::Transaction;
use self::flash::Victim;
use self::flash_read::Read;
use self::housekeeping::Housekeeper;
use self::items::Items;
use self::memory::flushes::FlushState;
use self::mrc::SampledAccess;
use self::sampler::Sampler;
use self::tracking::{Tracking, Written};
use crate::base::counters::Counters;
use crate::base::flash::Setting;
use crate::base::holdings::Holdings;
use crate::base::operation::{Item, Key, Now, Op, Outcome, SizeLimit};

/// A partition needs a table and a few segments whatever it holds, so the limit is at least this each.
pub const PARTITION_BYTES_MIN: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Rules {
    pub size_limit: SizeLimit,
    pub evictions: bool,
    pub cas: bool,
    pub track_sizes: bool,
}

/// In this order, so that what every visit writes or checks shares a cache line with the latch before it.
#[repr(C)]
pub struct Store {
    now: Now,
    flushes: FlushState,
    pool: Arc<Pool>,
    cas: CasSequence,
    size_limit: SizeLimit,
    parts: Box<Parts>,
}

struct Parts {
    items: Items,
    housekeeper: Housekeeper,
    sampler: Sampler,
    tracking: Tracking,
}

impl Store {
    pub fn new(pool: &Arc<Pool>, number: usize, rules: Rules, now: Now) -> Self {
        let items = Items::new(pool, rules.track_sizes, Arc::default());
        let (housekeeper, flushes) =
            (Housekeeper::new(pool, number, rules.evictions), pool.flushes.read(now.seconds));
        Self {
            now,
            flushes,
            pool: Arc::clone(pool),
            cas: CasSequence::new(number, pool.budget.partitions(), rules.cas),
            size_limit: rules.size_limit,
            parts: Box::new(Parts {
                items,
                housekeeper,
                sampler: Sampler::new(number, flushes.generation()),
                tracking: Tracking::default(),
            }),
        }
    }

    #[inline(always)]
    fn begin<'a>(&'a mut self, counters: &'a mut Counters) -> Transaction<'a> {
        let Parts { items, housekeeper, sampler, .. } = &mut *self.parts;
        Transaction::new(
            StoreAccess { items, counters, now: self.now },
            housekeeper,
            sampler,
            &mut self.cas,
            &self.size_limit,
        )
    }

    #[inline]
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    #[inline]
    pub fn now(&self) -> Now {
        self.now
    }

    /// Call it on taking the store over. Its time never goes back, and it catches up with any flush.
    #[inline]
    pub fn set_time(&mut self, now: Now) {
        let is_new_second = now.seconds > self.now.seconds;
        self.now = self.now.later(now);
        let flushes = self.pool.flushes.read(self.now.seconds);
        if is_new_second || flushes != self.flushes {
            self.catch_up(flushes);
        }
    }

    #[cold]
    fn catch_up(&mut self, flushes: FlushState) {
        let Parts { items, housekeeper, sampler, .. } = &mut *self.parts;
        if flushes.generation() != self.flushes.generation() {
            sampler.flush(flushes.generation());
            items.flash().inspect(|flash| flash.note_flush(flushes.generation()));
            if items.len() > 0 {
                housekeeper.discard_all(items, self.now);
            }
        }
        items.hot_table().inspect(|table| table.set_epoch(flushes.generation(), self.now.seconds));
        self.flushes = flushes;
    }

    /// Drops every item of every partition in the second `at`, and forgets any flush that was pending.
    pub fn flush(&mut self, at: u32) {
        self.pool.flushes.request(at, self.now.seconds);
        self.set_time(self.now);
    }

    pub fn pending_flush(&self) -> Option<u32> {
        self.flushes.pending()
    }

    /// The generation of flushes that the items belong to.
    pub fn generation(&self) -> u32 {
        self.flushes.generation()
    }

    pub fn last_cas(&self) -> u64 {
        self.cas.last()
    }

    /// Generates only values above `floor` from now on.
    pub fn raise_cas(&mut self, floor: u64) {
        self.cas.raise(floor);
    }

    /// `body` and then `inline` are the value of a write.
    #[inline(always)]
    pub fn apply<'a>(
        &'a mut self,
        counters: &'a mut Counters,
        op: &Op,
        key: Key,
        inline: &[u8],
        body: Option<Body>,
    ) -> Applied<'a> {
        let mut key = key;
        if op.may_change() && self.parts.tracking.is_on() {
            return self.apply_tracked(counters, op, key, inline, body);
        } else if self.parts.tracking.hides(key.hash, self.now) {
            // No item has an empty key.
            key.bytes = &[];
        }
        commands::apply(self.begin(counters), op, key, inline, body)
    }

    #[cold]
    #[inline(never)]
    fn apply_tracked<'a>(
        &'a mut self,
        counters: &'a mut Counters,
        op: &Op,
        mut key: Key,
        inline: &[u8],
        body: Option<Body>,
    ) -> Applied<'a> {
        let (Parts { items, housekeeper, sampler, tracking, .. }, now) = (&mut *self.parts, self.now);
        let named = key;
        if tracking.hides(key.hash, now) {
            match tracking::outdates_copies(op, &Outcome::Missing, now) {
                true => _ = items.find(key).inspect(|found| items.remove(found)),
                false => key.bytes = &[],
            }
        }
        let access = StoreAccess { items, counters, now };
        let transaction = Transaction::new(access, housekeeper, sampler, &mut self.cas, &self.size_limit);
        let applied = commands::apply(transaction, op, key, inline, body);
        let outdates_copies = tracking::outdates_copies(op, &applied.0, now);
        // A follower may have an item that a `touch` does not find here.
        if outdates_copies || applied.0 != Outcome::Missing {
            tracking.note_change(named, now);
        }
        if let Some(written) = tracking.written.as_mut().filter(|_| outdates_copies) {
            written.add(named);
        }
        applied
    }

    /// What a key holds, even if that has expired. It changes and counts nothing.
    pub fn peek(&self, key: Key) -> Option<Item<'static>> {
        let items = &self.parts.items;
        items.find(key).map(|found| items.view(&found).0.without_value())
    }

    /// The read that fetches a key's value if that is on flash, and whether the value is read often.
    pub fn read_flash(&mut self, key: Key) -> Option<(Read, bool)> {
        let items = &mut self.parts.items;
        let read = items.start_read(&items.find(key).filter(|found| items.locator(found).is_some())?);
        let room = self.pool.budget.limit() / self.pool.budget.partitions() / read.locator().len as usize;
        let is_read_often = match items.flash().map(|flash| flash.tuning.get(Setting::RecacheRate)) {
            Some(rate @ ..=1) => rate == 1,
            _ => items.stubs_mut().note_read(key.hash, room),
        };
        Some((read, is_read_often))
    }

    /// Call it before an operation that [`Op::changes_value`]. If it returns a read, that must run and be
    /// given to `restore` first. Otherwise the value stays in RAM until the partition is left.
    #[inline]
    pub fn prepare_change(&mut self, key: Key) -> Option<Read> {
        let Parts { items, housekeeper, .. } = &mut *self.parts;
        items.flash()?;
        housekeeper.pause_spills();
        let is_live_stub =
            |found: &_| items.locator(found).is_some() && found.header.expiry > self.now.seconds;
        items.find(key).filter(is_live_stub).map(|stub| items.start_read(&stub))
    }

    /// Copies the value of a finished read to RAM if there is room, or removes its item if the read failed.
    /// Neither happens to an item that has changed since.
    pub fn recache(&mut self, counters: &mut Counters, read: &Read) {
        commands::flash::recache(self.begin(counters), read);
    }

    /// The same for a read that `prepare_change` asked for, whose pages the item gets. False if no memory
    /// can be had.
    pub fn restore(&mut self, counters: &mut Counters, read: Read) -> bool {
        commands::flash::restore(self.begin(counters), read)
    }

    pub fn has_stubs_in(&mut self, extent: u32) -> bool {
        self.parts.items.stubs_mut().has_any_in(extent)
    }

    /// Evicts a slice of the victim's stubs from `cursor` (zero at first), or adds reads of them to `rescues`.
    /// Returns where to go on.
    pub fn reclaim(
        &mut self,
        counters: &mut Counters,
        victim: Victim,
        cursor: u32,
        rescues: &mut Vec<Read>,
    ) -> Option<u32> {
        commands::flash::reclaim(self.begin(counters), victim, cursor, rescues)
    }

    /// Takes a finished read that `reclaim` asked for. False if it must be offered again.
    pub fn rewrite(&mut self, counters: &mut Counters, read: &Read) -> bool {
        commands::flash::rewrite(self.begin(counters), read)
    }

    /// The first of two hints before `apply`, for threads that do not have the store yet.
    pub fn index_hint(&self) -> Arc<IndexHint> {
        self.parts.items.index().hint()
    }

    /// The same for one that has: starts loading the key's place in the index.
    #[inline]
    pub fn prefetch_index(&self, hash: u64) {
        self.parts.items.index().prefetch(hash);
    }

    /// The second hint, once the first has had time to work: starts loading the item.
    #[inline(always)]
    pub fn prefetch_item(&self, hash: u64) {
        if !self.parts.items.prefetch(hash) {
            self.parts.housekeeper.evictor().prefetch(hash);
        }
    }

    /// Starts a table of hot items, which it keeps current from now on. Call it before serving.
    pub fn share_hot_items(&mut self) -> Arc<HotTable> {
        let table = self.parts.items.share_hot_items();
        table.set_epoch(self.generation(), self.now.seconds);
        table
    }

    /// Offers the item of a key that is read often to that table.
    #[cold]
    pub fn nominate(&mut self, key: Key) {
        // Copies from a source may have to be hidden at any moment, which only a visit can see.
        if !self.parts.tracking.may_hide() {
            self.parts.items.nominate(key, self.now.seconds);
        }
    }

    pub fn withdraw_hot_items(&mut self) {
        self.parts.items.withdraw_all();
    }

    pub fn items(&self) -> usize {
        self.parts.items.len()
    }

    pub fn holdings(&self, with_sizes: bool) -> Holdings {
        let mut holdings = self.parts.items.holdings(with_sizes, self.now.micros);
        holdings.index_bytes += self.parts.housekeeper.evictor().resident() as u64;
        holdings
    }

    /// Does a slice of whatever housekeeping is due, in some microseconds.
    #[inline]
    pub fn keep_house(&mut self, counters: &mut Counters) -> WorkLeft {
        let Parts { items, housekeeper, sampler, .. } = &mut *self.parts;
        sampler.tick(items, counters, self.now);
        housekeeper.run_slice(&mut StoreAccess { items, counters, now: self.now })
    }

    /// Whether the stay under way has done housekeeping, and so has lasted long enough.
    #[inline(always)]
    pub fn has_done_slice(&self) -> bool {
        self.parts.items.has_done_slice()
    }

    /// Call it at the end of a stay that has written. If that changed much, other threads learn what this
    /// partition can now free. True if it has added to `chores`.
    #[inline]
    pub fn end_writes(&mut self, chores: &mut Chores) -> bool {
        let Parts { items, housekeeper, sampler, .. } = &mut *self.parts;
        sampler.note_writes(items);
        housekeeper.publish_changes(items, self.now);
        items.has_chores() && {
            housekeeper.take_chores(items, chores);
            true
        }
    }

    /// Frees memory until there is room, in this partition alone. For use while not serving.
    ///
    /// False if it must be called again, once the flash tier has had time to write.
    pub fn make_room_alone(&mut self, counters: &mut Counters) -> bool {
        let Parts { items, housekeeper, .. } = &mut *self.parts;
        housekeeper.make_room_alone(&mut StoreAccess { items, counters, now: self.now }, 0)
    }

    /// Does a slice of a walk, which may visit no item.
    pub fn walk(&mut self, walk: &mut Walk, mut visit: impl FnMut(&[u8], &Item) -> Verdict) {
        let Parts { items, sampler, .. } = &mut *self.parts;
        let visit = |items: &Items, found: &_| visit(items.key(found), &items.view(found).0);
        walk.run_slice(items, self.now, visit, |hash| sampler.record(hash, SampledAccess::Delete, self.now));
    }

    /// The same with all that there is to an item, which `visit` may not remove.
    pub fn walk_whole(&mut self, walk: &mut Walk, mut visit: impl FnMut(Portable, Option<&Body>) -> Verdict) {
        let visit = |items: &Items, found: &_| {
            let (portable, body) = portable::view(items, found);
            visit(portable, body)
        };
        walk.run_slice(&mut self.parts.items, self.now, visit, |_| unreachable!("it only looks"));
    }

    /// Lists the first keys that change, for a journal that is opened `from_start`.
    pub fn list_first_changes(&mut self) {
        self.parts.tracking.list_first_changes(&self.pool);
    }

    /// Lists the keys that change, in a part of the limit, for as long as `lease` holds.
    pub fn open_journal(&mut self, lease: Lease, from_start: bool) {
        self.parts.tracking.open_journal(lease, from_start, &self.pool);
    }

    /// Shows `take` changed keys, with what they hold, for as long as it wants more. Returns when the oldest
    /// change that is left was made, or `MAX`. `None` if some changes have gone unlisted.
    pub fn take_changes(
        &mut self,
        lease: &Lease,
        mut take: impl FnMut(&[u8], Option<(Portable, Option<&Body>)>) -> bool,
    ) -> Option<u64> {
        let Parts { items, tracking, .. } = &mut *self.parts;
        let take = |key: Key| take(key.bytes, items.find(key).map(|found| portable::view(items, &found)));
        tracking.journal(lease).map(|journal| journal.take(take))
    }

    /// With a `state`, the keys that clients write are kept apart from those of copies from a source.
    pub fn track_copies(&mut self, state: Option<Arc<CopyState>>) {
        self.parts.tracking.written = state.map(|state| Box::new(Written::new(&self.pool, state)));
    }

    #[inline]
    pub fn may_be_written(&self, hash: u64) -> bool {
        self.parts.tracking.written.as_ref().is_some_and(|written| written.may_have(hash))
    }

    /// Removes what a key holds, on behalf of the server with the id `source`.
    #[inline]
    pub fn remove_for(&mut self, source: u64, key: Key) {
        let Parts { items, tracking, .. } = &mut *self.parts;
        tracking.note_copy(source, key, self.now);
        items.find(key).inspect(|found| items.remove(found));
    }

    pub fn start_survey(&self) -> Survey {
        Survey::new(&self.parts.items, self.now)
    }

    /// Shows `visit` a slice of a sample: keys, with the bytes and items that each stands for. True at the end.
    pub fn survey(&self, survey: &mut Survey, visit: impl FnMut(&[u8], f64, f64)) -> bool {
        survey.run_slice(&self.parts.items, self.now, visit)
    }

    /// Hands over every item, each queue oldest first, giving memory back along the way.
    pub fn export<E>(&mut self, take: impl FnMut(Portable, Option<&Body>) -> Result<(), E>) -> Result<(), E> {
        portable::export(self.parts.items.take_all(), self.now, take)
    }

    /// Makes room for the whole pages of a value that is to be imported, and returns them unfilled.
    pub fn allocate(&mut self, counters: &mut Counters, value_len: usize) -> Option<Body> {
        portable::allocate(self.begin(counters), value_len)
    }

    /// Stores an exported item, whose value is `body` and then `item.inline`. False if it found no room,
    /// which it does not need if it `overdraws`.
    pub fn import(
        &mut self,
        counters: &mut Counters,
        hash: u64,
        portable: Portable,
        body: Option<Body>,
        overdraws: bool,
    ) -> bool {
        portable::import(self.begin(counters), hash, portable, body, overdraws)
    }

    /// Removes a key's item, and shows it to `take` first unless it has expired.
    pub fn export_and_remove(&mut self, key: Key, mut take: impl FnMut(Portable, Option<&Body>)) {
        if let Some(found) = self.parts.items.find(key) {
            portable::export_and_remove(&mut self.parts.items, self.now, &found, &mut take);
        }
    }

    /// The same for about `bytes_max` of the items that are worth least.
    pub fn export_and_remove_oldest(&mut self, bytes_max: usize, take: impl FnMut(Portable, Option<&Body>)) {
        portable::export_and_remove_oldest(&mut self.parts.items, self.now, bytes_max, take);
    }

    /// A low estimate of how many items all stores hold together, at `item_bytes` of key and value.
    pub fn items_that_fit(&self, item_bytes: u64) -> u64 {
        portable::items_that_fit(&self.pool, item_bytes)
    }
}
