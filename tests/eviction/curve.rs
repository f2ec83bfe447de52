//! The miss-ratio curve against what stores with each limit really miss.

use fastrand::Rng;
use shardcached::base::counters::Event;

use crate::cache::{Cache, MIB, Stores};

const LIMIT: usize = 64 * MIB;
const ROUNDS: u64 = 6_000;

/// Mostly among `keys`, the low ones most often.
fn skewed(rng: &mut Rng, keys: f64) -> u64 {
    keys.powf(rng.f64().sqrt()) as u64
}

/// Reads twenty keys at once, and stores those that missed.
fn read_through(stores: &mut Stores, mut next_id: impl FnMut() -> u64, size_of: fn(u64) -> usize) {
    let ids: Vec<_> = (0..20).map(|_| next_id()).collect();
    stores.get_many(ids).into_iter().for_each(|id| stores.set(id, size_of(id)));
}

type Round = fn(&mut Stores, &mut Rng, u64);

fn run(limit: usize, round: Round) -> (Stores, f64) {
    let (mut stores, mut rng) = (Stores::new(limit, 2, 1), Rng::with_seed(1));
    (0..ROUNDS).for_each(|number| round(&mut stores, &mut rng, number));
    let misses = stores.total(Event::GetMiss) as f64;
    let miss_ratio = misses / (misses + stores.total(Event::GetHit) as f64);
    (stores, miss_ratio)
}

#[test]
fn the_curve_foretells_other_limits() {
    let cases: [(&str, Round); 5] = [
        ("mixed sizes", |stores, rng, _| read_through(stores, || skewed(rng, 3e4), |id| 1_600 << (id % 5))),
        ("expiry", |stores, rng, _| {
            stores.ttl_seconds = 1;
            read_through(stores, || skewed(rng, 3e4), |_| 8_200);
            stores.wait(400);
        }),
        ("deletes", |stores, rng, _| {
            read_through(stores, || skewed(rng, 3e4), |_| 8_200);
            (0..5).for_each(|_| stores.delete(skewed(rng, 3e4)));
        }),
        ("hot copies, and a hot key that is never stored", |stores, rng, _| {
            read_through(stores, || skewed(rng, 3e4), |_| 8_200);
            stores.count_hot_reads(20);
            stores.get_many([u64::MAX; 10]);
        }),
        ("each item read once, late", |stores, _, round| {
            for id in 8 * round..8 * (round + 1) {
                stores.set(id, 8_200);
                id.checked_sub(5_500).map(|old| stores.get(old));
            }
        }),
    ];
    for (name, round) in cases {
        let curve = run(LIMIT, round).0.pool.curve();
        for (limit, estimate) in curve.limits.into_iter().zip(curve.miss_ratios.expect(name)) {
            let (_, real) = run(limit, round);
            assert!((estimate - real).abs() <= 0.03, "{name}, {} MiB: {estimate} for {real}", limit / MIB);
        }
    }
}

#[test]
fn the_miniatures_keep_sessions_through_floods() {
    let (stores, miss_ratio) = run(LIMIT, |stores, _, round| {
        if round % 600 < 50 {
            for mut ids in [20 * (round % 600).., 20 * (round % 600)..] {
                read_through(stores, || ids.next().unwrap(), |_| 4_200);
            }
        } else {
            (0..6).for_each(|number| stores.set(round << 20 | number, 100_000));
        }
    });
    // Storing the sessions makes 5% of the reads miss, and so does each of nine floods that takes them.
    assert!(miss_ratio < 0.06, "{miss_ratio}");
    let estimates = stores.pool.curve().miss_ratios.unwrap();
    assert!(estimates.iter().all(|ratio| (0.02..0.15).contains(ratio)), "{estimates:?}");
}

#[test]
fn old_traffic_fades() {
    let (mut stores, mut rng) = (Stores::new(LIMIT, 2, 1), Rng::with_seed(1));
    (0..10_000).for_each(|_| read_through(&mut stores, || rng.u64(..1 << 30), |_| 8_200));
    assert!(stores.pool.curve().miss_ratios.unwrap().iter().all(|&ratio| ratio > 0.97));
    (0..100_000).for_each(|_| read_through(&mut stores, || rng.u64(..1_000), |_| 8_200));
    // Of all reads, 9% have missed.
    let miss_ratios = stores.pool.curve().miss_ratios.unwrap();
    assert!(miss_ratios.iter().all(|&ratio| ratio < 0.04), "{miss_ratios:?}");
}

#[test]
fn a_few_keys_give_no_curve() {
    let (mut stores, mut rng) = (Stores::new(LIMIT, 2, 1), Rng::with_seed(1));
    assert_eq!(stores.pool.curve().miss_ratios, None);
    (0..5_000).for_each(|_| read_through(&mut stores, || rng.u64(..200), |_| 1_000));
    assert_eq!(stores.pool.curve().miss_ratios, None);
}
