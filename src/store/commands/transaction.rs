//! One operation's access to a partition: the steps that the rules are written in.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use crate::base::counters::Event;
use crate::base::operation::{Key, NEVER, Outcome, SizeLimit};
use crate::store::cas::CasSequence;
use crate::store::context::Context;
use crate::store::housekeeping::Housekeeper;
use crate::store::items::Found;
use crate::store::log::record::Draft;
use crate::store::memory::body::Body;

/// An outcome, and the start of its item's value if that is large.
pub type Applied<'a> = (Outcome<'a>, Option<&'a Arc<Body>>);

pub struct Transaction<'a> {
    context: Context<'a>,
    housekeeper: &'a mut Housekeeper,
    cas: &'a mut CasSequence,
    size_limit: &'a SizeLimit,
}

impl<'a> Deref for Transaction<'a> {
    type Target = Context<'a>;

    #[inline(always)]
    fn deref(&self) -> &Context<'a> {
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
        context: Context<'a>,
        housekeeper: &'a mut Housekeeper,
        cas: &'a mut CasSequence,
        size_limit: &'a SizeLimit,
    ) -> Self {
        Self { context, housekeeper, cas, size_limit }
    }

    /// For an outcome that borrows from its item.
    #[inline(always)]
    pub fn into_context(self) -> Context<'a> {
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

    /// Frees what this partition can toward room for `bytes`. It may move or evict items.
    pub fn make_room(&mut self, bytes: usize) {
        self.housekeeper.make_room_alone(&mut self.context, bytes);
    }

    /// False if there is no memory for it, which only happens with evictions turned off.
    #[inline(always)]
    pub fn put(&mut self, key: Key, old: Option<&Found>, draft: Draft, body: Option<Body>) -> bool {
        let Context { items, now, .. } = &mut self.context;
        if body.is_none()
            && old.is_some_and(
                #[inline(always)]
                |old| items.overwrite(old, draft),
            )
        {
            return true;
        }
        if !self.housekeeper.evicts() && !items.has_place_for(&draft, body.is_some()) {
            return false;
        }
        match old {
            Some(old) => items.replace(old, draft, body, now.micros),
            None => {
                let queue = self.housekeeper.policy_mut().admit(key.hash);
                items.insert(key.hash, queue, &draft, body, now.micros);
            }
        }
        true
    }
}
