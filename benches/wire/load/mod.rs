//! A load generator that checks every reply. Unless it is paced, each connection sends a batch, waits for
//! the reply, and repeats.

mod batch;
mod connection;
mod meter;
mod paced;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mio::{Events, Poll};

use crate::client::REPLY_TIMEOUT;
use crate::items::KEY_BYTES;
use crate::server::Server;
use crate::workloads::Zipf;
pub use batch::Protocol;
use batch::{Batch, Shape};
use connection::{Connection, RECEIVE_BYTES};
use meter::Meter;
pub use meter::Sample;

#[derive(Clone, Copy)]
pub struct Load {
    pub protocol: Protocol,
    pub connections: usize,
    /// Of the client, which share the connections. Only for `run`, when it is not paced.
    pub threads: usize,
    pub in_flight: usize,
    pub keys_per_get: usize,
    pub keys: u64,
    pub key_bytes: usize,
    pub value_bytes: usize,
    pub set_percent: u32,
    pub zipf_exponent: Option<f64>,
    /// The keys do not all fit. A connection's writes then go first to the keys that it has missed.
    pub may_miss: bool,
    /// Makes it an open loop, with batches falling due at this rate.
    pub batches_per_second: Option<f64>,
}

impl Load {
    pub const STANDARD: Self = Self {
        protocol: Protocol::Text,
        connections: 64,
        threads: 1,
        in_flight: 1,
        keys_per_get: 1,
        keys: 1_000_000,
        key_bytes: KEY_BYTES,
        value_bytes: 100,
        set_percent: 10,
        zipf_exponent: None,
        may_miss: false,
        batches_per_second: None,
    };

    fn shape(&self) -> Shape {
        let Self { protocol, key_bytes, value_bytes, may_miss, .. } = *self;
        Shape { protocol, key_bytes, value_bytes, may_miss }
    }

    /// Sets each of `ids` once.
    pub fn store(&self, server: &Server, mut ids: impl Iterator<Item = u64>) -> Result<Sample> {
        ClosedLoop::open(server, self.protocol, self.connections)?.drive(server, |batch, _| {
            let next = ids.by_ref().take(self.in_flight);
            next.for_each(|id| batch.set(self.shape(), id));
        })
    }

    /// Stores every key that `run` may ask for, the most popular last.
    pub fn fill(&self, server: &Server) -> Result<()> {
        let in_flight = ((1 << 20) / self.value_bytes.max(1)).clamp(1, 128);
        Self { connections: 8, in_flight, ..*self }.store(server, (0..self.keys).rev()).map(drop)
    }

    pub fn run(&self, server: &Server, length: Duration, seed: u64) -> Result<Sample> {
        let mut rng = Rng::with_seed(seed);
        let zipf = self.zipf_exponent.map(|exponent| Zipf::new(self.keys, exponent));
        let pick = |rng: &mut Rng| match &zipf {
            Some(zipf) => zipf.sample(rng),
            None => rng.u64(..self.keys),
        };
        let compose = |batch: &mut Batch, rng: &mut Rng| {
            for _ in 0..self.in_flight {
                if rng.u32(..100) < self.set_percent {
                    let id = batch.missed.pop().unwrap_or_else(|| pick(rng));
                    batch.set(self.shape(), id);
                } else {
                    batch.get(self.shape(), (0..self.keys_per_get).map(|_| pick(rng)));
                }
            }
        };
        if let Some(rate) = self.batches_per_second {
            let arrivals = paced::arrivals(rate, length, seed);
            return paced::drive(server, (self.protocol, self.connections), arrivals, |batch| {
                compose(batch, &mut rng)
            });
        }
        // All are connected before any begins, so that they run at the same time.
        let open =
            |thread| ClosedLoop::open(server, self.protocol, (self.connections + thread) / self.threads);
        let loops = (0..self.threads).map(open).collect::<Result<Vec<_>>>()?;
        thread::scope(|scope| {
            let spawn = |closed_loop: ClosedLoop| {
                let mut rng = rng.fork();
                scope.spawn(move || {
                    closed_loop.drive(server, |batch, elapsed| {
                        if elapsed < length {
                            compose(batch, &mut rng);
                        }
                    })
                })
            };
            let threads: Vec<_> = loops.into_iter().map(spawn).collect();
            let samples = threads.into_iter().map(|thread| thread.join().expect("a load does not panic"));
            samples.reduce(|sum, sample| Ok(sum?.along_with(&sample?))).expect("a load has a thread")
        })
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
                connection.begin(connection.began(), |batch| batch.get(self.shape(), [id].into_iter()))?;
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

/// The connections of one thread.
struct ClosedLoop {
    poll: Poll,
    connections: Vec<Connection>,
}

impl ClosedLoop {
    fn open(server: &Server, protocol: Protocol, count: usize) -> Result<Self> {
        let poll = Poll::new()?;
        Ok(Self { connections: Connection::open_many(server, protocol, count, &poll)?, poll })
    }

    /// Runs until `compose`, which is told the time since the start, leaves every batch empty.
    fn drive(self, server: &Server, mut compose: impl FnMut(&mut Batch, Duration)) -> Result<Sample> {
        let Self { mut poll, mut connections } = self;
        let mut buffer = vec![0; RECEIVE_BYTES];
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
}
