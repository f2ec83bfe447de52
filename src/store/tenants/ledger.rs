//! The accounts of all tenants in one partition.
//!
//! A tenant's flush takes effect at once: its items below the watermark count as expired from then on, and the
//! sweep for expired items removes them.

use std::sync::Arc;

use super::account::{Account, LedgerEntry, registry};
use super::segments::SegmentTenants;
use crate::base::holdings::RemovalCounts;
use crate::base::tenant::Tenant;
use crate::store::log::calendar::Calendar;
use crate::store::log::{Address, Log};
use crate::store::memory::pool::Pool;
use crate::store::memory::tenants::Tenants;

pub struct Ledger {
    pool: Arc<Pool>,
    /// By tenant. An account is opened with the first item.
    accounts: Vec<Option<Box<Account>>>,
    segments: SegmentTenants,
    /// Of all tenants, those that are still to be removed.
    flushed_items: usize,
    track_sizes: bool,
    second: u32,
}

impl Ledger {
    pub fn new(pool: &Arc<Pool>, track_sizes: bool) -> Self {
        let (pool, (accounts, segments)) = (Arc::clone(pool), Default::default());
        Self { pool, accounts, segments, flushed_items: 0, track_sizes, second: 0 }
    }

    /// An empty one that goes on with the counts of removals.
    pub fn emptied(&self) -> Self {
        let mut empty = Self::new(&self.pool, self.track_sizes);
        empty.second = self.second;
        self.accounts().for_each(|(tenant, account)| empty.open(tenant).removed = account.removed);
        empty
    }

    #[inline(always)]
    pub fn tenants(&self) -> &Tenants {
        registry(&self.pool)
    }

    #[inline(always)]
    pub fn account(&self, tenant: Tenant) -> Option<&Account> {
        self.accounts.get(tenant.index())?.as_deref()
    }

    pub fn accounts(&self) -> impl Iterator<Item = (Tenant, &Account)> {
        (0..).zip(&self.accounts).filter_map(|(number, account)| Some((Tenant(number), &**account.as_ref()?)))
    }

    /// The tenant's account, which it opens if need be.
    #[inline(always)]
    pub fn open(&mut self, tenant: Tenant) -> &mut Account {
        self.open_beside_pool(tenant).0
    }

    #[inline(always)]
    fn open_beside_pool(&mut self, tenant: Tenant) -> (&mut Account, &Pool) {
        let Self { accounts, pool, track_sizes, second, .. } = self;
        if accounts.len() <= tenant.index() {
            std::hint::cold_path();
            accounts.resize_with(tenant.index() + 1, || None);
        }
        let new = || Box::new(Account::new(tenant, pool, *track_sizes, *second));
        (accounts[tenant.index()].get_or_insert_with(new), pool)
    }

    /// An item has been appended.
    #[inline]
    pub fn add(&mut self, entry: LedgerEntry, address: Address) {
        self.segments.note(address, entry.tenant);
        self.count(entry, 1);
    }

    /// An item is about to go.
    #[inline]
    pub fn remove(&mut self, entry: LedgerEntry, address: Address) {
        if self.is_flushed(entry.tenant, address) {
            self.open(entry.tenant).flushed_items -= 1;
            self.flushed_items -= 1;
        } else {
            self.count(entry, -1);
        }
    }

    /// For an item that is not flushed, and changes where it lies.
    #[inline]
    pub fn count(&mut self, entry: LedgerEntry, change: isize) {
        let (account, pool) = self.open_beside_pool(entry.tenant);
        account.count(entry, change, pool);
    }

    /// An item that is not flushed has moved.
    pub fn note_move(&mut self, tenant: Tenant, address: Address) {
        self.segments.note(address, tenant);
    }

    /// The tenant of an item, and the generation of its flushes as this partition has last seen it.
    pub fn generation_of(&self, stored_key: &[u8]) -> (Tenant, u32) {
        let tenant = Tenant::split(stored_key).0;
        (tenant, self.account(tenant).expect("the tenant has an item").generation)
    }

    pub fn removed(&mut self, tenant: Tenant) -> &mut RemovalCounts {
        &mut self.open(tenant).removed
    }

    pub fn segments(&self) -> &SegmentTenants {
        &self.segments
    }

    #[inline(always)]
    pub fn is_past_max(&self, tenant: Tenant) -> bool {
        self.account(tenant).is_some_and(|account| account.has_max() && account.excess(0, self.tenants()) > 0)
    }

    #[inline(always)]
    pub fn has_flushed(&self) -> bool {
        self.flushed_items > 0
    }

    #[inline]
    pub fn is_flushed(&self, tenant: Tenant, address: Address) -> bool {
        let is_below = |it: &Account| it.flushed_items > 0 && self.segments.is_below(address, &it.watermark);
        self.has_flushed() && self.account(tenant).is_some_and(is_below)
    }

    /// Adopts the tenants' quotas and flushes as they are now. True if a flush has hit any item.
    pub fn catch_up(&mut self, log: &Log, calendar: &mut Calendar, second: u32) -> bool {
        let (Self { accounts, segments, pool, .. }, mut flushed_items) = (&mut *self, 0);
        let open = (0..).map(Tenant).zip(accounts).filter_map(|(tenant, it)| Some((tenant, it.as_mut()?)));
        for (tenant, account) in open {
            let generation = registry(pool).flushes(tenant, second).generation();
            if std::mem::replace(&mut account.generation, generation) != generation && account.items() > 0 {
                let items = account.write_off(registry(pool));
                segments.above(&account.watermark, tenant).for_each(|segment| calendar.note(segment, 0));
                account.watermark = segments.watermark(log);
                account.flushed_items += items;
                flushed_items += items;
            }
            account.follow_quota(pool);
        }
        (self.flushed_items, self.second) = (self.flushed_items + flushed_items, second);
        flushed_items > 0
    }

    /// `items` are all of the partition.
    pub fn check_invariants(&self, items: impl Iterator<Item = (LedgerEntry, Address)>) {
        let (mut held, mut flushed) = (vec![(0, 0); self.accounts.len()], 0);
        for (LedgerEntry { tenant, size, .. }, address) in items {
            assert!(self.segments.may_have(address.segment(), tenant), "a hand would pass an item by");
            match (self.is_flushed(tenant, address), &mut held[tenant.index()]) {
                (true, _) => flushed += 1,
                (false, held) => *held = (held.0 + 1, held.1 + size as usize),
            }
        }
        assert_eq!(flushed, self.flushed_items, "flushed items");
        for (tenant, account) in self.accounts() {
            assert_eq!(held[tenant.index()], (account.items(), account.bytes()), "the items of {tenant:?}");
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        self.accounts.iter_mut().flatten().for_each(|account| _ = account.write_off(registry(&self.pool)));
    }
}
