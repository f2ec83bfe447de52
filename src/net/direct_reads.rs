//! Reads the middle of a large value from a socket straight into its pages, on both drivers.
//!
//! That saves a copy. The read does not wait, so the kernel never keeps a reference to the pages.

use std::io::Read;

use socket2::Socket;

use crate::shard::{ConnectionId, Shard};
use crate::sys::socket::unread_len;

/// The small requests of other clients wait while this much is copied.
const TURN_BYTES_MAX: usize = 1 << 20;

/// The direct reads of one turn.
#[derive(Default)]
pub struct DirectReads {
    bytes: usize,
}

impl DirectReads {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.bytes >= TURN_BYTES_MAX
    }

    /// The shard must have had all earlier input of the connection. An ordinary read has to follow, for
    /// the end of the value, the end of the stream, or an error.
    pub fn read(&mut self, id: ConnectionId, mut socket: &Socket, shard: &mut Shard) {
        let arrived = unread_len(socket);
        self.bytes += shard.fill_upload(id, arrived, |pages| socket.read_vectored(pages).unwrap_or(0));
    }
}
