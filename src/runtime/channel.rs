//! One end of the socket between a server and its successor: bytes, and the descriptors that come with them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::task::Poll;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::sys::descriptors::{self, DESCRIPTORS_MAX};
use crate::transfer::link::{Link, Remote, WAIT_MICROS};

/// `socket` stays good for setting options, and for waiting until something has come.
pub fn link(socket: &UnixStream) -> io::Result<Link> {
    socket.set_read_timeout(Some(Duration::from_micros(WAIT_MICROS)))?;
    Ok(Link::new(Channel { socket: socket.try_clone()?, descriptors: VecDeque::new() }))
}

pub fn becomes_readable(socket: &UnixStream, within: Duration) -> bool {
    let mut socket = [PollFd::new(socket.as_fd(), PollFlags::POLLIN)];
    poll(&mut socket, PollTimeout::try_from(within).unwrap_or(PollTimeout::MAX)) == Ok(1)
}

struct Channel {
    socket: UnixStream,
    descriptors: VecDeque<OwnedFd>,
}

impl Remote for Channel {
    fn send(&mut self, mut bytes: &[u8], descriptors: &[OwnedFd]) -> io::Result<()> {
        for group in descriptors.chunks(DESCRIPTORS_MAX) {
            let (byte, raw) =
                (bytes.split_off(..1), group.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>());
            while let Err(error) = descriptors::send(&self.socket, byte.expect("each has a frame"), &raw) {
                if error.kind() != ErrorKind::Interrupted {
                    return Err(error);
                }
            }
        }
        self.socket.write_all(bytes)
    }

    fn receive(&mut self, buffer: &mut [u8], waits: bool) -> Poll<io::Result<usize>> {
        Poll::Ready(match waits || becomes_readable(&self.socket, Duration::ZERO) {
            true => descriptors::receive(&self.socket, buffer, &mut self.descriptors),
            false => Err(ErrorKind::WouldBlock.into()),
        })
    }

    fn descriptor(&mut self) -> Option<OwnedFd> {
        self.descriptors.pop_front()
    }
}
