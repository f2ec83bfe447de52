//! Accepts connections, within `-c` and the descriptors that there are.
//!
//! There is one acceptor, so that `-c` is exact. The shards take turns at running it, so that it slows the
//! clients of none more than the others', and no thread has to be woken only to accept.

use std::io::ErrorKind;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use mio::Interest;
use socket2::Socket;

use super::listener::Listener;
use super::placement::Placement;
use super::poller::{EventSource, Poller};
use crate::base::counters::{Counters, Event};
use crate::config::Security;
use crate::shard::{AcceptedSocket, Shared};
use crate::sys::socket::{incoming_cpu, incoming_napi_id};

/// About a millisecond of a shard's time.
const ACCEPTS_PER_SHARD: usize = 64;
const ACCEPTS_PER_TURN_MAX: usize = 32;
/// No event says that another shard has closed a connection, so a full server looks again.
const RETRY_MICROS: u64 = 10_000;

#[derive(Default)]
pub struct Acceptor {
    listeners: Vec<Arc<Listener>>,
    /// Every shard but one has an acceptor that only keeps the place.
    is_real: bool,
    /// Listeners that may have connections waiting.
    ready: Vec<usize>,
    paused_until: Option<u64>,
    /// New TLS clients wait in the backlog, for a successor.
    holds_tls_back: bool,
    /// By the shard that has it now.
    accepted: usize,
    placement: Placement,
    /// Room for a copy of the shards' counts.
    counts: Vec<u32>,
}

impl Acceptor {
    pub fn new(listeners: Vec<Listener>, is_real: bool) -> Self {
        Self { listeners: listeners.into_iter().map(Arc::new).collect(), is_real, ..Self::default() }
    }

    /// Epoll then reports the connections that are waiting already.
    pub fn watched_by(self, poller: &Poller) -> Self {
        (0..self.listeners.len()).for_each(|number| self.watch(number, poller));
        self
    }

    fn watch(&self, number: usize, poller: &Poller) {
        poller
            .register(&self.listeners[number].socket, EventSource::Listener(number), Interest::READABLE)
            .expect("watching a listener");
    }

    /// Takes those of the numbered listeners that it lacks.
    pub fn catch_up(&mut self, added: Vec<(usize, Arc<Listener>)>, poller: &Poller) {
        for (number, listener) in added {
            if self.is_real && number == self.listeners.len() {
                self.listeners.push(listener);
                self.watch(number, poller);
            }
        }
    }

    /// Leaves one without listeners in its place, if it is time for the next shard.
    pub fn pass_on(&mut self, poller: &Poller) -> Option<Self> {
        (self.accepted >= ACCEPTS_PER_SHARD && !self.holds_tls_back).then(|| {
            self.listeners.iter().for_each(|listener| poller.deregister(&listener.socket));
            Self { accepted: 0, ..mem::take(self) }
        })
    }

    pub fn note_ready(&mut self, listener: usize) {
        let is_open = |listener: &Arc<Listener>| listener.security == Security::Plain || !self.holds_tls_back;
        if self.listeners.get(listener).is_some_and(is_open) && !self.ready.contains(&listener) {
            self.ready.push(listener);
        }
    }

    pub fn hold_tls_back(&mut self, holds: bool) {
        if mem::replace(&mut self.holds_tls_back, holds) != holds {
            self.ready.clear();
            (0..self.listeners.len()).for_each(|listener| self.note_ready(listener));
        }
    }

    /// How soon it has something to try.
    #[inline]
    pub fn due_in_micros(&self, now_micros: u64) -> Option<u64> {
        (!self.ready.is_empty())
            .then(|| self.paused_until.map_or(0, |until| until.saturating_sub(now_micros)))
    }

    /// Returns the new connections, each with its shard.
    pub fn accept(
        &mut self,
        own: usize,
        shared: &Shared,
        counters: &mut Counters,
        now_micros: u64,
    ) -> Vec<(usize, AcceptedSocket)> {
        let mut arrivals = Vec::new();
        for _ in 0..ACCEPTS_PER_TURN_MAX {
            let Some(&number) = self.ready.first() else { break };
            let is_full = shared.connections() >= shared.config.connections_max;
            if is_full && !shared.config.refuse_when_full {
                self.pause(shared, counters, now_micros, "the limit of -c is reached");
                break;
            }
            let listener = &self.listeners[number];
            match listener.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Ok((socket, _)) if is_full => {
                    counters.count(Event::Rejected);
                    if listener.security == Security::Plain {
                        _ = socket
                            .send_with_flags(b"ERROR Too many open connections\r\n", libc::MSG_NOSIGNAL);
                    }
                }
                Ok((socket, peer)) => {
                    let peer = peer.as_socket();
                    let shard = self.place(&socket, peer, own, shared, counters);
                    let arrival =
                        AcceptedSocket { socket: socket.into(), listener: number, peer, inherited: None };
                    arrivals.push((shared.place_connection(Some(shard)), arrival));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => _ = self.ready.remove(0),
                Err(error)
                    if matches!(
                        error.raw_os_error(),
                        Some(libc::EMFILE | libc::ENFILE | libc::ENOBUFS | libc::ENOMEM)
                    ) =>
                {
                    self.pause(shared, counters, now_micros, &error.to_string());
                    break;
                }
                // That connection failed before it was accepted. The next may be fine.
                Err(_) => {}
            }
            if self.paused_until.take().is_some() {
                shared.is_accepting.store(true, Relaxed);
            }
        }
        // A busy listener must not keep the others waiting.
        self.ready.reverse();
        self.accepted += arrivals.len();
        arrivals
    }

    fn place(
        &mut self,
        socket: &Socket,
        peer: Option<SocketAddr>,
        own: usize,
        shared: &Shared,
        counters: &mut Counters,
    ) -> usize {
        if shared.config.napi_ids > 0 {
            let counts = (shared.config.napi_ids as usize, shared.shards());
            return self.placement.by_napi_id(incoming_napi_id(socket), counts, counters);
        }
        // Over loopback, packets arrive on the CPU of the client, which needs it itself.
        let has_packets = peer.is_some_and(|peer| !peer.ip().to_canonical().is_loopback());
        let cpu = (has_packets && !shared.topology().shard_cpus.is_empty()).then(|| incoming_cpu(socket));
        self.counts.splice(.., shared.placed());
        self.placement.by_cpu(cpu.flatten(), own, &self.counts, shared.topology())
    }

    fn pause(&mut self, shared: &Shared, counters: &mut Counters, now_micros: u64, cause: &str) {
        if self.paused_until.replace(now_micros + RETRY_MICROS).is_none() {
            log::debug!("not accepting connections for now: {cause}");
            shared.is_accepting.store(false, Relaxed);
            counters.count(Event::ListenDisabled);
        }
    }
}
