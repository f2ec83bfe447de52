//! Schedules that are too rare to leave to a seed.

use std::ops::Range;
use std::sync::{Arc, mpsc};

use shardcached::base::counters::Event;
use shardcached::config::Config;
use shardcached::protocol::Group;
use shardcached::shard::{Message, Requester, Task};

use crate::cluster::{Client, Cluster, SECOND_MICROS};

pub fn key_of_shard(cluster: &Cluster, shard: usize) -> String {
    let hasher = cluster.shared.pool.hasher();
    let mut keys = (0..).map(|key: u32| key.to_string());
    keys.find(|key| hasher.partition(hasher.hash(key.as_bytes())) == shard).unwrap()
}

/// Runs only these shards, for as long as one of them is due. The others are descheduled.
fn run_only(cluster: &mut Cluster, shards: Range<usize>) {
    while shards.clone().filter(|&shard| cluster.turn(shard)).count() > 0 {}
}

/// Asks through the first shard, with all others descheduled.
pub fn ask_alone(cluster: &mut Cluster, client: Client, request: &str) -> String {
    cluster.send(client, request.as_bytes());
    run_only(cluster, 0..1);
    String::from_utf8(cluster.take_replies(client)).unwrap()
}

pub fn sets(keys: Range<usize>, ttl: u32, len: usize) -> String {
    let value = "v".repeat(len);
    keys.map(|key| format!("set key:{key} 0 {ttl} {len} noreply\r\n{value}\r\n")).collect::<String>()
        + "mn\r\n"
}

fn items_by_shard(cluster: &mut Cluster) -> Vec<u64> {
    (0..cluster.shards()).map(|shard| cluster.shard(shard).report(Group::General).holdings.items()).collect()
}

#[test]
fn an_owner_whose_turn_began_in_the_last_second_returns_nothing_that_has_expired() {
    let mut cluster = Cluster::new(Config { always_forward: true, ..Config::default() }, 2, 1);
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
    let mut cluster = Cluster::new(Config::default(), 1, 1);
    let client = cluster.open(0);
    assert_eq!(ask_alone(&mut cluster, client, &sets(100..300, 0, 0)), "MN\r\n");
    let requester = Requester::Outside(mpsc::channel().0);
    _ = cluster.shared.post(0, Message::Task(requester, Task::DeletePrefix(b"key:1"[..].into())));
    cluster.shard(0).finish_removals();
    assert_eq!(items_by_shard(&mut cluster), [100]);
}

#[test]
fn a_lone_client_wakes_no_other_shard_and_needs_none_even_to_flush() {
    let mut cluster = Cluster::new(Config::default(), 16, 1);
    let client = cluster.open(0);
    cluster.run_until_asleep();
    assert_eq!(ask_alone(&mut cluster, client, &sets(0..1_000, 0, 1)), "MN\r\n");
    let get = format!("get{}\r\n", (0..1_000).map(|key| format!(" key:{key}")).collect::<String>());
    assert_eq!(ask_alone(&mut cluster, client, &get).matches("VALUE").count(), 1_000);
    assert_eq!(ask_alone(&mut cluster, client, &format!("flush_all\r\n{get}")), "OK\r\nEND\r\n");
    assert_eq!([Event::WakeSent, Event::BatchSent].map(|event| cluster.total(event)), [0, 0]);
    assert_eq!(cluster.total(Event::Visit), cluster.total(Event::Forwarded));
}

#[test]
fn writes_by_visit_keep_the_limit_and_evict_evenly_while_the_owners_never_run() {
    const LIMIT: usize = 16 << 20;
    for (len, keys_per_batch) in [(100, 2_000), (3_000, 100), (50_000, 6)] {
        let mut cluster =
            Cluster::new(Config { memory_bytes: LIMIT, compression: false, ..Config::default() }, 8, 1);
        let (client, pool) = (cluster.open(0), Arc::clone(&cluster.shared.pool));
        let batches = 3 * LIMIT / (len + 40) / keys_per_batch;
        for first in (0..batches).map(|batch| batch * keys_per_batch) {
            assert_eq!(
                ask_alone(&mut cluster, client, &sets(first..first + keys_per_batch, 0, len)),
                "MN\r\n"
            );
            assert!(pool.budget.used() <= LIMIT, "{} bytes are in use", pool.budget.used());
            cluster.advance(2_000);
        }
        // Were any partition evicting more than its share, it would have lost some of the newest half.
        let (held, end) =
            (items_by_shard(&mut cluster).iter().sum::<u64>() as usize, batches * keys_per_batch);
        assert!(held * (len + 40) > LIMIT * 3 / 4, "only {held} items of {len} bytes are held");
        let count_present = |cluster: &mut Cluster, keys: Range<usize>| {
            let reads: String = keys.map(|key| format!("mg key:{key}\r\n")).collect();
            ask_alone(cluster, client, &reads).matches("HD").count()
        };
        assert_eq!(count_present(&mut cluster, end - held / 2..end), held / 2, "of {len} bytes");
        assert!(
            count_present(&mut cluster, 0..end - 2 * held) <= held / 100,
            "old items of {len} bytes stay"
        );
    }
}

#[test]
fn what_visitors_wrote_expires_unread_and_before_any_live_item_is_evicted() {
    let mut cluster = Cluster::new(Config { memory_bytes: 16 << 20, ..Config::default() }, 8, 1);
    let client = cluster.open(0);
    assert_eq!(ask_alone(&mut cluster, client, &sets(0..2_000, 0, 1_000)), "MN\r\n");
    assert_eq!(ask_alone(&mut cluster, client, &sets(2_000..12_000, 1, 1_000)), "MN\r\n");
    cluster.advance(2 * SECOND_MICROS);
    assert_eq!(ask_alone(&mut cluster, client, &sets(12_000..22_000, 5, 1_000)), "MN\r\n");
    assert_eq!(cluster.total(Event::Evicted), 0);
    // A sleeping owner wakes by itself when a second begins.
    cluster.advance(6 * SECOND_MICROS);
    cluster.run_until_asleep();
    assert_eq!(items_by_shard(&mut cluster).iter().sum::<u64>(), 2_000);
}

#[test]
fn a_taken_partition_delays_only_its_rounds_and_they_need_neither_its_holder_nor_its_owner() {
    let mut cluster = Cluster::new(Config::default(), 3, 1);
    let ([blocked, other], partitions) =
        ([0, 0].map(|shard| cluster.open(shard)), Arc::clone(&cluster.shared.partitions));
    let [taken, free] = [1, 2].map(|shard| key_of_shard(&cluster, shard));
    let holder = partitions.get(1).latch().try_enter().unwrap();
    let sets = format!("set {taken} 0 0 1 noreply\r\na\r\nset {free} 0 0 1\r\nb\r\n");
    assert_eq!(ask_alone(&mut cluster, blocked, &sets), "");
    assert_eq!(
        ask_alone(&mut cluster, other, &format!("get {free}\r\n")),
        "END\r\n",
        "a write has overtaken"
    );
    // The holder leaves, and is descheduled before it can come back for the batch.
    assert!(holder.release().has_mail);
    cluster.advance(1_000);
    assert_eq!(ask_alone(&mut cluster, blocked, ""), "STORED\r\n");
}

#[test]
fn an_owner_that_is_kept_out_goes_next_and_shuts_others_out_only_briefly() {
    let mut cluster = Cluster::new(Config::default(), 2, 1);
    let (client, key, partitions) =
        (cluster.open(0), key_of_shard(&cluster, 1), Arc::clone(&cluster.shared.partitions));
    let holder = partitions.get(1).latch().try_enter().unwrap();
    for _ in 0..100 {
        cluster.turn(1);
        cluster.advance(200);
    }
    assert!(holder.release().wakes_owner);
    assert!(partitions.get(1).latch().try_enter().is_none(), "a visitor went before the owner");
    // But the owner is descheduled.
    assert_eq!(ask_alone(&mut cluster, client, &format!("get {key}\r\n")), "");
    cluster.advance(1_000);
    assert_eq!(ask_alone(&mut cluster, client, ""), "END\r\n");
}

#[test]
fn many_prefixes_share_a_walk_and_hold_no_closed_connection() {
    let mut cluster = Cluster::new(Config::default(), 2, 1);
    let client = cluster.open(0);
    assert_eq!(ask_alone(&mut cluster, client, &sets(100_000..200_000, 0, 1)), "MN\r\n");
    let turns_before = cluster.turns;
    let crowd: Vec<_> = (100_000..101_100)
        .map(|key| {
            let client = cluster.open(key % 2);
            cluster.send(client, format!("delete_prefix key:{key} noreply\r\n").as_bytes());
            cluster.shut(client);
            client
        })
        .collect();
    (0..6).for_each(|turn| _ = cluster.turn(turn % 2));
    assert!(crowd.iter().all(|&client| cluster.is_closed(client)));
    assert!(cluster.total(Event::PrefixDeleted) < 1_100, "the walk was over before the connections closed");
    cluster.run_until_asleep();
    assert_eq!(cluster.total(Event::PrefixDeleted), 1_100);
    assert!(cluster.turns - turns_before < 200, "{} turns for about 40 tables", cluster.turns - turns_before);
}

#[test]
fn after_a_failed_send_a_connection_runs_its_writes_but_not_its_reads() {
    let mut cluster = Cluster::new(Config { requests_per_round: Some(1), ..Config::default() }, 2, 1);
    let [broken, other] = [0, 1].map(|shard| cluster.open(shard));
    cluster.narrow(broken, 1, usize::MAX);
    cluster.send(broken, ("get a b c\r\nmg d v\r\n".repeat(100) + "set last 0 0 1\r\nx\r\n").as_bytes());
    cluster.run_until_asleep();
    assert_eq!(cluster.reset(broken), 0, "all of it has been delivered");
    cluster.run_until_asleep();
    assert!(cluster.is_closed(broken));
    assert_eq!(cluster.total(Event::GetMiss), 3);
    assert_eq!(cluster.ask(other, b"mg last\r\n"), b"HD\r\n");
}
