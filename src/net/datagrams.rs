//! UDP. Each request is a connection that ends after one input, and is answered when it closes.

use std::io::{ErrorKind, IoSlice};
use std::net::{SocketAddr, UdpSocket};
use std::ops::Range;
use std::os::fd::AsRawFd;

use mio::Interest;
use socket2::SockRef;

use super::by_connection::ByConnection;
use super::inputs::{Inputs, READ_BUFFER_BYTES};
use super::poller::{EventSource, Poller};
use super::ring::SendResults;
use crate::config::{Config, Protocol};
use crate::observe::peer::Peer;
use crate::protocol::udp::{self, RequestId};
use crate::shard::{ConnectionId, Output, Shard, Transmit};

const DATAGRAM_BYTES_MAX: usize = 64 << 10;
const DATAGRAMS_PER_TURN_MAX: usize = 64;
/// Datagrams leave about half of the room for input to the streams.
const READ_ROOM_BYTES_MIN: usize = (READ_BUFFER_BYTES + DATAGRAM_BYTES_MAX) / 2;
const REQUESTS_MAX: usize = 64;
/// A reply is gathered whole, because each of its datagrams says how many there are. All replies
/// together may hold this much more than the largest item.
const GATHERED_BYTES_SPARE: usize = 4 << 20;

struct DatagramRequest {
    socket: usize,
    peer: SocketAddr,
    id: RequestId,
    /// `None` once it has grown too large.
    reply: Option<Vec<u8>>,
}

pub struct Datagrams {
    sockets: Vec<UdpSocket>,
    protocol: Protocol,
    /// Sockets that may have datagrams waiting.
    ready: Vec<usize>,
    requests: ByConnection<Box<DatagramRequest>>,
    gathered_bytes: usize,
    gathered_bytes_max: usize,
}

impl Datagrams {
    pub fn new(sockets: Vec<UdpSocket>, config: &Config, poller: &Poller) -> Self {
        for (number, socket) in sockets.iter().enumerate() {
            poller
                .register(socket, EventSource::DatagramSocket(number), Interest::READABLE)
                .expect("watching a socket");
        }
        Self {
            sockets,
            protocol: config.protocol,
            ready: Vec::new(),
            requests: ByConnection::default(),
            gathered_bytes: 0,
            gathered_bytes_max: udp::REPLY_BYTES_MAX.min(config.item_bytes_max + GATHERED_BYTES_SPARE),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.requests.len() == 0
    }

    pub fn serves(&self, id: ConnectionId) -> bool {
        self.requests.get(id).is_some()
    }

    pub fn note_ready(&mut self, socket: usize) {
        if !self.ready.contains(&socket) {
            self.ready.push(socket);
        }
    }

    #[inline]
    pub fn can_read(&self) -> bool {
        !self.ready.is_empty() && self.requests.len() < REQUESTS_MAX
    }

    /// Opens a connection for each request that is waiting, for as long as `inputs` has room.
    #[inline]
    pub fn read(&mut self, shard: &mut Shard, inputs: &mut Inputs) {
        for _ in 0..DATAGRAMS_PER_TURN_MAX {
            if !self.can_read() || inputs.room().len() < READ_ROOM_BYTES_MIN {
                return;
            }
            if let Some((request, payload)) = self.receive(inputs.room()) {
                let descriptor = self.sockets[request.socket].as_raw_fd();
                let id = shard.open(Peer::new(descriptor, None, Some(request.peer)), self.protocol);
                self.requests.insert(id, Box::new(request));
                inputs.push_read(id, payload, true);
            }
        }
    }

    /// Reads one datagram, and also returns where in `buffer` its payload lies.
    fn receive(&mut self, buffer: &mut [u8]) -> Option<(DatagramRequest, Range<usize>)> {
        self.ready.rotate_left(1);
        let socket = *self.ready.last()?;
        let received = self.sockets[socket].recv_from(buffer);
        if received.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            self.ready.pop();
        }
        let (len, peer) = received.ok()?;
        let (id, payload) = udp::open(&buffer[..len])?;
        Some((DatagramRequest { socket, peer, id, reply: Some(Vec::new()) }, len - payload.len()..len))
    }

    #[inline]
    pub fn write(&mut self, output: &Output, sent: &mut SendResults) {
        if self.is_empty() {
            return;
        }
        for (number, transmit) in output.transmits().iter().enumerate() {
            if self.serves(transmit.connection) {
                sent.push((number, self.gather(output, transmit)));
            }
        }
    }

    /// Adds to a reply, and returns how much it took: all, or `None` if the reply has become too large.
    fn gather(&mut self, output: &Output, transmit: &Transmit) -> Option<usize> {
        let reply = &mut self.requests.get_mut(transmit.connection)?.reply;
        if let Some(reply) = reply.take_if(|_| self.gathered_bytes + transmit.len > self.gathered_bytes_max) {
            self.gathered_bytes -= reply.len();
        }
        let reply = reply.as_mut()?;
        self.gathered_bytes += transmit.len;
        output.chunks(transmit).for_each(|chunk| reply.extend_from_slice(chunk));
        Some(transmit.len)
    }

    /// Sends the reply.
    pub fn close(&mut self, id: ConnectionId) {
        let request = self.requests.remove(id).expect("a connection closes once");
        self.gathered_bytes -= request.reply.as_ref().map_or(0, Vec::len);
        let reply = request.reply.as_deref().unwrap_or(b"SERVER_ERROR reply too large for UDP\r\n");
        let (socket, peer) = (SockRef::from(&self.sockets[request.socket]), request.peer.into());
        // With a datagram lost the rest is of no use, and UDP clients are ready for a loss.
        _ = udp::split(request.id, reply).try_for_each(|(frame, payload)| {
            socket.send_to_vectored(&[IoSlice::new(&frame), IoSlice::new(payload)], &peer).map(drop)
        });
    }
}
