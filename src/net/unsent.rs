//! Bounds the replies that lie unsent in the kernel, where each socket would take up to 4 MiB.
//!
//! While a shard's sockets hold little together, nothing is changed for any. Beyond that, each socket
//! that is given a large reply gets a `TCP_NOTSENT_LOWAT`, until its client has shown that it reads.

use std::collections::BTreeMap;
use std::mem;

use socket2::Socket;

use crate::shard::{ConnectionId, Transmit};
use crate::sys::socket::unsent_len;

/// What the sockets of all shards may hold before they are limited, and the least for one shard.
const SERVER_BYTES: usize = 64 << 20;
const SHARD_BYTES_MIN: usize = 8 << 20;
const LIMIT_BYTES: usize = 128 << 10;
/// Smaller sends are left alone, so a client can still write a long pipeline of sets before it reads any reply.
pub const SEND_BYTES_MIN: usize = 4 << 10;
/// A socket that takes this much under its limit has a client that reads.
const READER_BYTES: usize = 4 << 20;
/// Such a socket is limited again if it is found to hold this much.
const READER_UNSENT_BYTES_MAX: usize = 1 << 20;
const MEASURE_EVERY_MICROS: u64 = 100_000;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum UnsentState {
    #[default]
    Unlimited,
    Limited {
        taken_bytes: usize,
    },
    Reader,
}

#[derive(Default)]
struct Sender {
    state: UnsentState,
    /// What its socket held when it was last asked, and has taken since.
    unsent_bytes_max: usize,
}

impl Sender {
    fn set_state(&mut self, state: UnsentState, socket: &Socket) {
        let is_limited = |state| matches!(state, UnsentState::Limited { .. });
        if is_limited(mem::replace(&mut self.state, state)) != is_limited(state) {
            // Zero is the system's default. It fails for a Unix socket, whose buffer is small anyway.
            _ = socket.set_tcp_notsent_lowat(if is_limited(state) { LIMIT_BYTES as u32 } else { 0 });
        }
    }
}

pub struct UnsentReplies {
    bytes_max: usize,
    /// The connections that have had a large send.
    senders: BTreeMap<ConnectionId, Sender>,
    /// What they have taken since they were last asked how much they hold.
    unmeasured_bytes: usize,
    /// With so many, they may have reached `bytes_max`.
    unmeasured_bytes_max: usize,
    measure_at: u64,
    is_congested: bool,
}

impl UnsentReplies {
    pub fn new(shards: usize) -> Self {
        let bytes_max = (SERVER_BYTES / shards).max(SHARD_BYTES_MIN);
        Self {
            bytes_max,
            senders: BTreeMap::new(),
            unmeasured_bytes: 0,
            unmeasured_bytes_max: bytes_max,
            measure_at: 0,
            is_congested: false,
        }
    }

    /// Call it before the sends.
    #[inline]
    pub fn limit<'a>(
        &mut self,
        transmits: &[Transmit],
        now_micros: u64,
        socket_of: impl Fn(ConnectionId) -> Option<&'a Socket>,
    ) {
        if self.unmeasured_bytes >= self.unmeasured_bytes_max
            || self.is_congested && now_micros >= self.measure_at
        {
            self.measure(now_micros, &socket_of);
        }
        let large = transmits.iter().take_while(|_| self.is_congested).filter(|it| it.len >= SEND_BYTES_MIN);
        for (id, socket) in large.filter_map(|it| Some((it.connection, socket_of(it.connection)?))) {
            let sender = self.senders.entry(id).or_default();
            let state = match sender.state {
                UnsentState::Unlimited => UnsentState::Limited { taken_bytes: 0 },
                UnsentState::Limited { taken_bytes: READER_BYTES.. } => UnsentState::Reader,
                state => state,
            };
            sender.set_state(state, socket);
        }
    }

    /// Call it after a large send.
    pub fn note_taken(&mut self, id: ConnectionId, bytes: usize) {
        let sender = self.senders.entry(id).or_default();
        self.unmeasured_bytes += bytes;
        sender.unsent_bytes_max += bytes;
        if let UnsentState::Limited { taken_bytes } = &mut sender.state {
            *taken_bytes += bytes;
        }
    }

    /// Asks only the sockets that may hold half a limit or more, so that a busy server makes few calls.
    fn measure<'a>(&mut self, now_micros: u64, socket_of: impl Fn(ConnectionId) -> Option<&'a Socket>) {
        let mut total = 0;
        for (&id, sender) in self.senders.iter_mut().filter(|(_, it)| it.unsent_bytes_max >= LIMIT_BYTES / 2)
        {
            sender.unsent_bytes_max = socket_of(id).map_or(0, unsent_len);
            total += sender.unsent_bytes_max;
        }
        let was_congested = self.is_congested;
        self.is_congested = total >= if was_congested { self.bytes_max / 2 } else { self.bytes_max };
        (self.unmeasured_bytes, self.measure_at) = (0, now_micros + MEASURE_EVERY_MICROS);
        self.unmeasured_bytes_max = self.bytes_max.saturating_sub(total).max(self.bytes_max / 4);
        if !(was_congested || self.is_congested) {
            return;
        }
        for (socket, sender) in self.senders.iter_mut().filter_map(|(&id, it)| Some((socket_of(id)?, it))) {
            let state = match (sender.state, sender.unsent_bytes_max) {
                _ if !self.is_congested => UnsentState::Unlimited,
                (UnsentState::Unlimited, LIMIT_BYTES..)
                | (UnsentState::Reader, READER_UNSENT_BYTES_MAX..) => UnsentState::Limited { taken_bytes: 0 },
                (state, _) => state,
            };
            sender.set_state(state, socket);
        }
    }

    /// Call it before a socket is closed or handed over.
    pub fn forget(&mut self, id: ConnectionId, socket: Option<&Socket>) {
        if let Some((mut sender, socket)) = self.senders.remove(&id).zip(socket) {
            sender.set_state(UnsentState::Unlimited, socket);
        }
    }
}
