//! Busy connections that began on one shard are spread, and their clients notice nothing.

use std::fs;
use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use rustls::version::TLS13;

use crate::authentication::Scheme;
use crate::metrics::scrape;
use crate::noise;
use crate::support::binary::{Packet, opcode};
use crate::support::{Client, PATIENCE, Port, Server, on_each_driver};
use crate::tls::Authority;

const PIPELINE: u64 = 100;

/// Opens eight connections, which go to the two shards in turn, and keeps those of the first busy.
fn spread<S: Read + Write + Send>(
    connect: impl Fn() -> Client<S>,
    work: impl Fn(&mut Client<S>, &str, u64) + Sync,
    requests: impl Fn(&mut Client<S>) -> [u64; 2],
) {
    let (mut busy, mut idle): (Vec<_>, Vec<_>) = (0..4).map(|_| (connect(), connect())).unzip();
    let (is_over, work) = (&AtomicBool::new(false), &work);
    let shares = thread::scope(|scope| {
        for (number, client) in busy.iter_mut().enumerate() {
            let passes = (0..).take_while(|_| !is_over.load(Relaxed));
            scope.spawn(move || passes.for_each(|pass| work(client, &format!("k{number}"), pass)));
        }
        let (mut shares, mut before) = (Vec::new(), requests(&mut idle[0]));
        while shares.last().is_none_or(|share| !(35..=65).contains(share))
            && shares.len() < 4 * PATIENCE.as_secs() as usize
        {
            thread::sleep(Duration::from_millis(250));
            let after = requests(&mut idle[0]);
            let [first, second] = [0, 1].map(|shard| after[shard] - before[shard]);
            shares.push(100 * first / (first + second));
            before = after;
        }
        is_over.store(true, Relaxed);
        shares
    });
    println!("the first shard had {shares:?} percent");
    assert!(shares[0] > 90 && (35..=65).contains(&shares[shares.len() - 1]));
}

fn start(scheme: Scheme, flags: &[&str], test: impl Fn(&Server)) {
    let users = tempfile::NamedTempFile::new().unwrap();
    fs::write(&users, "alice:wonder").unwrap();
    on_each_driver(|io| {
        let port = Port::reserve();
        let common = ["-t", "2", "--io", io, "--metrics", &port.address().to_string()];
        let server = Server::start_with(scheme.command(users.path()).args(common).args(flags));
        test(&server);
        assert!(scrape(&port)["shardcached_connections_migrated_total"] > 0.0);
    });
}

#[test]
fn logged_in_tls_connections_move_amid_counts_and_large_values() {
    let (authority, value) = (Authority::new(), noise(40_000));
    start(Scheme::Text, &["-Z", "-o", &authority.file_options()], |server| {
        let connect = || {
            let mut client = Client::over(authority.connect_as(server.address(), &TLS13, None));
            client.set("login", "alice wonder");
            client
        };
        let work = |client: &mut Client<_>, key: &str, pass: u64| {
            client.send(format!("ma {key} N0 J1 v\r\n").repeat(PIPELINE as usize));
            for count in pass * PIPELINE + 1..=(pass + 1) * PIPELINE {
                assert_eq!([client.read_line(), client.read_line()][1], count.to_string());
            }
            let (key, value) = (format!("{key}:large"), &value[pass as usize % 1000..]);
            client.set(&key, value);
            assert!(client.get(&key).unwrap() == value);
        };
        spread(connect, work, |client| {
            let stats = client.stats_of("shards");
            [0, 1].map(|shard| stats.number(&format!("{shard}:requests")))
        });
    });
}

#[test]
fn logged_in_binary_connections_move() {
    start(Scheme::Sasl, &[], |server| {
        let connect = || {
            let mut client = server.client();
            assert!(Scheme::Sasl.log_in(&mut client, "alice", "wonder"));
            client
        };
        let work = |client: &mut Client, key: &str, pass: u64| {
            let extras = [&1u64.to_be_bytes()[..], &1u64.to_be_bytes(), &[0; 4]].concat();
            client.send(
                Packet::new(opcode::INCREMENT, key).with_extras(extras).encode().repeat(PIPELINE as usize),
            );
            for count in pass * PIPELINE + 1..=(pass + 1) * PIPELINE {
                assert_eq!(client.read_packet().value, count.to_be_bytes());
            }
        };
        spread(connect, work, |client| {
            let stats = client.binary_stats("shards");
            [0, 1].map(|shard| stats.number(&format!("{shard}:requests")))
        });
    });
}
