//! A shard may answer for a hot key from the hot table, but never with a value that is out of date.
//!
//! One key goes through numbered states while many connections read it. A state is either a value, which
//! is its number, or the key's absence. A read must show a state no older than the last one that was
//! acknowledged or shown to any reader before that read began.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use crate::on_each_server;
use crate::support::binary::{Packet, opcode, status};
use crate::support::{Client, PATIENCE, Server, eventually};

const KEY: &str = "hot:key";
const READERS: usize = 9;
/// Enough for the key to be back in the table after each change.
const READS_PER_STATE: u64 = 300;

#[derive(Default)]
struct History {
    /// The newest state that the writer has asked for.
    requested: AtomicU64,
    /// The newest state that any client knows to have been reached.
    known: AtomicU64,
    reads: AtomicU64,
    finished: AtomicBool,
}

/// Ends the run when any of its threads ends, even by a panic.
struct Finish<'a>(&'a History);

impl Drop for Finish<'_> {
    fn drop(&mut self) {
        self.0.finished.store(true, SeqCst);
    }
}

struct Scenario {
    /// Moves the key to the given state, and returns once the server has acknowledged that.
    change: fn(&mut Client, u64),
    /// Whether `change` removes the key. It then makes the odd states, and a `set` the even ones.
    removes: bool,
    /// How many changes must follow a read from the table.
    changes: usize,
    /// How long after it is acknowledged a change takes effect.
    delay: Duration,
}

impl Scenario {
    fn overwrite(change: fn(&mut Client, u64)) -> Self {
        Self { change, removes: false, changes: 30, delay: Duration::ZERO }
    }

    fn removal(change: fn(&mut Client, u64)) -> Self {
        Self { change, removes: true, changes: 30, delay: Duration::ZERO }
    }

    fn run(self) {
        on_each_server(&[], |server| {
            let history = History::default();
            set(&mut server.client(), 0);
            thread::scope(|scope| {
                for reader in 0..READERS {
                    let (scenario, history, client) = (&self, &history, server.client());
                    scope.spawn(move || scenario.read(history, client, READS[reader / 3]));
                }
                self.write(&history, server);
            });
        });
    }

    fn read(&self, history: &History, mut client: Client, get: Read) {
        let _finish = Finish(history);
        while !history.finished.load(SeqCst) {
            let oldest = history.known.load(SeqCst);
            let state = match get(&mut client) {
                Some(value) => String::from_utf8(value).unwrap().parse().unwrap(),
                None if self.removes => oldest | 1,
                None => panic!("the key went missing after state {oldest}"),
            };
            let newest = history.requested.load(SeqCst);
            assert!((oldest..=newest).contains(&state), "read state {state}, outside {oldest}..={newest}");
            history.known.fetch_max(state, SeqCst);
            history.reads.fetch_add(1, SeqCst);
        }
    }

    fn write(&self, history: &History, server: &Server) {
        let _finish = Finish(history);
        // Changes come from the key's own shard and from others.
        let mut clients = [(); 3].map(|()| server.client());
        let (mut state, mut hot_reads) = (0, 0);
        let mut advance = |client: &mut Client, change: fn(&mut Client, u64), delay| {
            state += 1;
            history.requested.store(state, SeqCst);
            change(client, state);
            server.clock().advance(delay);
            history.known.fetch_max(state, SeqCst);
            let_readers_read(history);
        };
        for round in 0..self.changes {
            let client = &mut clients[round % 3];
            let earlier_hits = hot_reads;
            eventually(PATIENCE, || {
                hot_reads = client.stat("hot_copy_hits");
                hot_reads > earlier_hits || history.finished.load(SeqCst)
            });
            advance(client, self.change, self.delay);
            if self.removes {
                advance(client, set, Duration::ZERO);
            }
            hot_reads = client.stat("hot_copy_hits");
        }
    }
}

fn let_readers_read(history: &History) {
    let (target, deadline) = (history.reads.load(SeqCst) + READS_PER_STATE, Instant::now() + PATIENCE);
    while history.reads.load(SeqCst) < target && !history.finished.load(SeqCst) {
        assert!(Instant::now() < deadline, "the readers have stalled");
        thread::sleep(Duration::from_millis(1));
    }
}

type Read = fn(&mut Client) -> Option<Vec<u8>>;

const READS: [Read; 3] = [
    |client| client.get(KEY),
    |client| match client.line(&format!("mg {KEY} v")).as_str() {
        "EN" => None,
        header => Some(client.read_block(header.strip_prefix("VA ").unwrap().parse().unwrap())),
    },
    |client| {
        let reply = client.call(&Packet::new(opcode::GET, KEY));
        (reply.status != status::NOT_FOUND).then_some(reply.value)
    },
];

fn set(client: &mut Client, state: u64) {
    client.set(KEY, state.to_string());
}

#[test]
fn no_hot_item_outlives_a_set() {
    Scenario::overwrite(set).run();
}

#[test]
fn no_hot_item_outlives_an_increment() {
    Scenario::overwrite(|client, state| assert_eq!(client.line(&format!("incr {KEY} 1")), state.to_string()))
        .run();
}

#[test]
fn a_pipelined_read_sees_its_own_write() {
    Scenario::overwrite(|client, state| {
        let value = state.to_string();
        client.send(format!("set {KEY} 0 0 {} noreply\r\n{value}\r\nget {KEY}\r\n", value.len()));
        assert_eq!(client.read_values(), [(KEY.to_owned(), value.into_bytes())]);
    })
    .run();
}

#[test]
fn no_hot_item_outlives_a_delete() {
    Scenario::removal(|client, _| assert_eq!(client.line(&format!("delete {KEY}")), "DELETED")).run();
}

#[test]
fn no_hot_item_outlives_a_flush() {
    Scenario::removal(|client, _| assert_eq!(client.line("flush_all"), "OK")).run();
}

#[test]
fn no_hot_item_outlives_a_delete_by_prefix() {
    Scenario::removal(|client, _| assert_eq!(client.line("delete_prefix hot:"), "OK")).run();
}

#[test]
fn no_hot_item_outlives_a_touch_into_the_past() {
    Scenario::removal(|client, _| assert_eq!(client.line(&format!("touch {KEY} -1")), "TOUCHED")).run();
}

#[test]
fn no_hot_item_outlives_expiry() {
    let touch = |client: &mut Client, _| assert_eq!(client.line(&format!("touch {KEY} 1")), "TOUCHED");
    Scenario { changes: 6, delay: Duration::from_secs(1), ..Scenario::removal(touch) }.run();
}

#[test]
fn the_busiest_of_64_partitions_runs_few_of_a_skewed_loads_requests() {
    const KEYS: usize = 20_000;
    const REQUESTS: usize = 64 * 1_000;
    let weights = (1..=KEYS).map(|rank| (rank as f64).powf(-1.2));
    let sums: Vec<_> =
        weights.scan(0.0, |sum, weight| Some(std::mem::replace(sum, *sum + weight) + weight)).collect();
    for route in [&[][..], &["--always-forward"]] {
        let server = Server::start(&[&["-t", "64"], route].concat());
        let (mut clients, value) = ([(); 64].map(|()| server.client()), "v".repeat(100));
        clients[0].set_all((0..KEYS).map(|key| (key.to_string(), &value)));
        let mut random = fastrand::Rng::with_seed(1);
        let mut play = |clients: &mut [Client]| {
            for number in 0..REQUESTS / 50 {
                let requests = (0..50).map(|_| {
                    let point = random.f64() * sums[KEYS - 1];
                    let key = sums.partition_point(|&sum| sum < point);
                    if random.u32(..100) == 0 {
                        format!("ms {key} 100\r\n{value}\r\n")
                    } else {
                        format!("mg {key}\r\n")
                    }
                });
                let client = &mut clients[number % 64];
                client.send(requests.collect::<String>());
                assert_eq!(client.read_bytes(4 * 50), "HD\r\n".repeat(50).as_bytes());
            }
        };
        play(&mut clients);
        assert_eq!(clients[0].line("stats reset"), "RESET");
        play(&mut clients);
        let (stats, hot_reads) = (clients[0].stats_of("shards"), clients[0].stat("hot_copy_hits"));
        let inside: Vec<_> =
            (0..64).map(|number| stats.number(&format!("{number}:partition_requests"))).collect();
        assert_eq!(inside.iter().sum::<u64>() + hot_reads, REQUESTS as u64);
        println!("{route:?}: the busiest ran {} of {REQUESTS}", inside.iter().max().unwrap());
        assert!(inside.iter().all(|&requests| requests < REQUESTS as u64 * 15 / 1_000), "{inside:?}");
    }
}
