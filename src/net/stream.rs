//! A connection's socket and its TLS session, whichever driver serves them.

use std::io::{ErrorKind, IoSlice};
use std::net::Shutdown;
use std::sync::Arc;

use socket2::Socket;

use crate::base::counters::Event;
use crate::observe::peer::CloseReason;
use crate::shard::{ConnectionId, Output, Shard, Transmit};
use crate::sys::ring::CHUNKS_MAX;
use crate::sys::socket::acknowledge;
use crate::tls::{Authorities, End, Session};

/// More than the last message of a handshake, and less than a part of a large record.
const SHORT_RECORDS_BYTES: usize = 1 << 10;

pub struct Stream {
    pub socket: Socket,
    pub session: Option<Box<Session>>,
    /// The shard that got it first, and against which it counts.
    pub placed_on: usize,
}

impl Stream {
    /// How much the socket took, or `None` if the send failed.
    #[inline]
    pub fn write(&mut self, output: &Output, transmit: &Transmit) -> Option<usize> {
        let gather = || output.chunks(transmit).take(CHUNKS_MAX).map(IoSlice::new).collect::<Vec<_>>();
        let result = match (&mut self.session, output.contiguous(transmit)) {
            (None, Some(bytes)) => self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL),
            (None, None) => self.socket.send_vectored_with_flags(&gather(), libc::MSG_NOSIGNAL),
            (Some(session), Some(bytes)) => session.write(&self.socket, &mut [IoSlice::new(bytes)]),
            (Some(session), None) => session.write(&self.socket, &mut gather()),
        };
        match result {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Some(0),
            result => result.inspect_err(|_| self.shut_down()).ok(),
        }
    }

    /// For after a failed send: the client would wait for the lost replies, or take later ones for them.
    pub fn shut_down(&self) {
        _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Returns the length of the plaintext in `room`, and whether no more will come.
    pub fn decrypt(
        &mut self,
        id: ConnectionId,
        records: &[u8],
        room: &mut [u8],
        shard: &mut Shard,
    ) -> (usize, bool) {
        let session = self.session.as_mut().expect("it has TLS");
        let (len, end) = session.decrypt(&self.socket, records, room);
        if session.take_introduction() {
            shard.connection(id).admit(|| session.client_names());
        }
        if let Some(End::Failed { error, is_handshaking }) = &end {
            log::debug!("{}: {error}", shard.connection(id).peer());
            shard.counters().add(Event::HandshakeFailed, usize::from(*is_handshaking));
        }
        // The shard does not see this input, and the client's first request may be waiting behind it.
        if len == 0 && records.len() < SHORT_RECORDS_BYTES {
            acknowledge(&self.socket);
        }
        (len, end.is_some())
    }

    /// Closes the connection if only an authority that is no longer among these vouches for its certificate.
    pub fn verify_again(&mut self, id: ConnectionId, authorities: &Arc<Authorities>, shard: &mut Shard) {
        if self.session.as_mut().is_some_and(|session| !session.verify_again(authorities)) {
            shard.connection(id).close(CloseReason::Revoked);
        }
    }

    /// Whether its session has records that the socket has not taken.
    pub fn wants_write(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.wants_write())
    }

    /// False if the socket is still too full for those.
    pub fn flush(&mut self) -> bool {
        self.session.as_mut().is_none_or(|session| session.flush(&self.socket).unwrap_or(true))
    }
}
