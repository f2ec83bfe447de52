//! Random pipelines go to this server and to the `memcached` on PATH, and the replies must be the same.
//!
//! Only commands that memcached 1.6.18 and 1.6.45 answer alike are used. `SEED=N` replays one run.

use std::collections::HashMap;
use std::env;
use std::process::Command;

use fastrand::Rng;

use crate::on_each_server;
use crate::support::{Client, Server};

const PIPELINES_PER_SEED: usize = 1500;
/// Stands for the CAS that each server last showed for the request's key.
const TOKEN: &str = "$CAS";

#[test]
#[ignore = "needs memcached on PATH"]
fn random_pipelines_get_memcacheds_replies() {
    let seeds =
        env::var("SEED").map_or(1..=8, |seed| seed.parse().map(|seed| seed..=seed).expect("a numeric SEED"));
    for seed in seeds {
        on_each_server(&["-m", "256"], |server| {
            // memcached ignores -u unless it runs as root, and then insists on it.
            let reference = Server::start_with(Command::new("memcached").args(["-u", "nobody", "-m", "256"]));
            let (mut ours, mut theirs) = (Side::new(server), Side::new(&reference));
            let mut random = Rng::with_seed(seed);
            for step in 0..PIPELINES_PER_SEED {
                let pipeline: Vec<_> = (0..random.usize(1..12)).map(|_| request(&mut random)).collect();
                let (got, expected) = (ours.play(&pipeline), theirs.play(&pipeline));
                assert!(
                    got == expected,
                    "SEED={seed}, pipeline {step}: {:?}\ngot      {:?}\nexpected {:?}",
                    shortened(&pipeline),
                    shortened(&got),
                    shortened(&expected)
                );
            }
        });
    }
}

fn shortened(lines: &[String]) -> Vec<String> {
    lines.iter().map(|line| format!("{line:.80}")).collect()
}

/// One server, with the CAS values that it has shown.
struct Side {
    client: Client,
    latest_cas: HashMap<String, String>,
    /// Servers number CAS values differently, so replies are compared by order of first appearance.
    cas_ordinals: HashMap<String, usize>,
}

impl Side {
    fn new(server: &Server) -> Self {
        Self { client: server.client(), latest_cas: HashMap::new(), cas_ordinals: HashMap::new() }
    }

    fn play(&mut self, pipeline: &[String]) -> Vec<String> {
        let fill_in = |request: &String| {
            let latest = request.split(' ').nth(1).and_then(|key| self.latest_cas.get(key));
            request.replace(TOKEN, latest.map_or("999999999999999", String::as_str)) + "\r\n"
        };
        self.client.send(pipeline.iter().map(fill_in).collect::<String>() + "mn\r\n");
        let mut replies = Vec::new();
        loop {
            let line = self.client.read_line();
            replies.push(match line.split(' ').collect::<Vec<_>>()[..] {
                ["MN"] => return replies,
                ["VALUE", key, flags, length, cas] => {
                    self.latest_cas.insert(key.into(), cas.into());
                    let next = self.cas_ordinals.len();
                    format!(
                        "VALUE {key} {flags} {length} #{}",
                        self.cas_ordinals.entry(cas.into()).or_insert(next)
                    )
                }
                _ => line,
            });
        }
    }
}

fn pick<'a>(random: &mut Rng, choices: &[&'a str]) -> &'a str {
    choices[random.usize(..choices.len())]
}

fn key(random: &mut Rng) -> String {
    format!("key{}", random.u8(..24))
}

/// Lower-case letters: never a number, and never mistaken for a reply line.
fn value(random: &mut Rng) -> String {
    let length_max = if random.u8(..20) == 0 { 40_000 } else { 40 };
    (0..random.usize(..length_max)).map(|_| random.lowercase()).collect()
}

fn request(random: &mut Rng) -> String {
    let (key, value) = (self::key(random), value(random));
    let keys = (0..random.usize(1..8)).map(|_| self::key(random)).collect::<Vec<_>>().join(" ");
    // memcached pads a number that loses a digit, so counters are only ever read by arithmetic.
    let counter = format!("counter{}", random.u8(..6));
    // memcached 1.6.18 sometimes takes a number above 2^63 for a negative one.
    let number = pick(random, &["0", "1", "9", "1000", "4294967296", "9007199254740993"]);
    let flags = pick(random, &["0", "1", "65536", "4294967295"]);
    let ttl = pick(random, &["0", "0", "0", "5000", "2592000", "-1"]);
    let noreply = pick(random, &["", "", "", " noreply"]);
    let quiet = pick(random, &["", "", " q"]);
    let length = value.len();
    match random.u16(..500) {
        0..120 => {
            let verb = pick(random, &["set", "set", "add", "replace", "append", "prepend"]);
            format!("{verb} {key} {flags} {ttl} {length}{noreply}\r\n{value}")
        }
        120..160 => format!("cas {key} {flags} {ttl} {length} {TOKEN}{noreply}\r\n{value}"),
        160..260 => format!("{} {keys}", pick(random, &["get", "gets"])),
        260..275 => format!("{} {} {keys}", pick(random, &["gat", "gats"]), pick(random, &["0", "5000"])),
        275..290 => format!("touch {key} {ttl}{noreply}"),
        290..310 => format!("delete {}{noreply}", pick(random, &[&key, &counter])),
        310..325 => format!("set {counter} {flags} {ttl} {}\r\n{number}", number.len()),
        325..365 => {
            let (verb, key) = (pick(random, &["incr", "decr"]), pick(random, &[&counter, &counter, &key]));
            format!("{verb} {key} {number}{noreply}")
        }
        365..390 => format!("ma {counter} v D{number} {}", pick(random, &["MI", "MD", "N0 J7"])),
        390..440 => format!("mg {key} {}{quiet}", pick(random, &["v", "s f", "f v s", "s v T5000"])),
        440..480 => {
            let mode = pick(random, &["MS", "ME", "MR", "MA", "MP", &format!("C{TOKEN}")]).to_owned();
            format!("ms {key} {length} F{flags} T{ttl} {mode}{quiet}\r\n{value}")
        }
        480..499 => format!("md {key}{}{quiet}", pick(random, &["", &format!(" C{TOKEN}")])),
        _ => format!("flush_all{noreply}"),
    }
}
