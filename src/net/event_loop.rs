//! The loop of a shard's thread: send and wait, gather input, run a turn.
//!
//! A connection belongs to one of three transports: the ring's streams, epoll's, or datagrams.

use std::mem;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use socket2::Socket;

use super::acceptor::Acceptor;
use super::datagrams::Datagrams;
use super::driver::Driver;
use super::epoll::PolledStreams;
use super::flash_reads::FlashIo;
use super::group::{Phase, WorkerGroup};
use super::inputs::Inputs;
use super::listener::Listener;
use super::poller::{EventSource, Poller};
use super::probe;
use super::ring::RingStreams;
use super::unsent::{SEND_BYTES_MIN, UnsentReplies};
use crate::base::operation::Now;
use crate::config::Security;
use crate::host::clock::Clock;
use crate::observe::peer::CloseReason;
use crate::shard::{AcceptedSocket, ConnectionId, Endpoint, Message, Notice, Shard};
use crate::sys::ring::CHUNKS_MAX;
use crate::tls::AuthorityRemovals;
use crate::transfer::handover::DetachedSocket;

/// How long a stopping shard goes on with the requests that have been received.
const DRAIN_MICROS: u64 = 1_000_000;
/// How long it then lets followers take the last changes.
const FOLLOWERS_MICROS: u64 = 5_000_000;

/// A turn with few, small replies sends them and sleeps in one system call. A socket that refuses a part of
/// one does not end that sleep, so it lasts no longer than this.
const SLEEP_AFTER_SENDS_MICROS_MAX: u64 = 20_000;
/// With more time than this between requests, that limit would cost more wake-ups than the call saves.
const PAUSE_MICROS_MAX: u64 = SLEEP_AFTER_SENDS_MICROS_MAX / 4;

/// What one worker is to serve.
pub struct Assignment {
    pub context: Arc<WorkerGroup>,
    pub listeners: Vec<Listener>,
    pub datagram_sockets: Vec<UdpSocket>,
}

pub struct Worker {
    number: usize,
    shard: Shard,
    context: Arc<WorkerGroup>,
    clock: Clock,
    now: Now,
    /// When input or output last happened, for `--spin`.
    last_active_micros: u64,
    /// The time without either before that.
    last_pause_micros: u64,
    /// The server is stopping, so no more input is taken.
    is_draining: bool,
    /// Once the server stops, the connections whose input still counts: those of followers.
    kept: Option<Vec<ConnectionId>>,

    ring_streams: Option<RingStreams>,
    polled_streams: PolledStreams,
    datagrams: Datagrams,
    acceptor: Acceptor,
    flash_reads: Option<FlashIo>,
    unsent: UnsentReplies,
    poller: Poller,
    authority_removals: Option<AuthorityRemovals>,

    inputs: Inputs,
    /// The numbers of the transmits that have been tried, and how much each one's socket took.
    sent: Vec<(usize, Option<usize>)>,
    notices: Vec<Notice>,
}

impl Worker {
    pub fn new(
        number: usize,
        shard: Shard,
        driver: Driver,
        mut clock: Clock,
        assignment: Assignment,
    ) -> Self {
        let (Driver { poller, ring }, Assignment { context, listeners, datagram_sockets }) =
            (driver, assignment);
        let ring_streams = ring.map(|ring| {
            let (streams, registered_bytes) = RingStreams::new(ring, shard.output(), &poller);
            context.system().add_registered_bytes(registered_bytes);
            streams
        });
        Self {
            number,
            shard,
            now: clock.now(),
            clock,
            last_active_micros: 0,
            last_pause_micros: u64::MAX,
            is_draining: false,
            kept: None,
            ring_streams,
            polled_streams: PolledStreams::default(),
            datagrams: Datagrams::new(datagram_sockets, &context.shared().config, &poller),
            acceptor: Acceptor::new(listeners, &poller),
            flash_reads: context
                .flash()
                .map(|(files, readers)| FlashIo::new(number, files, readers.as_ref())),
            unsent: UnsentReplies::new(context.shared().shards()),
            poller,
            authority_removals: context.system().authority_removals(),
            context,
            inputs: Inputs::new(),
            sent: Vec::new(),
            notices: Vec::new(),
        }
    }

    /// Returns the shard once the server is stopping, with every socket closed, or nothing after a handover.
    pub fn serve(mut self) -> Option<Shard> {
        loop {
            match self.context.phase() {
                Phase::Serving => self.turn(),
                Phase::PreparingToFreeze => self.prepare_to_freeze(),
                Phase::Freezing => break self.freeze(),
                Phase::Stopping => return Some(self.drain()),
            }
        }
        None
    }

    /// Returns the deadline for what follows.
    fn stop_reading(&mut self) -> u64 {
        (self.acceptor, self.is_draining) = (Acceptor::default(), true);
        self.read_clock();
        self.now.micros + DRAIN_MICROS
    }

    fn turn_until(&mut self, deadline: u64, mut is_done: impl FnMut(&mut Self) -> bool) {
        while !is_done(self) && self.now.micros < deadline {
            self.turn();
        }
    }

    fn drain(mut self) -> Shard {
        let deadline = self.stop_reading();
        self.kept = Some(self.shard.followers());
        self.turn_until(deadline, |worker| worker.shard.is_drained());
        // Other shards may still have requests for this one.
        self.context.note_step_done();
        self.turn_until(deadline, |worker| worker.context.have_all_done(1));
        if self.context.shared().followers.count() > 0 {
            self.complete_followers();
        }
        self.send_and_wait();
        self.shard
    }

    /// Ends the service of clients on every shard, and then answers followers until they have all.
    #[cold]
    fn complete_followers(&mut self) {
        let (followers, deadline) = (self.shard.followers(), self.now.micros + FOLLOWERS_MICROS);
        let clients: Vec<_> = self.shard.connections().filter(|id| !followers.contains(id)).collect();
        clients.into_iter().for_each(|id| self.shard.close(id, CloseReason::Normal));
        self.turn_until(self.now.micros + DRAIN_MICROS, |worker| worker.shard.is_drained());
        self.context.note_step_done();
        self.turn_until(deadline, |worker| {
            let followers = &worker.context.shared().followers;
            if worker.is_draining && worker.context.have_all_done(2) {
                followers.close();
                worker.is_draining = false;
            }
            worker.kept = Some(worker.shard.followers());
            followers.have_all()
        });
        self.is_draining = true;
    }

    /// `None` for a datagram, and for a connection that has closed.
    fn security(&self, id: ConnectionId) -> Option<Security> {
        self.shard.peer(id).listener.map(|listener| self.context.listener_settings(listener).1)
    }

    fn has_tls(&self, id: ConnectionId) -> bool {
        self.security(id).is_some_and(|security| security != Security::Plain)
    }

    /// A TLS session cannot move, so its connection closes between two requests.
    #[cold]
    fn prepare_to_freeze(&mut self) {
        self.acceptor.hold_tls_back(true);
        let mut closing: Vec<_> = self.shard.connections().collect();
        while self.context.phase() == Phase::PreparingToFreeze {
            closing.retain(|&id| self.has_tls(id));
            closing.iter().for_each(|&id| self.shard.end_between_requests(id));
            self.act_on_notices();
            let has_tls = closing.iter().any(|&id| self.has_tls(id));
            self.context.set_can_freeze(self.number, !has_tls && !self.shard.has_long_replies());
            self.turn();
        }
        self.context.set_can_freeze(self.number, false);
        self.acceptor.hold_tls_back(false);
    }

    /// Ends the rounds that are under way, and leaves the connections with the context.
    #[cold]
    fn freeze(mut self) {
        let (deadline, mut deleted) = (self.stop_reading(), Vec::new());
        let mut receiving: Vec<_> = self.shard.connections().filter(|&id| !self.has_tls(id)).collect();
        // A datagram's request cannot move either.
        self.turn_until(deadline, |worker| worker.datagrams.is_empty());
        self.shard.freeze();
        self.turn_until(deadline, |worker| {
            // Again in each turn, because a cancel can miss a receive that is just completing.
            receiving.retain(|&id| worker.ring_streams.as_mut().is_some_and(|it| it.cancel_receive(id)));
            receiving.is_empty() && !worker.shard.has_parked_rounds()
        });
        self.context.note_step_done();
        let deadline = deadline + DRAIN_MICROS;
        self.turn_until(deadline, |worker| worker.context.have_all_done(1));

        // No request runs anywhere now, so a `delete_prefix` is as good as done.
        let mut is_at_rest = false;
        self.turn_until(deadline, |worker| {
            worker.shard.abandon_purges(&mut deleted);
            if !is_at_rest && worker.shard.is_at_rest() {
                is_at_rest = true;
                worker.context.note_step_done();
            }
            let has_mail = worker.context.shared().inbox(worker.number).has_mail();
            worker.context.have_all_done(2) && !has_mail
        });
        if !self.shard.output().transmits().is_empty() {
            self.send_and_wait();
            self.report_sends();
        }
        self.act_on_notices();
        let connections: Vec<_> = self.shard.connections().collect();
        let departures = connections.into_iter().filter_map(|id| self.detach(id)).collect();
        self.context.note_frozen(departures, deleted);
    }

    fn detach(&mut self, id: ConnectionId) -> Option<DetachedSocket> {
        self.security(id).filter(|&security| security == Security::Plain)?;
        let connection = self.shard.detach(id)?;
        self.unsent.forget(id, socket_of(&self.ring_streams, &self.polled_streams, id));
        let socket = match serving(&mut self.ring_streams, id) {
            Some(streams) => streams.detach(id),
            None => self.polled_streams.detach(id),
        };
        Some(DetachedSocket { socket: socket?.into(), connection })
    }

    fn turn(&mut self) {
        self.send_and_wait();
        if !self.is_draining {
            self.datagrams.read(&mut self.shard, &mut self.inputs);
            self.polled_streams.read(&mut self.shard, &mut self.inputs, &self.poller, self.now.micros);
            if let Some(streams) = &mut self.ring_streams {
                streams.read_bulk(&mut self.shard, &mut self.inputs);
                streams.decrypt(&mut self.shard, &mut self.inputs, &self.poller);
            }
        }
        self.read_clock();
        self.report_sends();
        if self.authority_removals.as_ref().is_some_and(AuthorityRemovals::has_news) {
            self.close_untrusted();
        }
        if self.acceptor.due_in_micros(self.now.micros) == Some(0) {
            self.accept();
        }

        if let Some(reads) = &mut self.flash_reads {
            reads.collect(&mut self.shard, self.ring_streams.as_mut().map(RingStreams::ring_mut));
        }
        let inputs = self.inputs.iter(self.ring_streams.as_ref().map(RingStreams::ring));
        self.shard.turn(inputs.filter(|(id, _)| self.kept.as_ref().is_none_or(|kept| kept.contains(id))));
        if !self.inputs.is_empty() || !self.shard.output().transmits().is_empty() {
            self.last_pause_micros =
                self.now.micros - mem::replace(&mut self.last_active_micros, self.now.micros);
        }
        for data in self.inputs.clear() {
            self.ring_streams.as_mut().expect("only a ring provides buffers").give_back(data);
        }
        self.act_on_notices();
    }

    /// Closes the connections whose certificates only a removed authority vouches for.
    #[cold]
    fn close_untrusted(&mut self) {
        let Some(authorities) = self.authority_removals.as_mut().and_then(AuthorityRemovals::take_remaining)
        else {
            return;
        };
        for id in self.shard.connections().collect::<Vec<_>>() {
            let session = match serving(&mut self.ring_streams, id) {
                Some(streams) => streams.session(id),
                None => self.polled_streams.get_mut(id).and_then(|stream| stream.session()),
            };
            if session.is_some_and(|session| !session.verify_again(&authorities)) {
                self.shard.close(id, CloseReason::Revoked);
            }
        }
    }

    fn probe(&mut self, id: ConnectionId) {
        if socket_of(&self.ring_streams, &self.polled_streams, id).is_some_and(probe::has_peer_gone) {
            self.shard.close(id, CloseReason::Normal);
        }
    }

    fn read_clock(&mut self) {
        self.now = self.clock.now();
        self.shard.set_time(self.now);
    }

    /// Sends the last turn's replies, waits if there is nothing to do, and notes what has happened.
    fn send_and_wait(&mut self) {
        if let Some(reads) = &mut self.flash_reads {
            reads.submit(&mut self.shard, self.ring_streams.as_mut().map(RingStreams::ring_mut));
        }
        if self.unsent.is_congested() || self.unsent.is_due(self.now.micros) {
            self.limit_unsent();
        }
        let has_ring_sends = self.send_outside_ring();
        if !has_ring_sends && !self.sent.is_empty() {
            self.read_clock();
            self.report_sends();
            self.act_on_notices();
        }
        if let Some(streams) = self.ring_streams.as_mut().filter(|_| !self.is_draining) {
            streams.start_receives(&mut self.shard, self.now.micros);
        }
        let wait_micros = if has_ring_sends { self.wait_micros_after_sends() } else { self.wait_micros() };
        let Some(streams) = &mut self.ring_streams else { return self.poll(wait_micros.unwrap_or(0)) };
        let output = has_ring_sends.then(|| self.shard.output());
        if streams.exchange(output, wait_micros, self.context.wakers(), &mut self.inputs, &mut self.sent) {
            self.poll(0);
        }
        if has_ring_sends && wait_micros.is_some() {
            // Before the clock is read again, or the sleep would count as the commands' latency.
            self.report_sends();
        }
    }

    fn limit_unsent(&mut self) {
        let socket_of = |id| socket_of(&self.ring_streams, &self.polled_streams, id);
        if self.unsent.is_due(self.now.micros) {
            self.unsent.measure(self.now.micros, socket_of);
        }
        for transmit in self.shard.output().transmits() {
            if self.unsent.is_congested()
                && transmit.len >= SEND_BYTES_MIN
                && let Some(socket) = socket_of(transmit.connection)
            {
                self.unsent.limit(transmit.connection, socket);
            }
        }
    }

    /// Returns whether any transmit is left for the ring.
    fn send_outside_ring(&mut self) -> bool {
        let output = self.shard.output();
        if !(self.polled_streams.is_empty() && self.datagrams.is_empty()) {
            for (number, transmit) in output.transmits().iter().enumerate() {
                if let Some(stream) = self.polled_streams.get_mut(transmit.connection) {
                    self.sent.push((number, stream.write(output, transmit)));
                } else if self.datagrams.serves(transmit.connection) {
                    self.sent.push((number, self.datagrams.write(output, transmit)));
                }
            }
        }
        self.sent.len() < output.transmits().len()
    }

    /// `None` unless the coming sends will all but surely leave nothing to do.
    fn wait_micros_after_sends(&mut self) -> Option<u64> {
        if self.last_pause_micros > PAUSE_MICROS_MAX || self.is_draining || !self.shard.are_sends_final() {
            return None;
        }
        self.read_clock();
        Some(self.wait_micros()?.min(SLEEP_AFTER_SENDS_MICROS_MAX))
    }

    /// `None` if there is something to do.
    fn wait_micros(&self) -> Option<u64> {
        let has_input = self.ring_streams.as_ref().is_some_and(RingStreams::has_input_to_fetch)
            || self.polled_streams.can_read()
            || self.datagrams.can_read();
        let spin_micros = self.context.shared().config.spin.as_micros() as u64;
        let is_spinning = self.now.micros < self.last_active_micros + spin_micros;
        let until_accept = self.acceptor.due_in_micros(self.now.micros).unwrap_or(u64::MAX);
        if has_input && !self.is_draining || is_spinning || until_accept == 0 {
            return None;
        }
        let is_ending = self.is_draining || self.kept.is_some();
        let until_tick = if is_ending { 1_000 } else { self.clock.micros_to_next_second(self.now) };
        Some(self.shard.sleep()?.min(until_accept).min(until_tick))
    }

    fn poll(&mut self, wait_micros: u64) {
        self.poller.wait(wait_micros);
        for (source, event) in self.poller.events() {
            match source {
                EventSource::Listener(number) => self.acceptor.note_ready(number),
                EventSource::DatagramSocket(number) => self.datagrams.note_ready(number),
                EventSource::Connection(id) => {
                    if let Some(streams) = serving(&mut self.ring_streams, id) {
                        streams.note_room(id, &self.poller);
                        self.shard.writable(id);
                    } else if self.polled_streams.note(id, event, &self.poller) {
                        self.shard.writable(id);
                    }
                }
            }
        }
    }

    fn report_sends(&mut self) {
        for index in 0..self.sent.len() {
            let (number, accepted) = self.sent[index];
            let (output, transmit) = (self.shard.output(), &self.shard.output().transmits()[number]);
            let (id, len) = (transmit.connection, accepted.unwrap_or(0));
            if len >= SEND_BYTES_MIN {
                self.unsent.note_taken(id, len);
            }
            // A socket that took all it was offered is not full, and may never say that it has room.
            let offered = || output.chunks(transmit).take(CHUNKS_MAX).map(<[u8]>::len).sum::<usize>();
            let is_full = len < transmit.len && len != offered();
            if self.shard.sent(number, accepted) {
                if is_full { self.await_room(id) } else { self.shard.writable(id) }
            }
        }
        self.sent.clear();
    }

    fn await_room(&mut self, id: ConnectionId) {
        if let Some(stream) = self.polled_streams.get_mut(id) {
            stream.await_room(true, &self.poller);
        } else if let Some(streams) = &mut self.ring_streams
            && streams.await_room(id, &self.poller).is_err()
        {
            self.shard.writable(id);
        }
    }

    fn accept(&mut self) {
        let mut arrivals = Vec::new();
        self.acceptor.accept(self.context.shared(), &mut self.shard, self.now.micros, &mut arrivals);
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
                Notice::Wake(shard) => match &mut self.ring_streams {
                    Some(streams) => streams.wake(shard, self.context.wakers()),
                    None => self.context.wakers()[shard].wake(),
                },
                Notice::Read(id) => match serving(&mut self.ring_streams, id) {
                    Some(streams) => streams.resume_reading(id),
                    None => self.polled_streams.resume_reading(id),
                },
                Notice::Close(id) => self.close(id),
                Notice::Probe(id) => self.probe(id),
                Notice::Adopt(arrival) => self.adopt(arrival),
            }
        }
        self.notices = notices;
    }

    fn adopt(&mut self, AcceptedSocket { socket, listener, peer, inherited }: AcceptedSocket) {
        let (socket, (protocol, security)) = (Socket::from(socket), self.context.listener_settings(listener));
        let id = self
            .shard
            .open(Endpoint { descriptor: socket.as_raw_fd(), listener: Some(listener), peer }, protocol);
        if let Some(inherited) = inherited {
            self.shard.attach(id, *inherited);
        }
        let tls = (security != Security::Plain).then(|| self.context.system().start_tls(security));
        let opened = tls.transpose().and_then(|tls| match &mut self.ring_streams {
            Some(streams) => {
                streams.open(id, socket, tls);
                Ok(())
            }
            None => self.polled_streams.open(id, socket, tls, &self.poller),
        });
        if let Err(error) = opened {
            log::warn!("cannot serve {}: {error}", self.shard.peer(id));
            self.shard.forget(id);
            self.context.shared().connection_closed(self.number);
        }
    }

    fn close(&mut self, id: ConnectionId) {
        self.shard.forget(id);
        self.unsent.forget(id, None);
        if self.datagrams.serves(id) {
            return self.datagrams.close(id);
        }
        // Before the client can see the close, so that its place under `-c` is free by then.
        self.context.shared().connection_closed(self.number);
        match serving(&mut self.ring_streams, id) {
            Some(streams) => streams.close(id, &self.poller),
            None => self.polled_streams.close(id),
        }
    }
}

fn socket_of<'a>(
    ring: &'a Option<RingStreams>,
    polled: &'a PolledStreams,
    id: ConnectionId,
) -> Option<&'a Socket> {
    ring.as_ref().and_then(|streams| streams.socket(id)).or_else(|| polled.socket(id))
}

/// The ring's streams, if the connection is one of them.
fn serving(streams: &mut Option<RingStreams>, id: ConnectionId) -> Option<&mut RingStreams> {
    streams.as_mut().filter(|streams| streams.serves(id))
}
