//! Runs checked mixed traffic for a long time, and watches resident memory.

mod model;
mod traffic;
mod wire;

use std::num::NonZeroU32;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::report::{Table, median, mib, progress};
use crate::server::{Program, Server};
use traffic::{CLIENTS, Shared, Traffic};

#[derive(clap::Args)]
pub struct Options {
    /// How long to run.
    #[arg(long = "minutes", value_name = "MINUTES", default_value = "20", value_parser = minutes)]
    length: Duration,
    /// Requests a second over all clients [default: no limit]
    #[arg(long)]
    rate: Option<NonZeroU32>,
    /// Seed of the traffic.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The server's flags.
    #[arg(long, value_name = "FLAGS", default_value = "-t 4 -m 64", allow_hyphen_values = true)]
    server_flags: String,
}

fn minutes(text: &str) -> Result<Duration> {
    let length = Duration::try_from_secs_f64(text.parse::<f64>()? * 60.0)?;
    ensure!(length >= Duration::from_secs(6), "the shortest run is 0.1 minutes");
    Ok(length)
}

pub fn run(program: &Program, options: &Options) -> Result<()> {
    let server = &program.start(&options.server_flags)?;
    let shared = &Shared::default();
    let evicts = !options.server_flags.split_whitespace().any(|flag| flag == "-M");
    let pace = options.rate.map_or(Duration::ZERO, |rate| Duration::from_secs(CLIENTS) / rate.get());
    let resident_mib = thread::scope(|scope| {
        let start = |number| {
            scope.spawn(move || {
                let outcome = Traffic::new(number, options.seed, evicts, shared).run(server, pace);
                shared.stop.store(true, Relaxed);
                outcome
            })
        };
        let clients: Vec<_> = (0..CLIENTS).map(start).collect();
        let samples = watch(server, shared, options.length);
        shared.stop.store(true, Relaxed);
        clients.into_iter().try_for_each(|client| client.join().expect("a client panicked"))?;
        samples
    })?;

    // The first quarter is left out, because the cache is still filling.
    let quarter = resident_mib.len().div_ceil(4);
    let early = median(resident_mib[quarter..2 * quarter].iter().copied());
    let late = median(resident_mib[resident_mib.len() - quarter..].iter().copied());
    let wrong = shared.wrong.load(Relaxed);
    let (peak, allowed) = (server.peak_resident_bytes()?, allowed_bytes(server)?);
    let mut table = Table::new(
        format!("Soak of {} s (`{}`)", options.length.as_secs(), options.server_flags),
        &["Figure", "Value"],
    );
    for (figure, value) in [
        ("Requests", shared.requests.load(Relaxed).to_string()),
        ("Values checked", shared.values_checked.load(Relaxed).to_string()),
        ("Wrong values", wrong.to_string()),
        ("Writes refused for lack of memory", shared.out_of_memory.load(Relaxed).to_string()),
        ("Evictions", server.connect()?.stat("evictions")?.to_string()),
        (
            "Values compressed",
            server.connect()?.stat("compressions").map_or("none".into(), |it| it.to_string()),
        ),
        ("Connections", server.connect()?.stat("total_connections")?.to_string()),
        ("Resident MiB, median of the second quarter", format!("{early:.1}")),
        ("Resident MiB, median of the last quarter", format!("{late:.1}")),
        ("Drift, MiB", format!("{:+.1}", late - early)),
        ("Peak resident MiB", format!("{:.1}", mib(peak))),
        ("Allowed MiB", format!("{:.1}", mib(allowed))),
    ] {
        table.row([figure.into(), value]);
    }
    table.print();
    ensure!(wrong == 0, "{wrong} wrong values with --seed {}", options.seed);
    ensure!(peak <= allowed, "resident memory has passed its bound");
    Ok(())
}

/// The bound of `docs/memory.md`.
fn allowed_bytes(server: &Server) -> Result<u64> {
    let mut client = server.connect()?;
    Ok(client.stat("limit_maxbytes")? * 102 / 100 + ((8 + 2 * client.stat("threads")?) << 20))
}

/// Samples resident MiB once a second, until the time is up or a client has failed.
fn watch(server: &Server, shared: &Shared, length: Duration) -> Result<Vec<f64>> {
    let started = Instant::now();
    let mut samples = Vec::new();
    while started.elapsed() < length && !shared.stop.load(Relaxed) {
        thread::sleep(Duration::from_secs(1));
        let resident = mib(server.resident_bytes()?);
        samples.push(resident);
        if samples.len() % 10 == 1 {
            let (requests, wrong) = (shared.requests.load(Relaxed), shared.wrong.load(Relaxed));
            progress(format!("{requests} requests, {wrong} wrong, {resident:.1} MiB resident"));
        }
    }
    Ok(samples)
}
