//! One end of the socket between a server and its successor: frames, and the descriptors that they name.

use std::collections::VecDeque;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::formats::frame::{self, HEAD_BYTES};
use crate::sys::descriptors::{self, DESCRIPTORS_MAX};

/// Only a `LARGE_ITEM` is longer, and that is read in pieces.
const PAYLOAD_BYTES_MAX: usize = 4 << 20;

pub fn split(socket: UnixStream) -> io::Result<(Reader, Writer)> {
    let writer = Writer { socket: socket.try_clone()?, bytes: Vec::new(), descriptors: Vec::new() };
    Ok((Reader(BufReader::new(Receiving { socket, descriptors: VecDeque::new() })), writer))
}

struct Receiving {
    socket: UnixStream,
    descriptors: VecDeque<OwnedFd>,
}

impl Read for Receiving {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        descriptors::receive(&self.socket, buffer, &mut self.descriptors)
    }
}

pub struct Reader(BufReader<Receiving>);

impl Reader {
    pub fn socket(&self) -> &UnixStream {
        &self.0.get_ref().socket
    }

    /// Whether a frame has begun to arrive, or the other end has gone.
    pub fn becomes_readable(&self, within: Duration) -> bool {
        let mut socket = [PollFd::new(self.socket().as_fd(), PollFlags::POLLIN)];
        !self.0.buffer().is_empty()
            || poll(&mut socket, PollTimeout::try_from(within).unwrap_or(PollTimeout::MAX)) == Ok(1)
    }

    /// The kind and the length of the next frame, whose payload must be read next.
    pub fn head(&mut self) -> io::Result<(u8, usize)> {
        let mut head = [0; HEAD_BYTES];
        self.fill(&mut head).map(|()| frame::decode_head(head))
    }

    pub fn payload(&mut self, len: usize, into: &mut Vec<u8>) -> io::Result<()> {
        if len > PAYLOAD_BYTES_MAX {
            return Err(frame::malformed("frame"));
        }
        into.resize(len, 0);
        self.fill(into)
    }

    pub fn frame(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let ((kind, len), mut payload) = (self.head()?, Vec::new());
        self.payload(len, &mut payload).map(|()| (kind, payload))
    }

    pub fn fill(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read_exact(buffer).map_err(explain)
    }

    /// The next of those that have come with the frames read so far.
    pub fn descriptor(&mut self) -> io::Result<OwnedFd> {
        self.0.get_mut().descriptors.pop_front().ok_or_else(|| io::Error::other("a socket did not arrive"))
    }
}

pub struct Writer {
    socket: UnixStream,
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

impl Writer {
    /// What the next `flush` sends.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// It goes with a frame that has yet to be flushed, and is then closed here.
    pub fn attach(&mut self, descriptor: OwnedFd) {
        self.descriptors.push(descriptor);
    }

    pub fn send(&mut self, kind: u8, payload: &[u8]) -> io::Result<()> {
        frame::put(&mut self.bytes, kind, payload);
        self.flush()
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let flushed = self.write_out();
        self.bytes.clear();
        self.descriptors.clear();
        flushed.map_err(explain)
    }

    fn write_out(&self) -> io::Result<()> {
        let mut rest = &self.bytes[..];
        for group in self.descriptors.chunks(DESCRIPTORS_MAX) {
            let (byte, raw) = (rest.split_off(..1), group.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>());
            while let Err(error) = descriptors::send(&self.socket, byte.expect("each has a frame"), &raw) {
                if error.kind() != ErrorKind::Interrupted {
                    return Err(error);
                }
            }
        }
        (&self.socket).write_all(rest)
    }
}

/// An `UnexpectedEof` is any way in which the other process is found to have gone.
fn explain(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
            io::Error::new(ErrorKind::UnexpectedEof, "it has gone")
        }
        ErrorKind::WouldBlock => io::Error::new(ErrorKind::TimedOut, "it does not respond"),
        _ => error,
    }
}
