//! Lets a shard sleep until most of a large value has arrived, instead of waking for each packet.
//!
//! It raises the socket's `SO_RCVLOWAT`. Every mark is lowered again after a few milliseconds, so what a
//! slow client has sent still counts in time for its minimum rate and its idle timeout. Nothing may be taken out of
//! the socket while it waits for its mark, since that would no longer count toward it.

use std::collections::BTreeSet;
use std::mem;

use socket2::Socket;

use crate::shard::{ConnectionId, SEGMENT_BYTES_MAX};
use crate::sys::socket::set_receive_low_water;

/// A lower mark would save no wake-up.
const MARK_BYTES_MIN: usize = 48 << 10;
/// What one direct read takes. The kernel enlarges the socket's buffer to hold the mark.
const MARK_BYTES_MAX: usize = 512 << 10;
const LOWER_EVERY_MICROS: u64 = 10_000;

#[derive(Default)]
pub struct LowWaterMarks {
    raised: BTreeSet<ConnectionId>,
    lower_at: u64,
}

impl LowWaterMarks {
    /// Call it before waiting for a socket. `coming` is how much of an upload it has yet to deliver.
    #[inline]
    pub fn set(&mut self, id: ConnectionId, socket: &Socket, coming: usize) {
        // Nagle's algorithm may hold the last segment back until the shard has woken and acknowledged the others.
        if let mark @ MARK_BYTES_MIN.. = coming.saturating_sub(SEGMENT_BYTES_MAX) {
            set_receive_low_water(socket, mark.min(MARK_BYTES_MAX));
            self.raised.insert(id);
        } else {
            self.lower(id, socket);
        }
    }

    /// Call it also before a socket is closed or handed over.
    #[inline]
    pub fn lower(&mut self, id: ConnectionId, socket: &Socket) {
        if !self.raised.is_empty() && self.raised.remove(&id) {
            set_receive_low_water(socket, 1);
        }
    }

    #[inline]
    pub fn lower_overdue<'a>(
        &mut self,
        now_micros: u64,
        socket_of: impl Fn(ConnectionId) -> Option<&'a Socket>,
    ) {
        if self.raised.is_empty() {
            self.lower_at = now_micros + LOWER_EVERY_MICROS;
        } else if now_micros >= self.lower_at {
            self.lower_at = now_micros + LOWER_EVERY_MICROS;
            let sockets = mem::take(&mut self.raised).into_iter().filter_map(socket_of);
            sockets.for_each(|socket| set_receive_low_water(socket, 1));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Ipv4Addr, TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use nix::poll::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn a_socket_is_readable_without_the_last_segment_of_its_value() {
        for coming in [60_002, 120_002] {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let socket = Socket::from(listener.accept().unwrap().0);
            LowWaterMarks::default().set(0, &socket, coming);
            client.write_all(&vec![0; coming - 60_000]).unwrap();
            assert_eq!(poll(&mut [PollFd::new(socket.as_fd(), PollFlags::POLLIN)], 10_000u16), Ok(1));
        }
    }
}
