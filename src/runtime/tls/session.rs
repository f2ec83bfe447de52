//! A TLS session over a non-blocking socket.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::Shutdown;
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection};
use socket2::Socket;

use super::refusals;

pub struct Session {
    connection: ServerConnection,
    /// Bytes that are encrypted but not sent. They are reported as sent only when they are, so that
    /// the connection neither closes nor goes on before then.
    unreported: usize,
}

impl Session {
    pub fn new(config: Arc<ServerConfig>) -> Result<Self, rustls::Error> {
        Ok(Self { connection: ServerConnection::new(config)?, unreported: 0 })
    }

    pub fn is_handshaking(&self) -> bool {
        self.connection.is_handshaking()
    }

    pub fn wants_write(&self) -> bool {
        self.connection.wants_write()
    }

    /// As a socket's `read`, but a short result does not mean that the socket is drained.
    pub fn read(&mut self, mut socket: &Socket, buffer: &mut [u8]) -> io::Result<usize> {
        // Bounded, so that records without data cannot keep the shard here.
        for _ in 0..16 {
            match self.connection.reader().read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            self.connection.read_tls(&mut socket)?;
            let processed =
                self.connection.process_new_packets().inspect_err(|error| refusals::log(error, socket));
            // The next step of the handshake, or an alert. A broken socket shows in the next read.
            _ = self.flush(socket);
            processed.map_err(io::Error::other)?;
        }
        Err(ErrorKind::Interrupted.into())
    }

    /// False if the socket is full. A failure shuts the socket down.
    pub fn flush(&mut self, mut socket: &Socket) -> io::Result<bool> {
        while self.connection.wants_write() {
            match self.connection.write_tls(&mut socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                // Also for what no reply is behind, such as the handshake: the client must not wait for it.
                result => _ = result.inspect_err(|_| _ = socket.shutdown(Shutdown::Both))?,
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
