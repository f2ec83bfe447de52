//! The tenants of a server by number and name, with the figures that all partitions share.
//!
//! The figures are advice to decisions that tolerate lag, so accesses to them are relaxed.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicIsize, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};

use crossbeam_utils::CachePadded;

use super::flushes::{FlushState, Flushes};
use crate::base::tenant::{Quota, TENANTS_MAX, Tenant};

/// A tenant's items in some partitions, as those have told.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct HeldTotals {
    /// As its quota counts them.
    pub bytes: usize,
    pub items: usize,
    /// What compression saves.
    pub saved_bytes: usize,
}

#[derive(Default)]
struct Share {
    /// Never more than it holds, and less by what the partitions have not told yet.
    bytes: AtomicUsize,
    items: AtomicUsize,
    saved_bytes: AtomicUsize,
    flash_bytes: AtomicUsize,
    reserved_bytes: AtomicUsize,
    /// `usize::MAX` for no limit, and zero for a number that is not in use.
    max_bytes: AtomicUsize,
    flushes: Flushes,
    /// The last generation of those that all partitions have been made to look for.
    announced: AtomicU32,
}

pub struct Tenants {
    /// By number. `None` once a tenant has been removed.
    names: Mutex<Vec<Option<Arc<str>>>>,
    /// The length of that list.
    numbers: AtomicUsize,
    shares: Box<[CachePadded<Share>]>,
    reserved_bytes: AtomicUsize,
    /// What the tenants lack of their reservations. It may be off while those change.
    unfilled_bytes: CachePadded<AtomicIsize>,
    /// The server's own, through which the partitions learn that they must look here.
    server_flushes: Arc<CachePadded<Flushes>>,
}

impl Tenants {
    pub(super) fn new(server_flushes: &Arc<CachePadded<Flushes>>) -> Self {
        let tenants = Self {
            names: Mutex::new(vec![Some(Tenant::DEFAULT_NAME.into())]),
            numbers: AtomicUsize::new(1),
            shares: (0..TENANTS_MAX).map(|_| CachePadded::default()).collect(),
            reserved_bytes: AtomicUsize::new(0),
            unfilled_bytes: CachePadded::default(),
            server_flushes: Arc::clone(server_flushes),
        };
        tenants.configure(&[]);
        tenants
    }

    fn lock_names(&self) -> MutexGuard<'_, Vec<Option<Arc<str>>>> {
        self.names.lock().expect("a panic aborts the process")
    }

    /// Makes these the tenants, and returns their numbers. A name keeps its number, and the items of those that
    /// are not named go. `default` always stays, and with it there must be no more than `TENANTS_MAX`.
    pub fn configure(&self, tenants: &[(&str, Quota)]) -> Vec<Tenant> {
        let mut names = self.lock_names();
        let quota_of = |name: &str| tenants.iter().find(|it| it.0 == name).map(|it| it.1);
        for (number, slot) in (0..).zip(names.iter_mut()).skip(1) {
            if slot.take_if(|name| quota_of(name).is_none()).is_some() {
                self.flush(Tenant(number), 0, 0);
            }
        }
        let number = |&(name, _): &(&str, Quota)| {
            if let Some(number) = names.iter().position(|known| known.as_deref() == Some(name)) {
                return Tenant(number as u16);
            }
            // A removed tenant's last requests may still be running, so its number is the last resort.
            let is_full = names.len() == TENANTS_MAX;
            let number = names.iter().position(|known| is_full && known.is_none()).unwrap_or(names.len());
            assert!(number < TENANTS_MAX, "too many tenants");
            match names.get_mut(number) {
                Some(slot) => {
                    self.flush(Tenant(number as u16), 0, 0);
                    *slot = Some(name.into());
                }
                None => names.push(Some(name.into())),
            }
            Tenant(number as u16)
        };
        let numbers = tenants.iter().map(number).collect();
        for (share, name) in self.shares.iter().zip(&*names) {
            let quota = name.as_deref().map(|name| quota_of(name).unwrap_or_default());
            share.reserved_bytes.store(quota.map_or(0, |quota| quota.reserved_bytes), Relaxed);
            share.max_bytes.store(quota.map_or(0, |quota| quota.max_bytes.unwrap_or(usize::MAX)), Relaxed);
        }
        self.numbers.store(names.len(), SeqCst);
        self.reserved_bytes.store(tenants.iter().map(|it| it.1.reserved_bytes).sum(), Relaxed);
        self.recount_unfilled();
        self.server_flushes.note_tenant_change();
        numbers
    }

    /// The tenants that there are now, `default` first.
    pub fn names(&self) -> Vec<(Tenant, Arc<str>)> {
        let with_number = |(number, name): (u16, &Option<Arc<str>>)| Some((Tenant(number), name.clone()?));
        (0..).zip(&*self.lock_names()).filter_map(with_number).collect()
    }

    /// Every number that has been given out.
    pub fn numbers(&self) -> impl Iterator<Item = Tenant> + use<> {
        (0..self.numbers.load(SeqCst) as u16).map(Tenant)
    }

    pub fn quota(&self, tenant: Tenant) -> Quota {
        let Share { reserved_bytes, max_bytes, .. } = &*self.shares[tenant.index()];
        let max_bytes = Some(max_bytes.load(Relaxed)).filter(|&bytes| bytes != usize::MAX);
        Quota { reserved_bytes: reserved_bytes.load(Relaxed), max_bytes }
    }

    /// The sum of the reservations.
    pub fn reserved_bytes(&self) -> usize {
        self.reserved_bytes.load(Relaxed)
    }

    /// Drops the tenant's items in the second `at`, and forgets any flush of its own that was pending.
    pub fn flush(&self, tenant: Tenant, at: u32, second: u32) {
        self.shares[tenant.index()].flushes.request(at, second);
        self.flushes(tenant, second);
    }

    /// Whoever has seen a flush here will see it in every partition.
    pub fn flushes(&self, tenant: Tenant, second: u32) -> FlushState {
        let share = &self.shares[tenant.index()];
        let state = share.flushes.read(second);
        if share.announced.load(SeqCst) != state.generation() {
            self.server_flushes.note_tenant_change();
            share.announced.store(state.generation(), SeqCst);
        }
        state
    }

    /// What counts against its quota, or a little less.
    #[inline]
    pub fn bytes(&self, tenant: Tenant) -> usize {
        self.shares[tenant.index()].bytes.load(Relaxed)
    }

    pub fn held(&self, tenant: Tenant) -> HeldTotals {
        let Share { bytes, items, saved_bytes, .. } = &*self.shares[tenant.index()];
        let [bytes, items, saved_bytes] = [bytes, items, saved_bytes].map(|sum| sum.load(Relaxed));
        HeldTotals { bytes, items, saved_bytes }
    }

    /// The size around which its miss-ratio curve lies: what it holds or has reserved, in whole MiB.
    pub fn curve_limit(&self, tenant: Tenant) -> usize {
        (self.bytes(tenant).max(self.quota(tenant).reserved_bytes) + (1 << 19)).max(1 << 20) >> 20 << 20
    }

    /// A partition has `new` where it had `old`.
    pub fn replace_held(&self, tenant: Tenant, old: HeldTotals, new: HeldTotals) {
        let (share, change) = (&self.shares[tenant.index()], new.bytes.wrapping_sub(old.bytes) as isize);
        share.items.fetch_add(new.items.wrapping_sub(old.items), Relaxed);
        if new.saved_bytes != old.saved_bytes {
            share.saved_bytes.fetch_add(new.saved_bytes.wrapping_sub(old.saved_bytes), Relaxed);
        }
        let old = share.bytes.fetch_add(change as usize, Relaxed);
        let unfilled = |bytes| share.reserved_bytes.load(Relaxed).saturating_sub(bytes) as isize;
        let change = unfilled(old.wrapping_add_signed(change)) - unfilled(old);
        if change != 0 {
            self.unfilled_bytes.fetch_add(change, Relaxed);
        }
    }

    /// What the tenants lack of their reservations.
    pub fn unfilled_bytes(&self) -> usize {
        self.unfilled_bytes.load(Relaxed).max(0) as usize
    }

    fn recount_unfilled(&self) {
        let unfilled = |tenant| self.quota(tenant).reserved_bytes.saturating_sub(self.bytes(tenant));
        self.unfilled_bytes.store(self.numbers().map(unfilled).sum::<usize>() as isize, Relaxed);
    }

    pub fn flash_bytes(&self, tenant: Tenant) -> usize {
        self.shares[tenant.index()].flash_bytes.load(Relaxed)
    }

    pub fn add_flash_bytes(&self, tenant: Tenant, change: isize) {
        self.shares[tenant.index()].flash_bytes.fetch_add(change as usize, Relaxed);
    }
}
