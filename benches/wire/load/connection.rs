//! One connection of a load, with the batch that it has in flight.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use mio::unix::SourceFd;
use mio::{Interest, Poll, Token};

use super::batch::{Batch, Protocol};
use crate::client::REPLY_TIMEOUT;
use crate::server::Server;

pub const RECEIVE_BYTES: usize = 128 << 10;

pub struct Connection {
    stream: TcpStream,
    batch: Batch,
    sent_bytes: usize,
    began: Instant,
}

impl Connection {
    pub fn open(server: &Server) -> Result<Self> {
        let began = Instant::now();
        let stream = TcpStream::connect(server.address).context(server.name)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        Ok(Self { stream, batch: Batch::default(), sent_bytes: 0, began })
    }

    /// Connections that do not block, each watched by `poll` under its index.
    pub fn open_many(server: &Server, protocol: Protocol, count: usize, poll: &Poll) -> Result<Vec<Self>> {
        let open = |index| {
            let mut connection = Self::open(server)?;
            // One round trip keeps the cost of accepting out of the measurement.
            connection.begin(Instant::now(), |batch| batch.no_op(protocol))?;
            ensure!(connection.receive(&mut [0; 64])?, "a new connection is not answered");
            connection.stream.set_nonblocking(true)?;
            let mut source = SourceFd(&connection.stream.as_raw_fd());
            poll.registry().register(&mut source, Token(index), Interest::READABLE | Interest::WRITABLE)?;
            Ok(connection)
        };
        (0..count).map(open).collect()
    }

    pub fn began(&self) -> Instant {
        self.began
    }

    pub fn keys(&self) -> u64 {
        self.batch.keys
    }

    pub fn misses(&self) -> u64 {
        self.batch.misses
    }

    pub fn refusals(&self) -> u64 {
        self.batch.refusals
    }

    /// Starts to send the batch that `compose` makes, whose time counts from `began`.
    pub fn begin(&mut self, began: Instant, compose: impl FnOnce(&mut Batch)) -> Result<()> {
        self.batch.clear();
        compose(&mut self.batch);
        (self.sent_bytes, self.began) = (0, began);
        self.send()
    }

    /// Sends as much of the batch as the socket takes.
    pub fn send(&mut self) -> Result<()> {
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
    pub fn receive(&mut self, buffer: &mut [u8]) -> Result<bool> {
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
