//! The connections that go through a shard's io_uring.

use std::collections::VecDeque;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};

use mio::Interest;
use socket2::Socket;

use super::driver::Waker;
use super::inputs::Inputs;
use super::poller::{Poller, Source};
use super::table::Table;
use crate::shard::{ConnectionId, Output, Shard};
use crate::sys::ring::{BUFFERS, Completion, Filled, Ring, Tag};

const POLLER_TAG: Tag = u32::MAX as Tag;

struct Stream {
    socket: Socket,
    /// Ids and descriptors are used again; this tells a late completion from a current one.
    tag: Tag,
    is_receiving: bool,
    awaits_room: bool,
}

pub struct RingStreams {
    ring: Ring,
    poller_descriptor: RawFd,
    completions: Vec<Completion>,
    streams: Table<Stream>,
    opened: u32,
    /// Connections whose receive is to be started.
    to_arm: VecDeque<ConnectionId>,
}

impl RingStreams {
    /// Also returns how many bytes of `output` the kernel has registered.
    pub fn new(mut ring: Ring, output: &Output, poller: &Poller) -> (Self, usize) {
        let (memory, len) = output.memory_to_register();
        let registered_bytes = ring.register(memory, len);
        let poller_descriptor = poller.as_raw_fd();
        ring.poll(poller_descriptor, POLLER_TAG, libc::POLLIN);
        let (completions, streams, to_arm) = Default::default();
        (Self { ring, poller_descriptor, completions, streams, opened: 0, to_arm }, registered_bytes)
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

    pub fn open(&mut self, id: ConnectionId, socket: Socket) {
        self.opened = (self.opened + 1) % (1 << 24);
        let tag = u64::from(self.opened) << 32 | id as u64;
        self.streams.insert(id, Stream { socket, tag, is_receiving: false, awaits_room: false });
        self.to_arm.push_back(id);
    }

    pub fn close(&mut self, id: ConnectionId, poller: &Poller) {
        let Stream { socket, tag, is_receiving, awaits_room } =
            self.streams.remove(id).expect("a connection closes once");
        if awaits_room {
            poller.deregister(&socket);
        }
        self.ring.close(socket.into(), tag, is_receiving);
    }

    pub fn cancel_receive(&mut self, id: ConnectionId) {
        if let Some(stream) = self.streams.get(id).filter(|stream| stream.is_receiving) {
            self.ring.cancel_receive(stream.tag);
        }
    }

    pub fn is_receiving(&self, id: ConnectionId) -> bool {
        self.streams.get(id).is_some_and(|stream| stream.is_receiving)
    }

    /// `None` if the ring may still take some of its input.
    pub fn detach(&mut self, id: ConnectionId) -> Option<Socket> {
        (!self.is_receiving(id)).then(|| self.streams.remove(id))?.map(|stream| stream.socket)
    }

    pub fn resume_reading(&mut self, id: ConnectionId) {
        self.to_arm.push_back(id);
    }

    #[inline]
    pub fn has_receives_to_start(&self) -> bool {
        !self.to_arm.is_empty()
    }

    /// Starts only as many as there are buffers, or a crowd would run out again at once.
    #[inline]
    pub fn start_receives(&mut self, shard: &mut Shard) {
        for id in self.to_arm.drain(..self.to_arm.len().min(BUFFERS / 2)) {
            if let Some(stream) = self.streams.get_mut(id).filter(|stream| !stream.is_receiving)
                && let bytes_max @ 1.. = shard.read_limit(id)
            {
                stream.is_receiving = true;
                self.ring.receive(stream.socket.as_raw_fd(), stream.tag, bytes_max);
            }
        }
    }

    /// Asks epoll, because the ring's poll ends at once and every time if the client has half-closed.
    pub fn await_room(&mut self, id: ConnectionId, poller: &Poller) -> io::Result<()> {
        if let Some(stream) = self.streams.get_mut(id).filter(|stream| !stream.awaits_room) {
            poller.register(&stream.socket, Source::Connection(id), Interest::WRITABLE)?;
            stream.awaits_room = true;
        }
        Ok(())
    }

    pub fn note_room(&mut self, id: ConnectionId, poller: &Poller) {
        if let Some(stream) = self.streams.get_mut(id) {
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

    /// Sends what `output` has for its connections, or else waits, and collects what has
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
        let exchanged = self.ring.exchange(
            |sends| {
                let Some(output) = output else { return };
                for (number, transmit) in output.transmits().iter().enumerate() {
                    if let Some(Stream { socket, .. }) = self.streams.get(transmit.connection) {
                        match output.contiguous(transmit) {
                            Some(bytes) => sends.send(socket.as_raw_fd(), number, bytes),
                            None => sends.send_chunks(socket.as_raw_fd(), number, output.chunks(transmit)),
                        }
                    }
                }
            },
            wait_micros,
            &mut self.completions,
        );
        exchanged.expect("io_uring_enter");

        let mut has_events = false;
        for completion in self.completions.drain(..) {
            match completion {
                Completion::Sent { number, accepted } => {
                    // The client would wait for the lost replies, or take later ones for them.
                    if accepted.is_none()
                        && let Some(output) = output
                        && let Some(stream) = self.streams.get(output.transmits()[number].connection)
                    {
                        _ = stream.socket.shutdown(Shutdown::Both);
                    }
                    sent.push((number, accepted));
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
fn find(streams: &mut Table<Stream>, tag: Tag) -> Option<(ConnectionId, &mut Stream)> {
    let id = tag as u32 as ConnectionId;
    streams.get_mut(id).filter(|stream| stream.tag == tag).map(|stream| (id, stream))
}
