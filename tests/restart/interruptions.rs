//! Servers caught in the middle of a save or a load.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

use crate::support::{PATIENCE, Port, Server, Signal, eventually};
use crate::{Home, assert_holds, assert_logged, fill, key, stop, value};

const ITEMS: usize = 40_000;
const VALUE_BYTES: usize = 1000;
const CACHE_BYTES: u64 = (ITEMS * VALUE_BYTES) as u64;
/// A save or a load is brief, so a busy host may let it slip by.
const ATTEMPTS: usize = 50;
/// Longer than the time between lines of progress, and than a successor waits for a server that serves.
const LONG_PAUSE: Duration = Duration::from_millis(2500);

fn large_home() -> Home {
    Home::new().holding(0..ITEMS, VALUE_BYTES)
}

fn allocated_bytes(path: &Path) -> Option<u64> {
    fs::metadata(path).ok().map(|file| file.blocks() * 512)
}

/// Suspends the server at a moment when `is_due`. False if it logs `last_words` first.
fn suspend(server: &Server, last_words: &str, is_due: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !is_due() && !server.log().contains(last_words) {
        assert!(Instant::now() < deadline, "the server never logged {last_words:?}");
        thread::sleep(Duration::from_micros(200));
    }
    server.signal(Signal::SIGSTOP);
    let changes = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
    waitid(Id::Pid(Pid::from_raw(server.pid().cast_signed())), changes).unwrap();
    let is_caught = is_due();
    if !is_caught {
        server.signal(Signal::SIGCONT);
    }
    is_caught
}

/// A server suspended when it has written between `percent` and `percent + 30` of the cache.
fn caught_saving(home: &Home, flags: &str, percent: u64) -> Server {
    let is_due = || {
        let written = allocated_bytes(&home.path("cache.saving"));
        written.is_some_and(|bytes| (percent..percent + 30).contains(&(bytes * 100 / CACHE_BYTES)))
    };
    for _ in 0..ATTEMPTS {
        let mut server = home.start(flags);
        server.signal(Signal::SIGTERM);
        if suspend(&server, "items to ", is_due) {
            return server;
        }
        assert_eq!(server.wait().code(), Some(0));
    }
    panic!("no save was caught");
}

/// A server suspended while it loads, at a moment when `is_due`.
fn caught_loading(home: &Home, is_due: impl Fn(&Server) -> bool) -> Server {
    for _ in 0..ATTEMPTS {
        let server = home.spawn("-t 2");
        if suspend(&server, "listening", || home.path("cache.loading").exists() && is_due(&server)) {
            return server;
        }
        stop(server);
    }
    panic!("no load was caught");
}

#[test]
fn a_kill_while_serving_brings_no_old_value_back() {
    let home = Home::new().holding(0..100, 10);
    let mut server = home.start("-t 2");
    assert_holds(&server, 0..100, 10);
    fill(&mut server.client(), 0..50, 20);
    server.stop(Signal::SIGKILL);
    assert!(home.files().is_empty());
    assert_holds(&home.start("-t 2"), 0..0, 0);
}

#[test]
fn a_kill_during_a_save_or_a_load_leaves_an_empty_start() {
    for leftover in ["cache.saving", "cache.loading"] {
        let home = large_home();
        let mut killed = match leftover {
            "cache.saving" => caught_saving(&home, "-t 2", 30),
            _ => caught_loading(&home, |server| server.resident_bytes() > CACHE_BYTES / 2),
        };
        killed.stop(Signal::SIGKILL);
        assert_eq!(home.files(), [leftover]);

        let server = home.start("-t 2");
        assert_holds(&server, 0..0, 0);
        assert_logged(&server, &format!("{leftover}\", which an interrupted server left behind"));
        assert!(home.files().is_empty());
        fill(&mut server.client(), 0..10, 10);
        assert_holds(&home.restart(server, "-t 2"), 0..10, 10);
    }
}

#[test]
fn a_successor_waits_for_a_slow_save_that_logs_its_progress() {
    let (home, port, metrics_port) = (large_home(), Port::reserve(), Port::reserve());
    let flags = format!("-t 2 -l 127.0.0.1:{port} --metrics 127.0.0.1:{metrics_port}");
    let mut first = caught_saving(&home, &flags, 20);
    let mut second = home.spawn(&flags);
    eventually(PATIENCE, || second.log().contains("waiting for another server"));
    thread::sleep(LONG_PAUSE);
    first.signal(Signal::SIGCONT);
    assert_eq!(first.wait().code(), Some(0));
    assert_logged(&first, "saving: ");
    second.wait_until_serving();
    assert_holds(&second, 0..ITEMS, VALUE_BYTES);
}

#[test]
fn a_client_waits_for_a_slow_load_that_logs_its_progress() {
    let home = large_home();
    let server = caught_loading(&home, |server| {
        server.log().contains(&format!("loading {ITEMS} items"))
            && server.resident_bytes() < CACHE_BYTES * 3 / 4
    });
    let (mut client, last) = (server.client(), ITEMS - 1);
    client.send(format!("get {}\r\n", key(last)));
    home.clock.advance(LONG_PAUSE);
    server.signal(Signal::SIGCONT);
    assert!(client.read_values() == [(key(last), value(last, VALUE_BYTES))]);
    assert_logged(&server, &format!(" of {ITEMS} items"));
}

#[test]
fn a_stop_during_a_load_saves_everything_again() {
    let home = large_home();
    let mut server = caught_loading(&home, |_| true);
    server.signal(Signal::SIGTERM);
    assert_eq!(server.stop(Signal::SIGCONT).code(), Some(0));
    assert_holds(&home.start("-t 3"), 0..ITEMS, VALUE_BYTES);
}

#[test]
fn the_server_and_a_file_on_tmpfs_never_both_hold_the_cache() {
    let empty_bytes = Home::new().start("-t 2").resident_bytes();
    // Large values lie in memory of another kind.
    for value_bytes in [VALUE_BYTES, 100 * VALUE_BYTES] {
        let home = Home::under(Path::new("/dev/shm"));
        let home = home.holding(0..CACHE_BYTES as usize / value_bytes, value_bytes);
        let held_bytes = |server: &Server| server.resident_bytes().saturating_sub(empty_bytes);

        let server = caught_loading(&home, |server| held_bytes(server) > CACHE_BYTES * 3 / 4);
        let unread_bytes = allocated_bytes(&home.path("cache.loading")).unwrap();
        assert!(unread_bytes < CACHE_BYTES * 2 / 3, "{value_bytes} B: the file still takes {unread_bytes}");
        server.signal(Signal::SIGCONT);
        stop(server);

        let unwritten_bytes = held_bytes(&caught_saving(&home, "-t 2", 70));
        assert!(unwritten_bytes < CACHE_BYTES * 2 / 3, "{value_bytes} B: still resident: {unwritten_bytes}");
    }
}
