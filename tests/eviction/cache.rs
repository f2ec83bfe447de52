//! The real stores of a server, driven by one thread and a clock that each request advances.

use std::sync::Arc;

use shardcached::base::counters::{Counters, Event};
use shardcached::base::holdings::{Holdings, TenantTotals};
use shardcached::base::operation::{Delete, Key, Now, Op, Outcome, PAGE_BYTES, SizeLimit, Ttl, Write};
use shardcached::base::tenant::{self, Quota, Tenant};
use shardcached::store::{Body, Pool, Rules, Store, WorkLeft};

pub const MIB: usize = 1 << 20;
/// What the stores count for an item beside its value: the header and the key.
pub const ITEM_OVERHEAD_BYTES: usize = 20 + 16;

const MICROS_PER_REQUEST: u64 = 10;
const REQUESTS_PER_TURN: u64 = 16;
static ZEROS: [u8; PAGE_BYTES] = [0; PAGE_BYTES];

pub trait Cache {
    fn get(&mut self, id: u64) -> bool;
    fn set(&mut self, id: u64, size: usize);
    fn delete(&mut self, id: u64);
}

pub struct Stores {
    pub pool: Arc<Pool>,
    /// Of what is set from now on.
    pub ttl_seconds: u32,
    /// Whose requests they are from now on.
    pub tenant: Option<Tenant>,
    stores: Vec<Store>,
    counters: Counters,
    requests: u64,
    micros: u64,
}

fn time(micros: u64) -> Now {
    Now { micros, seconds: 1 + (micros / 1_000_000) as u32, unix: 1 << 30 }
}

impl Stores {
    pub fn new(limit: usize, shards: usize, seed: u64) -> Self {
        Self::with_pool(Pool::new(limit, shards, false, seed), true)
    }

    /// The tenants are numbered from one.
    pub fn with_tenants(limit: usize, shards: usize, evictions: bool, quotas: &[Quota]) -> Self {
        let (pool, names) =
            (Pool::with_tenants(limit, shards, false, 1, true), (0..quotas.len()).map(|it| it.to_string()));
        let names: Vec<_> = names.collect();
        let tenants: Vec<_> = names.iter().map(|name| &name[..]).zip(quotas.iter().copied()).collect();
        pool.tenants().unwrap().configure(&tenants);
        Self::with_pool(pool, evictions)
    }

    pub fn of(&mut self, tenant: u16) -> &mut Self {
        self.tenant = Some(Tenant(tenant));
        self
    }

    /// Those of the tenant at hand.
    pub fn totals(&self) -> TenantTotals {
        let mut sum = TenantTotals::default();
        for totals in self.stores.iter().map(|store| store.reports().tenant_totals(self.tenant.unwrap())) {
            (sum.items, sum.bytes) = (sum.items + totals.items, sum.bytes + totals.bytes);
            sum.removed += totals.removed;
        }
        sum
    }

    pub fn flush(&mut self) {
        self.pool.flush(self.tenant, 0, time(self.micros).seconds);
    }

    fn with_pool(pool: Arc<Pool>, evictions: bool) -> Self {
        let shards = pool.budget.partitions();
        let size_limit = SizeLimit::new(2 * MIB, true);
        let rules = Rules { size_limit, evictions, cas: true, track_sizes: false };
        let stores = (0..shards).map(|number| Store::new(&pool, number, rules, time(0))).collect();
        Self {
            pool,
            ttl_seconds: 0,
            tenant: None,
            stores,
            counters: Counters::default(),
            requests: 0,
            micros: 0,
        }
    }

    pub fn total(&self, event: Event) -> u64 {
        self.counters.total(event)
    }

    pub fn holdings(&self) -> Holdings {
        let mut sum = Holdings::default();
        self.stores.iter().for_each(|store| sum.merge(store.reports().holdings(false)));
        sum
    }

    pub fn wait(&mut self, micros: u64) {
        self.micros += micros;
    }

    /// One `get` of many keys, which all run at the same time. Returns those that missed.
    pub fn get_many(&mut self, ids: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let (start, requests) = (self.micros, self.requests);
        let misses = |&id: &u64| {
            self.micros = start;
            !self.get(id)
        };
        let missed = ids.into_iter().filter(misses).collect();
        self.micros = start + (self.requests - requests) * MICROS_PER_REQUEST;
        missed
    }

    /// Reads that a hot table answered, and that no store saw.
    pub fn count_hot_reads(&mut self, hits: usize) {
        self.counters.add(Event::GetHit, hits);
    }

    /// True if it found an item.
    fn apply(&mut self, op: &Op, id: u64, size: usize) -> bool {
        let (key, buffer) = (u128::from(id).to_le_bytes(), &mut [0; _]);
        let bytes = tenant::stored_key(self.tenant, &key, buffer);
        let hash = self.pool.hasher().hash(bytes);
        let body = (size >= PAGE_BYTES).then(|| {
            let mut body = Body::new(&self.pool, size);
            assert!(body.grow(size / PAGE_BYTES));
            body
        });
        let (store, inline) =
            (&mut self.stores[self.pool.hasher().partition(hash)], &ZEROS[..size % PAGE_BYTES]);
        store.set_time(time(self.micros));
        self.tenant.inspect(|&tenant| {
            store.prepare_for(tenant, &mut self.counters, op.may_store(), Key { bytes, hash })
        });
        let (outcome, _) = store.apply(&mut self.counters, op, Key { bytes, hash }, inline, body);
        let is_found = matches!(outcome, Outcome::Found(_));
        self.requests += 1;
        self.micros += MICROS_PER_REQUEST;
        if size >= PAGE_BYTES || self.requests.is_multiple_of(REQUESTS_PER_TURN) {
            while self.run_housekeeping() {}
        }
        is_found
    }

    fn run_housekeeping(&mut self) -> bool {
        self.pool.update_curve();
        let mut is_unfinished = false;
        for store in &mut self.stores {
            store.set_time(time(self.micros));
            is_unfinished |= store.housekeeping().run_slice(&mut self.counters) != WorkLeft::None;
        }
        self.pool.update_curve();
        is_unfinished
    }
}

impl Cache for Stores {
    fn get(&mut self, id: u64) -> bool {
        self.apply(&Op::Get, id, 0)
    }

    fn set(&mut self, id: u64, size: usize) {
        self.apply(&Op::Write(Write { ttl: Ttl(self.ttl_seconds), ..Write::default() }), id, size);
    }

    fn delete(&mut self, id: u64) {
        self.apply(&Op::Delete(Delete::default()), id, 0);
    }
}
