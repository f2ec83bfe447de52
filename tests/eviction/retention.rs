//! What fits is kept, and what is abandoned leaves.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::base::holdings::Queue;

use crate::cache::{Cache, MIB, Stores};
use crate::workload::{Request, play};

pub const LIMIT: usize = 64 * MIB;
pub const OTHER_IDS: u64 = 1 << 40;

pub fn set_all(stores: &mut Stores, ids: Range<u64>, size: usize) {
    ids.for_each(|id| stores.set(id, size));
}

pub fn count_hits(stores: &mut Stores, ids: Range<u64>) -> usize {
    ids.filter(|&id| stores.get(id)).count()
}

/// Skewed reads, which leave probation short.
pub fn favour_protected(stores: &mut Stores, size: usize) {
    let (mut rng, items) = (Rng::with_seed(1), LIMIT / size);
    let read = |_| Request::Get(OTHER_IDS + (20.0 * items as f64).powf(rng.f64().sqrt()) as u64, size);
    play(stores, &(0..8 * items).map(read).collect::<Vec<_>>(), true);
}

/// The miss ratio in the third and fourth turnover, when each item is read once, `delay_bytes` later.
pub fn late_misses(stores: &mut Stores, size: usize, delay_bytes: Range<usize>, refills: bool) -> f64 {
    let (mut rng, mut due) = (Rng::with_seed(2), BTreeMap::<u64, Vec<u64>>::new());
    let mut two_turnovers = |half: u64| {
        let (items, mut requests) = ((2 * LIMIT / size) as u64, Vec::new());
        for id in half * items..(half + 1) * items {
            requests.push(Request::Set(id, size));
            due.entry(id + (rng.usize(delay_bytes.clone()) / size) as u64).or_default().push(id);
            requests.extend(due.remove(&id).into_iter().flatten().map(|id| Request::Get(id, size)));
        }
        play(stores, &requests, refills)
    };
    two_turnovers(0);
    two_turnovers(1)
}

#[test]
fn items_that_are_read_once_and_late_are_kept() {
    const FIXED: Range<usize> = 50 * MIB..50 * MIB + 1;
    const SPREAD: Range<usize> = 0..50 * MIB;
    let cases = [
        (2, 2_000, FIXED, true, false),
        (2, 2_000, SPREAD, false, false),
        (2, 2_000, FIXED, true, true),
        (2, 200_000, FIXED, true, false),
        (2, 200_000, FIXED, true, true),
        (2, 200_000, SPREAD, true, true),
        (2, 1_000_000, FIXED, false, false),
        (2, 1_000_000, SPREAD, true, false),
        (16, 20_000, FIXED, true, false),
    ];
    for (shards, size, delay_bytes, refills, is_warm) in cases {
        let mut stores = Stores::new(LIMIT, shards, 3);
        if is_warm {
            favour_protected(&mut stores, size);
        }
        let misses = late_misses(&mut stores, size, delay_bytes.clone(), refills);
        assert!(misses <= 0.03, "{misses} with {:?}", (shards, size, delay_bytes, refills, is_warm));
    }
}

#[test]
fn favourites_outlast_a_scan_but_leave_when_abandoned() {
    const SIZE: usize = 2_000;
    let turnover = (LIMIT / SIZE) as u64;
    for (favourites, turnovers, kept) in
        [(10_000, 2, 9_500..10_001), (10_000, 6, 0..500), (28_000, 6, 0..1_400)]
    {
        let mut stores = Stores::new(LIMIT, 2, 4);
        set_all(&mut stores, 0..favourites, SIZE);
        (0..3).for_each(|_| _ = count_hits(&mut stores, 0..favourites));
        set_all(&mut stores, OTHER_IDS..OTHER_IDS + turnovers * turnover, SIZE);
        let hits = count_hits(&mut stores, 0..favourites);
        assert!(kept.contains(&hits), "{hits} of {favourites} after {turnovers} turnovers");
    }
}

#[test]
fn a_new_item_that_is_taken_for_a_ghost_leaves_no_sooner_than_others() {
    let mut stores = Stores::new(2 * MIB, 1, 7);
    for first in (0..200_000).step_by(500) {
        set_all(&mut stores, first..first + 500, 100);
        assert_eq!(count_hits(&mut stores, first..first + 500), 500, "from {first}");
    }
}

#[test]
fn the_reported_retention_is_that_of_new_items() {
    let mut stores = Stores::new(4 * MIB, 2, 5);
    set_all(&mut stores, 0..1_000, 1_000);
    // With the reads, each write takes a millisecond.
    for id in OTHER_IDS..OTHER_IDS + 12_000 {
        stores.set(id, 1_000);
        count_hits(&mut stores, id % 10 * 100..id % 10 * 100 + 99);
    }
    let holdings = stores.holdings();
    let kept = count_hits(&mut stores, OTHER_IDS..OTHER_IDS + 12_000);
    assert_eq!(holdings.retention_seconds(), kept as u64 / 1_000);
    assert!(holdings.queues[Queue::Protected as usize].bytes > 900_000);
    assert_eq!(holdings.queues.iter().map(|queue| queue.bytes).sum::<u64>(), holdings.bytes());
}

#[test]
fn a_ghost_counts_once_and_not_after_a_delete() {
    let mut stores = Stores::new(4 * MIB, 1, 6);
    set_all(&mut stores, 0..4_500, 1_000);
    (0..100).for_each(|id| stores.delete(id));
    (0..2).for_each(|_| assert_eq!(count_hits(&mut stores, 0..200), 0));
    let ghost_hits = stores.total(Event::ProbationGhostHit);
    assert!((85..=100).contains(&ghost_hits), "{ghost_hits}");
}
