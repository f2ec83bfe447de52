//! Times a well-behaved client during the scenarios that `tests/limits` checks.

use std::process::Command;
use std::time::Duration;

use clap::ValueEnum;

use crate::report::{Table, mib};
use crate::scenarios::{self, Scenario};
use crate::server::Program;
use crate::support::{Server, drivers};

#[derive(clap::Args)]
pub struct Options {
    /// The scenarios to play [default: all]
    scenarios: Vec<Scenario>,
    /// Length of each scenario.
    #[arg(long, default_value_t = 4)]
    seconds: u64,
}

pub fn run(program: &Program, options: &Options) {
    let mut table = Table::new(
        format!(
            "A well-behaved client's slowest answer in ms, and the server's peak resident memory (`{}`, full)",
            scenarios::FLAGS.join(" ")
        ),
        &["Scenario", "Driver", "Small get or set", "1 MB set", "300 kB multi-get", "Peak MiB"],
    );
    let milliseconds = |time: Duration| format!("{:.1}", time.as_secs_f64() * 1e3);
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
                milliseconds(worst.large_set),
                milliseconds(worst.multi_get),
                format!("{:.0}", mib(server.peak_resident_bytes())),
            ]);
        }
    }
    table.print();
}
