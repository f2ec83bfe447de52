//! Copies from a real memcached: `cargo test --test peer_fill memcached -- --ignored`.

use std::process::Command;

use crate::copying::{check_a_small_node_gets_the_items_in_use, check_items_are_copied};
use crate::support::Server;

fn memcached() -> Server {
    Server::start_with(Command::new("memcached").args(["-u", "nobody", "-t", "2"]))
}

#[test]
#[ignore = "needs memcached"]
fn values_flags_and_ttls_are_copied() {
    let source = memcached();
    check_items_are_copied(&mut source.client(), source.address(), "done");
}

#[test]
#[ignore = "needs memcached"]
fn a_small_node_gets_the_items_in_use_and_stops_when_full() {
    let source = memcached();
    check_a_small_node_gets_the_items_in_use(&mut source.client(), source.address(), "done");
}
