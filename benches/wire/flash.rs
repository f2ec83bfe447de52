//! The flash tier beside extstore: what is kept, what that takes, and what a read from disk costs.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};

use crate::items::{KEY_BYTES, push_value};
use crate::report::{Table, median, mib, progress};
use crate::server::{Program, Programs, Server};

/// The length of a value, and the bytes of all.
const LOADS: [(usize, usize); 2] = [(100_000, 1_000_000_000), (2_000, 800_000_000)];
const WRITERS: usize = 4;
/// The connections that read, and the keys in each of their gets.
const READ_LOADS: [(usize, usize); 2] = [(16, 1), (4, 16)];
const READ_BYTES_MAX: usize = 300_000_000;
const READS_MAX: usize = 24_000;

#[derive(clap::Args)]
pub struct Options {
    /// Where the flash file of 2 GiB goes. It must be on a disk.
    #[arg(long, default_value = "/var/tmp")]
    directory: PathBuf,
    /// Runs of each load; medians are reported.
    #[arg(long, default_value = "3")]
    repeats: usize,
}

const FIGURES: [(&str, usize); 10] = [
    ("Kept, %", 1),
    ("Written at, MB/s", 0),
    ("Resident memory plus the file's page cache, MiB", 0),
    ("RAM per flash item beyond its key, bytes", 1),
    ("Bytes written to flash per byte stored", 2),
    ("CPU per read from disk, 16 connections, µs", 1),
    ("CPU per read from disk, gets of 16 keys, µs", 1),
    ("Reads from disk per second, gets of 16 keys", 0),
    ("Bytes read from disk per byte of those values", 2),
    ("Kept over a restart, %", 1),
];

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    for (len, bytes) in LOADS {
        let title =
            format!("{} MB of {len}-byte values, with `-t 2 -m 128 -o ext_path=FILE:2G`", bytes / 1_000_000);
        let mut table = Table::new(title, &["", programs.memcached.name, programs.ours.name]);
        let mut runs = [Vec::new(), Vec::new()];
        for _ in 0..options.repeats {
            // memcached empties its flash file at every start, with or without -e.
            for (runs, (program, saves)) in
                runs.iter_mut().zip([(&programs.memcached, false), (&programs.ours, true)])
            {
                runs.push(measure(program, saves, &options.directory, len, bytes / len)?);
                progress(format!("{}: {:.1?}", program.name, runs.last()));
            }
        }
        for (at, (name, digits)) in FIGURES.into_iter().enumerate() {
            let cell = |runs: &Vec<[f64; FIGURES.len()]>| {
                format!("{:.digits$}", median(runs.iter().map(|run| run[at])))
            };
            table.row([name.into(), cell(&runs[0]), cell(&runs[1])]);
        }
        table.print();
    }
    Ok(())
}

fn measure(
    program: &Program,
    saves: bool,
    directory: &Path,
    len: usize,
    count: usize,
) -> Result<[f64; FIGURES.len()]> {
    let home = tempfile::tempdir_in(directory)?;
    let file = home.path().join("flash");
    let saving = if saves { format!("-e {}", home.path().join("cache").display()) } else { String::new() };
    let flags = format!("-t 2 -m 128 -o ext_path={}:2G {saving}", file.display());
    let mut server = program.start(&flags)?;

    let started = Instant::now();
    in_parallel(WRITERS, |writer| {
        let mut client = server.connect()?;
        (writer..count).step_by(WRITERS).try_for_each(|id| client.store("set", id as u64, len))?;
        client.finish()
    })?;
    let write_rate = (count * len) as f64 / started.elapsed().as_secs_f64() / 1e6;
    // memcached goes on moving values for a while.
    thread::sleep(Duration::from_secs(1));
    let memory = mib(server.resident_bytes()? + cached_bytes(&file)?);
    File::open(&file)?.sync_all()?;
    let on_flash = server.connect()?.stat("extstore_objects_used")? as f64;
    let written = io_bytes(&server, "write_bytes")? as f64 / (on_flash * len as f64);
    let (held, stub_bytes) = (listed(&server, count)?, stub_bytes(&server, on_flash)?);

    // The oldest are on flash, and none is read twice.
    let reads = READS_MAX.min(READ_BYTES_MAX / len).min(held.len() / 3);
    let mut ids = held[..2 * reads].to_vec();
    fastrand::Rng::with_seed(1).shuffle(&mut ids);
    let [single, ..] = read(&server, &file, &ids[..reads], len, READ_LOADS[0])?;
    let [batched, rate, from_disk] = read(&server, &file, &ids[reads..], len, READ_LOADS[1])?;

    let kept = served(&server, &held, len)?;

    server.ask_to_stop()?;
    while server.exit_status()?.is_none() {
        thread::sleep(Duration::from_millis(10));
    }
    let survivors = served(&program.start(&flags)?, &held, len)?;
    let percent = |part: usize, whole: usize| 100.0 * part as f64 / whole as f64;
    let (kept, survived) = (percent(kept, count), percent(survivors, kept));
    Ok([kept, write_rate, memory, stub_bytes, written, single, batched, rate, from_disk, survived])
}

fn in_parallel(count: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count)
            .map(|number| (&work, number))
            .map(|(work, number)| scope.spawn(move || work(number)))
            .collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a client has panicked"))
    })
}

fn served(server: &Server, ids: &[u64], len: usize) -> Result<usize> {
    let mut client = server.connect()?;
    ids.chunks(16).map(|ids| check(client.get(ids.iter().copied())?, len)).sum()
}

/// Asks without the value, and without counting as a use. memcached also lists items whose value it has lost.
fn listed(server: &Server, count: usize) -> Result<Vec<u64>> {
    let (mut client, mut held) = (server.connect()?, Vec::new());
    for ids in (0..count as u64).collect::<Vec<_>>().chunks(500) {
        ids.iter().for_each(|id| client.queued.extend(format!("mg key:{id:012} u\r\n").bytes()));
        for &id in ids {
            held.extend((client.line()? == "HD").then_some(id));
        }
    }
    Ok(held)
}

/// The chunks or records of the smallest size class that has items, and their share of the index.
fn stub_bytes(server: &Server, on_flash: f64) -> Result<f64> {
    let mut client = server.connect()?;
    let index = client.stat("hash_bytes")? as f64 / client.stat("curr_items")? as f64;
    let record = match client.stat_of::<f64>("", "cold_bytes")? {
        Some(bytes) => bytes / on_flash,
        None => {
            let chunk = |class| client.stat_of::<f64>("slabs", &format!("{class}:chunk_size")).transpose();
            (1..10).find_map(chunk).context("no size class has stubs")??
        }
    };
    Ok(record + index - KEY_BYTES as f64)
}

/// Returns the server's CPU for each read in microseconds, the reads per second, and the disk's bytes for each byte.
fn read(
    server: &Server,
    file: &Path,
    ids: &[u64],
    len: usize,
    (connections, keys): (usize, usize),
) -> Result<[f64; 3]> {
    let file = File::open(file)?;
    let (cpu, from_disk, started) = (server.cpu_time()?, io_bytes(server, "read_bytes")?, Instant::now());
    let hits = AtomicUsize::new(0);
    // Emptied again and again, since the kernel reads ahead and neighbours share blocks.
    for part in ids.chunks(ids.len().div_ceil(8)) {
        posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        in_parallel(connections, |number| {
            let mut client = server.connect()?;
            for ids in part.chunks(keys).skip(number).step_by(connections) {
                hits.fetch_add(check(client.get(ids.iter().copied())?, len)?, Relaxed);
            }
            Ok(())
        })?;
    }
    let (cpu, seconds) = (server.cpu_time()? - cpu, started.elapsed().as_secs_f64());
    let from_disk = io_bytes(server, "read_bytes")? - from_disk;
    let reads = hits.into_inner() as f64;
    Ok([cpu.as_secs_f64() * 1e6 / reads, reads / seconds, from_disk as f64 / (reads * len as f64)])
}

fn check(hits: Vec<(u64, Vec<u8>)>, len: usize) -> Result<usize> {
    for (id, value) in &hits {
        let mut expected = Vec::new();
        push_value(&mut expected, *id, len);
        ensure!(*value == expected, "item {id} has a wrong value");
    }
    Ok(hits.len())
}

fn io_bytes(server: &Server, field: &str) -> Result<u64> {
    let text = fs::read_to_string(format!("/proc/{}/io", server.connect()?.stat("pid")?))?;
    let number = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(": "));
    Ok(number.context("the kernel does not count I/O")?.parse()?)
}

fn cached_bytes(file: &Path) -> Result<u64> {
    let output = Command::new("fincore").args(["--bytes", "--noheadings", "--output=RES"]).arg(file).output();
    Ok(String::from_utf8(output.context("cannot run fincore, of util-linux")?.stdout)?.trim().parse()?)
}
