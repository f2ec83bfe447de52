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
use std::io::IoSliceMut;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};

use super::hold::{Allowance, Hold, Shortage};
use super::input::InputBuffers;
use super::pace::Pace;
use super::reader::{Limits, Reader, Stop, Work};
use super::traffic::Traffic;
use super::transfer::{Content, Transfer};
use super::upload::Upload;
use crate::observe::clients::ClientRow;
use crate::observe::latency::RequestKind;
use crate::observe::peer::{CloseReason, Peer};
use crate::observe::report::ConnectionRow;
use crate::observe::watch::Watcher;
use crate::protocol::Parser;
use crate::shard::context::Context;
use crate::shard::output::Output;
use crate::shard::piece::Piece;
use crate::shard::route::Router;
use crate::store::{Body, Permit};
use crate::transfer::formats::handover::ConnectionState;
use crate::transfer::handover::{Detached, DetachedBytes, InheritedState};

/// How much a connection may read at a time, and how much in the middle of a large transfer.
const READ_BYTES: usize = 16 << 10;
const READ_BYTES_MAX: usize = 64 << 10;
/// How much it may read while it pipelines sizeable values, so that many of them share a round and a send.
pub const BULK_READ_BYTES: usize = 128 << 10;
/// That begins with a full buffer of several requests of about this size, and lasts while those
/// come. A value that is larger than such a read is cheaper to read straight into its pages.
const BULK_REQUEST_BYTES_MIN: usize = 512;
const BULK_INPUT_BYTES_MIN: usize = 8 << 10;
/// With this much input waiting for its turn, a connection stops reading.
const UNPARSED_BYTES_ENOUGH: usize = 8 << 10;

/// A handover gives a client that has more than this left to read some time for it.
const LONG_REPLY_BYTES: usize = 1 << 20;

/// How long a client may stand still before its values from flash make way for others. It doubles each time
/// that they have to be read again, so that a slow reader does not keep the disk busy.
const UNLOAD_MICROS: u64 = 40_000;
const UNLOAD_DOUBLINGS_MAX: u8 = 4;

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
enum State {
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stream {
    Open,
    /// No more input will come.
    Ended,
    /// It gets the lines of `watch`, and its input is ignored.
    Watching,
    /// No more input will be run.
    Quit,
}

impl Stream {
    fn is_over(self) -> bool {
        matches!(self, Self::Ended | Self::Quit)
    }

    fn ignores_input(self) -> bool {
        matches!(self, Self::Watching | Self::Quit)
    }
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
    LoggedIn(Vec<u8>),
    /// Every shard knows of this watcher, so the connection becomes its.
    Watch(Arc<Watcher>),
    Close,
    Later,
    /// Nothing will be sent, and the command goes on if the connection closes.
    Never,
}

pub struct Connection {
    state: State,
    stream: Stream,
    /// A send has failed. Nothing more is sent, but the writes that it has delivered still run.
    is_broken: bool,
    /// It is a watcher whose input has ended. Only a send can tell whether the client is still there.
    is_half_closed: bool,
    is_asked_to_close: bool,
    /// `unparsed` holds nothing that can run.
    needs_input: bool,
    /// The driver was told not to read, and must be told when to go on.
    is_paused: bool,
    has_more_reply: bool,
    was_answered: bool,
    /// Its last round stored something.
    is_writer: bool,
    is_bulk: bool,
    has_been_blocked: bool,
    /// Its socket may have room, and it is the shard that has yet to offer it the backlog.
    awaits_send: bool,
    /// How often its unsent values have lately been read from flash again.
    reloads: u8,
    /// The length of a reply lately, which sizes the next round.
    reply_len: u16,
    /// The requests and commands of the round under way.
    requests: u16,
    kinds: [u16; RequestKind::COUNT],
    round_started: u64,
    last_active: u64,
    /// When the socket first refused a part of the replies under way.
    blocked_at: Option<u64>,
    pace: Pace,
    traffic: Traffic,
    /// As last reported by `recount`.
    buffered_bytes: usize,
    parser: Parser,
    /// Unallocated when empty.
    unparsed: BytesMut,
    transfer: Option<Box<Transfer>>,
    backlog: VecDeque<Piece>,
    close_reason: CloseReason,
}

impl Connection {
    pub fn new(parser: Parser, now_micros: u64) -> Self {
        Self {
            state: State::Idle,
            stream: Stream::Open,
            is_broken: false,
            is_half_closed: false,
            is_asked_to_close: false,
            needs_input: true,
            is_paused: false,
            has_more_reply: false,
            was_answered: false,
            is_writer: false,
            is_bulk: false,
            has_been_blocked: false,
            awaits_send: false,
            reloads: 0,
            reply_len: FIRST_REPLY_LEN,
            requests: 0,
            kinds: [0; RequestKind::COUNT],
            round_started: now_micros,
            last_active: now_micros,
            blocked_at: None,
            pace: Pace::default(),
            traffic: Traffic::new(now_micros),
            buffered_bytes: 0,
            parser,
            unparsed: BytesMut::new(),
            transfer: None,
            backlog: VecDeque::new(),
            close_reason: CloseReason::Normal,
        }
    }

    // Reading

    fn read_len_max(&self) -> usize {
        if self.stream.is_over() || self.is_half_closed || self.shortage().is_some() {
            0
        } else if !self.needs_input {
            if self.unparsed.len() < UNPARSED_BYTES_ENOUGH { READ_BYTES } else { 0 }
        } else {
            self.transfer
                .as_ref()
                .map_or(0, |transfer| transfer.room(self.unparsed.len()))
                .clamp(READ_BYTES, READ_BYTES_MAX)
        }
    }

    /// How many bytes the driver may read next. A zero pauses it.
    #[inline]
    pub fn read_limit(&mut self, has_buffer_room: bool) -> usize {
        let limit = self.read_len_max();
        self.is_paused = limit == 0;
        if self.is_bulk && self.needs_input && has_buffer_room && limit > 0 { BULK_READ_BYTES } else { limit }
    }

    /// True, once, when a paused connection may read again.
    pub fn unpause(&mut self) -> bool {
        self.is_paused && self.read_len_max() > 0 && mem::take(&mut self.is_paused)
    }

    /// Whether new input could run from where it lies, without being copied.
    #[inline]
    pub fn is_ready(&self) -> bool {
        self.state == State::Idle && self.stream == Stream::Open && self.unparsed.is_empty()
    }

    /// Keeps what a round has not `taken` of new input. No input at all is the end of the stream.
    #[inline]
    pub fn receive(
        &mut self,
        input: &[u8],
        taken: Option<usize>,
        buffers: &mut InputBuffers,
        now_micros: u64,
    ) {
        self.traffic.bytes_in += input.len() as u64;
        if self.stream.ignores_input() {
            self.is_half_closed |= input.is_empty() && self.stream == Stream::Watching;
            return;
        } else if input.is_empty() {
            self.stream = Stream::Ended;
            return;
        }
        if self.transfer.is_some() {
            self.pace.advance(input.len(), now_micros);
            self.last_active = now_micros;
        }
        self.needs_input &= taken.is_some();
        if let rest @ [_, ..] = &input[taken.unwrap_or(0)..] {
            buffers.append(&mut self.unparsed, rest);
        }
    }

    #[inline]
    pub fn can_fill_upload(&self) -> bool {
        self.upload().is_some_and(Upload::is_worth_filling)
            && self.stream == Stream::Open
            && self.unparsed.is_empty()
            && self.shortage().is_none()
    }

    #[inline]
    pub fn upload_unread_len(&self) -> usize {
        self.upload().filter(|_| self.can_fill_upload()).map_or(0, Upload::unread_len)
    }

    /// Returns how many bytes `read` has put into the pages of its upload.
    pub fn fill_upload(
        &mut self,
        arrived: usize,
        read: impl FnOnce(&mut [IoSliceMut]) -> usize,
        now_micros: u64,
    ) -> usize {
        let can_fill = self.can_fill_upload();
        let len = match self.transfer.as_deref_mut() {
            Some(Transfer { hold, content: Content::Upload(upload) }) if can_fill => {
                upload.fill(arrived, hold, read)
            }
            _ => 0,
        };
        if len > 0 {
            self.traffic.bytes_in += len as u64;
            self.pace.advance(len, now_micros);
            self.last_active = now_micros;
        }
        len
    }

    // Rounds

    /// Leaves the queue. Returns the input that has waited, for `put_back`, or `None` if the connection
    /// is in the middle of a reply instead.
    pub fn dequeue(&mut self) -> Option<BytesMut> {
        self.state = if self.has_more_reply { State::Running } else { State::Idle };
        (!self.has_more_reply).then(|| mem::take(&mut self.unparsed))
    }

    pub fn put_back(&mut self, mut unparsed: BytesMut, taken: usize) {
        unparsed.advance(taken);
        // What follows a long line must not keep that line's buffer.
        let is_oversized = taken + unparsed.capacity() > 4 * READ_BYTES_MAX && !self.holds_line();
        self.unparsed = if is_oversized { unparsed[..].into() } else { unparsed };
    }

    #[inline]
    pub fn reply_len(&self) -> u16 {
        self.reply_len
    }

    /// Starts a round from `input`, if that holds one. Also returns how much of `input` it took.
    #[inline]
    pub fn read_round<'a>(
        &mut self,
        input: &'a [u8],
        (requests_max, commands_max): (usize, usize),
        allowance: &Arc<Allowance>,
        router: &mut Router,
        cx: &mut Context,
    ) -> (Work<'a>, usize) {
        let (had_transfer, now_micros) = (self.transfer.is_some(), cx.now.micros);
        let limits = Limits { requests_max, commands_max, skips_reads: self.is_broken };
        let round;
        (round, self.parser) =
            Reader::new(self.parser, input, limits, router, cx).read(&mut self.transfer, allowance);
        self.needs_input = round.stop != Stop::Enough;
        if matches!(round.stop, Stop::Quit | Stop::Error) {
            self.stream = Stream::Quit;
            self.close_reason =
                if round.stop == Stop::Error { CloseReason::Error } else { CloseReason::Normal };
        }
        if round.requests > 0 || !had_transfer {
            self.pace.restart(now_micros);
        }
        if self.is_bulk || input.len() >= BULK_INPUT_BYTES_MIN {
            let requests = round.requests + usize::from(self.transfer.is_some() || round.taken < input.len());
            let is_pipelined = requests > 1 && round.taken >= requests * BULK_REQUEST_BYTES_MIN;
            let is_amid_value = self.is_bulk && round.requests == 0;
            self.is_bulk = (is_pipelined || is_amid_value) && self.upload_len() <= BULK_READ_BYTES;
        }
        if round.requests == 0 {
            return (Work::Nothing, round.taken);
        }
        (self.state, self.requests, self.kinds) = (State::Running, round.requests as u16, round.kinds);
        (self.round_started, self.is_writer) = (now_micros, round.kinds[RequestKind::Set as usize] > 0);
        self.traffic.requests += round.requests as u64;
        match round.admin {
            Some((command, dialect)) => {
                // An admin reply must not affect the estimate of reply length.
                self.requests = 0;
                (Work::Admin(command, dialect), round.taken)
            }
            None => (Work::Requests { reply_len: self.reply_len }, round.taken),
        }
    }

    /// Returns the bytes to send now, if the command has come that far.
    pub fn reply(&mut self, reply: Reply, now_micros: u64) -> Option<Vec<Bytes>> {
        if self.state == State::Closed {
            return None;
        }
        (self.state, self.has_more_reply) = (State::Running, matches!(reply, Reply::Part(_)));
        self.pace.restart(now_micros);
        match reply {
            Reply::Whole(bytes) | Reply::Part(bytes) => return Some(vec![bytes.into()]),
            Reply::Pieces(pieces) => return Some(pieces),
            Reply::LoggedIn(bytes) => {
                self.parser.unlock();
                return Some(vec![bytes.into()]);
            }
            Reply::Watch(_) => {
                if self.stream != Stream::Quit {
                    (self.is_half_closed, self.stream) = (self.stream == Stream::Ended, Stream::Watching);
                }
                return Some(vec!["OK\r\n".into()]);
            }
            Reply::Close => {
                self.stream = Stream::Quit;
                return Some(Vec::new());
            }
            Reply::Later => {}
            Reply::Never => self.state = State::RunningDetached,
        }
        None
    }

    /// Says that its round has paused, or goes on again.
    pub fn set_paused(&mut self, is_paused: bool, now_micros: u64) {
        self.has_more_reply = is_paused;
        self.pace.restart(now_micros);
    }

    /// The time until now was the server's.
    pub fn restart_pace(&mut self, now_micros: u64) {
        self.pace.restart(now_micros);
    }

    // Sending

    /// Learns how much of a transmit the socket took, or `None` if it is broken. True if there is a rest.
    #[inline]
    pub fn sent(
        &mut self,
        output: &Output,
        transmit: usize,
        accepted: Option<usize>,
        cx: &mut Context,
    ) -> bool {
        let (len, referenced) =
            (output.transmits()[transmit].len, output.transmits()[transmit].referenced_len);
        self.learn_reply_len(len - referenced + referenced / REFERENCE_DISCOUNT);
        self.is_broken |= accepted.is_none();
        self.traffic.bytes_out += accepted.unwrap_or(0) as u64;
        let Some(accepted) = accepted.filter(|&accepted| accepted < len) else {
            self.end_round(cx);
            return false;
        };
        output.keep_rest(&output.transmits()[transmit], accepted, &mut self.backlog);
        (self.state, self.has_been_blocked) = (State::Blocked, true);
        if self.blocked_at.is_none() && self.stream != Stream::Watching {
            self.blocked_at = Some(cx.now.micros);
            cx.latency.record(mem::take(&mut self.kinds), cx.now.micros - self.round_started);
        }
        self.pace.advance(accepted, cx.now.micros);
        true
    }

    #[inline]
    fn learn_reply_len(&mut self, weight: usize) {
        if let Some(each) = (weight as u32).checked_div(mem::take(&mut self.requests).into()) {
            let each = each.min(u16::MAX.into()) as u16;
            // Quick to rise and slow to fall, because too large a round is what costs memory.
            (self.reply_len, self.was_answered) = (each.max(self.reply_len.midpoint(each)), true);
        }
    }

    /// For a round whose replies have all been sent, or that had none.
    #[inline]
    pub fn end_round(&mut self, cx: &mut Context) {
        self.learn_reply_len(0);
        (self.state, self.last_active) = (State::Idle, cx.now.micros);
        if !self.has_more_reply {
            self.end_wait(cx);
            cx.latency.record(mem::take(&mut self.kinds), cx.now.micros - self.round_started);
        }
    }

    #[inline]
    fn end_wait(&mut self, cx: &mut Context) {
        if let Some(since) = self.blocked_at {
            (self.blocked_at, self.reloads) = (None, self.reloads.saturating_sub(1));
            cx.latency.record_client_wait(cx.now.micros - since);
        }
    }

    /// Keeps replies that no socket has been offered yet.
    pub fn postpone(&mut self, backlog: VecDeque<Piece>) {
        (self.state, self.backlog) = (State::Blocked, backlog);
    }

    /// False if it waits for that already.
    pub fn await_send(&mut self) -> bool {
        !mem::replace(&mut self.awaits_send, true)
    }

    /// The replies to offer the socket again, if it is blocked.
    pub fn take_backlog(&mut self) -> Option<VecDeque<Piece>> {
        self.awaits_send = false;
        (self.state == State::Blocked).then(|| {
            self.state = State::Running;
            self.reloads = (self.reloads + u8::from(self.has_unloaded())).min(UNLOAD_DOUBLINGS_MAX);
            mem::take(&mut self.backlog)
        })
    }

    pub fn has_unloaded(&self) -> bool {
        self.backlog.iter().any(Piece::is_unloaded)
    }

    /// Whether its client has stopped, and it holds values that it could all read from flash again.
    pub fn can_unload(&self, now_micros: u64) -> bool {
        !self.awaits_send
            && self.pace.idle_micros(now_micros) >= UNLOAD_MICROS << self.reloads
            && self.backlog.iter().any(|piece| piece.orphan().is_some())
            && !self.backlog.iter().any(Piece::has_last_copy)
    }

    pub fn unload(&mut self) {
        self.backlog.iter_mut().for_each(Piece::unload);
    }

    /// Gives up the extents that writes are waiting for. False if a value must first be read from one.
    pub fn try_unpin(&self) -> bool {
        self.backlog.iter().all(Piece::try_unpin)
    }

    /// Ends a round whose replies cannot be completed, so that it can be closed.
    pub fn abandon_round(&mut self) {
        self.state = State::Idle;
    }

    // Transfers

    pub fn hold(&self) -> Option<&Hold> {
        self.transfer.as_ref().map(|transfer| &transfer.hold)
    }

    #[inline]
    fn upload(&self) -> Option<&Upload> {
        self.transfer.as_ref().and_then(|transfer| transfer.upload())
    }

    /// The length of the value that it is uploading, or zero.
    pub fn upload_len(&self) -> usize {
        self.upload().map_or(0, |upload| upload.value_len())
    }

    fn holds_line(&self) -> bool {
        self.transfer.as_ref().is_some_and(|transfer| transfer.is_line())
    }

    fn shortage(&self) -> Option<Shortage> {
        self.hold().and_then(Hold::shortage)
    }

    /// Ends a wait for memory. The time that it took does not count against the client.
    pub fn resume(&mut self, permit: Option<Permit>, now_micros: u64) {
        assert_eq!(self.state, State::Waiting, "only a waiting connection is in a queue for memory");
        self.transfer.as_mut().expect("it waits for its transfer").hold.resume(permit);
        (self.state, self.needs_input, self.last_active) = (State::Idle, false, now_micros);
        self.pace.restart(now_micros);
    }

    /// Whether it is the client that keeps a transfer or a reply from moving at the minimum rate.
    pub fn is_slow(&self, now_micros: u64, is_crowded: bool) -> bool {
        match self.state {
            State::Idle => self.pace.is_behind(now_micros, is_crowded),
            // A socket takes replies in bursts, for which a crowd's patience is too short.
            State::Blocked => !self.awaits_send && self.pace.is_behind(now_micros, false),
            _ => false,
        }
    }

    /// The values that have left the cache, if only closing it can free them.
    pub fn orphans(&self) -> impl Iterator<Item = &Arc<Body>> {
        let is_needed = self.backlog.iter().any(Piece::has_last_copy);
        self.backlog.iter().filter(move |_| is_needed).filter_map(Piece::orphan)
    }

    /// Frees its transfer's memory. False if that takes closing the connection.
    pub fn refuse_transfer(&mut self) -> bool {
        let is_blocked_in_line = self.state == State::Blocked && self.holds_line();
        let Some(transfer) = self.transfer.as_mut().filter(|_| !is_blocked_in_line) else { return false };
        transfer.refuse();
        self.needs_input = false;
        true
    }

    // After any change

    /// Whether `settle` would find nothing to do, as it does for nearly every round.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.needs_input
            && self.stream == Stream::Open
            && !(self.is_paused || self.has_more_reply || self.holds_memory())
            && self.buffered_bytes == 0
            && self.unparsed.capacity() == 0
    }

    /// Frees what is no longer needed, and works out what the connection does next.
    pub fn settle(&mut self, buffers: &mut InputBuffers) -> Next {
        if self.stream.ignores_input() {
            if self.is_broken {
                self.stream = Stream::Quit;
            }
            self.unparsed.clear();
            (self.transfer, self.needs_input) = (None, true);
        }
        buffers.reclaim(&mut self.unparsed);
        let is_over = self.stream.is_over() && self.needs_input;
        match (self.state, self.shortage()) {
            (State::Idle | State::Blocked | State::RunningDetached, _) if self.is_asked_to_close => {
                return Next::Close;
            }
            (State::Idle, _) if self.has_more_reply => self.state = State::Queued,
            (State::Idle | State::RunningDetached, _) if is_over => return Next::Close,
            (State::Idle, Some(shortage)) => {
                self.state = State::Waiting;
                return Next::Wait(shortage);
            }
            (State::Idle, None) if !self.needs_input => self.state = State::Queued,
            _ => return Next::Nothing,
        }
        Next::Enqueue
    }

    /// Returns the bytes of input and replies that it held at the last call, and that it holds now.
    pub fn recount(&mut self) -> (usize, usize) {
        let owned = |piece: &Piece| if matches!(piece, Piece::Owned(_)) { piece.len() } else { 0 };
        let input_len = if self.holds_line() { 0 } else { self.unparsed.len() };
        // A watcher's lines have a bound of their own, and must not make the rounds of others shrink.
        let unsent_len =
            if self.stream == Stream::Watching { 0 } else { self.backlog.iter().map(owned).sum() };
        let bytes = input_len + unsent_len;
        (mem::replace(&mut self.buffered_bytes, bytes), bytes)
    }

    /// Makes it close as soon as no round or queue refers to it. False if it is closing already.
    pub fn ask_to_close(&mut self, reason: CloseReason) -> bool {
        if self.state == State::Closed || mem::replace(&mut self.is_asked_to_close, true) {
            return false;
        }
        // A transfer that waits for memory must stay until it has left that queue.
        if self.state != State::Waiting {
            self.stream = Stream::Quit;
        }
        self.close_reason = reason;
        true
    }

    pub fn begin_window(&mut self) {
        self.traffic.begin_window();
    }

    /// No round and no queue may refer to it.
    pub fn close(&mut self, reason: Option<CloseReason>, cx: &mut Context) {
        assert!(matches!(self.state, State::Idle | State::Blocked | State::RunningDetached), "it is in use");
        self.end_wait(cx);
        let has_failed = self.is_broken && !self.is_half_closed;
        self.close_reason = reason.or(has_failed.then_some(CloseReason::Error)).unwrap_or(self.close_reason);
        (self.state, self.stream, self.needs_input) = (State::Closed, Stream::Quit, true);
        (self.transfer, self.unparsed, self.backlog) = Default::default();
    }

    // Handover

    /// Makes it close once it has been answered. False if it is in the middle of a request.
    pub fn end_between_requests(&mut self) -> bool {
        let is_between = self.unparsed.is_empty() && self.transfer.is_none();
        if is_between && !self.stream.is_over() {
            self.stream = if self.stream == Stream::Open { Stream::Ended } else { Stream::Quit };
        }
        is_between
    }

    pub fn has_long_reply(&self) -> bool {
        self.has_more_reply || self.backlog.iter().map(Piece::len).sum::<usize>() > LONG_REPLY_BYTES
    }

    pub fn is_running(&self) -> bool {
        matches!(self.state, State::Running | State::RunningDetached)
    }

    /// All that another process needs to go on with it, if one can. Nothing may use it afterwards.
    pub fn detach(&mut self, peer: &Peer) -> Option<Detached> {
        if self.is_running() || self.has_more_reply || self.stream == Stream::Watching {
            return None;
        }
        let (protocol, skip, line_start) = self.parser.suspend();
        let mut input = vec![DetachedBytes::Bytes(line_start.into())];
        match self.transfer.take().map(|transfer| transfer.content) {
            Some(Content::Upload(upload)) => input.extend(upload.into_input()?),
            Some(Content::Line { is_refused: true }) => return None,
            _ => {}
        }
        input.push(DetachedBytes::Bytes(mem::take(&mut self.unparsed).freeze()));
        let unsent = self.backlog.drain(..).map(|piece| match piece {
            Piece::Owned(bytes) => Some(DetachedBytes::Bytes(bytes)),
            Piece::Body(body, offset) => Some(DetachedBytes::Pages(Arc::clone(&body), offset..body.len())),
            _ => None,
        });
        let session = ConnectionState {
            listener: peer.listener?,
            peer: peer.address,
            protocol,
            user: peer.user().map(str::to_owned),
            skip,
            has_quit: self.stream == Stream::Quit,
        };
        Some(Detached { session, input, unsent: unsent.collect::<Option<_>>()? })
    }

    /// Makes a new connection go on where a detached one stood.
    pub fn attach(
        &mut self,
        InheritedState { session, input, unsent }: InheritedState,
        peer: &mut Peer,
        now_micros: u64,
    ) {
        self.parser.resume(session.protocol, session.skip);
        if let Some(user) = &session.user {
            self.parser.unlock();
            peer.stay_logged_in(user);
        }
        if session.has_quit {
            self.stream = Stream::Quit;
        }
        (self.needs_input, self.unparsed) = (input.is_empty(), input);
        self.backlog.extend(unsent.into_iter().map(|part| match part {
            DetachedBytes::Bytes(bytes) => Piece::Owned(bytes),
            DetachedBytes::Pages(body, range) => Piece::Body(body, range.start),
        }));
        if !self.backlog.is_empty() {
            self.state = State::Blocked;
        }
        self.pace.restart(now_micros);
    }

    // What others may know

    #[inline]
    pub fn holds_memory(&self) -> bool {
        self.transfer.is_some() || self.state == State::Blocked
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    #[inline]
    pub fn has_been_blocked(&self) -> bool {
        self.has_been_blocked
    }

    pub fn is_blocked(&self) -> bool {
        self.state == State::Blocked
    }

    #[inline]
    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// Whether its next round is likely to store something.
    pub fn is_writer(&self) -> bool {
        self.is_writer && !self.has_more_reply
    }

    pub fn was_answered(&self) -> bool {
        self.was_answered
    }

    pub fn has_work(&self) -> bool {
        matches!(self.state, State::Queued | State::Running | State::RunningDetached)
    }

    pub fn is_idle_since(&self, micros: u64) -> bool {
        self.state == State::Idle && self.stream != Stream::Watching && self.last_active < micros
    }

    pub fn is_half_closed(&self) -> bool {
        self.is_half_closed
    }

    pub fn awaits_lines(&self) -> bool {
        self.state == State::Idle && self.stream == Stream::Watching && !self.is_broken
    }

    pub fn close_reason(&self) -> CloseReason {
        self.close_reason
    }

    /// The rate is that since `since_micros`, when the window before this one began.
    pub fn client_row(&self, peer: &Peer, since_micros: u64, now_micros: u64) -> ClientRow {
        ClientRow {
            peer: peer.clone(),
            age_seconds: self.traffic.age_seconds(now_micros),
            requests: self.traffic.requests,
            rate: self.traffic.rate(since_micros, now_micros),
            bytes_in: self.traffic.bytes_in,
            bytes_out: self.traffic.bytes_out,
            unsent_bytes: self.backlog.iter().map(Piece::len).sum(),
        }
    }

    /// `None` for a datagram.
    pub fn row(&self, peer: &Peer, now_micros: u64) -> Option<ConnectionRow> {
        let state = match self.state {
            State::Blocked => "conn_mwrite",
            State::Closed => "conn_closing",
            _ if self.stream == Stream::Watching => "conn_watch",
            _ if self.has_work() => "conn_parse_cmd",
            _ if self.transfer.is_some() && !self.holds_line() => "conn_nread",
            _ => "conn_waiting",
        };
        Some(ConnectionRow {
            descriptor: peer.descriptor,
            listener: peer.listener?,
            peer: peer.address,
            user: peer.user().map(str::to_owned),
            state,
            idle_seconds: (now_micros - self.round_started) / 1_000_000,
        })
    }
}
