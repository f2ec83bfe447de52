//! Compression of cold values: on simulated shards for what it holds and shows, and between real processes.

mod capacity;
#[path = "../support/cluster.rs"]
mod cluster;
mod commands;
mod moving;
#[path = "../support/mod.rs"]
mod support;

use std::ops::Range;

use cluster::{Client, Cluster, SECOND_MICROS};
use shardcached::config::Config;
use support::records::RecordKind;

const LIMIT_BYTES: usize = 8 << 20;

fn key(number: usize) -> String {
    format!("key:{number:07}")
}

/// Two simulated shards, and a client of the first.
struct Cache {
    cluster: Cluster,
    client: Client,
}

impl Cache {
    fn new(config: Config) -> Self {
        let mut cluster = Cluster::new(Config { memory_bytes: LIMIT_BYTES, ..config }, 2, 1);
        Self { client: cluster.open(0), cluster }
    }

    fn plain() -> Self {
        Self::new(Config { compression: false, ..Config::default() })
    }

    /// A millisecond passes first.
    fn ask_bytes(&mut self, request: &[u8]) -> Vec<u8> {
        self.cluster.advance(1_000);
        self.cluster.ask(self.client, request)
    }

    fn ask(&mut self, request: &str) -> String {
        String::from_utf8(self.ask_bytes(request.as_bytes())).unwrap()
    }

    fn wait(&mut self, seconds: u32) {
        for _ in 0..seconds {
            self.cluster.advance(SECOND_MICROS);
            self.cluster.run_until_asleep();
        }
    }

    /// At about 20 MB a second.
    fn fill(&mut self, numbers: Range<usize>, kind: impl Fn(usize) -> RecordKind) {
        let mut request = Vec::new();
        for number in numbers.clone() {
            let value = kind(number).value(number);
            request.extend(
                format!("set {} 0 0 {} noreply\r\n", key(number), value.len())
                    .bytes()
                    .chain(value)
                    .chain(*b"\r\n"),
            );
            if request.len() >= 20_000 || number + 1 == numbers.end {
                self.ask_bytes(&std::mem::take(&mut request));
            }
        }
    }

    /// Whether it is there. A wrong value fails the test.
    #[track_caller]
    fn holds(&mut self, number: usize, kind: RecordKind) -> bool {
        let (reply, value) =
            (self.ask_bytes(format!("mg {} v\r\n", key(number)).as_bytes()), kind.value(number));
        let is_right = reply == [format!("VA {}\r\n", value.len()).as_bytes(), &value, b"\r\n"].concat();
        assert!(is_right || reply == b"EN\r\n", "{} has a wrong value", key(number));
        is_right
    }

    fn stat_of(&mut self, group: &str, name: &str) -> f64 {
        let stats = self.ask(&format!("stats {group}\r\n"));
        stats
            .lines()
            .find_map(|line| line.strip_prefix(&format!("STAT {name} "))?.parse().ok())
            .unwrap_or_else(|| panic!("no {name} in {stats:?}"))
    }

    fn stat(&mut self, name: &str) -> usize {
        self.stat_of("", name) as usize
    }
}
