//! The items of one partition, and the few ways in which they enter, move and leave.
//!
//! Everything that `flush_all` discards is here, so a flush is a swap.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use slab::Slab;

use super::chores::Chores;
use super::flash::{Flash, Locator, Pinned, Stubs};
use super::flash_read::Read;
use super::hot::{self, Admission, HotTable};
use super::index::{Index, IndexHint};
use super::log::calendar::Calendar;
use super::log::record::{self, CLAIMED, DEAD, Draft, FETCHED, HAS_BODY, Header, ON_FLASH, PUBLISHED, STALE};
use super::log::{Address, Cursor, Log, Place, QueuedAt};
use super::memory::arena::Arena;
use super::memory::body::Body;
use super::memory::flushed::FlushedMemory;
use super::memory::pool::Pool;
use super::policy::Position;
use crate::base::classes::{CLASSES, class_of};
use crate::base::holdings::{Census, Holdings, Queue, QueueHoldings};
use crate::base::operation::{Item, Key};
use crate::sys::mapping::prefetch;

/// Beyond this many, a stay frees them itself.
const FREED_BODIES_MAX: usize = 32;

/// A live item that was looked up. Good until the items change.
#[derive(Clone, Copy)]
pub struct Found {
    pub hash: u64,
    pub address: Address,
    pub header: Header,
}

pub struct StoredBody {
    pub body: Arc<Body>,
    /// One segment holds the headers of very many large items, so each keeps its own age.
    pub arrival: QueuedAt,
}

pub struct Items {
    log: Log,
    index: Index,
    calendar: Calendar,
    bodies: Slab<StoredBody>,
    /// `None` without a flash tier.
    stubs: Option<Box<Stubs>>,
    /// `None` unless other shards read hot items.
    hot: Option<Admission>,
    /// Those of items that have gone, for whoever next takes the chores.
    freed_bodies: Vec<Arc<Body>>,
    /// A slice of housekeeping has been done since then.
    has_done_slice: bool,
    census: [Census; CLASSES],
    /// Items by size in steps of 32 bytes, if `track_sizes` is on.
    sizes: Option<BTreeMap<u32, u64>>,
    scratch: Vec<u8>,
    pool: Arc<Pool>,
}

impl Items {
    pub fn new(pool: &Arc<Pool>, track_sizes: bool, hint: Arc<IndexHint>) -> Self {
        Self {
            log: Log::new(pool),
            index: Index::new(pool, hint),
            calendar: Calendar::new(),
            bodies: Slab::new(),
            stubs: pool.flash().map(|flash| Box::new(Stubs::new(flash))),
            hot: None,
            freed_bodies: Vec::new(),
            has_done_slice: false,
            census: [Census::default(); CLASSES],
            sizes: track_sizes.then(BTreeMap::new),
            scratch: Vec::new(),
            pool: Arc::clone(pool),
        }
    }

    /// Leaves the partition empty.
    pub fn take_all(&mut self) -> Self {
        self.withdraw_all();
        let mut empty = Self::new(&self.pool, self.sizes.is_some(), self.index.hint());
        empty.log.succeed(&self.log);
        (empty.hot, empty.freed_bodies) = (self.hot.take(), mem::take(&mut self.freed_bodies));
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
            || self.log.frames_mut().arena_mut().has_untouched()
    }

    pub fn take_chores(&mut self, chores: &mut Chores) {
        chores.bodies.append(&mut self.freed_bodies);
        chores.untouched.extend(self.log.frames_mut().arena_mut().take_untouched());
        if self.has_done_slice {
            self.has_done_slice = false;
            chores.untouched.extend(self.index.arena_mut().take_untouched());
        }
    }

    /// For work that needs their memory before the stay ends.
    #[inline]
    pub fn free_bodies(&mut self) {
        if !self.freed_bodies.is_empty() {
            self.freed_bodies.drain(..).for_each(Body::disown);
        }
    }

    fn free_later(&mut self, body: Arc<Body>) {
        if self.freed_bodies.len() == FREED_BODIES_MAX {
            self.free_bodies();
        }
        self.freed_bodies.push(body);
    }

    pub fn len(&self) -> usize {
        self.index.len()
    }

    /// The number of items whose values are in RAM.
    pub fn resident_len(&self) -> usize {
        self.len() - self.stubs.as_ref().map_or(0, |stubs| stubs.count())
    }

    pub fn bytes_from_class(&self, first: usize) -> u64 {
        self.census[first..].iter().map(|class| class.bytes).sum()
    }

    #[inline]
    pub fn flash(&self) -> Option<&Arc<Flash>> {
        self.stubs.as_ref().map(|stubs| stubs.flash())
    }

    pub fn stubs_mut(&mut self) -> &mut Stubs {
        self.stubs.as_mut().expect("there is a flash tier")
    }

    #[inline]
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    #[inline]
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// For reordering segments and adding spare ones. Records change only through `Items`.
    pub fn log_mut(&mut self) -> &mut Log {
        &mut self.log
    }

    #[inline]
    pub fn index(&self) -> &Index {
        &self.index
    }

    #[inline]
    pub fn calendar(&self) -> &Calendar {
        &self.calendar
    }

    pub fn calendar_mut(&mut self) -> &mut Calendar {
        &mut self.calendar
    }

    /// Gives a slice of the spare segments beyond `keep` back to the system.
    pub fn trim_segments(&mut self, keep: usize) {
        self.log.frames_mut().trim(keep, &mut self.scratch);
    }

    /// See [`Index::note_return`].
    pub fn note_return(&mut self, slice_before: usize, hash: u64, address: Address) {
        self.index.note_return(slice_before, hash, address);
    }

    /// Whether a chore keeps its memory from shrinking.
    pub fn is_being_touched(&mut self) -> bool {
        self.log.frames_mut().arena_mut().is_being_touched() || self.index.arena_mut().is_being_touched()
    }

    pub fn trim_index(&mut self) {
        self.index.trim();
    }

    pub fn merge_tables(&mut self) {
        self.index.merge(&self.log);
    }

    /// Frees the index of items that will only be discarded from now on.
    pub fn drop_index(&mut self) {
        self.index = Index::new(&self.pool, Arc::default());
    }

    /// Also finds an item that has expired.
    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<Found> {
        let (address, header) = self.index.find(key.hash, key.bytes, &self.log)?;
        Some(Found { hash: key.hash, address, header })
    }

    /// Starts loading the item that a key probably has. False if it has none.
    #[inline(always)]
    pub fn prefetch(&self, hash: u64) -> bool {
        let Some(address) = self.index.guess(hash) else { return false };
        let record = self.log.record(address).as_ptr();
        (0..3).for_each(|line| prefetch(record.wrapping_add(64 * line)));
        true
    }

    pub fn share_hot_items(&mut self) -> Arc<HotTable> {
        Arc::clone(self.hot.insert(Admission::new(self.pool.budget.partitions())).table())
    }

    #[inline]
    pub fn hot_table(&self) -> Option<&HotTable> {
        self.hot.as_ref().map(|hot| &**hot.table())
    }

    /// The table, and the slot of an item that is `PUBLISHED`.
    fn slot_of(&self, hash: u64) -> (&HotTable, usize) {
        self.hot_table().and_then(|table| Some((table, table.locate(hash)?))).expect("the item is published")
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
        let item = self.view(&found).0.without_value();
        if let Some(slot) = self.hot.as_mut().and_then(|hot| hot.choose_slot(key, &item)) {
            self.withdraw_slot(slot);
            self.hot_table().inspect(|table| table.claim(slot, key.hash, second));
            self.write_slot(slot, found);
        }
    }

    fn write_slot(&mut self, slot: usize, mut found: Found) {
        let (item, body) = self.view(&found);
        self.slot_of(found.hash).0.write(slot, self.key(&found), &item, body.map(|body| &**body));
        found.header.set(PUBLISHED);
        self.mark(found.address, &found.header);
    }

    /// Must follow every change to an item that a reader could notice. `address` is where it lies now.
    #[inline(always)]
    fn write_through(&mut self, old: &Found, address: Address) {
        if old.header.is(PUBLISHED) {
            self.republish(old.hash, address, old.header.is(FETCHED));
        }
    }

    #[inline(never)]
    fn republish(&mut self, hash: u64, address: Address, was_read: bool) {
        let (mut found, slot) = (self.at(hash, address), self.slot_of(hash).1);
        let (item, bytes) = (self.view(&found).0.without_value(), record::key(self.log.record(address)));
        if self.hot.as_mut().is_some_and(|hot| hot.keeps(slot, Key { bytes, hash }, &item, was_read)) {
            return self.write_slot(slot, found);
        }
        self.slot_of(hash).0.clear(slot);
        found.header.clear(PUBLISHED);
        self.mark(address, &found.header);
    }

    /// Takes a `PUBLISHED` item out of the hot table, and returns it as it is then.
    #[cold]
    pub fn withdraw(&mut self, found: Found) -> Found {
        let mut found = self.with_hot_reads(found);
        let (table, slot) = self.slot_of(found.hash);
        table.clear(slot);
        found.header.clear(PUBLISHED);
        self.mark(found.address, &found.header);
        found
    }

    pub fn withdraw_slot(&mut self, slot: usize) {
        if let Some(found) = self.find_hot(slot) {
            self.withdraw(found);
        }
    }

    pub fn withdraw_all(&mut self) {
        (0..hot::SLOTS).for_each(|slot| self.withdraw_slot(slot));
    }

    /// Makes an item's header tell of the reads that the hot table has answered.
    #[inline(always)]
    pub fn with_hot_reads(&mut self, mut found: Found) -> Found {
        if found.header.is(PUBLISHED) {
            found.header = self.note_hot_reads(found.hash, found.address);
        }
        found
    }

    #[cold]
    fn note_hot_reads(&mut self, hash: u64, address: Address) -> Header {
        let ((table, slot), mut header) = (self.slot_of(hash), self.at(hash, address).header);
        if let (second, true) = table.last_read(slot) {
            header.set(FETCHED);
            header.last_access = header.last_access.max(second);
            self.mark(address, &header);
        }
        header
    }

    pub fn holdings(&self, with_sizes: bool, now_micros: u64) -> Holdings {
        let Self { log, index, census, sizes, .. } = self;
        let seconds_since = |arrival: QueuedAt| now_micros.saturating_sub(arrival.micros) / 1_000_000;
        let queue = |queue| QueueHoldings {
            bytes: log.bytes_in(queue) as u64,
            age_seconds: log.first_arrival(queue).map_or(0, seconds_since),
        };
        Holdings {
            census: *census,
            sizes: sizes.as_ref().filter(|_| with_sizes).cloned().unwrap_or_default(),
            index_bytes: index.resident() as u64,
            segment_bytes: log.frames().resident() as u64,
            garbage_bytes: log.garbage_bytes() as u64,
            queues: Queue::ALL.map(queue),
            cold_bytes: log.bytes_in(Queue::Cold) as u64,
            flash_items: (self.len() - self.resident_len()) as u64,
        }
    }

    pub fn note_eviction(&mut self, size: u32, idle_seconds: u32) {
        self.census[class_of(size)].evicted_idle_seconds = idle_seconds;
        self.log.note_eviction(size);
    }

    /// Whether a record fits without more memory.
    pub fn has_place_for(&self, draft: &Draft, has_body: bool) -> bool {
        self.log.frames().spare_bytes() >= self.log.frames().frame_bytes()
            || self.log.has_room(Queue::Probation, draft.header(has_body).record_len())
    }

    #[inline]
    pub fn key(&self, found: &Found) -> &[u8] {
        record::key(self.log.record(found.address))
    }

    #[inline(always)]
    pub fn body(&self, found: &Found) -> Option<&StoredBody> {
        self.body_slot(found).map(|slot| &self.bodies[slot])
    }

    #[inline]
    pub fn at(&self, hash: u64, address: Address) -> Found {
        Found { hash, address, header: Header::read(self.log.record(address)) }
    }

    #[inline(always)]
    fn body_slot(&self, found: &Found) -> Option<usize> {
        // Most items have none, which the header tells without a look at the segment.
        found.header.is(HAS_BODY).then(|| found.header.body_slot(self.log.record(found.address)))?
    }

    #[inline]
    pub fn body_len(&self, found: &Found) -> usize {
        self.body_slot(found).map_or(0, |slot| self.bodies[slot].body.len())
    }

    /// `None` unless it is a stub.
    #[inline]
    pub fn locator(&self, found: &Found) -> Option<Locator> {
        found
            .header
            .is(ON_FLASH)
            .then(|| Locator::of_stub(found.header.inline(self.log.record(found.address))))
    }

    pub fn start_read(&self, stub: &Found) -> Read {
        let (flash, locator) = self.flash().zip(self.locator(stub)).expect("it is a stub");
        Read::new(Pinned::new(flash, Key { bytes: self.key(stub), hash: stub.hash }, locator))
    }

    /// What it takes of RAM.
    #[inline]
    pub fn size(&self, found: &Found) -> u32 {
        (found.header.record_len() + self.body_len(found)) as u32
    }

    #[inline(always)]
    pub fn view(&self, found: &Found) -> (Item<'_>, Option<&Arc<Body>>) {
        Self::view_record(&found.header, self.log.record(found.address), &self.bodies)
    }

    /// `mark`, and then `view` of the item as it was.
    #[inline(always)]
    pub fn mark_and_view(&mut self, found: &Found, marked: &Header) -> (Item<'_>, Option<&Arc<Body>>) {
        let record = self.log.record_mut(found.address);
        // An item that many threads read stays in all their caches while nothing writes to it.
        if *marked != found.header {
            marked.write(record);
        }
        Self::view_record(&found.header, record, &self.bodies)
    }

    #[inline(always)]
    fn view_record<'a>(
        header: &Header,
        record: &'a [u8],
        bodies: &'a Slab<StoredBody>,
    ) -> (Item<'a>, Option<&'a Arc<Body>>) {
        let body = header.body_slot(record).map(|slot| &bodies[slot].body);
        let (inline, body_len) = (header.inline(record), body.map_or(0, |body| body.len()));
        let on_flash = header.is(ON_FLASH);
        let item = Item {
            inline,
            value_len: if on_flash { stub_value_len(inline) } else { (body_len + inline.len()) as u32 },
            flags: header.flags(record),
            cas: header.cas,
            expiry: header.expiry,
            last_access: header.last_access,
            size: (body_len + header.record_len()) as u32,
            fetched: header.is(FETCHED),
            stale: header.is(STALE),
            claimed: header.is(CLAIMED),
            won: false,
            created: false,
            on_flash,
        };
        (item, body)
    }

    /// Writes a header that differs only in what the hot table need not know: its mark and access time.
    #[inline]
    pub fn mark(&mut self, address: Address, header: &Header) {
        header.write(self.log.record_mut(address));
    }

    /// Writes a header with another expiry, CAS or state.
    pub fn amend(&mut self, found: &Found, header: Header) {
        self.mark(found.address, &header);
        self.write_through(found, found.address);
        self.calendar.note(found.address.segment(), header.expiry);
    }

    #[inline]
    fn enrol(&mut self, size: usize, change: i64) {
        let class = &mut self.census[class_of(size as u32)];
        class.items = class.items.wrapping_add_signed(change);
        class.bytes = class.bytes.wrapping_add_signed(change * size as i64);
        if let Some(sizes) = &mut self.sizes {
            let count = sizes.entry((size as u32).next_multiple_of(32)).or_default();
            *count = count.wrapping_add_signed(change);
        }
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
        let address = self.append(queue, draft, body, 0, now_micros);
        if self.index.insert(hash, address, &self.log) {
            self.note_slice();
        }
        address
    }

    /// Stores an item without a body where `old` lies. False if it does not fit there.
    #[inline(always)]
    pub fn overwrite(&mut self, old: &Found, draft: Draft) -> bool {
        let fits = record::fits_over(draft.header(false).record_len(), old.header.record_len())
            && !old.header.is(HAS_BODY | ON_FLASH);
        if fits {
            self.rewrite(old, &draft, None, (0, 0));
        }
        fits
    }

    /// `body_lens` are the old and the new.
    #[inline(always)]
    fn rewrite(&mut self, old: &Found, draft: &Draft, body_slot: Option<usize>, body_lens: (usize, usize)) {
        let header = draft.header(body_slot.is_some());
        let (len, old_len) = (header.record_len(), old.header.record_len());
        let record = self.log.record_mut(old.address);
        draft.write(&header, body_slot, record);
        if len != old_len {
            record::write_gap(&mut record[len..old_len]);
            self.log.discard(old.address, old_len - len, 0);
        }
        if old_len + body_lens.0 != len + body_lens.1 {
            self.enrol(old_len + body_lens.0, -1);
            self.enrol(len + body_lens.1, 1);
        }
        self.calendar.note(old.address.segment(), draft.expiry);
        self.write_through(old, old.address);
    }

    /// Stores an item in the stead of `old`, at the young end of its queue.
    #[inline]
    pub fn replace(&mut self, old: &Found, draft: Draft, body: Option<Body>, now_micros: u64) {
        match body {
            Some(body) if self.can_swap_body(old, &draft) => self.swap_body(old, &draft, body, now_micros),
            _ => _ = self.replace_in(self.queue_of(old), old, &draft, body, now_micros),
        }
    }

    /// A large item that is written often is at that end already. Staying there spares the lines that a move writes.
    fn can_swap_body(&self, old: &Found, draft: &Draft) -> bool {
        let is_young = |Position { queue, age, queue_age }| queue != Queue::Cold && age <= queue_age / 16;
        old.header.is(HAS_BODY)
            && record::fits_over(draft.header(true).record_len(), old.header.record_len())
            && is_young(self.position(old))
    }

    fn swap_body(&mut self, old: &Found, draft: &Draft, body: Body, now_micros: u64) {
        let (slot, len) = (self.body_slot(old).expect("it has a body"), body.len());
        let old_body = mem::replace(&mut self.bodies[slot].body, Arc::new(body));
        if len != old_body.len() {
            self.log.arrive(len.saturating_sub(old_body.len()), now_micros);
            self.log.resize_body(old.address, old_body.len(), len);
        }
        self.rewrite(old, draft, Some(slot), (old_body.len(), len));
        self.free_later(old_body);
    }

    /// The same in any queue.
    #[inline]
    pub fn replace_in(
        &mut self,
        queue: Queue,
        old: &Found,
        draft: &Draft,
        body: Option<Body>,
        now_micros: u64,
    ) -> Address {
        let address = self.append(queue, draft, body, self.size(old) as usize, now_micros);
        self.index.repoint(old.hash, old.address, address);
        self.write_through(old, address);
        self.discard(old);
        address
    }

    /// Stores the stub of an earlier server under a key that has none. False if its value is not there.
    pub fn insert_stub(&mut self, hash: u64, draft: Draft, now_micros: u64) -> bool {
        let is_inherited = |locator: &Locator| self.flash().is_some_and(|flash| flash.inherit(*locator));
        let Some(locator) = Locator::decode(draft.inline).filter(is_inherited) else { return false };
        let address = self.insert(
            hash,
            Queue::Cold,
            &Draft { state: draft.state | ON_FLASH, ..draft },
            None,
            now_micros,
        );
        self.stubs_mut().add(locator, address.segment());
        true
    }

    /// For an item whose value has been appended to flash.
    pub fn replace_by_stub(&mut self, old: &Found, locator: Locator, now_micros: u64) {
        let mut key = mem::take(&mut self.scratch);
        self.key(old).clone_into(&mut key);
        let Item { flags, expiry, last_access, cas, size, .. } = self.view(old).0;
        let state = ON_FLASH | old.header.state(FETCHED | STALE | CLAIMED);
        let draft = Draft { key: &key, inline: &locator.encode(), flags, state, expiry, last_access, cas };
        // To the queues' clock, the value has left the cache.
        self.log.note_eviction(size);
        let address = self.replace_in(Queue::Cold, old, &draft, None, now_micros);
        self.stubs_mut().add(locator, address.segment());
        self.scratch = key;
    }

    /// For a value that has been appended to flash again.
    pub fn repoint_stub(&mut self, stub: &Found, locator: Locator) {
        let (old, end) = (self.locator(stub).expect("it is a stub"), stub.header.record_len());
        self.log.record_mut(stub.address)[end - Locator::BYTES..end].copy_from_slice(&locator.encode());
        self.stubs_mut().add(locator, stub.address.segment());
        self.stubs_mut().remove(old);
    }

    /// The queue for an item's next value: its own, unless that is the cold one.
    #[inline]
    pub fn queue_of(&self, found: &Found) -> Queue {
        match self.log.segments()[found.address.segment() as usize].queue {
            Queue::Cold => Queue::Probation,
            queue => queue,
        }
    }

    #[inline(always)]
    pub fn position(&self, found: &Found) -> Position {
        self.log.position(found.address.segment(), self.body(found).map(|stored| stored.arrival))
    }

    #[inline]
    fn append(
        &mut self,
        queue: Queue,
        draft: &Draft,
        body: Option<Body>,
        replaced_bytes: usize,
        now_micros: u64,
    ) -> Address {
        let header = draft.header(body.is_some());
        let (len, body_len) = (header.record_len(), body.as_ref().map_or(0, Body::len));
        let arrival = self.log.arrive((len + body_len).saturating_sub(replaced_bytes), now_micros);
        let slot = body.map(|body| self.bodies.insert(StoredBody { body: Arc::new(body), arrival }));
        let address = self.log.append(Place::Newest(queue), len, body_len, arrival);
        draft.write(&header, slot, self.log.record_mut(address));
        self.calendar.note(address.segment(), draft.expiry);
        self.enrol(len + body_len, 1);
        address
    }

    #[inline]
    pub fn remove(&mut self, found: &Found) {
        if let Some(body) = self.take(found) {
            self.free_later(body);
        }
    }

    /// Removes an item and hands its body over.
    #[inline]
    pub fn take(&mut self, found: &Found) -> Option<Arc<Body>> {
        if found.header.is(PUBLISHED) {
            let (table, slot) = self.slot_of(found.hash);
            table.clear(slot);
        }
        self.index.remove(found.hash, found.address);
        self.retire(found)
    }

    /// Removes an item from all but the index.
    pub fn discard(&mut self, found: &Found) {
        if let Some(body) = self.retire(found) {
            self.free_later(body);
        }
    }

    #[inline]
    fn retire(&mut self, found: &Found) -> Option<Arc<Body>> {
        if let Some(locator) = self.locator(found) {
            self.stubs_mut().remove(locator);
        }
        let body = self.body_slot(found).map(|slot| self.bodies.remove(slot).body);
        let body_len = body.as_ref().map_or(0, |body| body.len());
        self.enrol(found.header.record_len() + body_len, -1);
        self.kill_record(found, body_len);
        body
    }

    #[inline]
    fn kill_record(&mut self, found: &Found, body_len: usize) {
        let mut header = found.header;
        header.set(DEAD);
        self.mark(found.address, &header);
        self.log.discard(found.address, header.record_len(), body_len);
    }

    /// Moves an item, with the header that `found` now has.
    pub fn relocate(&mut self, found: &Found, place: Place, now_micros: u64) {
        let (len, body_len) = (found.header.record_len(), self.body_len(found));
        let arrival = self.log.arrive(0, now_micros);
        if let (Place::Newest(_), Some(slot)) = (place, self.body_slot(found)) {
            self.bodies[slot].arrival = arrival;
        }
        self.scratch.clear();
        self.scratch.extend_from_slice(&self.log.record(found.address)[..len]);
        found.header.write(&mut self.scratch);
        let address = self.log.append(place, len, body_len, arrival);
        self.log.record_mut(address)[..len].copy_from_slice(&self.scratch);
        self.calendar.note(address.segment(), found.header.expiry);
        if let Some(locator) = self.locator(found) {
            self.stubs_mut().note_place(locator, address.segment());
        }
        self.index.repoint(found.hash, found.address, address);
        self.kill_record(found, body_len);
    }

    /// The live items of a segment, oldest first.
    pub fn addresses_in(&self, number: u32) -> impl Iterator<Item = Address> {
        let mut cursor = self.log.cursor(number);
        std::iter::from_fn(move || Some(self.log.live_from(&mut cursor).next()?.0))
    }

    /// Lists the live items for one slice of work on a segment, and starts loading their places in the index.
    #[inline]
    pub fn list_slice(&self, cursor: &mut Cursor, end: u32, listed: &mut Vec<Found>) {
        const ITEMS_MAX: usize = 24;
        const BYTES_MAX: usize = 16 << 10;
        let mut bytes = 0;
        for (address, _) in self.log.live_from(cursor).take_while(|(at, _)| at.offset() < end as usize) {
            let found = self.rediscover(address);
            bytes += found.header.record_len();
            listed.push(found);
            if listed.len() == ITEMS_MAX || bytes >= BYTES_MAX {
                break;
            }
        }
    }

    /// Hashes the key at `address`, and starts loading its place in the index.
    #[inline]
    pub fn rediscover(&self, address: Address) -> Found {
        let hash = self.pool.hasher().hash(record::key(self.log.record(address)));
        self.index.prefetch(hash);
        self.at(hash, address)
    }

    /// `other` is more memory to give back with theirs.
    pub fn into_flushed(self, other: Arena) -> FlushedMemory {
        let arenas = vec![self.log.into_arena(), self.index.into_arena(), other];
        FlushedMemory::new(arenas, self.bodies.into_iter().map(|(_, stored)| stored.body))
    }
}

#[cold]
fn stub_value_len(inline: &[u8]) -> u32 {
    Locator::of_stub(inline).len
}
