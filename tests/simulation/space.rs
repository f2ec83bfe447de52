//! How segments and extents give their space back among large values.

use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::base::flash::Settings;
use shardcached::config::Config;
use shardcached::store::flash::{Flash, FlashRefusal, Layout, Purpose};

use crate::cluster::{Client, Cluster, SECOND_MICROS};
use crate::disk::{Disk, DiskPlan, cluster_with_disk};

/// Compacting such an extent would gain nothing, and so would never end.
#[test]
fn an_extent_whose_only_waste_is_padding_is_not_compacted() {
    let config = Config { memory_bytes: 16 << 20, ..Config::default() };
    let settings = Settings([512, u32::MAX, 2000, 95]);
    let plan =
        DiskPlan { devices: 1, extents_each: 8, slot_bytes: 32 << 10, settings, ..DiskPlan::default() };
    let (mut cluster, mut disk) = cluster_with_disk(config, 1, plan);
    let (client, value) = (cluster.open(0), "v".repeat(13_000));
    for key in 0..1500 {
        cluster.send(client, format!("set {key} 0 0 {} noreply\r\n{value}\r\n", value.len()).as_bytes());
        for _ in 0..4 {
            cluster.run_until_asleep();
            disk.finish(&mut cluster, &mut Rng::with_seed(0));
            cluster.advance(1000);
        }
    }
    assert_eq!(cluster.total(Event::FlashRewritten), 0);
    assert!(cluster.total(Event::FlashEvicted) > 0, "flash was never full");
}

/// The bytes of the one partition's segments after `sets` large values have passed through 1 MiB. Every
/// 250th is followed by a small item, and the small items are all read again and again.
fn segment_bytes_after(sets: usize, plan: DiskPlan) -> u64 {
    let config = Config { memory_bytes: 1 << 20, item_bytes_max: 64 << 10, ..Config::default() };
    let (mut cluster, mut disk) = cluster_with_disk(config, 1, plan);
    let (client, value, mut reads) = (cluster.open(0), "v".repeat(5 * 4096), String::new());
    for key in 0..sets {
        let mut requests = format!("set {key} 0 0 {} noreply\r\n{value}\r\n", value.len());
        if key % 250 == 0 {
            requests += &format!("set small{key} 0 0 1 noreply\r\nx\r\n");
            reads += &format!("mg small{key} q\r\n");
        }
        cluster.ask(client, (requests + if key % 5 == 0 { &reads } else { "" }).as_bytes());
        disk.finish(&mut cluster, &mut Rng::with_seed(0));
        cluster.advance(SECOND_MICROS / 4);
    }
    assert_eq!(cluster.ask(client, reads.as_bytes()), b"HD\r\n".repeat(sets.div_ceil(250)));
    cluster.shard(0).with_store(|store| store.reports().holdings(false).segment_bytes)
}

#[test]
fn small_items_that_outlive_many_large_ones_do_not_keep_a_segment_each() {
    let bytes = segment_bytes_after(15_000, DiskPlan::default());
    assert!(bytes <= 16 * (8 << 10), "{bytes}");
}

#[test]
fn the_stubs_of_large_values_fill_their_segments() {
    let plan = DiskPlan { devices: 1, extents_each: 256, slot_bytes: 256 << 10, ..DiskPlan::default() };
    let bytes = segment_bytes_after(2_500, plan);
    assert!(bytes <= 2_500 * 40 + 12 * (8 << 10), "{bytes}");
}

#[test]
fn new_values_leave_a_compaction_the_room_that_it_needs() {
    let config = Config { memory_bytes: 1 << 20, item_bytes_max: 128 << 10, ..Config::default() };
    let settings = Settings([512, u32::MAX, 2000, 95]);
    let plan =
        DiskPlan { devices: 1, extents_each: 16, slot_bytes: 256 << 10, settings, ..DiskPlan::default() };
    let (mut cluster, mut disk) = cluster_with_disk(config, 1, plan);
    let (client, mut random) = (cluster.open(0), Rng::with_seed(0));
    for _ in 0..2_000 {
        let (key, len) = (random.u32(..120), random.usize(1_000..80_000));
        cluster.send(client, format!("set {key} 0 0 {len} noreply\r\n{}\r\n", "v".repeat(len)).as_bytes());
        cluster.run_until_asleep();
        disk.step(&mut cluster, &mut random);
        cluster.advance(10_000);
    }
    assert_eq!(cluster.total(Event::FlashRewriteLost), 0);
    assert!(cluster.total(Event::FlashRewritten) > 100, "hardly anything was compacted");
}

/// The disk's thread runs only while the request waits, so it has no time to notice anything beforehand.
fn ask_patiently(cluster: &mut Cluster, disk: &mut Disk, client: Client, request: &str) -> Vec<u8> {
    let mut reply = cluster.ask(client, request.as_bytes());
    while reply.is_empty() {
        disk.finish(cluster, &mut Rng::with_seed(0));
        cluster.advance(1000);
        reply = cluster.ask(client, b"");
    }
    reply
}

#[test]
fn without_evictions_the_room_of_scattered_deletes_is_used_at_once_and_nothing_is_lost() {
    for (len, devices, one_in) in [(1_000, 1, 2), (20_000, 1, 2), (20_000, 2, 2), (1_000, 2, 10)] {
        let config = Config { memory_bytes: 4 << 20, evictions: false, ..Config::default() };
        let plan = DiskPlan { devices, extents_each: 16, slot_bytes: 256 << 10, ..DiskPlan::default() };
        let (mut cluster, mut disk) = cluster_with_disk(config, 2, plan);
        let (client, value, mut held, mut next) = (cluster.open(0), "v".repeat(len), Vec::new(), 0);
        let mut ask = |request: String| ask_patiently(&mut cluster, &mut disk, client, &request);
        let mut full = 0;
        for _ in 0..4 {
            while ask(format!("set {next} 0 0 {len}\r\n{value}\r\n")) == b"STORED\r\n" {
                held.push(next);
                next += 1;
            }
            full = full.max(held.len());
            assert!(held.len() > full - full / one_in / 2, "{} of {full} fit, at {len} bytes", held.len());
            let mut is_deleted = (0..).map(|place| place % one_in == 0);
            for key in held.extract_if(.., |_| is_deleted.next().unwrap()) {
                assert_eq!(ask(format!("delete {key}\r\n")), b"DELETED\r\n");
            }
        }
        held.iter().for_each(|key| assert!(ask(format!("mg {key} v\r\n")).starts_with(b"VA")));
    }
}

/// Otherwise a load under `-M` would offer the value for ever.
#[test]
fn flash_that_keeps_its_last_extent_does_not_claim_to_be_ready() {
    let flash = Flash::new(Layout::new(&[1 << 20], 256 << 10).unwrap(), Settings::default(), false);
    flash.begin(&[1, 2, 3, 0], Vec::new());
    for (now, refusal) in [(0, FlashRefusal::Busy), (2 * SECOND_MICROS, FlashRefusal::Stalled)] {
        assert_eq!(flash.append((600, [&[0; 600][..]].into_iter()), Purpose::Spill, now), Err(refusal));
        assert_eq!(flash.readiness(Purpose::Spill, now), Err(refusal));
    }
}
