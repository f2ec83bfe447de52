//! Warm restarts (`-e`), through the real binary and the files that it leaves.

#[path = "../support/mod.rs"]
mod support;

mod damage;
mod failures;
mod format;
mod interruptions;
mod large_items;
mod resizing;
mod survival;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;
use std::{env, fs};

use support::{Client, Clock, Server, Signal, program};
use tempfile::TempDir;

/// A directory for the memory file, which is called `cache`, and the time of the servers that use it.
struct Home {
    directory: TempDir,
    clock: Clock,
}

impl Home {
    fn new() -> Self {
        Self::under(&env::temp_dir())
    }

    fn under(parent: &Path) -> Self {
        Self { directory: tempfile::tempdir_in(parent).unwrap(), clock: Clock::new() }
    }

    /// With a saved cache of the items that `fill` stores.
    fn holding(self, items: Range<usize>, value_bytes: usize) -> Self {
        let server = self.start("-t 3");
        fill(&mut server.client(), items, value_bytes);
        stop(server);
        self
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn command(&self, flags: &str) -> Command {
        let mut command = Command::new(program());
        self.clock.give_to(&mut command).arg("-e").arg(self.path("cache")).args(flags.split_whitespace());
        command
    }

    fn start(&self, flags: &str) -> Server {
        Server::start_with(&mut self.command(flags))
    }

    fn spawn(&self, flags: &str) -> Server {
        Server::spawn_with(&mut self.command(flags))
    }

    #[track_caller]
    fn restart(&self, server: Server, flags: &str) -> Server {
        stop(server);
        self.start(flags)
    }

    /// Sorted, and without the lock, which always stays.
    fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.directory.path()).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let mut names: Vec<_> = names.filter(|name| name != "cache.lock").collect();
        names.sort();
        names
    }
}

#[track_caller]
fn stop(mut server: Server) {
    assert_eq!(server.stop(Signal::SIGTERM).code(), Some(0));
}

/// It waits, because the shards may answer before the main thread has logged the end of the start.
#[track_caller]
fn assert_logged(server: &Server, words: &str) {
    support::eventually(support::PATIENCE, || server.log().contains(words));
}

fn unix_time() -> u32 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as u32
}

fn key(number: usize) -> String {
    format!("key:{number:08}")
}

fn value(number: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(number as u64).fill(&mut bytes);
    bytes
}

fn fill(client: &mut Client, items: Range<usize>, value_bytes: usize) {
    client.set_all(items.map(|number| (key(number), value(number, value_bytes))));
}

/// How many of the items that `fill` stored are there. A wrong value fails the test.
#[track_caller]
fn count_held(client: &mut Client, items: Range<usize>, value_bytes: usize) -> usize {
    let mut held = 0;
    for keys in items.map(key).collect::<Vec<_>>().chunks(500) {
        for (key, found) in client.get_many(keys) {
            assert!(found == value(key[4..].parse().unwrap(), value_bytes), "{key} has a wrong value");
            held += 1;
        }
    }
    held
}

#[track_caller]
fn assert_holds(server: &Server, items: Range<usize>, value_bytes: usize) {
    let mut client = server.client();
    assert_eq!(client.stat("curr_items"), items.len() as u64);
    assert_eq!(count_held(&mut client, items.clone(), value_bytes), items.len());
}

/// The number that `mg KEY FLAG` returns, on a hit.
#[track_caller]
fn meta_number(client: &mut Client, key: &str, flag: char) -> Option<u64> {
    let reply = client.line(&format!("mg {key} {flag}"));
    let number = || reply.strip_prefix(&format!("HD {flag}"))?.parse().ok();
    (reply != "EN").then(|| number().unwrap_or_else(|| panic!("mg {key} {flag}: {reply}")))
}
