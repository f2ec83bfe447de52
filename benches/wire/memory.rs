//! What a given `-m` buys: items held, and misses.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use crate::client::Client;
use crate::items::{KEY_BYTES, push_value};
use crate::report::{Table, mib, progress};
use crate::server::{Program, Programs};
use crate::workloads::{self, Workload, log_normal_size};

const DENSITY_MIB: usize = 256;
const KEYS_PER_GET: usize = 100;

struct Values {
    name: &'static str,
    description: &'static str,
    size_of: fn(u64) -> usize,
}

const VALUES: [Values; 4] = [
    Values { name: "32", description: "32 B", size_of: |_| 32 },
    Values { name: "100", description: "100 B", size_of: |_| 100 },
    Values {
        name: "mixed",
        description: "Log-normal, median 220 B, sigma 1.3",
        size_of: |id| log_normal_size(id, 1.3),
    },
    Values { name: "64k", description: "64 KiB", size_of: |_| 64 << 10 },
];

#[derive(clap::Args)]
pub struct Options {
    /// The rows to measure [default: all]
    #[arg(value_parser = ["32", "100", "mixed", "64k", "zipf", "scans", "recency", "shift"])]
    rows: Vec<String>,
    /// Seed of the miss workloads.
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

impl Options {
    fn selects(&self, name: &str) -> bool {
        self.rows.is_empty() || self.rows.iter().any(|row| row == name)
    }
}

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    let mut density = Table::new(
        format!(
            "Items per MiB of peak resident memory (`-t 2 -m {DENSITY_MIB}`, after writing 1.5 \
             times that; 16-byte keys)"
        ),
        &["Values", "memcached", "shardcached", "Ratio", "Peak MiB (memcached / shardcached)"],
    );
    for values in VALUES.iter().filter(|values| options.selects(values.name)) {
        let (theirs, their_peak) = items_per_mib(&programs.memcached, values)?;
        let (ours, our_peak) = items_per_mib(&programs.ours, values)?;
        density.row([
            values.description.into(),
            format!("{theirs:.1}"),
            format!("{ours:.1}"),
            format!("{:.2}", ours / theirs),
            format!("{their_peak:.0} / {our_peak:.0}"),
        ]);
    }

    let mut misses = Table::new(
        "Misses of a client that stores what it missed (`-t 2 -m 64`, after warm-up)",
        &["Workload", "memcached", "shardcached", "Ratio"],
    );
    let twins = workloads::all(options.seed).into_iter().zip(workloads::all(options.seed));
    for (workload, twin) in twins.filter(|(workload, _)| options.selects(workload.name)) {
        let Workload { description, passes, .. } = workload;
        let theirs = miss_shares(&programs.memcached, workload)?;
        let ours = miss_shares(&programs.ours, twin)?;
        for (pass, (theirs, ours)) in (1..).zip(theirs.into_iter().zip(ours)) {
            misses.row([
                match (passes, pass) {
                    (1, _) => description.into(),
                    (_, 1) => format!("{description}: pass 1"),
                    _ => format!("The same, pass {pass}"),
                },
                format!("{:.1}%", theirs * 100.0),
                format!("{:.1}%", ours * 100.0),
                format!("{:.2}", ours / theirs),
            ]);
        }
    }
    density.print();
    misses.print();
    Ok(())
}

/// Also returns the peak in MiB.
fn items_per_mib(program: &Program, values: &Values) -> Result<(f64, f64)> {
    progress(format!("{}: filling with {}", program.name, values.description));
    let server = program.start(&format!("-t 2 -m {DENSITY_MIB}"))?;
    let mut client = server.connect()?;
    let (mut id, mut written_bytes) = (0, 0);
    while written_bytes < (DENSITY_MIB << 20) * 3 / 2 {
        let size = (values.size_of)(id);
        client.store("set", id, size)?;
        written_bytes += KEY_BYTES + size;
        id += 1;
    }
    let items = client.stat("curr_items")?;
    let peak_mib = mib(server.peak_resident_bytes()?);
    Ok((items as f64 / peak_mib, peak_mib))
}

/// The share of requests that missed, for each pass.
fn miss_shares(program: &Program, mut workload: Workload) -> Result<Vec<f64>> {
    progress(format!("{}: {}", program.name, workload.description));
    let server = program.start("-t 2 -m 64")?;
    let mut client = server.connect()?;
    let mut share_of_next = |count: usize| {
        let requests: Vec<_> = workload.requests.by_ref().take(count).collect();
        let batches = requests.chunks(KEYS_PER_GET);
        let misses = batches.map(|batch| read_through(&mut client, batch)).sum::<Result<usize>>()?;
        Ok(misses as f64 / count as f64)
    };
    share_of_next(workload.warm_up)?;
    (0..workload.passes).map(|_| share_of_next(workload.pass_length)).collect()
}

/// Reads a batch, stores what missed and counts it.
pub fn read_through(client: &mut Client, batch: &[(u64, usize)]) -> Result<usize> {
    let mut hits = client.get(batch.iter().map(|&(id, _)| id))?.into_iter().peekable();
    // A key that misses twice in a batch would have hit the second time, had we asked one by one.
    let mut missed = HashSet::new();
    let mut expected = Vec::new();
    for &(id, size) in batch {
        if let Some((_, value)) = hits.next_if(|&(hit, _)| hit == id) {
            expected.clear();
            push_value(&mut expected, id, size);
            ensure!(value == expected, "key {id} has a wrong value");
        } else if missed.insert(id) {
            client.store("set", id, size)?;
        }
    }
    ensure!(hits.next().is_none(), "a get was answered out of order, or with another key");
    Ok(missed.len())
}
