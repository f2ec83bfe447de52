//! Listing the keys: `stats cachedump`, `lru_crawler metadump` and `mgdump`.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use crate::support::Client;
use crate::{numbered, on_each_server};

/// Fills the cache with far more keys than fit in one slice of a dump, and returns them sorted.
fn fill(client: &mut Client, count: usize) -> Vec<String> {
    let mut keys = numbered("key", count);
    client.set_all(keys.iter().map(|key| (key.clone(), "value")));
    keys.sort();
    keys
}

/// Each entry of a metadump as its `NAME=VALUE` fields.
fn metadump(client: &mut Client, what: &str) -> Vec<BTreeMap<String, String>> {
    assert_eq!(client.line(&format!("lru_crawler metadump {what}")), "OK");
    let dump = client.read_line();
    let fields = |entry: &str| {
        assert!(entry.starts_with("key=") && entry.split(' ').nth(1).unwrap().starts_with("exp="), "{entry}");
        let pairs = entry.split_whitespace().map(|field| field.split_once('=').unwrap());
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    };
    // Entries end in a bare LF, so all of them come before the first CRLF.
    dump.strip_suffix("END").expect("END after the entries").lines().map(fields).collect()
}

#[track_caller]
fn assert_same_keys(mut dumped: Vec<String>, stored: &[String]) {
    dumped.sort();
    assert!(dumped == stored, "dumped {} keys, which are not the {} stored", dumped.len(), stored.len());
}

#[test]
fn metadump_lists_every_key_once() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        let keys = fill(&mut client, 20_000);
        for what in ["all", "hash"] {
            assert_same_keys(
                metadump(&mut client, what).iter().map(|entry| entry["key"].clone()).collect(),
                &keys,
            );
        }
        assert_eq!(client.line("mn"), "MN");
    });
}

#[test]
fn mgdump_lists_every_key_once() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        let keys = fill(&mut client, 20_000);
        client.send("lru_crawler mgdump hash\r\n");
        let lines = std::iter::repeat_with(|| client.read_line()).take_while(|line| line != "EN");
        let entries = lines.filter(|line| line != "OK");
        assert_same_keys(entries.map(|line| line.strip_prefix("mg ").unwrap().to_owned()).collect(), &keys);
    });
}

#[test]
fn metadump_describes_live_items_and_escapes_their_keys() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        assert_eq!(client.line("ms a%b/c 1 F7 T1000\r\nx"), "HD");
        assert_eq!(client.store("set", "expired", -1, "x"), "STORED");
        let cas = client.line("mg a%b/c c");
        let [entry] = &metadump(&mut client, "hash")[..] else { panic!("expected one entry") };
        assert_eq!((&*entry["key"], &*entry["flags"]), ("a%25b%2Fc", "7"));
        assert_eq!(format!("HD c{}", entry["cas"]), cas);
        let expiry: u64 = entry["exp"].parse().unwrap();
        assert!(expiry.abs_diff(UNIX_EPOCH.elapsed().unwrap().as_secs() + 1000) < 100);
    });
}

#[test]
fn a_client_that_leaves_during_a_dump_harms_nobody() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        // More than the sockets hold.
        fill(&mut client, 100_000);
        assert_eq!(server.client().line("lru_crawler metadump all"), "OK");
        client.set("after", "x");
        assert_eq!(client.stat("curr_items"), 100_001);
    });
}

#[test]
fn cachedump_lists_a_class_up_to_its_limit() {
    on_each_server(&["-o", "no_lru_maintainer"], |server| {
        let (mut client, keys) = (server.client(), numbered("k", 10));
        client.set_all(keys.iter().map(|key| (key.clone(), "value")));
        let items = client.stats_of("items");
        let class = items.keys().next().unwrap().split(':').nth(1).unwrap();
        let key_of = |line: &String| {
            let entry = line.strip_prefix("ITEM ").and_then(|rest| rest.strip_suffix(" [5 b; 0 s]"));
            entry.unwrap_or_else(|| panic!("{line}")).to_owned()
        };
        assert_same_keys(
            client.lines(&format!("stats cachedump {class} 0")).iter().map(key_of).collect(),
            &keys,
        );
        assert_eq!(client.lines(&format!("stats cachedump {class} 4")).len(), 4);
    });
}

#[test]
fn dumps_can_be_disabled() {
    on_each_server(&["-X"], |server| {
        let mut client = server.client();
        client.set("secret:key", "x");
        for request in
            ["stats cachedump 1 0", "lru_crawler metadump all", "lru_crawler mgdump all", "stats detail dump"]
        {
            let reply = client.line(request);
            assert!(reply.contains("ERROR") && reply.ends_with("not allowed"), "{request}: {reply}");
        }
        assert_eq!(client.line("mn"), "MN");
    });
}
