//! How much of a skewed load reaches the busiest partition.

use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::config::Config;

use crate::cluster::Cluster;
use crate::load::{CONNECTIONS_PER_SHARD, Load, busiest_since, partition_requests};
use crate::workloads::Zipf;

const ZIPF_KEYS: usize = 1_000_000;
const ZIPF_EXPONENT: f64 = 1.2;
const ZIPF_REQUESTS_PER_SHARD: usize = 4_000;

/// The busiest partition's share of all requests.
fn busiest_shares(shards: usize, config: Config, writes_per_thousand: &[u32], zipf: &Zipf) -> Vec<f64> {
    let mut load = Load::new(shards, config, 0..ZIPF_KEYS);
    load.connect(shards * CONNECTIONS_PER_SHARD);
    let share = |&writes: &u32| {
        let pick = |random: &mut Rng| (zipf.sample(random) as usize, random.u32(..1000) < writes);
        let keys = (shards * ZIPF_REQUESTS_PER_SHARD).max(200_000);
        load.run(keys, 1, Cluster::turn, pick);
        let (before, requests) = (partition_requests(&load.cluster), load.cluster.total(Event::Request));
        load.run(keys, 1, Cluster::turn, pick);
        busiest_since(&load.cluster, &before).1 as f64
            / (load.cluster.total(Event::Request) - requests) as f64
    };
    writes_per_thousand.iter().map(share).collect()
}

pub fn print(shard_counts: &[usize]) {
    let zipf = Zipf::new(ZIPF_KEYS as u64, ZIPF_EXPONENT);
    println!(
        "\n| Shards | Even share | No writes | 0.1% writes | 1% writes | 1%, `--always-forward` | 1%, `--no-hot-copies` |"
    );
    println!("|---|---|---|---|---|---|---|");
    for &shards in shard_counts {
        let shares = [
            vec![1.0 / shards as f64],
            busiest_shares(shards, Config::default(), &[0, 1, 10], &zipf),
            busiest_shares(shards, Config { always_forward: true, ..Config::default() }, &[10], &zipf),
            busiest_shares(shards, Config { hot_copies: false, ..Config::default() }, &[10], &zipf),
        ];
        let cells: String = shares.concat().iter().map(|share| format!(" {:.2}% |", 100.0 * share)).collect();
        println!("| {shards} |{cells}");
    }
}
