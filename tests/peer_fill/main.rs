//! `--warm-from`, between real processes.

mod copying;
mod cut_over;
mod following;
mod memcached;
mod proxy;
mod sources;
mod standby;
#[path = "../support/mod.rs"]
mod support;

use std::net::SocketAddr;
use std::ops::Range;
use std::process::Command;

use support::{Client, PATIENCE, Port, Server, eventually, program};

fn start(flags: &str) -> Server {
    Server::start(&format!("-t 2 {flags}").split_whitespace().collect::<Vec<_>>())
}

fn start_from(source: SocketAddr, flags: &str) -> Server {
    start(&format!("--warm-from {source} {flags}"))
}

/// An address that one server after the other has. Relative paths in their flags lie in its directory.
struct Site {
    port: Port,
    directory: tempfile::TempDir,
}

impl Site {
    fn new() -> Self {
        Self { port: Port::reserve(), directory: tempfile::tempdir().unwrap() }
    }

    fn start(&self, flags: &str) -> Server {
        let mut command = Command::new(program());
        command.current_dir(&self.directory).args(["-t", "2", "-l", &self.address().to_string()]);
        let server = Server::spawn_exactly(command.args(flags.split_whitespace()), Port::reserve());
        eventually(PATIENCE, || server.log().contains("listening on"));
        server
    }

    fn address(&self) -> SocketAddr {
        self.port.address()
    }

    fn client(&self) -> Client {
        Client::connect(self.address())
    }
}

#[track_caller]
fn await_state(client: &mut Client, state: &str) {
    eventually(PATIENCE, || client.stats().text("warm_state") == state);
}

/// Returns once the lag shows that all which the source has done so far is here.
#[track_caller]
fn await_current(client: &mut Client) {
    let since = std::time::Instant::now();
    eventually(PATIENCE, || {
        let (elapsed, stats) = (since.elapsed().as_secs_f64(), client.stats());
        let lag = stats.0.get("warm_lag").map_or(f64::MAX, |lag| lag.parse().unwrap());
        ["following", "done"].contains(&stats.text("warm_state")) && lag < elapsed
    });
}

fn readiness(metrics: &Port) -> String {
    Client::connect(metrics.address()).line("GET /readyz HTTP/1.0\r\n")[9..12].into()
}

fn key(number: usize) -> String {
    format!("key:{number}")
}

fn value(number: usize, len: usize) -> Vec<u8> {
    format!("{number},").bytes().cycle().take(len).collect()
}

fn fill(client: &mut Client, numbers: Range<usize>, len: usize) {
    client.set_all(numbers.map(|number| (key(number), value(number, len))));
}

/// Every item that is there must have its own value.
fn count_held(client: &mut Client, numbers: Range<usize>, len: usize) -> usize {
    let keys: Vec<_> = numbers.map(key).collect();
    let found = keys.chunks(200).flat_map(|keys| client.get_many(keys));
    found.inspect(|(key, found)| assert!(*found == value(key[4..].parse().unwrap(), len), "{key}")).count()
}
