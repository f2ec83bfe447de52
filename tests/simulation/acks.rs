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
        ("a stream", vec![quiet; 100], 7),
    ];
    for (name, writes, expected) in cases {
        let mut cluster = Cluster::new(Config::default(), 2, 0);
        let client = cluster.open(0);
        writes.iter().for_each(|write| _ = cluster.ask(client, write.as_bytes()));
        assert_eq!(cluster.acks, expected, "{name}");
        // The end of a stream is acknowledged too, within a millisecond.
        cluster.advance(cluster.micros_to_alarm().unwrap_or(0).min(1000));
        cluster.run_until_asleep();
        assert_eq!(cluster.acks, expected + u64::from(writes.len() == 100), "{name}");
    }
}
