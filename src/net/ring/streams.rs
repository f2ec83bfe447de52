//! The connections that go through a shard's io_uring.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};

use mio::Interest;
use socket2::Socket;

use super::tls::{Received, RingTls, TlsContent};
use crate::net::by_connection::ByConnection;
use crate::net::direct_reads::DirectReads;
use crate::net::driver::Waker;
use crate::net::inputs::Inputs;
use crate::net::low_water::LowWaterMarks;
use crate::net::poller::{EventSource, Poller};
use crate::shard::{BULK_READ_BYTES, ConnectionId, Output, Shard};
use crate::sys::ring::{BUFFER_BYTES, BUFFERS, Completion, Filled, Ring, Tag};
use crate::tls::{RECORD_BYTES_MAX, Session};

const POLLER_TAG: Tag = u32::MAX as Tag;

struct RingStream {
    socket: Socket,
    /// Ids and descriptors are used again; this tells a late completion from a current one.
    tag: Tag,
    is_receiving: bool,
    /// It waits in `readable`.
    is_readable: bool,
    awaits_room: bool,
}

pub struct RingStreams {
    ring: Ring,
    poller_descriptor: RawFd,
    completions: Vec<Completion>,
    streams: ByConnection<RingStream>,
    tls: RingTls,
    marks: LowWaterMarks,
    opened: u32,
    /// Connections whose receive is to be started.
    to_arm: VecDeque<ConnectionId>,
    /// Connections that send so much at once that one large read beats many of the ring's buffers.
    readable: VecDeque<ConnectionId>,
}

impl RingStreams {
    /// Also returns how many bytes of `output` the kernel has registered.
    pub fn new(mut ring: Ring, output: &Output, poller: &Poller) -> (Self, usize) {
        let (memory, len) = output.memory_to_register();
        let registered_bytes = ring.register(memory, len);
        let poller_descriptor = poller.as_raw_fd();
        ring.poll(poller_descriptor, POLLER_TAG, libc::POLLIN);
        let (completions, streams, tls, marks, to_arm, readable) = Default::default();
        (
            Self { ring, poller_descriptor, completions, streams, tls, marks, opened: 0, to_arm, readable },
            registered_bytes,
        )
    }

    pub fn ring(&self) -> &Ring {
        &self.ring
    }

    pub fn ring_mut(&mut self) -> &mut Ring {
        &mut self.ring
    }

    pub fn serves(&self, id: ConnectionId) -> bool {
        self.streams.get(id).is_some()
    }

    pub fn socket(&self, id: ConnectionId) -> Option<&Socket> {
        self.streams.get(id).map(|stream| &stream.socket)
    }

    pub fn session(&mut self, id: ConnectionId) -> Option<&mut Session> {
        self.tls.session(id)
    }

    pub fn open(&mut self, id: ConnectionId, socket: Socket, session: Option<Session>) {
        if let Some(session) = session {
            self.tls.open(id, session);
        }
        self.opened = (self.opened + 1) % (1 << 24);
        let tag = u64::from(self.opened) << 32 | id as u64;
        self.streams.insert(
            id,
            RingStream { socket, tag, is_receiving: false, is_readable: false, awaits_room: false },
        );
        self.to_arm.push_back(id);
    }

    pub fn close(&mut self, id: ConnectionId, poller: &Poller) {
        let RingStream { socket, tag, is_receiving, awaits_room, .. } =
            self.streams.remove(id).expect("a connection closes once");
        if awaits_room {
            poller.deregister(&socket);
        }
        self.marks.lower(id, &socket);
        self.tls.close(id, &socket);
        self.ring.close(socket.into(), tag, is_receiving);
    }

    /// False if it has none any more.
    pub fn cancel_receive(&mut self, id: ConnectionId) -> bool {
        let receiving = self.streams.get(id).filter(|stream| stream.is_receiving);
        receiving.map(|stream| self.ring.cancel_receive(stream.tag)).is_some()
    }

    fn is_receiving(&self, id: ConnectionId) -> bool {
        self.streams.get(id).is_some_and(|stream| stream.is_receiving)
    }

    /// `None` if the ring may still take some of its input.
    pub fn detach(&mut self, id: ConnectionId) -> Option<Socket> {
        let RingStream { socket, .. } = (!self.is_receiving(id)).then(|| self.streams.remove(id))??;
        self.marks.lower(id, &socket);
        Some(socket)
    }

    pub fn resume_reading(&mut self, id: ConnectionId) {
        self.to_arm.push_back(id);
    }

    #[inline]
    pub fn has_input_to_fetch(&self) -> bool {
        !self.to_arm.is_empty() || !self.readable.is_empty() || self.tls.has_received()
    }

    /// Starts only as many as there are buffers, or a crowd would run out again at once.
    #[inline]
    pub fn start_receives(&mut self, shard: &mut Shard, now_micros: u64) {
        self.marks.lower_overdue(now_micros, |id| self.streams.get(id).map(|stream| &stream.socket));
        let mut direct_reads = DirectReads::default();
        for _ in 0..BUFFERS / 2 {
            let Some(id) = self.to_arm.pop_front() else { return };
            let Some(stream) =
                self.streams.get_mut(id).filter(|stream| !stream.is_receiving && !stream.is_readable)
            else {
                continue;
            };
            let (mut bytes_max, mut coming) = (shard.read_limit(id), 0);
            if bytes_max == BULK_READ_BYTES && self.tls.serves(id) {
                bytes_max = 2 * BUFFER_BYTES;
            } else if bytes_max == BULK_READ_BYTES {
                self.marks.lower(id, &stream.socket);
                stream.is_receiving = true;
                self.ring.await_input(stream.socket.as_raw_fd(), stream.tag);
                continue;
            } else if shard.can_fill_upload(id) && !self.tls.serves(id) {
                if !direct_reads.is_full() {
                    direct_reads.read(id, &stream.socket, shard);
                }
                // Enough to learn that more has come.
                (bytes_max, coming) = (bytes_max.min(BUFFER_BYTES), shard.upload_unread_len(id));
            }
            let (has_mark, socket) = (self.marks.set(id, &stream.socket, coming), stream.socket.as_raw_fd());
            if bytes_max > 0 {
                stream.is_receiving = true;
                match has_mark {
                    true => self.ring.receive_when_readable(socket, stream.tag),
                    false => self.ring.receive(socket, stream.tag, bytes_max),
                }
            }
        }
    }

    /// Reads once from each socket that is `readable`, for as long as `inputs` has room.
    #[inline]
    pub fn read_bulk(&mut self, shard: &mut Shard, inputs: &mut Inputs) {
        let mut direct_reads = DirectReads::default();
        // TLS connections come next, and get a share.
        let room_min = BULK_READ_BYTES * (1 + usize::from(self.tls.has_received()));
        for _ in 0..self.readable.len() {
            let room = inputs.room();
            let Some(id) = self.readable.pop_front_if(|_| room.len() >= room_min) else { return };
            let Some(stream) = self.streams.get_mut(id).filter(|stream| stream.is_readable) else { continue };
            stream.is_readable = false;
            if shard.can_fill_upload(id) && !direct_reads.is_full() {
                direct_reads.read(id, &stream.socket, shard);
            }
            let bytes_max @ 1.. = shard.read_limit(id) else { continue };
            match stream.socket.read(&mut room[..bytes_max]) {
                Ok(len @ 1..) => inputs.push_read(id, 0..len),
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                _ => {
                    inputs.push_end(id);
                    continue;
                }
            }
            self.to_arm.push_back(id);
        }
    }

    /// Decrypts what TLS connections have received, for as long as `inputs` has room.
    #[inline]
    pub fn decrypt(&mut self, shard: &mut Shard, inputs: &mut Inputs, poller: &Poller) {
        while self.tls.has_received() && inputs.room().len() >= BUFFER_BYTES + RECORD_BYTES_MAX {
            let received = self.tls.pop_received().expect("checked above");
            self.decrypt_one(received, shard, inputs, poller);
        }
    }

    fn decrypt_one(&mut self, received: Received, shard: &mut Shard, inputs: &mut Inputs, poller: &Poller) {
        let Received { tag, content, goes_on } = received;
        if let Some((id, stream)) = find(&mut self.streams, tag) {
            stream.is_receiving = goes_on;
            if matches!(content, TlsContent::End) {
                return inputs.push_end(id);
            } else if !goes_on {
                self.to_arm.push_back(id);
            }
            if let (TlsContent::Records(data), Some(session)) = (&content, self.tls.session(id)) {
                let plaintext = session.decrypt(&stream.socket, self.ring.bytes(data), inputs.room());
                inputs.push_plaintext(id, plaintext, shard);
                if session.wants_write() && self.await_room(id, poller).is_err() {
                    inputs.push_end(id);
                }
            }
        }
        if let TlsContent::Records(data) = content {
            self.ring.give_back(data);
        }
    }

    /// Prepares the transmits of TLS connections for the ring, or sends them at once.
    fn encrypt(&mut self, output: &Output, sent: &mut Vec<(usize, Option<usize>)>) {
        for (number, transmit) in output.transmits().iter().enumerate() {
            if self.tls.serves(transmit.connection)
                && !self.tls.encrypt(output, number)
                && let Some(stream) = self.streams.get(transmit.connection)
            {
                sent.push((number, self.tls.write(&stream.socket, output, transmit)));
            }
        }
    }

    /// Asks epoll, because the ring's poll ends at once and every time if the client has half-closed.
    pub fn await_room(&mut self, id: ConnectionId, poller: &Poller) -> io::Result<()> {
        if let Some(stream) = self.streams.get_mut(id).filter(|stream| !stream.awaits_room) {
            poller.register(&stream.socket, EventSource::Connection(id), Interest::WRITABLE)?;
            stream.awaits_room = true;
        }
        Ok(())
    }

    pub fn note_room(&mut self, id: ConnectionId, poller: &Poller) {
        if let Some(stream) = self.streams.get_mut(id)
            && self.tls.session(id).is_none_or(|session| session.flush(&stream.socket).unwrap_or(true))
        {
            poller.deregister(&stream.socket);
            stream.awaits_room = false;
        }
    }

    #[inline]
    pub fn give_back(&mut self, data: Filled) {
        self.ring.give_back(data);
    }

    /// Takes effect in the next `exchange`.
    pub fn wake(&mut self, shard: usize, wakers: &[Waker]) {
        match wakers[shard].ring() {
            Some(theirs) => self.ring.wake(theirs, shard),
            None => wakers[shard].wake(),
        }
    }

    /// Sends what `output` has for its connections, waits if asked to, and collects what has
    /// completed. `sent` gets each transmit's number, and how much its socket took.
    ///
    /// Returns whether the poller has events.
    #[inline]
    pub fn exchange(
        &mut self,
        output: Option<&Output>,
        wait_micros: Option<u64>,
        wakers: &[Waker],
        inputs: &mut Inputs,
        sent: &mut Vec<(usize, Option<usize>)>,
    ) -> bool {
        self.tls.clear();
        if let Some(output) = output.filter(|_| !self.tls.is_empty()) {
            self.encrypt(output, sent);
        }
        let exchanged = self.ring.exchange(
            |sends| {
                let Some(output) = output else { return };
                for (number, transmit) in output.transmits().iter().enumerate() {
                    if let Some(RingStream { socket, .. }) = self.streams.get(transmit.connection)
                        && !self.tls.serves(transmit.connection)
                    {
                        match output.contiguous(transmit) {
                            Some(bytes) => sends.send(socket.as_raw_fd(), number, bytes),
                            None => sends.send_chunks(socket.as_raw_fd(), number, output.chunks(transmit)),
                        }
                    }
                }
                for (number, records) in self.tls.records() {
                    let stream = self.streams.get(output.transmits()[number].connection).expect("it is open");
                    sends.send(stream.socket.as_raw_fd(), number, records);
                }
            },
            // A send that was made outside the ring has to be reported first.
            wait_micros.filter(|_| sent.is_empty()),
            &mut self.completions,
        );
        exchanged.expect("io_uring_enter");

        let mut has_events = false;
        for completion in self.completions.drain(..) {
            match completion {
                Completion::Sent { number, accepted } => {
                    let id = output.expect("it had sends").transmits()[number].connection;
                    // The client would wait for the lost replies, or take later ones for them.
                    if accepted.is_none()
                        && let Some(stream) = self.streams.get(id)
                    {
                        _ = stream.socket.shutdown(Shutdown::Both);
                    }
                    let of_replies =
                        |len| if self.tls.serves(id) { self.tls.sent(id, number, len) } else { len };
                    sent.push((number, accepted.map(of_replies)));
                }
                // All that concerns a TLS connection's receive waits in one queue, and so stays in order.
                Completion::Received { tag, data, goes_on } if self.tls.serves(id_of(tag)) => {
                    self.tls.push_received(Received { tag, content: TlsContent::Records(data), goes_on });
                }
                Completion::Interrupted(tag) if self.tls.serves(id_of(tag)) => {
                    self.tls.push_received(Received { tag, content: TlsContent::Nothing, goes_on: false });
                }
                Completion::Ended(tag) if self.tls.serves(id_of(tag)) => {
                    self.tls.push_received(Received { tag, content: TlsContent::End, goes_on: false });
                }
                Completion::Received { tag, data, goes_on } => match find(&mut self.streams, tag) {
                    Some((id, stream)) => {
                        inputs.push_provided(id, data);
                        if !goes_on {
                            stream.is_receiving = false;
                            self.to_arm.push_back(id);
                        }
                    }
                    None => self.ring.give_back(data),
                },
                Completion::Interrupted(tag) | Completion::Ended(tag) => {
                    if let Some((id, stream)) = find(&mut self.streams, tag) {
                        stream.is_receiving = false;
                        match completion {
                            Completion::Ended(_) => inputs.push_end(id),
                            _ => self.to_arm.push_back(id),
                        }
                    }
                }
                Completion::Readable(tag) => {
                    if let Some((id, stream)) = find(&mut self.streams, tag) {
                        (stream.is_receiving, stream.is_readable) = (false, true);
                        self.readable.push_back(id);
                    }
                }
                Completion::Ready(_) => {
                    has_events = true;
                    self.ring.poll(self.poller_descriptor, POLLER_TAG, libc::POLLIN);
                }
                Completion::WakeFailed(shard) => wakers[shard].wake(),
            }
        }
        has_events
    }
}

#[inline]
fn id_of(tag: Tag) -> ConnectionId {
    tag as u32 as ConnectionId
}

#[inline]
fn find(streams: &mut ByConnection<RingStream>, tag: Tag) -> Option<(ConnectionId, &mut RingStream)> {
    let id = id_of(tag);
    streams.get_mut(id).filter(|stream| stream.tag == tag).map(|stream| (id, stream))
}
