//! Looks for workloads on which an exact LRU does better.

use shardcached::base::counters::Event;

use crate::cache::{MIB, Stores};
use crate::lru::Lru;
use crate::workload::{Request, Workload, play};

const LIMIT: usize = 4 * MIB;

/// Our miss ratio less that of an LRU which has as many bytes of items as we held when full.
fn excess_misses(workload: &Workload, seed: u64) -> f64 {
    let mut stores = Stores::new(LIMIT, 1 + seed as usize % 2, seed);
    let (mut misses, mut reads, mut held) = (0.0, 0.0, Vec::new());
    for slice in workload.requests.chunks(1000) {
        let evictions = stores.total(Event::Evicted);
        let slice_reads = slice.iter().filter(|request| matches!(request, Request::Get(..))).count() as f64;
        misses += slice_reads * play(&mut stores, slice, workload.refills);
        reads += slice_reads;
        if stores.total(Event::Evicted) > evictions {
            held.push(stores.holdings().bytes() as usize);
        }
    }
    let bytes = held.iter().sum::<usize>().checked_div(held.len()).unwrap_or(LIMIT);
    assert!(bytes > LIMIT * 7 / 10, "only {bytes} bytes were held: {}", workload.description);
    misses / reads - play(&mut Lru::new(bytes), &workload.requests, workload.refills)
}

#[test]
fn drawn_workloads_hit_within_three_points_of_an_exact_lru() {
    let seeds = std::env::var("EVICTION_SEEDS").map_or(40, |text| text.parse().expect("a number of seeds"));
    let (mut sum, mut failures) = (0.0, 0);
    for seed in 0..seeds {
        let workload = Workload::draw(seed, LIMIT);
        let points = 100.0 * excess_misses(&workload, seed);
        sum += points;
        if points > 3.0 {
            failures += 1;
            println!("{points:.1} points behind LRU: {}", workload.description);
        }
    }
    println!("{:.2} points ahead of LRU on average", -sum / seeds as f64);
    assert_eq!(failures, 0, "of {seeds} workloads");
}
