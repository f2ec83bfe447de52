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
mod versions;

use std::net::SocketAddr;
use std::process::Command;

use support::items::{count_held, fill, key, value};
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

    /// Returns it with `count` items, its follower once that has them, and a client of the follower.
    fn start_followed(&self, flags: &str, count: usize) -> (Server, Server, Client) {
        let source = self.start(flags);
        fill(&mut self.client(), 0..count, 10);
        let node = start_from(self.address(), "");
        let mut client = node.client();
        await_current(&mut client);
        (source, node, client)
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
