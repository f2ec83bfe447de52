//! Throughput and CPU per key against the number of threads, on this host.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::{fs, thread};

use anyhow::{Context, Result};

use super::chart::{self, Panel};
use super::{Bench, COMPARED, Method, cpu, thousand_keys};
use crate::load::{Load, Sample};
use crate::report::{Table, median, progress};
use crate::server::Programs;

const CONNECTIONS_PER_THREAD: usize = 16;
const SKEWED: Load = Load { zipf_exponent: Some(1.2), ..Load::STANDARD };
const WORKLOADS: [(&str, Load); 4] = [
    ("Uniform, 1 in flight", Load::STANDARD),
    ("Zipf 1.2, 1 in flight", SKEWED),
    ("Uniform, 16 in flight", Load { in_flight: 16, ..Load::STANDARD }),
    ("Zipf 1.2, 16 in flight", Load { in_flight: 16, ..SKEWED }),
];

type Figure = fn(&Sample) -> f64;
const FIGURES: [(&str, Figure); 2] = [
    ("Thousand keys a second (more is better)", thousand_keys),
    ("Server CPU per key, ns (less is better)", cpu),
];

#[derive(clap::Args)]
pub struct Options {
    /// Thread counts, separated by commas [default: powers of two up to half the CPUs, since the load needs the rest]
    #[arg(long, value_delimiter = ',')]
    shards: Vec<NonZeroUsize>,
    /// Where the chart goes.
    #[arg(long, value_name = "FILE", default_value = "target/curve.svg")]
    out: PathBuf,
    #[command(flatten)]
    method: Method,
}

fn thread_counts(named: &[NonZeroUsize], cpus: usize) -> Vec<usize> {
    let mut counts: Vec<_> = named.iter().map(|count| count.get()).collect();
    if counts.is_empty() {
        let most = (cpus / 2).max(2);
        counts.extend((0..=most.ilog2()).map(|power| 1 << power).chain([most]));
    }
    counts.sort_unstable();
    counts.dedup();
    counts
}

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    let (cpus, rival) = (thread::available_parallelism()?.get(), options.method.rival(programs));
    let counts = thread_counts(&options.shards, cpus);
    let path = || options.out.display().to_string();
    // A wrong path should not cost a whole run.
    fs::File::options().append(true).create(true).open(&options.out).with_context(path)?;

    let mut caption =
        format!("1M keys, 100 B values and a tenth writes, over loopback on a host with {cpus} CPUs.");
    if let Some(count) = counts.iter().find(|&&count| count >= cpus) {
        caption += &format!(" From {count} threads on, the load runs on the server's CPUs.");
    }
    let mut table = Table::new(format!("{caption} Pairs are {rival} / shardcached."), COMPARED);
    let mut rows = FIGURES.map(|(title, _)| (title, WORKLOADS.map(|(name, _)| Panel::new(name))));
    let outcome = counts.iter().try_for_each(|&shards| -> Result<()> {
        let bench = Bench::new(programs, &options.method, shards)?;
        let servers = bench.start_both(&Load::STANDARD)?;
        let threads = if shards < cpus { (cpus - shards).min(2 * shards) } else { cpus };
        let connections = (shards * CONNECTIONS_PER_THREAD).clamp(Load::STANDARD.connections, 4096);
        for (column, (name, load)) in WORKLOADS.into_iter().enumerate() {
            let load = Load { threads, connections, ..load };
            let both = bench.compare(Load::run, &servers, (name, load), &mut table)?;
            for ((_, panels), (_, figure)) in rows.iter_mut().zip(FIGURES) {
                panels[column].add(shards, both.each_ref().map(|series| median(series.0.iter().map(figure))));
            }
        }
        Ok(())
    });
    table.print();
    outcome?;
    fs::write(&options.out, chart::draw([rival, programs.ours.name], &rows, &caption)).with_context(path)?;
    progress(format!("the chart is in {}", path()));
    Ok(())
}
