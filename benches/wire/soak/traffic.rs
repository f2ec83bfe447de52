//! One client of the soak test: random pipelines, each reply checked against the model.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use super::model::{HotKey, PrivateKeys, versioned_value};
use super::wire::{self, Command, Outcome};
use crate::client::Client;
use crate::items::VALUE_BYTES_MAX;
use crate::load::Protocol;
use crate::report::progress;
use crate::server::Server;
use crate::workloads::log_normal_size;

pub const CLIENTS: u64 = 8;
const HOT_KEYS: u64 = 16;
const KEYS_PER_CLIENT: u64 = 40_000;
const COUNTERS_PER_CLIENT: u64 = 200;
const WRONG_VALUES_SHOWN: u64 = 20;
/// Only the first request of a pipeline may be larger. The rest then fit in the socket's buffers,
/// so sending them cannot wait on a server that waits for us to read.
const PIPELINED_BYTES_MAX: usize = 4_000;

#[derive(Default)]
pub struct Shared {
    pub stop: AtomicBool,
    pub requests: AtomicU64,
    pub values_checked: AtomicU64,
    pub wrong: AtomicU64,
    pub out_of_memory: AtomicU64,
    hot: [HotKey; HOT_KEYS as usize],
}

enum Kind {
    Bytes,
    Counter,
    Hot { oldest_allowed: u32, issued: u32 },
}

struct Request {
    id: u64,
    kind: Kind,
    command: Command,
}

pub struct Traffic<'a> {
    number: u64,
    shared: &'a Shared,
    rng: Rng,
    version: u32,
    private: PrivateKeys,
}

impl<'a> Traffic<'a> {
    pub fn new(number: u64, seed: u64, evicts: bool, shared: &'a Shared) -> Self {
        let rng = Rng::with_seed(seed.wrapping_mul(CLIENTS).wrapping_add(number));
        Self { number, shared, rng, version: 0, private: PrivateKeys::new(evicts) }
    }

    /// Runs until told to stop, spending at least `pace` on a request on average.
    pub fn run(&mut self, server: &Server, pace: Duration) -> Result<()> {
        let mut due = Instant::now();
        loop {
            let mut client = server.connect()?;
            let protocol = [Protocol::Text, Protocol::Meta, Protocol::Binary][self.rng.usize(..3)];
            for _ in 0..self.rng.u32(1..500) {
                if self.shared.stop.load(Relaxed) {
                    return Ok(());
                }
                due += pace * self.pipeline(&mut client, protocol)?;
                sleep(due.saturating_duration_since(Instant::now()));
            }
        }
    }

    /// Returns the number of requests made.
    fn pipeline(&mut self, client: &mut Client, protocol: Protocol) -> Result<u32> {
        let count = if self.rng.bool() { 1 } else { self.rng.u32(2..=16) };
        let requests: Vec<_> = (0..count).map(|at| self.request(at == 0)).collect();
        for request in &requests {
            wire::queue(client, protocol, request.id, &request.command)?;
        }
        let sent = Instant::now();
        for request in &requests {
            let outcome = wire::read(client, protocol, request.id, &request.command)?;
            self.check(request, &outcome, sent);
        }
        self.shared.requests.fetch_add(count.into(), Relaxed);
        Ok(count)
    }

    fn check(&mut self, Request { id, kind, command }: &Request, outcome: &Outcome, sent: Instant) {
        let shared = self.shared;
        let verdict = match *kind {
            Kind::Bytes => self.private.apply(*id, false, command, outcome, sent),
            Kind::Counter => self.private.apply(*id, true, command, outcome, sent),
            Kind::Hot { oldest_allowed, issued } => {
                shared.hot[*id as usize].apply(*id, command, outcome, oldest_allowed, issued)
            }
        };
        if let Err(error) = verdict
            && shared.wrong.fetch_add(1, Relaxed) < WRONG_VALUES_SHOWN
        {
            progress(format!("WRONG: key {id}: {error}"));
        }
        let tally = match outcome {
            Outcome::Value { .. } | Outcome::Number(_) => &shared.values_checked,
            Outcome::OutOfMemory => &shared.out_of_memory,
            Outcome::Done | Outcome::Absent => return,
        };
        tally.fetch_add(1, Relaxed);
    }

    fn request(&mut self, may_be_large: bool) -> Request {
        self.version += 1;
        let first_id = HOT_KEYS + self.number * KEYS_PER_CLIENT;
        match self.rng.u32(..10) {
            0..3 => self.hot_request(may_be_large),
            3 => {
                let id = first_id + self.rng.u64(..COUNTERS_PER_CLIENT);
                Request { id, kind: Kind::Counter, command: self.counter_command() }
            }
            _ => {
                // Skewed, so that some keys are used again before they expire or are evicted.
                let rank = self.rng.f64().powi(3) * (KEYS_PER_CLIENT - COUNTERS_PER_CLIENT) as f64;
                let id = first_id + COUNTERS_PER_CLIENT + rank as u64;
                Request { id, kind: Kind::Bytes, command: self.bytes_command(id, may_be_large) }
            }
        }
    }

    fn hot_request(&mut self, may_be_large: bool) -> Request {
        let id = self.rng.u64(..HOT_KEYS);
        let is_writer = id % CLIENTS == self.number;
        let command = match self.rng.u32(..20) {
            0 if is_writer => Command::Delete,
            1..8 if is_writer && may_be_large => {
                let value = HotKey::value(id, self.version);
                Command::Set { value, flags: self.version, ttl: self.ttl() }
            }
            _ => Command::Get,
        };
        let oldest_allowed = self.shared.hot[id as usize].oldest_allowed();
        Request { id, kind: Kind::Hot { oldest_allowed, issued: self.version }, command }
    }

    fn counter_command(&mut self) -> Command {
        match self.rng.u32(..10) {
            0 => {
                let value = self.rng.u32(..1_000).to_string().into();
                Command::Set { value, flags: self.version, ttl: self.ttl() }
            }
            1..3 => Command::Get,
            _ => Command::Increment { by: self.rng.u64(..1_000) },
        }
    }

    fn bytes_command(&mut self, id: u64, may_be_large: bool) -> Command {
        match self.rng.u32(..100) {
            0..50 => Command::Get,
            50..82 => {
                let value = versioned_value(id, self.version, self.size(may_be_large));
                Command::Set { value, flags: self.version, ttl: self.ttl() }
            }
            82..92 => Command::Append { value: versioned_value(id, self.version, self.rng.usize(..300)) },
            92..96 => Command::Touch { ttl: self.ttl() },
            _ => Command::Delete,
        }
    }

    fn size(&mut self, may_be_large: bool) -> usize {
        match self.rng.u32(..200) {
            0 if may_be_large => self.rng.usize(..=VALUE_BYTES_MAX),
            1..10 if may_be_large => self.rng.usize(..64 << 10),
            10 => 0,
            _ => log_normal_size(self.rng.u64(..), 1.3).min(PIPELINED_BYTES_MAX),
        }
    }

    fn ttl(&mut self) -> u32 {
        if self.rng.u32(..3) == 0 { self.rng.u32(1..10) } else { 0 }
    }
}
