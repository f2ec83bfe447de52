//! A TLS session over a non-blocking socket.
//!
//! The driver receives for it. The driver may also send small replies for it, among its other sends;
//! all else the session writes to the socket itself.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;

use rustls::pki_types::UnixTime;
use rustls::{ServerConfig, ServerConnection};
use socket2::Socket;

use super::authorities::Authorities;
use super::{names, refusals};

/// The most plaintext in a record. So much can come of the last byte of one.
pub const RECORD_BYTES_MAX: usize = 16 << 10;

pub struct Session {
    connection: ServerConnection,
    /// What a driver's send left over. It goes before all that `connection` holds.
    unsent: Vec<u8>,
    /// Bytes that are encrypted but not sent. They are reported as sent only when they are, so that
    /// the connection neither closes nor goes on before then.
    unreported: usize,
    has_ended: bool,
    is_introduced: bool,
    began: UnixTime,
    /// An authority was removed during the handshake, and these are left to vouch for the client.
    remaining_authorities: Option<Arc<Authorities>>,
}

/// Why no more plaintext will come.
pub enum End {
    Closed,
    Failed { error: io::Error, is_handshaking: bool },
}

impl Session {
    pub fn new(config: Arc<ServerConfig>) -> Result<Self, rustls::Error> {
        let connection = ServerConnection::new(config)?;
        Ok(Self {
            connection,
            unsent: Vec::new(),
            unreported: 0,
            has_ended: false,
            is_introduced: false,
            began: UnixTime::now(),
            remaining_authorities: None,
        })
    }

    /// False if the client showed a certificate that none of these vouches for. A handshake that is still
    /// under way fails later instead.
    pub fn verify_again(&mut self, authorities: &Arc<Authorities>) -> bool {
        self.remaining_authorities = Some(Arc::clone(authorities));
        self.verify_with_remaining().is_ok()
    }

    fn verify_with_remaining(&mut self) -> Result<(), rustls::Error> {
        let authorities = self.remaining_authorities.take_if(|_| !self.connection.is_handshaking());
        match authorities.zip(self.connection.peer_certificates()) {
            // As of its handshake: that a certificate has expired since is no reason to close now.
            // Or as of now, since a renewed authority may be valid only from today.
            Some((authorities, [leaf, intermediates @ ..])) => {
                let verify = |time| authorities.verify(leaf, intermediates, time);
                verify(self.began).or_else(|_| verify(UnixTime::now()))
            }
            _ => Ok(()),
        }
    }

    /// True once, when the handshake is over.
    #[inline]
    pub fn take_introduction(&mut self) -> bool {
        let is_due = !self.is_introduced && !self.connection.is_handshaking();
        self.is_introduced |= is_due;
        is_due
    }

    /// Those of the certificate that the client has shown, if any.
    pub fn client_names(&self) -> Vec<String> {
        self.connection.peer_certificates().and_then(<[_]>::first).map_or(Vec::new(), |leaf| names::of(leaf))
    }

    pub fn wants_write(&self) -> bool {
        self.connection.wants_write() || !self.unsent.is_empty()
    }

    /// Returns the length of the plaintext, for which `room` must be `RECORD_BYTES_MAX` longer than
    /// `ciphertext`. The end is reported once, and what follows it is ignored.
    pub fn decrypt(
        &mut self,
        socket: &Socket,
        mut ciphertext: &[u8],
        room: &mut [u8],
    ) -> (usize, Option<End>) {
        let (mut len, mut end) = (0, None);
        while !ciphertext.is_empty() && !self.has_ended {
            end = match self.take_records(socket, &mut ciphertext, &mut room[len..]) {
                Ok((more, has_closed)) => {
                    len += more;
                    has_closed.then_some(End::Closed)
                }
                Err(error) => Some(End::Failed { error, is_handshaking: self.connection.is_handshaking() }),
            };
            self.has_ended = end.is_some();
        }
        // The next step of the handshake, or an alert. A broken socket shows in the next read.
        _ = self.flush(socket);
        (len, end)
    }

    /// Returns the length of the plaintext, and whether the client has closed the session.
    fn take_records(
        &mut self,
        socket: &Socket,
        ciphertext: &mut &[u8],
        room: &mut [u8],
    ) -> io::Result<(usize, bool)> {
        self.connection.read_tls(ciphertext)?;
        let processed = self.connection.process_new_packets();
        let processed = processed.and_then(|state| self.verify_with_remaining().map(|()| state));
        let state = processed.inspect_err(|error| refusals::log(error, socket)).map_err(io::Error::other)?;
        let plaintext = &mut room[..state.plaintext_bytes_to_read()];
        self.connection.reader().read_exact(plaintext)?;
        Ok((plaintext.len(), state.peer_has_closed()))
    }

    /// Appends the records of `plaintext` for the driver to send, and returns how much of it they hold.
    /// `None` if something else must be sent first, which `write` does.
    pub fn encrypt(&mut self, plaintext: &[u8], ciphertext: &mut Vec<u8>) -> Option<usize> {
        if self.unreported > 0 || self.wants_write() {
            return None;
        }
        let len = self.connection.writer().write(plaintext).ok()?;
        while self.connection.wants_write() {
            self.connection.write_tls(ciphertext).expect("a vector takes all");
        }
        Some(len)
    }

    /// Takes back what the socket refused of the records for `plaintext_len` bytes. Those bytes count as
    /// not sent, and must be offered to `write`.
    pub fn keep_unsent(&mut self, ciphertext: &[u8], plaintext_len: usize) {
        (self.unsent, self.unreported) = (ciphertext.into(), plaintext_len);
    }

    /// False if the socket is full. A failure shuts the socket down.
    pub fn flush(&mut self, mut socket: &Socket) -> io::Result<bool> {
        while self.wants_write() {
            let result = match self.unsent.is_empty() {
                true => self.connection.write_tls(&mut socket).map(drop),
                false => socket.write(&self.unsent).map(|len| self.unsent = self.unsent[len..].into()),
            };
            match result {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // Also for what no reply is behind, such as the handshake: the client must not wait for it.
                result => result.inspect_err(|_| _ = socket.shutdown(Shutdown::Both))?,
            }
        }
        Ok(true)
    }

    /// After a short result, the next call must offer the rest again.
    pub fn write(&mut self, socket: &Socket, mut chunks: &mut [IoSlice]) -> io::Result<usize> {
        let mut sent = 0;
        while self.flush(socket)? {
            IoSlice::advance_slices(&mut chunks, self.unreported);
            sent += self.unreported;
            self.unreported = self.connection.writer().write_vectored(chunks)?;
            if self.unreported == 0 {
                break;
            }
        }
        Ok(sent)
    }

    pub fn close(&mut self, socket: &Socket) {
        self.connection.send_close_notify();
        _ = self.flush(socket);
    }
}
