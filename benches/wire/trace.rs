//! Replays a file of keys against both servers, as a client that stores what it missed.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::items::VALUE_BYTES_MAX;
use crate::memory::read_through;
use crate::report::{Table, progress};
use crate::server::{Program, Programs};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// A key on each line, and after it, optionally, the size of its value.
    Text,
    /// Binary keys of 4 bytes, in either byte order.
    U32,
    /// Binary keys of 8 bytes.
    U64,
}

#[derive(clap::Args)]
pub struct Options {
    /// Uncompressed traces.
    #[arg(required = true)]
    files: Vec<PathBuf>,
    #[arg(long, value_enum, default_value = "text")]
    format: Format,
    /// The values of -m to try.
    #[arg(long, value_name = "MIB", value_delimiter = ',', default_value = "64")]
    pub memory: Vec<usize>,
    /// The size of a value for which the trace gives none.
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u32).range(..=VALUE_BYTES_MAX as i64))]
    value_bytes: u32,
    /// Play only the first so many.
    #[arg(long)]
    requests: Option<usize>,
    /// Keys in each `get`.
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u16).range(1..))]
    pub batch: u16,
    /// Check `stats mrc` against shardcached at each size that it names, and leave memcached out.
    #[arg(long)]
    curve: bool,
    /// Play the traces side by side, as tenants of one server and against a memcached each.
    #[arg(long, conflicts_with = "curve")]
    tenants: bool,
}

/// A key's number and the size of its value.
pub type Request = (u64, usize);

/// Numbers the keys in order of appearance. A key keeps the size that it had first.
#[derive(Default)]
struct Keys(HashMap<Vec<u8>, Request>);

impl Keys {
    fn request(&mut self, key: &[u8], size: usize) -> Request {
        let next = (self.0.len() as u64, size);
        *self.0.entry(key.to_vec()).or_insert(next)
    }
}

fn read_text(file: impl BufRead, count: usize, usual_size: usize) -> Result<Vec<Request>> {
    let (mut keys, mut requests) = (Keys::default(), Vec::new());
    for (number, line) in (1..).zip(file.split(b'\n')) {
        if requests.len() == count {
            break;
        }
        let line = line?;
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
        let Some(key) = words.next() else { continue };
        let size = words.next().map_or(Some(usual_size), |word| str::from_utf8(word).ok()?.parse().ok());
        let size =
            size.filter(|&size| size <= VALUE_BYTES_MAX && words.next().is_none()).with_context(|| {
                format!("line {number} is not a key and an optional size of up to {VALUE_BYTES_MAX}")
            })?;
        requests.push(keys.request(key, size));
    }
    Ok(requests)
}

fn read_binary<const BYTES: usize>(
    mut file: impl BufRead,
    count: usize,
    size: usize,
) -> Result<Vec<Request>> {
    let (mut keys, mut requests, mut key) = (Keys::default(), Vec::new(), [0; BYTES]);
    while requests.len() < count && !file.fill_buf()?.is_empty() {
        file.read_exact(&mut key).context("the last key is cut short")?;
        requests.push(keys.request(&key, size));
    }
    Ok(requests)
}

/// Also returns the trace's name.
fn read(path: &Path, options: &Options) -> Result<(String, Vec<Request>)> {
    let requests = read_requests(path, options).with_context(|| format!("cannot use {}", path.display()))?;
    Ok((path.file_stem().unwrap_or_default().to_string_lossy().into(), requests))
}

fn read_requests(path: &Path, options: &Options) -> Result<Vec<Request>> {
    let file = BufReader::new(File::open(path)?);
    let (count, size) = (options.requests.unwrap_or(usize::MAX), options.value_bytes as usize);
    let requests = match options.format {
        Format::Text => read_text(file, count, size),
        Format::U32 => read_binary::<4>(file, count, size),
        Format::U64 => read_binary::<8>(file, count, size),
    }?;
    ensure!(!requests.is_empty(), "it has no keys");
    Ok(requests)
}

fn miss_ratio(program: &Program, mib: usize, requests: &[Request], batch: u16) -> Result<f64> {
    let server = program.start(&format!("-t 2 -m {mib}"))?;
    let mut client = server.connect()?;
    let batches = requests.chunks(batch.into());
    let misses = batches.map(|batch| read_through(&mut client, batch)).sum::<Result<usize>>()?;
    Ok(misses as f64 / requests.len() as f64)
}

fn curve_limits(mib: usize) -> [usize; 6] {
    [mib / 4, mib / 2, mib, 2 * mib, 4 * mib, 8 * mib]
}

/// The server's own miss ratio, with old reads fading as they do in `stats mrc`, and its curve.
fn recent_misses(
    program: &Program,
    mib: usize,
    requests: &[Request],
    batch: u16,
) -> Result<(f64, Vec<Option<f64>>)> {
    const HALF_LIFE_READS: f64 = 500_000.0;
    let server = program.start(&format!("-t 2 -m {mib}"))?;
    let mut client = server.connect()?;
    let (mut reads, mut misses, mut counted) = (0.0, 0.0, 0);
    for slice in requests.chunks(200 * usize::from(batch)) {
        slice.chunks(batch.into()).try_for_each(|batch| read_through(&mut client, batch).map(drop))?;
        let (fade, total) = ((-(slice.len() as f64) / HALF_LIFE_READS).exp2(), client.stat("get_misses")?);
        (reads, misses) = (reads * fade + slice.len() as f64, misses * fade + (total - counted) as f64);
        counted = total;
    }
    // Each shard hands its last samples over within a second.
    sleep(Duration::from_millis(1_100));
    let curve =
        curve_limits(mib).into_iter().map(|limit| client.stat_of("mrc", &format!("{limit}:miss_ratio")));
    Ok((misses / reads, curve.collect::<Result<_>>()?))
}

fn check_curves(program: &Program, options: &Options) -> Result<()> {
    let mut table = Table::new(
        "`stats mrc`, and in brackets what a server of that size missed (`-t 2`)",
        &["Trace", "-m", "× 1/4", "× 1/2", "× 1", "× 2", "× 4", "× 8"],
    );
    let limits: BTreeSet<_> = options.memory.iter().flat_map(|&mib| curve_limits(mib)).collect();
    ensure!(limits.iter().all(|&mib| mib >= 2), "--curve needs a --memory of at least 8");
    for path in &options.files {
        let (name, requests) = read(path, options)?;
        let mut runs = HashMap::new();
        for &mib in &limits {
            progress(format!("{name} at -m {mib}"));
            runs.insert(mib, recent_misses(program, mib, &requests, options.batch)?);
        }
        for mib in &options.memory {
            let cells = curve_limits(*mib).into_iter().zip(&runs[mib].1).map(|(limit, estimate)| {
                let estimate = estimate.map_or("none".into(), |ratio| format!("{ratio:.3}"));
                format!("{estimate} ({:.3})", runs[&limit].0)
            });
            table.row([name.clone(), mib.to_string()].into_iter().chain(cells).collect::<Vec<_>>());
        }
    }
    table.print();
    Ok(())
}

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    if options.curve {
        return check_curves(&programs.ours, options);
    } else if options.tenants {
        let traces = options.files.iter().map(|path| read(path, options)).collect::<Result<Vec<_>>>()?;
        return crate::tenants::run_traces(programs, &traces, options);
    }
    let mut table = Table::new(
        "Misses of a client that stores what it missed (`-t 2`, from an empty cache)",
        &["Trace", "-m", "memcached", "shardcached", "Ratio"],
    );
    let mut log_ratios = Vec::new();
    for path in &options.files {
        let (name, requests) = read(path, options)?;
        for &mib in &options.memory {
            progress(format!("{name} at -m {mib}"));
            let theirs = miss_ratio(&programs.memcached, mib, &requests, options.batch)?;
            let ours = miss_ratio(&programs.ours, mib, &requests, options.batch)?;
            log_ratios.push((ours / theirs).ln());
            table.row([
                name.clone(),
                mib.to_string(),
                format!("{:.1}%", theirs * 100.0),
                format!("{:.1}%", ours * 100.0),
                format!("{:.3}", ours / theirs),
            ]);
        }
    }
    table.print();
    let mean = log_ratios.iter().sum::<f64>() / log_ratios.len() as f64;
    println!("Geometric mean of the ratios: {:.3}", mean.exp());
    Ok(())
}
