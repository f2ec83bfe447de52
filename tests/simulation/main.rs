//! Shards and their clients on one thread, under a seeded schedule. See `docs/testing.md`.

mod acks;
mod audit;
mod balance;
mod cases;
#[path = "../support/cluster.rs"]
mod cluster;
mod disk;
mod history;
mod hot_table;
mod ledger;
mod model;
mod order;
mod preemption;
mod replies;
mod requests;
mod scenario;
mod schedule;
#[path = "../support/seeds.rs"]
mod seeds;
mod session;
mod slow_disk;
mod slow_readers;
mod space;
mod tenants;
mod traffic;
mod transfers;

use audit::Totals;

const OPERATIONS_PER_SEED: u64 = 25_000;
const QUICK_OPERATIONS: u64 = 2_000_000;

fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}

#[test]
fn seeded_runs_are_linearizable_ordered_and_accounted_for() {
    let first_seed = setting("SIMULATION_SEED");
    let wanted =
        setting("SIMULATION_OPERATIONS").unwrap_or(if first_seed.is_some() { 1 } else { QUICK_OPERATIONS });
    let (first_seed, mut totals) = (first_seed.unwrap_or(0), Totals::new());
    let run = |seed| schedule::run(seed, OPERATIONS_PER_SEED).into_iter().chain([("seeds".into(), 1)]);
    let runs = seeds::run_each(first_seed..first_seed + wanted.div_ceil(OPERATIONS_PER_SEED), run);
    runs.into_iter().flatten().for_each(|(name, count)| *totals.entry(name).or_default() += count);
    println!("{totals:#?}");
    if wanted >= QUICK_OPERATIONS {
        assert!(totals.values().all(|&count| count > 0), "something was never provoked");
        assert!(totals["HotRead"] > totals["GetHit"] / 10, "the hot tables were hardly used");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..4 {
        assert_eq!(schedule::run(seed, 5_000), schedule::run(seed, 5_000), "seed {seed}");
    }
}
