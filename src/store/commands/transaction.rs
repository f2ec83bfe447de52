//! One operation's access to a partition: the steps that the rules are written in.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::base::counters::Event;
use crate::base::holdings::Queue;
use crate::base::operation::{Key, NEVER, Outcome, SizeLimit};
use crate::base::tenant::Tenant;
use crate::store::access::StoreAccess;
use crate::store::cas::CasSequence;
use crate::store::housekeeping::{Housekeeper, can_spill, may_grow};
use crate::store::items::{Found, Items};
use crate::store::log::record::{Draft, HEADER_BYTES, mark_state};
use crate::store::memory::body::Body;
use crate::store::memory::budget::Budget;
use crate::store::mrc::SampledAccess;
use crate::store::policy::Use;
use crate::store::sampler::Sampler;

/// An outcome, and the start of its item's value if that is large.
pub type Applied<'a> = (Outcome<'a>, Option<&'a Arc<Body>>);

pub struct Transaction<'a> {
    context: StoreAccess<'a>,
    housekeeper: &'a mut Housekeeper,
    sampler: &'a mut Sampler,
    cas: &'a mut CasSequence,
    size_limit: &'a SizeLimit,
}

impl<'a> Deref for Transaction<'a> {
    type Target = StoreAccess<'a>;

    #[inline(always)]
    fn deref(&self) -> &StoreAccess<'a> {
        &self.context
    }
}

impl DerefMut for Transaction<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.context
    }
}

impl<'a> Transaction<'a> {
    #[inline(always)]
    pub fn new(
        context: StoreAccess<'a>,
        housekeeper: &'a mut Housekeeper,
        sampler: &'a mut Sampler,
        cas: &'a mut CasSequence,
        size_limit: &'a SizeLimit,
    ) -> Self {
        Self { context, housekeeper, sampler, cas, size_limit }
    }

    /// For an outcome that borrows from its item.
    #[inline(always)]
    pub fn into_context(self) -> StoreAccess<'a> {
        self.context
    }

    pub fn size_limit(&self) -> SizeLimit {
        *self.size_limit
    }

    #[inline(always)]
    pub fn miss(&mut self, event: Event) -> Outcome<'static> {
        self.counters.count(event);
        Outcome::Missing
    }

    #[inline]
    pub fn next_cas(&mut self, chosen: Option<u64>) -> u64 {
        self.cas.next(chosen)
    }

    /// A new item with no flags, state or expiry.
    #[inline]
    pub fn draft<'k>(&mut self, key: Key<'k>, inline: &'k [u8], cas: Option<u64>) -> Draft<'k> {
        let (cas, last_access) = (self.next_cas(cas), self.now.seconds);
        Draft { key: key.bytes, inline, flags: 0, state: 0, expiry: NEVER, last_access, cas }
    }

    /// Call it before looking up a key that may be written, since it may move items.
    #[inline]
    pub fn prepare_write(&mut self) {
        self.housekeeper.keep_spare_segments(&mut self.context);
    }

    /// Whether a value may grow by `bytes` of pages. It may move or evict items.
    pub fn can_afford(&mut self, bytes: usize) -> bool {
        self.housekeeper.can_afford(&mut self.context, bytes)
    }

    /// The same, or else whether spilling values makes that room, which writers then wait for.
    pub fn can_grow(&mut self, bytes: usize) -> bool {
        self.can_afford(bytes) || can_spill(self.items, self.now.micros)
    }

    /// False if, under `-M`, the key's tenant may not have `bytes` more.
    pub fn is_within_quota(&self, key: Key, bytes: usize) -> bool {
        self.housekeeper.evicts()
            || self.items.ledger().is_none()
            || bytes == 0
            || may_grow(self.items, Tenant::split(key.bytes).0, bytes, self.now.micros)
    }

    /// Frees what this partition can toward room for `bytes`. It may move or evict items.
    pub fn make_room(&mut self, bytes: usize) {
        self.housekeeper.make_room_alone(&mut self.context, bytes);
    }

    /// Tells the miss-ratio curve of an access, if the key is in its sample.
    #[inline(always)]
    pub fn sample(&mut self, hash: u64, access: impl FnOnce(&Items) -> SampledAccess) {
        if self.sampler.wants(hash) {
            let StoreAccess { items, counters, now } = &mut self.context;
            let access = access(items);
            self.sampler.sample(StoreAccess { items, counters, now: *now }, hash, access);
        }
    }

    #[inline(always)]
    pub fn note_first_read(&mut self, found: &Found) {
        self.housekeeper.evictor_mut().note_first_read(self.context.items, found.address);
    }

    /// The mark of an item that is being used.
    #[inline(always)]
    pub fn note_use(&mut self, found: &Found) -> Use {
        self.housekeeper.evictor_mut().note_use(self.context.items, found, self.context.now.seconds)
    }

    /// The state bits for a new value at the young end of the queue in which `old` stands.
    #[inline]
    pub fn state_when_moved(&self, old: &Found) -> u32 {
        let is_brief = self.items.queue_of(old) == Queue::SecondChance;
        mark_state(if is_brief { Use::Late } else { old.header.mark().min(Use::Early) })
    }

    /// A key that was wanted is not there.
    #[inline(always)]
    pub fn note_miss(&mut self, key: Key) {
        self.housekeeper.evictor_mut().note_miss(self.context.counters, key.hash);
    }

    /// A key that is not there is no longer wanted.
    pub fn forget(&mut self, key: Key) {
        self.housekeeper.evictor_mut().forget(key.hash);
        self.sample(key.hash, |_| SampledAccess::Delete);
    }

    /// False if there is no memory for it, which only happens with evictions turned off.
    #[inline(always)]
    pub fn put(&mut self, key: Key, old: Option<&Found>, draft: Draft, body: Option<Body>) -> bool {
        let size =
            (HEADER_BYTES + key.bytes.len() + draft.inline.len() + body.as_ref().map_or(0, Body::len)) as u32;
        let is_new = |&expiry: &u32| old.is_none_or(|old| old.header.expiry != expiry);
        self.sample(key.hash, |_| SampledAccess::Store { size, expiry: Some(draft.expiry).filter(is_new) });
        if let (Some(old), None) = (old, &body) {
            // It keeps its place in the queue, so the write counts as a use.
            let state = draft.state | mark_state(self.note_use(old));
            if self.items.overwrite(old, Draft { state, ..draft }) {
                return true;
            }
        }
        // Items from an earlier server may overdraw, and leave segments open that each restart would fill anew.
        let is_over = |budget: &Budget| budget.is_overdrawn() && !budget.can_any_free_memory();
        let growth = || size.saturating_sub(old.map_or(0, |old| self.items.size(old))) as usize;
        if !self.housekeeper.evicts()
            && (!self.items.has_place_for(&draft, body.is_some())
                || is_over(&self.items.pool().budget)
                || !self.is_within_quota(key, growth()))
        {
            return false;
        }
        let now_micros = self.now.micros;
        if let Some(old) = old {
            let state = draft.state | self.state_when_moved(old);
            self.items.replace(old, Draft { state, ..draft }, body, now_micros);
        } else {
            let queue = self.housekeeper.evictor_mut().admit(self.context.items.log(), key.hash, size);
            self.items.insert(key.hash, queue, &draft, body, now_micros);
        }
        true
    }
}
