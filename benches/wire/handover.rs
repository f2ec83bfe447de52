//! A handover under checked traffic: the longest wait for a reply, and the memory of both processes.

use std::io::Write;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::client::Client;
use crate::items::{KEY_BYTES, push_value};
use crate::report::{Table, median, mib, progress};
use crate::server::{Program, Server};

const SAMPLE_PAUSE: Duration = Duration::from_millis(5);
/// What an item takes beside its key and value, with a little to spare, so that none is evicted.
const OVERHEAD_BYTES: usize = 32;
const KEYS_PER_GET: usize = 8;

/// What the clients' requests count towards.
const BEFORE: u8 = 0;
const DURING: u8 = 1;
const OVER: u8 = 2;

#[derive(clap::Args)]
pub struct Options {
    /// Items in the cache, for one row each.
    #[arg(long, value_delimiter = ',', default_value = "1000000,30000000")]
    items: Vec<u64>,
    #[arg(long, default_value = "32")]
    value_bytes: usize,
    #[arg(long, default_value = "2")]
    shards: NonZeroUsize,
    /// Clients, each with one request in flight.
    #[arg(long, default_value = "4")]
    clients: NonZeroUsize,
    /// Further connections, which are only checked afterwards.
    #[arg(long, default_value = "1000")]
    idle: usize,
    /// Handovers of each cache; the median time and the worst of the rest are reported.
    #[arg(long, default_value = "3")]
    repeats: NonZeroUsize,
}

#[derive(Default)]
struct Seen {
    /// In microseconds, before and during the handover.
    waits: [Vec<u32>; 2],
    increments: u64,
}

struct Trial {
    seconds: f64,
    peak_bytes: u64,
    /// Sorted.
    waits: [Vec<u32>; 2],
}

pub fn run(program: &Program, options: &Options) -> Result<()> {
    let Options { value_bytes, shards, clients, idle, .. } = options;
    let mut table = Table::new(
        format!(
            "Handover (`-t {shards}`, {value_bytes}-byte values, {clients} busy and {idle} idle connections)"
        ),
        &[
            "Items",
            "-m",
            "Seconds",
            "Requests meanwhile",
            "p99, ms",
            "Longest wait, ms",
            "Longest before, ms",
            "One process, MiB",
            "Peak of both, MiB",
        ],
    );
    for &items in &options.items {
        table.row(measure(program, options, items)?);
    }
    table.print();
    Ok(())
}

fn measure(program: &Program, options: &Options, items: u64) -> Result<Vec<String>> {
    let directory = tempfile::tempdir()?;
    let limit_mib =
        ((items as usize * (OVERHEAD_BYTES + KEY_BYTES + options.value_bytes)) >> 20) * 102 / 100 + 8;
    let (socket, connections) =
        (directory.path().join("handover"), options.idle + options.clients.get() + 16);
    let flags =
        format!("-t {} -m {limit_mib} -c {connections} --handover {}", options.shards, socket.display());
    progress(format!("filling with {items} items"));
    let mut server = program.start(&flags)?;
    let mut client = server.connect()?;
    (0..items).try_for_each(|id| client.store("set", id, options.value_bytes))?;
    let held = client.stat("curr_items")?;
    ensure!(held == items, "only {held} items fit");
    let mut idle = (0..options.idle).map(|_| server.connect()).collect::<Result<Vec<_>>>()?;
    let alone_bytes = server.resident_bytes()?;

    let mut trials = Vec::new();
    for _ in 0..options.repeats.get() {
        trials.push(hand_over(&mut server, program, &flags, options, items)?);
        idle.iter_mut().try_for_each(Client::finish)?;
        let held = client.stat("curr_items")?;
        ensure!(held == items + 1 + options.clients.get() as u64, "{held} items are left");
    }
    let worst = |phase: usize, quantile: f64| {
        let at = |waits: &[u32]| waits[((waits.len() - 1) as f64 * quantile) as usize];
        let each: Vec<_> = trials.iter().map(|trial| f64::from(at(&trial.waits[phase])) / 1e3).collect();
        progress(format!("quantile {quantile} of each trial: {each:?} ms"));
        format!("{:.1}", each.into_iter().fold(0.0, f64::max))
    };
    Ok(vec![
        items.to_string(),
        limit_mib.to_string(),
        format!("{:.2}", median(trials.iter().map(|trial| trial.seconds))),
        format!("{:.0}", median(trials.iter().map(|trial| trial.waits[1].len() as f64))),
        worst(1, 0.99),
        worst(1, 1.0),
        worst(0, 1.0),
        format!("{:.0}", mib(alone_bytes)),
        format!("{:.0}", mib(trials.iter().map(|trial| trial.peak_bytes).fold(0, u64::max))),
    ])
}

/// From the start of the new process to the end of the old.
fn hand_over(
    server: &mut Server,
    program: &Program,
    flags: &str,
    options: &Options,
    items: u64,
) -> Result<Trial> {
    let (address, phase, mut client) = (server.address, &AtomicU8::new(BEFORE), server.connect()?);
    client.queued.extend_from_slice(b"set counter 0 0 1\r\n0\r\n");
    client.expect("STORED")?;
    thread::scope(|scope| {
        let spawn =
            |number| scope.spawn(move || run_client(address, number, (items, options.value_bytes), phase));
        let clients: Vec<_> = (0..options.clients.get() as u64).map(spawn).collect();
        thread::sleep(Duration::from_secs(1));
        phase.store(DURING, Relaxed);
        let started = Instant::now();
        let replaced = program.start_at(address, flags).and_then(|successor| replace(server, successor));
        let seconds = started.elapsed().as_secs_f64();
        phase.store(OVER, Relaxed);

        let mut all = Seen::default();
        for client in clients {
            let seen = client.join().expect("a client does not panic")?;
            all.increments += seen.increments;
            all.waits.iter_mut().zip(seen.waits).for_each(|(all, own)| all.extend(own));
        }
        client.queued.extend_from_slice(b"incr counter 0\r\n");
        client.expect(&all.increments.to_string()).context("an increment was lost")?;
        all.waits.iter_mut().for_each(|waits| waits.sort_unstable());
        Ok(Trial { seconds, peak_bytes: replaced?, waits: all.waits })
    })
}

/// Returns the most memory that the two had together.
fn replace(server: &mut Server, mut successor: Server) -> Result<u64> {
    let mut peak_bytes = 0;
    loop {
        if let Some(status) = server.exit_status()? {
            ensure!(status.success(), "the handover failed: {status}");
            *server = successor;
            return Ok(peak_bytes);
        }
        ensure!(successor.exit_status()?.is_none(), "the successor has ended");
        peak_bytes = peak_bytes.max(successor.resident_bytes()? + server.resident_bytes().unwrap_or(0));
        thread::sleep(SAMPLE_PAUSE);
    }
}

/// Reads keys from all over the cache, increments a shared counter, and reads back what it writes.
fn run_client(
    address: SocketAddr,
    number: u64,
    (items, value_bytes): (u64, usize),
    phase: &AtomicU8,
) -> Result<Seen> {
    let (mut client, mut random, mut seen) =
        (Client::connect(address)?, fastrand::Rng::new(), Seen::default());
    for turn in 0_u64.. {
        let started = Instant::now();
        match turn % 4 {
            0 => {
                write!(client.queued, "set own:{number} {turn} 0 0\r\n\r\n")?;
                client.expect("STORED")?;
            }
            1 => {
                let ids = [(); KEYS_PER_GET].map(|()| random.u64(..items));
                let expected = ids.map(|id| {
                    let mut value = Vec::new();
                    push_value(&mut value, id, value_bytes);
                    (id, value)
                });
                ensure!(client.get(ids)? == expected, "a miss or a wrong value among {ids:?}");
            }
            2 => {
                client.queued.extend_from_slice(b"ma counter\r\n");
                client.expect("HD")?;
                seen.increments += 1;
            }
            _ => {
                write!(client.queued, "mg own:{number} f\r\n")?;
                client.expect(&format!("HD f{}", turn - 3))?;
            }
        }
        let phase = phase.load(Relaxed);
        seen.waits[usize::from(phase.min(DURING))].push(started.elapsed().as_micros() as u32);
        if phase == OVER {
            break;
        }
    }
    Ok(seen)
}
