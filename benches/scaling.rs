//! What can be counted of many cores without having them: shards take turns on one thread.
//!
//! `docs/many-cores.md` has the figures and the method. Needs valgrind, under which it runs itself
//! to count instructions.

#[path = "../tests/simulation/cluster.rs"]
mod cluster;

use std::process::Command;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::config::Config;

use self::cluster::{Client, Cluster};

const SHARD_COUNTS: [usize; 4] = [2, 8, 64, 192];
const CONNECTIONS_PER_SHARD: usize = 32;
const VALUE: [u8; 100] = [b'v'; 100];
const HIT_LEN: usize = "VALUE key:0000000 0 100\r\n\r\nEND\r\n".len() + VALUE.len();
const SWEEP_MICROS: u64 = 100;

const UNIFORM_KEYS: usize = 20_000;
const ZIPF_KEYS: usize = 1_000_000;
const ZIPF_EXPONENT: f64 = 1.2;
const ZIPF_REQUESTS_PER_SHARD: usize = 4_000;
const IDLE_REQUESTS: usize = 2_000;
/// Hashing and the allocator make that much difference between two runs of equal work.
const IDLE_TOLERANCE: f64 = 1.02;

/// Callgrind counts what runs inside this function.
#[inline(never)]
fn counted_turn(cluster: &mut Cluster, shard: usize) -> bool {
    // Keeps the compiler from making this a tail call.
    std::hint::black_box(cluster.turn(shard))
}

/// Adds a request, and returns the length of its reply.
fn put_request(out: &mut Vec<u8>, key: usize, is_write: bool) -> usize {
    out.extend(if is_write { b"set " } else { b"get " });
    out.extend(key_name(key));
    if is_write {
        [b" 0 0 100\r\n", &VALUE[..]].iter().for_each(|part| out.extend_from_slice(part));
    }
    out.extend(b"\r\n");
    if is_write { "STORED\r\n".len() } else { HIT_LEN }
}

fn key_name(key: usize) -> [u8; 11] {
    let mut name = *b"key:0000000";
    name[4..].copy_from_slice(&itoa::Buffer::new().format(10_000_000 + key).as_bytes()[1..]);
    name
}

/// Clients that each send their next requests as soon as the last are answered.
struct Load {
    cluster: Cluster,
    /// With the bytes that each still waits for.
    clients: Vec<(Client, usize)>,
    random: Rng,
}

impl Load {
    fn new(shards: usize, hot_copies: bool, keys: impl Iterator<Item = usize>) -> Self {
        let mut cluster =
            Cluster::new(Config { memory_bytes: 4 << 30, hot_copies, ..Config::default() }, shards, 1);
        cluster.defers_sends = true;
        // Each key is stored through its owner, which spares the hop.
        let (hasher, mut sets) = (cluster.shared.pool.hasher(), vec![Vec::new(); shards]);
        keys.for_each(|key| _ = put_request(&mut sets[hasher.shard(hasher.hash(&key_name(key)))], key, true));
        for (shard, sets) in sets.iter().enumerate() {
            let loader = cluster.open(shard);
            cluster.send(loader, sets);
            cluster.shut(loader);
        }
        cluster.run_until_asleep();
        Self { cluster, clients: Vec::new(), random: Rng::with_seed(1) }
    }

    fn connect(&mut self, connections: usize) {
        let shards = self.cluster.shards();
        let clients = (0..connections).map(|number| (self.cluster.open(number % shards), 0));
        self.clients = clients.collect();
    }

    /// Sweeps until `keys` requests are sent. In a sweep each shard that is due takes one turn.
    fn run(
        &mut self,
        keys: usize,
        depth: usize,
        turn: fn(&mut Cluster, usize) -> bool,
        mut pick: impl FnMut(&mut Rng) -> (usize, bool),
    ) {
        let (mut sent, mut requests) = (0, Vec::new());
        let mut order: Vec<_> = (0..self.cluster.shards()).collect();
        while sent < keys {
            for (client, awaited) in &mut self.clients {
                let len = self.cluster.replies(*client).len();
                self.cluster.consume(*client, len);
                *awaited = awaited.checked_sub(len).expect("replies of the expected length");
                if *awaited == 0 {
                    requests.clear();
                    for _ in 0..depth {
                        let (key, is_write) = pick(&mut self.random);
                        *awaited += put_request(&mut requests, key, is_write);
                    }
                    self.cluster.send(*client, &requests);
                    sent += depth;
                }
            }
            self.random.shuffle(&mut order);
            for &shard in &order {
                if self.cluster.is_due(shard) {
                    turn(&mut self.cluster, shard);
                }
            }
            self.cluster.advance(SWEEP_MICROS);
        }
    }
}

/// Returns keys, messages and wake-ups.
fn uniform(shards: usize, connections: usize, depth: usize) -> Vec<u64> {
    let mut load = Load::new(shards, true, 0..UNIFORM_KEYS);
    load.connect(connections);
    let keys = (3 * connections * depth).max(if connections == 1 { 5_000 } else { 40_000 });
    let pick = |random: &mut Rng| (random.usize(..UNIFORM_KEYS), random.u32(..10) == 0);
    let counts = |cluster: &mut Cluster| {
        [Event::Request, Event::BatchSent, Event::WakeSent].map(|event| cluster.total(event))
    };
    load.run(keys, depth, Cluster::turn, pick);
    let before = counts(&mut load.cluster);
    load.run(keys, depth, counted_turn, pick);
    counts(&mut load.cluster).iter().zip(before).map(|(after, before)| after - before).collect()
}

/// One client of shard 0 uses keys of shards 0 and 1, and all others are idle. Returns the turns.
fn among_idle(shards: usize) -> Vec<u64> {
    let hasher = &shardcached::store::Pool::new(1 << 20, shards, false, 1).hasher();
    let owned_by =
        |shard| (0..).filter(move |&key| hasher.shard(hasher.hash(&key_name(key))) == shard).take(100);
    let keys: Vec<_> = owned_by(0).chain(owned_by(1)).collect();
    let Load { mut cluster, mut random, .. } = Load::new(shards, false, keys.iter().copied());
    let (client, turns_before, mut request) = (cluster.open(0), cluster.turns, Vec::new());
    for number in 0..IDLE_REQUESTS {
        request.clear();
        let reply_len = put_request(&mut request, keys[random.usize(..keys.len())], number % 10 == 0);
        cluster.send(client, &request);
        while let Some(shard) = (0..2).find(|&shard| cluster.is_due(shard)) {
            counted_turn(&mut cluster, shard);
        }
        assert_eq!(cluster.take_replies(client).len(), reply_len);
    }
    assert!((2..shards).all(|shard| !cluster.is_due(shard)), "an idle shard was woken");
    vec![cluster.turns - turns_before]
}

/// The busiest shard's share of the operations that stores and copies answered.
fn busiest_shares(shards: usize, hot_copies: bool, writes_per_thousand: &[u32], zipf: &[f64]) -> Vec<f64> {
    let mut load = Load::new(shards, hot_copies, 0..ZIPF_KEYS);
    load.connect(shards * CONNECTIONS_PER_SHARD);
    let operations = |cluster: &mut Cluster| -> Vec<u64> {
        (0..shards).map(|shard| cluster.shard(shard).counters().operations()).collect()
    };
    let share = |&writes: &u32| {
        let pick = |random: &mut Rng| {
            let point = random.f64() * zipf[zipf.len() - 1];
            (zipf.partition_point(|&sum| sum < point), random.u32(..1000) < writes)
        };
        let keys = (shards * ZIPF_REQUESTS_PER_SHARD).max(200_000);
        load.run(keys, 1, Cluster::turn, pick);
        let before = operations(&mut load.cluster);
        load.run(keys, 1, Cluster::turn, pick);
        let done: Vec<_> =
            operations(&mut load.cluster).iter().zip(before).map(|(after, before)| after - before).collect();
        done.iter().copied().fold(0, u64::max) as f64 / done.iter().sum::<u64>() as f64
    };
    writes_per_thousand.iter().map(share).collect()
}

/// Runs one case under callgrind, and returns the instructions of its turns and what it printed.
fn under_callgrind(case: &str, sizes: &[usize]) -> Result<(f64, Vec<f64>)> {
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--toggle-collect=*counted_turn*"])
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
    Ok((collected.1.trim().parse()?, printed))
}

fn print_costs() -> Result<()> {
    println!(
        "| Shards | Connections | In flight | Messages per key | Wake-ups per key | Instructions per key |\n|---|---|---|---|---|---|"
    );
    for (per_shard, depth) in [(0, 1), (CONNECTIONS_PER_SHARD, 1), (CONNECTIONS_PER_SHARD, 16)] {
        for shards in SHARD_COUNTS {
            let connections = (shards * per_shard).max(1);
            let (instructions, counts) = under_callgrind("uniform", &[shards, connections, depth])?;
            let [messages, wakes, instructions] =
                [counts[1], counts[2], instructions].map(|count| count / counts[0]);
            println!(
                "| {shards} | {connections} | {depth} | {messages:.3} | {wakes:.4} | {instructions:.0} |"
            );
        }
    }
    Ok(())
}

fn print_idle_costs() -> Result<()> {
    println!("\n| Shards | Idle | Instructions per turn |\n|---|---|---|");
    let mut with_none_idle = None;
    for shards in SHARD_COUNTS {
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

fn print_skew() {
    let weights = (1..=ZIPF_KEYS).map(|rank| (rank as f64).powf(-ZIPF_EXPONENT));
    let zipf: Vec<_> =
        weights.scan(0.0, |sum, weight| Some(std::mem::replace(sum, *sum + weight) + weight)).collect();
    println!(
        "\n| Shards | Even share | No copies | Copies, no writes | Copies, 0.1% writes | Copies, 1% writes |"
    );
    println!("|---|---|---|---|---|---|");
    for shards in SHARD_COUNTS {
        let without = busiest_shares(shards, false, &[10], &zipf);
        let shares =
            [vec![1.0 / shards as f64], without, busiest_shares(shards, true, &[0, 1, 10], &zipf)].concat();
        println!(
            "| {shards} |{}",
            shares.iter().map(|share| format!(" {:.1}% |", 100.0 * share)).collect::<String>()
        );
    }
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let counts = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["uniform", shards, connections, depth] => {
            uniform(shards.parse()?, connections.parse()?, depth.parse()?)
        }
        ["idle", shards] => among_idle(shards.parse()?),
        _ => {
            print_costs()?;
            print_idle_costs()?;
            print_skew();
            return Ok(());
        }
    };
    counts.iter().for_each(|count| println!("{count}"));
    Ok(())
}
