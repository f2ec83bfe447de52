//! What a shard tells of itself, and the sum of that over shards.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use super::counters::{CLASSES, Census, Counters};
use super::latency::Latency;
use super::prefixes::Prefixes;

/// What a store holds now.
#[derive(Clone, Default)]
pub struct Holdings {
    pub census: [Census; CLASSES],
    pub sizes: BTreeMap<u32, u64>,
    pub index_bytes: u64,
    pub segment_bytes: u64,
    pub garbage_bytes: u64,
    /// How long the oldest segment has stood in its queue.
    pub oldest_seconds: u64,
}

impl Holdings {
    pub fn items(&self) -> u64 {
        self.census.iter().map(|class| class.items).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.census.iter().map(|class| class.bytes).sum()
    }

    fn merge(&mut self, other: Self) {
        for (sum, class) in self.census.iter_mut().zip(other.census) {
            sum.items += class.items;
            sum.bytes += class.bytes;
            sum.evicted_idle_seconds = sum.evicted_idle_seconds.max(class.evicted_idle_seconds);
        }
        for (size, count) in other.sizes {
            *self.sizes.entry(size).or_default() += count;
        }
        self.index_bytes += other.index_bytes;
        self.segment_bytes += other.segment_bytes;
        self.garbage_bytes += other.garbage_bytes;
        self.oldest_seconds = self.oldest_seconds.max(other.oldest_seconds);
    }
}

pub struct ShardRow {
    pub number: usize,
    pub connections: usize,
    pub items: usize,
    pub bytes: u64,
    /// Received from its own clients, each key of a `get` counting as one.
    pub requests: u64,
    /// Those of them that it sent to another shard.
    pub forwarded: u64,
    pub copy_hits: u64,
    /// Answered from its store or its copies, for any shard's clients.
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
    pub prefixes: Prefixes,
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
        self.prefixes.merge(other.prefixes);
        self.hot_keys.extend(other.hot_keys);
    }
}
