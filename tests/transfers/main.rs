//! Two and three servers on one thread, which save, hand over and follow under a seeded schedule.
//!
//! `SIMULATION_SEED` replays one run, and `SIMULATION_SEEDS` says how many to make. `RUST_LOG=info` shows
//! what happens.

mod checker;
#[path = "../support/cluster.rs"]
mod cluster;
mod network;
mod process;
#[path = "../support/seeds.rs"]
mod seeds;
mod world;

use std::collections::BTreeMap;

use world::{Planted, World};

const QUICK_SEEDS: u64 = 60;

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().expect("a number"))
}

#[test]
fn no_server_returns_an_old_value_or_loses_an_item_silently() {
    let first = setting("SIMULATION_SEED");
    let count = setting("SIMULATION_SEEDS").unwrap_or(if first.is_some() { 1 } else { QUICK_SEEDS });
    _ = env_logger::builder().is_test(true).format_timestamp(None).format_target(false).try_init();
    let (mut totals, mut faults) = (BTreeMap::<_, u64>::new(), Vec::new());
    let first = first.unwrap_or(0);
    for (seed, outcome) in
        seeds::run_each(first..first + count, |seed| (seed, World::run(seed, Planted::Nothing)))
    {
        let counts = outcome.map_err(|fault| faults.push(format!("seed {seed}: {fault}")));
        counts.into_iter().flatten().for_each(|(name, count)| *totals.entry(name).or_default() += count);
    }
    println!("{totals:#?}");
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(count < QUICK_SEEDS || totals.len() == world::COUNTED, "something was never provoked");
}

/// In these, a server that fills from its standby crashes before it sees that the two follow each other.
#[test]
fn the_mark_of_a_crashed_server_does_not_keep_the_next_one_out() {
    [280, 793].into_iter().for_each(|seed| _ = World::run(seed, Planted::Nothing).unwrap());
}

#[test]
fn a_seed_replays_exactly() {
    (0..2)
        .for_each(|seed| assert_eq!(World::run(seed, Planted::Nothing), World::run(seed, Planted::Nothing)));
}

#[test]
fn planted_faults_are_caught() {
    for (planted, words) in
        [(Planted::StopLeavesFollowers, "an old value"), (Planted::BatchIsDropped, "has lost")]
    {
        let is_caught = |seed| World::run(seed, planted).is_err_and(|fault| fault.contains(words));
        assert!((0..QUICK_SEEDS).any(is_caught), "{planted:?}");
    }
}
