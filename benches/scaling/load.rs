//! Closed-loop clients for shards that take turns on one thread.

use std::sync::Arc;

use fastrand::Rng;
use shardcached::config::Config;
use shardcached::store::Pool;

use crate::cluster::{Client, Cluster};

pub const CONNECTIONS_PER_SHARD: usize = 32;
const MISS: &[u8] = b"END\r\n";
const KEY_DIGITS: usize = 8;

/// The lengths of every key and value of a load.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub key: usize,
    pub value: usize,
}

impl Sizes {
    pub const SMALL: Self = Self { key: 11, value: 100 };

    /// Adds a request, and returns the length of its reply, if that is no miss.
    pub fn put_request(self, out: &mut Vec<u8>, key: usize, is_write: bool) -> usize {
        let mut digits = itoa::Buffer::new();
        let length = digits.format(self.value);
        out.extend(if is_write { b"set " } else { b"get " });
        self.put_key(out, key);
        if is_write {
            [" 0 0 ", length, "\r\n"].iter().for_each(|part| out.extend(part.as_bytes()));
            out.resize(out.len() + self.value, b'v');
        }
        out.extend(b"\r\n");
        let hit_len = "VALUE  0 \r\n\r\nEND\r\n".len() + self.key + length.len() + self.value;
        if is_write { "STORED\r\n".len() } else { hit_len }
    }

    fn put_key(self, out: &mut Vec<u8>, key: usize) {
        out.resize(out.len() + self.key - KEY_DIGITS, b'k');
        out.extend(&itoa::Buffer::new().format(10usize.pow(KEY_DIGITS as u32) + key).as_bytes()[1..]);
    }

    /// Gives the partition of a key.
    fn locator(self, pool: &Pool) -> impl FnMut(usize) -> usize + use<> {
        let (hasher, mut name) = (pool.hasher(), Vec::new());
        move |key| {
            name.clear();
            self.put_key(&mut name, key);
            hasher.partition(hasher.hash(&name))
        }
    }
}

/// Clients that each send their next requests as soon as the last are answered.
pub struct Load {
    pub cluster: Cluster,
    sizes: Sizes,
    /// One for each shard.
    loaders: Vec<Client>,
    /// With the bytes that each still waits for.
    clients: Vec<(Client, usize)>,
    pub random: Rng,
    /// The chance that a partition is held by some other thread throughout a turn.
    pub held_share: f64,
    /// A second space after each verb, which only the full grammar takes.
    pub avoids_fast_path: bool,
    /// Only with one request in flight.
    pub may_miss: bool,
    pub sweep_micros: u64,
}

impl Load {
    /// Small items, with room for all.
    pub fn new(shards: usize, config: Config, keys: impl Iterator<Item = usize>) -> Self {
        let mut load = Self::empty(shards, Config { memory_bytes: 4 << 30, ..config }, Sizes::SMALL);
        load.store(keys);
        load
    }

    pub fn empty(shards: usize, config: Config, sizes: Sizes) -> Self {
        let mut cluster = Cluster::new(config, shards, 1);
        cluster.defers_sends = true;
        Self {
            loaders: (0..shards).map(|shard| cluster.open(shard)).collect(),
            cluster,
            sizes,
            clients: Vec::new(),
            random: Rng::with_seed(1),
            held_share: 0.0,
            avoids_fast_path: false,
            may_miss: false,
            sweep_micros: 100,
        }
    }

    /// Each key is stored through its owner, so that no batch is left over.
    pub fn store(&mut self, keys: impl Iterator<Item = usize>) {
        let (mut partition_of, mut set) = (self.sizes.locator(&self.cluster.shared.pool), Vec::new());
        let mut awaited = 0;
        for key in keys {
            set.clear();
            awaited += self.sizes.put_request(&mut set, key, true);
            self.cluster.send(self.loaders[partition_of(key)], &set);
        }
        while awaited > 0 {
            self.cluster.run_until_asleep();
            self.cluster.advance(self.sweep_micros);
            for &loader in &self.loaders {
                let replies = self.cluster.take_replies(loader);
                assert!(!replies.contains(&b' '), "{}", replies.escape_ascii());
                awaited -= replies.len();
            }
        }
    }

    /// A shard samples each of its first reads, for hot keys and prefixes, and later next to none.
    pub fn outlast_sampling(&mut self, shards: usize) {
        const SAMPLED_REQUESTS: usize = 4_096;
        let misses: String = (0..SAMPLED_REQUESTS).map(|number| format!("get absent:{number}\r\n")).collect();
        for shard in 0..shards {
            let client = self.cluster.open(shard);
            self.cluster.ask(client, misses.as_bytes());
        }
    }

    pub fn connect(&mut self, connections: usize) {
        let shards = self.cluster.shards();
        let clients = (0..connections).map(|number| (self.cluster.open(number % shards), 0));
        self.clients = clients.collect();
    }

    /// Sweeps until `keys` requests are sent. In a sweep each shard that is due takes one turn.
    pub fn run(
        &mut self,
        keys: usize,
        depth: usize,
        mut turn: impl FnMut(&mut Cluster, usize) -> bool,
        mut pick: impl FnMut(&mut Rng) -> (usize, bool),
    ) {
        let (mut sent, mut requests) = (0, Vec::new());
        let mut order: Vec<_> = (0..self.cluster.shards()).collect();
        let partitions = Arc::clone(&self.cluster.shared.partitions);
        while sent < keys {
            for (client, awaited) in &mut self.clients {
                let len = self.cluster.replies(*client).len();
                if self.may_miss && self.cluster.replies(*client) == MISS {
                    *awaited = len;
                }
                self.cluster.consume(*client, len);
                *awaited = awaited.checked_sub(len).expect("replies of the expected length");
                if *awaited == 0 {
                    requests.clear();
                    for _ in 0..depth {
                        let (key, is_write) = pick(&mut self.random);
                        let start = requests.len();
                        *awaited += self.sizes.put_request(&mut requests, key, is_write);
                        if self.avoids_fast_path {
                            requests.insert(start + "get".len(), b' ');
                        }
                    }
                    self.cluster.send(*client, &requests);
                    sent += depth;
                }
            }
            self.random.shuffle(&mut order);
            for &shard in &order {
                if self.cluster.is_due(shard) {
                    let candidates = if self.held_share > 0.0 { order.len() } else { 0 };
                    let held = (0..candidates).filter(|_| self.random.f64() < self.held_share);
                    let _guards: Vec<_> =
                        held.map(|number| partitions.get(number).latch().try_enter()).collect();
                    turn(&mut self.cluster, shard);
                }
            }
            self.cluster.advance(self.sweep_micros);
        }
    }
}

/// By partition, the requests that have run inside it.
pub fn partition_requests(cluster: &Cluster) -> Vec<u64> {
    (0..cluster.shards()).map(|number| requests_in(cluster, number)).collect()
}

pub fn requests_in(cluster: &Cluster, partition: usize) -> u64 {
    cluster.shared.partitions.get(partition).requests()
}

/// The partition that has run the most requests since `before`, and how many.
pub fn busiest_since(cluster: &Cluster, before: &[u64]) -> (usize, u64) {
    let since = partition_requests(cluster).into_iter().zip(before).map(|(after, before)| after - before);
    since.enumerate().max_by_key(|&(_, requests)| requests).expect("there is a partition")
}

/// The keys that lie in a partition.
pub fn keys_of(partition: usize, shards: usize) -> impl Iterator<Item = usize> {
    let mut partition_of = Sizes::SMALL.locator(&Pool::new(1 << 20, shards, false, 1));
    (0..).filter(move |&key| partition_of(key) == partition)
}
