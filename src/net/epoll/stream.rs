//! A stream that is read and written with system calls, when epoll says that it is ready.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::net::Shutdown;

use mio::Interest;
use mio::event::Event;
use socket2::Socket;

use crate::net::poller::{EventSource, Poller};
use crate::shard::{ConnectionId, Output, Transmit};
use crate::sys::ring::CHUNKS_MAX;
use crate::tls::{End, RECORD_BYTES_MAX, Session};

pub struct PolledStream {
    id: ConnectionId,
    socket: Socket,
    tls: Option<Box<Session>>,
    /// Events are edge-triggered, so this is remembered until a read shows otherwise.
    is_readable: bool,
    /// The end of the stream is waiting behind the data, and will bring no event of its own.
    peer_has_closed: bool,
    awaits_room: bool,
}

pub enum ReadOutcome {
    Data(usize),
    Plaintext(usize, Option<End>),
    Nothing,
    Ended,
}

impl PolledStream {
    pub fn new(id: ConnectionId, socket: Socket, tls: Option<Session>, poller: &Poller) -> io::Result<Self> {
        poller.register(&socket, EventSource::Connection(id), Interest::READABLE)?;
        let tls = tls.map(Box::new);
        Ok(Self { id, socket, tls, is_readable: false, peer_has_closed: false, awaits_room: false })
    }

    #[inline]
    pub fn is_readable(&self) -> bool {
        self.is_readable
    }

    /// Returns whether there is room to write again, after a wait for that.
    #[inline]
    pub fn note(&mut self, event: &Event, poller: &Poller) -> bool {
        self.peer_has_closed |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.peer_has_closed;
        let has_room =
            self.awaits_room && (event.is_writable() || event.is_write_closed() || event.is_error());
        if has_room {
            let is_flushed = self.tls.as_mut().is_none_or(|tls| tls.flush(&self.socket).unwrap_or(true));
            self.await_room(!is_flushed, poller);
        }
        has_room
    }

    pub fn await_room(&mut self, awaits: bool, poller: &Poller) {
        if self.awaits_room != awaits {
            self.awaits_room = awaits;
            let interest = if awaits { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            poller.reregister(&self.socket, EventSource::Connection(self.id), interest);
        }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn session(&mut self) -> Option<&mut Session> {
        self.tls.as_deref_mut()
    }

    /// The socket, unless its bytes must be decrypted.
    #[inline]
    pub fn plain_socket(&self) -> Option<&Socket> {
        self.tls.is_none().then_some(&self.socket)
    }

    /// Reads about `bytes_max` into the start of `room`, which must hold more than a TLS record.
    #[inline]
    pub fn read(&mut self, room: &mut [u8], bytes_max: usize, poller: &Poller) -> ReadOutcome {
        let Some(tls) = &mut self.tls else {
            let bytes_max = bytes_max.min(room.len());
            return receive(
                &self.socket,
                &mut room[..bytes_max],
                &mut self.is_readable,
                self.peer_has_closed,
            );
        };
        let bytes_max = bytes_max.min((room.len() - RECORD_BYTES_MAX) / 2);
        let (room, ciphertext) = room.split_at_mut(bytes_max + RECORD_BYTES_MAX);
        match receive(&self.socket, &mut ciphertext[..bytes_max], &mut self.is_readable, self.peer_has_closed)
        {
            ReadOutcome::Data(len) => {
                let (len, end) = tls.decrypt(&self.socket, &ciphertext[..len], room);
                if tls.wants_write() {
                    self.await_room(true, poller);
                }
                ReadOutcome::Plaintext(len, end)
            }
            other => other,
        }
    }

    /// How much the socket took, or `None` if the send failed. The socket is then shut down, since
    /// the client would wait for the lost replies, or take later ones for them.
    #[inline]
    pub fn write(&mut self, output: &Output, transmit: &Transmit) -> Option<usize> {
        let gather = || output.chunks(transmit).take(CHUNKS_MAX).map(IoSlice::new).collect::<Vec<_>>();
        let result = match (&mut self.tls, output.contiguous(transmit)) {
            (None, Some(bytes)) => self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL),
            (None, None) => self.socket.send_vectored_with_flags(&gather(), libc::MSG_NOSIGNAL),
            (Some(tls), Some(bytes)) => tls.write(&self.socket, &mut [IoSlice::new(bytes)]),
            (Some(tls), None) => tls.write(&self.socket, &mut gather()),
        };
        match result {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Some(0),
            result => result.inspect_err(|_| _ = self.socket.shutdown(Shutdown::Both)).ok(),
        }
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }

    pub fn close(self) {
        if let Some(mut tls) = self.tls {
            tls.close(&self.socket);
        }
    }
}

#[inline]
fn receive(
    mut socket: &Socket,
    buffer: &mut [u8],
    is_readable: &mut bool,
    peer_has_closed: bool,
) -> ReadOutcome {
    let outcome;
    (outcome, *is_readable) = match socket.read(buffer) {
        // A short read has drained the socket, which saves the call that would say so.
        Ok(len @ 1..) => (ReadOutcome::Data(len), len == buffer.len() || peer_has_closed),
        Err(error) if error.kind() == ErrorKind::Interrupted => (ReadOutcome::Nothing, true),
        Err(error) if error.kind() == ErrorKind::WouldBlock => (ReadOutcome::Nothing, false),
        _ => (ReadOutcome::Ended, false),
    };
    outcome
}
