//! Schedules that are too rare to leave to a seed.

use shardcached::config::Config;

use crate::cluster::{Cluster, SECOND_MICROS};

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
    let hasher = cluster.shared.pool.hasher();
    let key = (0..)
        .map(|key: u32| key.to_string())
        .find(|key| hasher.shard(hasher.hash(key.as_bytes())) == 1)
        .unwrap();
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
