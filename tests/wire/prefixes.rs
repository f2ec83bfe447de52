//! `stats prefixes`.

use crate::support::{Server, Stats};
use crate::{numbered, on_each_server};

/// A stat from the row of a prefix.
#[track_caller]
fn of(stats: &Stats, prefix: &str, name: &str) -> f64 {
    let row = stats.iter().find(|(key, value)| key.ends_with(":prefix") && *value == prefix);
    let (key, _) = row.unwrap_or_else(|| panic!("no {prefix} in {stats:?}"));
    stats.text(&key.replace("prefix", name)).parse().unwrap()
}

#[test]
fn a_small_cache_is_counted_exactly_at_any_depth() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        for (prefix, count) in [("user:", 60), (":1:views:", 30), (":1:page\u{1b}:", 20), ("plain", 5)] {
            client.set_all(numbered(prefix, count).into_iter().map(|key| (key, [b'v'; 100])));
        }
        // Often enough for hot copies to answer some.
        (0..6).for_each(|_| assert_eq!(client.get_many(&numbered("user:", 80)).len(), 60));
        let stats = client.stats_of("prefixes");
        assert_eq!([1, 2, 3].map(|rank| stats.text(&format!("{rank}:prefix"))), ["user", "%3A1", "(none)"]);
        assert_eq!(
            [1, 2, 3].map(|rank| stats.number(&format!("{rank}:bytes"))).iter().sum::<u64>(),
            client.stat("bytes")
        );
        assert_eq!(
            ["items", "reads", "hit_ratio", "evictions"].map(|name| of(&stats, "user", name)),
            [60.0, 480.0, 0.75, 0.0]
        );

        let deeper = server.client().binary_stats("prefixes 2");
        assert_eq!(
            ["%3A1%3Aviews", "%3A1%3Apage%1B"].map(|prefix| of(&deeper, prefix, "items")),
            [30.0, 20.0]
        );
        assert_eq!(client.line("stats reset"), "RESET");
        assert_eq!(of(&client.stats_of("prefixes"), "user", "reads"), 0.0);
    });
}

#[test]
fn a_twentieth_of_the_cache_is_estimated_within_a_tenth_among_countless_prefixes() {
    let server = Server::start(&["-t", "2", "-m", "256"]);
    let mut client = server.client();
    // Every twentieth small item, one burst of them, and a few large ones.
    let key = |number| match number {
        _ if number % 20 == 0 => format!("spread:{number:06}"),
        100_000..125_000 => format!("burst:{number:07}"),
        _ => format!("{number:011}:k"),
    };
    client.set_all((0..400_000).map(|number| (key(number), [b'v'; 67])));
    client.set_all(numbered("large:", 4).into_iter().map(|key| (key, vec![b'v'; 500_000])));
    let stats = client.stats_of("prefixes");
    for (prefix, items, bytes) in
        [("spread", 20_000.0, 2e6), ("burst", 23_750.0, 2.375e6), ("large", 4.0, 2e6)]
    {
        for (name, expected) in [("items", items), ("bytes", bytes)] {
            assert!((of(&stats, prefix, name) / expected - 1.0).abs() < 0.1, "{prefix}, {name}: {stats:?}");
        }
    }
    assert!(stats.contains_key("20:prefix") && !stats.contains_key("21:prefix"));
}

#[test]
fn evictions_and_many_reads_are_put_down_to_their_prefix() {
    let server = Server::start(&["-t", "2", "-m", "8", "--no-compression", "-D", "/"]);
    let mut client = server.client();
    assert_eq!(client.line("stats detail off"), "OK");
    let key = |number| format!("{}/{number}", if number % 4 == 0 { "few" } else { "many" });
    client.set_all((0..40_000).map(|number| (key(number), [b'v'; 500])));
    let hits = client.get_many(&(0..40_000).map(key).collect::<Vec<_>>()).len() as f64;
    let (stats, evictions) = (client.stats_of("prefixes"), client.stat("evictions") as f64);
    for (name, expected) in
        [("evictions", evictions * 0.75), ("reads", 30_000.0), ("hit_ratio", hits / 40_000.0)]
    {
        assert!((of(&stats, "many", name) / expected - 1.0).abs() < 0.25, "{name}: {expected} in {stats:?}");
    }
}

#[test]
fn it_is_refused_where_dumps_are_and_for_a_bad_depth() {
    let server = Server::start(&["-t", "1", "-X"]);
    let mut client = server.client();
    assert_eq!(client.line("stats prefixes"), "CLIENT_ERROR stats prefixes not allowed");
    for depth in ["0", "256", "deep"] {
        assert_eq!(
            client.line(&format!("stats prefixes {depth}")),
            "CLIENT_ERROR the depth must be from 1 to 255"
        );
    }
}
