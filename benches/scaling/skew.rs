//! How much of a skewed load reaches the busiest partition.

use fastrand::Rng;
use shardcached::base::counters::{Counters, Event};
use shardcached::config::Config;

use crate::cluster::Cluster;
use crate::load::{CONNECTIONS_PER_SHARD, Load};

const ZIPF_KEYS: usize = 1_000_000;
const ZIPF_EXPONENT: f64 = 1.2;
const ZIPF_REQUESTS_PER_SHARD: usize = 4_000;

/// The busiest partition's share of all requests.
fn busiest_shares(shards: usize, hot_copies: bool, writes_per_thousand: &[u32], zipf: &[f64]) -> Vec<f64> {
    // Threads count what they run, so a partition's requests must all run on its owner's.
    let config = Config { hot_copies, always_forward: true, ..Config::default() };
    let mut load = Load::new(shards, config, 0..ZIPF_KEYS);
    load.connect(shards * CONNECTIONS_PER_SHARD);
    let operations = |cluster: &mut Cluster| -> Vec<u64> {
        let in_partition = |counters: &Counters| counters.operations() - counters.total(Event::HotRead);
        (0..shards).map(|shard| in_partition(cluster.shard(shard).counters())).collect()
    };
    let share = |&writes: &u32| {
        let pick = |random: &mut Rng| {
            let point = random.f64() * zipf[zipf.len() - 1];
            (zipf.partition_point(|&sum| sum < point), random.u32(..1000) < writes)
        };
        let keys = (shards * ZIPF_REQUESTS_PER_SHARD).max(200_000);
        load.run(keys, 1, Cluster::turn, pick);
        let (before, requests) = (operations(&mut load.cluster), load.cluster.total(Event::Request));
        load.run(keys, 1, Cluster::turn, pick);
        let done: Vec<_> =
            operations(&mut load.cluster).iter().zip(before).map(|(after, before)| after - before).collect();
        done.iter().copied().fold(0, u64::max) as f64 / (load.cluster.total(Event::Request) - requests) as f64
    };
    writes_per_thousand.iter().map(share).collect()
}

pub fn print(shard_counts: &[usize]) {
    let weights = (1..=ZIPF_KEYS).map(|rank| (rank as f64).powf(-ZIPF_EXPONENT));
    let zipf: Vec<_> =
        weights.scan(0.0, |sum, weight| Some(std::mem::replace(sum, *sum + weight) + weight)).collect();
    println!(
        "\n| Shards | Even share | No copies | Copies, no writes | Copies, 0.1% writes | Copies, 1% writes |"
    );
    println!("|---|---|---|---|---|---|");
    for &shards in shard_counts {
        let without = busiest_shares(shards, false, &[10], &zipf);
        let shares =
            [vec![1.0 / shards as f64], without, busiest_shares(shards, true, &[0, 1, 10], &zipf)].concat();
        println!(
            "| {shards} |{}",
            shares.iter().map(|share| format!(" {:.1}% |", 100.0 * share)).collect::<String>()
        );
    }
}
