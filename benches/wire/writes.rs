//! Server CPU for the writes that make a store work hardest.

use std::num::NonZeroUsize;

use anyhow::{Result, ensure};

use crate::items::push_value;
use crate::load::Load;
use crate::report::{Table, median, progress};
use crate::server::{Placement, Programs, Server};

const FLAGS: &str = "-m 256";
/// Bytes of values in one measurement. They fit in the empty cache.
const SPAN_BYTES: u64 = 100_000_000;
const APPEND_BYTES: usize = 100;
/// Keys, and appends to each.
const APPEND_SHAPES: [(u64, usize); 3] = [(20_000, 10), (1_000, 200), (2, 5_000)];

#[derive(clap::Args)]
pub struct Options {
    /// Runs of each measurement; the median is reported.
    #[arg(long, default_value = "3")]
    repeats: NonZeroUsize,
}

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    let placement = Placement::new(1)?;
    // Not for memcached, which refuses some sets when a full cache is written to this fast.
    let mut sets = Table::new(
        format!("Server CPU per set of a new key, in ns (`-t 1 {FLAGS}`, 16 in flight)"),
        &["Values", "Empty cache", "Full cache", "Full / empty"],
    );
    for value_bytes in [100, 2_000] {
        progress(format!("sets of {value_bytes} B"));
        let runs = (0..options.repeats.get())
            .map(|_| empty_and_full_ns(&placement.start(&programs.ours, FLAGS)?, value_bytes));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        sets.row(cells(format!("{value_bytes} B"), &runs));
    }

    let mut appends = Table::new(
        format!("Server CPU per append of {APPEND_BYTES} B, in ns (`-t 1 {FLAGS}`, pipelined)"),
        &["Appends", "memcached", "shardcached", "shardcached / memcached"],
    );
    for (keys, rounds) in APPEND_SHAPES {
        let cost = |program| append_ns(&placement.start(program, FLAGS)?, keys, rounds);
        let runs =
            (0..options.repeats.get()).map(|_| Ok((cost(&programs.memcached)?, cost(&programs.ours)?)));
        let runs = runs.collect::<Result<Vec<_>>>()?;
        appends.row(cells(format!("{rounds} to each of {keys} keys in turn"), &runs));
    }
    sets.print();
    appends.print();
    Ok(())
}

fn cells(label: String, runs: &[(f64, f64)]) -> [String; 4] {
    [
        label,
        format!("{:.0}", median(runs.iter().map(|run| run.0))),
        format!("{:.0}", median(runs.iter().map(|run| run.1))),
        format!("{:.2}", median(runs.iter().map(|run| run.1 / run.0))),
    ]
}

fn empty_and_full_ns(server: &Server, value_bytes: usize) -> Result<(f64, f64)> {
    let load = Load { in_flight: 16, value_bytes, ..Load::STANDARD };
    let span = SPAN_BYTES / value_bytes as u64;
    let empty = load.store(server, 0..span)?;
    ensure!(server.connect()?.stat("evictions")? == 0, "{} filled too early", server.name);
    Load { in_flight: 128, connections: 8, ..load }.store(server, span..3 * span)?;
    ensure!(server.connect()?.stat("evictions")? > 0, "{} did not fill", server.name);
    let full = load.store(server, 3 * span..4 * span)?;
    Ok((empty.server_ns_per_key, full.server_ns_per_key))
}

fn append_ns(server: &Server, keys: u64, rounds: usize) -> Result<f64> {
    let mut client = server.connect()?;
    (0..keys).try_for_each(|id| client.store("set", id, 0))?;
    client.finish()?;

    let cpu_before = server.cpu_time()?;
    for _ in 0..rounds {
        (0..keys).try_for_each(|id| client.store("append", id, APPEND_BYTES))?;
    }
    client.finish()?;
    let cpu = server.cpu_time()? - cpu_before;

    for id in 0..keys {
        let mut expected = Vec::new();
        (0..rounds).for_each(|_| push_value(&mut expected, id, APPEND_BYTES));
        ensure!(client.get([id])? == [(id, expected)], "{} lost an append", server.name);
    }
    Ok(cpu.as_nanos() as f64 / (keys as f64 * rounds as f64))
}
