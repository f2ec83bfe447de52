//! The sockets of a shard's connections: opening, reading, writing and closing them.

use std::os::fd::AsRawFd;

use mio::unix::SourceFd;
use mio::{Interest, Token};
use socket2::Socket;

use super::{Input, READ_BUFFER_BYTES, Worker};
use crate::base::counters::Event;
use crate::config::Security;
use crate::runtime::datagrams::{DATAGRAM_BYTES_MAX, Exchange};
use crate::runtime::readiness::{Polled, Reading};
use crate::runtime::tls::Tls;
use crate::shard::{Arrival, ConnectionId, Endpoint};
use crate::sys::ring::{BUFFERS, Tag};

const DATAGRAMS_PER_TURN_MAX: usize = 64;

pub struct Link {
    /// Ids and descriptors are used again; this tells a late completion from a current one.
    tag: Tag,
    pub way: Way,
}

pub enum Way {
    Ring { socket: Socket, is_receiving: bool, is_polling: bool },
    Polled { socket: Socket, state: Polled },
    Datagram(Box<Exchange>),
}

#[inline]
pub fn untag(links: &mut [Option<Link>], tag: Tag) -> Option<(ConnectionId, &mut Way)> {
    let id = tag as u32 as ConnectionId;
    links[id].as_mut().filter(|link| link.tag == tag).map(|link| (id, &mut link.way))
}

impl Worker {
    fn link(&mut self, id: ConnectionId, way: Way) {
        self.links_opened = (self.links_opened + 1) % (1 << 24);
        if self.links.len() <= id {
            self.links.resize_with(id + 1, || None);
        }
        self.links[id] = Some(Link { tag: u64::from(self.links_opened) << 32 | id as u64, way });
    }

    pub(super) fn adopt(&mut self, Arrival { socket, listener, peer }: Arrival) {
        let (socket, door) = (Socket::from(socket), self.team.doors[listener]);
        log::trace!("connection {} opened", socket.as_raw_fd());
        let id = self
            .shard
            .open(Endpoint { descriptor: socket.as_raw_fd(), listener: Some(listener), peer }, door.protocol);
        if door.security == Security::Plain && self.ring.is_some() {
            self.to_arm.push_back(id);
            return self.link(id, Way::Ring { socket, is_receiving: false, is_polling: false });
        }
        let tls = (door.security != Security::Plain).then(|| {
            let certificates = self.team.system.certificates.as_ref().expect("TLS listeners need -Z");
            Tls::new(certificates.server_config(door.security)).map_err(std::io::Error::other)
        });
        match tls.transpose().and_then(|tls| Polled::new(&socket, tls, Token(id), self.poll.registry())) {
            Ok(state) => self.link(id, Way::Polled { socket, state }),
            Err(error) => {
                log::warn!("cannot serve a new connection: {error}");
                self.shard.forget(id);
                self.team.shared.connection_closed(self.number);
            }
        }
    }

    pub(super) fn close(&mut self, id: ConnectionId) {
        let Link { tag, way } = self.links[id].take().expect("a connection closes once");
        self.shard.forget(id);
        if let Way::Ring { socket, .. } | Way::Polled { socket, .. } = &way {
            log::trace!("connection {} closed", socket.as_raw_fd());
            self.team.shared.connection_closed(self.number);
        }
        match way {
            Way::Ring { socket, is_receiving, is_polling } => {
                if is_polling {
                    _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
                }
                self.ring.as_mut().expect("it was linked to one").close(socket.into(), tag, is_receiving);
            }
            Way::Polled { socket, mut state } => state.say_goodbye(&socket),
            Way::Datagram(exchange) => self.datagrams.finish(*exchange),
        }
    }

    pub(super) fn resume_reading(&mut self, id: ConnectionId) {
        match self.links[id].as_ref().map(|link| &link.way) {
            Some(Way::Ring { .. }) => self.to_arm.push_back(id),
            Some(Way::Polled { .. }) => self.to_read.push_back(id),
            _ => {}
        }
    }

    pub(super) fn await_room(&mut self, id: ConnectionId) {
        match &mut self.links[id] {
            // Not the ring's poll, which ends at once and every time if the client has half-closed.
            Some(Link { way: Way::Ring { socket, is_polling: is_polling @ false, .. }, .. }) => {
                let mut source = SourceFd(&socket.as_raw_fd());
                match self.poll.registry().register(&mut source, Token(id), Interest::WRITABLE) {
                    Ok(()) => *is_polling = true,
                    Err(_) => self.shard.writable(id),
                }
            }
            Some(Link { way: Way::Polled { socket, state }, .. }) => {
                state.await_room(true, socket, self.poll.registry())
            }
            _ => {}
        }
    }

    /// Starts only as many receives as there are buffers, or a crowd would run out again at once.
    pub(super) fn arm_receives(&mut self) {
        let Some(ring) = self.ring.as_mut().filter(|_| self.deadline.is_none()) else { return };
        for id in self.to_arm.drain(..self.to_arm.len().min(BUFFERS / 2)) {
            if let Some(Link { tag, way: Way::Ring { socket, is_receiving: is_receiving @ false, .. } }) =
                &mut self.links[id]
                && let appetite @ 1.. = self.shard.appetite(id)
            {
                *is_receiving = true;
                ring.receive(socket.as_raw_fd(), *tag, appetite);
            }
        }
    }

    /// Reads once from each socket that is ready, for as long as the buffer has room.
    pub(super) fn read_ready_sockets(&mut self) {
        let mut used = 0;
        let has_room = |used: usize| used + DATAGRAM_BYTES_MAX <= READ_BUFFER_BYTES;
        for _ in 0..DATAGRAMS_PER_TURN_MAX {
            if !self.datagrams.can_receive() || !has_room(2 * used) {
                break;
            }
            if let Some((exchange, request)) =
                self.datagrams.receive(&mut self.read_buffer.bytes_mut()[used..])
            {
                let id = self.shard.open(Endpoint::default(), self.team.shared.config.protocol);
                self.link(id, Way::Datagram(Box::new(exchange)));
                let request = used + request.start..used + request.end;
                used = request.end;
                self.inputs.extend([(id, Input::Read(request)), (id, Input::Read(0..0))]);
            }
        }
        for _ in 0..self.to_read.len() {
            let Some(id) = self.to_read.pop_front_if(|_| has_room(used)) else { return };
            let Some(Link { way: Way::Polled { socket, state }, .. }) = &mut self.links[id] else { continue };
            let appetite = if state.is_readable { self.shard.appetite(id) } else { 0 };
            if appetite == 0 {
                continue;
            }
            let buffer = &mut self.read_buffer.bytes_mut()[used..READ_BUFFER_BYTES.min(used + appetite)];
            match state.read(socket, buffer, self.poll.registry()) {
                Reading::Data(len) => {
                    self.inputs.push((id, Input::Read(used..used + len)));
                    used += len;
                }
                Reading::Nothing => {}
                Reading::Ended { in_handshake } => {
                    self.inputs.push((id, Input::Read(0..0)));
                    if in_handshake {
                        self.shard.count(Event::HandshakeFailed);
                    }
                }
            }
            if state.is_readable {
                self.to_read.push_back(id);
            }
        }
    }

    /// Sends the transmits that do not go through the ring. True if there are others.
    pub(super) fn write_polled_transmits(&mut self) -> bool {
        let (output, mut has_others) = (self.shard.output(), false);
        for (number, transmit) in output.transmits().iter().enumerate() {
            let accepted =
                match &mut self.links[transmit.connection].as_mut().expect("a busy connection is open").way {
                    Way::Ring { .. } => {
                        has_others = true;
                        continue;
                    }
                    Way::Polled { socket, state } => {
                        state.write(socket, output.contiguous(transmit), output.chunks(transmit))
                    }
                    Way::Datagram(exchange) => self
                        .datagrams
                        .gather(exchange, transmit.len, output.chunks(transmit))
                        .then_some(transmit.len),
                };
            self.accepted.push((number, accepted));
        }
        has_others
    }
}
