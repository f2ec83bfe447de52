//! What a run measures.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::connection::Connection;
use crate::server::{OUR_NAME, Server};

/// The percentiles are of the round trips of whole batches.
pub struct Sample {
    pub server_ns_per_key: f64,
    pub keys_per_second: f64,
    pub miss_percent: f64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub p999_us: f64,
}

impl Sample {
    /// Joins the samples of two threads that ran at the same time. The misses and each percentile are the worse
    /// of the two.
    pub fn along_with(&self, other: &Self) -> Self {
        Self {
            // Each has divided all of the server's time by its own keys.
            server_ns_per_key: (self.server_ns_per_key.recip() + other.server_ns_per_key.recip()).recip(),
            keys_per_second: self.keys_per_second + other.keys_per_second,
            miss_percent: self.miss_percent.max(other.miss_percent),
            p50_us: self.p50_us.max(other.p50_us),
            p99_us: self.p99_us.max(other.p99_us),
            p999_us: self.p999_us.max(other.p999_us),
        }
    }
}

pub struct Meter {
    started: Instant,
    cpu_before: Duration,
    keys: u64,
    misses: u64,
    refusals: u64,
    round_trips: Vec<Duration>,
}

impl Meter {
    pub fn start(server: &Server) -> Result<Self> {
        let cpu_before = server.cpu_time()?;
        Ok(Self {
            started: Instant::now(),
            cpu_before,
            keys: 0,
            misses: 0,
            refusals: 0,
            round_trips: Vec::new(),
        })
    }

    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn keys(&self) -> u64 {
        self.keys
    }

    pub fn record(&mut self, answered: &Connection, now: Instant) {
        self.keys += answered.keys();
        self.misses += answered.misses();
        self.refusals += answered.refusals();
        self.round_trips.push(now - answered.began());
    }

    pub fn finish(mut self, server: &Server) -> Result<Sample> {
        let (elapsed, cpu) = (self.started.elapsed(), server.cpu_time()? - self.cpu_before);
        ensure!(self.keys > 0, "the run was too short for a single request");
        ensure!(self.refusals == 0 || server.name != OUR_NAME, "{OUR_NAME} has refused a set");
        let [p50_us, p99_us, p999_us] = [500, 990, 999].map(|thousandths| {
            let rank = self.round_trips.len() * thousandths / 1000;
            self.round_trips.select_nth_unstable(rank).1.as_secs_f64() * 1e6
        });
        Ok(Sample {
            server_ns_per_key: cpu.as_nanos() as f64 / self.keys as f64,
            keys_per_second: self.keys as f64 / elapsed.as_secs_f64(),
            miss_percent: 100.0 * self.misses as f64 / self.keys as f64,
            p50_us,
            p99_us,
            p999_us,
        })
    }
}
