//! Successors that do not start, and either process killed at each step.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use nix::unistd::geteuid;
use shardcached::transfer::formats::handover::{
    CONNECTION, END, FROZEN, HELLO, ITEMS, MOVED, OFFER, TAKE, WANTED,
};

use crate::relay::{Relay, THROUGH_RELAY};
use crate::support::{Client, PATIENCE, Server, Signal, eventually};
use crate::{Site, await_log, count_held, fill, key};

const ITEM_COUNT: usize = 20_000;
/// The kind of message at which the handover stands, and how many of them have passed.
const STEPS: [(u8, usize); 11] = [
    (HELLO, 0),
    (OFFER, 0),
    (TAKE, 0),
    (FROZEN, 0),
    (CONNECTION, 0),
    (ITEMS, 0),
    (ITEMS, 20),
    (WANTED, 0),
    (MOVED, 0),
    (END, 0),
    (END, 1),
];

#[test]
fn a_successor_that_fails_to_start_leaves_the_server_as_it_was() {
    let site = Site::new();
    let (old, mut client) = (site.start("-P pid -e cache"), site.client());
    client.set("k", "v");
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let busy = format!("--metrics {}", busy.local_addr().unwrap());
    for flags in ["--no-such-flag", "-Y absent", "-e absent/cache", &busy] {
        assert!(!site.spawn(&format!("-P pid -e cache {flags}")).wait().success(), "{flags}");
        assert_eq!((client.get("k"), site.client().stat("pid")), (Some("v".into()), old.pid().into()));
        assert_eq!(fs::read_to_string(site.path("pid")).unwrap(), format!("{}\n", old.pid()));
    }
    let _new = site.replace(old, "-e cache");
    assert_eq!(client.get("k").unwrap(), b"v");
}

#[test]
fn a_server_on_other_addresses_does_not_take_over() {
    let site = Site::new();
    let (old, mut client) = (site.start(""), site.client());
    client.set("k", "v");
    let mut other = Server::spawn(&["--handover", site.path("handover").to_str().unwrap()]);
    assert_eq!(other.wait().code(), Some(71));
    assert!(other.log().contains("listens on none of this server's addresses"));
    assert_eq!((client.get("k"), site.client().stat("pid")), (Some("v".into()), old.pid().into()));
}

#[test]
fn a_caller_that_makes_no_sense_is_turned_away() {
    let site = Site::new();
    let (old, mut client) = (site.start(""), site.client());
    for message in [&b"get k\r\n"[..], b"\x01\0\0\0\0", b"\x04\0\0\0\0", b"\x01"] {
        let mut caller = Client::over(UnixStream::connect(site.path("handover")).unwrap());
        caller.send(message);
        assert_eq!(caller.read_until_closed()[0], 3, "a refusal");
        assert_eq!(client.stat("pid"), old.pid().into());
    }
    site.replace(old, "");
}

#[test]
fn a_file_at_the_path_is_not_replaced() {
    let site = Site::new();
    fs::write(site.path("handover"), "mine").unwrap();
    let mut server = site.spawn("");
    assert_eq!(server.wait().code(), Some(71));
    assert!(server.log().contains("is not a socket"));
    assert_eq!(fs::read(site.path("handover")).unwrap(), b"mine");
}

#[test]
fn only_the_same_user_takes_over() {
    let site = Site::new();
    fs::set_permissions(&site.directory, fs::Permissions::from_mode(0o777)).unwrap();
    let old = site.start("-u 65534");
    assert_eq!(fs::metadata(site.path("handover")).unwrap().permissions().mode() & 0o777, 0o600);
    if !geteuid().is_root() {
        return crate::support::skip("the other users, whom only root can become");
    }
    for (flags, cause) in [("-u 65533", "Permission denied"), ("", "it runs as user 65534")] {
        let mut other = site.spawn(flags);
        assert_eq!(other.wait().code(), Some(71));
        assert!(other.log().contains(cause), "{}", other.log());
    }
    let mut root = Client::over(UnixStream::connect(site.path("handover")).unwrap());
    assert!(root.read_until_closed().ends_with(b"only user 65534 may take over, not 0"));
    site.replace(old, "-u 65534");
}

#[test]
fn a_server_that_is_stopping_refuses_and_saves() {
    let site = Site::new();
    fs::write(site.path("other"), "an older cache").unwrap();
    for file in ["cache", "other"] {
        let mut old = site.start("-e cache");
        site.client().set(file, "v");
        let relay = Relay::holding(&site, OFFER, 0);
        let mut new = site.spawn(&format!("-e {file} {THROUGH_RELAY}"));
        relay.await_hold();
        assert_eq!(old.stop(Signal::SIGTERM).code(), Some(0));
        relay.hurry();
        assert_eq!(new.wait().code(), Some(71));
        assert!(new.log().contains("it is stopping"));
    }
    let _third = site.start("-e cache");
    assert!(site.client().stat("curr_items") == 2 && site.path("other").exists());
}

/// Starts a handover, and holds it. From the successor's start on, a client is changing the last two keys.
fn hold_at(site: &Site, (kind, passed): (u8, usize)) -> (Relay, Server, Option<Client>) {
    println!("at message {kind}, after {passed}");
    let relay = Relay::holding(site, kind, passed);
    let new = site.spawn(&format!("-e cache {THROUGH_RELAY}"));
    let writer = (![HELLO, OFFER, TAKE, FROZEN].contains(&kind)).then(|| {
        await_log(&new, "listening on");
        let mut writer = site.client();
        let (deleted, changed) = (key(ITEM_COUNT - 1), key(ITEM_COUNT - 2));
        writer.send(format!("md {deleted} q\r\nmd absent\r\nset {changed} 0 0 3\r\nnew\r\n"));
        writer
    });
    relay.await_hold();
    (relay, new, writer)
}

#[test]
fn the_predecessor_may_be_killed_at_any_step() {
    for step in STEPS {
        let site = Site::new();
        let (mut old, mut client) = (site.start("-e cache"), site.client());
        fill(&mut client, 0..ITEM_COUNT, 100);
        let (relay, new, writer) = hold_at(&site, step);
        old.stop(Signal::SIGKILL);
        relay.hurry();
        await_log(&new, "listening on");
        let mut client = site.client();
        if let Some(mut writer) = writer {
            while writer.read_line() != "STORED" {}
            await_log(&new, "took over");
            assert_eq!(client.get(&key(ITEM_COUNT - 1)), None);
            assert_eq!(client.get(&key(ITEM_COUNT - 2)).unwrap(), b"new");
        }
        let held = count_held(&mut client, 0..ITEM_COUNT - 2, 100);
        assert!(step.0 != END || held == ITEM_COUNT - 2);
        assert!(step != (ITEMS, 20) || held > 0);
    }
}

#[test]
fn the_successor_may_be_killed_at_any_step() {
    for step in STEPS {
        let site = Site::new();
        let (mut old, mut client) = (site.start("-e cache"), site.client());
        fill(&mut client, 0..ITEM_COUNT, 100);
        let (relay, mut new, _writer) = hold_at(&site, step);
        new.stop(Signal::SIGKILL);
        relay.hurry();
        if [HELLO, OFFER].contains(&step.0) {
            await_log(&old, "this server goes on");
            assert_eq!(count_held(&mut client, 0..ITEM_COUNT, 100), ITEM_COUNT);
            continue;
        }
        // The request to take over arrives, and the end of its sender a moment later.
        let goes_on = |old: &Server| step.0 == TAKE && old.log().contains("this server goes on");
        eventually(PATIENCE, || goes_on(&old) || !old.is_running());
        if goes_on(&old) {
            assert_eq!(count_held(&mut client, 0..ITEM_COUNT, 100), ITEM_COUNT);
            continue;
        }
        assert_eq!(old.wait().success(), step == (END, 1));
        let _third = site.start("-e cache");
        assert_eq!(site.client().stat("curr_items"), 0);
    }
}

#[test]
fn clients_do_not_wait_for_ever_on_a_predecessor_that_hangs() {
    let site = Site::new();
    let (mut old, mut client) = (site.start(""), site.client());
    fill(&mut client, 0..ITEM_COUNT, 100);
    let relay = Relay::holding(&site, ITEMS, 1);
    let new = site.start(THROUGH_RELAY);
    relay.await_hold();
    assert_eq!(client.line(&format!("delete {}", key(ITEM_COUNT - 1))), "NOT_FOUND");
    await_log(&new, "it does not respond");
    relay.hurry();
    assert_eq!(old.wait().code(), Some(71));
    assert_eq!(client.get(&key(ITEM_COUNT - 1)), None);
}
