//! One connection's state machine. Only this module changes it.
//!
//! ```text
//!            +-------> Waiting --------+
//!            |                         v
//! Closed <- Idle <------------------> Queued
//!            | ^
//!            v |
//!          Running <---> Blocked
//! ```
//!
//! A connection starts a round only when the socket has taken all replies to the last one. So a
//! client that does not read holds one round of replies and a little input, and stalls only itself.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use super::acks::{AckDue, Acks};
use super::backlog::ReplyBacklog;
use super::buffers::InputBuffers;
use super::charge::{Payer, Shortage, TransferQuota};
use super::input::{Input, InputState};
use super::progress::Progress;
use super::reader::{Limits, Stop, Work};
use super::traffic::Traffic;
use crate::access::{Seat, TenantState};
use crate::base::tenant::Tenant;
use crate::observe::peer::{CloseReason, Peer};
use crate::observe::report::ConnectionRow;
use crate::observe::watch::Watcher;
use crate::protocol::{Dialect, Parser};
use crate::shard::context::Context;
use crate::shard::output::{Output, Transmit};
use crate::shard::piece::Piece;
use crate::shard::route::Router;
use crate::store::Permit;
use crate::transfer::handover::{Detached, DetachedBytes, InheritedState};

/// A value sent by reference costs no buffer, but may keep its memory from being reused.
const REFERENCE_DISCOUNT: usize = 16;
/// Beyond this, a socket is likely to be full.
const FINAL_SEND_BYTES_MAX: usize = 8 << 10;
/// Nagle's algorithm holds no full segment back, so a client with more than this to send is not waiting.
pub const SEGMENT_BYTES_MAX: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Idle,
    /// It has input to run, or more of a reply to ask for, and waits for its turn.
    Queued,
    /// A round is under way, or its replies are being sent.
    Running,
    /// The same for a command that will send nothing, and that goes on if the connection closes.
    RunningDetached,
    /// The socket has not taken all of the last round's replies.
    Blocked,
    /// Its transfer needs memory.
    Waiting,
    Closed,
}

/// What the shard is to do about a connection that has changed.
pub enum Next {
    Nothing,
    Enqueue,
    Wait(Shortage),
    Close,
}

/// How an administrative command goes on.
pub enum Reply {
    Whole(Vec<u8>),
    /// The same without being joined.
    Pieces(Vec<Bytes>),
    /// The connection is queued for the next part once the socket has taken this one.
    Part(Vec<u8>),
    /// The password of this user is right. The reply depends on whether the user's tenant has room.
    LoggedIn(Box<[u8]>, Dialect),
    /// The connection closes after it.
    Last(Vec<u8>),
    /// Every shard knows of this watcher, so the connection becomes its.
    Watch(Arc<Watcher>),
    Later,
    /// Nothing will be sent, and the command goes on if the connection closes.
    Never,
}

/// The public parts keep their own invariants. `settle` must follow a change to any.
pub struct Connection {
    pub input: Input,
    pub acks: Acks,
    pub backlog: ReplyBacklog,
    pub traffic: Traffic,
    pub progress: Progress,
    /// With tenants, from when it is known whose it is until it closes. A datagram has none.
    pub seat: Option<Seat>,
    state: State,
    /// A send has failed. Nothing more is sent, but the writes that it has delivered still run.
    is_broken: bool,
    is_asked_to_close: bool,
    has_more_reply: bool,
    has_been_blocked: bool,
    last_active: u64,
    /// When the socket first refused a part of the replies under way.
    blocked_at: Option<u64>,
    /// As last reported by `recount`.
    buffered_bytes: usize,
    close_reason: CloseReason,
}

impl Connection {
    pub fn new(parser: Parser, now_micros: u64) -> Self {
        Self {
            input: Input::new(parser),
            acks: Acks::default(),
            backlog: ReplyBacklog::default(),
            traffic: Traffic::new(now_micros),
            progress: Progress::default(),
            seat: None,
            state: State::Idle,
            is_broken: false,
            is_asked_to_close: false,
            has_more_reply: false,
            has_been_blocked: false,
            last_active: now_micros,
            blocked_at: None,
            buffered_bytes: 0,
            close_reason: CloseReason::Normal,
        }
    }

    #[inline]
    pub fn count_input(&mut self, len: usize, now_micros: u64) {
        self.traffic.count_bytes(len, 0);
        self.acks.note_input(len);
        if len > 0 && self.input.charge().is_some() {
            self.progress.advance(len, now_micros);
            self.last_active = now_micros;
        }
    }

    /// Returns the input that has waited, or `None` if the connection is in the middle of a reply instead.
    pub fn dequeue(&mut self) -> Option<BytesMut> {
        assert_eq!(self.state, State::Queued, "only a queued connection is in the queue");
        self.state = if self.has_more_reply { State::Running } else { State::Idle };
        (!self.has_more_reply).then(|| self.input.take())
    }

    /// Starts a round from `bytes`, if they hold one. Also returns how many of them it took.
    #[inline]
    pub fn read_round<'a>(
        &mut self,
        bytes: &'a [u8],
        (limits, quota): (Limits, &Arc<TransferQuota>),
        router: &mut Router,
        cx: &mut Context,
    ) -> (Work<'a>, usize) {
        assert!(self.state == State::Idle && !self.has_more_reply, "a connection has one round at a time");
        let had_transfer = self.input.charge().is_some();
        let round = self.input.read_round(bytes, (limits, Payer { quota, seat: &self.seat }), router, cx);
        if matches!(round.stop, Stop::Quit | Stop::Error) {
            self.input.quit();
            self.close_reason =
                if round.stop == Stop::Error { CloseReason::Error } else { CloseReason::Normal };
        }
        if round.requests > 0 || !had_transfer {
            self.progress.restart(cx.now.micros);
        }
        if round.requests == 0 {
            return (Work::Nothing, round.taken);
        }
        self.state = State::Running;
        self.traffic.begin_round(&round, cx.now.micros);
        let requests = Work::Requests { reply_len: self.traffic.reply_len() };
        (round.admin.map_or(requests, |(command, dialect)| Work::Admin(command, dialect)), round.taken)
    }

    /// Returns the bytes to send now, if the command has come that far.
    pub fn reply(&mut self, reply: Reply, now_micros: u64) -> Option<Vec<Bytes>> {
        if self.state == State::Closed {
            return None;
        }
        assert!(self.is_running() || self.awaits_lines(), "a reply to no command");
        self.state = if matches!(reply, Reply::Never) { State::RunningDetached } else { State::Running };
        self.set_paused(matches!(reply, Reply::Part(_)), now_micros);
        match reply {
            Reply::Watch(_) => self.input.watch(),
            Reply::Last(_) => self.input.quit(),
            _ => {}
        }
        match reply {
            Reply::Last(bytes) if bytes.is_empty() => Some(Vec::new()),
            Reply::Whole(bytes) | Reply::Part(bytes) | Reply::Last(bytes) => Some(vec![bytes.into()]),
            Reply::Pieces(pieces) => Some(pieces),
            Reply::Watch(_) => Some(vec!["OK\r\n".into()]),
            Reply::LoggedIn(..) => unreachable!("it has become another reply"),
            Reply::Later | Reply::Never => None,
        }
    }

    /// Says that the rest of its reply waits until the socket has taken this part, or goes on again.
    pub fn set_paused(&mut self, is_paused: bool, now_micros: u64) {
        self.has_more_reply = is_paused;
        self.progress.restart(now_micros);
    }

    /// Learns how much of a transmit the socket took, or `None` if it is broken. True if there is a rest.
    #[inline]
    pub fn sent(
        &mut self,
        output: &Output,
        transmit: &Transmit,
        accepted: Option<usize>,
        cx: &mut Context,
    ) -> bool {
        let Transmit { len, referenced_len, .. } = *transmit;
        self.traffic.measure_replies(len - referenced_len + referenced_len / REFERENCE_DISCOUNT);
        self.traffic.count_bytes(0, accepted.unwrap_or(0));
        self.acks.note_reply();
        self.is_broken |= accepted.is_none();
        let Some(accepted) = accepted.filter(|&accepted| accepted < len) else {
            self.end_round(cx);
            return false;
        };
        self.block(output.rest(transmit, accepted));
        self.has_been_blocked = true;
        if self.blocked_at.is_none() && self.input.state() != InputState::Watching {
            self.blocked_at = Some(cx.now.micros);
            self.traffic.record_latency(cx);
        }
        self.progress.advance(accepted, cx.now.micros);
        true
    }

    /// For a round whose replies have all been sent, or that had none.
    #[inline]
    pub fn end_round(&mut self, cx: &mut Context) {
        assert!(self.is_running(), "a round ends once");
        self.traffic.measure_replies(0);
        (self.state, self.last_active) = (State::Idle, cx.now.micros);
        if !self.has_more_reply {
            self.end_wait(cx);
            self.traffic.record_latency(cx);
        }
    }

    /// Ends a round whose replies cannot be completed, so that it can be closed.
    pub fn abandon_round(&mut self) {
        assert!(self.is_running(), "a round ends once");
        self.state = State::Idle;
    }

    #[inline]
    fn end_wait(&mut self, cx: &mut Context) {
        if let Some(since) = self.blocked_at.take() {
            self.backlog.note_all_sent();
            self.traffic.record_client_wait(cx.now.micros - since, cx);
        }
    }

    pub fn block(&mut self, unsent: VecDeque<Piece>) {
        self.backlog.keep(unsent);
        self.state = State::Blocked;
    }

    /// The replies to offer the socket again, if it is blocked.
    pub fn unblock(&mut self) -> Option<VecDeque<Piece>> {
        let unsent = Some(self.backlog.take()).filter(|_| self.state == State::Blocked);
        unsent.inspect(|_| self.state = State::Running)
    }

    /// Ends a wait for memory. The time that it took does not count against the client.
    pub fn resume(&mut self, permit: Option<Permit>, now_micros: u64) {
        assert_eq!(self.state, State::Waiting, "only a waiting connection is in a queue for memory");
        self.input.resume_transfer(permit);
        (self.state, self.last_active) = (State::Idle, now_micros);
        self.progress.restart(now_micros);
    }

    /// Whether `settle` would find nothing to do, as it does for nearly every round.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.input.is_at_rest()
            && !self.has_more_reply
            && self.state != State::Blocked
            && self.buffered_bytes == 0
    }

    /// Frees what is no longer needed, and works out what the connection does next.
    pub fn settle(&mut self, buffers: &mut InputBuffers) -> Next {
        debug_assert_eq!(self.state == State::Blocked, self.backlog.len() > 0, "{:?}", self.state);
        if self.is_broken && self.input.state() == InputState::Watching {
            self.input.quit();
        }
        self.input.trim(buffers);
        let is_over = self.input.is_over() && self.input.needs_more();
        match (self.state, self.input.shortage()) {
            (State::Idle | State::Blocked | State::RunningDetached, _) if self.is_asked_to_close => {
                return Next::Close;
            }
            (State::Idle, _) if self.has_more_reply => self.state = State::Queued,
            (State::Idle | State::RunningDetached, _) if is_over => return Next::Close,
            (State::Idle, Some(shortage)) => {
                self.state = State::Waiting;
                return Next::Wait(shortage);
            }
            (State::Idle, None) if !self.input.needs_more() => self.state = State::Queued,
            (State::Waiting, None) => unreachable!("a transfer stays until it has left its queue"),
            _ => return Next::Nothing,
        }
        Next::Enqueue
    }

    /// Returns the bytes of input and replies that it held at the last call, and that it holds now.
    pub fn recount(&mut self) -> (usize, usize) {
        // A watcher's lines have a bound of their own, and must not make the rounds of others shrink.
        let unsent_len =
            if self.input.state() == InputState::Watching { 0 } else { self.backlog.owned_len() };
        let bytes = self.input.buffered_bytes() + unsent_len;
        (mem::replace(&mut self.buffered_bytes, bytes), bytes)
    }

    /// Makes it close as soon as no round or queue refers to it. False if it is closing already.
    pub fn ask_to_close(&mut self, reason: CloseReason) -> bool {
        if self.state == State::Closed || mem::replace(&mut self.is_asked_to_close, true) {
            return false;
        }
        if self.state != State::Waiting {
            self.input.quit();
        }
        self.close_reason = reason;
        true
    }

    /// Returns why it has closed.
    pub fn close(
        &mut self,
        reason: Option<CloseReason>,
        buffers: &mut InputBuffers,
        cx: &mut Context,
    ) -> CloseReason {
        assert!(matches!(self.state, State::Idle | State::Blocked | State::RunningDetached), "it is in use");
        self.end_wait(cx);
        self.input.quit();
        self.input.trim(buffers);
        self.catch_up(cx);
        (self.state, self.backlog, self.seat) = (State::Closed, ReplyBacklog::default(), None);
        let has_failed = self.is_broken && !self.input.is_half_closed();
        reason.or(has_failed.then_some(CloseReason::Error)).unwrap_or(self.close_reason)
    }

    /// All that another process needs to go on with it, if one can. Nothing may use it afterwards.
    pub fn detach(&mut self, peer: &Peer) -> Option<Detached> {
        let tenant = self.tenant_name();
        let (session, input) =
            self.input.detach(peer, tenant).filter(|_| !self.is_running() && !self.has_more_reply)?;
        let unsent = self.backlog.take().into_iter().map(|piece| match piece {
            Piece::Owned(bytes) => Some(DetachedBytes::Bytes(bytes)),
            Piece::Body(body, offset) => Some(DetachedBytes::Pages(Arc::clone(&body), offset..body.len())),
            _ => None,
        });
        Some(Detached { session, input, unsent: unsent.collect::<Option<_>>()? })
    }

    /// Makes a new connection go on where a detached one stood.
    pub fn attach(&mut self, InheritedState { session, input, unsent }: InheritedState, now_micros: u64) {
        self.input.attach(&session, input);
        self.progress.restart(now_micros);
        let piece = |part| match part {
            DetachedBytes::Bytes(bytes) => Piece::Owned(bytes),
            DetachedBytes::Pages(body, range) => Piece::Body(body, range.start),
        };
        if !unsent.is_empty() {
            self.block(unsent.into_iter().map(piece).collect());
        }
    }

    /// Makes a new connection close once it has been sent this line.
    pub fn turn_away(&mut self, line: &str) {
        self.input.quit();
        self.block([Piece::Owned(format!("{line}\r\n").into())].into());
    }

    /// Brings its tenant's figures up to date. No round does that, so that none pays for it.
    pub fn catch_up(&mut self, cx: &mut Context) {
        self.traffic.catch_up(self.input.take_denials(), cx);
    }

    pub fn tenant(&self) -> Option<&Arc<TenantState>> {
        self.seat.as_ref().map(Seat::tenant)
    }

    /// As a handover has it.
    pub fn tenant_name(&self) -> Option<String> {
        self.tenant().filter(|it| it.number != Tenant::DEFAULT).map(|it| it.name.to_string())
    }

    pub fn state(&self) -> State {
        self.state
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running | State::RunningDetached)
    }

    pub fn has_work(&self) -> bool {
        self.is_running() || self.state == State::Queued
    }

    /// Whether it takes requests, and is not on its way to closing.
    pub fn is_open(&self) -> bool {
        self.input.state() == InputState::Open && !self.is_broken && !self.is_asked_to_close
    }

    /// Whether no round, queue or read of its shard refers to it.
    pub fn can_migrate(&self) -> bool {
        matches!(self.state, State::Idle | State::Blocked)
            && !self.has_more_reply
            && !self.backlog.has_unloaded()
    }

    pub fn has_more_reply(&self) -> bool {
        self.has_more_reply
    }

    pub fn holds_memory(&self) -> bool {
        self.input.charge().is_some() || self.state == State::Blocked
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    /// Whether nothing is likely to follow a send of this length.
    #[inline]
    pub fn is_send_final(&self, len: usize) -> bool {
        len <= FINAL_SEND_BYTES_MAX && self.is_settled() && !self.has_been_blocked
    }

    /// `None` unless it waits for its client.
    pub fn take_ack(&mut self, now_micros: u64) -> Option<AckDue> {
        let awaits_client = self.state == State::Idle && self.input.fillable_len() <= SEGMENT_BYTES_MAX;
        awaits_client.then(|| self.acks.take(now_micros))
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    pub fn is_idle_since(&self, micros: u64) -> bool {
        self.state == State::Idle && self.input.state() != InputState::Watching && self.last_active < micros
    }

    pub fn awaits_lines(&self) -> bool {
        self.state == State::Idle && self.input.state() == InputState::Watching && !self.is_broken
    }

    /// `None` for a datagram.
    pub fn row(&self, peer: &Peer, now_micros: u64) -> Option<ConnectionRow> {
        let state = match self.state {
            State::Blocked => "conn_mwrite",
            State::Closed => "conn_closing",
            _ if self.input.state() == InputState::Watching => "conn_watch",
            _ if self.has_work() => "conn_parse_cmd",
            _ if self.input.upload_len() > 0 => "conn_nread",
            _ => "conn_waiting",
        };
        let Peer { descriptor, listener, address, .. } = *peer;
        let (user, idle_seconds) = (peer.user().map(str::to_owned), self.traffic.idle_seconds(now_micros));
        let tenant = peer.known_tenant();
        Some(ConnectionRow {
            descriptor,
            listener: listener?,
            peer: address,
            user,
            tenant,
            state,
            idle_seconds,
        })
    }
}
