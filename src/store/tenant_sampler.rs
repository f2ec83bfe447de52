//! Picks out a thread's requests for their tenants' miss-ratio curves.
//!
//! Each tenant has a rate of its own, so unlike the server's curve these are fed from the requests' outcomes, where
//! the tenant is known, and not from within the partitions.

use std::sync::Arc;

use super::log::record::HEADER_BYTES;
use super::memory::pool::Pool;
use super::mrc::{BATCH_SAMPLES, Estimator, Sample, SampledAccess, Update, rank};
use super::tenants::ITEM_OVERHEAD_BYTES;
use crate::base::operation::{Key, Mode, Now, Op, Outcome};
use crate::base::tenant::Tenant;

/// They are handed over after this many. A turn may bring more, and those beyond the second are lost.
const SAMPLES: (usize, usize) = (2 * BATCH_SAMPLES, 32 * BATCH_SAMPLES);
/// A curve takes some microseconds to set up.
const NEW_CURVES_PER_SECOND: usize = 8;

#[derive(Default)]
struct Feed {
    estimator: Option<Arc<Estimator>>,
    /// The reads and misses that it has been told of.
    told: (u64, u64),
}

#[derive(Default)]
pub struct TenantSampler {
    /// Both by tenant.
    rank_limits: Vec<u64>,
    feeds: Vec<Feed>,
    samples: Vec<(Tenant, Sample)>,
}

impl TenantSampler {
    #[inline(always)]
    pub fn wants(&self, tenant: Tenant, hash: u64) -> bool {
        self.rank_limits.get(tenant.index()).is_some_and(|&limit| rank(hash) < limit)
    }

    /// Inlined, so that the requests that are not sampled need not lie in memory for a call.
    #[inline(always)]
    pub fn record(&mut self, (tenant, key): (Tenant, Key), op: &Op, outcome: &Outcome, now: Now) {
        std::hint::cold_path();
        let size = |value_len: u32| (HEADER_BYTES + key.bytes.len()) as u32 + value_len;
        let (access, touch) = match (op, outcome) {
            (_, Outcome::Found(item)) if op.is_use() && !item.created => {
                let touch = match op {
                    Op::Touch(ttl) => Some(*ttl),
                    Op::Fetch(fetch) => fetch.lifetime.touch,
                    _ => None,
                };
                (SampledAccess::Hit { size: item.whole_size(), expiry: item.expiry }, touch)
            }
            _ if op.is_use() => (SampledAccess::Miss, None),
            (Op::Write(write), Outcome::Stored { value_len, .. }) => {
                let expiry = Some(write.ttl.expiry(now))
                    .filter(|_| !matches!(write.mode, Mode::Append | Mode::Prepend));
                (SampledAccess::Store { size: size(*value_len), expiry }, None)
            }
            (Op::Delete(delete), _) if !delete.invalidate && delete.empty.is_none() => {
                (SampledAccess::Delete, None)
            }
            _ => return,
        };
        self.push(tenant, key.hash, access, now.micros);
        if let Some(ttl) = touch {
            self.push(tenant, key.hash, SampledAccess::Touch { expiry: ttl.expiry(now) }, now.micros);
        }
    }

    #[inline(never)]
    fn push(&mut self, tenant: Tenant, hash: u64, access: SampledAccess, now_micros: u64) {
        if self.samples.len() < SAMPLES.1 {
            self.samples.push((tenant, Sample { rank: rank(hash), micros: now_micros as u32, access }));
        }
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.samples.len() >= SAMPLES.0
    }

    /// Call it outside any partition. `reads` gives a tenant's reads and misses on this thread so far.
    pub fn hand_over(&mut self, pool: &Pool, now: Now, reads: impl Fn(Tenant) -> (u64, u64)) {
        let mut samples = std::mem::take(&mut self.samples);
        samples.sort_by_key(|(tenant, _)| *tenant);
        for batch in samples.chunk_by(|a, b| a.0 == b.0).flat_map(|own| own.chunks(BATCH_SAMPLES)) {
            self.tell(batch[0].0, batch, (pool, now), reads(batch[0].0));
        }
        samples.clear();
        self.samples = samples;
    }

    /// Call it once a second, in the stead of `hand_over`.
    pub fn age(&mut self, pool: &Pool, now: Now, reads: impl Fn(Tenant) -> (u64, u64)) {
        self.hand_over(pool, now, &reads);
        let mut new_curves = 0;
        for tenant in pool.tenants().into_iter().flat_map(|tenants| tenants.numbers()) {
            self.feeds.resize_with(self.feeds.len().max(tenant.index() + 1), Feed::default);
            self.rank_limits.resize(self.feeds.len(), 0);
            let (feed, reads) = (&mut self.feeds[tenant.index()], reads(tenant));
            let (is_read, was_there) = (reads != feed.told, feed.estimator.is_some());
            feed.estimator = pool.tenant_estimator(tenant, is_read && new_curves < NEW_CURVES_PER_SECOND);
            if feed.estimator.is_none() || !was_there {
                new_curves += usize::from(feed.estimator.is_some());
                (feed.told, self.rank_limits[tenant.index()]) = (reads, 0);
            }
            if is_read || !was_there {
                self.tell(tenant, &[], (pool, now), reads);
            }
        }
    }

    fn tell(
        &mut self,
        tenant: Tenant,
        batch: &[(Tenant, Sample)],
        (pool, now): (&Pool, Now),
        reads: (u64, u64),
    ) {
        let (Feed { estimator: Some(estimator), told }, Some(tenants)) =
            (&mut self.feeds[tenant.index()], pool.tenants())
        else {
            return;
        };
        let (earlier, held) = (std::mem::replace(told, reads), tenants.held(tenant));
        estimator.post(Update {
            partition: 0,
            items: held.items,
            item_bytes: held.bytes.saturating_sub(held.items * ITEM_OVERHEAD_BYTES),
            saved_bytes: held.saved_bytes,
            generation: tenants.flushes(tenant, now.seconds).generation(),
            now_seconds: now.seconds,
            samples: std::array::from_fn(|index| batch.get(index).map(|sample| sample.1)),
            reads: reads.0.saturating_sub(earlier.0),
            misses: reads.1.saturating_sub(earlier.1),
        });
        let capacity =
            |limit: usize, item_bytes: usize| limit / (item_bytes + ITEM_OVERHEAD_BYTES) * item_bytes;
        estimator.update(tenants.curve_limit(tenant), capacity);
        self.rank_limits[tenant.index()] = estimator.rank_limit();
    }
}
