//! What a shard tells of itself, and the sum of that over shards.

use std::net::SocketAddr;

use super::clients::Ranking;
use super::detail::Detail;
use super::latency::Latency;
use super::usage::Usage;
use crate::base::counters::Counters;
use crate::base::holdings::Holdings;

pub struct ShardRow {
    pub number: usize,
    pub connections: usize,
    pub items: usize,
    pub bytes: u64,
    /// Received from its own clients, each key of a `get` counting as one.
    pub requests: u64,
    /// Those of them that ran in another shard's partition, and those of these that it ran there itself.
    pub forwarded: u64,
    pub visits: u64,
    pub copy_hits: u64,
    /// Run by its thread, in any partition or from its copies.
    pub operations: u64,
}

pub struct ConnectionRow {
    pub descriptor: i32,
    pub listener: usize,
    pub peer: Option<SocketAddr>,
    pub state: &'static str,
    pub idle_seconds: u64,
}

#[derive(Default)]
pub struct Report {
    pub counters: Counters,
    pub holdings: Holdings,
    pub latency: Latency,
    pub buffered_bytes: usize,
    /// In the order of their numbers.
    pub shards: Vec<ShardRow>,
    pub connections: Vec<ConnectionRow>,
    pub clients: Ranking,
    pub detail: Detail,
    pub usage: Usage,
    /// A key appears once for each shard that sampled it.
    pub hot_keys: Vec<(Vec<u8>, f64)>,
}

impl Report {
    pub fn merge(&mut self, other: Self) {
        self.counters += &other.counters;
        self.holdings.merge(other.holdings);
        self.latency += &other.latency;
        self.buffered_bytes += other.buffered_bytes;
        self.shards.extend(other.shards);
        self.shards.sort_by_key(|row| row.number);
        self.connections.extend(other.connections);
        self.clients.merge(other.clients);
        self.detail.merge(other.detail);
        self.usage.merge(&other.usage);
        self.hot_keys.extend(other.hot_keys);
    }
}
