//! The promises about memory, and about clients that misbehave, checked on the real binary.

mod abuse;
mod capacity;
mod connections;
mod requests;
mod resident;
mod retention;
mod scenarios;
#[path = "../support/mod.rs"]
mod support;

use std::ops::Range;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use support::{Client, Server};

const MIB: u64 = 1 << 20;
const OUT_OF_MEMORY: &str = "SERVER_ERROR out of memory storing object";

/// Runs `test` against a fresh server on each driver.
fn with_server(flags: &str, test: impl Fn(&Server)) {
    support::on_each_driver(|io| test(&start(flags, io)));
}

fn start(flags: &str, io: &str) -> Server {
    // The tests share a process, and several have hundreds of clients.
    let (_, files_max) = getrlimit(Resource::RLIMIT_NOFILE).expect("the open-file limit");
    setrlimit(Resource::RLIMIT_NOFILE, files_max, files_max).expect("a higher open-file limit");
    println!("with {flags} --io {io}");
    Server::start(&flags.split(' ').chain(["--io", io]).collect::<Vec<_>>())
}

/// Always 16 bytes long.
fn key(id: u64) -> String {
    format!("key:{id:012}")
}

/// Different for each id, from its first byte to its last, and with nothing to compress.
fn value(id: u64, size: usize) -> Vec<u8> {
    let mut value = vec![0; size];
    fastrand::Rng::with_seed(id).fill(&mut value);
    value
}

fn store(client: &mut Client, ids: Range<u64>, size: usize) {
    client.set_all(ids.map(|id| (key(id), value(id, size))));
}

/// How many of the keys are still there. Each must have its own value.
fn count_present(client: &mut Client, ids: Range<u64>, size: usize) -> u64 {
    let keys: Vec<_> = ids.map(key).collect();
    let mut present = 0;
    for (name, found) in keys.chunks(200).flat_map(|keys| client.get_many(keys)) {
        let id = name.trim_start_matches("key:").parse().expect("a key that was asked for");
        assert!(found == value(id, size), "{name} has a wrong value");
        present += 1;
    }
    present
}
