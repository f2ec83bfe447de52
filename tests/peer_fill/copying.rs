//! The first copy, from a source that can be followed and from one that cannot.

use std::net::SocketAddr;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::proxy::Proxy;
use crate::support::{Client, PATIENCE, Port, Server, eventually};
use crate::{await_current, await_state, count_held, fill, key, readiness, start, start_from, value};

/// Runs `test` with a source, a proxy before it, and the state that follows the copy.
fn from_each_kind(test: impl Fn(&Server, &Proxy, &str)) {
    for (can_follow, state) in [(true, "following"), (false, "done")] {
        println!("until {state}");
        let source = start("");
        test(&source, &Proxy::start(source.address(), can_follow), state);
    }
}

pub fn check_items_are_copied(source: &mut Client, address: SocketAddr, state: &str) {
    let lengths = [0, 1, 4095, 4096, 4097, 16_384, 16_385, 131_072, 500_000];
    lengths.iter().for_each(|&len| source.set(&format!("long:{len}"), value(len, len)));
    fill(source, 0..20_000, 50);
    let odd_keys = [&b"a b\r\n\0"[..], "100%é".as_bytes()].map(|key| BASE64_STANDARD.encode(key));
    for (key, len) in odd_keys.iter().zip([20_000, 3]) {
        assert_eq!(source.line(&format!("ms {key} {len} b\r\n{}", "x".repeat(len))), "HD");
    }
    source.set(&"k".repeat(250), "longest");
    for (key, len) in [("timed", 1), ("timed-large", 20_000)] {
        assert_eq!(source.line(&format!("ms {key} {len} F4294967295 T5000\r\n{}", "x".repeat(len))), "HD");
    }

    assert_eq!(source.line("mg lease N600"), "HD W");
    source.set("stale", "v");
    assert_eq!(source.line("md stale I"), "HD");

    let node = start_from(address, "-t 3");
    let mut client = node.client();
    await_state(&mut client, state);
    lengths
        .iter()
        .for_each(|&len| assert!(client.get(&format!("long:{len}")) == Some(value(len, len)), "{len}"));
    assert_eq!(count_held(&mut client, 0..20_000, 50), 20_000);
    assert_eq!(odd_keys.map(|key| client.line(&format!("mg {key} b s"))), ["HD s20000", "HD s3"]);
    assert_eq!(client.get(&"k".repeat(250)).unwrap(), b"longest");
    assert_eq!(client.line("mg key:1 t"), "HD t-1");
    for key in ["timed", "timed-large"] {
        let ttl =
            client.line(&format!("mg {key} f t")).strip_prefix("HD f4294967295 t").unwrap().parse().unwrap();
        assert!((4900..=5000).contains(&ttl), "{ttl}");
    }
    assert_eq!(["curr_items", "warm_source_items"].map(|name| client.stat(name)), [20_015, 20_016]);
    eventually(PATIENCE, || node.log().contains("peer fill: copied 20015 items"));
    assert_eq!([client.line("mg lease"), client.line("warm_stop")], ["EN", "OK"]);
    for server in [&mut client, &mut *source] {
        assert!(server.line("mg stale").contains('W'), "a client can still win the right to refill it");
    }
    assert_eq!(source.line("mg key:1 h"), "HD h0", "the copy counts as no read");
}

#[test]
fn a_fill_that_is_stopped_returns_the_rights_to_refill_that_it_has_won() {
    let source = start("");
    let (proxy, mut at_source) = (Proxy::start(source.address(), false), source.client());
    fill(&mut at_source, 0..3000, 2000);
    (0..3000).for_each(|number| assert_eq!(at_source.line(&format!("md {} I", key(number))), "HD"));
    proxy.hold(false);
    let node = start_from(proxy.address, "--warm-rate 1");
    let mut client = node.client();
    eventually(PATIENCE, || client.stats().number("warm_bytes") > 0);
    assert_eq!(client.line("warm_stop"), "OK");
    eventually(PATIENCE, || node.log().contains("it was told to stop"));
    for number in 0..3000 {
        assert_eq!(at_source.line(&format!("mg {}", key(number))), "HD X W", "{number}");
    }
}

pub fn check_a_small_node_gets_the_items_in_use(source: &mut Client, address: SocketAddr, state: &str) {
    fill(source, 0..30_000, 1000);
    assert_eq!(count_held(source, 20_000..24_000, 1000), 4000);
    let node = start_from(address, "-m 8 --no-compression");
    let mut client = node.client();
    await_state(&mut client, state);
    let stats = client.stats();
    assert!(
        stats.number("evictions") == 0 && (6500..8000).contains(&stats.number("curr_items")),
        "{stats:?}"
    );
    assert_eq!(count_held(&mut client, 20_000..24_000, 1000), 4000);
    eventually(PATIENCE, || node.log().contains("until the cache was full"));
}

#[test]
fn values_flags_and_ttls_are_copied() {
    from_each_kind(|source, proxy, state| {
        proxy.hold(false);
        check_items_are_copied(&mut source.client(), proxy.address, state);
    });
}

#[test]
fn a_small_node_gets_the_items_in_use_and_stops_when_full() {
    from_each_kind(|source, proxy, state| {
        proxy.hold(false);
        check_a_small_node_gets_the_items_in_use(&mut source.client(), proxy.address, state);
    });
}

#[test]
fn the_node_serves_at_once_and_what_clients_do_wins() {
    from_each_kind(|source, proxy, state| {
        fill(&mut source.client(), 0..1000, 10);
        let metrics = Port::reserve();
        let node = start_from(proxy.address, &format!("--metrics 127.0.0.1:{metrics}"));
        let mut client = node.client();
        client.set(&key(0), "mine");
        assert_eq!(client.store("set", &key(1), -1, "expired"), "STORED");
        for request in ["delete key:2", "incr key:3 1", "append key:4 0 0 1\r\nx", "touch key:5 -1"] {
            assert!(client.line(request).starts_with("NOT_"));
        }
        assert_eq!((client.get(&key(6)), client.line("touch key:7 100")), (None, "NOT_FOUND".into()));
        assert_eq!(client.line("delete_prefix key:9"), "OK");
        assert_eq!(readiness(&metrics), "503");
        proxy.hold(false);
        await_state(&mut client, state);
        assert_eq!(readiness(&metrics), "200");
        assert_eq!(client.get(&key(0)).unwrap(), b"mine");
        assert_eq!((count_held(&mut client, 1..6, 10), count_held(&mut client, 6..1000, 10)), (0, 994 - 111));
    });
}

#[test]
fn a_flush_on_the_node_ends_the_fill() {
    from_each_kind(|source, proxy, _| {
        fill(&mut source.client(), 0..1000, 10);
        let node = start_from(proxy.address, "");
        let mut client = node.client();
        assert_eq!(client.line("flush_all"), "OK");
        proxy.hold(false);
        await_state(&mut client, "stopped");
        assert_eq!(client.stat("curr_items"), 0);
    });
}

#[test]
fn the_fill_ends_when_clients_have_written_more_keys_than_it_can_remember() {
    from_each_kind(|source, proxy, _| {
        fill(&mut source.client(), 0..40_000, 10);
        let node = start_from(proxy.address, "-m 2");
        let mut client = node.client();
        client.send(
            (0..40_000).map(|number| format!("delete {} noreply\r\n", key(number))).collect::<String>(),
        );
        assert_eq!(client.line("mn"), "MN");
        proxy.hold(false);
        await_state(&mut client, "stopped");
        assert_eq!(client.stat("curr_items"), 0);
        eventually(PATIENCE, || node.log().contains("clients have written more keys"));
    });
}

#[test]
fn the_rate_limit_holds() {
    from_each_kind(|source, proxy, state| {
        fill(&mut source.client(), 0..3000, 1000);
        proxy.hold(false);
        let started = Instant::now();
        let node = start_from(proxy.address, "--warm-rate 2");
        await_state(&mut node.client(), state);
        // A lower bound, which no slow host can break.
        assert!(started.elapsed().as_secs_f64() > 1.2);
        assert_eq!(count_held(&mut node.client(), 0..3000, 1000), 3000);
    });
}

#[test]
fn later_changes_on_the_source_are_followed() {
    from_each_kind(|source, proxy, _| {
        proxy.hold(false);
        check_changes_are_followed(&mut source.client(), proxy.address);
    });
}

pub fn check_changes_are_followed(source: &mut Client, address: SocketAddr) {
    fill(source, 0..1000, 10);
    source.set_all(["n", "both", "deleted-there"].map(|key| (key.into(), "7")));
    source.set("text", "text");
    let node = start_from(address, "");
    let mut client = node.client();
    await_current(&mut client);
    client.set_all(["both", "deleted-there", "own"].map(|key| (key.into(), "mine")));
    assert!(client.line("incr text 1").starts_with("CLIENT_ERROR"));

    source.set_all(["key:0", "new", "text", "both"].map(|key| (key.into(), "theirs")));
    let replies =
        ["delete key:1", "delete deleted-there", "incr n 1", "touch key:2 900"].map(|it| source.line(it));
    assert_eq!(replies, ["DELETED", "DELETED", "8", "TOUCHED"]);
    await_current(&mut client);
    let found = client
        .get_many(&["key:0", "key:1", "new", "text", "both", "deleted-there", "n", "own"].map(String::from));
    let expected = [("key:0", "theirs"), ("new", "theirs"), ("text", "theirs"), ("n", "8"), ("own", "mine")];
    assert_eq!(found, expected.map(|(key, value)| (key.into(), value.into())));
    assert_ne!(client.line("mg key:2 t"), "HD t-1");

    assert_eq!(source.line("delete key:3"), "DELETED");
    source.set("key:4", "last");
    assert_eq!(client.line("warm_stop"), "OK");
    assert_eq!((client.get("key:3"), client.get("key:4")), (None, Some("last".into())));
    assert_eq!(count_held(&mut client, 5..1000, 10), 995);
}

#[test]
fn values_on_flash_are_copied_and_fill_the_flash_of_the_node() {
    let directory = tempfile::tempdir().unwrap();
    let flags = |name| format!("-m 8 -o ext_path={}/{name}:128m", directory.path().display());
    let source = start(&flags("source"));
    let mut writer = source.client();
    fill(&mut writer, 0..10_000, 3000);
    assert!(writer.stat("extstore_objects_used") > 5000);
    let nodes = [start_from(source.address(), ""), start_from(source.address(), &flags("node"))];
    for mut client in nodes.each_ref().map(Server::client) {
        await_state(&mut client, "following");
        assert_eq!(count_held(&mut client, 0..10_000, 3000), 10_000);
    }
    assert_eq!(count_held(&mut writer, 0..10_000, 3000), 10_000);
    assert_eq!(writer.line("touch key:0 5000"), "TOUCHED");
    let mut client = nodes[0].client();
    await_current(&mut client);
    assert_eq!(client.stat("warm_changes"), 1, "moving a value is no change");
    assert!(client.line("mg key:0 t") != "HD t-1" && client.get(&key(0)) == Some(value(0, 3000)));
}
