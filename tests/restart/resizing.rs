//! Restarts with other limits, and of caches that are full.

use std::time::Duration;

use crate::{Home, assert_holds, assert_logged, count_held, fill, key, stop, value};

#[test]
fn the_most_recently_used_stay_under_a_smaller_limit() {
    for (value_bytes, flags) in [(10, "-t 2"), (10, "-t 2 -M"), (500, "-t 5"), (20_000, "-t 1")] {
        // A tenth takes 2 MiB, so the smaller cache has room for nearly four.
        let tenth = (2 << 20) / (value_bytes + 42);
        let (reread, older, newest) = (0..tenth, tenth..5 * tenth, 9 * tenth..10 * tenth);
        let home = Home::new();
        let server = home.start("-t 3 -m 64");
        let mut client = server.client();
        fill(&mut client, 0..older.end, value_bytes);
        // Access times are whole seconds.
        home.clock.advance(Duration::from_millis(1100));
        fill(&mut client, older.end..newest.end, value_bytes);
        assert_eq!(count_held(&mut client, reread.clone(), value_bytes), tenth);

        let server = home.restart(server, &format!("-m 8 {flags}"));
        let mut client = server.client();
        let held = [reread, older, newest].map(|items| count_held(&mut client, items, value_bytes));
        assert_eq!(held, [tenth, 0, tenth], "{value_bytes} B, {flags}");
        let stats = client.stats();
        assert!(stats.number("curr_items") > 3 * tenth as u64, "{value_bytes} B, {flags}: {stats:?}");
        assert_eq!(stats.number("evictions"), 0);
        assert!(stats.number("bytes") <= 8 << 20 && stats.number("limit_maxbytes") == 8 << 20, "{stats:?}");
    }
}

#[test]
fn a_full_cache_stays_full_and_goes_on_evicting() {
    let home = Home::new();
    let server = home.start("-t 3 -m 16");
    fill(&mut server.client(), 0..200_000, 100);
    let before = server.client().stat("curr_items");
    let server = home.restart(server, "-t 3 -m 16");
    let mut client = server.client();
    let after = client.stat("curr_items");
    assert!(after * 100 >= before * 97, "{after} of {before} items");
    assert_eq!(count_held(&mut client, 150_000..200_000, 100), 50_000);

    fill(&mut client, 200_000..300_000, 100);
    assert_eq!(count_held(&mut client, 290_000..300_000, 100), 10_000);
    assert!(client.stat("bytes") <= 16 << 20);
}

#[test]
fn a_full_cache_without_evictions_loses_nothing() {
    for value_bytes in [100, 20_000] {
        let home = Home::new();
        let server = home.start("-t 3 -m 32 -M");
        let offered = (40 << 20) / (value_bytes + 32);
        let mut client = server.client();
        // In slices, since the errors must be read.
        for start in (0..offered).step_by(200) {
            let request = |number| {
                let head = format!("ms {} {value_bytes} q\r\n", key(number));
                [head.as_bytes(), &value(number, value_bytes), b"\r\n"].concat()
            };
            client.send((start..offered.min(start + 200)).map(request).collect::<Vec<_>>().concat());
            client.send("mn\r\n");
            while client.read_line() != "MN" {}
        }
        let held = client.stat("curr_items") as usize;
        assert!(held > offered / 2 && held < offered);

        let server = home.restart(server, "-t 24 -m 32 -M");
        let mut client = server.client();
        assert_eq!(count_held(&mut client, 0..offered, value_bytes), held, "{value_bytes} B");
        let is_refused = |number| client.store("set", &key(number), 0, value(0, 50_000)) != "STORED";
        assert!((offered..offered + 100).any(is_refused), "-M is off after the load");
    }
}

#[test]
fn restarts_without_evictions_neither_add_room_nor_lose_items() {
    for (value_bytes, rounds) in [(1000, 20), (20_000, 5)] {
        let (home, first) = (Home::new(), (7 << 20) / (value_bytes + 50));
        let (mut server, mut counts) = (home.start("-t 3 -m 8 -M"), vec![first]);
        fill(&mut server.client(), 0..first, value_bytes);
        for round in 0..rounds {
            let (mut client, mut held) = (server.client(), counts[round]);
            assert_eq!(client.stat("curr_items"), held as u64, "{value_bytes} B: {counts:?}");
            // Until every partition has refused.
            for refusal in 0..30 {
                let start = held;
                let mut set = |number: usize| {
                    client.store(
                        "set",
                        &format!("{round}:{refusal}:{number}"),
                        0,
                        value(first + start + number, value_bytes),
                    )
                };
                held += (0..).take_while(|&number| set(number) == "STORED").count();
            }
            counts.push(held);
            server = home.restart(server, "-t 3 -m 8 -M");
        }
        assert!(counts[rounds] <= counts[1] + counts[1] / 16, "{value_bytes} B: {counts:?}");
    }
}

#[test]
fn a_larger_limit_keeps_everything_and_can_be_used() {
    let home = Home::new();
    let server = home.start("-t 2 -m 8");
    fill(&mut server.client(), 0..5_000, 1000);
    let server = home.restart(server, "-t 4 -m 64");
    fill(&mut server.client(), 5_000..20_000, 1000);
    assert_holds(&server, 0..20_000, 1000);
}

#[test]
fn a_limit_that_a_command_has_set_stays_until_the_flag_changes() {
    let home = Home::new();
    let server = home.start("-t 2 -m 8");
    assert_eq!(server.client().line("cache_memlimit 32"), "OK");
    fill(&mut server.client(), 0..20_000, 1000);
    let server = home.restart(server, "-t 2 -m 8");
    assert_holds(&server, 0..20_000, 1000);
    assert_eq!(home.restart(server, "-t 2 -m 16").client().stat("limit_maxbytes"), 16 << 20);
}

#[test]
fn items_above_a_smaller_item_limit_are_left_out() {
    let home = Home::new();
    let server = home.start("-t 2 -I 4m");
    let mut client = server.client();
    fill(&mut client, 0..100, 1000);
    fill(&mut client, 100..101, 200_000);
    fill(&mut client, 101..102, 3_000_000);
    stop(server);
    let server = home.start("-t 2 -I 100k");
    assert_holds(&server, 0..100, 1000);
    assert_logged(&server, "2 were flushed or did not fit");
}
