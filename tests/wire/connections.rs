//! How many connections the server keeps, for how long, and how they share it.

use std::sync::RwLock;
use std::thread;
use std::time::Duration;

use crate::support::{PATIENCE, eventually};
use crate::{namespace, on_each_server};

const LIMIT: usize = 60;

#[test]
fn a_client_beyond_the_limit_is_refused_until_another_leaves() {
    on_each_server(&["-c", &LIMIT.to_string()], |server| {
        let mut admitted = Vec::new();
        let mut refused = loop {
            let mut client = server.client();
            match client.line("mn").as_str() {
                "MN" => admitted.push(client),
                "ERROR Too many open connections" => break client,
                other => panic!("{other}"),
            }
            assert!(admitted.len() <= LIMIT);
        };
        assert_eq!(refused.read_until_closed(), b"");
        assert!(admitted.len() > LIMIT / 2, "only {} were admitted", admitted.len());
        assert_eq!(admitted[0].stat("rejected_connections"), 1);
        admitted.pop();
        eventually(PATIENCE, || server.client().line("mn") == "MN");
    });
}

#[test]
fn without_maxconns_fast_a_client_beyond_the_limit_waits_its_turn() {
    on_each_server(&["-c", &LIMIT.to_string(), "-o", "no_maxconns_fast"], |server| {
        let mut watcher = server.client();
        assert_eq!(watcher.line("mn"), "MN");
        let departure = RwLock::new(());
        thread::scope(|scope| {
            let _nobody_leaves_yet = departure.write();
            for _ in 0..LIMIT + 20 {
                scope.spawn(|| {
                    let mut client = server.client();
                    assert_eq!(client.line("mn"), "MN");
                    drop(departure.read());
                });
            }
            eventually(PATIENCE, || watcher.stat("listen_disabled_num") > 0);
            assert!(watcher.stat("curr_connections") <= LIMIT as u64);
        });
    });
}

#[test]
fn an_idle_connection_is_closed_and_a_busy_one_kept() {
    on_each_server(&["-o", "idle_timeout=300"], |server| {
        let (mut busy, mut idle) = (server.client(), server.client());
        assert_eq!(idle.line("mn"), "MN");
        let mut kicks_after = |seconds| {
            server.clock().advance(Duration::from_secs(seconds));
            busy.stat("idle_kicks")
        };
        assert_eq!([kicks_after(0), kicks_after(200)], [0, 0]);
        kicks_after(102);
        assert_eq!(idle.read_until_closed(), b"");
        assert_eq!(busy.stat("idle_kicks"), 1);
    });
}

#[test]
fn a_pipeline_longer_than_its_round_yields_and_still_finishes() {
    on_each_server(&["-R", "2"], |server| {
        let mut client = server.client();
        client.set("n", "0");
        client.send("incr n 1\r\n".repeat(2000));
        for count in 1..=2000 {
            assert_eq!(client.read_line(), count.to_string());
        }
        assert!(client.stat("conn_yields") > 0);
    });
}

/// The kernel counts the acknowledgements that its timer has sent, so the test needs no clock. It counts for
/// a network namespace, so the server and the client get their own.
#[test]
fn a_client_with_nagles_algorithm_never_waits_for_a_delayed_acknowledgement() {
    const ROUNDS: usize = 40;
    if !namespace::enter() {
        return;
    }
    let large = "x".repeat(32 << 10);
    let cases: [&[&str]; 5] = [
        &["set k 0 0 1 noreply\r\nx\r\n", "touch k 0\r\n"],
        &["mg absent v q\r\n", "mn\r\n"],
        &["set k 0 0 1\r\n", "x", "\r\n"],
        &["set k 0 0 32768\r\n", &large, "\r\n"],
        &["set k 0 0 163841\r\n", &large.repeat(4), &large, "x", "\r\n"],
    ];
    on_each_server(&[], |server| {
        for writes in cases {
            let (mut client, before) = (server.client(), namespace::tcp_counter("DelayedACKs"));
            client.stream().set_nodelay(false).unwrap();
            for _ in 0..ROUNDS {
                writes.iter().for_each(|write| client.send(write));
                assert!(["TOUCHED", "MN", "STORED"].contains(&&*client.read_line()));
            }
            // A thread that waits 40 ms for a CPU causes one too.
            let delayed = namespace::tcp_counter("DelayedACKs") - before;
            assert!(delayed < ROUNDS / 2, "{delayed} after {:?}", writes[0]);
        }
    });
}
