//! Server CPU per key, throughput and p99.
//!
//! On a small host the client competes with the server, so CPU per key says more than throughput.
//! A host's speed also drifts. So the contenders take turns in short runs, and a ratio is the
//! median of the ratios within each round.

mod chart;
pub mod curve;
pub mod profiles;
mod ratio_chart;
mod rows;

use std::num::NonZeroUsize;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::load::{Load, Protocol, Sample};
use crate::report::{Table, median, progress};
use crate::server::{Other, Placement, Programs, Server};
use rows::{HEAD_TO_HEAD, PIPELINE, Row, SINGLE};

/// Room for every key of every row.
const ROOMY_MIB: u64 = 4096;
/// About the least that either server spends on an item, beside its key and value.
const ITEM_OVERHEAD_BYTES: usize = 32;
const COMPARED: &[&str] = &["Workload", "Shards", "CPU ratio", "CPU ns per key", "1,000 keys/s", "p99 µs"];

#[derive(clap::Args)]
pub struct Options {
    /// The rows to measure [default: all]
    rows: Vec<Row>,
    /// Shard counts, separated by commas [default: some of 1, 2 and 16, by row]
    #[arg(long, value_delimiter = ',')]
    shards: Vec<NonZeroUsize>,
    #[command(flatten)]
    method: Method,
}

/// How the contenders are started and timed.
#[derive(clap::Args)]
struct Method {
    /// Length of one run.
    #[arg(long = "seconds", value_name = "SECONDS", default_value = "0.8", value_parser = seconds)]
    length: Duration,
    /// Runs of each contender in a row.
    #[arg(long, default_value = "5")]
    repeats: NonZeroUsize,
    /// More flags for shardcached, such as "--io epoll".
    #[arg(long, value_name = "FLAGS", default_value = "", allow_hyphen_values = true)]
    server_flags: String,
    /// A rival in place of memcached, such as "pogocache -h 127.0.0.1 -p {port} --threads {threads}". It must
    /// stay in the foreground, listen on 127.0.0.1 and speak the classic text protocol. "{memory}" stands for its
    /// limit in MiB.
    #[arg(long, value_name = "COMMAND")]
    other: Option<Other>,
}

impl Method {
    fn rival(&self, programs: &Programs) -> &'static str {
        self.other.as_ref().map_or(programs.memcached.name, |other| other.name)
    }
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// A load that may miss gets memory for at most half of its keys.
fn memory_mib(load: &Load) -> u64 {
    let half_bytes = load.keys * (load.key_bytes + load.value_bytes + ITEM_OVERHEAD_BYTES) as u64 / 2;
    if load.may_miss { half_bytes >> 20 } else { ROOMY_MIB }
}

fn limits(load: &Load) -> String {
    format!("-m {} -c 6000", memory_mib(load))
}

pub fn run(programs: &Programs, options: &Options) -> Result<()> {
    let mut tables = Tables::new(options.method.rival(programs));
    let named: Vec<usize> = options.shards.iter().map(|count| count.get()).collect();
    for shards in if named.is_empty() { vec![1, 2, 16] } else { named } {
        let selects = |row: Row| {
            (options.rows.is_empty() || options.rows.contains(&row))
                && (!options.shards.is_empty() || row.shard_counts().contains(&shards))
        };
        let outcome = Bench::new(programs, &options.method, shards)?.measure(&selects, &mut tables);
        // What was measured before a failure is still worth having.
        outcome.inspect_err(|_| tables.print())?;
    }
    tables.print();
    Ok(())
}

struct Tables {
    head_to_head: Table,
    paced: Table,
    variants: Table,
    growth: Table,
    idle: Table,
}

impl Tables {
    fn new(rival: &str) -> Self {
        Self {
            head_to_head: Table::new(
                format!(
                    "64 connections, 1M keys, 100 B values and a tenth writes, unless stated. Pairs \
                 are {rival} / shardcached."
                ),
                COMPARED,
            ),
            paced: Table::new(
                format!(
                    "An open loop, at a share of {rival}'s peak rate in a full cache. Pairs are {rival} / shardcached."
                ),
                &[
                    "Share",
                    "Shards",
                    "1,000 keys/s",
                    "CPU ratio",
                    "CPU ns per key",
                    "p50 µs",
                    "p99 µs",
                    "p99.9 µs",
                ],
            ),
            variants: Table::new(
                "shardcached's CPU per key, against its own baseline",
                &["Variant", "Shards", "Baseline ns", "Variant ns", "Ratio"],
            ),
            growth: Table::new(
                format!("Growth of CPU per key. Pairs are {rival} / shardcached."),
                &["Change", "Shards", "Growth", "ns before", "ns after", "p99 µs after"],
            ),
            idle: Table::new(
                "Share of one core used with no requests",
                &["Cache", "Shards", rival, "shardcached"],
            ),
        }
    }

    fn print(&self) {
        [&self.head_to_head, &self.paced, &self.variants, &self.growth, &self.idle]
            .into_iter()
            .for_each(Table::print);
    }
}

/// One contender's samples, in the order of the rounds.
#[derive(Default)]
struct Series(Vec<Sample>);

impl Series {
    fn median(&self, figure: fn(&Sample) -> f64) -> String {
        format!("{:.0}", median(self.0.iter().map(figure)))
    }

    fn beside(&self, other: &Self, figure: fn(&Sample) -> f64) -> String {
        format!("{} / {}", self.median(figure), other.median(figure))
    }

    fn cpu_ratio(&self, other: &Self) -> f64 {
        median(self.0.iter().zip(&other.0).map(|(a, b)| cpu(a) / cpu(b)))
    }

    fn cpu_over(&self, other: &Self) -> String {
        format!("{:.2}", self.cpu_ratio(other))
    }
}

fn cpu(sample: &Sample) -> f64 {
    sample.server_ns_per_key
}

fn thousand_keys(sample: &Sample) -> f64 {
    sample.keys_per_second / 1e3
}

type Selects<'a> = &'a dyn Fn(Row) -> bool;
type Driver = fn(&Load, &Server, Duration, u64) -> Result<Sample>;

/// The measurements at one shard count.
struct Bench<'a> {
    programs: &'a Programs,
    method: &'a Method,
    placement: Placement,
}

impl<'a> Bench<'a> {
    fn new(programs: &'a Programs, method: &'a Method, shards: usize) -> Result<Self> {
        Ok(Self { programs, method, placement: Placement::new(shards)? })
    }

    fn measure(&self, selects: Selects, tables: &mut Tables) -> Result<()> {
        self.head_to_head(selects, &mut tables.head_to_head)?;
        self.paced(selects, &mut tables.paced)?;
        self.protocols(selects, &mut tables.variants)?;
        self.growth(selects, &mut tables.growth)?;
        self.idle(selects, &mut tables.idle)?;
        self.drivers(selects, &mut tables.variants)
    }

    fn shards(&self) -> String {
        self.placement.shards.to_string()
    }

    fn filled(&self, server: Server, load: &Load) -> Result<Server> {
        progress(format!("{} -t {}: storing {} keys", server.name, self.shards(), load.keys));
        load.fill(&server)?;
        Ok(server)
    }

    fn start_ours(&self, flags: &str, load: &Load) -> Result<Server> {
        let flags = format!("{} {} {flags}", limits(load), self.method.server_flags);
        self.filled(self.placement.start(&self.programs.ours, &flags)?, load)
    }

    fn start_both(&self, load: &Load) -> Result<[Server; 2]> {
        let rival = match &self.method.other {
            Some(other) => self.placement.start_other(other, memory_mib(load))?,
            None => self.placement.start(&self.programs.memcached, &limits(load))?,
        };
        Ok([self.filled(rival, load)?, self.start_ours("", load)?])
    }

    fn alternate<const N: usize>(
        &self,
        driver: Driver,
        contenders: [(&Server, Load); N],
    ) -> Result<[Series; N]> {
        const WARM_UP: Duration = Duration::from_millis(200);
        for (server, load) in &contenders {
            driver(load, server, WARM_UP.min(self.method.length), 0)?;
        }
        let mut series = std::array::from_fn(|_| Series::default());
        for round in 1..=self.method.repeats.get() {
            for turn in 0..N {
                // Nobody always goes first.
                let at = (turn + round) % N;
                let (server, load) = &contenders[at];
                series[at].0.push(driver(load, server, self.method.length, round as u64)?);
            }
        }
        Ok(series)
    }

    /// Adds a row to a table with the columns `COMPARED`, and returns the rival's series and ours.
    fn compare(
        &self,
        driver: Driver,
        servers: &[Server; 2],
        (name, load): (&str, Load),
        table: &mut Table,
    ) -> Result<[Series; 2]> {
        let [theirs, ours] = self.alternate(driver, servers.each_ref().map(|server| (server, load)))?;
        table.row([
            name.into(),
            self.shards(),
            theirs.cpu_over(&ours),
            theirs.beside(&ours, cpu),
            theirs.beside(&ours, thousand_keys),
            theirs.beside(&ours, |sample| sample.p99_us),
        ]);
        Ok([theirs, ours])
    }

    fn head_to_head(&self, selects: Selects, table: &mut Table) -> Result<()> {
        let selected: Vec<_> = HEAD_TO_HEAD.iter().filter(|it| selects(it.row)).collect();
        if selected.is_empty() {
            return Ok(());
        }
        let servers = self.start_both(&Load::STANDARD)?;
        for workload in selected {
            if workload.load.value_bytes != Load::STANDARD.value_bytes {
                servers.iter().try_for_each(|server| workload.load.fill(server))?;
            }
            let driver = if workload.row == Row::Connect { Load::run_reconnecting } else { Load::run };
            self.compare(driver, &servers, (workload.description, workload.load), table)?;
        }
        Ok(())
    }

    fn paced(&self, selects: Selects, table: &mut Table) -> Result<()> {
        if !selects(Row::Paced) {
            return Ok(());
        }
        let unpaced = Load { may_miss: true, ..SINGLE.load };
        let servers = self.start_both(&unpaced)?;
        let peak_runs = (0..3).map(|seed| unpaced.run(&servers[0], self.method.length, seed));
        let peak = median(peak_runs.collect::<Result<Vec<_>>>()?.iter().map(|run| run.keys_per_second));
        for (name, share) in [("30%", 0.3), ("70%", 0.7)] {
            let load = Load { batches_per_second: Some(peak * share), ..unpaced };
            let [theirs, ours] =
                self.alternate(Load::run, servers.each_ref().map(|server| (server, load)))?;
            table.row([
                name.into(),
                self.shards(),
                format!("{:.1}", peak * share / 1e3),
                theirs.cpu_over(&ours),
                theirs.beside(&ours, cpu),
                theirs.beside(&ours, |sample| sample.p50_us),
                theirs.beside(&ours, |sample| sample.p99_us),
                theirs.beside(&ours, |sample| sample.p999_us),
            ]);
        }
        Ok(())
    }

    fn protocols(&self, selects: Selects, table: &mut Table) -> Result<()> {
        let protocols = [(Row::Meta, "Meta", Protocol::Meta), (Row::Binary, "Binary", Protocol::Binary)];
        for (_, name, protocol) in protocols.into_iter().filter(|it| selects(it.0)) {
            let text = PIPELINE.load;
            let server = self.start_ours("", &text)?;
            let label = format!("{name} against classic text, {}", PIPELINE.description);
            table.row(self.variant(label, [(&server, text), (&server, Load { protocol, ..text })])?);
        }
        Ok(())
    }

    fn drivers(&self, selects: Selects, table: &mut Table) -> Result<()> {
        if !selects(Row::Epoll) {
            return Ok(());
        }
        let uring = self.start_ours("--io uring", &Load::STANDARD)?;
        let epoll = self.start_ours("--io epoll", &Load::STANDARD)?;
        for workload in [SINGLE, PIPELINE] {
            let label = format!("epoll against io_uring, {}", workload.description);
            table.row(self.variant(label, [(&uring, workload.load), (&epoll, workload.load)])?);
        }
        Ok(())
    }

    fn variant(&self, label: String, contenders: [(&Server, Load); 2]) -> Result<[String; 5]> {
        let [baseline, variant] = self.alternate(Load::run, contenders)?;
        let ratio = variant.cpu_over(&baseline);
        Ok([label, self.shards(), baseline.median(cpu), variant.median(cpu), ratio])
    }

    fn growth(&self, selects: Selects, table: &mut Table) -> Result<()> {
        let more_keys = Load { keys: 10 * PIPELINE.load.keys, ..PIPELINE.load };
        let more_connections = Load { connections: 5_000, ..SINGLE.load };
        let changes = [
            (Row::Keys, "10 times the keys", PIPELINE, more_keys),
            (Row::Connections, "5,000 connections", SINGLE, more_connections),
        ];
        for (_, change, base, grown) in changes.into_iter().filter(|it| selects(it.0)) {
            let [theirs, ours] = self.start_both(&base.load)?;
            let [theirs_grown, ours_grown] = self.start_both(&grown)?;
            let [theirs, ours, theirs_grown, ours_grown] = self.alternate(
                Load::run,
                [(&theirs, base.load), (&ours, base.load), (&theirs_grown, grown), (&ours_grown, grown)],
            )?;
            table.row([
                format!("{change}, {}", base.description),
                self.shards(),
                format!("{} / {}", theirs_grown.cpu_over(&theirs), ours_grown.cpu_over(&ours)),
                theirs.beside(&ours, cpu),
                theirs_grown.beside(&ours_grown, cpu),
                theirs_grown.beside(&ours_grown, |sample| sample.p99_us),
            ]);
        }
        Ok(())
    }

    fn idle(&self, selects: Selects, table: &mut Table) -> Result<()> {
        if !selects(Row::Idle) {
            return Ok(());
        }
        let [theirs, ours] = self.start_both(&Load::STANDARD)?;
        // Let work left over from filling end.
        sleep(Duration::from_secs(2));
        let (started, before) = (Instant::now(), [theirs.cpu_time()?, ours.cpu_time()?]);
        sleep(self.method.length.mul_f64(self.method.repeats.get() as f64));
        let share = |cpu: Duration| format!("{:.3}%", 100.0 * cpu.div_duration_f64(started.elapsed()));
        table.row([
            "1M items".into(),
            self.shards(),
            share(theirs.cpu_time()? - before[0]),
            share(ours.cpu_time()? - before[1]),
        ]);
        Ok(())
    }
}
