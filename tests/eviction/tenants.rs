//! How tenants share the memory.

use std::ops::Range;

use shardcached::base::counters::Event;
use shardcached::base::tenant::Quota;

use crate::cache::{Cache, ITEM_OVERHEAD_BYTES, MIB, Stores};

const LIMIT: usize = 16 * MIB;
const NO_QUOTA: Quota = Quota { reserved_bytes: 0, max_bytes: None };
/// Shards, and the size of the tenant's values.
const SHAPES: [(usize, usize); 4] = [(1, 100), (4, 100), (4, 1_500), (8, 200_000)];

fn reserving(bytes: usize) -> Quota {
    Quota { reserved_bytes: bytes, max_bytes: None }
}

fn limited_to(bytes: usize) -> Quota {
    Quota { reserved_bytes: 0, max_bytes: Some(bytes) }
}

/// How many items take `bytes`.
fn count(bytes: usize, size: usize) -> u64 {
    (bytes / (ITEM_OVERHEAD_BYTES + size)) as u64
}

fn hits(cache: &mut Stores, ids: Range<u64>) -> u64 {
    ids.filter(|&id| cache.get(id)).count() as u64
}

/// Values that are read some time after they are written, so that they earn their memory.
fn flood(cache: &mut Stores, ids: Range<u64>) {
    for id in ids {
        cache.set(id, 2_000);
        cache.get(id.saturating_sub(200));
    }
}

#[test]
fn unread_items_within_a_reservation_outlast_any_flood() {
    for (shards, size) in SHAPES {
        let mut cache = Stores::with_tenants(LIMIT, shards, true, &[reserving(LIMIT / 2), NO_QUOTA]);
        let own = count(LIMIT * 3 / 8, size);
        (0..own).for_each(|id| cache.of(1).set(id, size));
        flood(cache.of(2), 0..50_000);
        assert_eq!(hits(cache.of(1), 0..own), own, "{shards} shards, {size} bytes");
        let bytes = cache.of(2).totals().bytes as usize;
        assert!(bytes > LIMIT / 2 - LIMIT / 16, "the flood has only {bytes} bytes beside {size}");
    }
}

#[test]
fn a_reservation_holds_the_newest_items_and_those_in_use() {
    for (shards, size) in &SHAPES[..3] {
        let mut cache = Stores::with_tenants(LIMIT, *shards, true, &[reserving(LIMIT / 4), NO_QUOTA]);
        let (held, mut flooded) = (count(LIMIT / 4, *size), 0);
        let favourites = 0..held / 8;
        for id in 0..4 * held {
            cache.of(1).set(id, *size);
            cache.get(id % favourites.end);
            let end = id * 60_000 / (4 * held);
            flood(cache.of(2), std::mem::replace(&mut flooded, end)..end);
        }
        let bytes = cache.of(1).totals().bytes as usize;
        assert!((LIMIT / 5..LIMIT * 3 / 8).contains(&bytes), "{bytes} bytes of {size} each");
        assert_eq!(hits(&mut cache, favourites.clone()), favourites.end, "{shards} shards, {size} bytes");
        assert_eq!(
            hits(&mut cache, 4 * held - held / 2..4 * held),
            held / 2,
            "{shards} shards, {size} bytes"
        );
    }
}

#[test]
fn what_a_tenant_has_reserved_is_lent_until_it_needs_it() {
    let mut cache = Stores::with_tenants(LIMIT, 2, true, &[reserving(LIMIT * 3 / 4), NO_QUOTA]);
    flood(cache.of(2), 0..20_000);
    assert!(cache.totals().bytes as usize > LIMIT * 7 / 8);
    let own = count(LIMIT * 5 / 8, 300);
    for id in 0..own {
        cache.of(1).set(id, 300);
        flood(cache.of(2), 20_000 + id..20_001 + id);
    }
    assert_eq!(hits(cache.of(1), 0..own), own);
}

#[test]
fn reservations_of_all_the_memory_do_not_outgrow_it() {
    let mut cache = Stores::with_tenants(LIMIT, 2, true, &[reserving(LIMIT / 2); 2]);
    (0..600_000).for_each(|id| cache.of(id as u16 % 3).set(id, id as usize % 50));
    assert!(cache.pool.budget.used() <= LIMIT);
    assert!(cache.of(1).totals().bytes as usize > LIMIT / 3);
}

#[test]
fn values_larger_than_a_reservation_do_not_stay_for_its_sake() {
    let mut cache = Stores::with_tenants(LIMIT, 2, true, &[reserving(MIB / 2); 10]);
    (1..=10).for_each(|tenant| cache.of(tenant).set(0, MIB));
    flood(cache.of(0), 0..30_000);
    assert!(cache.totals().bytes as usize > LIMIT * 3 / 4);
}

#[test]
fn a_tenant_at_its_maximum_evicts_its_own_unused_items() {
    for (shards, size) in SHAPES {
        let mut cache = Stores::with_tenants(LIMIT, shards, true, &[limited_to(LIMIT / 4), NO_QUOTA]);
        let (held, mut most) = (count(LIMIT / 4, size), 0);
        let favourites = (held / 8).max(1);
        for id in 0..6 * held {
            cache.of(1).set(id, size);
            cache.get(id % favourites);
            most = most.max(if id % 64 == 0 || size > 4096 { cache.totals().bytes as usize } else { 0 });
            if id % 8 == 0 {
                cache.of(2).set(id, size);
            }
        }
        assert!((LIMIT / 4 * 7 / 8..=LIMIT / 4 + 2 * size).contains(&most), "{most} bytes of {size} each");
        assert_eq!(cache.of(2).totals().removed.evicted, 0);
        assert_eq!(cache.of(1).totals().removed.evicted, cache.total(Event::Evicted));
        if size < 4096 {
            assert_eq!(hits(&mut cache, 0..favourites), favourites, "{shards} shards, {size} bytes");
            assert_eq!(
                hits(&mut cache, 6 * held - held / 8..6 * held),
                held / 8,
                "{shards} shards, {size} bytes"
            );
        }
    }
}

#[test]
fn a_tenant_at_its_maximum_lets_old_favourites_go() {
    let mut cache = Stores::with_tenants(LIMIT, 2, true, &[limited_to(LIMIT / 4)]);
    let held = count(LIMIT / 4 * 7 / 8, 300);
    (0..held).for_each(|id| cache.of(1).set(id, 300));
    assert_eq!(hits(&mut cache, 0..held), held);
    let new = held..held + held / 2;
    let misses =
        |cache: &mut Stores| new.clone().filter(|&id| !cache.get(id) && (cache.set(id, 300), true).1).count();
    assert_eq!((0..6).map(|_| misses(&mut cache)).last(), Some(0));
}

#[test]
fn without_evictions_a_reservation_is_held_free_and_a_maximum_refuses() {
    let mut cache =
        Stores::with_tenants(LIMIT, 2, false, &[reserving(LIMIT / 2), limited_to(LIMIT / 8), NO_QUOTA]);
    for tenant in [2, 3] {
        (0..40_000).for_each(|id| cache.of(tenant).set(id, 500));
    }
    assert!((LIMIT / 9..=LIMIT / 8).contains(&(cache.of(2).totals().bytes as usize)));
    assert!(cache.of(3).totals().bytes as usize > LIMIT / 7);
    let own = count(LIMIT / 2 * 15 / 16, 500);
    (0..own).for_each(|id| cache.of(1).set(id, 500));
    assert_eq!((hits(&mut cache, 0..own), cache.total(Event::Evicted)), (own, 0));
}

#[test]
fn a_flush_frees_memory_before_any_other_tenant_loses_an_item() {
    let mut cache = Stores::with_tenants(LIMIT, 2, true, &[NO_QUOTA; 2]);
    let each = count(LIMIT * 3 / 8, 200);
    (0..2 * each).for_each(|id| cache.of(1 + id as u16 % 2).set(id / 2, 200));
    cache.of(1).flush();
    assert_eq!((hits(&mut cache, 0..100), cache.totals().items), (0, 0));
    (each..2 * each).for_each(|id| cache.of(2).set(id, 200));
    assert_eq!(hits(&mut cache, 0..2 * each), 2 * each);
}

#[test]
fn a_tenant_that_flushes_all_the_time_does_not_have_the_others_swept() {
    let mut cache = Stores::with_tenants(LIMIT, 1, true, &[NO_QUOTA; 2]);
    (0..50_000).for_each(|id| cache.of(2).set(id, 200));
    for id in 0..1_000 {
        (0..16).for_each(|_| cache.of(1).set(id, 200));
        cache.flush();
    }
    let checked = cache.total(Event::SweepChecked);
    assert!(checked < 1_000 * 300, "{checked}");
}

#[test]
fn many_tenants_hold_nearly_as_much_as_one() {
    let items = |mut cache: Stores, tenants: u64| {
        for id in 0..400_000 {
            cache.tenant =
                (tenants > 0).then(|| shardcached::base::tenant::Tenant(1 + (id % tenants) as u16));
            cache.set(id, 100);
        }
        cache.holdings().items()
    };
    let one = items(Stores::new(2 * LIMIT, 8, 1), 0);
    let many = items(Stores::with_tenants(2 * LIMIT, 8, true, &[reserving(LIMIT / 256); 256]), 256);
    assert!(many * 100 >= one * 95, "{many} of {one}");
}
