//! What is evicted, and what must not be.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;

use crate::support::{Client, PATIENCE, eventually, with_drivers_in_turn};
use crate::{MIB, count_present, key, start, store, value, with_server};

/// The header, the key and the entry in the index.
const ITEM_OVERHEAD_BYTES: usize = 20 + 16 + 12;

#[test]
fn a_cache_full_of_small_items_makes_room_for_larger_ones() {
    with_server("-t 2 -m 16", |server| {
        let mut client = server.client();
        store(&mut client, 100..30_000, 900);
        assert!(client.stat("evictions") > 0);
        store(&mut client, 0..100, 50_000);
        assert_eq!(count_present(&mut client, 0..100, 50_000), 100);
    });
}

#[test]
fn sessions_that_were_read_outlast_a_flood_of_unread_values() {
    for ((shards, reads), io) in with_drivers_in_turn([(1, 2), (2, 1), (16, 2)]) {
        let server = start(&format!("-t {shards} -m 64"), io);
        let mut client = server.client();
        store(&mut client, 0..50_000, 200);
        (0..reads).for_each(|_| assert_eq!(count_present(&mut client, 0..50_000, 200), 50_000));
        store(&mut server.client(), 100_000..106_000, 50_000);
        let kept = count_present(&mut client, 0..50_000, 200);
        assert!(kept >= 45_000, "{kept}");
        assert_eq!(count_present(&mut client, 105_800..106_000, 50_000), 200);
    }
}

/// Overwrites, deletes and appends at random, with live data just under 80% of `memory_bytes`.
fn churn(client: &mut Client, memory_bytes: usize, size_max: usize) {
    let live_bytes_max = memory_bytes * 79 / 100;
    // Enough keys that the limit, not their number, bounds the live data.
    let keys = (3 * memory_bytes / (size_max + 2 * ITEM_OVERHEAD_BYTES)) as u64;
    let mut rng = Rng::with_seed(size_max as u64);
    let mut model: HashMap<u64, Vec<u8>> = HashMap::new();
    let (mut live_bytes, mut written_bytes, mut pipeline) = (0, 0, Vec::new());
    while written_bytes < 4 * memory_bytes {
        let (id, data) = (rng.u64(..keys), value(rng.u64(..), rng.usize(..size_max)));
        let old = model.remove(&id);
        // A new value exists beside the old one for a moment.
        let fits = live_bytes + old.as_ref().map_or(0, Vec::len) + data.len() < live_bytes_max;
        live_bytes -= old.as_ref().map_or(0, |old| old.len() + ITEM_OVERHEAD_BYTES);
        let (verb, data, new) = match (rng.u32(..10), old) {
            (1..4, Some(old)) if fits && old.len() < size_max => {
                let tail = &data[..data.len() / 8];
                ("append", tail, [&old, tail].concat())
            }
            (1.., _) if fits => ("set", &data[..], data.clone()),
            _ => {
                pipeline.extend(format!("delete {} noreply\r\n", key(id)).bytes());
                continue;
            }
        };
        pipeline.extend(format!("{verb} {} 0 0 {} noreply\r\n", key(id), data.len()).bytes());
        pipeline.extend([data, b"\r\n"].concat());
        live_bytes += new.len() + ITEM_OVERHEAD_BYTES;
        written_bytes += new.len() + ITEM_OVERHEAD_BYTES;
        model.insert(id, new);
        if pipeline.len() > 64 << 10 {
            client.send(std::mem::take(&mut pipeline));
        }
    }
    client.send(pipeline);

    assert!(live_bytes > memory_bytes * 7 / 10, "only {live_bytes} bytes were live");
    assert_eq!(client.stat("evictions"), 0, "with values of up to {size_max} bytes");
    for ids in model.keys().copied().collect::<Vec<_>>().chunks(200) {
        let keys: Vec<_> = ids.iter().copied().map(key).collect();
        let found = client.get_many(&keys).into_iter().map(|(_, value)| value);
        assert!(found.eq(ids.iter().map(|id| model[id].clone())), "an item is lost or wrong");
    }
}

#[test]
fn churn_evicts_nothing_while_live_data_is_under_four_fifths() {
    for (size_max, io) in with_drivers_in_turn([400, 20_000, 400_000]) {
        churn(&mut start("-t 2 -m 32", io).client(), 32 * MIB as usize, size_max);
    }
}

#[test]
fn unevenly_filled_shards_evict_nothing_while_live_data_is_under_four_fifths() {
    // Seven items cannot spread evenly over four shards: one holds far more than its quarter.
    const SIZE: usize = 6_500_000;
    with_server("-t 4 -m 64 -I 8m", |server| {
        let mut client = server.client();
        for id in 0..35 {
            if id >= 7 {
                assert_eq!(client.line(&format!("delete {}", key(id - 7))), "DELETED");
            }
            client.set(&key(id), value(id, SIZE));
        }
        assert_eq!(count_present(&mut client, 28..35, SIZE), 7);
        assert_eq!(client.stat("evictions"), 0);
    });
}

/// Stores lasting items under `ids`, each followed by two that live for a second.
fn store_among_short_lived(client: &mut Client, ids: std::ops::Range<u64>) {
    let filler = "x".repeat(1_000);
    let mut pipeline = Vec::new();
    for id in ids {
        pipeline.extend(format!("set {} 0 0 1000 noreply\r\n", key(id)).bytes());
        pipeline.extend(value(id, 1_000));
        pipeline.extend(format!("\r\nset a:{id} 0 1 1000 noreply\r\n{filler}\r\n").bytes());
        pipeline.extend(format!("set b:{id} 0 1 1000 noreply\r\n{filler}\r\n").bytes());
    }
    client.send(pipeline);
    assert_eq!(client.line("mn"), "MN");
}

#[test]
fn expired_items_go_without_being_read() {
    with_server("-t 2 -m 64", |server| {
        let mut client = server.client();
        store(&mut client, 0..8_000, 1_000);
        let lasting_bytes = client.stat("bytes");
        store_among_short_lived(&mut client, 0..8_000);
        server.clock().advance(Duration::from_secs(1));
        eventually(PATIENCE, || client.stat("curr_items") == 8_000);
        assert_eq!(client.stat("bytes"), lasting_bytes);
    });
}

#[test]
fn expired_items_go_before_any_live_one() {
    with_server("-t 2 -m 32", |server| {
        let mut client = server.client();
        store_among_short_lived(&mut client, 0..8_000);
        server.clock().advance(Duration::from_millis(2_100));
        store(&mut client, 8_000..24_000, 1_000);
        assert_eq!(count_present(&mut client, 0..24_000, 1_000), 24_000);
        assert_eq!(client.stat("evictions"), 0);
    });
}
