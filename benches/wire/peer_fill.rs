//! How fast `--warm-from` copies, from a shardcached and from a memcached, and what a follower costs its source.

use std::num::NonZeroUsize;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::items::{KEY_BYTES, push_value};
use crate::load::Load;
use crate::report::{Table, median, progress};
use crate::server::{Program, Programs, Server};

const VALUE_BYTES: [usize; 3] = [100, 2_000, 100_000];
/// About what an item takes in memcached beside its key and value.
const OVERHEAD_BYTES: usize = 64;
const CHECKED_ITEMS: usize = 1000;
const LOAD_TIME: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    /// The size of the source's cache, in MiB.
    #[arg(long, default_value = "512")]
    mib: NonZeroUsize,
    /// Shards of each server.
    #[arg(long, default_value = "2")]
    shards: NonZeroUsize,
    /// Copies of each cache; the median is reported.
    #[arg(long, default_value = "3")]
    repeats: NonZeroUsize,
}

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    let mut table = Table::new(
        format!(
            "Filling a node with about {} MiB over loopback (`-t {}`, 16-byte keys)",
            options.mib, options.shards
        ),
        &["Source", "Values", "Items", "Seconds", "Items/s", "MB/s"],
    );
    for source in [&programs.ours, &programs.memcached] {
        for value_bytes in VALUE_BYTES {
            table.row(measure(source, &programs.ours, options, value_bytes)?);
        }
    }
    table.print();
    measure_cost(&programs.ours, options.repeats.get())
}

fn measure_cost(program: &Program, repeats: usize) -> Result<()> {
    let mut table = Table::new(
        "CPU of a source with one shard, at 10% writes",
        &["In flight", "Alone, ns a key", "Followed, ns a key", "Cost"],
    );
    let source = program.start("-t 1 -m 256")?;
    for in_flight in [1, 16] {
        let run = |seed| Load { in_flight, ..Load::STANDARD }.run(&source, LOAD_TIME, seed);
        let (mut alone, mut followed) = (Vec::new(), Vec::new());
        for seed in 0..repeats as u64 {
            // So many changes end the journal of the last follower.
            Load::STANDARD.fill(&source)?;
            alone.push(run(seed)?.server_ns_per_key);
            let follower = program.start(&format!("-t 1 -m 256 --warm-from {}", source.address))?;
            await_copy(&follower)?;
            followed.push(run(seed)?.server_ns_per_key);
            ensure!(follower.connect()?.stat("warm_restarts")? == 0, "the follower has fallen behind");
        }
        let (alone, followed) = (median(alone), median(followed));
        let cost = format!("{:.1}%", 100.0 * (1.0 - alone / followed));
        table.row(vec![in_flight.to_string(), format!("{alone:.0}"), format!("{followed:.0}"), cost]);
    }
    table.print();
    Ok(())
}

fn await_copy(node: &Server) -> Result<()> {
    let mut client = node.connect()?;
    while client.stat_of::<String>("", "warm_state")?.as_deref() == Some("copying") {
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn measure(
    source: &Program,
    program: &Program,
    options: &Options,
    value_bytes: usize,
) -> Result<Vec<String>> {
    let flags = format!("-t {} -m {}", options.shards, options.mib.get() * 3 / 2 + 16);
    let items = ((options.mib.get() << 20) / (OVERHEAD_BYTES + KEY_BYTES + value_bytes)) as u64;
    progress(format!("filling {} with {items} values of {value_bytes} B", source.name));
    let source = source.start(&flags)?;
    let mut client = source.connect()?;
    (0..items).try_for_each(|id| client.store("set", id, value_bytes))?;
    client.finish()?;

    let mut times = Vec::new();
    for _ in 0..options.repeats.get() {
        let started = Instant::now();
        let node = program.start(&format!("{flags} --warm-from {}", source.address))?;
        await_copy(&node)?;
        times.push(started.elapsed().as_secs_f64());
        check(&node, items, value_bytes)?;
    }
    let seconds = median(times);
    Ok(vec![
        source.name.into(),
        format!("{value_bytes} B"),
        items.to_string(),
        format!("{seconds:.2}"),
        format!("{:.0}", items as f64 / seconds),
        format!("{:.0}", (items as usize * (KEY_BYTES + value_bytes)) as f64 / seconds / 1e6),
    ])
}

fn check(node: &Server, items: u64, value_bytes: usize) -> Result<()> {
    let mut client = node.connect()?;
    let held = client.stat("curr_items")?;
    ensure!(held == items, "the node holds {held} of {items} items");
    for id in (0..items).step_by((items as usize).div_ceil(CHECKED_ITEMS)) {
        let mut expected = Vec::new();
        push_value(&mut expected, id, value_bytes);
        ensure!(client.get([id])? == [(id, expected)], "key {id} is missing or has a wrong value");
    }
    Ok(())
}
