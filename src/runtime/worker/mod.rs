//! The loop that drives a shard: send and wait, gather input, run a turn.
//!
//! With a ring, plain connections go through it, and it watches the epoll instance that has the
//! rest: listeners, UDP, TLS and the wait for a full socket. Without one, epoll has everything.

mod links;

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use self::links::{Link, Way, untag};
use super::acceptor::Acceptor;
use super::clock::Clock;
use super::datagrams::Datagrams;
use super::launch::{Orders, Team};
use crate::base::operation::Now;
use crate::shard::{ConnectionId, Message, Notice, Shard};
use crate::sys::mapping::Mapping;
use crate::sys::ring::{CHUNKS_MAX, Completion, Filled, Ring, Tag};

/// Connections have the tokens below these.
pub const WAKER: Token = Token(usize::MAX);
const FIRST_LISTENER: usize = 1 << 40;
const FIRST_DATAGRAM_SOCKET: usize = 2 << 40;
const EPOLL_TAG: Tag = u32::MAX as Tag;

const EVENTS_MAX: usize = 128;
const READ_BUFFER_BYTES: usize = 384 << 10;
/// How long a stopping shard goes on with the requests that have been received.
const DRAIN_MICROS: u64 = 1_000_000;

enum Input {
    Provided(Filled),
    /// In `read_buffer`. An empty range is the end of the stream.
    Read(Range<usize>),
}

pub struct Worker {
    number: usize,
    shard: Shard,
    team: Arc<Team>,
    clock: Clock,
    now: Now,
    /// When input or output last happened, for `--spin`.
    last_active: u64,
    /// Set once the server is stopping.
    deadline: Option<u64>,

    ring: Option<Ring>,
    completions: Vec<Completion>,
    poll: Poll,
    events: Events,
    read_buffer: Mapping,
    acceptor: Acceptor,
    datagrams: Datagrams,

    /// By connection.
    links: Vec<Option<Link>>,
    links_opened: u32,
    /// Connections whose receive is to be started, and those that epoll has found readable.
    to_arm: VecDeque<ConnectionId>,
    to_read: VecDeque<ConnectionId>,
    inputs: Vec<(ConnectionId, Input)>,
    /// By transmit, once known: how much its socket took.
    accepted: Vec<(usize, Option<usize>)>,
    notices: Vec<Notice>,
}

impl Worker {
    pub fn new(
        number: usize,
        shard: Shard,
        poll: Poll,
        mut ring: Option<Ring>,
        mut clock: Clock,
        orders: Orders,
    ) -> Self {
        let Orders { team, listeners, datagram_sockets } = orders;
        let streams = listeners.iter().map(|listener| listener.socket.as_raw_fd()).zip(FIRST_LISTENER..);
        for (socket, token) in
            streams.chain(datagram_sockets.iter().map(AsRawFd::as_raw_fd).zip(FIRST_DATAGRAM_SOCKET..))
        {
            poll.registry()
                .register(&mut SourceFd(&socket), Token(token), Interest::READABLE)
                .expect("watching a listener");
        }
        if let Some(ring) = &mut ring {
            let (memory, len) = shard.output().memory_to_register();
            team.system.registered_bytes.fetch_add(ring.register(memory, len), Relaxed);
            ring.poll(poll.as_raw_fd(), EPOLL_TAG, libc::POLLIN);
        }
        Self {
            number,
            shard,
            now: clock.now(),
            clock,
            last_active: 0,
            deadline: None,
            ring,
            completions: Vec::new(),
            poll,
            events: Events::with_capacity(EVENTS_MAX),
            read_buffer: Mapping::new(READ_BUFFER_BYTES),
            acceptor: Acceptor::new(listeners),
            datagrams: Datagrams::new(datagram_sockets, team.shared.config.item_bytes_max),
            team,
            links: Vec::new(),
            links_opened: 0,
            to_arm: VecDeque::new(),
            to_read: VecDeque::new(),
            inputs: Vec::new(),
            accepted: Vec::new(),
            notices: Vec::new(),
        }
    }

    /// Returns the shard once the server is stopping, with every socket closed.
    pub fn serve(mut self) -> Shard {
        while !self.team.is_stopping.load(Relaxed) {
            self.turn();
        }
        self.acceptor = Acceptor::default();
        let deadline = *self.deadline.insert(self.now.micros + DRAIN_MICROS);
        while !self.shard.is_drained() && self.now.micros < deadline {
            self.turn();
        }
        // Other shards may still have requests for this one.
        self.team.drained_shards.fetch_add(1, Relaxed);
        while self.team.drained_shards.load(Relaxed) < self.team.bells.len() && self.now.micros < deadline {
            self.turn();
        }
        self.exchange();
        self.shard
    }

    fn turn(&mut self) {
        self.exchange();
        if self.deadline.is_none() {
            self.read_ready_sockets();
        }
        self.read_clock();
        self.report_sends();
        if self.acceptor.due_in_micros(self.now.micros) == Some(0) {
            self.accept();
        }

        let (ring, read_buffer) = (self.ring.as_ref(), self.read_buffer.bytes());
        let inputs = self.inputs.iter().filter(|_| self.deadline.is_none());
        self.shard.turn(inputs.map(|(id, input)| match input {
            Input::Provided(data) => (*id, ring.expect("only a ring provides buffers").bytes(data)),
            Input::Read(range) => (*id, &read_buffer[range.clone()]),
        }));
        if !self.inputs.is_empty() || !self.shard.output().transmits().is_empty() {
            self.last_active = self.now.micros;
        }
        for (_, input) in self.inputs.drain(..) {
            if let (Input::Provided(data), Some(ring)) = (input, &mut self.ring) {
                ring.give_back(data);
            }
        }
        self.act_on_notices();
    }

    fn read_clock(&mut self) {
        self.now = self.clock.now();
        self.shard.set_time(self.now);
    }

    /// Sends the last turn's replies, waits if there is nothing to do, and notes what has happened.
    fn exchange(&mut self) {
        let has_ring_sends = self.write_polled_transmits();
        if !has_ring_sends && !self.accepted.is_empty() {
            self.read_clock();
            self.report_sends();
            self.act_on_notices();
        }
        self.arm_receives();
        let wait_micros = if has_ring_sends { None } else { self.wait_micros() };
        let Some(ring) = &mut self.ring else { return self.poll_events(wait_micros.unwrap_or(0)) };

        let (output, links) = (self.shard.output(), &self.links);
        let mut completions = mem::take(&mut self.completions);
        let exchanged = ring.exchange(
            |sends| {
                for (number, transmit) in output.transmits().iter().enumerate().filter(|_| has_ring_sends) {
                    if let Some(Link { way: Way::Ring { socket, .. }, .. }) = &links[transmit.connection] {
                        match output.contiguous(transmit) {
                            Some(bytes) => sends.send(socket.as_raw_fd(), number, bytes),
                            None => sends.send_chunks(socket.as_raw_fd(), number, output.chunks(transmit)),
                        }
                    }
                }
            },
            wait_micros,
            &mut completions,
        );
        exchanged.expect("io_uring_enter");
        completions.drain(..).for_each(|completion| self.complete(completion));
        self.completions = completions;
    }

    /// `None` if there is something to do.
    fn wait_micros(&self) -> Option<u64> {
        let is_serving = self.deadline.is_none();
        let has_input = !self.to_arm.is_empty() || !self.to_read.is_empty() || self.datagrams.can_receive();
        let is_spinning =
            self.now.micros < self.last_active + self.team.shared.config.spin.as_micros() as u64;
        let until_accept = self.acceptor.due_in_micros(self.now.micros).unwrap_or(u64::MAX);
        if has_input && is_serving || is_spinning || until_accept == 0 {
            return None;
        }
        let until_tick = if is_serving { self.clock.micros_to_next_second(self.now) } else { 1_000 };
        Some(self.shard.sleep()?.min(until_accept).min(until_tick))
    }

    #[inline]
    fn complete(&mut self, completion: Completion) {
        match completion {
            Completion::Sent { number, accepted } => self.accepted.push((number, accepted)),
            Completion::Received { tag, data, goes_on } => match untag(&mut self.links, tag) {
                Some((id, Way::Ring { is_receiving, .. })) => {
                    self.inputs.push((id, Input::Provided(data)));
                    if !goes_on {
                        *is_receiving = false;
                        self.to_arm.push_back(id);
                    }
                }
                _ => self.ring.as_mut().expect("a completion came from it").give_back(data),
            },
            Completion::Interrupted(tag) | Completion::Ended(tag) => {
                if let Some((id, Way::Ring { is_receiving, .. })) = untag(&mut self.links, tag) {
                    *is_receiving = false;
                    match completion {
                        Completion::Ended(_) => self.inputs.push((id, Input::Read(0..0))),
                        _ => self.to_arm.push_back(id),
                    }
                }
            }
            Completion::Ready(_) => {
                self.poll_events(0);
                self.ring.as_mut().expect("a completion came from it").poll(
                    self.poll.as_raw_fd(),
                    EPOLL_TAG,
                    libc::POLLIN,
                );
            }
            Completion::WakeFailed(shard) => self.team.bells[shard].ring_slowly(),
        }
    }

    fn poll_events(&mut self, wait_micros: u64) {
        if let Err(error) = self.poll.poll(&mut self.events, Some(Duration::from_micros(wait_micros))) {
            assert_eq!(error.kind(), std::io::ErrorKind::Interrupted, "epoll_wait: {error}");
        }
        for event in &self.events {
            match event.token() {
                WAKER => {}
                Token(token @ FIRST_DATAGRAM_SOCKET..) => {
                    self.datagrams.note_ready(token - FIRST_DATAGRAM_SOCKET)
                }
                Token(token @ FIRST_LISTENER..) => self.acceptor.note_ready(token - FIRST_LISTENER),
                Token(id) => {
                    let (socket, state) = match self.links[id].as_mut().map(|link| &mut link.way) {
                        Some(Way::Polled { socket, state }) => (socket, state),
                        Some(Way::Ring { socket, is_polling, .. }) => {
                            _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
                            *is_polling = false;
                            self.shard.writable(id);
                            continue;
                        }
                        _ => continue,
                    };
                    let was_readable = state.is_readable;
                    if state.note(event, socket, self.poll.registry()) {
                        self.shard.writable(id);
                    }
                    if state.is_readable && !was_readable {
                        self.to_read.push_back(id);
                    }
                }
            }
        }
    }

    fn report_sends(&mut self) {
        for index in 0..self.accepted.len() {
            let (number, accepted) = self.accepted[index];
            if self.shard.sent(number, accepted) {
                let (output, transmit) = (self.shard.output(), &self.shard.output().transmits()[number]);
                let (id, offered) =
                    (transmit.connection, output.chunks(transmit).take(CHUNKS_MAX).map(<[u8]>::len).sum());
                // A socket that took all it was offered is not full, and may never say that it has room.
                if accepted == Some(offered) { self.shard.writable(id) } else { self.await_room(id) }
            }
        }
        self.accepted.clear();
    }

    fn accept(&mut self) {
        let mut arrivals = Vec::new();
        self.acceptor.accept(&self.team.shared, &mut self.shard, self.now.micros, &mut arrivals);
        for (shard, arrival) in arrivals {
            if shard == self.number {
                self.adopt(arrival)
            } else {
                self.shard.send(shard, Message::Adopt(arrival))
            }
        }
    }

    fn act_on_notices(&mut self) {
        let mut notices = mem::take(&mut self.notices);
        self.shard.swap_notices(&mut notices);
        for notice in notices.drain(..) {
            match notice {
                Notice::Wake(shard) => match (&mut self.ring, &self.team.bells[shard].ring) {
                    (Some(ring), Some(theirs)) => ring.wake(theirs.as_raw_fd(), shard),
                    _ => self.team.bells[shard].ring_slowly(),
                },
                Notice::Read(id) => self.resume_reading(id),
                Notice::Close(id) => self.close(id),
                Notice::Adopt(arrival) => self.adopt(arrival),
            }
        }
        self.notices = notices;
    }
}
