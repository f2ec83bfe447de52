//! A client cannot tell that a value is compressed.

use shardcached::config::Config;

use crate::cluster::Cluster;
use crate::support::records::RecordKind::*;
use crate::{Cache, LIMIT_BYTES, key};

/// Each command goes to a compressed item of its own, and to the same item in a cache that has room.
#[test]
fn every_command_answers_as_for_a_plain_value() {
    let commands = [
        "get K K",
        "gets K",
        "gat 100 K",
        "gats -1 K",
        "touch K 100",
        "me K",
        "mg K s v f t c h l k",
        "mg K s",
        "mg K v u",
        "mg K v T30 R60 t",
        "append K 0 0 3\r\nend",
        "prepend K 0 0 5\r\nstart",
        "ms K 2 MA c s\r\nxy",
        "incr K 1",
        "ma K v",
        "add K 0 0 1\r\nx",
        "replace K 5 0 1\r\nx",
        "cas K 0 0 1 1\r\nx",
        "md K I T30",
        "md K x",
        "delete K",
    ];
    let kind = |number: usize| if number.is_multiple_of(50) { Page } else { Profile };
    for config in [Config::default(), Config { always_forward: true, cas: false, ..Config::default() }] {
        let mut cluster = Cluster::new(Config { memory_bytes: 8 * LIMIT_BYTES, ..config.clone() }, 2, 1);
        let mut caches = [Cache::new(config), Cache { client: cluster.open(0), cluster }];
        caches.iter_mut().for_each(|cache| cache.fill(0..30_000, kind));
        for (index, command) in commands.iter().enumerate() {
            for number in [100 * index, 100 * index + 50, 100 * index + 1, 100 * index + 2] {
                let request = format!("{}\r\nmg N s v f t c\r\nme N\r\n", command.replace('K', "N"))
                    .replace('N', &key(number));
                let [reply, expected] = caches.each_mut().map(|cache| cache.ask(&request));
                assert!(reply == expected && !reply.starts_with("EN"), "{request}: {reply}");
            }
        }
        let counts = caches.each_mut().map(|cache| cache.stat("expansions"));
        assert!(counts[0] >= 4 * commands.len() && counts[1] == 0, "{counts:?}");
        let [dump, expected] = caches.each_mut().map(|cache| cache.ask("lru_crawler metadump all\r\n"));
        assert!(dump == expected && dump.lines().count() > 29_000, "the dumps differ");
    }
}

/// More values of 100 bytes than fit plain.
fn fill_with(cache: &mut Cache, value: impl Fn(usize) -> String) {
    for first in (0..120_000).step_by(100) {
        let set = |number| format!("ms {} 100 q\r\n{}\r\n", key(number), value(number));
        cache.ask(&(first..first + 100).map(set).collect::<String>());
    }
}

#[test]
fn a_full_cache_without_evictions_counts_as_one_that_does_not_compress() {
    let config = Config { evictions: false, ..Config::default() };
    let mut caches = [Cache::new(config.clone()), Cache::new(Config { compression: false, ..config })];
    let value = |number: usize| {
        let shapes = ["N", " +N apples", "Nth", "N99999999999999999999", "-N"];
        format!("{:<100}", shapes[number % 5].replace('N', &number.to_string()))
    };
    caches.iter_mut().for_each(|cache| fill_with(cache, value));
    assert!(caches[0].stat("compressed_items") > 10_000 && caches[0].stat("store_no_memory") > 0);
    for number in 1..4_000 {
        let command = ["incr K 5", "decr K 5", "ma K v", "ma K C1"][number % 4];
        let request = format!("{command}\r\nget K\r\n").replace('K', &key(number));
        let [reply, expected] = caches.each_mut().map(|cache| cache.ask(&request));
        assert_eq!(reply, expected, "{request}");
    }
}

#[test]
fn a_number_that_has_been_compressed_can_be_incremented() {
    let mut cache = Cache::new(Config::default());
    fill_with(&mut cache, |number| format!("{number:<100}"));
    assert_eq!(cache.ask(&format!("incr {} 5\r\n", key(30_000))), "30005\r\n");
    assert_eq!(cache.stat("compressions_undone"), 1);
}

#[test]
fn a_change_that_finds_no_room_fails_as_for_a_plain_value() {
    let config = Config { evictions: false, ..Config::default() };
    let mut caches = [Cache::new(config.clone()), Cache::new(Config { compression: false, ..config })];
    caches.iter_mut().for_each(|cache| cache.fill(0..130_000, |_| Profile));
    // Open segments still have a little room.
    for number in 10_000..13_000 {
        caches.iter_mut().for_each(|cache| _ = cache.ask(&format!("ms {} 2 MA\r\nxy\r\n", key(number))));
    }
    let commands =
        ["ms K 2 MA\r\nxy", "ms K 2 MP C1\r\nxy", "append K 0 0 2\r\nxy", "incr K 1", "ma K", "ma K C1"];
    for (index, command) in commands.iter().enumerate() {
        let mut replies = Vec::new();
        // The first few may find a little room.
        for number in 1000 * index + 10..1000 * index + 400 {
            let request = format!("{command}\r\n").replace('K', &key(number));
            replies = caches.iter_mut().map(|cache| cache.ask(&request)).collect();
        }
        assert_eq!(replies[0], replies[1], "{command}");
        assert!(caches[0].holds(1000 * index + 399, Profile), "{command}");
    }
    assert!(caches[0].stat("expansions") > 2000);
}

#[test]
fn reports_by_prefix_and_by_class_have_plain_sizes() {
    let mut cache = Cache::new(Config::default());
    cache.fill(0..55_000, |_| Profile);
    cache.ask(&(1..55_000).map(|number| format!("md {} q\r\n", key(number))).collect::<String>());
    assert_eq!([cache.stat("curr_items"), cache.stat("compressed_items")], [1, 1]);
    let size = (20 + key(0).len() + Profile.value(0).len()) as f64;
    assert_eq!(
        [cache.stat_of("prefixes", "1:bytes"), cache.stat_of("items", "items:3:mem_requested")],
        [size; 2]
    );
}

#[test]
fn clients_that_do_not_read_hold_few_expanded_values() {
    let mut cache = Cache::new(Config::default());
    cache.fill(0..1_600, |_| Page);
    let request = format!("get {}\r\n", (0..250).map(key).collect::<Vec<_>>().join(" "));
    for number in 0..20 {
        let slow = cache.cluster.open(number % 2);
        cache.cluster.narrow(slow, 3_000, usize::MAX);
        cache.cluster.send(slow, request.as_bytes());
    }
    for _ in 0..20 {
        cache.cluster.advance(1_000);
        cache.cluster.run_until_asleep();
    }
    let held = cache.stat("transit_bytes");
    assert!((1..=20 * 2 * 12_288).contains(&held), "{held}");
}

#[test]
fn one_get_of_many_large_values_comes_whole_through_a_narrow_socket() {
    let mut cache = Cache::new(Config::default());
    cache.fill(0..1_600, |_| Page);
    let (numbers, slow) = (0..250, cache.cluster.open(1));
    cache.cluster.narrow(slow, 3_000, usize::MAX);
    cache
        .cluster
        .send(slow, format!("get {}\r\n", numbers.clone().map(key).collect::<Vec<_>>().join(" ")).as_bytes());
    let entry = |number| {
        let value = Page.value(number);
        [format!("VALUE {} 0 {}\r\n", key(number), value.len()).into_bytes(), value, b"\r\n".into()].concat()
    };
    let (expected, mut replies) =
        (numbers.flat_map(entry).chain(*b"END\r\n").collect::<Vec<_>>(), Vec::new());
    for _ in 0..expected.len() / 1_000 {
        cache.cluster.run_until_asleep();
        replies.extend(cache.cluster.take_replies(slow));
    }
    assert!(replies == expected);
    assert!(cache.stat("expansions") > 200 && cache.stat("transit_bytes") == 0);
}
