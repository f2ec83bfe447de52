//! How fast `-e` saves and loads, and how much memory the server and its file take together.

use std::num::NonZeroUsize;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};

use crate::items::{KEY_BYTES, push_value};
use crate::report::{Table, median, mib, progress};
use crate::server::{Placement, Program, Server};

const VALUE_BYTES: [usize; 4] = [32, 100, 2_000, 100_000];
const SAMPLE_PAUSE: Duration = Duration::from_millis(2);
/// About what an item takes beside its key and value.
const OVERHEAD_BYTES: usize = 30;
const CHECKED_ITEMS: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    /// The size of the cache, in MiB.
    #[arg(long, default_value = "1024")]
    mib: NonZeroUsize,
    /// Shards, each on a core of its own.
    #[arg(long, default_value = "1")]
    shards: NonZeroUsize,
    /// Where the file goes.
    #[arg(long, default_value = "/dev/shm")]
    directory: PathBuf,
    /// Restarts of each cache; the median speed and the highest peak are reported.
    #[arg(long, default_value = "3")]
    repeats: NonZeroUsize,
}

/// One save or load.
struct Trial {
    seconds: f64,
    peak_bytes: u64,
}

pub fn run(program: &Program, options: &Options) -> Result<()> {
    let Options { mib: cache_mib, shards, directory, .. } = options;
    let placement = Placement::new(shards.get())?;
    let mut table = Table::new(
        format!(
            "Saving and loading about {cache_mib} MiB in {} (`-t {shards}`, 16-byte keys; speeds are per \
             core, peaks are resident memory plus the file)",
            directory.display()
        ),
        &[
            "Values",
            "Save, M items/s",
            "Save, MB/s",
            "Load, M items/s",
            "Load, MB/s",
            "Serving, MiB",
            "File, MiB",
            "Peak MiB (save / load)",
        ],
    );
    for value_bytes in VALUE_BYTES {
        table.row(measure(program, &placement, options, value_bytes)?);
    }
    table.print();
    Ok(())
}

fn measure(
    program: &Program,
    placement: &Placement,
    options: &Options,
    value_bytes: usize,
) -> Result<Vec<String>> {
    let directory = tempfile::tempdir_in(&options.directory)?;
    let (directory, file) = (directory.path(), directory.path().join("cache"));
    let flags = format!("-m {} -e {}", options.mib.get() * 5 / 4 + 16, file.display());
    let items = ((options.mib.get() << 20) / (OVERHEAD_BYTES + KEY_BYTES + value_bytes)) as u64;

    progress(format!("filling with {items} values of {value_bytes} B"));
    let mut server = placement.start(program, &flags)?;
    let mut client = server.connect()?;
    (0..items).try_for_each(|id| client.store("set", id, value_bytes))?;
    client.finish()?;
    check(&server, items, value_bytes)?;
    let serving_bytes = server.resident_bytes()?;

    let (mut saves, mut loads, mut file_bytes) = (Vec::new(), Vec::new(), 0);
    for _ in 0..options.repeats.get() {
        saves.push(save(&mut server, directory)?);
        file_bytes = fs::metadata(&file)?.len();
        let started = Instant::now();
        server = placement.start(program, &flags)?;
        loads.push(load(&server, directory, started)?);
        check(&server, items, value_bytes)?;
    }

    let mut cells = vec![format!("{value_bytes} B")];
    for trials in [&saves, &loads] {
        let core_micros = median(trials.iter().map(|trial| trial.seconds)) * placement.shards as f64 * 1e6;
        cells.push(format!("{:.2}", items as f64 / core_micros));
        cells.push(format!("{:.0}", file_bytes as f64 / core_micros));
    }
    let peak = |trials: &[Trial]| mib(trials.iter().map(|trial| trial.peak_bytes).fold(0, u64::max));
    cells.extend([serving_bytes, file_bytes].map(|bytes| format!("{:.0}", mib(bytes))));
    cells.push(format!("{:.0} / {:.0}", peak(&saves), peak(&loads)));
    Ok(cells)
}

/// From the signal to the end of the process.
fn save(server: &mut Server, directory: &Path) -> Result<Trial> {
    let (started, mut peak_bytes) = (Instant::now(), 0);
    server.ask_to_stop()?;
    loop {
        if let Some(status) = server.exit_status()? {
            ensure!(status.success(), "the save failed: {status}");
            return Ok(Trial { seconds: started.elapsed().as_secs_f64(), peak_bytes });
        }
        peak_bytes = peak_bytes.max(footprint(server, directory)?);
        thread::sleep(SAMPLE_PAUSE);
    }
}

/// From the start of the process to its first reply.
fn load(server: &Server, directory: &Path, started: Instant) -> Result<Trial> {
    let mut client = server.connect()?;
    let reply = thread::spawn(move || client.finish().map(|()| started.elapsed().as_secs_f64()));
    let mut peak_bytes = 0;
    while !reply.is_finished() {
        peak_bytes = peak_bytes.max(footprint(server, directory)?);
        thread::sleep(SAMPLE_PAUSE);
    }
    Ok(Trial { seconds: reply.join().expect("the client does not panic")?, peak_bytes })
}

/// A process that has just ended, and a file that has just been renamed, count as nothing.
fn footprint(server: &Server, directory: &Path) -> Result<u64> {
    let files = fs::read_dir(directory)?.filter_map(|entry| entry.ok()?.metadata().ok());
    let file_bytes = files.map(|file| file.blocks() * 512).fold(0, u64::max);
    Ok(file_bytes + server.resident_bytes().unwrap_or(0))
}

fn check(server: &Server, items: u64, value_bytes: usize) -> Result<()> {
    let mut client = server.connect()?;
    let held = client.stat("curr_items")?;
    ensure!(held == items, "the server holds {held} of {items} items");
    for id in (0..items).step_by((items as usize).div_ceil(CHECKED_ITEMS)) {
        let mut expected = Vec::new();
        push_value(&mut expected, id, value_bytes);
        ensure!(client.get([id])? == [(id, expected)], "key {id} is missing or has a wrong value");
    }
    Ok(())
}
