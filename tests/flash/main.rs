//! The flash tier (`-o ext_path`), through the real binary and real files.

#[path = "../support/mod.rs"]
mod support;

mod capacity;
mod commands;
mod faults;
mod files;
mod floods;
mod restart;
mod without_evictions;

use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use support::{Client, PATIENCE, Server, eventually, program};
use tempfile::TempDir;

/// A directory in which servers run, so that flags can name files by their names alone.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(program());
        command.current_dir(self.0.path()).args(flags.split_whitespace());
        command
    }

    fn start(&self, flags: &str) -> Server {
        Server::start_with(&mut self.command(flags))
    }

    /// Returns the log of a start that must fail.
    #[track_caller]
    fn refusal(&self, flags: &str) -> String {
        let mut server = Server::spawn_with(&mut self.command(flags));
        assert!(!server.wait().success());
        server.log()
    }
}

fn key(id: usize) -> String {
    format!("key:{id}")
}

/// No part of it is that of another value, or of another place in this one.
fn value(id: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(id as u64).fill(&mut bytes);
    bytes
}

fn fill(client: &mut Client, ids: Range<usize>, len: usize) {
    client.set_all(ids.map(|id| (key(id), value(id, len))));
}

/// How many of the items are there. Each that is must have its value.
#[track_caller]
fn count_held(client: &mut Client, ids: Range<usize>, len: usize) -> usize {
    let keys: Vec<_> = ids.map(key).collect();
    let count = |keys| {
        let found = client.get_many(keys);
        for (key, held) in &found {
            assert!(*held == value(key[4..].parse().unwrap(), len), "the value of {key}");
        }
        found.len()
    };
    keys.chunks(100).map(count).sum()
}

/// Waits until `count` values are on flash, and then pushes them out of the write buffer.
fn move_to_disk(client: &mut Client, count: u64) {
    assert_eq!(client.line("extstore item_age 0"), "OK");
    eventually(PATIENCE, || client.stat("extstore_objects_used") == count);
    let wanted = client.stat("extstore_bytes_written");
    let fillers = || (0..6).map(|number| format!("filler:{number}"));
    client.set_all(fillers().map(|key| (key, vec![0; 200_000])));
    eventually(PATIENCE, || {
        let stats = client.stats();
        stats.number("extstore_objects_used") == count + 6
            && stats.number("extstore_io_queue") == 0
            && stats.number("flash_device_bytes_written") >= wanted
    });
    fillers().for_each(|key| assert_eq!(client.line(&format!("delete {key}")), "DELETED"));
    assert_eq!(client.line("extstore item_age 4294967295"), "OK");
}
