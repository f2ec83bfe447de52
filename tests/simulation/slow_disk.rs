//! What a disk that stands still does to the clients that need it, and to those that do not.

use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::config::Config;

use crate::cluster::{Client, Cluster, SECOND_MICROS};
use crate::disk::{Disk, DiskPlan, cluster_with_disk};

const VALUE_BYTES: usize = 20_000;

fn set(id: usize) -> Vec<u8> {
    format!("set {id} 0 0 {VALUE_BYTES}\r\n{}\r\n", "v".repeat(VALUE_BYTES)).into()
}

/// Two shards whose RAM is full. The first keys are on disk, and `small` is in RAM.
fn filled() -> (Cluster, Disk, Client) {
    let config = Config { memory_bytes: 16 << 20, ..Config::default() };
    let plan = DiskPlan { devices: 1, extents_each: 256, slot_bytes: 256 << 10, ..DiskPlan::default() };
    let (mut cluster, mut disk) = cluster_with_disk(config, 2, plan);
    let client = cluster.open(0);
    for id in 0..1200 {
        assert_eq!(cluster.ask(client, &set(id)), b"STORED\r\n");
        disk.finish(&mut cluster, &mut Rng::with_seed(0));
        cluster.advance(100);
    }
    assert_eq!(cluster.ask(client, b"ms small 1\r\nx\r\n"), b"HD\r\n");
    (cluster, disk, client)
}

fn pass(cluster: &mut Cluster, micros: u64) {
    for _ in 0..micros / 1000 {
        cluster.advance(1000);
        cluster.run_until_asleep();
    }
}

#[test]
fn reads_run_side_by_side_and_delay_no_other_connection() {
    let (mut cluster, mut disk, _) = filled();
    let other = cluster.open(0);
    let waiting: Vec<_> = (0..40).map(|_| cluster.open(0)).collect();
    assert_eq!(cluster.ask(waiting[0], b"get 0 1 2 3 4 5 6 7\r\nmd 0\r\n"), b"");
    assert_eq!(cluster.flash_jobs.len(), 8);
    for (id, &client) in waiting.iter().enumerate().skip(1) {
        let appends = format!("append {id} 0 0 1 noreply\r\nx\r\n").repeat(100);
        assert_eq!(cluster.ask(client, format!("{appends}mg {id} s\r\n").as_bytes()), b"");
    }
    let replies = cluster.ask(other, b"mg small v\r\nmg 0 v\r\nmg 1 s\r\n");
    assert_eq!(
        replies, b"VA 1\r\nx\r\nEN\r\nHD s20000\r\n",
        "in no time, and after the waiting client's delete"
    );

    while disk.finish(&mut cluster, &mut Rng::with_seed(0)) {
        pass(&mut cluster, 1000);
    }
    let replies = cluster.take_replies(waiting[0]);
    assert!(replies.starts_with(b"VALUE 0 0 20000\r\nvvv") && replies.ends_with(b"vvv\r\nEND\r\nHD\r\n"));
    waiting[1..].iter().for_each(|&client| assert_eq!(cluster.take_replies(client), b"HD s20100\r\n"));
}

#[test]
fn a_read_that_never_ends_becomes_a_miss_and_its_item_stays() {
    let (mut cluster, mut disk, reader) = filled();
    let writer = cluster.open(1);
    assert_eq!(
        [cluster.ask(reader, b"mg 0 v\r\n"), cluster.ask(writer, b"append 0 0 0 1\r\nx\r\n")],
        [b""; 2]
    );
    pass(&mut cluster, 6 * SECOND_MICROS);
    assert_eq!(cluster.take_replies(reader), b"EN\r\n");
    assert!(cluster.take_replies(writer).starts_with(b"SERVER_ERROR out of memory"));
    assert_eq!(cluster.ask(reader, b"mg 1 v\r\n"), b"EN\r\n", "the next does not wait again");

    disk.finish(&mut cluster, &mut Rng::with_seed(0));
    cluster.run_until_asleep();
    cluster.ask(reader, b"mg 0 v\r\n");
    disk.finish(&mut cluster, &mut Rng::with_seed(0));
    assert!(cluster.ask(reader, b"").starts_with(b"VA 20000\r\nvvv"));
}

#[test]
fn writers_wait_for_a_stalled_disk_for_a_second_and_readers_not_at_all() {
    let (mut cluster, _disk, writer) = filled();
    let reader = cluster.open(0);
    let stored = (1200..1800).take_while(|&id| cluster.ask(writer, &set(id)) == b"STORED\r\n").count();
    assert!((20..200).contains(&stored), "{stored}");
    pass(&mut cluster, SECOND_MICROS * 9 / 10);
    assert_eq!(cluster.ask(reader, b"mg small v\r\n"), b"VA 1\r\nx\r\n");
    assert_eq!((cluster.replies(writer).len(), cluster.total(Event::Evicted)), (0, 0));

    pass(&mut cluster, SECOND_MICROS * 2 / 10);
    assert_eq!(cluster.take_replies(writer), b"STORED\r\n");
    for id in 1800..2300 {
        cluster.send(writer, &set(id));
        pass(&mut cluster, 3000);
        assert_eq!(cluster.take_replies(writer), b"STORED\r\n");
    }
    assert!(cluster.total(Event::Evicted) > 300);
    assert_eq!(cluster.ask(reader, b"mg 0 s\r\n"), b"HD s20000\r\n", "what is on flash stays");
}

/// Flash is nearly full, so all along extents are compacted.
#[test]
fn a_file_that_hangs_stops_no_write_to_the_other() {
    for (hangs_writes, hangs_reads) in [(Some(0), Some(0)), (Some(1), None), (None, Some(0))] {
        let config = Config { memory_bytes: 4 << 20, ..Config::default() };
        let plan = DiskPlan { devices: 2, extents_each: 64, slot_bytes: 256 << 10, ..DiskPlan::default() };
        let ((mut cluster, mut disk), mut random) = (cluster_with_disk(config, 2, plan), Rng::with_seed(0));
        let (client, mut waited_millis, mut written_before) = (cluster.open(0), 0, 0);
        for step in 0..6_000 {
            if step == 3_000 {
                (disk.hangs_writes, disk.hangs_reads) = (hangs_writes, hangs_reads);
                (waited_millis, written_before) = (0, cluster.total(Event::FlashWritten));
            }
            cluster.send(client, &set(random.usize(..900)));
            while cluster.take_replies(client) != b"STORED\r\n" {
                disk.finish(&mut cluster, &mut random);
                pass(&mut cluster, 1000);
                waited_millis += usize::from(cluster.replies(client).is_empty());
                assert!(waited_millis < 600, "writers wait");
            }
        }
        assert!(cluster.total(Event::FlashWritten) > written_before + 2_000);
        assert_eq!(cluster.total(Event::Evicted) + cluster.total(Event::FlashRewriteLost), 0);
    }
}

#[test]
fn copies_of_a_hot_value_between_replies_from_flash_fit_in_the_output() {
    let config = Config { memory_bytes: 16 << 20, ..Config::default() };
    let plan = DiskPlan { devices: 1, extents_each: 256, slot_bytes: 256 << 10, ..DiskPlan::default() };
    let (mut cluster, mut disk) = cluster_with_disk(config, 8, plan);
    let (client, value) = (cluster.open(0), "h".repeat(12_000));
    let mut ask = |cluster: &mut Cluster, request: &[u8]| {
        cluster.send(client, request);
        cluster.run_until_asleep();
        while disk.finish(cluster, &mut Rng::with_seed(0))
            || request.starts_with(b"get") && !cluster.replies(client).ends_with(b"END\r\n")
        {
            assert!(cluster.now().micros < 60 * SECOND_MICROS, "the reply does not end");
            pass(cluster, 1000);
        }
        cluster.take_replies(client)
    };
    for id in 0..10_000 {
        ask(&mut cluster, format!("set {id} 0 0 3000 noreply\r\n{}\r\n", "v".repeat(3_000)).as_bytes());
    }
    ask(&mut cluster, format!("set hot 0 0 12000\r\n{value}\r\n{}", "mg hot\r\n".repeat(3_000)).as_bytes());
    let (hot_reads, flash_reads) = (cluster.total(Event::HotRead), cluster.total(Event::FlashWanted));
    let keys: String = (0..16).map(|id| format!("{} {id}", " hot".repeat(15))).collect();
    let replies = String::from_utf8(ask(&mut cluster, format!("get{keys}\r\n").as_bytes())).unwrap();
    assert_eq!((replies.matches("VALUE ").count(), replies.matches(&value).count()), (256, 240));
    assert!(
        cluster.total(Event::HotRead) > hot_reads && cluster.total(Event::FlashWanted) == flash_reads + 16
    );
}
