//! The longest that a shard goes without looking at its sockets: the CPU time of its slowest turn.
//!
//! Drives one shard directly, so that the figure holds no network and no waiting for a CPU.

use std::io::Write;
use std::time::{Duration, Instant};

use nix::sys::resource::{UsageWho, getrusage};
use nix::time::ClockId;
use shardcached::base::operation::Now;
use shardcached::config::{Config, Protocol};
use shardcached::observe::peer::Peer;
use shardcached::observe::stats::Process;
use shardcached::shard::{ConnectionId, Shard, Shared};
use shardcached::store::Pool;

const SETS_PER_TURN: u64 = 256;

struct Rig {
    shard: Shard,
    connection: ConnectionId,
    started: Instant,
    skipped_seconds: u32,
    turns: Vec<Duration>,
    /// A first touch of memory costs what the kernel, and any hypervisor, make it cost.
    longest_without_fault: Duration,
}

fn page_faults() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).expect("Linux counts by thread").minor_page_faults()
}

fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux has this clock").into()
}

impl Rig {
    fn new(mebibytes: usize) -> Self {
        let pool = Pool::new(mebibytes << 20, 1, false, 1);
        let shared = Shared::new(Config::default(), pool, None, Box::new(Process::default()));
        let mut shard = Shard::new(0, &shared, Now::default());
        let connection = shard.open(Peer::default(), Protocol::Text);
        Self {
            shard,
            connection,
            started: Instant::now(),
            skipped_seconds: 0,
            turns: Vec::new(),
            longest_without_fault: Duration::ZERO,
        }
    }

    /// Runs turns until the input is answered and no housekeeping is left.
    fn run(&mut self, input: &[u8]) {
        let mut input = Some((self.connection, input));
        while input.is_some() || self.shard.has_work() {
            let elapsed = self.started.elapsed();
            let seconds = elapsed.as_secs() as u32 + self.skipped_seconds;
            let (faults, before) = (page_faults(), thread_cpu_time());
            self.shard.set_time(Now { micros: elapsed.as_micros() as u64, seconds, unix: seconds });
            self.shard.turn(input.take().into_iter());
            let turn = thread_cpu_time() - before;
            self.turns.push(turn);
            if page_faults() == faults {
                self.longest_without_fault = self.longest_without_fault.max(turn);
            }
            for number in 0..self.shard.output().transmits().len() {
                self.shard.sent(number, Some(self.shard.output().transmits()[number].len));
            }
        }
    }

    /// `item` gives the key, the expiry and the value length of each set.
    fn set_all(&mut self, count: u64, mut item: impl FnMut(u64) -> (u64, u32, usize)) {
        let mut input = Vec::new();
        for first in (0..count).step_by(SETS_PER_TURN as usize) {
            input.clear();
            for (key, ttl, len) in (first..count.min(first + SETS_PER_TURN)).map(&mut item) {
                write!(input, "set key:{key:012} 0 {ttl} {len}\r\n").expect("writing to a vector");
                input.resize(input.len() + len, b'x');
                input.extend(b"\r\n");
            }
            self.run(&input);
        }
    }

    fn report(&mut self, phase: &str) {
        self.turns.sort_unstable();
        let (turns, items) = (self.turns.len(), self.shard.with_store(|store| store.items()));
        let [median, rare, longest] =
            [turns / 2, turns * 999 / 1000, turns - 1].map(|at| self.turns[at].as_micros());
        let over = turns - self.turns.partition_point(|&turn| turn <= Duration::from_millis(2));
        let faultless = std::mem::take(&mut self.longest_without_fault).as_micros();
        println!("| {phase} | {items} | {turns} | {median} | {rare} | {longest} | {over} | {faultless} |");
        self.turns.clear();
    }
}

fn main() {
    if !std::env::args().any(|argument| argument == "--bench") {
        return;
    }
    println!(
        "| Phase | Items after | Turns | Median, µs | 99.9%, µs | Longest, µs | Over 2 ms | Longest without a page fault, µs |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut rig = Rig::new(4096);
    rig.set_all(30_000_000, |key| (key, 3600, 32));
    rig.report("Growing to 30M items");
    rig.skipped_seconds = 7200;
    rig.run(b"mn\r\n");
    rig.report("All of them expiring");

    let mut rig = Rig::new(1024);
    rig.set_all(30_000_000, |key| (key, 0, 32));
    rig.report("Evicting, at -m 1024");
    let mut random = fastrand::Rng::with_seed(1);
    rig.set_all(20_000_000, |_| (random.u64(24_000_000..30_000_000), 0, random.usize(1..200)));
    rig.report("Overwriting with other sizes");
    rig.run(b"flush_all\r\n");
    rig.report("`flush_all`");
}
