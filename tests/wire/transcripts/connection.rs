//! A connection that reports what went wrong instead of panicking, so that one run lists every failed case.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;

use anyhow::{Result, bail, ensure};
use bytes::Buf;

use crate::support::binary::HEADER_BYTES;
use crate::support::{Client, PATIENCE, uninterrupted};

pub struct Connection {
    stream: TcpStream,
    /// Fed by a thread that always reads, so that a deep pipeline cannot deadlock.
    arrivals: Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

impl Connection {
    pub fn open(address: SocketAddr) -> Result<Self> {
        let stream = Client::connect(address).into_stream();
        stream.set_read_timeout(None)?;
        let mut reader = stream.try_clone()?;
        let (sender, arrivals) = mpsc::channel();
        thread::spawn(move || {
            let mut buffer = [0; 16 << 10];
            while let Ok(count @ 1..) = uninterrupted(|| reader.read(&mut buffer))
                && sender.send(buffer[..count].to_vec()).is_ok()
            {}
        });
        Ok(Self { stream, arrivals, unread: Vec::new() })
    }

    /// Some cases have the server close in the middle of a request; the replies tell whether it should have.
    pub fn send(&mut self, bytes: &[u8]) {
        let _ = self.stream.write_all(bytes);
    }

    pub fn hang_up(&mut self) {
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    pub fn take_exactly(&mut self, expected: &[u8]) -> Result<()> {
        while self.unread.len() < expected.len() && expected.starts_with(&self.unread) {
            self.receive()?;
        }
        ensure!(self.unread.starts_with(expected), "got {}", shown(&self.unread));
        self.unread.drain(..expected.len());
        Ok(())
    }

    /// The next line, with its CRLF.
    pub fn take_line(&mut self) -> Result<Vec<u8>> {
        loop {
            match memchr::memmem::find(&self.unread, b"\r\n") {
                Some(end) => return self.take(end + 2),
                None => self.receive()?,
            }
        }
    }

    pub fn take_packet(&mut self) -> Result<Vec<u8>> {
        let header = self.take(HEADER_BYTES)?;
        ensure!(header[0] == 0x81, "got {}", shown(&header));
        let body = self.take((&header[8..]).get_u32() as usize)?;
        Ok([header, body].concat())
    }

    pub fn expect_close(&mut self) -> Result<()> {
        ensure!(self.unread.is_empty(), "got {}", shown(&self.unread));
        match self.arrivals.recv_timeout(PATIENCE) {
            Ok(bytes) => bail!("got {}", shown(&bytes)),
            Err(RecvTimeoutError::Timeout) => bail!("the connection stayed open"),
            Err(RecvTimeoutError::Disconnected) => Ok(()),
        }
    }

    fn take(&mut self, count: usize) -> Result<Vec<u8>> {
        while self.unread.len() < count {
            self.receive()?;
        }
        Ok(self.unread.drain(..count).collect())
    }

    fn receive(&mut self) -> Result<()> {
        match self.arrivals.recv_timeout(PATIENCE) {
            Ok(bytes) => self.unread.extend(bytes),
            Err(RecvTimeoutError::Timeout) => bail!("got {}, then silence", shown(&self.unread)),
            Err(RecvTimeoutError::Disconnected) => bail!("got {}, then a close", shown(&self.unread)),
        }
        Ok(())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Ends the reading thread.
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

pub fn shown(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes[..bytes.len().min(160)].escape_ascii())
}
