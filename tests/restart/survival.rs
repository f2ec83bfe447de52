//! What a restart keeps, and what it must not bring back.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::Barrier;
use std::time::Duration;
use std::{fs, thread};

use crate::support::{Client, PATIENCE, Port, Server, Signal, eventually, in_parallel, on_each_driver};
use crate::{Home, assert_holds, assert_logged, fill, key, meta_number, stop, unix_time, value};

#[test]
fn every_way_of_stopping_saves_a_private_file() {
    let ways: [fn(&Server); 5] = [
        |server| server.signal(Signal::SIGTERM),
        |server| server.signal(Signal::SIGINT),
        |server| server.signal(Signal::SIGUSR1),
        |server| server.client().send("shutdown graceful\r\n"),
        |server| server.client().send("shutdown\r\n"),
    ];
    on_each_driver(|io| {
        let (home, flags) = (Home::new(), format!("--io {io} -t 3 -A"));
        let mut server = home.start(&flags);
        for (round, ask_to_stop) in ways.into_iter().enumerate() {
            let (items, mut client) = (100 * (round + 1), server.client());
            fill(&mut client, items - 100..items, 50);
            client.send("set unfinished 0 0 100\r\nhalf");
            ask_to_stop(&server);
            assert_eq!(server.wait().code(), Some(0), "way {round}");
            assert_logged(&server, &format!("saved {items} items"));
            assert_eq!(home.files(), ["cache"]);
            assert_eq!(fs::metadata(home.path("cache")).unwrap().permissions().mode() & 0o7777, 0o600);

            server = home.start(&flags);
            assert_logged(&server, &format!("loaded {items} items"));
            assert_holds(&server, 0..items, 50);
        }
    });
}

#[test]
fn values_flags_and_cas_survive_any_number_of_shards() {
    // Around a page of the store, and around a block of the file, whose records have 38 bytes more.
    let lengths = [0, 1, 100, 4095, 4096, 4097, 70_000, (1 << 20) - 38, (1 << 20) - 37, 3_000_001];
    let mut items: Vec<_> =
        lengths.into_iter().chain(2..300).enumerate().map(|(n, len)| (key(n), len)).collect();
    // The longest key, and one of a zero, a space, CRLF and 0xff.
    items.extend([("k".repeat(250), 5), ("ACANCv8= b".into(), 6)]);

    let home = Home::new();
    let mut server = home.start("-I 4m -t 3");
    let mut client = server.client();
    let mut expected = Vec::new();
    for (number, (key, length)) in items.iter().enumerate() {
        let flags = [0, 1, u32::MAX][number % 3];
        let (key, encoding) = key.split_once(' ').unwrap_or((key, ""));
        client.send(format!("ms {key} {length} {encoding} F{flags} c\r\n"));
        client.send([&value(number, *length)[..], b"\r\n"].concat());
        let reply = client.read_line();
        expected.push(format!("VA {length} f{flags} {} t-1", reply.strip_prefix("HD ").unwrap()));
    }
    for shards in [3, 1, 7, 2] {
        server = home.restart(server, &format!("-I 4m -t {shards}"));
        let mut client = server.client();
        assert_eq!(client.stat("curr_items"), items.len() as u64);
        for (number, (key, length)) in items.iter().enumerate() {
            assert_eq!(client.line(&format!("mg {key} v f c t")), expected[number], "-t {shards}");
            assert!(client.read_block(*length) == value(number, *length), "{key} at -t {shards}");
        }
    }
}

#[test]
fn stale_win_and_access_state_survive() {
    let home = Home::new();
    let server = home.start("-t 3");
    let mut client = server.client();
    for key in ["stale", "stale-won", "read", "unread"] {
        client.set(key, "old");
    }
    let before = [
        ("md stale I", "HD"),
        ("md stale-won I", "HD"),
        ("mg stale-won", "HD X W"),
        ("mg vivified N1000", "HD W"),
        ("mg read", "HD"),
    ];
    let after = [
        ("mg stale", "HD X W"),
        ("mg stale", "HD Z X"),
        ("mg stale-won", "HD Z X"),
        ("mg vivified N1000", "HD Z"),
        ("mg read h", "HD h1"),
        ("mg unread h", "HD h0"),
    ];
    before.iter().for_each(|(request, reply)| assert_eq!(client.line(request), *reply, "{request}"));
    let server = home.restart(server, "-t 2");
    let mut client = server.client();
    after.iter().for_each(|(request, reply)| assert_eq!(client.line(request), *reply, "{request}"));
}

#[test]
fn the_downtime_ages_items() {
    let home = Home::new();
    let server = home.start("-t 2");
    let (mut client, stored_from) = (server.client(), unix_time());
    for (key, ttl) in [("brief", 2), ("lasting", 1000), ("dated", stored_from + 1000), ("idle", 0)] {
        assert_eq!(client.store("set", key, ttl.into(), "v"), "STORED");
    }
    stop(server);
    home.clock.advance(Duration::from_secs(3));

    let server = home.start("-t 3");
    let mut client = server.client();
    assert_eq!(client.stat("curr_items"), 3);
    assert_eq!(client.get("brief"), None);
    let [lasting, dated] = ["lasting", "dated"].map(|key| 1000 - meta_number(&mut client, key, 't').unwrap());
    let idle = meta_number(&mut client, "idle", 'l').unwrap();
    let possible = 3..=u64::from(home.clock.unix_time() - stored_from);
    assert!([lasting, dated, idle].iter().all(|age| possible.contains(age)), "{lasting}, {dated}, {idle}");
}

#[test]
fn a_delayed_flush_still_happens() {
    let home = Home::new().holding(0..100, 10);
    let server = home.start("-t 2");
    assert_eq!(server.client().line("flush_all 3"), "OK");
    let server = home.restart(server, "-t 3");
    home.clock.advance(Duration::from_secs(3));
    eventually(PATIENCE, || server.client().stat("curr_items") == 0);

    fill(&mut server.client(), 0..100, 10);
    assert_eq!(server.client().line("flush_all 1000"), "OK");
    assert_holds(&home.restart(server, "-t 2"), 0..100, 10);
}

#[test]
fn removed_and_replaced_values_stay_gone() {
    let home = Home::new().holding(0..1000, 100);
    let server = home.start("-t 2");
    let mut client = server.client();
    assert_eq!(client.line("flush_all"), "OK");
    fill(&mut client, 0..300, 5000);
    fill(&mut client, 0..300, 20);
    assert_eq!(client.line("delete_prefix key:000002"), "OK");
    for number in 100..150 {
        assert_eq!(client.line(&format!("delete {}", key(number))), "DELETED");
        assert_eq!(client.line(&format!("touch {} -1", key(number + 50))), "TOUCHED");
    }
    assert_holds(&home.restart(server, "-t 3"), 0..100, 20);
}

#[test]
fn removals_that_were_received_before_the_stop_are_finished() {
    for shards in [1, 3] {
        let home = Home::new().holding(0..300_000, 1);
        let mut server = home.start(&format!("-t {shards}"));
        let mut client = server.client();
        // The reply shows that the server has the rest, which takes it many more turns.
        client.send("mn\r\ndelete_prefix key:001 noreply\r\ndelete_prefix key:002 noreply\r\n");
        assert_eq!(client.read_line(), "MN");
        server.signal(Signal::SIGTERM);
        // As if the cache were so large that each took seconds.
        assert_logged(&server, "stopping");
        home.clock.advance(Duration::from_secs(3));
        assert!(server.wait().success());
        assert_holds(&home.start("-t 2"), 0..100_000, 1);
    }
}

#[test]
fn new_cas_values_lie_above_all_earlier_ones() {
    let generate = |client: &mut Client| -> BTreeSet<u64> {
        fill(client, 0..200, 1);
        (0..200).map(|number| meta_number(client, &key(number), 'c').unwrap()).collect()
    };
    let (home, mut highest) = (Home::new(), 0);
    for shards in [7, 1, 3, 2] {
        let server = home.start(&format!("-t {shards}"));
        let mut client = server.client();
        let values = generate(&mut client);
        assert!(values.len() == 200 && values.first() > Some(&highest), "after {highest}: {values:?}");
        // One shard runs far ahead, and no item is left to tell of it.
        client.set_all((0..2000).map(|_| ("busy".to_owned(), "v")));
        highest = meta_number(&mut client, "busy", 'c').unwrap();
        assert_eq!(client.line("flush_all"), "OK");
        // Nor does a run without CAS values forget it.
        stop(home.restart(server, "-t 2 -C"));
    }
}

#[test]
fn a_cas_read_before_the_restart_works_once_after_it() {
    let home = Home::new().holding(0..1, 1);
    let server = home.start("-t 2");
    let cas = meta_number(&mut server.client(), &key(0), 'c').unwrap();
    let server = home.restart(server, "-t 3");
    let request = format!("cas {} 0 0 1 {cas}\r\nx", key(0));
    assert_eq!([(); 2].map(|()| server.client().line(&request)), ["STORED", "EXISTS"]);

    let server = home.restart(server, "-t 2 -C");
    assert_eq!(meta_number(&mut server.client(), &key(0), 'c'), Some(0));
    let server = home.restart(server, "-t 2");
    assert!(meta_number(&mut server.client(), &key(0), 'c') > Some(cas));
}

#[test]
fn an_immediate_restart_under_load_keeps_every_acknowledged_write() {
    const WRITERS: usize = 6;
    on_each_driver(|io| {
        let (home, port) = (Home::new(), Port::reserve());
        let flags = format!("--io {io} -t 3 -l 127.0.0.1:{port}");
        let (mut first, all_writing) = (home.start(&flags), Barrier::new(WRITERS + 1));
        let count_until_closed = |writer| {
            let mut client = first.client();
            client.set(&key(writer), "0");
            all_writing.wait();
            let (mut stream, mut acknowledged) = (client.stream(), 0_u64);
            let mut replies = BufReader::new(stream).lines().map_while(Result::ok);
            while stream.write_all(format!("incr {} 1\r\n", key(writer)).as_bytes()).is_ok()
                && let Some(reply) = replies.next()
            {
                acknowledged = reply.parse().unwrap();
            }
            acknowledged
        };
        let (counts, second) = thread::scope(|scope| {
            let writers = scope.spawn(|| in_parallel(WRITERS, count_until_closed));
            all_writing.wait();
            eventually(PATIENCE, || first.client().stat("incr_hits") > 200);
            first.signal(Signal::SIGTERM);
            let second = home.start(&flags);
            (writers.join().unwrap(), second)
        });
        assert_eq!(first.wait().code(), Some(0));
        for (writer, count) in counts.into_iter().enumerate() {
            let found = String::from_utf8(second.client().get(&key(writer)).unwrap()).unwrap();
            assert!([count, count + 1].contains(&found.trim().parse().unwrap()), "{found} after {count}");
        }
    });
}
