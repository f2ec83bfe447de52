//! A set within `-I` succeeds, whatever the cache holds and however it is divided.

use crate::support::in_parallel;
use crate::{MIB, OUT_OF_MEMORY, count_present, key, store, value, with_server};

/// Flags, `-m`, and the size of the large items.
const LARGE_ITEMS: [(&str, u64, usize); 4] = [
    ("-t 2 -m 16 -I 4m", 16, 3_000_000),
    ("-t 16 -m 16 -I 4m", 16, 3_000_000),
    ("-t 64 -m 64", 64, 1_000_000),
    ("-m 2", 2, 1_000_000),
];

#[test]
fn large_items_evict_their_way_into_a_full_cache() {
    for (flags, memory_mib, size) in LARGE_ITEMS {
        with_server(flags, |server| {
            let mut client = server.client();
            store(&mut client, 1_000..1_000 + memory_mib * 1_300, 900);
            assert!(client.stat("evictions") > 0);
            for id in 0..20 {
                client.set(&key(id), value(id, size));
                assert_eq!(count_present(&mut client, id..id + 1, size), 1, "item {id}");
            }
        });
    }
}

#[test]
fn many_connections_store_large_items_at_once() {
    for (flags, memory_mib, size) in LARGE_ITEMS {
        with_server(flags, |server| {
            store(&mut server.client(), 1_000..1_000 + memory_mib * 1_300, 900);
            in_parallel(16, |index| {
                let mut client = server.client();
                for id in (0..3).map(|round| index as u64 * 3 + round) {
                    client.set(&key(id), value(id, size));
                }
            });
            assert!(count_present(&mut server.client(), 0..48, size) > 0);
        });
    }
}

#[test]
fn the_smallest_cache_keeps_recent_items() {
    with_server("-m 2", |server| {
        let mut client = server.client();
        store(&mut client, 0..50_000, 100);
        assert!(client.stat("evictions") > 0);
        assert_eq!(count_present(&mut client, 49_000..50_000, 100), 1_000);
    });
}

#[test]
fn a_terabyte_cache_takes_only_what_it_holds() {
    with_server("-t 2 -m 1048576", |server| {
        let mut client = server.client();
        assert_eq!(client.stat("limit_maxbytes"), 1 << 40);
        store(&mut client, 0..20_000, 100);
        store(&mut client, 20_000..20_005, 1_000_000);
        assert_eq!(count_present(&mut client, 0..20_000, 100), 20_000);
        assert_eq!(count_present(&mut client, 20_000..20_005, 1_000_000), 5);
        assert!(server.peak_resident_bytes() < 64 * MIB, "{} bytes", server.peak_resident_bytes());
    });
}

#[test]
fn without_evictions_a_full_cache_refuses_sets_and_keeps_its_items() {
    for size in [900, 200_000] {
        with_server("-t 2 -m 16 -M", |server| {
            let mut client = server.client();
            let mut stored = 0;
            let refusal = loop {
                match client.store("set", &key(stored), 0, value(stored, size)) {
                    reply if reply == "STORED" => stored += 1,
                    reply => break reply,
                }
                assert!(stored * size as u64 <= 16 * MIB, "more is stored than fits");
            };
            assert_eq!(refusal, OUT_OF_MEMORY);
            assert!(stored * size as u64 > 8 * MIB, "refused after only {stored} items");
            assert_eq!(count_present(&mut client, 0..stored + 1, size), stored);
            assert_eq!(client.stat("evictions"), 0);

            (0..stored / 2).for_each(|id| client.send(format!("delete {} noreply\r\n", key(id))));
            assert_eq!(client.line("mn"), "MN");
            client.set(&key(stored), value(stored, size));
        });
    }
}
