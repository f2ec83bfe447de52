//! What every piece of work in a partition is given: the items, the time, and where to count.

use super::items::{Found, Items};
use super::log::Address;
use super::log::record::FETCHED;
use crate::base::counters::{Counters, Event};
use crate::base::holdings::RemovalCounts;
use crate::base::operation::{Key, NEVER, Now};
use crate::base::removals::Cause;

pub struct StoreAccess<'a> {
    pub items: &'a mut Items,
    /// Those of the thread that does the work, so that counting writes none of the partition's memory.
    pub counters: &'a mut Counters,
    pub now: Now,
}

/// Tells the thread's listeners of an item that is about to be removed.
#[cold]
pub fn list_removal(counters: &mut Counters, items: &Items, found: &Found, cause: Cause) {
    counters.removals.add(cause, items.key(found), items.view(found).0);
}

impl StoreAccess<'_> {
    /// Removes an item that it finds expired.
    #[inline(always)]
    pub fn find(&mut self, key: Key) -> Option<Found> {
        let found = self.items.find_unflushed(key)?;
        debug_assert!(!self.items.is_flushed(found.address), "a request finds a flushed item");
        let found = self.items.with_hot_reads(found);
        if found.header.expiry <= self.now.seconds {
            StoreAccess { items: self.items, counters: self.counters, now: self.now }
                .expire_on_read(found.hash, found.address);
            return None;
        }
        Some(found)
    }

    /// Takes a context of its own, so that the caller's can stay in registers.
    #[cold]
    fn expire_on_read(mut self, hash: u64, address: Address) {
        self.counters.count(Event::GetExpired);
        self.expire(&self.items.at(hash, address));
        // A stay that only reads looks for no chores.
        self.items.free_bodies();
    }

    #[inline(always)]
    pub fn count_for_tenant(&mut self, found: &Found, count: impl FnOnce(&mut RemovalCounts)) {
        if let Some(tenant) = self.items.ledger().map(|_| self.items.tenant_at(found.address)) {
            count(self.items.ledger_mut().expect("there are tenants").removed(tenant));
        }
    }

    #[inline(always)]
    pub fn count_eviction(&mut self, found: &Found, cause: Cause) {
        let (header, size) = (&found.header, self.items.plain_size(found));
        self.counters.count_item(Event::Evicted, size);
        if header.expiry != NEVER {
            self.counters.count_item(Event::EvictedWithExpiry, size);
        }
        if !header.is(FETCHED) {
            self.counters.count_item(Event::EvictedUnfetched, size);
        }
        self.count_for_tenant(found, |removed| {
            removed.evicted += 1;
            removed.evicted_unfetched += u64::from(!header.is(FETCHED));
        });
        if self.counters.removals.wants_eviction() {
            list_removal(self.counters, self.items, found, cause);
        }
    }

    pub fn expire(&mut self, found: &Found) {
        if self.items.is_flushed(found.address) {
            return self.items.remove(found);
        }
        let found = &self.items.with_hot_reads(*found);
        self.count_for_tenant(found, |removed| {
            removed.expired += 1;
            removed.expired_unfetched += u64::from(!found.header.is(FETCHED));
        });
        let size = self.items.plain_size(found);
        self.counters.count_item(Event::Expired, size);
        if !found.header.is(FETCHED) {
            self.counters.count_item(Event::ExpiredUnfetched, size);
        }
        if self.counters.removals.wants_expiry() {
            list_removal(self.counters, self.items, found, Cause::Expired);
        }
        self.items.remove(found);
    }
}
