//! A connection's life: input, rounds, sending, and when it reads and closes.
//!
//! A connection starts a round only when the socket has taken all replies to the last one. So a
//! client that does not read holds one round of replies and a little input, and stalls only itself.

use std::collections::VecDeque;
use std::mem;
use std::net::SocketAddr;

use bytes::{Buf, BytesMut};

use super::errand::Errand;
use super::output::Piece;
use super::patrol::Admission;
use super::round::{Staged, recycle};
use super::upload::Upload;
use super::{ConnectionId, Notice, Shard};
use crate::base::counters::Event;
use crate::config::Protocol;
use crate::observe::latency::Kind;
use crate::protocol::Parser;

/// How much a connection may read at a time, and how much while it holds an admission. An upload that
/// waits for memory keeps one read, outside `-m`.
const READ_BYTES: usize = 16 << 10;
const READ_BYTES_WHEN_ADMITTED: usize = 64 << 10;
/// With this much input waiting for its turn, a connection stops reading.
const UNPARSED_BYTES_ENOUGH: usize = 8 << 10;

const SPARE_BUFFERS_MAX: usize = 32;
const SPARE_BUFFER_BYTES_MAX: usize = 16 << 10;

/// A guess that lets a new connection's first round have 128 requests.
const FIRST_REPLY_LEN: u16 = 512;
/// A value sent by reference costs no buffer, but may keep its memory from being reused.
const REFERENCE_DISCOUNT: usize = 16;

#[derive(Clone, Copy, Debug, Default)]
pub struct Endpoint {
    pub descriptor: i32,
    /// `None` for a datagram, which is a connection for as long as it takes to answer.
    pub listener: Option<usize>,
    pub peer: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Idle,
    /// In the queue of connections that have input to run.
    Queued,
    /// A round or an errand is under way, or its replies are being sent.
    Busy,
    /// The socket must take the backlog first.
    Blocked,
    /// For an admission or for memory.
    Waiting,
}

pub struct Connection {
    pub endpoint: Endpoint,
    pub phase: Phase,
    pub parser: Parser,
    /// An unfinished command, or input that came too soon. Unallocated when empty.
    pub unparsed: BytesMut,
    pub backlog: VecDeque<Piece>,
    pub upload: Option<Box<Upload>>,
    pub errand: Option<Box<Errand>>,
    /// For the upload, or for a long line.
    pub admission: Option<Admission>,
    /// `unparsed` holds nothing that can run.
    pub is_hungry: bool,
    /// No more input will come.
    pub has_ended: bool,
    /// No more input will be run.
    pub is_closing: bool,
    /// Sending has failed.
    pub is_deaf: bool,
    /// The driver was told not to read, and must be told when to go on.
    pub is_paused: bool,
    pub is_patrolled: bool,
    pub was_answered: bool,
    /// The length of a reply lately, which sizes the next round.
    pub reply_len: u16,
    /// The commands of the round under way.
    pub kinds: [u16; Kind::COUNT],
    pub round_started: u64,
    /// When the client last moved a transfer along.
    pub last_progress: u64,
    /// Its part of the shard's `buffered_bytes`.
    pub buffered_bytes: usize,
}

impl Connection {
    fn appetite(&self) -> usize {
        if self.has_ended || self.is_closing || self.phase == Phase::Waiting {
            0
        } else if !self.is_hungry {
            if self.unparsed.len() < UNPARSED_BYTES_ENOUGH { READ_BYTES } else { 0 }
        } else if self.admission.is_some() {
            let wanted = self.upload.as_ref().map_or(usize::MAX, |upload| upload.unread_len());
            wanted.clamp(READ_BYTES, READ_BYTES_WHEN_ADMITTED)
        } else if self.parser.is_in_long_line() {
            0
        } else {
            READ_BYTES
        }
    }
}

impl Shard {
    pub fn open(&mut self, endpoint: Endpoint, protocol: Protocol) -> ConnectionId {
        let logins = &self.shared.logins;
        let is_locked = logins.text.is_some() || logins.sasl.is_some();
        self.counters.add(Event::Opened, endpoint.listener.is_some().into());
        self.connections.insert(Connection {
            endpoint,
            phase: Phase::Idle,
            parser: Parser::new(protocol, self.shared.rules().size_limit, is_locked),
            unparsed: BytesMut::new(),
            backlog: VecDeque::new(),
            upload: None,
            errand: None,
            admission: None,
            is_hungry: true,
            has_ended: false,
            is_closing: false,
            is_deaf: false,
            is_paused: false,
            is_patrolled: false,
            was_answered: false,
            reply_len: FIRST_REPLY_LEN,
            kinds: [0; Kind::COUNT],
            round_started: self.now.micros,
            last_progress: self.now.micros,
            buffered_bytes: 0,
        })
    }

    /// How many bytes the driver may read next. After a zero it waits for [`Notice::Read`].
    #[inline]
    pub fn appetite(&mut self, id: ConnectionId) -> usize {
        let connection = &mut self.connections[id];
        let appetite = connection.appetite();
        connection.is_paused = appetite == 0;
        appetite
    }

    #[inline]
    fn can_start_round(&self) -> bool {
        !self.output.is_full() && !self.router.is_full() && !self.shared.pool.budget.is_starved()
    }

    pub(super) fn has_rounds_to_start(&self) -> bool {
        !self.queue.is_empty() && self.can_start_round()
    }

    #[inline]
    pub(super) fn receive<'a>(
        &mut self,
        id: ConnectionId,
        mut input: &'a [u8],
        staged: &mut Vec<Staged<'a>>,
    ) {
        let is_unhindered = self.queue.is_empty() && self.can_start_round();
        let connection = &mut self.connections[id];
        if connection.is_closing {
            return;
        }
        self.counters.add(Event::BytesRead, input.len());
        if input.is_empty() {
            connection.has_ended = true;
        } else if is_unhindered && connection.phase == Phase::Idle && connection.unparsed.is_empty() {
            input = &input[self.read_round(id, input, staged)..];
            self.stash(id, input);
        } else {
            connection.is_hungry = false;
            self.stash(id, input);
        }
        self.settle(id);
    }

    #[inline]
    fn stash(&mut self, id: ConnectionId, input: &[u8]) {
        if input.is_empty() {
            return;
        }
        let unparsed = &mut self.connections[id].unparsed;
        if unparsed.capacity() == 0 {
            *unparsed = self.spare_buffers.pop().unwrap_or_default();
        }
        unparsed.extend_from_slice(input);
    }

    /// Starts rounds for the connections whose input had to wait, oldest first.
    pub(super) fn run_queue(&mut self) {
        for _ in 0..self.queue.len() {
            if !self.can_start_round() {
                return;
            }
            let id = self.queue.pop_front().expect("counted above");
            let connection = &mut self.connections[id];
            connection.phase = Phase::Idle;
            if connection.errand.is_some() {
                self.continue_errand(id);
                continue;
            }
            let mut unparsed = mem::take(&mut connection.unparsed);
            let mut staged = recycle(mem::take(&mut self.staged));
            let taken = self.read_round(id, &unparsed, &mut staged);
            self.run_staged(&mut staged);
            self.staged = recycle(staged);
            unparsed.advance(taken);
            self.connections[id].unparsed = unparsed;
            self.settle(id);
        }
    }

    /// Addresses the replies that have just been written to the connection that they answer.
    #[inline]
    pub(super) fn finish_round(&mut self, id: ConnectionId, requests: usize) {
        let (len, referenced) = self.output.seal(id);
        let connection = &mut self.connections[id];
        let weight = (len - referenced + referenced / REFERENCE_DISCOUNT) as u32;
        let reply_len = (weight / requests as u32).min(u16::MAX.into()) as u16;
        // Quick to rise and slow to fall, because too large a round is what costs memory.
        connection.reply_len = reply_len.max(connection.reply_len.midpoint(reply_len));
        (connection.last_progress, connection.was_answered) = (self.now.micros, true);
        if len == 0 {
            self.silent.push(id);
        }
    }

    /// Reports how much of a transmit the socket took, or `None` if it is broken. Returns whether
    /// there is a rest, for which the driver calls `writable` when the socket can take more.
    #[inline]
    pub fn sent(&mut self, transmit: usize, accepted: Option<usize>) -> bool {
        let (id, len) = (self.output.transmits()[transmit].connection, self.output.transmits()[transmit].len);
        self.counters.add(Event::BytesWritten, accepted.unwrap_or(0));
        self.connections[id].is_deaf |= accepted.is_none();
        // Replies to a broken socket are dropped, but the requests that it delivered still run.
        let Some(accepted) = accepted.filter(|&accepted| accepted < len) else {
            self.end_busy(id);
            return false;
        };
        let connection = &mut self.connections[id];
        self.output.keep_rest(transmit, accepted, &mut connection.backlog);
        connection.phase = Phase::Blocked;
        if accepted > 0 {
            connection.last_progress = self.now.micros;
        }
        self.settle(id);
        true
    }

    #[inline]
    pub(super) fn end_busy(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        connection.phase = Phase::Idle;
        if connection.errand.is_none() {
            self.latency.record(mem::take(&mut connection.kinds), self.now.micros - connection.round_started);
        }
        self.settle(id);
    }

    pub fn writable(&mut self, id: ConnectionId) {
        self.unblocked.push(id);
    }

    pub(super) fn resend_backlogs(&mut self) {
        while let Some(id) = self.unblocked.pop() {
            if let Some(connection) =
                self.connections.get_mut(id).filter(|found| found.phase == Phase::Blocked)
            {
                connection.phase = Phase::Busy;
                mem::take(&mut connection.backlog).into_iter().for_each(|piece| self.output.push(piece));
                self.output.seal(id);
            }
        }
    }

    /// Works out what a connection does next, after anything about it has changed.
    #[inline]
    pub(super) fn settle(&mut self, id: ConnectionId) {
        let connection = &self.connections[id];
        let holds_nothing = connection.buffered_bytes == 0
            && connection.unparsed.capacity() == 0
            && connection.admission.is_none();
        let has_news = connection.has_ended
            || connection.is_closing
            || connection.is_paused
            || connection.errand.is_some();
        if !(holds_nothing && !has_news && connection.is_hungry && connection.phase != Phase::Blocked) {
            self.settle_fully(id);
        }
    }

    fn settle_fully(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        if connection.is_closing {
            connection.unparsed.clear();
            (connection.upload, connection.is_hungry) = (None, true);
        }
        if connection.unparsed.is_empty() {
            let mut buffer = mem::take(&mut connection.unparsed);
            if buffer.try_reclaim(1)
                && self.spare_buffers.len() < SPARE_BUFFERS_MAX
                && !buffer.try_reclaim(SPARE_BUFFER_BYTES_MAX + 1)
            {
                self.spare_buffers.push(buffer);
            }
        }
        self.review_admission(id);

        let connection = &mut self.connections[id];
        let owned = |piece: &Piece| if matches!(piece, Piece::Owned(_)) { piece.len() } else { 0 };
        let input_len = if connection.admission.is_some() { 0 } else { connection.unparsed.len() };
        let buffered_bytes = input_len + connection.backlog.iter().map(owned).sum::<usize>();
        self.buffered_bytes += buffered_bytes;
        self.buffered_bytes -= mem::replace(&mut connection.buffered_bytes, buffered_bytes);

        if (connection.admission.is_some() || connection.phase == Phase::Blocked)
            && !mem::replace(&mut connection.is_patrolled, true)
        {
            self.patrol.watch(id);
        }
        if connection.phase == Phase::Idle {
            if connection.errand.is_some() || !connection.is_hungry {
                connection.phase = Phase::Queued;
                self.queue.push_back(id);
            } else if connection.has_ended || connection.is_closing {
                return self.close(id);
            }
        }
        if connection.is_paused && connection.appetite() > 0 {
            connection.is_paused = false;
            // The time for which it was not allowed to read does not count against it.
            if connection.phase != Phase::Blocked {
                connection.last_progress = self.now.micros;
            }
            self.notices.push(Notice::Read(id));
        }
    }

    /// Only for an idle or blocked connection, to which no round, errand or queue refers.
    pub(super) fn close(&mut self, id: ConnectionId) {
        let connection = &mut self.connections[id];
        assert!(matches!(connection.phase, Phase::Idle | Phase::Blocked), "closing a connection in use");
        self.buffered_bytes -= mem::take(&mut connection.buffered_bytes);
        (connection.phase, connection.is_closing) = (Phase::Busy, true);
        (connection.upload, connection.errand, connection.admission) = (None, None, None);
        connection.backlog.clear();
        self.notices.push(Notice::Close(id));
    }

    /// Frees the id of a connection, once the driver has acted on its [`Notice::Close`].
    pub fn forget(&mut self, id: ConnectionId) {
        if self.connections.remove(id).is_patrolled {
            self.patrol.unwatch(id);
        }
    }
}
