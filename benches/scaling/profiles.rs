//! Production traffic on many shards: what is shared, and what the model makes of it.

use std::sync::Mutex;
use std::thread;

use anyhow::Result;
use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::base::operation::PAGE_BYTES;

use crate::cluster::{Cluster, SECOND_MICROS};
use crate::full_cache;
use crate::load::{Sizes, busiest_since, partition_requests, requests_in};
use crate::model;
use crate::profile::Profile;
use crate::tracer::{self, Stays, Tracer};
use crate::workloads::Zipf;

const SHARD_COUNTS: [usize; 2] = [64, 192];
const KEYS_MIN: usize = 1_000_000;
/// Requests for each shard: to find the hot keys, then to fill the simulated caches, and then counted.
const WARM_UP: usize = 256;
const TRACED_WARM_UP: usize = 48;
const COUNTED: usize = 160;
/// Sets of new keys after that, in all, so that even a profile that seldom evicts shows how long that takes.
const NEW_KEYS: usize = 6_000;
/// Each run takes up to a GiB.
const RUNS_AT_ONCE_MAX: usize = 8;

/// Runs under the tracer, and returns the fields of a `Row`.
pub fn play(profile: &Profile, shards: usize, explains: bool) -> Vec<f64> {
    let sizes = Sizes { key: profile.key_bytes, value: profile.value_bytes };
    let (mut load, stored) = full_cache::fill(shards, sizes, full_cache::least_room(sizes));
    load.outlast_sampling(shards);
    let keys = KEYS_MIN.max(2 * stored);
    let zipf = Zipf::new(keys as u64, profile.zipf_exponent);
    let pick = |random: &mut Rng| (zipf.sample(random) as usize, random.u32(..100) < profile.write_percent);
    let before = partition_requests(&load.cluster);
    load.run(shards * WARM_UP, 1, Cluster::turn, pick);
    let (busiest, _) = busiest_since(&load.cluster, &before);
    tracer::start(&load.cluster, explains.then_some(busiest));
    load.run(shards * TRACED_WARM_UP, 1, tracer::turn, pick);

    let totals =
        |cluster: &mut Cluster| [Event::Request, Event::Set].map(|event| cluster.total(event) as f64);
    let (before, totals_before) = (partition_requests(&load.cluster), totals(&mut load.cluster));
    let mut groups = 0;
    let turn = |cluster: &mut Cluster, shard| {
        let before = requests_in(cluster, busiest);
        let was_due = tracer::turn(cluster, shard);
        groups += u32::from(requests_in(cluster, busiest) > before);
        was_due
    };
    let counts = tracer::count(&mut load, |load| load.run(shards * COUNTED, 1, turn, pick));
    let [requests, sets] = [0, 1].map(|at| totals(&mut load.cluster)[at] - totals_before[at]);
    let share = busiest_since(&load.cluster, &before).1 as f64 / requests;
    let in_groups = (requests_in(&load.cluster, busiest) - before[busiest]) as f64;
    let group = in_groups / f64::from(groups.max(1));
    let estimate =
        model::shardcached(profile, shards, &counts, requests, if group > 1.5 { in_groups } else { 0.0 });
    if explains {
        let each = |count| count as f64 / requests;
        eprintln!(
            "\n{shards} shards, for a request: {:.1} scattered and {:.1} adjacent lines move, {:.2} atomic \
             operations, {:.3} of them global, {:.4} system calls in stays.\nIn the model the busiest latch is in use {:.0}% \
             of the time, and the busiest line {:.0}%.",
            each(counts.moves.scattered),
            each(counts.moves.adjacent),
            each(counts.atomics),
            each(counts.global_atomics),
            each(counts.calls_in_stays),
            100.0 * estimate.latch_use,
            100.0 * estimate.line_use,
        );
        let Stays { turns, instructions, moves } = counts.partitions[busiest];
        let [instructions, scattered, adjacent] =
            [instructions, moves.scattered, moves.adjacent].map(|sum| sum as f64 / turns as f64);
        eprintln!(
            "A turn that enters the busiest partition runs {instructions:.0} instructions there, and moves \
             {scattered:.1} scattered and {adjacent:.1} adjacent lines. {turns} turns do."
        );
        tracer::explain(true);
    }

    load.cluster.advance(SECOND_MICROS);
    let mut new_keys = keys..;
    let set_new = |_: &mut Rng| (new_keys.next().expect("it has no end"), true);
    let evicting = tracer::count(&mut load, |load| load.run(NEW_KEYS, 1, tracer::turn, set_new));
    if explains && evicting.longest_stay > counts.longest_stay {
        eprint!("With new keys, in a new second. ");
        tracer::explain(false);
    }
    vec![
        share,
        group,
        counts.all.writes as f64 / requests,
        counts.all.reloads as f64 / requests,
        counts.longest_stay.max(evicting.longest_stay) as f64,
        counts.global_atomics as f64 / sets.max(1.0),
        estimate.share,
        model::memcached(profile, shards, zipf.top_share()),
    ]
}

struct Row {
    profile: Profile,
    shards: usize,
    busiest_share: f64,
    group: f64,
    written: f64,
    reloaded: f64,
    longest_stay: f64,
    global_atomics: f64,
    ours: f64,
    memcached: f64,
}

impl Row {
    fn measure(tracer: &Tracer, profile: Profile, shards: usize, explains: bool) -> Result<Self> {
        let arguments = [profile.cluster.to_string(), shards.to_string(), explains.to_string()];
        let [busiest_share, group, written, reloaded, longest_stay, global_atomics, ours, memcached] =
            tracer.run("traced-profile", &arguments)?;
        Ok(Self {
            profile,
            shards,
            busiest_share,
            group,
            written,
            reloaded,
            longest_stay,
            global_atomics,
            ours,
            memcached,
        })
    }

    fn has_large_sets(&self) -> bool {
        self.profile.value_bytes >= PAGE_BYTES
    }

    fn print(&self) {
        let Self { shards, group, written, reloaded, longest_stay, .. } = self;
        let Profile { cluster, value_bytes, write_percent, zipf_exponent, .. } = self.profile;
        let [busiest, ours, memcached] = [self.busiest_share, self.ours, self.memcached].map(|it| 100.0 * it);
        let atomics =
            if self.has_large_sets() { format!("{:.2}", self.global_atomics) } else { String::new() };
        println!(
            "| {cluster} | {value_bytes} | {write_percent}% | {zipf_exponent} | {shards} | {busiest:.1}% | {group:.1} \
             | {written:.1} | {reloaded:.1} | {longest_stay} | {atomics} | {ours:.0}% | {memcached:.0}% |"
        );
    }
}

/// With only one profile, it also names the code behind the counts.
pub fn print(profiles: &[Profile]) -> Result<()> {
    let (tracer, explains) = (Tracer::build()?, profiles.len() == 1);
    let to_run =
        Mutex::new(profiles.iter().flat_map(|&profile| SHARD_COUNTS.map(|shards| (profile, shards))));
    let work = || -> Result<Vec<Row>> {
        let runs = std::iter::from_fn(|| to_run.lock().expect("no thread panics").next());
        runs.map(|(profile, shards)| Row::measure(&tracer, profile, shards, explains)).collect()
    };
    let threads = if explains { 1 } else { thread::available_parallelism()?.get().min(RUNS_AT_ONCE_MAX) };
    let mut rows = Vec::new();
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .try_for_each(|it| it.join().expect("no thread panics").map(|done| rows.extend(done)))
    })?;
    rows.sort_by_key(|row| (row.profile.cluster, row.shards));

    println!(
        "\n| Cluster | Value | Writes | Zipf | Shards | Busiest partition | Group | Lines written | Lines reloaded \
         | Longest stay | Global atomics | Modelled | memcached |\n|{}",
        "---|".repeat(13)
    );
    rows.iter().for_each(Row::print);
    print_summary(&rows);
    Ok(())
}

fn print_summary(rows: &[Row]) {
    println!(
        "\n| Shards | Longest stay | Most global atomics | Modelled, mean | Worst | memcached, mean | Behind memcached |\n|{}",
        "---|".repeat(7)
    );
    for shards in SHARD_COUNTS {
        let rows: Vec<_> = rows.iter().filter(|row| row.shards == shards).collect();
        let mean = |share: fn(&Row) -> f64| {
            100.0 * (rows.iter().map(|row| share(row).ln()).sum::<f64>() / rows.len() as f64).exp()
        };
        let worst = rows.iter().min_by(|a, b| a.ours.total_cmp(&b.ours)).expect("there is a profile");
        let behind = rows.iter().filter(|row| row.ours < row.memcached);
        let behind: Vec<_> =
            behind.map(|row| format!("{} ({:.2})", row.profile.cluster, row.ours / row.memcached)).collect();
        println!(
            "| {shards} | {} | {:.2} | {:.0}% | {:.0}% (cluster {}) | {:.0}% | {} |",
            rows.iter().map(|row| row.longest_stay).fold(0.0, f64::max),
            rows.iter().filter(|row| row.has_large_sets()).map(|row| row.global_atomics).fold(0.0, f64::max),
            mean(|row| row.ours),
            100.0 * worst.ours,
            worst.profile.cluster,
            mean(|row| row.memcached),
            if behind.is_empty() { "none".into() } else { behind.join(", ") },
        );
    }
}
