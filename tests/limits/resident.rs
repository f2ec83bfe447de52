//! Resident memory stays within `-m`, is taken on demand, and is given back.

use std::time::Duration;

use crate::support::{PATIENCE, Server, eventually, in_parallel, with_drivers_in_turn};
use crate::{MIB, key, start, store, value, with_server};

fn overhead_bytes(shards: u64) -> u64 {
    (8 + 2 * shards) * MIB
}

fn assert_peak_within_64_mib(server: &Server, shards: u64) {
    server.assert_peak_within(64, shards);
    assert!(server.client().stat("memory_used_bytes") <= 64 * MIB);
}

#[test]
fn the_peak_includes_the_index_and_survives_changes_of_size() {
    for (shards, io) in with_drivers_in_turn([2, 8]) {
        let server = &start(&format!("-t {shards} -m 64"), io);
        let mut client = server.client();
        // Large items fill the memory first, so the index must take its room from them.
        store(&mut client, 0..1_000, 100_000);
        store(&mut client, 1_000..1_600_000, 4);
        store(&mut client, 2_000_000..2_020_000, 5_000);
        assert!(client.stat("evictions") > 0);
        assert_peak_within_64_mib(server, shards);
    }
}

#[test]
fn the_peak_includes_large_values_in_transit() {
    with_server("-t 2 -m 64", |server| {
        store(&mut server.client(), 100..80_000, 1_000);
        in_parallel(48, |index| {
            let (mut client, id) = (server.client(), index as u64 % 8);
            for _ in 0..5 {
                client.set(&key(id), value(id, 1_000_000));
                assert!(client.get(&key(id)).is_none_or(|found| found == value(id, 1_000_000)));
            }
        });
        assert_peak_within_64_mib(server, 2);
    });
}

/// Where a system page holds several of ours, each value that stays keeps its neighbours' pages resident.
#[test]
fn the_peak_includes_the_holes_between_large_values() {
    with_server("-t 2 -m 64 -M", |server| {
        let mut client = server.client();
        store(&mut client, 0..13_000, 4096);
        let deleted = (0..13_000).filter(|id| id % 4 > 0);
        client.send(deleted.map(|id| format!("delete {} noreply\r\n", key(id))).collect::<String>());
        let stored = (100_000..)
            .take_while(|&id| client.store("set", &key(id), 0, value(id, 3000)) == "STORED")
            .count();
        assert!(stored > 1000, "{stored} items");
        assert_peak_within_64_mib(server, 2);
    });
}

#[test]
fn memory_is_taken_on_demand() {
    with_server("-t 2 -m 4096", |server| {
        assert!(server.resident_bytes() < overhead_bytes(2), "{} bytes", server.resident_bytes());
        store(&mut server.client(), 0..20_000, 1_000);
        let resident = server.resident_bytes();
        assert!(resident < 24 * MIB + overhead_bytes(2), "{resident} bytes");
    });
}

#[test]
fn memory_is_given_back_after_flush_all() {
    with_server("-t 2 -m 256", |server| {
        let mut client = server.client();
        store(&mut client, 0..400_000, 100);
        store(&mut client, 400_000..400_100, 500_000);
        assert!(server.resident_bytes() > 90 * MIB);
        assert_eq!(client.line("flush_all"), "OK");
        eventually(PATIENCE, || server.resident_bytes() < overhead_bytes(2) + 4 * MIB);
    });
}

#[test]
fn memory_is_given_back_after_mass_expiry() {
    with_server("-t 2 -m 256", |server| {
        let mut client = server.client();
        store(&mut client, 0..100_000, 500);
        store(&mut client, 100_000..100_100, 500_000);
        assert!(server.resident_bytes() > 90 * MIB);
        client.send((0..100_100).map(|id| format!("touch {} 2 noreply\r\n", key(id))).collect::<String>());
        assert_eq!(client.line("mn"), "MN");
        server.clock().advance(Duration::from_secs(2));
        eventually(PATIENCE, || server.resident_bytes() < overhead_bytes(2) + 4 * MIB);
        eventually(PATIENCE, || client.stat("memory_used_bytes") < 2 * MIB);
    });
}
