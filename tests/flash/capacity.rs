//! What is kept, and what makes room.

use crate::support::{PATIENCE, eventually, in_parallel, on_each_driver};
use crate::{Home, count_held, fill, key, move_to_disk, value};

#[test]
fn nothing_is_evicted_while_flash_has_room() {
    on_each_driver(|io| {
        for len in [430, 2000, 100_000] {
            let home = Home::new();
            let server = home.start(&format!("-t 2 -m 16 --io {io} -o ext_path=a:32m,ext_path=b:64m"));
            let each = (10 << 20) / len;
            in_parallel(4, |part| fill(&mut server.client(), part * each..(part + 1) * each, len));
            let mut client = server.client();
            assert_eq!(count_held(&mut client, 0..4 * each, len), 4 * each, "values of {len}");
            let stats = client.stats();
            assert_eq!(stats.number("evictions"), 0);
            assert!(stats.number("flash_device_bytes_written") <= (4 * each * len) as u64);
            server.assert_peak_within(16 + 10, 2);
        }
    });
}

#[test]
fn small_items_stay_while_large_values_can_make_room() {
    let home = Home::new();
    let server = home.start("-t 2 -m 16 -o ext_path=flash:128m");
    let mut client = server.client();
    for step in 0..50 {
        fill(&mut client, 1000 * step..1000 * (step + 1), 100);
        fill(&mut client, 100_000 + 100 * step..100_000 + 100 * (step + 1), 10_000);
    }
    assert_eq!(count_held(&mut client, 0..50_000, 100), 50_000);
    assert_eq!(count_held(&mut client, 100_000..105_000, 10_000), 5000);
}

#[test]
fn with_more_keys_than_ram_holds_the_oldest_go() {
    let home = Home::new();
    let server = home.start("-t 2 -m 4 -o ext_path=flash:128m");
    let mut client = server.client();
    fill(&mut client, 0..120_000, 512);
    assert_eq!(count_held(&mut client, 0..1000, 512), 0);
    assert_eq!(count_held(&mut client, 80_000..120_000, 512), 40_000);
    let stats = client.stats();
    assert_eq!(stats.number("extstore_bytes_used"), 512 * stats.number("extstore_objects_used"));
    server.assert_peak_within(4 + 10, 2);
}

#[test]
fn full_flash_evicts_the_oldest_and_keeps_what_is_in_use() {
    on_each_driver(|io| {
        let home = Home::new();
        let server = home.start(&format!("-t 2 -m 8 --io {io} -o ext_path=flash:32m,ext_recache_rate=0"));
        let mut client = server.client();
        fill(&mut client, 0..100, 5000);
        move_to_disk(&mut client, 100);
        for step in 1..100 {
            assert_eq!(count_held(&mut client, 0..50, 5000), 50, "step {step}");
            fill(&mut client, 200 * step..200 * (step + 1), 5000);
        }
        assert_eq!(count_held(&mut client, 50..8000, 5000), 0);
        assert_eq!(count_held(&mut client, 14_000..20_000, 5000), 6000);
        let stats = client.stats();
        assert!(
            stats.number("extstore_page_evictions") > 0 && stats.number("extstore_compact_rescues") >= 50
        );
        assert_eq!(stats.number("evictions") + stats.number("extstore_compact_lost"), 0);
    });
}

#[test]
fn the_room_of_overwritten_items_is_used_before_anything_is_evicted() {
    let home = Home::new();
    let server = home.start("-t 2 -m 8 -o ext_path=flash:32m");
    let (mut client, mut random) = (server.client(), fastrand::Rng::with_seed(1));
    fill(&mut client, 0..4400, 5000);
    client.set_all((0..20_000).map(|_| random.usize(..2200) * 2).map(|id| (key(id), value(id, 5000))));
    assert_eq!(count_held(&mut client, 0..4400, 5000), 4400);
    assert!(client.stat("extstore_compact_rescues") > 0);
}

#[test]
fn deleted_expired_and_flushed_items_free_their_extents() {
    let home = Home::new();
    let server = home.start("-t 2 -m 8 -o ext_path=flash:32m");
    let mut client = server.client();
    for removal in ["delete K", "touch K 1", "flush_all", "delete_prefix key:"] {
        fill(&mut client, 0..400, 50_000);
        assert!(client.stat("extstore_pages_used") > 5);
        (0..400).for_each(|id| _ = client.line(&removal.replace('K', &key(id))));
        eventually(PATIENCE, || {
            client.stat("extstore_pages_used") == 1 && client.stat("extstore_bytes_used") == 0
        });
    }
}

#[test]
fn without_evictions_flash_fills_and_then_writes_are_refused() {
    let home = Home::new();
    let server = home.start("-t 2 -m 8 -M -o ext_path=flash:16m");
    let mut client = server.client();
    let stored =
        (0..10_000).take_while(|&id| client.store("set", &key(id), 0, value(id, 5000)) == "STORED").count();
    assert!((4000..5100).contains(&stored), "{stored}");
    assert_eq!(count_held(&mut client, 0..stored, 5000), stored);
}

#[test]
fn a_long_run_of_small_items_is_not_evicted_for_the_large_ones_behind_it() {
    let home = Home::new();
    let server = home.start("-t 1 -m 64 -o ext_path=flash:128m");
    let mut client = server.client();
    fill(&mut client, 0..130_000, 200);
    fill(&mut client, 200_000..200_600, 100_000);
    assert_eq!((client.stat("curr_items"), client.stat("evictions")), (130_600, 0));
}

#[test]
fn clients_that_do_not_read_cost_no_items_and_hold_up_no_writes() {
    let home = Home::new();
    let server = home.start("-t 2 -m 32 -o ext_path=flash:64m");
    let mut client = server.client();
    fill(&mut client, 0..140, 500_000);
    let request = format!("get {}\r\n", (0..140).map(key).collect::<Vec<_>>().join(" "));
    let mut idlers: Vec<_> = (0..40).map(|_| server.client()).collect();
    idlers.iter_mut().for_each(|idler| idler.send(&request));
    eventually(PATIENCE, || client.stat("get_extstore") >= 40);
    assert!(client.stat("curr_items") > 100);

    let (opened, mut next) = (client.stat("extstore_page_allocs"), 1000);
    eventually(PATIENCE, || {
        next += 20;
        fill(&mut client, next..next + 20, 100_000);
        client.stat("extstore_page_allocs") > opened + 40
    });
}

#[test]
fn pipelined_appends_to_values_on_flash_wait_for_room() {
    let home = Home::new();
    let server = home.start("-t 2 -m 32 -o ext_path=flash:256m");
    fill(&mut server.client(), 0..300, 300_000);
    in_parallel(30, |part| {
        let (mut client, ids) = (server.client(), 10 * part..10 * (part + 1));
        client.send(ids.clone().map(|id| format!("append {} 0 0 1\r\nx\r\n", key(id))).collect::<String>());
        ids.for_each(|_| assert_eq!(client.read_line(), "STORED"));
    });
    server.assert_peak_within(32 + 18, 2);
}

#[test]
fn appends_to_very_large_values_all_succeed_within_the_bound_on_memory() {
    for (clients, evictions) in [(1, ""), (6, "-M")] {
        let home = Home::new();
        let server = home.start(&format!("-t 2 -m 64 -I 16m {evictions} -o ext_path=flash:512m"));
        fill(&mut server.client(), 0..12, 15_000_000);
        in_parallel(clients, |part| {
            let (mut client, ids) = (server.client(), (part..12).step_by(clients));
            client
                .send(ids.clone().map(|id| format!("append {} 0 0 1\r\nx\r\n", key(id))).collect::<String>());
            ids.for_each(|_| assert_eq!(client.read_line(), "STORED"));
        });
        server.assert_peak_within(64 + 9 + 15 + if clients > 1 { 8 } else { 0 }, 2);
        assert!(server.client().get(&key(1)) == Some([&value(1, 15_000_000)[..], b"x"].concat()));
    }
}
