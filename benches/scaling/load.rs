//! Closed-loop clients for shards that take turns on one thread.

use std::sync::Arc;

use fastrand::Rng;
use shardcached::config::Config;

use crate::cluster::{Client, Cluster};

pub const CONNECTIONS_PER_SHARD: usize = 32;
const VALUE: [u8; 100] = [b'v'; 100];
const HIT_LEN: usize = "VALUE key:0000000 0 100\r\n\r\nEND\r\n".len() + VALUE.len();
const SWEEP_MICROS: u64 = 100;

/// Adds a request, and returns the length of its reply.
pub fn put_request(out: &mut Vec<u8>, key: usize, is_write: bool) -> usize {
    out.extend(if is_write { b"set " } else { b"get " });
    out.extend(key_name(key));
    if is_write {
        [b" 0 0 100\r\n", &VALUE[..]].iter().for_each(|part| out.extend_from_slice(part));
    }
    out.extend(b"\r\n");
    if is_write { "STORED\r\n".len() } else { HIT_LEN }
}

pub fn key_name(key: usize) -> [u8; 11] {
    let mut name = *b"key:0000000";
    name[4..].copy_from_slice(&itoa::Buffer::new().format(10_000_000 + key).as_bytes()[1..]);
    name
}

/// Clients that each send their next requests as soon as the last are answered.
pub struct Load {
    pub cluster: Cluster,
    /// With the bytes that each still waits for.
    clients: Vec<(Client, usize)>,
    pub random: Rng,
    /// The chance that a partition is held by some other thread throughout a turn.
    pub held_share: f64,
    /// A second space after each verb, which only the full grammar takes.
    pub avoids_fast_path: bool,
}

impl Load {
    pub fn new(shards: usize, config: Config, keys: impl Iterator<Item = usize>) -> Self {
        let mut cluster = Cluster::new(Config { memory_bytes: 4 << 30, ..config }, shards, 1);
        cluster.defers_sends = true;
        // Each key is stored through its owner, so that no batch is left over from filling.
        let (hasher, mut sets) = (cluster.shared.pool.hasher(), vec![Vec::new(); shards]);
        keys.for_each(|key| _ = put_request(&mut sets[hasher.shard(hasher.hash(&key_name(key)))], key, true));
        for (shard, sets) in sets.iter().enumerate() {
            let loader = cluster.open(shard);
            cluster.send(loader, sets);
            cluster.shut(loader);
        }
        cluster.run_until_asleep();
        Self {
            cluster,
            clients: Vec::new(),
            random: Rng::with_seed(1),
            held_share: 0.0,
            avoids_fast_path: false,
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
        turn: fn(&mut Cluster, usize) -> bool,
        mut pick: impl FnMut(&mut Rng) -> (usize, bool),
    ) {
        let (mut sent, mut requests) = (0, Vec::new());
        let mut order: Vec<_> = (0..self.cluster.shards()).collect();
        let partitions = Arc::clone(&self.cluster.shared.partitions);
        while sent < keys {
            for (client, awaited) in &mut self.clients {
                let len = self.cluster.replies(*client).len();
                self.cluster.consume(*client, len);
                *awaited = awaited.checked_sub(len).expect("replies of the expected length");
                if *awaited == 0 {
                    requests.clear();
                    for _ in 0..depth {
                        let (key, is_write) = pick(&mut self.random);
                        let start = requests.len();
                        *awaited += put_request(&mut requests, key, is_write);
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
                    let held = (0..order.len())
                        .filter(|_| self.held_share > 0.0 && self.random.f64() < self.held_share);
                    let _guards: Vec<_> =
                        held.map(|number| partitions.get(number).latch().try_enter()).collect();
                    turn(&mut self.cluster, shard);
                }
            }
            self.cluster.advance(SWEEP_MICROS);
        }
    }
}

/// The keys that lie in a partition.
pub fn keys_of(partition: usize, shards: usize) -> impl Iterator<Item = usize> {
    let hasher = shardcached::store::Pool::new(1 << 20, shards, false, 1).hasher();
    (0..).filter(move |&key| hasher.shard(hasher.hash(&key_name(key))) == partition)
}
