//! What becomes of the items, and of commands that come before they have moved.

use std::time::Duration;

use shardcached::transfer::formats::handover::ITEMS;

use crate::relay::{Relay, THROUGH_RELAY};
use crate::support::Signal;
use crate::{Site, await_log, count_held, fill, key, value};

#[test]
fn items_keep_their_values_flags_cas_expiry_and_state() {
    let site = Site::new();
    let (old, mut client) = (site.start("-I 4m"), site.client());
    let lengths = [0, 1, 4095, 4096, 4097, 32_767, 40_960, 65_536, 100_000, 3_000_001];
    lengths.iter().for_each(|&len| client.set(&key(len), value(len, len)));
    assert_eq!(client.line("ms plain 1 F77 T5000\r\nx"), "HD");
    assert_eq!(client.line("ms stale 1\r\ny"), "HD");
    assert_eq!(client.line("md stale I"), "HD");
    assert_eq!(client.line("mg stale"), "HD X W");
    client.set("deleted", "z");
    let last_cas: u64 = client.line("mg deleted c")[4..].parse().unwrap();
    assert_eq!(client.line("delete deleted"), "DELETED");
    let plain = client.line("mg plain f c u");

    let _new = site.replace(old, "-I 4m -t 3");
    lengths.iter().for_each(|&len| assert!(client.get(&key(len)) == Some(value(len, len)), "{len}"));
    assert_eq!(client.line("mg plain h"), "HD h0");
    assert_eq!(client.line("mg plain f c"), plain);
    assert!((4900..=5000).contains(&client.line("mg plain t")[4..].parse::<u32>().unwrap()));
    assert_eq!(client.line("mg stale"), "HD Z X");
    assert_eq!(client.get("deleted"), None);
    client.set("deleted", "z");
    assert!(client.line("mg deleted c")[4..].parse::<u64>().unwrap() > last_cas);
    assert_eq!(client.stat("restored_items"), lengths.len() as u64 + 2);
}

#[test]
fn a_delayed_flush_stays_due() {
    let site = Site::new();
    let (old, mut client) = (site.start(""), site.client());
    client.set("k", "v");
    assert_eq!(client.line("flush_all 100"), "OK");
    let _new = site.replace(old, "");
    assert!(client.get("k").is_some());
    site.clock.advance(Duration::from_secs(100));
    assert_eq!(client.get("k"), None);
}

#[test]
fn commands_act_on_items_that_have_not_moved_yet() {
    let site = Site::new();
    let (mut old, mut client) = (site.start(""), site.client());
    fill(&mut client, 0..200_000, 100);
    client.set_all(
        [("n", "7"), ("a", "b"), ("d", "x"), ("s", "old"), ("p:1", "x")].map(|(k, v)| (k.into(), v)),
    );
    let relay = Relay::slow(&site);
    let new = site.start(THROUGH_RELAY);

    let requests =
        "incr n 1\r\nappend a 0 0 1\r\nc\r\ndelete d\r\nadd key:199999 0 0 1\r\nx\r\nset s 0 0 3\r\nnew\r\n";
    client.send(format!("version\r\n{requests}delete_prefix p:\r\nget p:1 absent\r\n"));
    assert!(client.read_line().starts_with("VERSION"));
    for reply in ["8", "STORED", "DELETED", "NOT_STORED", "STORED", "OK", "END"] {
        assert_eq!(client.read_line(), reply);
    }
    assert_eq!(client.line("delete_prefix key:1999"), "OK");
    assert!(client.stat("curr_items") < 199_000, "the items moved too soon for this test");
    relay.hurry();
    await_log(&new, "took over");
    assert_eq!(old.wait().code(), Some(0));
    let found = client.get_many(&["n", "a", "d", "s", "p:1"].map(String::from));
    assert_eq!(found, [("n", "8"), ("a", "bc"), ("s", "new")].map(|(k, v)| (k.into(), v.into())));
    assert_eq!(count_held(&mut client, 0..200_000, 100), 200_000 - 111);
}

#[test]
fn a_flush_holds_for_the_items_that_have_not_moved_yet() {
    let site = Site::new();
    let (mut old, mut client) = (site.start(""), site.client());
    fill(&mut client, 0..50_000, 100);
    let relay = Relay::holding(&site, ITEMS, 3);
    let new = site.start(THROUGH_RELAY);
    relay.await_hold();
    assert_eq!(client.line("flush_all"), "OK");
    relay.hurry();
    client.set("after", "v");
    await_log(&new, "took over");
    assert_eq!(old.wait().code(), Some(0));
    assert_eq!((count_held(&mut client, 0..50_000, 100), client.stat("curr_items")), (0, 1));
}

#[test]
fn a_prefix_that_is_being_deleted_does_not_come_back() {
    let site = Site::new();
    let (old, mut client) = (site.start(""), site.client());
    fill(&mut client, 0..100_000, 10);
    // Each walks the whole index, so that one is under way whenever the successor comes.
    let prefixes = 100..200;
    client.send(prefixes.clone().map(|prefix| format!("delete_prefix key:{prefix}\r\n")).collect::<String>());
    let _new = site.replace(old, "");
    prefixes.for_each(|_| assert_eq!(client.read_line(), "OK"));
    assert_eq!(count_held(&mut client, 0..100_000, 10), 100_000 - 100 * 111);
}

#[test]
fn more_deleted_prefixes_than_it_can_remember_lose_no_other_item() {
    const PREFIXES: usize = 4200;
    let site = Site::new();
    let (mut old, mut client) = (site.start("-m 8"), site.client());
    // Few, since each deletion walks them all.
    fill(&mut client, 0..1000, 4000);
    let relay = Relay::slow(&site);
    let new = site.start(&format!("-m 8 {THROUGH_RELAY}"));
    let others = (1..PREFIXES).map(|number| format!("delete_prefix other:{number}:\r\n"));
    client.send(others.collect::<String>() + "delete_prefix key:99\r\n");
    (0..4096).for_each(|_| assert_eq!(client.read_line(), "OK"));
    relay.hurry();
    (4096..PREFIXES).for_each(|_| assert_eq!(client.read_line(), "OK"));
    await_log(&new, "took over");
    assert_eq!((old.wait().code(), count_held(&mut client, 0..1000, 4000)), (Some(0), 1000 - 11));
}

#[test]
fn a_limit_that_a_command_has_set_stays_until_the_flag_changes() {
    let site = Site::new();
    let (old, mut client) = (site.start("-m 8"), site.client());
    assert_eq!(client.line("cache_memlimit 32"), "OK");
    fill(&mut client, 0..20_000, 1000);
    let second = site.replace(old, "-m 8");
    assert_eq!((count_held(&mut client, 0..20_000, 1000), client.stat("limit_maxbytes")), (20_000, 32 << 20));
    let _third = site.replace(second, "-m 16");
    assert_eq!(client.stat("limit_maxbytes"), 16 << 20);
}

#[test]
fn a_smaller_successor_keeps_the_newest_and_what_fits_its_item_limit() {
    let site = Site::new();
    let (old, mut client) = (site.start(""), site.client());
    fill(&mut client, 0..40_000, 1000);
    client.set("large", vec![0; 600_000]);
    let _new = site.replace(old, "-m 16 -I 512k -t 1 --no-compression");
    assert_eq!(count_held(&mut client, 35_000..40_000, 1000), 5000);
    assert_eq!((count_held(&mut client, 0..5000, 1000), client.get("large")), (0, None));
}

#[test]
fn a_full_cache_without_evictions_loses_nothing() {
    let site = Site::new();
    let (old, mut client) = (site.start("-m 8 -M --no-compression"), site.client());
    fill(&mut client, 0..10_000, 1000);
    let held = count_held(&mut client, 0..10_000, 1000);
    assert!((5000..10_000).contains(&held));
    let _new = site.replace(old, "-m 8 -M -t 3 --no-compression");
    assert_eq!(count_held(&mut client, 0..10_000, 1000), held);
}

#[test]
fn both_together_stay_near_the_limit_while_clients_write() {
    const LIMIT_BYTES: u64 = 128 << 20;
    for len in [200, 20_000] {
        let (site, count) = (Site::new(), LIMIT_BYTES as usize / len);
        let (mut old, mut client) = (site.start("-m 128"), site.client());
        fill(&mut client, 0..count, len);
        let relay = Relay::holding(&site, ITEMS, 1200);
        let new = site.start(&format!("-m 128 {THROUGH_RELAY}"));
        std::thread::scope(|scope| {
            scope.spawn(|| fill(&mut client, count..2 * count, len));
            relay.await_hold();
            let together = old.resident_bytes() + new.resident_bytes();
            relay.hurry();
            let allowed = LIMIT_BYTES * 11 / 10 + 2 * ((8 + 2 * 2) << 20);
            assert!(together <= allowed, "{} MiB with values of {len} bytes", together >> 20);
        });
        assert_eq!(old.wait().code(), Some(0));
    }
}

#[test]
fn the_predecessors_index_shrinks_as_its_items_leave() {
    let site = Site::new();
    let mut old = site.start("-m 128");
    let empty = old.resident_bytes();
    // The index is over a fifth of their memory.
    fill(&mut site.client(), 0..1_500_000, 4);
    let full = old.resident_bytes() - empty;
    // That is all but a twentieth of the items.
    let relay = Relay::holding(&site, ITEMS, 1500);
    let _new = site.start(&format!("-m 128 {THROUGH_RELAY}"));
    relay.await_hold();
    let left = old.resident_bytes().saturating_sub(empty);
    relay.hurry();
    assert_eq!(old.wait().code(), Some(0));
    assert!(left < full / 4, "{left} of {full} bytes");
}

#[test]
fn the_memory_file_goes_to_the_successor_which_saves_all_items() {
    let site = Site::new();
    let (mut old, mut client) = (site.start("-e cache"), site.client());
    fill(&mut client, 0..50_000, 100);
    let relay = Relay::holding(&site, ITEMS, 3);
    let mut new = site.start(&format!("-e cache {THROUGH_RELAY}"));
    relay.await_hold();
    new.signal(Signal::SIGTERM);
    await_log(&new, "stopping");
    relay.hurry();
    assert_eq!((old.wait().code(), new.wait().code()), (Some(0), Some(0)));
    assert!(!old.log().contains("saving"));
    let _third = site.start("-e cache");
    assert_eq!(count_held(&mut site.client(), 0..50_000, 100), 50_000);
}

#[test]
fn a_successor_removes_a_saved_cache_that_is_older_than_what_it_takes() {
    let site = Site::new();
    let mut first = site.start("-e cache");
    site.client().set("k", "old");
    first.stop(Signal::SIGTERM);
    let second = site.start("");
    site.client().set("k", "new");
    let _third = site.replace(second, "-e cache");
    assert_eq!(site.client().get("k").unwrap(), b"new");
    assert!(!site.path("cache").exists());
}
