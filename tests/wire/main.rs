//! Black-box tests: the real binary, driven over its sockets as clients and operators drive it.

#[path = "../support/mod.rs"]
mod support;

mod accounts;
mod administration;
mod authentication;
mod binary_framing;
mod certificates;
mod clients;
mod concurrency;
mod connections;
mod delete_prefix;
mod deployments;
mod differential;
mod dumps;
mod failed_sends;
mod hot_reads;
mod insight;
mod large_reads;
mod log;
mod manual;
mod memory;
mod metrics;
mod migration;
mod namespace;
mod order;
mod placement;
mod prefixes;
mod process;
mod refusals;
mod sandbox;
mod service;
mod sockets;
mod stats;
mod tls;
mod transcripts;
mod transports;
mod watch;

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use support::{Server, drivers};

/// Runs `test` on a fresh server for each driver and each route, with enough shards that most keys are remote.
fn on_each_server(args: &[&str], mut test: impl FnMut(&mut Server)) {
    for route in [&[][..], &["--always-forward"]] {
        for io in drivers() {
            println!("with --io {io} {route:?}");
            test(&mut Server::start(&[&["--io", io, "-t", "3"], route, args].concat()));
        }
    }
}

/// `PREFIX0`, `PREFIX1` and so on.
fn numbered(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|number| format!("{prefix}{number}")).collect()
}

/// Bytes with no short period, so that a misplaced piece shows.
fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

/// Puts files into `directory` as Kubernetes does: each is a link through `..data`, which is swapped.
fn mount_secret(directory: &Path, files: &[(&str, &str)]) {
    let version = tempfile::tempdir_in(directory).unwrap().keep();
    for (name, content) in files {
        fs::write(version.join(name), content).unwrap();
        if !directory.join(name).is_symlink() {
            symlink(Path::new("..data").join(name), directory.join(name)).unwrap();
        }
    }
    symlink(version, directory.join("..data_tmp")).unwrap();
    fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
}
