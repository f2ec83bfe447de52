//! Reads that take no latch, and requests that share one visit.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use shardcached::base::counters::Event;
use shardcached::config::Config;
use shardcached::sys::preemption;

use crate::cases::{ask_alone, key_of_shard, sets};
use crate::cluster::{Client, Cluster, SECOND_MICROS};

fn set(key: &str, value: &str) -> String {
    format!("set {key} 0 0 {}\r\n{value}\r\n", value.len())
}

fn gets(key: &str, count: usize) -> String {
    format!("get {key}\r\n").repeat(count)
}

fn hit(key: &str, value: &str) -> String {
    format!("VALUE {key} 0 {}\r\n{value}\r\nEND\r\n", value.len())
}

/// A client of shard 0, and a key that it has made hot in partition 1.
fn with_hot_key(config: Config, shards: usize, value: &str) -> (Cluster, Client, String) {
    let mut cluster = Cluster::new(config, shards, 1);
    let (client, key) = (cluster.open(0), key_of_shard(&cluster, 1));
    cluster.ask(client, (set(&key, value) + &gets(&key, 10)).as_bytes());
    (cluster, client, key)
}

#[test]
fn hot_reads_are_answered_while_their_latch_is_held() {
    for len in [0, 100, 1_500, 4_096, 11_000] {
        let value: String = ('a'..='w').cycle().take(len).collect();
        let (mut cluster, client, key) = with_hot_key(Config::default(), 8, &value);
        let (newcomer, partitions) = (cluster.open(2), Arc::clone(&cluster.shared.partitions));
        let _holder = partitions.get(1).try_enter().unwrap();
        assert_eq!(ask_alone(&mut cluster, client, &gets(&key, 5)), hit(&key, &value).repeat(5));
        let meta = cluster.ask(newcomer, format!("mg {key} s v\r\nmg {key} k\r\n").as_bytes());
        assert_eq!(meta, format!("VA {len} s{len}\r\n{value}\r\nHD k{key}\r\n").as_bytes());
    }
}

#[test]
fn a_write_keeps_its_item_in_the_table() {
    let (mut cluster, client, key) = with_hot_key(Config::default(), 2, "a");
    let inside = cluster.shared.partitions.get(1).requests();
    let requests = [set(&key, "bb"), gets(&key, 10), set(&key, "c"), gets(&key, 30)].concat();
    let replies = ["STORED\r\n", &hit(&key, "bb").repeat(10), "STORED\r\n", &hit(&key, "c").repeat(30)];
    assert_eq!(ask_alone(&mut cluster, client, &requests), replies.concat());
    assert_eq!(cluster.shared.partitions.get(1).requests() - inside, 2);
}

#[test]
fn a_key_that_is_mostly_written_leaves_the_table() {
    let (mut cluster, client, key) = with_hot_key(Config::default(), 2, "a");
    let traffic = (set(&key, "b").repeat(10) + &gets(&key, 1)).repeat(50);
    ask_alone(&mut cluster, client, &traffic);
    let hot_reads = cluster.total(Event::HotRead);
    ask_alone(&mut cluster, client, &traffic);
    assert_eq!(cluster.total(Event::HotRead), hot_reads);
    ask_alone(&mut cluster, client, &gets(&key, 1_000));
    assert!(cluster.total(Event::HotRead) > hot_reads + 400, "it does not come back");
}

#[test]
fn the_busiest_of_many_partitions_gets_few_of_a_skewed_loads_requests() {
    const SHARDS: usize = 64;
    let weights = (1..=20_000).map(|rank: i32| f64::from(rank).powf(-1.2));
    let sums: Vec<_> =
        weights.scan(0.0, |sum, weight| Some(std::mem::replace(sum, *sum + weight) + weight)).collect();
    for always_forward in [false, true] {
        let mut cluster = Cluster::new(Config { always_forward, ..Config::default() }, SHARDS, 1);
        let clients: Vec<_> = (0..4 * SHARDS).map(|number| cluster.open(number % SHARDS)).collect();
        cluster.ask(clients[0], sets(0..sums.len(), 0, 100).as_bytes());
        let (mut random, mut before) = (fastrand::Rng::with_seed(1), Vec::new());
        let inside = |cluster: &Cluster| {
            Vec::from_iter((0..SHARDS).map(|n| cluster.shared.partitions.get(n).requests()))
        };
        for sweep in 0..200 {
            if sweep == 100 {
                before = inside(&cluster);
            }
            for &client in &clients {
                let point = random.f64() * sums[sums.len() - 1];
                let key = format!("key:{}", sums.partition_point(|&sum| sum < point));
                let request =
                    if random.u32(..100) == 0 { set(&key, &"w".repeat(100)) } else { gets(&key, 1) };
                cluster.send(client, request.as_bytes());
            }
            cluster.run_until_asleep();
        }
        let busiest = inside(&cluster).iter().zip(before).map(|(now, before)| now - before).max().unwrap();
        let share = busiest as f64 / (100 * clients.len()) as f64;
        assert!(share < 0.015, "{share} with always_forward {always_forward}");
    }
}

#[test]
fn whether_and_when_an_item_was_read_is_exact_though_the_table_answered() {
    let (mut cluster, client, key) = with_hot_key(Config::default(), 2, "a");
    let look = |cluster: &mut Cluster| ask_alone(cluster, client, &format!("mg {key} h l u\r\n"));
    ask_alone(&mut cluster, client, &set(&key, "b"));
    cluster.advance(SECOND_MICROS);
    assert_eq!(look(&mut cluster), "HD h0 l1\r\n");
    let hot_reads = cluster.total(Event::HotRead);
    assert_eq!(ask_alone(&mut cluster, client, &gets(&key, 1)), hit(&key, "b"));
    assert_eq!(cluster.total(Event::HotRead), hot_reads + 1);
    assert_eq!(look(&mut cluster), "HD h1 l0\r\n");
    let first_read = set(&key, "c") + &format!("mg {key} h\r\n").repeat(2);
    assert_eq!(ask_alone(&mut cluster, client, &first_read), "STORED\r\nHD h0\r\nHD h1\r\n");
}

#[test]
fn an_item_that_only_the_table_serves_is_not_evicted() {
    let (mut cluster, client, key) =
        with_hot_key(Config { memory_bytes: 2 << 20, ..Config::default() }, 2, "a");
    // Ten turnovers within one second.
    for first in (0..20_000).step_by(50) {
        ask_alone(&mut cluster, client, &sets(first..first + 50, 0, 1_000));
        assert_eq!(ask_alone(&mut cluster, client, &gets(&key, 4)), hit(&key, "a").repeat(4));
    }
    assert!(cluster.total(Event::Evicted) > 15_000 && cluster.total(Event::HotRead) > 1_000);
}

#[test]
fn a_new_hot_key_gets_a_slot_among_many_warm_ones() {
    let mut cluster = Cluster::new(Config::default(), 2, 1);
    let client = cluster.open(0);
    ask_alone(&mut cluster, client, &sets(0..501, 0, 1));
    let warm =
        |hot: usize| (0..500).map(|key| gets(&format!("key:{key}"), 1) + &gets("key:500", hot)).collect();
    let [warm, mixed]: [String; 2] = [0, 1].map(warm);
    ask_alone(&mut cluster, client, &warm.repeat(10));
    let hot_reads = cluster.total(Event::HotRead);
    ask_alone(&mut cluster, client, &mixed.repeat(20));
    assert!(cluster.total(Event::HotRead) - hot_reads > 9_000);
}

#[test]
fn rounds_for_a_contended_partition_share_a_stay() {
    let mut cluster = Cluster::new(Config::default(), 2, 1);
    let (clients, key) = ([0; 12].map(|shard| cluster.open(shard)), key_of_shard(&cluster, 1));
    let partitions = Arc::clone(&cluster.shared.partitions);
    for _ in 0..30 {
        let holder = partitions.get(1).try_enter().unwrap();
        assert_eq!(ask_alone(&mut cluster, clients[0], &set(&key, "a")), "");
        drop(holder);
        cluster.advance(1_000);
        assert_eq!(ask_alone(&mut cluster, clients[0], ""), "STORED\r\n");
    }
    // Requests for the other partition would otherwise end each stay.
    let requests = set(&key, "b") + &gets(&key_of_shard(&cluster, 0), 1);
    clients.iter().for_each(|&client| cluster.send(client, requests.as_bytes()));
    let (stays, batches) = (Rc::new(Cell::new((0, false))), cluster.total(Event::BatchSent));
    let seen = Rc::clone(&stays);
    preemption::set_hook(Some(Rc::new(move || {
        let ((count, was_held), is_held) = (seen.get(), !partitions.get(1).latch().looks_free());
        seen.set((count + usize::from(is_held && !was_held), is_held));
    })));
    cluster.turn(0);
    preemption::set_hook(None);
    assert!(clients.iter().all(|&client| cluster.replies(client) == b"STORED\r\nEND\r\n"));
    assert_eq!((stays.get().0, cluster.total(Event::BatchSent)), (1, batches));
}

#[test]
fn a_stay_evicts_only_a_slice_and_runs_only_a_few_requests_for_others() {
    let mut cluster = Cluster::new(Config { memory_bytes: 16 << 20, ..Config::default() }, 2, 1);
    let (client, key) = (cluster.open(0), key_of_shard(&cluster, 1));
    ask_alone(&mut cluster, client, &sets(0..200_000, 0, 100));
    assert!(cluster.total(Event::Evicted) > 50_000);
    let crowd = [0; 100].map(|shard| cluster.open(shard));
    let partitions = Arc::clone(&cluster.shared.partitions);
    let holder = partitions.get(1).try_enter().unwrap();
    crowd.iter().for_each(|&client| cluster.send(client, set(&key, "a").as_bytes()));
    cluster.turn(0);
    drop(holder);
    cluster.advance(1_000);

    // What each stay has run and has removed is seen when it has ended.
    let most = Rc::new(Cell::new((0, 0)));
    let (seen, last) = (Rc::clone(&most), Cell::new(None));
    preemption::set_hook(Some(Rc::new(move || {
        let Some(stay) = partitions.get(1).try_enter() else { return };
        let now = (partitions.get(1).requests(), stay.items());
        let (before, (requests, removed)) = (last.replace(Some(now)).unwrap_or(now), seen.get());
        seen.set((requests.max(now.0 - before.0), removed.max(before.1.saturating_sub(now.1))));
    })));
    ask_alone(&mut cluster, client, &sets(200_000..210_000, 0, 100));
    preemption::set_hook(None);
    assert!(crowd.iter().all(|&client| cluster.replies(client) == b"STORED\r\n"));
    assert!(matches!(most.get(), (1..=32, 1..=32)), "{:?}", most.get());
}
