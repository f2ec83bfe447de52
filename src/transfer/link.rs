//! What a driver supplies to a transfer: the other server, the clock and the shards of this one, or a file.
//!
//! A call that returns `Pending` is made again later. No waker is involved.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::str::FromStr;
use std::sync::mpsc::Receiver;
use std::task::{Context, Poll, Waker};

use super::formats::frame::{self, HEAD_BYTES};
use super::intake::{Delivery, Receipt};
use crate::base::operation::Now;

pub const SECOND_MICROS: u64 = 1_000_000;
/// How often a link that waits asks whether it should go on waiting.
pub const WAIT_MICROS: u64 = 250_000;
pub const BUFFER_BYTES: usize = 64 << 10;
const LINE_BYTES_MAX: usize = 2048;
/// Only frames of records may be longer, and those are read in pieces.
const PAYLOAD_BYTES_MAX: usize = 4 << 20;

/// A connection to the other server, or a block of a saved cache.
pub trait Remote: Send {
    fn send(&mut self, _bytes: &[u8], _descriptors: &[OwnedFd]) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    /// Fails with `WouldBlock` if nothing has come within [`WAIT_MICROS`], or at once unless it `waits`.
    fn receive(&mut self, buffer: &mut [u8], waits: bool) -> Poll<io::Result<usize>>;

    /// The next of those that have come with the bytes so far.
    fn descriptor(&mut self) -> Option<OwnedFd> {
        None
    }
}

/// This server.
pub trait Local: Send {
    fn now(&mut self) -> Now;
    fn sleep_until(&mut self, micros: u64) -> Poll<()>;
    fn deliver(&mut self, shard: usize, delivery: Delivery);
    fn receipt(&mut self, receipts: &Receiver<Receipt>) -> Poll<Receipt>;
}

/// The file of a saved cache.
pub trait Storage: Send + Sync {
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    fn write(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// These bytes will not be read again.
    fn free(&self, offset: u64, len: usize);
}

/// The threads that save or load a cache.
pub trait Workers: Sync {
    fn now(&self) -> Now;
    /// Waits a moment for the flash tier.
    fn pause(&self);
    /// Runs `job` for each number below `count`, in any order or side by side.
    fn run_all(&self, count: usize, job: &(dyn Fn(usize) + Sync));
    /// So many more `items` of the `total` are done.
    fn advance(&self, items: u64, total: u64);
}

/// Runs a machine whose driver blocks.
pub fn block_on<T>(machine: impl Future<Output = T>) -> T {
    match pin!(machine).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a driver that blocks leaves nothing pending"),
    }
}

/// A [`Remote`] with buffers, read as lines or as frames.
///
/// An `UnexpectedEof` is any way in which the other server is found to have gone.
pub struct Link {
    remote: Box<dyn Remote>,
    input: Box<[u8]>,
    unread: Range<usize>,
    /// What the next `flush` sends.
    pub output: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    silence_micros_max: Box<dyn Fn() -> u64 + Send>,
}

impl Link {
    pub fn new(remote: impl Remote + 'static) -> Self {
        Self {
            remote: Box::new(remote),
            input: vec![0; BUFFER_BYTES].into(),
            unread: 0..0,
            output: Vec::new(),
            descriptors: Vec::new(),
            silence_micros_max: Box::new(|| u64::MAX),
        }
    }

    /// A read fails with `TimedOut` once nothing has come for as long as `micros` then says.
    pub fn limit_silence(&mut self, micros: impl Fn() -> u64 + Send + 'static) {
        self.silence_micros_max = Box::new(micros);
    }

    /// It goes with a frame that has yet to be flushed, and is then closed here.
    pub fn attach(&mut self, descriptor: OwnedFd) {
        self.descriptors.push(descriptor);
    }

    pub fn descriptor(&mut self) -> io::Result<OwnedFd> {
        self.remote.descriptor().ok_or_else(|| io::Error::other("a socket did not arrive"))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let sent = self.remote.send(&self.output, &mem::take(&mut self.descriptors));
        self.output.clear();
        sent.map_err(explain)
    }

    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> io::Result<()> {
        self.output.extend_from_slice(bytes.as_ref());
        self.flush()
    }

    pub fn send_frame(&mut self, kind: u8, payload: &[u8]) -> io::Result<()> {
        frame::put(&mut self.output, kind, payload);
        self.flush()
    }

    /// Into `direct`, or else behind what is unread.
    async fn receive(&mut self, direct: Option<&mut [u8]>) -> io::Result<usize> {
        let (buffer, mut silence_micros) = (direct.unwrap_or(&mut self.input[self.unread.end..]), 0);
        loop {
            match poll_fn(|_| self.remote.receive(buffer, true)).await {
                Ok(0) => return Err(explain(ErrorKind::UnexpectedEof.into())),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error)
                    if error.kind() == ErrorKind::WouldBlock
                        && silence_micros + WAIT_MICROS < (self.silence_micros_max)() =>
                {
                    silence_micros += WAIT_MICROS;
                }
                received => return received.map_err(explain),
            }
        }
    }

    async fn receive_more(&mut self) -> io::Result<()> {
        self.input.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        self.unread.end += self.receive(None).await?;
        Ok(())
    }

    /// Whether a read would find something, if only that the other end has gone.
    pub async fn has_input(&mut self) -> bool {
        if self.unread.is_empty() {
            match poll_fn(|_| self.remote.receive(&mut self.input, false)).await {
                Ok(len) => self.unread = 0..len,
                Err(error) => return !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
            }
        }
        true
    }

    /// The next `len` bytes, which must fit in [`BUFFER_BYTES`]. They stay unread unless it `takes` them.
    #[inline]
    pub async fn next(&mut self, len: usize, takes: bool) -> io::Result<&[u8]> {
        while self.unread.len() < len {
            self.receive_more().await?;
        }
        let start = self.unread.start;
        self.unread.start += if takes { len } else { 0 };
        Ok(&self.input[start..][..len])
    }

    pub async fn fill(&mut self, mut buffer: &mut [u8]) -> io::Result<()> {
        loop {
            let len = self.unread.len().min(buffer.len());
            buffer[..len].copy_from_slice(&self.input[self.unread.start..][..len]);
            self.unread.start += len;
            buffer = &mut buffer[len..];
            while buffer.len() >= BUFFER_BYTES {
                let len = self.receive(Some(buffer)).await?;
                buffer = &mut buffer[len..];
            }
            if buffer.is_empty() {
                return Ok(());
            }
            self.receive_more().await?;
        }
    }

    /// Without its ending.
    pub async fn line(&mut self) -> io::Result<&[u8]> {
        loop {
            let start = self.unread.start;
            if let Some(len) = memchr::memchr(b'\n', &self.input[self.unread.clone()]) {
                self.unread.start += len + 1;
                let line = &self.input[start..][..len];
                return Ok(line.strip_suffix(b"\r").unwrap_or(line));
            } else if self.unread.len() > LINE_BYTES_MAX {
                return Err(unexpected(&self.input[self.unread.clone()]));
            }
            self.receive_more().await?;
        }
    }

    pub async fn ask(&mut self, request: impl AsRef<[u8]>) -> io::Result<&[u8]> {
        self.send(request)?;
        self.line().await
    }

    /// Reads what follows a block of data.
    pub async fn end_block(&mut self) -> io::Result<()> {
        match self.line().await? {
            b"" => Ok(()),
            line => Err(unexpected(line)),
        }
    }

    /// The kind and the length of the next frame, whose payload must be read next.
    pub async fn head(&mut self) -> io::Result<(u8, usize)> {
        Ok(frame::decode_head(self.next(HEAD_BYTES, true).await?.try_into().expect("it has that length")))
    }

    pub async fn payload(&mut self, len: usize, into: &mut Vec<u8>) -> io::Result<()> {
        if len > PAYLOAD_BYTES_MAX {
            return Err(frame::malformed("frame"));
        }
        into.resize(len, 0);
        self.fill(into).await
    }

    pub async fn frame(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let ((kind, len), mut payload) = (self.head().await?, Vec::new());
        self.payload(len, &mut payload).await.map(|()| (kind, payload))
    }
}

fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            io::Error::new(ErrorKind::UnexpectedEof, "it has closed the connection")
        }
        ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "it does not respond"),
        _ => error,
    }
}

pub fn is_error(line: &[u8]) -> bool {
    [&b"ERROR"[..], b"CLIENT_ERROR", b"SERVER_ERROR"].iter().any(|word| line.starts_with(word))
}

/// A `ResourceBusy` will pass, and an `InvalidData` is nonsense.
pub fn unexpected(line: &[u8]) -> io::Error {
    let shown = line[..line.len().min(100)].escape_ascii();
    if line.starts_with(b"BUSY") || line.starts_with(b"ERROR locked") {
        io::Error::new(ErrorKind::ResourceBusy, format!("it says: {shown}"))
    } else if is_error(line) {
        io::Error::other(format!("it refuses: {shown}"))
    } else {
        io::Error::new(ErrorKind::InvalidData, format!("its answer makes no sense: \"{shown}\""))
    }
}

pub fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    line.split(|&byte| byte == b' ')
}

pub fn number<T: FromStr>(word: &[u8]) -> Option<T> {
    str::from_utf8(word).ok()?.parse().ok()
}
