//! Server CPU per key under the traffic of production clusters.

use std::num::NonZeroUsize;

use anyhow::Result;

use super::{Bench, COMPARED, Method};
use crate::load::Load;
use crate::profile::Profile;
use crate::report::Table;
use crate::server::Programs;

/// Fewer keys than usual are used where they would take more than this.
const ITEM_BYTES_MAX: usize = 512 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// Clusters of benches/scaling/profiles.csv, or `all`.
    #[arg(value_parser = clusters, value_delimiter = ',', default_value = "8,37,42,49,50,53")]
    clusters: Vec<Clusters>,
    /// Shard counts, separated by commas.
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    shards: Vec<NonZeroUsize>,
    /// Requests that each connection has in flight, separated by commas.
    #[arg(long, value_delimiter = ',', default_value = "1,16")]
    in_flight: Vec<NonZeroUsize>,
    #[command(flatten)]
    method: Method,
}

type Clusters = Vec<Profile>;

fn clusters(word: &str) -> Result<Clusters> {
    Ok(if word == "all" { Profile::all() } else { vec![word.parse()?] })
}

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    let title = format!(
        "64 connections, and 1M keys or as many as make 512 MiB. Pairs are {} / shardcached.",
        options.method.rival(programs)
    );
    let mut table = Table::new(title, COMPARED);
    let outcome =
        options.clusters.iter().flatten().try_for_each(|it| measure(programs, options, it, &mut table));
    table.print();
    outcome
}

fn measure(programs: &Programs, options: &Options, profile: &Profile, table: &mut Table) -> Result<()> {
    let Profile { cluster, key_bytes, value_bytes, write_percent, zipf_exponent } = *profile;
    let load = Load {
        keys: Load::STANDARD.keys.min((ITEM_BYTES_MAX / (key_bytes + value_bytes)) as u64),
        key_bytes,
        value_bytes,
        set_percent: write_percent,
        zipf_exponent: Some(zipf_exponent),
        ..Load::STANDARD
    };
    for shards in &options.shards {
        let bench = Bench::new(programs, &options.method, shards.get())?;
        let servers = bench.start_both(&load)?;
        for in_flight in options.in_flight.iter().map(|count| count.get()) {
            let name = format!(
                "Cluster {cluster} ({value_bytes} B, {write_percent}% writes), {in_flight} in flight"
            );
            bench.compare(Load::run, &servers, (&name, Load { in_flight, ..load }), table)?;
        }
    }
    Ok(())
}
