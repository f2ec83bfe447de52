//! The cache lines of a partition that one visit touches, from a trace of every access.
//!
//! The same request is made of two partitions. The lines that only the first touches are its own.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use anyhow::{Context, Result, ensure};
use shardcached::config::Config;

use crate::load::{Load, keys_of, put_request};

const SHARDS: usize = 3;
const KEYS_EACH: usize = 500;
const SAMPLES: usize = 50;
/// A name, whether it writes, and whether its key is there already.
const REQUESTS: [(&str, bool, bool); 3] = [
    ("`get` that hits", false, true),
    ("`set` over a value", true, true),
    ("`set` of a new key", true, false),
];

/// A write to it marks the start or the end of a request in the trace.
static MARK: AtomicU64 = AtomicU64::new(0);

/// Makes the requests, and returns the address of the mark.
pub fn make_requests() -> Vec<u64> {
    let keys =
        [1, 2].map(|partition| keys_of(partition, SHARDS).take(KEYS_EACH + SAMPLES).collect::<Vec<_>>());
    let stored = keys.iter().flat_map(|keys| &keys[..KEYS_EACH]).copied();
    let Load { mut cluster, .. } =
        Load::new(SHARDS, Config { hot_copies: false, ..Config::default() }, stored);
    let (client, mut request) = (cluster.open(0), Vec::new());
    // After this the sampling of hot keys is rare.
    cluster.ask(client, &b"get absent\r\n".repeat(5_000));
    for (_, is_write, is_present) in REQUESTS {
        let first = if is_present { 0 } else { KEYS_EACH };
        for key in (first..first + SAMPLES).flat_map(|number| [keys[0][number], keys[1][number]]) {
            request.clear();
            let reply_len = put_request(&mut request, key, is_write);
            cluster.send(client, &request);
            MARK.fetch_add(1, SeqCst);
            cluster.turn(0);
            MARK.fetch_add(1, SeqCst);
            assert_eq!(cluster.replies(client).len(), reply_len);
            cluster.consume(client, reply_len);
            cluster.run_until_asleep();
        }
    }
    vec![MARK.as_ptr().addr() as u64]
}

pub fn print() -> Result<()> {
    let mut child = Command::new("valgrind")
        .args(["--tool=lackey", "--trace-mem=yes", "--basic-counts=no"])
        .arg(std::env::current_exe()?)
        .arg("traced")
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context("running valgrind")?;
    // Each is an address, a length, and whether it writes.
    let mut accesses = Vec::new();
    for line in BufReader::new(child.stderr.take().context("a trace")?).lines() {
        if let Some((kind @ (" L " | " S " | " M "), rest)) = line?.split_at_checked(3) {
            let (address, len) = rest.split_once(',').context("an access")?;
            accesses.push((u64::from_str_radix(address, 16)?, len.parse::<u64>()?, kind != " L "));
        }
    }
    let mut mark = String::new();
    child.stdout.take().context("an output")?.read_to_string(&mut mark)?;
    ensure!(child.wait()?.success(), "the traced run failed");
    let mark: u64 = mark.trim().parse()?;

    let lines_of = |accesses: &[(u64, u64, bool)]| {
        let mut is_written = BTreeMap::<u64, bool>::new();
        for &(address, len, writes) in accesses {
            (address / 64..=(address + len - 1) / 64)
                .for_each(|line| *is_written.entry(line).or_default() |= writes);
        }
        is_written
    };
    let between_marks = accesses.split(|&(address, _, writes)| address == mark && writes);
    let requests: Vec<_> = between_marks.skip(1).step_by(2).map(lines_of).collect();
    ensure!(requests.len() == REQUESTS.len() * 2 * SAMPLES, "{} requests were traced", requests.len());
    println!("\n| Request | Lines only read | Lines written |\n|---|---|---|");
    for ((name, ..), samples) in REQUESTS.iter().zip(requests.chunks(2 * SAMPLES)) {
        // The median leaves out the requests that the thread happens to sample, in memory of its own.
        let [read, written] = [false, true].map(|writes| {
            let own = |pair: &[BTreeMap<u64, bool>]| {
                pair[0]
                    .iter()
                    .filter(|&(line, &is_written)| is_written == writes && !pair[1].contains_key(line))
                    .count()
            };
            *samples.chunks(2).map(own).collect::<Vec<_>>().select_nth_unstable(SAMPLES / 2).1
        });
        println!("| {name} | {read} | {written} |");
    }
    Ok(())
}
