//! UDP. Each request is a connection that ends after one input, and is answered when it closes.

use std::io::{ErrorKind, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;

use socket2::SockRef;

use crate::protocol::udp::{self, RequestId};

pub const DATAGRAM_BYTES_MAX: usize = 64 << 10;
const EXCHANGES_MAX: usize = 64;
/// A reply is gathered whole, because each of its datagrams says how many there are. All replies
/// together may hold this much more than the largest item.
const GATHERED_BYTES_SPARE: usize = 4 << 20;

pub struct Exchange {
    socket: usize,
    peer: SocketAddr,
    id: RequestId,
    /// `None` once it has grown too large.
    reply: Option<Vec<u8>>,
}

pub struct Datagrams {
    sockets: Vec<UdpSocket>,
    ready: Vec<usize>,
    exchanges: usize,
    gathered_bytes: usize,
    gathered_bytes_max: usize,
}

impl Datagrams {
    pub fn new(sockets: Vec<UdpSocket>, item_bytes_max: usize) -> Self {
        let gathered_bytes_max = udp::REPLY_BYTES_MAX.min(item_bytes_max + GATHERED_BYTES_SPARE);
        Self { sockets, ready: Vec::new(), exchanges: 0, gathered_bytes: 0, gathered_bytes_max }
    }

    pub fn note_ready(&mut self, socket: usize) {
        if !self.ready.contains(&socket) {
            self.ready.push(socket);
        }
    }

    #[inline]
    pub fn can_receive(&self) -> bool {
        !self.ready.is_empty() && self.exchanges < EXCHANGES_MAX
    }

    /// Reads one datagram, and returns its exchange and where in `buffer` its request lies.
    pub fn receive(&mut self, buffer: &mut [u8]) -> Option<(Exchange, Range<usize>)> {
        self.ready.rotate_left(1);
        let socket = *self.ready.last()?;
        let received = self.sockets[socket].recv_from(buffer);
        if received.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.ready.pop();
        }
        let (len, peer) = received.ok()?;
        let (id, payload) = udp::open(&buffer[..len])?;
        self.exchanges += 1;
        Some((Exchange { socket, peer, id, reply: Some(Vec::new()) }, len - payload.len()..len))
    }

    /// False if the reply has become too large.
    pub fn gather<'a>(
        &mut self,
        exchange: &mut Exchange,
        len: usize,
        chunks: impl Iterator<Item = &'a [u8]>,
    ) -> bool {
        if let Some(reply) = exchange.reply.take_if(|_| self.gathered_bytes + len > self.gathered_bytes_max) {
            self.gathered_bytes -= reply.len();
        }
        let Some(reply) = &mut exchange.reply else { return false };
        self.gathered_bytes += len;
        chunks.for_each(|chunk| reply.extend_from_slice(chunk));
        true
    }

    pub fn finish(&mut self, exchange: Exchange) {
        self.exchanges -= 1;
        self.gathered_bytes -= exchange.reply.as_ref().map_or(0, Vec::len);
        let reply = exchange.reply.as_deref().unwrap_or(b"SERVER_ERROR reply too large for UDP\r\n");
        let (socket, peer) = (SockRef::from(&self.sockets[exchange.socket]), exchange.peer.into());
        // With a datagram lost the rest is of no use, and UDP clients are ready for a loss.
        _ = udp::split(exchange.id, reply).try_for_each(|(frame, payload)| {
            socket.send_to_vectored(&[IoSlice::new(&frame), IoSlice::new(payload)], &peer).map(drop)
        });
    }
}
