//! What a shard counts for each tenant.
//!
//! Hundreds of tenants on dozens of shards multiply, so these have no size classes and coarse latencies,
//! and take memory only once the shard has served the tenant.

use std::ops::AddAssign;

use super::latency::{CoarseLatency, RequestKind};
use crate::base::operation::{Key, Mode, Now, Op, Outcome, Refusal};
use crate::base::tenant::Tenant;
use crate::store::{Pool, TenantSampler};

/// Each means what the server's event of that name does.
#[derive(Clone, Copy, Debug)]
pub enum TenantEvent {
    GetHit,
    GetMiss,
    Set,
    ItemStored,
    Request,
    BytesRead,
    BytesWritten,
    TouchHit,
    TouchMiss,
    DeleteHit,
    DeleteMiss,
    IncrHit,
    IncrMiss,
    DecrHit,
    DecrMiss,
    CasHit,
    CasMiss,
    CasBadValue,
    Inspect,
    FlashWanted,
    Flush,
    PrefixDeleted,
    TooLarge,
    NoMemory,
    Opened,
    /// A connection beyond the tenant's own limit.
    Rejected,
    /// A command that the user has no right to.
    Denied,
    /// The partitions count these, and a report brings them here.
    Evicted,
    EvictedUnfetched,
    Expired,
    ExpiredUnfetched,
    FlashEvicted,
}

const EVENTS: usize = TenantEvent::FlashEvicted as usize + 1;

#[derive(Clone, Default)]
pub struct TenantCounts {
    counts: [u64; EVENTS],
    pub latency: CoarseLatency,
}

impl TenantCounts {
    pub fn get(&self, event: TenantEvent) -> u64 {
        self.counts[event as usize]
    }

    #[inline(always)]
    pub fn add(&mut self, event: TenantEvent, amount: u64) {
        self.counts[event as usize] += amount;
    }

    /// Leaves what has been counted since they stood at `earlier`.
    pub fn subtract(&mut self, earlier: &Self) {
        // A number that is given out again starts anew in its partitions and in the shards at different times.
        self.counts.iter_mut().zip(earlier.counts).for_each(|(count, it)| *count = count.saturating_sub(it));
        self.latency -= &earlier.latency;
    }

    /// With how many of them RAM could not answer.
    fn reads(&self) -> (u64, u64) {
        use TenantEvent::*;
        let absent = self.get(GetMiss) + self.get(TouchMiss);
        (absent + self.get(GetHit) + self.get(TouchHit), absent + self.get(FlashWanted))
    }

    /// Inlined, since little of it is left for a known operation, and a call would need the outcome in memory.
    #[inline(always)]
    fn record_rarer(&mut self, op: &Op, outcome: &Outcome) {
        use TenantEvent::*;
        let either = |is_first, first, second| Some(if is_first { first } else { second });
        let is_found = matches!(outcome, Outcome::Found(_));
        let (event, has_stored) = match (op, outcome) {
            (Op::Get, _) => (either(is_found, GetHit, GetMiss), false),
            (Op::Touch(_), _) => (either(is_found, TouchHit, TouchMiss), false),
            (Op::Fetch(fetch), Outcome::Found(item)) => {
                (either(item.created || fetch.lifetime.touch.is_none(), GetHit, TouchHit), item.created)
            }
            (Op::Fetch(_), _) => (Some(GetMiss), false),
            (Op::Inspect, _) => (Some(Inspect), false),
            (Op::Write(write), _) => {
                self.add(Set, 1);
                self.add(NoMemory, (*outcome == Outcome::Refused(Refusal::NoMemory)).into());
                let compared = match outcome {
                    _ if write.compare.is_none() || !matches!(write.mode, Mode::Set | Mode::Replace) => None,
                    Outcome::Missing => Some(CasMiss),
                    _ => either(*outcome == Outcome::Exists, CasBadValue, CasHit),
                };
                (compared, matches!(outcome, Outcome::Stored { .. }))
            }
            (Op::Refuse(refused), _) => (either(refused.why == Refusal::TooLarge, TooLarge, NoMemory), false),
            (Op::Delete(delete), Outcome::Deleted) => {
                (Some(DeleteHit).filter(|_| !delete.invalidate), delete.empty.is_some())
            }
            (Op::Delete(_), Outcome::Missing | Outcome::Exists) => (Some(DeleteMiss), false),
            (Op::Count(_), Outcome::Counted { created: true, .. }) => (None, true),
            (Op::Count(count), Outcome::Counted { .. }) => (either(count.down, DecrHit, IncrHit), false),
            (Op::Count(count), Outcome::Missing) => (either(count.down, DecrMiss, IncrMiss), false),
            (Op::Delete(_) | Op::Count(_), _) => (None, false),
        };
        event.inspect(|&event| self.add(event, 1));
        self.add(ItemStored, has_stored.into());
        self.add(
            FlashWanted,
            (op.is_read() && matches!(outcome, Outcome::Found(item) if item.is_on_flash())).into(),
        );
    }
}

impl AddAssign<&Self> for TenantCounts {
    fn add_assign(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(sum, count)| *sum += count);
        self.latency += &other.latency;
    }
}

#[derive(Default)]
struct Slot {
    counts: TenantCounts,
    /// As they stood at the tenant's last `stats reset`.
    at_reset: Option<Box<TenantCounts>>,
}

#[derive(Default)]
pub struct TenantCounters {
    /// By number.
    slots: Vec<Option<Box<Slot>>>,
    sampler: TenantSampler,
}

impl TenantCounters {
    #[inline(always)]
    fn update(&mut self, tenant: Tenant, change: impl FnOnce(&mut Slot)) {
        change(match self.slots.get_mut(tenant.index()) {
            Some(Some(slot)) => slot,
            _ => self.allocate(tenant),
        })
    }

    #[cold]
    fn allocate(&mut self, tenant: Tenant) -> &mut Slot {
        self.slots.resize_with(self.slots.len().max(tenant.index() + 1), || None);
        self.slots[tenant.index()].get_or_insert_default()
    }

    /// Call it once for each request that has run, on the thread that ran it.
    #[inline(always)]
    pub fn record(&mut self, (tenant, key): (Tenant, Key), op: &Op, outcome: &Outcome, now: Now) {
        if self.sampler.wants(tenant, key.hash) {
            self.sampler.record((tenant, key), op, outcome, now);
        }
        self.update(
            tenant,
            #[inline(always)]
            |Slot { counts, .. }| match (op, outcome) {
                (Op::Get | Op::Fetch(_), Outcome::Found(item)) if !op.may_change() && !item.is_on_flash() => {
                    counts.add(TenantEvent::GetHit, 1)
                }
                (Op::Get | Op::Fetch(_), Outcome::Missing) if !op.may_change() => {
                    counts.add(TenantEvent::GetMiss, 1)
                }
                (Op::Write(write), Outcome::Stored { .. }) if write.compare.is_none() => {
                    counts.add(TenantEvent::Set, 1);
                    counts.add(TenantEvent::ItemStored, 1);
                }
                _ => counts.record_rarer(op, outcome),
            },
        );
    }

    /// The same for a read that a hot table has answered, on a server with tenants or without.
    #[inline(always)]
    pub fn record_hot_read(&mut self, tenant: Option<Tenant>) {
        if let Some(tenant) = tenant {
            self.add(tenant, TenantEvent::GetHit, 1);
        }
    }

    /// Hands the samples to the tenants' miss-ratio curves: if there are enough, or else `once_a_second`.
    #[inline]
    pub fn feed_curves(&mut self, pool: &Pool, now: Now, once_a_second: bool) {
        let reads = |tenant: Tenant| {
            self.slots.get(tenant.index()).and_then(Option::as_ref).map_or((0, 0), |slot| slot.counts.reads())
        };
        if once_a_second {
            self.sampler.age(pool, now, reads);
        } else if self.sampler.is_due() {
            self.sampler.hand_over(pool, now, reads);
        }
    }

    #[inline]
    pub fn add(&mut self, tenant: Tenant, event: TenantEvent, amount: u64) {
        self.update(tenant, |slot| slot.counts.add(event, amount));
    }

    #[inline(never)]
    pub fn record_latency(&mut self, tenant: Tenant, commands: &[u16; RequestKind::COUNT], micros: u64) {
        self.update(tenant, |slot| slot.counts.latency.record(*commands, micros));
    }

    pub fn record_client_wait(&mut self, tenant: Tenant, micros: u64) {
        self.update(tenant, |slot| slot.counts.latency.record_client_wait(micros));
    }

    /// Since the start.
    pub fn get(&self, tenant: Tenant) -> Option<&TenantCounts> {
        Some(&self.slots.get(tenant.index())?.as_ref()?.counts)
    }

    pub fn at_reset(&self, tenant: Tenant) -> Option<&TenantCounts> {
        self.slots.get(tenant.index())?.as_ref()?.at_reset.as_deref()
    }

    /// `counts` are those of now, with what the shard's partition has counted.
    pub fn reset(&mut self, tenant: Tenant, counts: TenantCounts) {
        self.update(tenant, |slot| slot.at_reset = Some(Box::new(counts)));
    }

    pub fn forget(&mut self, tenant: Tenant) {
        self.slots.get_mut(tenant.index()).map(Option::take);
    }
}
