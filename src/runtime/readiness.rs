//! A stream that is read and written with system calls, when epoll says it is ready.
//!
//! That is every connection on the epoll driver, and TLS connections on both.

use std::io::{self, ErrorKind, IoSlice, Read};
use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use mio::{Interest, Registry, Token};
use socket2::Socket;

use super::tls::Tls;
use crate::sys::ring::CHUNKS_MAX;

pub struct Polled {
    token: Token,
    tls: Option<Box<Tls>>,
    /// Events are edge-triggered, so this is remembered until a read shows otherwise.
    pub is_readable: bool,
    /// The end of the stream is waiting behind the data, and will bring no event of its own.
    peer_has_closed: bool,
    awaits_room: bool,
}

pub enum Reading {
    Data(usize),
    Nothing,
    Ended { in_handshake: bool },
}

impl Polled {
    pub fn new(socket: &Socket, tls: Option<Tls>, token: Token, registry: &Registry) -> io::Result<Self> {
        registry.register(&mut SourceFd(&socket.as_raw_fd()), token, Interest::READABLE)?;
        Ok(Self {
            token,
            tls: tls.map(Box::new),
            is_readable: false,
            peer_has_closed: false,
            awaits_room: false,
        })
    }

    /// Returns whether there is room to write again, after a wait for that.
    pub fn note(&mut self, event: &mio::event::Event, socket: &Socket, registry: &Registry) -> bool {
        self.peer_has_closed |= event.is_read_closed() || event.is_error();
        self.is_readable |= event.is_readable() || self.peer_has_closed;
        let has_room =
            self.awaits_room && (event.is_writable() || event.is_write_closed() || event.is_error());
        if has_room {
            let is_flushed = self.tls.as_mut().is_none_or(|tls| tls.flush(socket).unwrap_or(true));
            self.await_room(!is_flushed, socket, registry);
        }
        has_room
    }

    pub fn await_room(&mut self, awaits: bool, socket: &Socket, registry: &Registry) {
        if self.awaits_room != awaits {
            self.awaits_room = awaits;
            let interest = if awaits { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
            let mut source = SourceFd(&socket.as_raw_fd());
            registry
                .reregister(&mut source, self.token, interest)
                .expect("changing a registration needs no memory");
        }
    }

    pub fn read(&mut self, mut socket: &Socket, buffer: &mut [u8], registry: &Registry) -> Reading {
        let result = match &mut self.tls {
            Some(tls) => {
                let result = tls.read(socket, buffer);
                if tls.wants_write() {
                    self.await_room(true, socket, registry);
                }
                result
            }
            // A short read has drained the socket, which saves the call that would say so.
            None => socket
                .read(buffer)
                .inspect(|&len| self.is_readable = len == buffer.len() || self.peer_has_closed),
        };
        match result.map_err(|error| (error.kind(), error)) {
            Ok(len @ 1..) => Reading::Data(len),
            Err((ErrorKind::Interrupted, _)) => Reading::Nothing,
            Err((ErrorKind::WouldBlock, _)) => {
                self.is_readable = false;
                Reading::Nothing
            }
            ended => {
                self.is_readable = false;
                let failure = ended.err().filter(|(kind, _)| *kind == ErrorKind::Other);
                if let Some((_, error)) = &failure {
                    log::debug!("connection {}: {error}", socket.as_raw_fd());
                }
                Reading::Ended {
                    in_handshake: failure.is_some()
                        && self.tls.as_ref().is_some_and(|tls| tls.is_handshaking()),
                }
            }
        }
    }

    /// How much the socket took, or `None` if it is broken.
    pub fn write<'a>(
        &mut self,
        socket: &Socket,
        contiguous: Option<&[u8]>,
        chunks: impl Iterator<Item = &'a [u8]>,
    ) -> Option<usize> {
        let gather = || chunks.take(CHUNKS_MAX).map(IoSlice::new).collect::<Vec<_>>();
        let result = match (&mut self.tls, contiguous) {
            (None, Some(bytes)) => socket.send_with_flags(bytes, libc::MSG_NOSIGNAL),
            (None, None) => socket.send_vectored_with_flags(&gather(), libc::MSG_NOSIGNAL),
            (Some(tls), Some(bytes)) => tls.write(socket, &mut [IoSlice::new(bytes)]),
            (Some(tls), None) => tls.write(socket, &mut gather()),
        };
        match result {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Some(0),
            result => result.ok(),
        }
    }

    pub fn say_goodbye(&mut self, socket: &Socket) {
        if let Some(tls) = &mut self.tls {
            tls.say_goodbye(socket);
        }
    }
}
