//! One connection's commands take effect in the order sent, also across keys and without replies.
//!
//! Keys land on shards by a secret seed, so each test tries several pairs of them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::on_each_server;
use crate::support::{Client, in_parallel};

const PAIRS: usize = 8;

fn number(value: &[u8]) -> usize {
    str::from_utf8(value).unwrap().parse().unwrap()
}

#[test]
fn no_update_under_a_lock_is_lost_though_nobody_waits_for_the_write() {
    const CLIENTS: usize = 4;
    const UPDATES: usize = 150;
    let update = |client: &mut Client, lock: &str, session: &str| {
        while client.store("add", lock, 0, "held") != "STORED" {}
        let next = (client.get(session).map_or(0, |value| number(&value)) + 1).to_string();
        client
            .send(format!("set {session} 0 0 {} noreply\r\n{next}\r\ndelete {lock} noreply\r\n", next.len()));
    };
    on_each_server(&[], |server| {
        for pair in 0..PAIRS {
            let (lock, session) = (format!("lock:{pair}"), format!("session:{pair}"));
            in_parallel(CLIENTS, |_| {
                let mut client = server.client();
                (0..UPDATES).for_each(|_| update(&mut client, &lock, &session));
                assert_eq!(client.line("mn"), "MN");
            });
            assert_eq!(number(&server.client().get(&session).unwrap()), CLIENTS * UPDATES);
        }
    });
}

#[test]
fn a_reader_that_sees_the_flag_sees_the_data_written_before_it() {
    const READERS: usize = 3;
    const VERSIONS: usize = 200;
    // Long rounds leave the writer time for both writes between a read being parsed and being run.
    const DEPTH: usize = 128;
    on_each_server(&["-t", "8"], |server| {
        for pair in 0..PAIRS {
            let (flag, data, is_over) =
                (format!("flag:{pair}"), format!("data:{pair}"), AtomicBool::new(false));
            let write = |client: &mut Client, version: usize| {
                client.set(&data, version.to_string());
                client.set(&flag, version.to_string());
                // Time for the readers to borrow the new values.
                std::thread::sleep(Duration::from_micros(200));
            };
            write(&mut server.client(), 0);
            let reads = format!("get {flag} {data}\r\n").repeat(DEPTH);
            in_parallel(1 + READERS, |role| {
                let mut client = server.client();
                if role == 0 {
                    (1..VERSIONS).for_each(|version| write(&mut client, version));
                    is_over.store(true, Relaxed);
                }
                while !is_over.load(Relaxed) {
                    client.send(&reads);
                    for values in [(); DEPTH].map(|()| client.read_values()) {
                        let (flag, data) = (number(&values[0].1), number(&values[1].1));
                        assert!(data >= flag, "flag {flag} came with data {data}");
                    }
                }
            });
        }
        assert!(server.client().stat("hot_copy_hits") > 0);
    });
}

#[test]
fn a_lone_clients_requests_run_by_visit_unless_they_must_be_forwarded() {
    on_each_server(&["--no-hot-copies"], |server| {
        let mut client = server.client();
        (0..300).for_each(|key| client.set(&key.to_string(), "v"));
        let (stats, always_forwards) =
            (client.stats(), client.stats_of("settings").text("always_forward") == "yes");
        let [forwarded, visits] = ["forwarded_requests", "visits"].map(|name| stats.number(name));
        assert!(
            forwarded > 100 && if always_forwards { visits == 0 } else { visits > forwarded / 2 },
            "{stats:?}"
        );
    });
}
