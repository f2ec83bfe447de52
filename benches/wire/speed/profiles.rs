//! Server CPU per key under the traffic of production clusters.

use std::collections::BTreeMap;
use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::ratio_chart::{self, Dot};
use super::{Bench, Method, cpu, thousand_keys};
use crate::load::Load;
use crate::profile::Profile;
use crate::report::{Table, progress};
use crate::server::Programs;

/// Fewer keys than usual are used where they would take more than this.
const ITEM_BYTES_MAX: usize = 512 << 20;

#[derive(Clone, Copy, ValueEnum)]
enum Cache {
    /// Every key fits.
    Roomy,
    /// At most half of the keys fit, and writes go first to those that were missed.
    Full,
}

const CACHE_NAMES: [&str; 2] = ["With room", "Full"];

#[derive(clap::Args)]
pub struct Options {
    /// Clusters of benches/scaling/profiles.csv, or `all`.
    #[arg(value_parser = clusters, value_delimiter = ',', default_value = "all")]
    clusters: Vec<Clusters>,
    /// Shard counts, separated by commas.
    #[arg(long, value_delimiter = ',', default_value = "1")]
    shards: Vec<NonZeroUsize>,
    /// Requests that each connection has in flight, separated by commas.
    #[arg(long, value_delimiter = ',', default_value = "1,16")]
    in_flight: Vec<NonZeroUsize>,
    /// Separated by commas.
    #[arg(long, value_delimiter = ',', default_value = "roomy,full")]
    cache: Vec<Cache>,
    /// Where the chart goes.
    #[arg(long, value_name = "FILE", default_value = "target/profiles.svg")]
    out: PathBuf,
    #[command(flatten)]
    method: Method,
}

type Clusters = Vec<Profile>;

fn clusters(word: &str) -> Result<Clusters> {
    Ok(if word == "all" { Profile::all() } else { vec![word.parse()?] })
}

/// By shards and requests in flight.
type Ratios = BTreeMap<(usize, usize), Vec<Dot>>;

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    let (rival, path) = (options.method.rival(programs), || options.out.display().to_string());
    // A wrong path should not cost a whole run.
    fs::File::options().append(true).create(true).open(&options.out).with_context(path)?;
    let mut table = Table::new(
        format!("64 connections, and 1M keys or as many as make 512 MiB. Pairs are {rival} / shardcached."),
        &[
            "Cluster",
            "Cache",
            "Shards",
            "In flight",
            "CPU ratio",
            "CPU ns per key",
            "1,000 keys/s",
            "Misses, %",
        ],
    );
    let mut ratios = Ratios::new();
    let outcome = (options.clusters.iter().flatten())
        .try_for_each(|it| measure(programs, options, it, &mut table, &mut ratios));
    table.print();
    outcome?;
    summarize(&ratios).print();

    let panel = |((shards, in_flight), dots)| (format!("-t {shards}, {in_flight} in flight"), dots);
    let caption = format!(
        "{rival}'s CPU per key over shardcached's (more is better). Each column is a cluster, with its values' size in bytes."
    );
    let chart = ratio_chart::draw(CACHE_NAMES, &Vec::from_iter(ratios.into_iter().map(panel)), &caption);
    fs::write(&options.out, chart).with_context(path)?;
    progress(format!("the chart is in {}", path()));
    Ok(())
}

fn summarize(ratios: &Ratios) -> Table {
    let columns = ["Cache", "Shards", "In flight", "Geometric mean", "Worst", "Its cluster", "Below 1"];
    let mut table = Table::new("CPU ratios over the clusters", &columns);
    for (&(shards, in_flight), dots) in ratios {
        for (series, name) in CACHE_NAMES.into_iter().enumerate() {
            let dots = || dots.iter().filter(|dot| dot.series == series);
            let Some(worst) = dots().min_by(|a, b| a.ratio.total_cmp(&b.ratio)) else { continue };
            let mean = (dots().map(|dot| dot.ratio.ln()).sum::<f64>() / dots().count() as f64).exp();
            table.row([
                name.into(),
                shards.to_string(),
                in_flight.to_string(),
                format!("{mean:.2}"),
                format!("{:.2}", worst.ratio),
                worst.cluster.to_string(),
                dots().filter(|dot| dot.ratio < 1.0).count().to_string(),
            ]);
        }
    }
    table
}

fn measure(
    programs: &Programs,
    options: &Options,
    profile: &Profile,
    table: &mut Table,
    ratios: &mut Ratios,
) -> Result<()> {
    let Profile { cluster, key_bytes, value_bytes, write_percent, zipf_exponent } = *profile;
    let load = Load {
        keys: Load::STANDARD.keys.min((ITEM_BYTES_MAX / (key_bytes + value_bytes)) as u64),
        key_bytes,
        value_bytes,
        set_percent: write_percent,
        zipf_exponent: Some(zipf_exponent),
        ..Load::STANDARD
    };
    for shards in options.shards.iter().map(|count| count.get()) {
        let bench = Bench::new(programs, &options.method, shards)?;
        for &cache in &options.cache {
            let load = Load { may_miss: matches!(cache, Cache::Full), ..load };
            let servers = bench.start_both(&load)?;
            for in_flight in options.in_flight.iter().map(|count| count.get()) {
                let contenders = servers.each_ref().map(|server| (server, Load { in_flight, ..load }));
                let [theirs, ours] = bench.alternate(Load::run, contenders)?;
                table.row([
                    format!("{cluster} ({value_bytes} B, {write_percent}% writes)"),
                    CACHE_NAMES[cache as usize].into(),
                    shards.to_string(),
                    in_flight.to_string(),
                    theirs.cpu_over(&ours),
                    theirs.beside(&ours, cpu),
                    theirs.beside(&ours, thousand_keys),
                    theirs.beside(&ours, |sample| sample.miss_percent),
                ]);
                let dot =
                    Dot { cluster, value_bytes, series: cache as usize, ratio: theirs.cpu_ratio(&ours) };
                ratios.entry((shards, in_flight)).or_default().push(dot);
            }
        }
    }
    Ok(())
}
