//! A network of a test's own, which ends with its thread and the processes that it has started.

use std::fs;
use std::process::Command;

use nix::sched::{CloneFlags, unshare};

use crate::support::skip;

/// False, and a skip, without root.
pub fn enter() -> bool {
    let entered = unshare(CloneFlags::CLONE_NEWNET).inspect(|()| ip("link set lo up"));
    entered.inspect_err(|error| skip(&format!("a network namespace: {error}"))).is_ok()
}

pub fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success(), "ip {arguments}");
}

pub fn tcp_counter(name: &str) -> usize {
    let table = fs::read_to_string("/proc/thread-self/net/netstat").unwrap();
    let [names, values] = [0, 1].map(|row| table.lines().nth(row).unwrap().split(' '));
    names.zip(values).find(|&(found, _)| found == name).unwrap().1.parse().unwrap()
}
