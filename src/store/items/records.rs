//! A partition's records, by address: what lies in the log and in pages, and the counts of it.

use std::mem;
use std::sync::Arc;

use slab::Slab;

use crate::base::holdings::{Holdings, Queue, QueueHoldings};
use crate::base::operation::{Item, ValueForm};
use crate::base::tenant::Tenant;
use crate::store::compression::DictionaryTable;
use crate::store::forms::{self, Forms};
use crate::store::item_counts::ItemCounts;
use crate::store::log::calendar::Calendar;
use crate::store::log::record::{
    self, CLAIMED, COMPRESSED, DEAD, Draft, FETCHED, HAS_BODY, Header, NOT_PLAIN, STALE,
};
use crate::store::log::{Address, Log, Place, QueuedAt};
use crate::store::memory::arena::Arena;
use crate::store::memory::body::Body;
use crate::store::memory::pool::Pool;
use crate::store::memory::tenants::Tenants;
use crate::store::policy::Position;
use crate::store::tenants::{Account, Ledger, LedgerEntry};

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

pub struct Records {
    log: Log,
    calendar: Calendar,
    bodies: Slab<StoredBody>,
    forms: Forms,
    /// `None` without tenants.
    ledger: Option<Box<Ledger>>,
    counts: ItemCounts,
    scratch: Vec<u8>,
}

impl Records {
    pub(super) fn new(pool: &Arc<Pool>, track_sizes: bool) -> Self {
        let ledger = pool.tenants().map(|_| Ledger::new(pool, track_sizes));
        Self::with(pool, ItemCounts::new(track_sizes), ledger)
    }

    fn with(pool: &Arc<Pool>, counts: ItemCounts, ledger: Option<Ledger>) -> Self {
        let (log, forms, (bodies, scratch)) = (Log::new(pool), Forms::new(pool), Default::default());
        Self { log, calendar: Calendar::new(), bodies, forms, ledger: ledger.map(Box::new), counts, scratch }
    }

    /// An empty set in which no cursor of this one finds a segment.
    pub(super) fn emptied(&self, pool: &Arc<Pool>) -> Self {
        let mut empty = Self::with(pool, self.counts.emptied(), self.ledger().map(Ledger::emptied));
        empty.log.continue_serials(&self.log);
        empty
    }

    pub(super) fn into_memory(self) -> (Arena, impl ExactSizeIterator<Item = Arc<Body>>) {
        (self.log.into_arena(), self.bodies.into_iter().map(|(_, stored)| stored.body))
    }

    /// Those that the item's value may be compressed with.
    pub fn dictionaries_mut(&mut self, found: &Found) -> &mut DictionaryTable {
        self.forms.table_mut(record::key(self.log.record(found.address)))
    }

    pub fn forms_mut(&mut self) -> &mut Forms {
        &mut self.forms
    }

    #[inline]
    pub fn forms(&self) -> &Forms {
        &self.forms
    }

    #[inline(always)]
    pub fn ledger(&self) -> Option<&Ledger> {
        self.ledger.as_deref()
    }

    #[inline(always)]
    pub fn ledger_mut(&mut self) -> Option<&mut Ledger> {
        self.ledger.as_deref_mut()
    }

    /// There must be tenants.
    #[inline]
    pub fn tenant_at(&self, address: Address) -> Tenant {
        Tenant::split(record::key(self.log.record(address))).0
    }

    /// The account of an item's tenant, and the figures of all.
    pub fn account_of(&self, found: &Found) -> Option<(&Account, &Tenants)> {
        let ledger = self.ledger()?;
        Some((ledger.account(self.tenant_at(found.address))?, ledger.tenants()))
    }

    /// Whether its tenant has been flushed since the item was stored.
    #[inline(always)]
    pub fn is_flushed(&self, address: Address) -> bool {
        self.ledger()
            .is_some_and(|ledger| ledger.has_flushed() && ledger.is_flushed(self.tenant_at(address), address))
    }

    /// True if a flush of a tenant has hit any item.
    pub(super) fn follow_tenants(&mut self, second: u32) -> bool {
        self.ledger.as_mut().is_some_and(|ledger| ledger.catch_up(&self.log, &mut self.calendar, second))
    }

    #[inline(always)]
    fn ledger_entry(&self, address: Address, size: usize) -> LedgerEntry {
        let (record, size) = (self.log.record(address), size as u32);
        let (header, tenant) = (Header::read(record), Tenant::split(record::key(record)).0);
        let (form, value_len, plain_size) = match header.is(NOT_PLAIN) {
            true => forms::describe(&header, header.inline(record)),
            false => (ValueForm::Plain, 0, size),
        };
        LedgerEntry { tenant, size, plain_size, form, flash_len: value_len }
    }

    /// Lets `enter` put the item at `address` into the tenants' books, if there are any.
    #[inline(always)]
    fn book(&mut self, address: Address, size: usize, enter: impl FnOnce(&mut Ledger, LedgerEntry)) {
        #[inline(never)]
        fn book(
            records: &mut Records,
            address: Address,
            size: usize,
            enter: impl FnOnce(&mut Ledger, LedgerEntry),
        ) {
            let entry = records.ledger_entry(address, size);
            enter(records.ledger.as_mut().expect("there are tenants"), entry);
        }
        if self.ledger.is_some() {
            book(self, address, size, enter);
        }
    }

    #[inline]
    pub fn counts(&self) -> &ItemCounts {
        &self.counts
    }

    #[inline]
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// For reordering segments and adding spare ones. Records change only through the methods here.
    #[inline(always)]
    pub fn log_mut(&mut self) -> &mut Log {
        &mut self.log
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

    pub fn note_eviction(&mut self, found: &Found, idle_seconds: u32) {
        self.counts.note_eviction(self.plain_size(found), idle_seconds);
        self.log.note_eviction(self.size(found));
    }

    /// Its `size` if it were not compressed.
    #[inline]
    pub fn plain_size(&self, found: &Found) -> u32 {
        if found.header.is(COMPRESSED) { self.view(found).0.size } else { self.size(found) }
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

    /// An item that its tenant has flushed is shown as expired.
    #[inline]
    pub fn at(&self, hash: u64, address: Address) -> Found {
        let mut header = Header::read(self.log.record(address));
        if self.is_flushed(address) {
            header.expiry = 0;
        }
        Found { hash, address, header }
    }

    #[inline(always)]
    fn body_slot(&self, found: &Found) -> Option<usize> {
        // Most items have none, which the header tells without a look at the segment.
        found.header.is(HAS_BODY).then(|| found.header.body_slot(self.log.record(found.address)))?
    }

    /// What it takes of RAM.
    #[inline]
    pub fn size(&self, found: &Found) -> u32 {
        (found.header.record_len() + self.body(found).map_or(0, |stored| stored.body.len())) as u32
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
        let (form, value_len, size) = match header.is(NOT_PLAIN) {
            true => forms::describe(header, inline),
            false => {
                (ValueForm::Plain, (body_len + inline.len()) as u32, (body_len + header.record_len()) as u32)
            }
        };
        let item = Item {
            inline,
            value_len,
            flags: header.flags(record),
            cas: header.cas,
            expiry: header.expiry,
            last_access: header.last_access,
            size,
            fetched: header.is(FETCHED),
            stale: header.is(STALE),
            claimed: header.is(CLAIMED),
            won: false,
            created: false,
            form,
        };
        (item, body)
    }

    /// Writes a header that differs only in what the hot table need not know: its mark and access time.
    #[inline]
    pub fn mark(&mut self, address: Address, header: &Header) {
        debug_assert_eq!(
            self.at(0, address).header.record_len(),
            header.record_len(),
            "another item's header"
        );
        header.write(self.log.record_mut(address));
    }

    /// The queue for an item's next value: its own, unless the policy does not manage that.
    #[inline]
    pub fn queue_of(&self, found: &Found) -> Queue {
        match self.log.segments()[found.address.segment() as usize].queue {
            Queue::Cold | Queue::Reserved => Queue::Probation,
            queue => queue,
        }
    }

    #[inline(always)]
    pub fn position(&self, found: &Found) -> Position {
        self.log.position(found.address.segment(), self.body(found).map(|stored| stored.arrival))
    }

    /// The live items of a segment, oldest first.
    pub fn addresses_in(&self, number: u32) -> impl Iterator<Item = Address> {
        let mut cursor = self.log.cursor(number);
        std::iter::from_fn(move || Some(self.log.live_from(&mut cursor).next()?.0))
    }

    pub(super) fn holdings(&self, with_sizes: bool, now_micros: u64) -> Holdings {
        let log = &self.log;
        let seconds_since = |arrival: QueuedAt| now_micros.saturating_sub(arrival.micros) / 1_000_000;
        let queue = |queue| QueueHoldings {
            bytes: log.bytes_in(queue) as u64,
            age_seconds: log.first_arrival(queue).map_or(0, seconds_since),
        };
        let mut holdings = Holdings {
            segment_bytes: log.frames().resident() as u64,
            garbage_bytes: log.garbage_bytes() as u64,
            queues: Queue::ALL.map(queue),
            cold_bytes: log.bytes_in(Queue::Cold) as u64,
            ..self.counts.holdings(with_sizes)
        };
        self.forms.report(&mut holdings);
        holdings
    }

    #[inline]
    fn count(&mut self, size: usize, change: i64) {
        self.counts.count(size as u32, size as u32, change);
    }

    /// The same for an item that is not plain, and is live.
    #[inline(never)]
    fn count_other(&mut self, address: Address, change: i64) {
        let found = self.at(0, address);
        self.counts.count(self.plain_size(&found), self.size(&found), change);
    }

    #[inline]
    pub(super) fn append(
        &mut self,
        place: Place,
        draft: &Draft,
        body: Option<Body>,
        replaced_bytes: usize,
        now_micros: u64,
    ) -> Address {
        let header = draft.header(body.is_some());
        let (len, body_len) = (header.record_len(), body.as_ref().map_or(0, Body::len));
        let arrival = match place {
            Place::Scanned(segment) => self.log.segments()[segment as usize].arrival,
            _ => self.log.arrive((len + body_len).saturating_sub(replaced_bytes), now_micros),
        };
        let slot = body.map(|body| self.bodies.insert(StoredBody { body: Arc::new(body), arrival }));
        let address = self.log.append(place, len, body_len, arrival);
        draft.write(&header, slot, self.log.record_mut(address));
        self.calendar.note(address.segment(), draft.expiry);
        if header.is(NOT_PLAIN) {
            self.forms.add(self.log.record(address), address.segment());
            self.count_other(address, 1);
        } else {
            self.count(len + body_len, 1);
        }
        self.book(address, len + body_len, move |ledger, entry| ledger.add(entry, address));
        address
    }

    /// `body_lens` are the old and the new.
    #[inline(always)]
    pub(super) fn rewrite(
        &mut self,
        old: &Found,
        draft: &Draft,
        body_slot: Option<usize>,
        body_lens: (usize, usize),
    ) {
        let header = draft.header(body_slot.is_some());
        let (len, old_len) = (header.record_len(), old.header.record_len());
        let record = self.log.record_mut(old.address);
        draft.write(&header, body_slot, record);
        if len != old_len {
            record::write_gap(&mut record[len..old_len]);
            self.log.discard(old.address, old_len - len, 0);
        }
        if old_len + body_lens.0 != len + body_lens.1 {
            self.count(old_len + body_lens.0, -1);
            self.count(len + body_lens.1, 1);
            let size = (old_len + body_lens.0) as u32;
            self.book(old.address, len + body_lens.1, move |ledger, entry| {
                ledger.count(entry, 1);
                ledger.count(LedgerEntry { size, plain_size: size, ..entry }, -1);
            });
        }
        self.calendar.note(old.address.segment(), draft.expiry);
    }

    /// A large item that is written often is at that end already. Staying there spares the lines that a move writes.
    pub(super) fn can_swap_body(&self, old: &Found, draft: &Draft) -> bool {
        let is_young = |Position { queue, age, queue_age }| queue.is_managed() && age <= queue_age / 16;
        old.header.is(HAS_BODY)
            && !old.header.is(NOT_PLAIN)
            && record::fits_over(draft.header(true).record_len(), old.header.record_len())
            && is_young(self.position(old))
    }

    pub(super) fn swap_body(&mut self, old: &Found, draft: &Draft, body: Body, now_micros: u64) -> Arc<Body> {
        let (slot, len) = (self.body_slot(old).expect("it has a body"), body.len());
        let old_body = mem::replace(&mut self.bodies[slot].body, Arc::new(body));
        if len != old_body.len() {
            self.log.arrive(len.saturating_sub(old_body.len()), now_micros);
            self.log.resize_body(old.address, old_body.len(), len);
        }
        self.rewrite(old, draft, Some(slot), (old_body.len(), len));
        old_body
    }

    #[inline]
    pub(super) fn retire(&mut self, found: &Found) -> Option<Arc<Body>> {
        if found.header.is(NOT_PLAIN) {
            self.forms.remove(self.log.record(found.address));
            self.count_other(found.address, -1);
        }
        let body = self.body_slot(found).map(|slot| self.bodies.remove(slot).body);
        let body_len = body.as_ref().map_or(0, |body| body.len());
        if !found.header.is(NOT_PLAIN) {
            self.count(found.header.record_len() + body_len, -1);
        }
        let address = found.address;
        self.book(address, found.header.record_len() + body_len, move |ledger, entry| {
            ledger.remove(entry, address)
        });
        self.kill_record(found, body_len);
        body
    }

    /// Moves an item, with the header that `found` now has.
    pub(super) fn move_record(&mut self, found: &Found, place: Place, now_micros: u64) -> Address {
        let (len, body_len) =
            (found.header.record_len(), self.size(found) as usize - found.header.record_len());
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
        if found.header.is(NOT_PLAIN) {
            self.forms.note_move(&self.scratch, address.segment());
        }
        if let Some(ledger) = &mut self.ledger {
            ledger.note_move(Tenant::split(record::key(&self.scratch)).0, address);
        }
        self.kill_record(found, body_len);
        address
    }

    #[inline]
    fn kill_record(&mut self, found: &Found, body_len: usize) {
        debug_assert!(!self.at(0, found.address).header.is(DEAD), "an item is removed twice");
        let mut header = found.header;
        header.set(DEAD);
        self.mark(found.address, &header);
        self.log.discard(found.address, header.record_len(), body_len);
    }

    /// Replaces the inline bytes of a value that is not plain by as many others.
    pub fn amend_form(&mut self, found: &Found, inline: &[u8]) {
        let record = &mut self.log.record_mut(found.address)[..found.header.record_len()];
        assert!(found.header.is(NOT_PLAIN) && found.header.inline(record).len() == inline.len());
        record.clone_into(&mut self.scratch);
        record[self.scratch.len() - inline.len()..].copy_from_slice(inline);
        self.forms.add(record, found.address.segment());
        self.forms.remove(&self.scratch);
    }

    /// Counts everything again, and returns the live records.
    pub(super) fn check_invariants(&self) -> Vec<Found> {
        let (mut all, mut queue_bytes) = (Vec::new(), [0; Queue::EVERY.len()]);
        for (number, segment) in (0..).zip(self.log.segments()) {
            let first = all.len();
            all.extend(self.addresses_in(number).map(|address| self.at(0, address)));
            let bytes: u64 = all[first..].iter().map(|found| u64::from(self.size(found))).sum();
            assert_eq!(
                bytes,
                u64::from(segment.live_bytes) + segment.body_bytes,
                "bytes of segment {number}"
            );
            queue_bytes[segment.queue as usize] += bytes;
        }
        assert!(
            Queue::EVERY.iter().all(|&queue| self.log.bytes_in(queue) as u64 == queue_bytes[queue as usize])
        );
        assert_eq!(self.counts.bytes_from_class(0), queue_bytes.iter().sum(), "bytes by class");
        assert_eq!(all.iter().filter(|found| found.header.is(HAS_BODY)).count(), self.bodies.len(), "bodies");
        let saved = all.iter().map(|found| u64::from(self.plain_size(found) - self.size(found)));
        assert_eq!(saved.sum::<u64>(), self.counts.saved_bytes(), "bytes saved");
        self.forms.check_invariants(all.iter().map(|found| found.header));
        let entry =
            |found: &Found| (self.ledger_entry(found.address, self.size(found) as usize), found.address);
        self.ledger().inspect(|ledger| ledger.check_invariants(all.iter().map(entry)));
        all
    }
}
