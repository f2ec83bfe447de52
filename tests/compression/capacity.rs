//! When it starts, how much more it holds, and what it leaves alone.

use shardcached::config::Config;

use crate::support::records::RecordKind::{self, *};
use crate::{Cache, LIMIT_BYTES, key};

#[test]
fn a_full_cache_holds_more_of_each_kind_and_of_a_mix_within_its_limit() {
    type Kinds = fn(usize) -> RecordKind;
    let cases: [(&str, usize, Kinds, f64); 5] = [
        ("profiles", 120_000, |_| Profile, 2.0),
        ("pages", 4_000, |_| Page, 2.5),
        ("mixed", 60_000, |number| if number % 40 == 0 { Page } else { [Profile, Order][number % 2] }, 2.0),
        ("changed", 220_000, |number| if number < 100_000 { Profile } else { Order }, 2.0),
        ("after noise", 180_000, |number| if number < 60_000 { Noise } else { Order }, 2.0),
    ];
    for (name, count, kind, least_gain) in cases {
        let [mut cache, mut plain] = [Cache::new(Config::default()), Cache::plain()];
        [&mut cache, &mut plain].into_iter().for_each(|cache| cache.fill(0..count, kind));
        let gain = cache.stat("curr_items") as f64 / plain.stat("curr_items") as f64;
        println!("{name}: {gain:.2}");
        assert!(gain >= least_gain && cache.stat("evictions") > 0, "{name}: {gain}");
        assert!(cache.stat("memory_used_bytes") <= LIMIT_BYTES, "{name}");
        assert_eq!(plain.stat("compression_overhead_bytes") + plain.stat("compressions"), 0);
        // The order of eviction is still that of age.
        let held = cache.stat("curr_items");
        assert!(
            (count - held * 9 / 10..count).step_by(23).all(|number| cache.holds(number, kind(number))),
            "{name}"
        );
    }
}

/// Each burst starts a search for a new dictionary, whose sample is then filled with the old values.
#[test]
fn a_kind_gets_a_new_dictionary_after_many_searches_have_found_none() {
    let held_after = |bursts: usize| {
        let mut cache = Cache::new(Config::default());
        cache.fill(0..50_000, |_| Profile);
        let end = 50_000 + 5_000 * bursts;
        cache.fill(50_000..end, |number| if number % 5_000 < 600 { Order } else { Profile });
        cache.fill(end..end + 110_000, |_| Order);
        cache.stat("curr_items")
    };
    let (held, expected) = (held_after(12), held_after(0));
    assert!(held >= expected * 9 / 10, "{held} of {expected}");
}

#[test]
fn a_cache_with_room_compresses_nothing_and_a_full_one_does_before_it_evicts() {
    let mut cache = Cache::new(Config::default());
    cache.fill(0..25_000, |_| Profile);
    cache.wait(2);
    assert_eq!([cache.stat("compressions"), cache.stat("compression_overhead_bytes")], [0, 0]);
    cache.fill(25_000..55_000, |_| Profile);
    assert_eq!([cache.stat("curr_items"), cache.stat("evictions")], [55_000, 0]);
    assert!(cache.stat("bytes") + cache.stat("compression_saved_bytes") > LIMIT_BYTES * 5 / 4);
}

#[test]
fn without_evictions_it_takes_more_writes_and_loses_none() {
    let mut cache = Cache::new(Config { evictions: false, ..Config::default() });
    cache.fill(0..120_000, |_| Profile);
    let held = cache.stat("curr_items");
    assert!(held > 60_000 && cache.stat("store_no_memory") == 120_000 - held, "{held}");
    assert!((0..60_000).step_by(7).all(|number| cache.holds(number, Profile)));
}

#[test]
fn values_that_do_not_compress_are_left_alone() {
    let [mut cache, mut plain] = [Cache::new(Config::default()), Cache::plain()];
    [&mut cache, &mut plain].into_iter().for_each(|cache| cache.fill(0..150_000, |_| Noise));
    assert_eq!(cache.stat("compressions"), 0);
    let (held, expected) = (cache.stat("curr_items"), plain.stat("curr_items"));
    assert!(held >= expected * 97 / 100, "{held} of {expected}");
}

#[test]
fn a_value_that_turns_hot_becomes_plain() {
    let mut cache = Cache::new(Config::default());
    cache.fill(0..55_000, |_| Profile);
    assert!((0..50).all(|_| cache.holds(7, Profile)));
    assert_eq!([cache.stat("expansions"), cache.stat("compressions_undone")], [3, 1]);
}

#[test]
fn dictionaries_go_with_a_flush_or_with_their_last_value() {
    for request in ["flush_all\r\n", "delete_prefix key:\r\n"] {
        let mut cache = Cache::new(Config::default());
        cache.fill(0..55_000, |_| Profile);
        assert!(cache.stat("compression_overhead_bytes") > 50_000);
        cache.ask(request);
        cache.wait(if request.starts_with("flush") { 1 } else { 12 });
        assert_eq!(
            [cache.stat("compressed_items"), cache.stat("compression_overhead_bytes")],
            [0, 0],
            "{request}"
        );
    }
}

/// Keys are read evenly, so a cache misses as often as it lacks a key.
#[test]
fn the_miss_ratio_curve_counts_on_compression() {
    const KEYS: usize = 200_000;
    let (mut cache, mut random) = (Cache::new(Config::default()), fastrand::Rng::with_seed(1));
    cache.fill(0..KEYS, |_| Profile);
    for _ in 0..12_000 {
        let numbers: Vec<_> = (0..80).map(|_| random.usize(..KEYS)).collect();
        let replies =
            cache.ask(&numbers.iter().map(|&number| format!("mg {}\r\n", key(number))).collect::<String>());
        let missed = numbers.iter().zip(replies.lines()).filter(|(_, reply)| *reply == "EN");
        let refill = |(&number, _)| {
            let value = String::from_utf8(Profile.value(number)).unwrap();
            format!("ms {} {} q\r\n{value}\r\n", key(number), value.len())
        };
        cache.ask(&missed.map(refill).collect::<String>());
    }
    let held_share = cache.stat("curr_items") as f64 / KEYS as f64;
    for (mib, expected) in [(4, 1.0 - held_share / 2.0), (8, 1.0 - held_share), (16, 1.0 - 2.0 * held_share)]
    {
        let estimate = cache.stat_of("mrc", &format!("{mib}:miss_ratio"));
        assert!((estimate - expected).abs() < 0.08, "{mib} MiB: {estimate}, not {expected}");
    }
}
