//! Schedules that are too rare to leave to a seed.

use std::sync::mpsc;

use shardcached::config::{Config, Protocol};
use shardcached::shard::{Endpoint, Message, Requester, Shard, Task};

use crate::cluster::{Cluster, SECOND_MICROS};

fn key_of_shard(cluster: &Cluster, shard: usize) -> String {
    let hasher = cluster.shared.pool.hasher();
    let mut keys = (0..).map(|key: u32| key.to_string());
    keys.find(|key| hasher.shard(hasher.hash(key.as_bytes())) == shard).unwrap()
}

#[test]
fn an_owner_whose_turn_began_in_the_last_second_returns_nothing_that_has_expired() {
    let mut cluster = Cluster::new(Config::default(), 2, 1);
    let (client, key) = (cluster.open(0), key_of_shard(&cluster, 1));
    assert_eq!(cluster.ask(client, format!("set {key} 0 1 1\r\nx\r\n").as_bytes()), b"STORED\r\n");
    cluster.advance(SECOND_MICROS);
    cluster.send(client, format!("get {key}\r\n").as_bytes());
    cluster.turn(0);
    // Without the clock being read first.
    cluster.shard(1).turn(std::iter::empty());
    cluster.turn(1);
    cluster.turn(0);
    assert_eq!(cluster.take_replies(client), b"END\r\n");
}

#[test]
fn a_shard_that_stops_finishes_the_delete_prefix_in_its_inbox() {
    let cluster = Cluster::new(Config::default(), 1, 1);
    let mut shard = Shard::new(0, &cluster.shared, cluster.now());
    let id = shard.open(Endpoint::default(), Protocol::Text);
    let sets: String = (0..100).map(|key| format!("set {}:{key} 0 0 0 noreply\r\n\r\n", key % 2)).collect();
    shard.turn([(id, sets.as_bytes())].into_iter());
    let requester = Requester::Outside(mpsc::channel().0);
    _ = cluster.shared.post(0, Message::Task(requester, Task::DeletePrefix(b"1:"[..].into())));
    assert_eq!(shard.into_store().items(), 50);
}

/// The visitor asks in the middle of a crowd on shard 0, and must be answered within 250 ms.
fn assert_served_in_a_crowd(opening: &str, shard: usize, request: &str, reply: &str) {
    let mut cluster = Cluster::new(Config::default(), 2, 1);
    let visitor = cluster.open(shard);
    assert_eq!(cluster.ask(visitor, b"mn\r\n"), b"MN\r\n");
    for number in 0..300 {
        let (client, bytes) = if number == 150 { (visitor, request) } else { (cluster.open(0), opening) };
        cluster.send(client, bytes.as_bytes());
        cluster.run_until_asleep();
    }
    for _ in 0..250 {
        cluster.advance(1_000);
        cluster.run_until_asleep();
    }
    assert_eq!(cluster.take_replies(visitor), reply.as_bytes(), "on shard {shard}");
}

#[test]
fn a_crowd_of_stalled_transfers_starves_nobody_on_any_shard() {
    let (upload, line) = ("set key 0 0 1000000\r\n", format!("get{}", " key".repeat(20_000)));
    for (opening, shard) in [(upload, 0), (upload, 1), (&line, 0), (&line, 1)] {
        assert_served_in_a_crowd(opening, shard, &format!("{line}\r\n"), "END\r\n");
        assert_served_in_a_crowd(
            opening,
            shard,
            &format!("{upload}{}\r\n", "x".repeat(1_000_000)),
            "STORED\r\n",
        );
    }
}

#[test]
fn a_connection_that_once_waited_for_memory_applies_for_admission_only_once() {
    const LIMIT: usize = 1 << 20;
    let mut cluster =
        Cluster::new(Config { memory_bytes: LIMIT, item_bytes_max: LIMIT / 2, ..Config::default() }, 2, 1);
    let run_first_shard = |cluster: &mut Cluster| (0..100).for_each(|_| _ = cluster.turn(0));
    // Two of these do not fit in the share for transfers.
    let (command, data) = (b"set k 0 0 200000\r\n", [&[b'x'; 200_000][..], b"\r\n"].concat());
    let [slow, other] = [0, 0].map(|shard| cluster.open(shard));

    // Memory is short, and the second shard, which could free some, stands still.
    let key = key_of_shard(&cluster, 1);
    assert_eq!(cluster.ask(other, format!("set {key} 0 0 1\r\nx\r\n").as_bytes()), b"STORED\r\n");
    let ballast = LIMIT - cluster.shared.pool.budget.used() - 1_000;
    cluster.shared.pool.budget.charge(ballast);

    // One upload waits for memory behind an unread reply, until it loses its admission to another.
    cluster.narrow(slow, 1, usize::MAX);
    cluster.send(slow, &[b"mn\r\n", &command[..], &data[..10]].concat());
    cluster.send(other, command);

    run_first_shard(&mut cluster);
    cluster.advance(SECOND_MICROS + 1);
    run_first_shard(&mut cluster);

    // Its connection is an applicant with the next upload when the shortage ends.
    cluster.narrow(slow, usize::MAX, usize::MAX);
    cluster.send(slow, &[&data[10..], command].concat());
    run_first_shard(&mut cluster);
    cluster.shared.pool.budget.refund(ballast);
    cluster.advance(1_000);
    run_first_shard(&mut cluster);

    assert_eq!(cluster.ask(other, &data), b"STORED\r\n");
    cluster.advance(1_000);
    assert_eq!(cluster.ask(slow, &data), b"MN\r\nSERVER_ERROR out of memory storing object\r\nSTORED\r\n");
    assert_eq!(cluster.shared.pool.transit.patience_micros(0), None, "nobody waits");
}
