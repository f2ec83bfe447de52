//! Estimates throughput on many cores from what the tracer has counted. Times are in ns.
//!
//! It is the highest rate at which the cores suffice, with M/D/1 waiting at the latches, and at which no
//! latch and no single line is busy more than all of the time. Each connection has one request in flight.

use crate::profile::Profile;
use crate::tracer::{Counts, Moves, RELOADS_PER_WRITE, Stays};

/// Assumed: a line from another core.
const LINE: f64 = 90.0;
/// Assumed: the lines of a copy that are under way at once.
const LINES_IN_FLIGHT: f64 = 10.0;
/// Assumed: a contended latch or mutex passes to the next thread.
const HANDOFF: f64 = 3.0 * LINE;
/// Assumed: a line is busy this long for each shard that reloads it.
const RELOAD: f64 = LINE / RELOADS_PER_WRITE as f64;
/// Assumed: memcached's work under a lock.
const LOCKED_WORK: f64 = 30.0;
/// Measured on one core: the kernel's part of a round, each server's own part of a key, and a byte.
const KERNEL: f64 = 4500.0;
const USER: f64 = 400.0;
const MEMCACHED_USER: f64 = 800.0;
const BYTE: f64 = 0.3;
/// `USER` over the 1,200 instructions of a pipelined key.
pub const INSTRUCTION: f64 = 1.0 / 3.0;
/// Measured: how long a shard tries for a latch.
const SPIN: f64 = 1500.0;
/// Setting a request aside to join a group, at some 500 instructions.
const PARK: f64 = 150.0;

fn cost(moves: Moves) -> f64 {
    LINE * (moves.scattered as f64 + moves.adjacent as f64 / LINES_IN_FLIGHT)
}

/// A request on one core. Linear scaling is the number of cores over this.
fn base(profile: &Profile) -> f64 {
    KERNEL + USER + BYTE * (profile.key_bytes + profile.value_bytes) as f64
}

/// Shares of linear scaling.
pub struct Estimate {
    pub share: f64,
    /// How much of the time the busiest latch and the busiest line are then in use.
    pub latch_use: f64,
    pub line_use: f64,
}

/// A turn's requests for one partition count as one visit. `grouped` of the `requests` are set aside for that.
pub fn shardcached(
    profile: &Profile,
    cores: usize,
    counts: &Counts,
    requests: f64,
    grouped: f64,
) -> Estimate {
    let held = |stays: &Stays| {
        stays.turns as f64 * HANDOFF + stays.instructions as f64 * INSTRUCTION + cost(stays.moves)
    };
    let partitions = counts.partitions.iter().filter(|stays| stays.turns > 0);
    let latch = partitions.clone().map(held).fold(0.0, f64::max) / requests;
    let line =
        (counts.busiest_line.writes as f64 * LINE + counts.busiest_line.reloads as f64 * RELOAD) / requests;
    let cpu = |rate: f64| {
        let waiting = partitions.clone().map(|stays| {
            let (usage, visits) = (rate * held(stays) / requests, stays.turns as f64);
            visits * SPIN.min(usage / (2.0 * (1.0 - usage).max(1e-9)) * held(stays) / visits)
        });
        base(profile) + (cost(counts.moves) + grouped * PARK + waiting.sum::<f64>()) / requests
    };
    let linear = cores as f64 / base(profile);
    let (mut low, mut high) = (0.0, linear);
    for _ in 0..30 {
        let rate = f64::midpoint(low, high);
        let is_feasible = rate * latch.max(line) <= 1.0 && rate * cpu(rate) <= cores as f64;
        *(if is_feasible { &mut low } else { &mut high }) = rate;
    }
    Estimate { share: low / linear, latch_use: low * latch, line_use: low * line }
}

/// Its share of our linear scaling, when the hottest key has `top_share` of the requests.
///
/// memcached takes the item's lock twice for a request, and its global locks twice for a set, five of them
/// inside the item's.
pub fn memcached(profile: &Profile, cores: usize, top_share: f64) -> f64 {
    let (lock, writes) = (HANDOFF + LOCKED_WORK, f64::from(profile.write_percent) / 100.0);
    let item_lock = top_share * (2.0 * lock + writes * 5.0 * 2.0 * LINE);
    let global_lock = writes * 2.0 * lock;
    let cpu = base(profile) + MEMCACHED_USER - USER + (2.0 + 14.0 * writes) * LINE;
    (cores as f64 / cpu).min(1.0 / item_lock.max(global_lock)) / (cores as f64 / base(profile))
}
