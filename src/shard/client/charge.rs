//! The memory that one transfer holds, and the rules for taking more.
//!
//! A transfer is charged for the bytes that have arrived. Transfers together may use a share of `-m`,
//! and uploads also what is free. Beyond that they wait, and finish one by one with a [`Permit`].
//!
//! A tenant may hold no more than it leaves free, so however many flood the server, another finds room.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::access::{Seat, TenantState, TransferUse};
use crate::base::tenant::Tenant;
use crate::store::{PageCache, Permit, Pool, Transit};

const READ_AHEAD_BYTES_MAX: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferKind {
    /// A large value on its way in. Values that only a reply still holds count among these.
    Upload,
    /// A long line of keys.
    Line,
}

/// What a transfer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// Room among the transfers of its kind.
    Room(TransferKind),
    /// Pages, which housekeeping is freeing.
    Memory,
}

/// A shard's limits on transfers, as they follow from `-m` and `-I`.
pub struct TransferQuota {
    pool: Arc<Pool>,
    pages: Arc<PageCache>,
    item_bytes_max: usize,
    evictions: bool,
}

impl TransferQuota {
    pub fn new(pool: &Arc<Pool>, shard: usize, item_bytes_max: usize, evictions: bool) -> Arc<Self> {
        Arc::new(Self {
            pool: Arc::clone(pool),
            pages: PageCache::new(pool, shard),
            item_bytes_max,
            evictions,
        })
    }

    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn pages(&self) -> &Arc<PageCache> {
        &self.pages
    }

    pub fn evictions(&self) -> bool {
        self.evictions
    }

    pub fn transit(&self, kind: TransferKind) -> &Transit {
        match kind {
            TransferKind::Upload => &self.pool.transit,
            TransferKind::Line => &self.pool.long_lines,
        }
    }

    /// What transfers may hold even in a full cache.
    pub fn share(&self, kind: TransferKind) -> usize {
        self.pool.transit_share() / if kind == TransferKind::Upload { 1 } else { 4 }
    }

    pub fn line_bytes_max(&self) -> usize {
        (self.pool.budget.limit() / 8).clamp(8 << 20, 1 << 30)
    }

    /// More than the little that each eviction leaves over.
    fn has_free_memory(&self) -> bool {
        self.pool.budget.has_room(self.share(TransferKind::Upload) / 8)
    }

    /// What transfers may hold now.
    pub fn limit(&self, kind: TransferKind) -> usize {
        // The rest is for those with a permit, which must be able to finish.
        let when_free = (self.pool.budget.limit() / 4 * 3).saturating_sub(self.item_bytes_max);
        self.share(kind).max(if kind == TransferKind::Upload && self.has_free_memory() {
            when_free
        } else {
            0
        })
    }

    /// Whether others need the room that transfers hold: transfers that wait, or the cache's items.
    pub fn is_contested(&self, kind: TransferKind) -> bool {
        self.transit(kind).waiting() > 0
            || kind == TransferKind::Upload
                && self.pool.transit.bytes() > self.share(kind)
                && !self.has_free_memory()
    }

    /// Whether pages are short and some are going to be freed, so that waiting for them helps.
    pub fn is_freeing_memory(&self) -> bool {
        let Pool { budget, transit, .. } = &*self.pool;
        !budget.has_room(0)
            && (budget.can_any_free_memory()
                || self.evictions && transit.orphaned() > self.share(TransferKind::Upload))
    }
}

/// Whose limits a connection's transfers count against.
#[derive(Clone, Copy)]
pub struct Payer<'a> {
    pub quota: &'a Arc<TransferQuota>,
    pub seat: &'a Option<Seat>,
}

pub struct Charge {
    quota: Arc<TransferQuota>,
    tenant: Option<Arc<TenantState>>,
    kind: TransferKind,
    bytes: usize,
    /// The part of them that only its shard counts.
    own_bytes: usize,
    permit: Option<Permit>,
    /// It has taken something or has had its turn in the queue, and so is no newcomer.
    has_started: bool,
    shortage: Option<Shortage>,
}

impl Charge {
    pub fn new(Payer { quota, seat }: Payer, kind: TransferKind) -> Self {
        let (bytes, own_bytes, permit, has_started, shortage) = Default::default();
        let tenant = seat.as_ref().map(|seat| Arc::clone(seat.tenant()));
        Self { quota: Arc::clone(quota), tenant, kind, bytes, own_bytes, permit, has_started, shortage }
    }

    pub fn quota(&self) -> &TransferQuota {
        &self.quota
    }

    pub fn kind(&self) -> TransferKind {
        self.kind
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn has_permit(&self) -> bool {
        self.permit.is_some()
    }

    pub fn shortage(&self) -> Option<Shortage> {
        self.shortage
    }

    pub fn tenant(&self) -> Option<Tenant> {
        self.tenant.as_ref().map(|tenant| tenant.number)
    }

    fn tenant_use(&self) -> Option<&TransferUse> {
        Some(&self.tenant.as_ref()?.transfers[self.kind as usize])
    }

    /// What its tenant holds where all shards see it, or zero without tenants.
    pub fn tenant_bytes(&self) -> usize {
        self.tenant_use().map_or(0, |it| it.bytes.load(Relaxed))
    }

    /// The transfers that wait among those of its own tenant.
    fn waiting_alike(&self) -> usize {
        self.tenant_use().map_or(self.quota.transit(self.kind).waiting(), |it| it.waiting.load(Relaxed))
    }

    pub fn set_waiting(&self, is_waiting: bool) {
        let transit = self.quota.transit(self.kind);
        if is_waiting {
            transit.start_waiting();
            self.tenant_use().map(|it| it.waiting.fetch_add(1, Relaxed));
        } else {
            transit.stop_waiting();
            self.tenant_use().map(|it| it.waiting.fetch_sub(1, Relaxed));
        }
    }

    /// Whether its tenant has a permit. `None` without tenants.
    pub fn has_tenant_a_permit(&self) -> Option<bool> {
        self.tenant_use().map(|it| it.permits.load(Relaxed) > 0)
    }

    pub fn do_other_tenants_wait(&self) -> bool {
        self.tenant.is_some() && self.quota.transit(self.kind).waiting() > self.waiting_alike()
    }

    /// Whether its tenant is well within its part, so that those who wait do so for their own tenant's sake.
    pub fn is_modest(&self) -> bool {
        let free = self.quota.limit(self.kind).saturating_sub(self.quota.transit(self.kind).bytes());
        self.tenant.is_some() && self.waiting_alike() == 0 && self.tenant_bytes() < free
    }

    /// False if it must wait for room first.
    pub fn try_grow_to(&mut self, bytes: usize) -> bool {
        let Some(more @ 1..) = bytes.checked_sub(self.bytes) else { return true };
        let (quota, transit) = (&self.quota, self.quota.transit(self.kind));
        // While others wait, a newcomer queues behind them unless there is plenty for all.
        let limit = || {
            let limit =
                quota.limit(self.kind) / if self.has_started || self.waiting_alike() == 0 { 1 } else { 2 };
            limit.saturating_sub(self.tenant.as_ref().map_or(0, |_| self.tenant_bytes() + more))
        };
        if transit.try_take_own(quota.pages.shard(), more, quota.pool.own_transit_bytes_max()) {
            self.own_bytes += more;
        } else {
            if self.permit.is_some() {
                transit.take(more);
            } else if !transit.try_take(more, limit()) {
                self.shortage = Some(Shortage::Room(self.kind));
                return false;
            }
            self.tenant_use().map(|it| it.bytes.fetch_add(more, Relaxed));
        }
        (self.bytes, self.has_started) = (bytes, true);
        true
    }

    /// Takes room for the next read too, if there is some. A read that finds no room is kept outside
    /// every limit, so only this allows a large one. Returns the bytes held.
    pub fn try_grow_ahead(&mut self, arrived: usize, bytes_max: usize) -> usize {
        // In proportion to what has arrived, so that a client that stalls holds little beyond that.
        self.grow_if_free((arrived + READ_AHEAD_BYTES_MAX.min(arrived)).min(bytes_max))
    }

    /// Grows to `bytes` if that needs no wait. Returns the bytes held.
    pub fn grow_if_free(&mut self, bytes: usize) -> usize {
        if self.shortage.is_none() && !self.try_grow_to(bytes) {
            self.shortage = None;
        }
        self.bytes
    }

    pub fn wait_for_memory(&mut self) {
        self.shortage = Some(Shortage::Memory);
    }

    /// Ends a wait. The permit goes back with the charge.
    pub fn resume(&mut self, permit: Option<Permit>) {
        self.tenant_use().filter(|_| permit.is_some()).map(|it| it.permits.fetch_add(1, Relaxed));
        (self.shortage, self.has_started, self.permit) = (None, true, self.permit.or(permit));
    }

    pub fn release(&mut self) {
        let transit = self.quota.transit(self.kind);
        if self.bytes > self.own_bytes {
            transit.give_back(self.bytes - self.own_bytes);
            self.tenant_use().map(|it| it.bytes.fetch_sub(self.bytes - self.own_bytes, Relaxed));
        }
        if self.own_bytes > 0 {
            transit.give_back_own(self.quota.pages.shard(), self.own_bytes);
        }
        if let Some(permit) = self.permit {
            transit.give_back_permit(permit);
            self.tenant_use().map(|it| it.permits.fetch_sub(1, Relaxed));
        }
        (self.bytes, self.own_bytes, self.permit, self.shortage) = (0, 0, None, None);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.release();
    }
}
