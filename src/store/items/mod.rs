//! The items of one partition, by key, and the few ways in which they enter, move and leave.
//!
//! Each of those keeps the records, the index and the hot table in step. Everything that `flush_all`
//! discards is here, so a flush is a swap.

mod hot_items;
mod records;

use std::mem;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use self::hot_items::HotItems;
pub use self::records::Found;
use self::records::Records;
use super::chores::{Chores, FreedBodies};
use super::hot::{self, HotTable};
use super::index::{Index, IndexHint};
use super::log::record::{self, CLAIMED, Draft, FETCHED, HAS_BODY, Header, NOT_PLAIN, PUBLISHED, STALE};
use super::log::{Address, Cursor, Place};
use super::memory::arena::Arena;
use super::memory::body::Body;
use super::memory::flushed::FlushedMemory;
use super::memory::pool::Pool;
use crate::base::holdings::{Holdings, Queue};
use crate::base::operation::{Item, Key};
use crate::base::tenant::STORED_KEY_BYTES_MAX;
use crate::sys::mapping::prefetch;

pub struct Items {
    records: Records,
    index: Index,
    hot: HotItems,
    /// Those of items that have gone, for whoever next takes the chores.
    freed_bodies: FreedBodies,
    /// A slice of housekeeping has been done since then.
    has_done_slice: bool,
    pool: Arc<Pool>,
}

/// What would put the records out of step with the index is private to this module.
impl Deref for Items {
    type Target = Records;

    #[inline(always)]
    fn deref(&self) -> &Records {
        &self.records
    }
}

impl DerefMut for Items {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Records {
        &mut self.records
    }
}

impl Items {
    pub fn new(pool: &Arc<Pool>, track_sizes: bool) -> Self {
        Self::with(pool, Records::new(pool, track_sizes), Arc::default())
    }

    fn with(pool: &Arc<Pool>, records: Records, hint: Arc<IndexHint>) -> Self {
        let (index, (hot, freed_bodies)) = (Index::new(pool, hint), Default::default());
        Self { records, index, hot, freed_bodies, has_done_slice: false, pool: Arc::clone(pool) }
    }

    /// Leaves the partition empty.
    pub fn take_all(&mut self) -> Self {
        self.withdraw_all();
        let mut empty = Self::with(&self.pool, self.records.emptied(&self.pool), self.index.hint());
        (empty.hot, empty.freed_bodies) = (mem::take(&mut self.hot), mem::take(&mut self.freed_bodies));
        mem::replace(self, empty)
    }

    pub fn note_slice(&mut self) {
        self.has_done_slice = true;
    }

    #[inline(always)]
    pub fn has_done_slice(&self) -> bool {
        self.has_done_slice
    }

    #[inline(always)]
    pub fn has_chores(&mut self) -> bool {
        self.has_done_slice
            || !self.freed_bodies.is_empty()
            || self.log_mut().frames_mut().arena_mut().has_untouched()
    }

    pub fn take_chores(&mut self, chores: &mut Chores) {
        self.freed_bodies.take(|body| chores.bodies.push(body));
        chores.untouched.extend(self.log_mut().frames_mut().arena_mut().take_untouched());
        if self.has_done_slice {
            self.has_done_slice = false;
            chores.untouched.extend(self.index.arena_mut().take_untouched());
        }
    }

    /// For work that needs their memory before the stay ends.
    #[inline]
    pub fn free_bodies(&mut self) {
        self.freed_bodies.take(Body::disown);
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// The number of items whose values are in RAM.
    pub fn resident_len(&self) -> usize {
        self.len() - self.forms().absent_count()
    }

    #[inline]
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    #[inline]
    pub fn index(&self) -> &Index {
        &self.index
    }

    pub fn index_mut(&mut self) -> &mut Index {
        &mut self.index
    }

    /// Whether a chore keeps its memory from shrinking.
    pub fn is_being_touched(&mut self) -> bool {
        self.log_mut().frames_mut().arena_mut().is_being_touched()
            || self.index.arena_mut().is_being_touched()
    }

    pub fn merge_tables(&mut self) {
        self.index.merge(self.records.log());
    }

    /// Also finds an item that has expired.
    #[inline]
    pub fn find(&self, key: Key) -> Option<Found> {
        self.find_unflushed(key).map(|found| self.at(found.hash, found.address))
    }

    /// Removes the key's item if its tenant has flushed it.
    #[inline]
    pub fn remove_flushed(&mut self, key: Key) {
        let found = self.ledger().filter(|ledger| ledger.has_flushed()).and_then(|_| self.find(key));
        if let Some(found) = found.filter(|found| self.is_flushed(found.address)) {
            self.remove(&found);
            // A stay that only reads looks for no chores.
            self.free_bodies();
        }
    }

    /// Adopts the tenants' quotas and flushes as they are now.
    pub fn catch_up_with_tenants(&mut self, second: u32) {
        if self.records.follow_tenants(second) {
            for slot in 0..hot::SLOTS {
                self.find_hot(slot)
                    .filter(|found| self.is_flushed(found.address))
                    .map(|found| self.withdraw(found));
            }
        }
    }

    /// `find` for a request, which `remove_flushed` has preceded if there was any need.
    #[inline(always)]
    pub fn find_unflushed(&self, key: Key) -> Option<Found> {
        let (address, header) = self.index.find(key.hash, key.bytes, self.records.log())?;
        Some(Found { hash: key.hash, address, header })
    }

    /// Starts loading the item that a key probably has, as if it were `len` bytes long. False if it has none.
    #[inline(always)]
    pub fn prefetch(&self, hash: u64, len: usize) -> bool {
        let Some(address) = self.index.guess(hash) else { return false };
        let record = self.log().record(address).as_ptr();
        let load = |line| prefetch(record.wrapping_add(64 * line));
        (0..3).for_each(load);
        (3..=len / 64).for_each(load);
        prefetch(self.log().segments().as_ptr().wrapping_add(address.segment() as usize).cast());
        true
    }

    /// The same for its body, once the item has had time to arrive.
    #[inline]
    pub fn prefetch_body(&self, hash: u64) {
        let found = self.index.guess(hash).map(|address| self.at(hash, address));
        if let Some(stored) = found.and_then(|found| self.body(&found)) {
            stored.body.prefetch();
        }
    }

    pub fn share_hot_items(&mut self) -> Arc<HotTable> {
        self.hot.share(self.pool.budget.partitions())
    }

    #[inline]
    pub fn hot_table(&self) -> Option<&HotTable> {
        self.hot.table()
    }

    /// The item in a slot of the hot table.
    pub fn find_hot(&self, slot: usize) -> Option<Found> {
        let find = |bytes: &[u8]| self.find(Key { bytes, hash: self.pool.hasher().hash(bytes) });
        let table = self.hot_table().filter(|table| !table.is_free(slot))?;
        Some(table.with_key(slot, find).expect("a published item is live"))
    }

    /// Offers an item that is read often to the hot table.
    pub fn nominate(&mut self, key: Key, second: u32) {
        let is_new = |found: &Found| found.header.expiry > second && !found.header.is(PUBLISHED);
        let Some(found) = self.find(key).filter(is_new) else { return };
        if let Some(slot) = self.hot.choose_slot(&self.records, key, &found) {
            self.find_hot(slot).map(|replaced| self.withdraw(replaced));
            self.hot_table().inspect(|table| table.claim(slot, key.hash, second));
            self.hot.publish(&mut self.records, slot, found);
        }
    }

    /// Must follow every change to an item that a reader could notice. `address` is where it lies now.
    #[inline(always)]
    fn write_through(&mut self, old: &Found, address: Address) {
        if old.header.is(PUBLISHED) {
            self.hot.republish(&mut self.records, old.hash, address, old.header.is(FETCHED));
        }
    }

    /// Takes a `PUBLISHED` item out of the hot table, and returns it as it is then.
    #[cold]
    pub fn withdraw(&mut self, found: Found) -> Found {
        let found = self.with_hot_reads(found);
        self.hot.withdraw(&mut self.records, found)
    }

    pub fn withdraw_all(&mut self) {
        (0..hot::SLOTS).for_each(|slot| _ = self.find_hot(slot).map(|found| self.withdraw(found)));
    }

    /// Makes an item's header tell of the reads that the hot table has answered.
    #[inline(always)]
    pub fn with_hot_reads(&mut self, mut found: Found) -> Found {
        if found.header.is(PUBLISHED) {
            found.header = self.hot.note_reads(&mut self.records, found.hash, found.address);
        }
        found
    }

    pub fn holdings(&self, with_sizes: bool, now_micros: u64) -> Holdings {
        Holdings {
            index_bytes: self.index.resident() as u64,
            ..self.records.holdings(with_sizes, now_micros)
        }
    }

    /// Writes a header with another expiry, CAS or state.
    pub fn amend(&mut self, found: &Found, header: Header) {
        self.mark(found.address, &header);
        self.write_through(found, found.address);
        self.calendar_mut().note(found.address.segment(), header.expiry);
    }

    /// Stores an item under a key that has none.
    #[inline]
    pub fn insert(
        &mut self,
        hash: u64,
        queue: Queue,
        draft: &Draft,
        body: Option<Body>,
        now_micros: u64,
    ) -> Address {
        debug_assert!(self.find(Key { bytes: draft.key, hash }).is_none(), "a key has two items");
        let address = self.append(Place::Newest(queue), draft, body, 0, now_micros);
        if self.index.insert(hash, address, self.records.log()) {
            self.note_slice();
        }
        address
    }

    /// Stores an item without a body where `old` lies. False if it does not fit there.
    #[inline(always)]
    pub fn overwrite(&mut self, old: &Found, draft: Draft) -> bool {
        let fits = record::fits_over(draft.header(false).record_len(), old.header.record_len())
            && !old.header.is(HAS_BODY | NOT_PLAIN);
        if fits {
            self.rewrite(old, &draft, None, (0, 0));
            self.write_through(old, old.address);
        }
        fits
    }

    /// Stores an item in the stead of `old`, at the young end of its queue.
    #[inline]
    pub fn replace(&mut self, old: &Found, draft: Draft, body: Option<Body>, now_micros: u64) {
        match body {
            Some(body) if self.can_swap_body(old, &draft) => {
                let old_body = self.swap_body(old, &draft, body, now_micros);
                self.write_through(old, old.address);
                self.freed_bodies.push(old_body);
            }
            _ => self.replace_at(Place::Newest(self.queue_of(old)), old, &draft, body, now_micros),
        }
    }

    #[inline]
    fn replace_at(&mut self, place: Place, old: &Found, draft: &Draft, body: Option<Body>, now_micros: u64) {
        let address = self.records.append(place, draft, body, self.size(old) as usize, now_micros);
        self.index.repoint(old.hash, old.address, address);
        self.write_through(old, address);
        self.discard(old);
    }

    /// Stores the same value in the form that `state` names. Nothing changes that a client can see.
    pub fn change_form(
        &mut self,
        old: &Found,
        (place, state): (Place, u32),
        (body, inline): (Option<Body>, &[u8]),
        now_micros: u64,
    ) {
        let key = &mut [0; STORED_KEY_BYTES_MAX][..self.key(old).len()];
        key.copy_from_slice(self.key(old));
        let Item { flags, expiry, last_access, cas, .. } = self.view(old).0;
        assert!(expiry == 0 || !self.is_flushed(old.address), "a flushed item would come back");
        let state = state | old.header.state(FETCHED | STALE | CLAIMED);
        self.replace_at(
            place,
            old,
            &Draft { key, inline, flags, state, expiry, last_access, cas },
            body,
            now_micros,
        );
    }

    #[inline]
    pub fn remove(&mut self, found: &Found) {
        if let Some(body) = self.take(found) {
            self.freed_bodies.push(body);
        }
    }

    /// Removes an item and hands its body over.
    #[inline]
    pub fn take(&mut self, found: &Found) -> Option<Arc<Body>> {
        if found.header.is(PUBLISHED) {
            let (table, slot) = self.hot.slot_of(found.hash);
            table.clear(slot);
        }
        self.index.remove(found.hash, found.address);
        self.retire(found)
    }

    /// Removes an item from all but the index.
    pub fn discard(&mut self, found: &Found) {
        if let Some(body) = self.retire(found) {
            self.freed_bodies.push(body);
        }
    }

    /// Moves an item, with the header that `found` now has.
    pub fn relocate(&mut self, found: &Found, place: Place, now_micros: u64) {
        // Where an item lies is all that says so.
        if self.is_flushed(found.address) {
            return self.remove(found);
        }
        let address = self.move_record(found, place, now_micros);
        self.index.repoint(found.hash, found.address, address);
    }

    /// Lists the live items for one slice of work on a segment, and starts loading their places in the index.
    #[inline]
    pub fn list_slice(&self, cursor: &mut Cursor, end: u32, listed: &mut Vec<Found>) {
        const ITEMS_MAX: usize = 24;
        const BYTES_MAX: usize = 16 << 10;
        let mut bytes = 0;
        for (address, _) in self.log().live_from(cursor).take_while(|(at, _)| at.offset() < end as usize) {
            let found = self.with_hash(address);
            bytes += found.header.record_len();
            listed.push(found);
            if listed.len() == ITEMS_MAX || bytes >= BYTES_MAX {
                break;
            }
        }
    }

    /// Hashes the key at `address`, and starts loading its place in the index.
    #[inline]
    pub fn with_hash(&self, address: Address) -> Found {
        let hash = self.pool.hasher().hash(record::key(self.log().record(address)));
        self.index.prefetch(hash);
        self.at(hash, address)
    }

    /// `other` is more memory to give back with theirs.
    pub fn into_flushed(self, other: Arena) -> FlushedMemory {
        let (segments, bodies) = self.records.into_memory();
        FlushedMemory::new(vec![segments, self.index.into_arena(), other], bodies)
    }

    /// The index leads to exactly the live records, and the hot table has exactly the published ones.
    pub fn check_invariants(&self) {
        let all = self.records.check_invariants();
        assert_eq!(all.len(), self.len(), "items in the log and in the index");
        for found in all.iter().map(|found| self.with_hash(found.address)) {
            let indexed = self.find(Key { bytes: self.key(&found), hash: found.hash });
            assert_eq!(
                indexed.map(|indexed| indexed.address),
                Some(found.address),
                "a record is not indexed"
            );
        }
        let published = all.iter().filter(|found| found.header.is(PUBLISHED)).count();
        let hot = (0..hot::SLOTS).filter_map(|slot| self.find_hot(slot));
        assert_eq!(hot.inspect(|found| assert!(found.header.is(PUBLISHED))).count(), published, "hot items");
    }
}
