//! What each kind of request shares with other shards, in a full cache.

use anyhow::Result;
use fastrand::Rng;
use shardcached::base::counters::Event;

use crate::cluster::Cluster;
use crate::full_cache;
use crate::load::Sizes;
use crate::tracer::{self, Tracer};

const SHARDS: usize = 64;
const COUNTED: usize = 30_000;
/// Few enough that most have been used lately, and too many for any to be hot.
const PRESENT_KEYS: usize = 10_000;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    HotGet,
    Get,
    Overwrite,
    NewKey,
}

const CASES: [(&str, Kind, usize); 7] = [
    ("`get` of one hot key", Kind::HotGet, 100),
    ("`get` that hits", Kind::Get, 100),
    ("`set` over a value", Kind::Overwrite, 100),
    ("`set` of a new key", Kind::NewKey, 100),
    ("`set` of a new key", Kind::NewKey, 4000),
    ("`set` of a new key", Kind::NewKey, 4266),
    ("`set` over a value", Kind::Overwrite, 4266),
];

/// Runs under the tracer, and returns the columns of a case.
pub fn play(case: usize) -> Vec<f64> {
    let (_, kind, value) = CASES[case];
    let sizes = Sizes { value, ..Sizes::SMALL };
    let (mut load, mut newest) = full_cache::fill(SHARDS, sizes, full_cache::least_room(sizes));
    let mut pick = |random: &mut Rng| match kind {
        Kind::HotGet => (0, false),
        Kind::Get | Kind::Overwrite => (random.usize(..PRESENT_KEYS), kind == Kind::Overwrite),
        Kind::NewKey => {
            newest += 1;
            (newest, true)
        }
    };
    load.run(COUNTED, 1, Cluster::turn, &mut pick);
    tracer::start(&load.cluster, None);
    load.run(COUNTED, 1, tracer::turn, &mut pick);
    let before = load.cluster.total(Event::Request);
    let counts = tracer::count(&mut load, |load| load.run(COUNTED, 1, tracer::turn, pick));
    let requests = (load.cluster.total(Event::Request) - before) as f64;
    let sums = [counts.all.writes, counts.all.reloads, counts.atomics, counts.global_atomics];
    sums.map(|sum| sum as f64 / requests).into()
}

pub fn print() -> Result<()> {
    let tracer = Tracer::build()?;
    println!("\n| Request | Value | Lines written | Lines reloaded | Atomic operations | On global lines |");
    println!("|---|---|---|---|---|---|");
    for (case, (name, _, value)) in CASES.iter().enumerate() {
        let [written, reloaded, atomics, global] = tracer.run("traced-lines", &[case.to_string()])?;
        println!("| {name} | {value} | {written:.2} | {reloaded:.2} | {atomics:.2} | {global:.2} |");
    }
    Ok(())
}
