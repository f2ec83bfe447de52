//! What a shard tells of itself, and the sum of that over shards.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::clients::Ranking;
use super::detail::Detail;
use super::latency::Latency;
use super::tenant_counts::TenantCounts;
use super::usage::Usage;
use crate::base::counters::{Counters, Event};
use crate::base::holdings::Holdings;
use crate::base::tenant::Tenant;

pub struct ShardRow {
    pub number: usize,
    pub connections: usize,
    pub items: usize,
    pub bytes: u64,
    pub activity: Activity,
}

pub struct Activity {
    /// Received from its own clients, each key of a `get` counting as one.
    pub requests: u64,
    /// Those of them that ran in another shard's partition, and those of these that it ran there itself.
    pub forwarded: u64,
    pub visits: u64,
    pub hot_reads: u64,
    /// Run inside its partition, by any thread.
    pub partition_requests: u64,
    /// Run by its thread, in any partition or from a hot table.
    pub operations: u64,
}

impl Activity {
    pub fn of(counters: &Counters) -> Self {
        Self {
            requests: counters.total(Event::Request),
            forwarded: counters.total(Event::Forwarded),
            visits: counters.total(Event::Visit),
            hot_reads: counters.total(Event::HotRead),
            partition_requests: counters.total(Event::PartitionRequest),
            operations: counters.operations(),
        }
    }
}

/// What `stats reset` has taken out of a shard's stats. The metrics go on counting it.
#[derive(Clone, Default)]
pub struct BeforeReset {
    counters: Counters,
    latency: Latency,
}

impl BeforeReset {
    pub fn add(&mut self, counters: &Counters, latency: &Latency) {
        self.counters += counters;
        self.latency += latency;
    }
}

pub struct ConnectionRow {
    pub descriptor: i32,
    pub listener: usize,
    pub peer: Option<SocketAddr>,
    pub user: Option<String>,
    /// `None` until it is known.
    pub tenant: Option<Tenant>,
    pub state: &'static str,
    pub idle_seconds: u64,
}

#[derive(Default)]
pub struct TenantFigures {
    pub counts: TenantCounts,
    pub items: u64,
    pub bytes: u64,
}

#[derive(Default)]
pub struct Report {
    pub counters: Counters,
    pub holdings: Holdings,
    pub latency: Latency,
    /// Only in the report of one shard.
    pub before_reset: Option<Box<BeforeReset>>,
    pub buffered_bytes: usize,
    /// In the order of their numbers.
    pub shards: Vec<ShardRow>,
    pub tenants: BTreeMap<Tenant, TenantFigures>,
    pub connections: Vec<ConnectionRow>,
    pub clients: Ranking,
    pub detail: Detail,
    pub usage: Usage,
    /// A key appears once for each shard that sampled it.
    pub hot_keys: Vec<(Vec<u8>, f64)>,
}

impl Report {
    /// One shard's report as it would be if there had been no `stats reset`.
    pub fn since_start(mut self) -> Self {
        if let Some(earlier) = self.before_reset.take() {
            self.counters += &earlier.counters;
            self.latency += &earlier.latency;
            self.shards.iter_mut().for_each(|row| row.activity = Activity::of(&self.counters));
        }
        self
    }

    pub fn merge(&mut self, other: Self) {
        self.counters += &other.counters;
        self.holdings.merge(other.holdings);
        self.latency += &other.latency;
        self.buffered_bytes += other.buffered_bytes;
        self.shards.extend(other.shards);
        self.shards.sort_by_key(|row| row.number);
        for (tenant, figures) in other.tenants {
            let sum = self.tenants.entry(tenant).or_default();
            sum.counts += &figures.counts;
            sum.items += figures.items;
            sum.bytes += figures.bytes;
        }
        self.connections.extend(other.connections);
        self.clients.merge(other.clients);
        self.detail.merge(other.detail);
        self.usage.merge(&other.usage);
        self.hot_keys.extend(other.hot_keys);
    }
}
