//! Times a well-behaved client during the scenarios that `tests/limits` checks, and beside slow readers of flash.

use std::io::{self, Read};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use clap::ValueEnum;

use crate::report::{Table, mib};
use crate::scenarios::{self, Scenario};
use crate::server::Program;
use crate::support::{Server, drivers, in_parallel};

#[derive(clap::Args)]
pub struct Options {
    /// The scenarios to play [default: all]
    scenarios: Vec<Scenario>,
    /// Length of each scenario.
    #[arg(long, default_value_t = 4)]
    seconds: u64,
    /// Play the slow readers of flash too, even if scenarios are named.
    #[arg(long)]
    flash: bool,
}

pub fn run(program: &Program, options: &Options) {
    let mut table = Table::new(
        format!(
            "A well-behaved client's slowest answer in ms, and the server's peak resident memory (`{}`, full)",
            scenarios::FLAGS.join(" ")
        ),
        &[
            "Scenario",
            "Driver",
            "Small get or set",
            "New connection",
            "1 MB set",
            "300 kB multi-get",
            "Peak MiB",
            "Unsent MiB",
        ],
    );
    let chosen = if options.scenarios.is_empty() { Scenario::value_variants() } else { &options.scenarios };
    for scenario in chosen {
        for io in drivers() {
            let server =
                Server::start_with(Command::new(&program.path).args(scenarios::FLAGS).args(["--io", io]));
            scenarios::prepare(&mut server.client());
            let worst = scenario.play(&server, Duration::from_secs(options.seconds));
            table.row([
                scenario.description().into(),
                io.into(),
                milliseconds(worst.small),
                milliseconds(worst.newcomer),
                milliseconds(worst.large_set),
                milliseconds(worst.multi_get),
                format!("{:.0}", mib(server.peak_resident_bytes())),
                format!("{:.0}", mib(worst.unsent_bytes)),
            ]);
        }
    }
    table.print();
    if options.scenarios.is_empty() || options.flash {
        beside_slow_readers(program, Duration::from_secs(options.seconds));
    }
}

/// Clients that read values from flash slowly, or begin late.
struct SlowReaders {
    description: &'static str,
    clients: usize,
    /// How many values there are, and how many of them each client asks for.
    values: (usize, usize),
    value_bytes: usize,
    /// What each reads until the sets have ended.
    bytes_per_second: usize,
}

const SLOW_READERS: [SlowReaders; 2] = [
    SlowReaders {
        description: "One reads all 209 values of 500 kB at 3 MB/s",
        clients: 1,
        values: (209, 209),
        value_bytes: 500_000,
        bytes_per_second: 3_000_000,
    },
    SlowReaders {
        description: "48 ask for 20 values of 1.5 MB, and read only later",
        clients: 48,
        values: (70, 20),
        value_bytes: 1_500_000,
        bytes_per_second: 0,
    },
];

fn beside_slow_readers(program: &Program, length: Duration) {
    const FLAGS: &str = "-t 2 -m 32 -I 2m -o ext_path=flash:256m";
    let mut table = Table::new(
        format!("Sets that overwrite the values, beside slow readers (`{FLAGS}`)"),
        &["Readers", "Driver", "Slowest set, ms", "Items evicted", "Replies cut short"],
    );
    for (readers, io) in
        SLOW_READERS.iter().flat_map(|readers| drivers().into_iter().map(move |io| (readers, io)))
    {
        let home = tempfile::tempdir_in("/var/tmp").expect("a directory on a disk");
        let mut command = Command::new(program.path.canonicalize().expect("it has run before"));
        let server = Server::start_with(command.current_dir(&home).args(FLAGS.split(' ')).args(["--io", io]));
        let (mut writer, value) = (server.client(), vec![b'v'; readers.value_bytes]);
        let keys: Vec<_> = (0..readers.values.0).map(|id| id.to_string()).collect();
        keys.iter().for_each(|key| writer.set(key, &value));
        // Half of the clients ask first for the newest values, which are in RAM.
        let orders = [keys.clone(), keys.iter().rev().cloned().collect()];
        let read = |number: usize, end| readers.read(&server, &orders[number % 2], end);
        let (end, mut slowest) = (Instant::now() + length, Duration::ZERO);
        let cut_short = thread::scope(|scope| {
            let clients = scope.spawn(|| in_parallel(readers.clients, |number| read(number, end)));
            for key in keys.iter().cycle().take_while(|_| Instant::now() < end) {
                thread::sleep(Duration::from_millis(5));
                let started = Instant::now();
                writer.set(key, &value);
                slowest = slowest.max(started.elapsed());
            }
            clients.join().expect("the readers end").into_iter().filter(|is_whole| !is_whole).count()
        });
        let evicted = writer.stat("evictions") + writer.stat("extstore_objects_evicted");
        let figures = [milliseconds(slowest), evicted.to_string(), cut_short.to_string()];
        table.row([&[readers.description.into(), io.into()], &figures[..]].concat());
    }
    table.print();
}

impl SlowReaders {
    /// Whether the reply was whole.
    fn read(&self, server: &Server, keys: &[String], slow_until: Instant) -> bool {
        let mut client = server.client();
        // After short replies, a round takes the most keys.
        (0..4).for_each(|_| _ = client.get("missing"));
        client.send(format!("get {}\r\nquit\r\n", keys[..self.values.1].join(" ")));
        let (mut stream, mut received) = (client.into_stream(), 0);
        let mut skip =
            |bytes| received += io::copy(&mut (&mut stream).take(bytes), &mut io::sink()).unwrap_or(0);
        while Instant::now() < slow_until {
            thread::sleep(Duration::from_millis(10));
            skip(self.bytes_per_second as u64 / 100);
        }
        skip(u64::MAX);
        received as usize > self.values.1 * self.value_bytes
    }
}

fn milliseconds(time: Duration) -> String {
    format!("{:.1}", time.as_secs_f64() * 1e3)
}
