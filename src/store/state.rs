//! [`Store`]: the parts of a partition, and what a request needs of them.

use std::sync::Arc;

use super::access::StoreAccess;
use super::cas::CasSequence;
use super::commands::{self, Applied, Transaction};
use super::compression::{Dictionaries, Expander, Scan};
use super::hot::HotTable;
use super::housekeeping::Housekeeper;
use super::index::IndexHint;
use super::items::Items;
use super::memory::body::Body;
use super::memory::flushes::FlushState;
use super::memory::pool::Pool;
use super::mrc::SampledAccess;
use super::sampler::Sampler;
use super::scan::{Verdict, Walk};
use super::tenants::Ledger;
use super::tracking::{self, Tracking};
use crate::base::counters::Counters;
use crate::base::operation::{Item, Key, Now, Op, Outcome, SizeLimit};
use crate::base::tenant::Tenant;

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
    pub(super) flushes: FlushState,
    pub(super) pool: Arc<Pool>,
    pub(super) cas: CasSequence,
    size_limit: SizeLimit,
    pub(super) parts: Box<Parts>,
}

pub(super) struct Parts {
    pub items: Items,
    pub housekeeper: Housekeeper,
    pub sampler: Sampler,
    pub tracking: Tracking,
    /// `None` if compression is off.
    pub dictionaries: Option<Arc<Dictionaries>>,
    pub scan: Scan,
    /// For items that are exported.
    pub expander: Expander,
}

impl Store {
    pub fn new(pool: &Arc<Pool>, number: usize, rules: Rules, now: Now) -> Self {
        let items = Items::new(pool, rules.track_sizes);
        let (housekeeper, flushes) =
            (Housekeeper::new(pool, number, rules.evictions), pool.flushes.read(now.seconds));
        Self {
            now,
            flushes,
            pool: Arc::clone(pool),
            cas: CasSequence::new(number, pool.budget.partitions(), rules.cas),
            size_limit: rules.size_limit.with_tag(pool.tag_len()),
            parts: Box::new(Parts {
                items,
                housekeeper,
                sampler: Sampler::new(number, flushes.generation()),
                tracking: Tracking::default(),
                dictionaries: None,
                scan: Scan::default(),
                expander: Expander::new(pool),
            }),
        }
    }

    #[inline(always)]
    pub(super) fn begin<'a>(&'a mut self, counters: &'a mut Counters) -> Transaction<'a> {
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
            items.forms().note_flush(flushes.generation());
            if items.len() > 0 {
                housekeeper.discard_all(items, self.now);
            }
        }
        items.catch_up_with_tenants(self.now.seconds);
        items.hot_table().inspect(|table| table.set_epoch(flushes.version(), self.now.seconds));
        self.flushes = flushes;
    }

    /// The generation of flushes that the items belong to.
    pub fn generation(&self) -> u32 {
        self.flushes.generation()
    }

    /// With tenants, call it before all else that a request does here.
    #[inline(always)]
    pub fn prepare_for(&mut self, tenant: Tenant, counters: &mut Counters, may_store: bool, key: Key) {
        let is_due = |ledger: &Ledger| ledger.has_flushed() || may_store && ledger.is_past_max(tenant);
        if self.parts.items.ledger().is_some_and(is_due) {
            self.tidy_for(tenant, counters, may_store, (key.bytes, key.hash));
        }
    }

    /// Takes the key apart, so that the caller's can stay in registers.
    #[cold]
    #[inline(never)]
    fn tidy_for(
        &mut self,
        tenant: Tenant,
        counters: &mut Counters,
        may_store: bool,
        (bytes, hash): (&[u8], u64),
    ) {
        let (now, Parts { items, housekeeper, .. }) = (self.now, &mut *self.parts);
        items.remove_flushed(Key { bytes, hash });
        if may_store && items.ledger().is_some_and(|ledger| ledger.is_past_max(tenant)) {
            housekeeper.keep_to_max(&mut StoreAccess { items, counters, now }, tenant, hash);
        }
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

    /// The first of two hints before `apply`, for threads that do not have the store yet.
    pub fn index_hint(&self) -> Arc<IndexHint> {
        self.parts.items.index().hint()
    }

    /// The second hint, once the first has had time to work: starts loading the item, of about `len` bytes.
    #[inline(always)]
    pub fn prefetch_item(&self, hash: u64, len: usize) {
        if !self.parts.items.prefetch(hash, len) {
            self.parts.housekeeper.evictor().prefetch(hash);
        }
    }

    /// A third hint, for large values.
    #[inline(always)]
    pub fn prefetch_body(&self, hash: u64) {
        self.parts.items.prefetch_body(hash);
    }

    /// Starts a table of hot items, which it keeps current from now on. Call it before serving.
    pub fn share_hot_items(&mut self) -> Arc<HotTable> {
        let table = self.parts.items.share_hot_items();
        table.set_epoch(self.flushes.version(), self.now.seconds);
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

    pub fn items(&self) -> usize {
        self.parts.items.len()
    }

    /// Does a slice of a walk, which may visit no item.
    pub fn walk(&mut self, walk: &mut Walk, mut visit: impl FnMut(&[u8], &Item) -> Verdict) {
        let Parts { items, sampler, .. } = &mut *self.parts;
        let visit = |items: &Items, found: &_| visit(items.key(found), &items.view(found).0);
        walk.run_slice(items, self.now, visit, |hash| sampler.record(hash, SampledAccess::Delete, self.now));
    }

    /// Whether the stay under way has done housekeeping, and so has lasted long enough.
    #[inline(always)]
    pub fn has_done_slice(&self) -> bool {
        self.parts.items.has_done_slice()
    }
}
