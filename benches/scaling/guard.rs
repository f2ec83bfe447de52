//! Fails if a key takes more instructions than it did, on the paths that have been tuned.

use anyhow::{Result, ensure};
use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::config::Config;

use crate::cluster::Cluster;
use crate::instructions::{counted_turn, under_callgrind};
use crate::load::{Load, Sizes};

const SHARDS: usize = 2;
const KEYS: usize = 4_000;
const REQUESTS: usize = 10_000;
/// The C library's copies and allocations differ a little between hosts.
const TOLERANCE: f64 = 1.05;

struct Case {
    name: &'static str,
    connections: usize,
    in_flight: usize,
    sizes: Sizes,
    write_percent: u32,
    /// For each key, on x86-64 with the pinned compiler. Lower it after a gain.
    instructions: f64,
}

const PIPELINE: Case = Case {
    name: "16 in flight",
    connections: 64,
    in_flight: 16,
    sizes: Sizes::SMALL,
    write_percent: 10,
    instructions: 1176.0,
};
const LARGE: Sizes = Sizes { value: 9_500, ..Sizes::SMALL };

const CASES: [Case; 7] = [
    Case { name: "1 connection", connections: 1, in_flight: 1, instructions: 3350.0, ..PIPELINE },
    Case { name: "1 in flight", in_flight: 1, instructions: 2286.0, ..PIPELINE },
    PIPELINE,
    Case { name: "16 sets in flight", write_percent: 100, instructions: 1410.0, ..PIPELINE },
    Case {
        name: "100 B keys, 16 in flight",
        sizes: Sizes { key: 100, ..Sizes::SMALL },
        instructions: 1430.0,
        ..PIPELINE
    },
    Case {
        name: "9.5 kB gets",
        in_flight: 1,
        sizes: LARGE,
        write_percent: 0,
        instructions: 4089.0,
        ..PIPELINE
    },
    Case {
        name: "9.5 kB sets",
        in_flight: 1,
        sizes: LARGE,
        write_percent: 100,
        instructions: 6916.0,
        ..PIPELINE
    },
];

/// Returns the keys of the counted turns.
pub fn play(case: usize) -> u64 {
    let Case { connections, in_flight, sizes, write_percent, .. } = CASES[case];
    let mut load = Load::empty(SHARDS, Config { memory_bytes: 4 << 30, ..Config::default() }, sizes);
    load.store(0..KEYS);
    load.outlast_sampling(SHARDS);
    load.connect(connections);
    let pick = |random: &mut Rng| (random.usize(..KEYS), random.u32(..100) < write_percent);
    load.run(REQUESTS, in_flight, Cluster::turn, pick);
    let before = load.cluster.total(Event::Request);
    load.run(REQUESTS, in_flight, counted_turn, pick);
    load.cluster.total(Event::Request) - before
}

pub fn check() -> Result<()> {
    println!("| Load | Instructions | Expected |\n|---|---|---|");
    let mut dearer = Vec::new();
    for (number, Case { name, instructions: expected, .. }) in CASES.into_iter().enumerate() {
        let (instructions, keys) = under_callgrind("guarded", &[number])?;
        let each = instructions / keys[0];
        println!("| {name} | {each:.0} | {expected:.0} |");
        dearer.extend((each > expected * TOLERANCE).then_some(name));
    }
    println!();
    ensure!(dearer.is_empty() || !cfg!(target_arch = "x86_64"), "these take more instructions: {dearer:?}");
    Ok(())
}
