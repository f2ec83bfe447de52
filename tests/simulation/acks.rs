//! Input that earns no reply is acknowledged, and a stream of it costs no call for each request.

use shardcached::config::Config;

use crate::cluster::Cluster;

#[test]
fn only_unanswered_input_is_acknowledged() {
    let quiet = "set k 0 0 1 noreply\r\nx\r\n";
    let cases = [
        ("a reply does it", vec!["get k\r\n", "set k 0 0 1\r\nx\r\n"], 0),
        ("a later reply does it", vec!["delete k noreply\r\nget k\r\n"], 0),
        ("noreply", vec![quiet, "get k\r\n", quiet], 2),
        ("a quiet miss", vec!["mg k v q\r\n"], 1),
        ("a command for all shards", vec!["delete_prefix k noreply\r\n"], 1),
        ("a command in pieces", vec!["set k 0 0 1\r\n", "x", "\r\n"], 2),
    ];
    for (name, writes, expected) in cases {
        let mut cluster = Cluster::new(Config::default(), 2, 0);
        let client = cluster.open(0);
        writes.iter().for_each(|write| _ = cluster.ask(client, write.as_bytes()));
        assert_eq!(cluster.acks, expected, "{name}");
    }
}

/// Plays 1,000 silent writes, one every `gap_micros`, and returns how many segments, acknowledgements and alarms they
/// took.
fn stream(has_nagle: bool, gap_micros: u64) -> [u64; 3] {
    let mut cluster = Cluster::new(Config { compression: false, ..Config::default() }, 1, 0);
    let (client, mut held) = (cluster.open(0), String::new());
    // The acknowledgements so far when the last segment was sent.
    let (mut acks_before, mut segments, mut alarms) = (None, 0, 0);
    for step in 0..1000 + 1000 / gap_micros {
        held += if step < 1000 { "delete k noreply\r\n" } else { "" };
        if !held.is_empty() && (!has_nagle || acks_before != Some(cluster.acks)) {
            (acks_before, segments) = (Some(cluster.acks), segments + 1);
            cluster.ask(client, std::mem::take(&mut held).as_bytes());
        }
        alarms += u64::from(cluster.micros_to_alarm().is_some());
        cluster.advance(gap_micros);
        cluster.run_until_asleep();
    }
    assert!(held.is_empty() && acks_before != Some(cluster.acks), "its end has waited for a millisecond");
    [segments, cluster.acks, alarms]
}

#[test]
fn a_stream_waits_for_its_acknowledgements_only_if_that_gathers_its_writes() {
    let [segments, acks, _] = stream(true, 10);
    assert!(segments < 40 && acks < 40, "{segments} segments and {acks} acknowledgements");
    let [_, _, alarms] = stream(false, 100);
    assert!(alarms < 50, "{alarms} alarms for a client without Nagle's algorithm");
    assert_eq!(stream(true, 200), [1000, 1000, 0], "a slow one");
}
