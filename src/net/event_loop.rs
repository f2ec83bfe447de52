//! The loop of a shard's thread: send and wait, gather input, run a turn.

use std::any::Any;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::{io, mem};

use super::acceptor::Acceptor;
use super::datagrams::Datagrams;
use super::driver::Driver;
use super::flash_reads::FlashIo;
use super::group::WorkerGroup;
use super::inputs::Inputs;
use super::listener::Listener;
use super::poller::{EventSource, Poller};
use super::probe::has_peer_gone;
use super::ring::{RingDriver, SendResults};
use super::stream::Stream;
use super::streams::Streams;
use crate::base::operation::Now;
use crate::config::{Pinning, Security};
use crate::host::affinity::Affinity;
use crate::host::clock::Clock;
use crate::host::load_meter::LoadMeter;
use crate::observe::peer::{CloseReason, Peer};
use crate::shard::{AcceptedSocket, ConnectionId, Message, Notice, Shard};
use crate::sys::ring::SHARED_TIMER_MICROS;
use crate::tls::AuthorityRemovals;
use crate::transfer::handover::DetachedSocket;

/// A turn with few, small replies sends them and sleeps in one system call. A socket that refuses a part of
/// one does not end that sleep, so it lasts no longer than this.
const SLEEP_AFTER_SENDS_MICROS_MAX: u64 = SHARED_TIMER_MICROS;
/// With more time than this between requests, that limit would cost more wake-ups than the call saves.
const PAUSE_MICROS_MAX: u64 = SLEEP_AFTER_SENDS_MICROS_MAX / 4;

/// What one worker is to serve.
pub struct Assignment {
    pub group: Arc<WorkerGroup>,
    pub listeners: Vec<Listener>,
    pub datagram_sockets: Vec<UdpSocket>,
}

/// What goes along with a migrating connection.
struct Transport {
    stream: Stream,
    /// As its last shard had seen them.
    authority_removals: Option<AuthorityRemovals>,
}

pub struct EventLoop {
    pub shard: Shard,
    pub streams: Streams,
    pub acceptor: Acceptor,
    pub is_reading: bool,
    number: usize,
    group: Arc<WorkerGroup>,
    clock: Clock,
    now: Now,
    /// When input or output last happened, for `--spin`.
    last_active_micros: u64,
    /// The time without either before that.
    last_pause_micros: u64,
    load_meter: LoadMeter,
    measured_second: u32,
    /// Unless it is not pinned, or the operator has chosen its CPU.
    affinity: Option<Affinity>,
    /// Once the server stops, the connections whose input still counts.
    followers: Option<Vec<ConnectionId>>,
    datagrams: Datagrams,
    flash_reads: Option<FlashIo>,
    poller: Poller,
    authority_removals: Option<AuthorityRemovals>,
    inputs: Inputs,
    sent: SendResults,
    notices: Vec<Notice>,
}

impl EventLoop {
    pub fn new(
        number: usize,
        shard: Shard,
        driver: Driver,
        mut clock: Clock,
        assignment: Assignment,
    ) -> Self {
        let (Driver { poller, ring }, Assignment { group, listeners, datagram_sockets }) =
            (driver, assignment);
        let ring = ring.map(|ring| RingDriver::new(ring, shard.output(), &poller, group.system()));
        let cpus = &group.shared().topology().shard_cpus;
        let own_cpu = cpus.get(number).filter(|_| group.shared().config.pinning == Pinning::Auto);
        Self {
            shard,
            streams: Streams::new(ring, group.shared().shards()),
            acceptor: Acceptor::new(listeners, number == 0).watched_by(&poller),
            is_reading: true,
            number,
            now: clock.now(),
            clock,
            last_active_micros: 0,
            last_pause_micros: u64::MAX,
            load_meter: LoadMeter::start(),
            measured_second: 0,
            affinity: own_cpu.map(|&own| Affinity::new(own, cpus.clone())),
            followers: None,
            datagrams: Datagrams::new(datagram_sockets, &group.shared().config, &poller),
            flash_reads: group.flash().map(|(files, readers)| FlashIo::new(number, files, readers.as_ref())),
            poller,
            authority_removals: group.system().authority_removals(),
            group,
            inputs: Inputs::new(),
            sent: Vec::new(),
            notices: Vec::new(),
        }
    }

    pub fn turn(&mut self) {
        let began_micros = self.now.micros;
        self.send_and_poll(true);
        if self.is_reading {
            self.datagrams.read(&mut self.shard, &mut self.inputs);
            self.streams.read(&mut self.shard, &mut self.inputs, &self.poller);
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
            reads.collect(&mut self.shard, self.streams.ring());
        }
        let inputs = self.inputs.iter(self.streams.ring().map(|ring| &*ring));
        self.shard.turn(inputs.filter(|(id, _)| self.followers.as_ref().is_none_or(|ids| ids.contains(id))));
        if !self.inputs.is_empty() || !self.shard.output().transmits().is_empty() {
            self.last_pause_micros =
                self.now.micros - mem::replace(&mut self.last_active_micros, self.now.micros);
        } else if began_micros > self.last_active_micros {
            self.load_meter
                .note_spin(self.now.micros.min(self.spin_end_micros()).saturating_sub(began_micros));
        }
        self.inputs.clear(self.streams.ring());
        self.act_on_notices();
    }

    /// Call it after each turn while the server is serving.
    #[inline]
    pub fn balance(&mut self) {
        self.take_acceptor();
        if self.group.wakers().len() > 1
            && let Some(acceptor) = self.acceptor.pass_on(&self.poller)
        {
            self.group.pass_acceptor(acceptor, (self.number + 1) % self.group.wakers().len());
        }
        if mem::replace(&mut self.measured_second, self.now.seconds) != self.now.seconds {
            let load = self.load_meter.take();
            self.shard.migration().note_load(load);
            self.affinity.iter_mut().for_each(|affinity| affinity.follow(load));
        }
        if let Some(id) = self.shard.migration().departing()
            && self.streams.stop_receiving(id)
        {
            self.shard.migration().depart(|| {
                let stream = self.streams.detach(id, &self.poller).expect("it is not receiving");
                Box::new(Transport { stream, authority_removals: self.authority_removals.clone() })
            });
            self.act_on_notices();
        }
    }

    /// If it has been passed to this shard.
    #[inline]
    pub fn take_acceptor(&mut self) {
        if self.group.has_acceptor_for(self.number) {
            self.take_passed_acceptor();
        }
    }

    #[cold]
    fn take_passed_acceptor(&mut self) {
        if let Some(acceptor) = self.group.take_acceptor() {
            self.acceptor = acceptor.watched_by(&self.poller);
            self.acceptor.catch_up(self.group.added_listeners(), &self.poller);
        }
    }

    pub fn turn_until(&mut self, deadline_micros: u64, mut is_done: impl FnMut(&mut Self) -> bool) {
        while !is_done(self) && self.now.micros < deadline_micros {
            self.turn();
        }
    }

    /// Returns the time.
    pub fn stop_reading(&mut self) -> u64 {
        (self.acceptor, self.is_reading) = (Acceptor::default(), false);
        drop(self.group.take_acceptor());
        self.read_clock()
    }

    pub fn hear_only_followers(&mut self) {
        self.followers = Some(self.shard.followers());
    }

    /// No turn may follow.
    pub fn send_last_replies(&mut self) {
        self.send_and_poll(false);
        self.report_sends();
        self.act_on_notices();
    }

    pub fn has_datagrams(&self) -> bool {
        !self.datagrams.is_empty()
    }

    pub fn tls_connections(&mut self) -> Vec<ConnectionId> {
        let ids = self.streams.has_tls().then(|| self.shard.connections()).into_iter().flatten();
        ids.filter(|&id| self.streams.get(id).is_some_and(|stream| stream.session.is_some())).collect()
    }

    pub fn detach(&mut self, id: ConnectionId) -> Option<DetachedSocket> {
        self.streams.get(id).filter(|stream| stream.session.is_none())?;
        let connection = self.shard.connection(id).detach()?;
        Some(DetachedSocket { socket: self.streams.detach(id, &self.poller)?.socket.into(), connection })
    }

    #[cold]
    fn close_untrusted(&mut self) {
        let Some(remaining) = self.authority_removals.as_mut().and_then(|it| it.take_remaining()) else {
            return;
        };
        for id in self.shard.connections() {
            if let Some(stream) = self.streams.get(id) {
                stream.verify_again(id, &remaining, &mut self.shard);
            }
        }
    }

    pub fn read_clock(&mut self) -> u64 {
        self.now = self.clock.now();
        self.shard.set_time(self.now);
        self.now.micros
    }

    /// Sends the last turn's replies, waits if it may and there is nothing to do, and notes what has happened.
    fn send_and_poll(&mut self, may_wait: bool) {
        if let Some(reads) = &mut self.flash_reads {
            reads.submit(&mut self.shard, self.streams.ring());
        }
        self.streams.prepare_sends(self.shard.output(), &mut self.sent, self.now.micros);
        self.datagrams.write(self.shard.output(), &mut self.sent);
        let has_ring_sends = self.sent.len() < self.shard.output().transmits().len();
        if !has_ring_sends && !self.sent.is_empty() {
            self.read_clock();
            self.report_sends();
            self.act_on_notices();
        }
        if self.is_reading {
            self.streams.start_receives(&mut self.shard, self.now.micros);
        }
        let wait_micros = match (may_wait, has_ring_sends) {
            (false, _) => None,
            (true, true) => self.wait_micros_after_sends(),
            (true, false) => self.wait_micros(),
        };
        let sends = (has_ring_sends.then(|| self.shard.output()), &mut self.sent);
        match self.streams.exchange(sends, wait_micros, self.group.wakers(), &mut self.inputs) {
            None => self.poll(wait_micros.unwrap_or(0)),
            Some(true) => self.poll(0),
            Some(false) => {}
        }
        if has_ring_sends && wait_micros.is_some() {
            // Before the clock is read again, or the sleep would count as the commands' latency.
            self.report_sends();
        }
    }

    /// `None` unless the coming sends will all but surely leave nothing to do.
    fn wait_micros_after_sends(&mut self) -> Option<u64> {
        if self.last_pause_micros > PAUSE_MICROS_MAX || !self.is_reading || !self.shard.are_sends_final() {
            return None;
        }
        self.read_clock();
        Some(self.wait_micros()?.min(SLEEP_AFTER_SENDS_MICROS_MAX))
    }

    fn spin_end_micros(&self) -> u64 {
        self.last_active_micros + self.group.shared().config.spin.as_micros() as u64
    }

    /// `None` if there is something to do.
    fn wait_micros(&self) -> Option<u64> {
        let has_input = self.is_reading && (self.streams.has_input() || self.datagrams.can_read());
        let until_accept = self.acceptor.due_in_micros(self.now.micros).unwrap_or(u64::MAX);
        if has_input || self.now.micros < self.spin_end_micros() || until_accept == 0 {
            return None;
        }
        let is_ending = !self.is_reading || self.followers.is_some();
        let until_tick = if is_ending { 1_000 } else { self.clock.micros_to_next_second(self.now) };
        Some(self.shard.sleep()?.min(until_accept).min(until_tick))
    }

    fn poll(&mut self, wait_micros: u64) {
        self.poller.wait(wait_micros);
        for (source, event) in self.poller.events() {
            match source {
                EventSource::Listener(number) => self.acceptor.note_ready(number),
                EventSource::DatagramSocket(number) => self.datagrams.note_ready(number),
                EventSource::Connection(id) if self.streams.note_event(id, event, &self.poller) => {
                    self.shard.connection(id).note_writable()
                }
                EventSource::Connection(_) => {}
            }
        }
    }

    fn report_sends(&mut self) {
        for (number, accepted) in self.sent.drain(..) {
            self.streams.report_send(number, accepted, &mut self.shard, &self.poller);
        }
    }

    fn accept(&mut self) {
        for (shard, arrival) in
            self.acceptor.accept(self.number, self.group.shared(), self.shard.counters(), self.now.micros)
        {
            if shard == self.number {
                self.adopt(arrival)
            } else {
                self.shard.send(shard, Message::Adopt(arrival))
            }
        }
    }

    pub fn act_on_notices(&mut self) {
        let mut notices = mem::take(&mut self.notices);
        self.shard.swap_notices(&mut notices);
        for notice in notices.drain(..) {
            match notice {
                Notice::Wake(shard) => match self.streams.ring().zip(self.group.wakers()[shard].ring()) {
                    Some((ours, theirs)) => ours.wake(theirs, shard),
                    None => self.group.wakers()[shard].wake(),
                },
                Notice::Read(id) => self.streams.resume_reading(id),
                Notice::Acknowledge(id) if self.shard.connection(id).peer().address.is_some() => {
                    self.streams.acknowledge(id, &mut self.shard)
                }
                Notice::Acknowledge(_) => {}
                Notice::Close(id) => self.close(id),
                Notice::Probe(id) if self.streams.get(id).is_some_and(|it| has_peer_gone(&it.socket)) => {
                    self.shard.connection(id).close(CloseReason::Normal)
                }
                Notice::Probe(_) => {}
                Notice::Listen => self.acceptor.catch_up(self.group.added_listeners(), &self.poller),
                Notice::Adopt(arrival) => self.adopt(arrival),
                Notice::Arrived(id, transport) => self.take_in(id, transport),
            }
        }
        self.notices = notices;
    }

    fn adopt(&mut self, AcceptedSocket { socket, listener, peer, inherited }: AcceptedSocket) {
        let (protocol, security) = self.group.listener_settings(listener);
        let id = self.shard.open(Peer::new(socket.as_raw_fd(), Some(listener), peer), protocol);
        if let Some(inherited) = inherited {
            self.shard.connection(id).attach(*inherited);
        } else if security == Security::Plain {
            self.shard.connection(id).admit(Vec::new);
        }
        let session =
            (security != Security::Plain).then(|| self.group.system().start_tls(security).map(Box::new));
        let stream = |session| Stream { socket: socket.into(), session, placed_on: self.number };
        self.open(id, session.transpose().map(stream));
    }

    fn take_in(&mut self, id: ConnectionId, transport: Box<dyn Any + Send>) {
        let Transport { mut stream, authority_removals } =
            *transport.downcast().expect("a driver has sent it");
        if let Some(remaining) =
            authority_removals.filter(|it| it.has_news()).and_then(|mut it| it.take_remaining())
        {
            stream.verify_again(id, &remaining, &mut self.shard);
        }
        self.open(id, Ok(stream));
    }

    fn open(&mut self, id: ConnectionId, stream: io::Result<Stream>) {
        if let Err(error) = stream.and_then(|stream| self.streams.open(id, stream, &self.poller)) {
            log::warn!("cannot serve {}: {error}", self.shard.connection(id).peer());
            self.shard.connection(id).close(CloseReason::Error);
        }
    }

    fn close(&mut self, id: ConnectionId) {
        if self.datagrams.serves(id) {
            self.datagrams.close(id);
        } else {
            // Before the client can see the close, so that its place under `-c` is free by then.
            let placed_on = self.streams.get(id).map_or(self.number, |stream| stream.placed_on);
            self.group.shared().connection_closed(placed_on);
        }
        self.streams.close(id, &self.poller);
        self.shard.forget(id);
    }
}
