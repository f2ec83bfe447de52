//! The longest stay in a partition of full size, while its items are replaced.
//!
//! The profiles' partitions are small and young. These have large indexes, and items that have earned a move.

use anyhow::Result;
use fastrand::Rng;

use crate::cluster::{Cluster, SECOND_MICROS};
use crate::full_cache::{self, SHARD_BYTES};
use crate::load::Sizes;
use crate::model::INSTRUCTION;
use crate::tracer::{self, Tracer};

const SHARDS: usize = 2;
pub const VALUE_SIZES: [usize; 5] = [10, 100, 1000, 5000, 70_000];
const COUNTED: usize = 100_000;
const SECONDS: usize = 4;

/// Runs under the tracer. Returns the longest stay, and the system calls in stays for a request.
pub fn play(value: usize, explains: bool) -> Vec<f64> {
    let (mut load, stored) = full_cache::fill(SHARDS, Sizes { value, ..Sizes::SMALL }, SHARD_BYTES);
    // A third of the requests each: new keys, and reads and writes of any that may still be there.
    let mut end = stored;
    let mut pick = |random: &mut Rng| match random.u8(..3) {
        0 => {
            end += 1;
            (end, true)
        }
        kind => (end - random.usize(..stored), kind == 1),
    };
    load.run(stored, 1, Cluster::turn, &mut pick);
    tracer::start(&load.cluster, explains.then_some(0));
    let requests = COUNTED.min(16 * stored);
    let counts = tracer::count(&mut load, |load| {
        for _ in 0..SECONDS {
            load.cluster.advance(SECOND_MICROS);
            load.run(requests / SECONDS, 1, tracer::turn, &mut pick);
        }
    });
    if explains {
        tracer::explain(false);
    }
    vec![counts.longest_stay as f64, counts.calls_in_stays as f64 / requests as f64]
}

/// With only one size, it also names the code of the stay.
pub fn print(value_sizes: &[usize]) -> Result<()> {
    let tracer = Tracer::build()?;
    println!("\n| Value | Longest stay | About, µs | System calls in stays |\n|---|---|---|---|");
    for value in value_sizes {
        let [stay, calls] =
            tracer.run("traced-stays", &[value.to_string(), (value_sizes.len() == 1).to_string()])?;
        println!("| {value} | {stay} | {:.0} | {calls:.4} |", stay * INSTRUCTION / 1e3);
    }
    Ok(())
}
