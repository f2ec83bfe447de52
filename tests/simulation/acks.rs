//! Input that earns no reply is acknowledged, and a stream of it costs no call for each request.

use shardcached::config::Config;
use shardcached::shard::Ack::{Once, UntilNextReply};

use crate::cluster::Cluster;

#[test]
fn only_unanswered_input_is_acknowledged() {
    let quiet = "set k 0 0 1 noreply\r\nx\r\n";
    let cases = [
        ("a reply does it", vec!["get k\r\n", "set k 0 0 1\r\nx\r\n"], vec![]),
        ("a later reply does it", vec!["delete k noreply\r\nget k\r\n"], vec![]),
        ("noreply", vec![quiet, "get k\r\n", quiet], vec![Once, Once]),
        ("a quiet miss", vec!["mg k v q\r\n"], vec![Once]),
        ("a command for all shards", vec!["delete_prefix k noreply\r\n"], vec![Once]),
        ("a command in pieces", vec!["set k 0 0 1\r\n", "x", "\r\n"], vec![Once, Once]),
        ("a stream", vec![quiet; 100], vec![Once, Once, UntilNextReply]),
    ];
    for (name, writes, expected) in cases {
        let mut cluster = Cluster::new(Config::default(), 2, 0);
        let client = cluster.open(0);
        writes.iter().for_each(|write| _ = cluster.ask(client, write.as_bytes()));
        assert_eq!(cluster.acks, expected, "{name}");
    }
}
