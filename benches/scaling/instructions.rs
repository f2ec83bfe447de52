//! Instructions, batches and wake-ups for each key, and the cost of idle shards.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::config::Config;

use crate::cluster::Cluster;
use crate::load::{CONNECTIONS_PER_SHARD, Load, Sizes, keys_of};

const UNIFORM_KEYS: usize = 20_000;
const IDLE_REQUESTS: usize = 2_000;
/// Hashing and the allocator make that much difference between two runs of equal work.
const IDLE_TOLERANCE: f64 = 1.02;

/// Callgrind counts what runs inside this function.
#[inline(never)]
pub fn counted_turn(cluster: &mut Cluster, shard: usize) -> bool {
    // Keeps the compiler from making this a tail call.
    std::hint::black_box(cluster.turn(shard))
}

/// Returns keys, rounds that found a partition taken, batches and wake-ups.
pub fn uniform(
    shards: usize,
    connections: usize,
    depth: usize,
    held_percent: usize,
    avoids_fast_path: bool,
) -> Vec<u64> {
    let mut load = Load::new(shards, Config::default(), 0..UNIFORM_KEYS);
    load.outlast_sampling(shards.min(connections));
    load.connect(connections);
    load.avoids_fast_path = avoids_fast_path;
    load.held_share = held_percent as f64 / 100.0;
    let keys = (2 * connections * depth).max(if connections == 1 { 5_000 } else { 20_000 });
    let pick = |random: &mut Rng| (random.usize(..UNIFORM_KEYS), random.u32(..10) == 0);
    let counts = |cluster: &mut Cluster| {
        [Event::Request, Event::PartitionTaken, Event::BatchSent, Event::WakeSent]
            .map(|event| cluster.total(event))
    };
    load.run(keys, depth, Cluster::turn, pick);
    let before = counts(&mut load.cluster);
    load.run(keys, depth, counted_turn, pick);
    counts(&mut load.cluster).iter().zip(before).map(|(after, before)| after - before).collect()
}

/// One client of shard 0 uses keys of shards 0 and 1, and all others are idle. Returns the turns.
pub fn among_idle(shards: usize) -> Vec<u64> {
    let keys: Vec<_> = keys_of(0, shards).take(100).chain(keys_of(1, shards).take(100)).collect();
    let config = Config { hot_copies: false, ..Config::default() };
    let Load { mut cluster, mut random, .. } = Load::new(shards, config, keys.iter().copied());
    let (client, turns_before, mut request) = (cluster.open(0), cluster.turns, Vec::new());
    for number in 0..IDLE_REQUESTS {
        request.clear();
        let reply_len =
            Sizes::SMALL.put_request(&mut request, keys[random.usize(..keys.len())], number % 10 == 0);
        cluster.send(client, &request);
        while let Some(shard) = (0..2).find(|&shard| cluster.is_due(shard)) {
            counted_turn(&mut cluster, shard);
        }
        assert_eq!(cluster.take_replies(client).len(), reply_len);
    }
    assert!((2..shards).all(|shard| !cluster.is_due(shard)), "an idle shard was woken");
    vec![cluster.turns - turns_before]
}

/// Runs one case under callgrind, and returns the instructions of its turns and what it printed.
pub fn under_callgrind(case: &str, sizes: &[usize]) -> Result<(f64, Vec<f64>)> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--toggle-collect=*counted_turn*"])
        // A copy by `rep movsb` would count as one instruction for each byte.
        .env("GLIBC_TUNABLES", "glibc.cpu.x86_rep_movsb_threshold=0x1000000")
        .arg(std::env::current_exe()?)
        .arg(case)
        .args(sizes.iter().map(usize::to_string))
        .output()
        .context("running valgrind")?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{case} {sizes:?} failed:\n{log}");
    let collected =
        log.lines().find_map(|line| line.split_once("Collected : ")).context("no count from callgrind")?;
    let printed = String::from_utf8(output.stdout)?.lines().map(str::parse).collect::<Result<_, _>>()?;
    let instructions = collected.1.trim().parse()?;
    ensure!(instructions > 0.0, "the linker has dropped the symbols: set CARGO_PROFILE_BENCH_STRIP=none");
    Ok((instructions, printed))
}

pub fn print_costs(shard_counts: &[usize]) -> Result<()> {
    println!("| Shards | Connections | In flight | Held | Found taken | Batches | Wake-ups | Instructions |");
    println!("|---|---|---|---|---|---|---|---|");
    // The share is about that of a shard's time which it spends in partitions under such a load.
    for (per_shard, depth, held) in [
        (0, 1, 0),
        (CONNECTIONS_PER_SHARD, 1, 3),
        (CONNECTIONS_PER_SHARD, 16, 0),
        (CONNECTIONS_PER_SHARD, 16, 15),
    ] {
        for &shards in shard_counts {
            let connections = (shards * per_shard).max(1);
            let (instructions, counts) = under_callgrind("uniform", &[shards, connections, depth, held])?;
            let [taken, batches, wakes, instructions] =
                [counts[1], counts[2], counts[3], instructions].map(|count| count / counts[0]);
            println!(
                "| {shards} | {connections} | {depth} | {held}% | {taken:.3} | {batches:.3} | {wakes:.4} | {instructions:.0} |"
            );
        }
    }
    Ok(())
}

pub fn print_grammar_costs() -> Result<()> {
    println!("\n| In flight | Fast path | Full grammar |\n|---|---|---|");
    for depth in [1, 16] {
        let [fast, full] = ["uniform", "unusual"].map(|case| {
            under_callgrind(case, &[2, 2 * CONNECTIONS_PER_SHARD, depth, 0])
                .map(|(instructions, counts)| instructions / counts[0])
        });
        println!("| {depth} | {:.0} | {:.0} |", fast?, full?);
    }
    Ok(())
}

pub fn print_idle_costs(shard_counts: &[usize]) -> Result<()> {
    println!("\n| Shards | Idle | Instructions per turn |\n|---|---|---|");
    let mut with_none_idle = None;
    for &shards in shard_counts {
        let (instructions, turns) = under_callgrind("idle", &[shards])?;
        let cost = instructions / turns[0];
        println!("| {shards} | {} | {cost:.0} |", shards - 2);
        ensure!(
            cost <= *with_none_idle.get_or_insert(cost) * IDLE_TOLERANCE,
            "idle shards make a turn cost more"
        );
    }
    Ok(())
}
