//! Measures shardcached beside memcached, over loopback.
//!
//! ```sh
//! cargo bench --bench wire -- speed --memcached /usr/bin/memcached
//! ```
//!
//! Each subcommand starts the servers it needs. Tables go to standard output as Markdown, and
//! progress to standard error.

mod abuse;
mod binary;
mod client;
mod flash;
mod handover;
mod items;
mod load;
mod memory;
mod peer_fill;
#[path = "../scaling/profile.rs"]
mod profile;
mod report;
mod restart;
#[path = "../../tests/limits/scenarios.rs"]
mod scenarios;
mod server;
mod soak;
mod speed;
#[path = "../../tests/support/mod.rs"]
mod support;
mod tenants;
mod trace;
mod workloads;
mod writes;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use server::{OUR_NAME, Program, Programs};

/// Measures shardcached beside memcached, over loopback.
#[derive(Parser)]
#[command(name = "wire", bin_name = "cargo bench --bench wire --")]
struct Arguments {
    #[command(subcommand)]
    benchmark: Option<Benchmark>,
    /// The memcached to compare with.
    #[arg(long, global = true, value_name = "PATH", default_value = "memcached")]
    memcached: PathBuf,
    /// The server to measure [default: the one built with this benchmark]
    #[arg(long, global = true, value_name = "PATH")]
    server: Option<PathBuf>,
    /// Cargo passes this to every benchmark.
    #[arg(long, global = true, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Benchmark {
    /// Items held per MiB, and misses at the same -m.
    Memory(memory::Options),
    /// Misses at the same -m, on traces of your own.
    Trace(trace::Options),
    /// Items held with many tenants, and with none.
    Tenants(tenants::Options),
    /// The cost of sets that evict, and of repeated appends.
    Writes(writes::Options),
    /// Server CPU per key, throughput and p99.
    Speed(speed::Options),
    /// The same, under the traffic of production clusters.
    Profiles(speed::profiles::Options),
    /// Throughput and CPU per key against the number of threads, as a table and a chart.
    Curve(speed::curve::Options),
    /// Checked mixed traffic with eviction and expiry.
    Soak(soak::Options),
    /// Latency and peak memory while other clients misbehave.
    Abuse(abuse::Options),
    /// The speed and peak memory of saving and loading with -e.
    Restart(restart::Options),
    /// The longest wait and the peak memory of a handover under checked traffic.
    Handover(handover::Options),
    /// The speed of --warm-from.
    PeerFill(peer_fill::Options),
    /// The flash tier beside extstore.
    Flash(flash::Options),
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    // A bare `cargo bench` or `cargo test --all-targets` comes here too.
    let Some(benchmark) = arguments.benchmark else {
        eprintln!("wire: no benchmark chosen; see `cargo bench --bench wire -- --help`");
        return Ok(());
    };
    let (_, files_max) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, files_max, files_max)?;

    let built = || env!("CARGO_BIN_EXE_shardcached").into();
    let programs = Programs {
        memcached: Program { name: "memcached", path: arguments.memcached },
        ours: Program { name: OUR_NAME, path: arguments.server.unwrap_or_else(built) },
    };
    match benchmark {
        Benchmark::Memory(options) => memory::run(&programs, &options),
        Benchmark::Trace(options) => trace::run(&programs, &options),
        Benchmark::Tenants(options) => tenants::run(&programs.ours, &options),
        Benchmark::Writes(options) => writes::run(&programs, &options),
        Benchmark::Speed(options) => speed::run(&programs, &options),
        Benchmark::Profiles(options) => speed::profiles::run(&programs, &options),
        Benchmark::Curve(options) => speed::curve::run(&programs, &options),
        Benchmark::Flash(options) => flash::run(&programs, &options),
        Benchmark::Soak(options) => soak::run(&programs.ours, &options),
        Benchmark::Restart(options) => restart::run(&programs.ours, &options),
        Benchmark::Handover(options) => handover::run(&programs.ours, &options),
        Benchmark::PeerFill(options) => peer_fill::run(&programs, &options),
        Benchmark::Abuse(options) => {
            abuse::run(&programs.ours, &options);
            Ok(())
        }
    }
}
