//! Follows a real memcached: `cargo test --test peer_fill memcached -- --ignored`.

use std::fs;
use std::net::TcpStream;
use std::process::Command;

use crate::copying::{
    check_a_small_node_gets_the_items_in_use, check_changes_are_followed, check_items_are_copied,
};
use crate::standby::check_a_blank_source_wipes_nothing;
use crate::support::{PATIENCE, Port, Server, Signal, eventually};
use crate::{await_current, await_state, count_held, fill, start_from};

fn memcached(flags: &str) -> Server {
    Server::start_with(
        Command::new("memcached").args(["-u", "root", "-t", "2"]).args(flags.split_whitespace()),
    )
}

#[test]
#[ignore = "needs memcached"]
fn values_flags_and_ttls_are_copied() {
    let source = memcached("");
    check_items_are_copied(&mut source.client(), source.address(), "done");
}

#[test]
#[ignore = "needs memcached"]
fn a_small_node_gets_the_items_in_use_and_stops_when_full() {
    let source = memcached("");
    check_a_small_node_gets_the_items_in_use(&mut source.client(), source.address(), "done");
}

#[test]
#[ignore = "needs memcached"]
fn later_changes_are_followed() {
    let source = memcached("");
    check_changes_are_followed(&mut source.client(), source.address());
}

/// A listing that waited for its reader would keep the crawler, and with it the other fill, to itself.
#[test]
#[ignore = "needs memcached"]
fn slow_fills_leave_no_listing_unread() {
    const ITEMS: usize = 300_000;
    let source = memcached("-m 256 -o hashpower=19");
    fill(&mut source.client(), 0..ITEMS, 400);
    let slow = start_from(source.address(), "-m 256 --warm-rate 1");
    eventually(PATIENCE, || slow.client().stat("curr_items") > 0);
    let node = start_from(source.address(), "-m 256");
    await_state(&mut node.client(), "done");
    assert_eq!(count_held(&mut node.client(), 0..ITEMS, 400), ITEMS);
    assert_eq!(slow.client().stats().text("warm_state"), "copying");
}

#[test]
#[ignore = "needs memcached"]
fn items_that_are_first_read_during_the_copy_are_copied() {
    let source = memcached("");
    let mut reader = source.client();
    fill(&mut reader, 0..3000, 1000);
    assert_eq!(count_held(&mut reader, 0..2000, 1000), 2000);
    let node = start_from(source.address(), "--warm-rate 2");
    eventually(PATIENCE, || node.client().stat("curr_items") > 0);
    assert_eq!(count_held(&mut reader, 2000..3000, 1000), 1000);
    await_state(&mut node.client(), "done");
    assert_eq!(count_held(&mut node.client(), 0..3000, 1000), 3000);
}

#[test]
#[ignore = "needs memcached"]
fn a_login_and_an_idle_timeout_are_no_obstacle() {
    let users = tempfile::NamedTempFile::new().unwrap();
    fs::write(&users, "ann:secret\n").unwrap();
    let source = memcached(&format!("-Y {} -o idle_timeout=1", users.path().display()));
    let log_in = || {
        let mut client = source.client();
        client.set("login", "ann secret");
        client
    };
    fill(&mut log_in(), 0..2, 1_000_000);
    let node =
        start_from(source.address(), &format!("--warm-rate 1 --warm-login {}", users.path().display()));
    let mut client = node.client();
    await_current(&mut client);
    node.signal(Signal::SIGSTOP);
    eventually(PATIENCE, || log_in().stat("idle_kicks") > 0);
    node.signal(Signal::SIGCONT);
    assert_eq!(log_in().line("delete key:0"), "DELETED");
    await_current(&mut client);
    assert_eq!((count_held(&mut client, 0..2, 1_000_000), client.stat("warm_restarts")), (1, 0));
}

#[test]
#[ignore = "needs memcached"]
fn large_values_are_copied_from_extstore_without_evicting_there() {
    for (count, len) in [(400, 400_000), (100, 1_500_000)] {
        let directory = tempfile::tempdir().unwrap();
        let options =
            format!("ext_path={}/file:512m,ext_item_age=1,ext_wbuf_size=8", directory.path().display());
        let source = memcached(&format!("-m 64 -I 2m -o {options}"));
        let (mut writer, step) = (source.client(), count / 4);
        for first in (0..count).step_by(step) {
            fill(&mut writer, first..first + step, len);
            eventually(PATIENCE, || writer.stat("extstore_objects_written") >= (first + step / 2) as u64);
        }
        let (held, evictions) = (writer.stat("curr_items"), writer.stat("evictions"));
        let node = start_from(source.address(), "-m 256 -I 2m");
        await_state(&mut node.client(), "done");
        assert_eq!((node.client().stat("curr_items"), writer.stat("evictions")), (held, evictions));
    }
}

#[test]
#[ignore = "needs memcached"]
fn a_source_that_restarts_empty_wipes_nothing_until_it_is_used() {
    check_a_blank_source_wipes_nothing(|site| {
        let mut command = Command::new("memcached");
        command.args(["-u", "root", "-l", &site.address().to_string()]);
        let server = Server::spawn_exactly(&mut command, Port::reserve());
        eventually(PATIENCE, || TcpStream::connect(site.address()).is_ok());
        server
    });
}
