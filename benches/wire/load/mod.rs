//! A load generator that checks every reply. Unless it is paced, each connection sends a batch, waits for
//! the reply, and repeats.

mod batch;
mod connection;
mod meter;
mod paced;

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mio::{Events, Poll};

use crate::client::REPLY_TIMEOUT;
use crate::server::Server;
use crate::workloads::Zipf;
use batch::Batch;
pub use batch::Protocol;
use connection::{Connection, RECEIVE_BYTES};
use meter::Meter;
pub use meter::Sample;

#[derive(Clone, Copy)]
pub struct Load {
    pub protocol: Protocol,
    pub connections: usize,
    pub in_flight: usize,
    pub keys_per_get: usize,
    pub keys: u64,
    pub value_bytes: usize,
    pub set_percent: u32,
    pub zipf_exponent: Option<f64>,
    /// Makes it an open loop, with batches falling due at this rate.
    pub batches_per_second: Option<f64>,
}

impl Load {
    pub const STANDARD: Self = Self {
        protocol: Protocol::Text,
        connections: 64,
        in_flight: 1,
        keys_per_get: 1,
        keys: 1_000_000,
        value_bytes: 100,
        set_percent: 10,
        zipf_exponent: None,
        batches_per_second: None,
    };

    /// Sets each of `ids` once.
    pub fn store(&self, server: &Server, mut ids: Range<u64>) -> Result<Sample> {
        drive(server, self, |batch, _| {
            let next = ids.by_ref().take(self.in_flight);
            next.for_each(|id| batch.set(self.protocol, id, self.value_bytes));
        })
    }

    /// Stores every key that `run` may ask for.
    pub fn fill(&self, server: &Server) -> Result<()> {
        let in_flight = ((1 << 20) / self.value_bytes.max(1)).clamp(1, 128);
        Self { connections: 8, in_flight, ..*self }.store(server, 0..self.keys).map(drop)
    }

    pub fn run(&self, server: &Server, length: Duration, seed: u64) -> Result<Sample> {
        let mut rng = Rng::with_seed(seed);
        let zipf = self.zipf_exponent.map(|exponent| Zipf::new(self.keys, exponent));
        let pick = |rng: &mut Rng| match &zipf {
            Some(zipf) => zipf.sample(rng),
            None => rng.u64(..self.keys),
        };
        let mut compose = |batch: &mut Batch| {
            for _ in 0..self.in_flight {
                if rng.u32(..100) < self.set_percent {
                    batch.set(self.protocol, pick(&mut rng), self.value_bytes);
                } else {
                    let ids = (0..self.keys_per_get).map(|_| pick(&mut rng));
                    batch.get(self.protocol, ids, self.value_bytes);
                }
            }
        };
        match self.batches_per_second {
            Some(rate) => paced::drive(
                server,
                (self.protocol, self.connections),
                paced::arrivals(rate, length, seed),
                compose,
            ),
            None => drive(server, self, |batch, elapsed| {
                if elapsed < length {
                    compose(batch);
                }
            }),
        }
    }

    /// Like `run`, but each connection makes one get and closes.
    pub fn run_reconnecting(&self, server: &Server, length: Duration, seed: u64) -> Result<Sample> {
        // A closed connection keeps its port for a while, and the host has some 28,000.
        const CONNECTIONS_MAX: u64 = 10_000;
        let mut rng = Rng::with_seed(seed);
        let mut buffer = vec![0; RECEIVE_BYTES];
        let mut meter = Meter::start(server)?;
        while meter.keys() == 0 || (meter.started().elapsed() < length && meter.keys() < CONNECTIONS_MAX) {
            let mut wave = Vec::new();
            for _ in 0..self.connections {
                let mut connection = Connection::open(server)?;
                let id = rng.u64(..self.keys);
                connection.begin(connection.began(), |batch| {
                    batch.get(self.protocol, [id].into_iter(), self.value_bytes)
                })?;
                wave.push(connection);
            }
            for mut connection in wave {
                ensure!(connection.receive(&mut buffer)?, "{} does not answer", server.name);
                meter.record(&connection, Instant::now());
            }
        }
        meter.finish(server)
    }
}

/// Runs until `compose`, which is told the time since the start, leaves every batch empty.
fn drive(server: &Server, load: &Load, mut compose: impl FnMut(&mut Batch, Duration)) -> Result<Sample> {
    let mut poll = Poll::new()?;
    let mut buffer = vec![0; RECEIVE_BYTES];
    let mut connections = Connection::open_many(server, load.protocol, load.connections, &poll)?;
    let mut meter = Meter::start(server)?;
    let started = meter.started();
    let mut begin_batch = |connection: &mut Connection, now: Instant| {
        connection.begin(now, |batch| compose(batch, now - started)).map(|()| connection.keys() > 0)
    };
    let mut busy = 0;
    for connection in &mut connections {
        busy += usize::from(begin_batch(connection, Instant::now())?);
    }
    let mut events = Events::with_capacity(1024);
    while busy > 0 {
        poll.poll(&mut events, Some(REPLY_TIMEOUT))?;
        ensure!(!events.is_empty(), "{} left {busy} connections unanswered", server.name);
        for event in &events {
            let connection = &mut connections[event.token().0];
            connection.send()?;
            if event.is_readable() && connection.receive(&mut buffer).context(server.name)? {
                let now = Instant::now();
                meter.record(connection, now);
                busy -= usize::from(!begin_batch(connection, now)?);
            }
        }
    }
    meter.finish(server)
}
