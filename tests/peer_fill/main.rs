//! `--warm-from`, between real processes.

mod copying;
mod following;
mod memcached;
mod proxy;
mod sources;
#[path = "../support/mod.rs"]
mod support;

use std::net::SocketAddr;
use std::ops::Range;

use support::{Client, PATIENCE, Port, Server, eventually};

fn start(flags: &str) -> Server {
    Server::start(&format!("-t 2 {flags}").split_whitespace().collect::<Vec<_>>())
}

fn start_from(source: SocketAddr, flags: &str) -> Server {
    start(&format!("--warm-from {source} {flags}"))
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
        stats.text("warm_state") == "following" && stats.text("warm_lag").parse::<f64>().unwrap() < elapsed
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
