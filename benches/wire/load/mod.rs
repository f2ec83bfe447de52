//! A closed-loop load generator: each connection sends a batch, checks the reply, and repeats.

mod batch;

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::client::REPLY_TIMEOUT;
use crate::server::Server;
use crate::workloads::Zipf;
use batch::Batch;
pub use batch::Protocol;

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
}

/// What one run measured.
pub struct Sample {
    pub server_ns_per_key: f64,
    pub keys_per_second: f64,
    /// Of the round trips of whole batches.
    pub p99_us: f64,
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
        Self { connections: 8, in_flight: 128, ..*self }.store(server, 0..self.keys).map(drop)
    }

    pub fn run(&self, server: &Server, length: Duration, seed: u64) -> Result<Sample> {
        let mut rng = Rng::with_seed(seed);
        let zipf = self.zipf_exponent.map(|exponent| Zipf::new(self.keys, exponent));
        let pick = |rng: &mut Rng| match &zipf {
            Some(zipf) => zipf.sample(rng),
            None => rng.u64(..self.keys),
        };
        drive(server, self, |batch, elapsed| {
            if elapsed >= length {
                return;
            }
            for _ in 0..self.in_flight {
                if rng.u32(..100) < self.set_percent {
                    batch.set(self.protocol, pick(&mut rng), self.value_bytes);
                } else {
                    let ids = (0..self.keys_per_get).map(|_| pick(&mut rng));
                    batch.get(self.protocol, ids, self.value_bytes);
                }
            }
        })
    }

    /// Like `run`, but each connection makes one get and closes.
    pub fn run_reconnecting(&self, server: &Server, length: Duration, seed: u64) -> Result<Sample> {
        // A closed connection keeps its port for a while, and the host has some 28,000.
        const CONNECTIONS_MAX: u64 = 10_000;
        let mut rng = Rng::with_seed(seed);
        let mut buffer = vec![0; RECEIVE_BYTES];
        let mut meter = Meter::start(server)?;
        while meter.keys == 0 || (meter.started.elapsed() < length && meter.keys < CONNECTIONS_MAX) {
            let mut wave = Vec::new();
            for _ in 0..self.connections {
                let mut connection = Connection::open(server)?;
                let id = rng.u64(..self.keys);
                connection.batch.get(self.protocol, [id].into_iter(), self.value_bytes);
                connection.send()?;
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

const RECEIVE_BYTES: usize = 128 << 10;

/// Runs until `compose`, which is told the time since the start, leaves every batch empty.
fn drive(server: &Server, load: &Load, mut compose: impl FnMut(&mut Batch, Duration)) -> Result<Sample> {
    let mut poll = Poll::new()?;
    let mut buffer = vec![0; RECEIVE_BYTES];
    let mut connections = Vec::new();
    for token in (0..load.connections).map(Token) {
        let mut connection = Connection::open(server)?;
        connection.wait_until_accepted(load.protocol)?;
        connection.stream.set_nonblocking(true)?;
        let mut source = SourceFd(&connection.stream.as_raw_fd());
        poll.registry().register(&mut source, token, Interest::READABLE | Interest::WRITABLE)?;
        connections.push(connection);
    }

    let mut meter = Meter::start(server)?;
    let started = meter.started;
    let mut begin_batch = |connection: &mut Connection, now: Instant| {
        connection.batch.clear();
        compose(&mut connection.batch, now - started);
        (connection.sent_bytes, connection.began) = (0, now);
        connection.send().map(|()| connection.batch.keys > 0)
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

struct Connection {
    stream: TcpStream,
    batch: Batch,
    sent_bytes: usize,
    began: Instant,
}

impl Connection {
    fn open(server: &Server) -> Result<Self> {
        let began = Instant::now();
        let stream = TcpStream::connect(server.address).context(server.name)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        Ok(Self { stream, batch: Batch::default(), sent_bytes: 0, began })
    }

    /// Makes one round trip, to keep the cost of accepting out of the measurement.
    fn wait_until_accepted(&mut self, protocol: Protocol) -> Result<()> {
        self.batch.no_op(protocol);
        self.send()?;
        ensure!(self.receive(&mut [0; 64])?, "a new connection is not answered");
        Ok(())
    }

    /// Sends as much of the batch as the socket takes.
    fn send(&mut self) -> Result<()> {
        while self.sent_bytes < self.batch.request.len() {
            match self.stream.write(&self.batch.request[self.sent_bytes..]) {
                Ok(count) => self.sent_bytes += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error).context("cannot send"),
            }
        }
        Ok(())
    }

    /// Reads what has arrived, and says whether the batch is answered.
    fn receive(&mut self, buffer: &mut [u8]) -> Result<bool> {
        loop {
            match self.stream.read(buffer) {
                Ok(0) => bail!("the server closed a connection"),
                Ok(count) if self.batch.check(&buffer[..count])? => return Ok(true),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error).context("cannot receive"),
            }
        }
    }
}

struct Meter {
    started: Instant,
    cpu_before: Duration,
    keys: u64,
    round_trips: Vec<Duration>,
}

impl Meter {
    fn start(server: &Server) -> Result<Self> {
        let cpu_before = server.cpu_time()?;
        Ok(Self { started: Instant::now(), cpu_before, keys: 0, round_trips: Vec::new() })
    }

    fn record(&mut self, answered: &Connection, now: Instant) {
        self.keys += answered.batch.keys;
        self.round_trips.push(now - answered.began);
    }

    fn finish(mut self, server: &Server) -> Result<Sample> {
        let (elapsed, cpu) = (self.started.elapsed(), server.cpu_time()? - self.cpu_before);
        ensure!(self.keys > 0, "the run was too short for a single request");
        let rank = self.round_trips.len() * 99 / 100;
        Ok(Sample {
            server_ns_per_key: cpu.as_nanos() as f64 / self.keys as f64,
            keys_per_second: self.keys as f64 / elapsed.as_secs_f64(),
            p99_us: self.round_trips.select_nth_unstable(rank).1.as_secs_f64() * 1e6,
        })
    }
}
