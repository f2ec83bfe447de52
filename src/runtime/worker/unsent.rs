//! Bounds the replies that lie unsent in the kernel, where each socket would take up to 4 MiB.
//!
//! While a shard's sockets hold little together, nothing is changed for any. Beyond that, each socket
//! that is given a large reply gets a `TCP_NOTSENT_LOWAT`, until its client has shown that it reads.

use std::collections::BTreeMap;

use socket2::Socket;

use crate::shard::ConnectionId;
use crate::sys::socket::unsent_len;

/// What the sockets of all shards may hold before they are limited, and the least for one shard.
const SERVER_BYTES: usize = 64 << 20;
const SHARD_BYTES_MIN: usize = 8 << 20;
const LIMIT_BYTES: u32 = 128 << 10;
/// Smaller sends are left alone, so a client can still write a long pipeline before it reads any reply.
pub const SEND_BYTES_MIN: usize = 8 << 10;
/// A socket that takes this much under its limit has a client that reads.
const READER_BYTES: usize = 4 << 20;
/// Such a socket is limited again if it is found to hold this much.
const READER_UNSENT_BYTES_MAX: usize = 1 << 20;
const MEASURE_EVERY_MICROS: u64 = 100_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Unlimited,
    Limited { taken_bytes: usize },
    Reader,
}

pub struct UnsentReplies {
    bytes_max: usize,
    /// The sockets that may hold some, or that have been limited.
    sockets: BTreeMap<ConnectionId, State>,
    /// What they have taken since they were last asked how much they hold.
    unmeasured_bytes: usize,
    measure_at: u64,
    is_congested: bool,
}

impl UnsentReplies {
    pub fn new(shards: usize) -> Self {
        let bytes_max = (SERVER_BYTES / shards).max(SHARD_BYTES_MIN);
        Self { bytes_max, sockets: BTreeMap::new(), unmeasured_bytes: 0, measure_at: 0, is_congested: false }
    }

    #[inline]
    pub fn is_congested(&self) -> bool {
        self.is_congested
    }

    /// Call it before a large send, if the shard is congested.
    pub fn limit(&mut self, id: ConnectionId, socket: &Socket) {
        let state = self.sockets.entry(id).or_insert(State::Unlimited);
        match *state {
            State::Unlimited => {
                set_limit(socket, LIMIT_BYTES);
                *state = State::Limited { taken_bytes: 0 };
            }
            State::Limited { taken_bytes: READER_BYTES.. } => {
                set_limit(socket, 0);
                *state = State::Reader;
            }
            _ => {}
        }
    }

    /// Call it after a large send.
    pub fn note_taken(&mut self, id: ConnectionId, bytes: usize) {
        self.unmeasured_bytes += bytes;
        if let State::Limited { taken_bytes } = self.sockets.entry(id).or_insert(State::Unlimited) {
            *taken_bytes += bytes;
        }
    }

    #[inline]
    pub fn is_due(&self, now_micros: u64) -> bool {
        self.unmeasured_bytes >= self.bytes_max / 4 || self.is_congested && now_micros >= self.measure_at
    }

    pub fn measure<'a>(&mut self, now_micros: u64, socket_of: impl Fn(ConnectionId) -> Option<&'a Socket>) {
        let mut total = 0;
        self.sockets.retain(|&id, state| {
            let bytes = socket_of(id).map_or(0, unsent_len);
            total += bytes;
            if *state == State::Reader && bytes > READER_UNSENT_BYTES_MAX {
                *state = State::Unlimited;
            }
            bytes > 0 || *state != State::Unlimited
        });
        (self.unmeasured_bytes, self.measure_at) = (0, now_micros + MEASURE_EVERY_MICROS);
        if total >= self.bytes_max {
            self.is_congested = true;
        } else if self.is_congested && total < self.bytes_max / 2 {
            self.is_congested = false;
            for (&id, state) in &mut self.sockets {
                lift(std::mem::replace(state, State::Unlimited), socket_of(id));
            }
        }
    }

    /// Call it before a socket is closed or handed over.
    pub fn forget(&mut self, id: ConnectionId, socket: Option<&Socket>) {
        self.sockets.remove(&id).into_iter().for_each(|state| lift(state, socket));
    }
}

fn lift(state: State, socket: Option<&Socket>) {
    if let (State::Limited { .. }, Some(socket)) = (state, socket) {
        set_limit(socket, 0);
    }
}

/// Zero is the system's default. It fails for a Unix socket, whose buffer is small anyway.
fn set_limit(socket: &Socket, bytes: u32) {
    _ = socket.set_tcp_notsent_lowat(bytes);
}
