//! A connection's input: how much it may read, what waits to be parsed, and the transfer that is arriving.

use std::io::IoSliceMut;
use std::mem;

use bytes::{Buf, BytesMut};

use super::buffers::InputBuffers;
use super::charge::{Charge, Payer, Shortage};
use super::read_size::{ReadSize, RoundInput};
use super::reader::{Limits, ParsedRound, Reader, Stop};
use super::transfer::{Content, Transfer};
use super::upload::Upload;
use crate::observe::peer::Peer;
use crate::protocol::{Clearance, Parser};
use crate::shard::context::Context;
use crate::shard::route::Router;
use crate::store::Permit;
use crate::transfer::formats::handover::ConnectionState;
use crate::transfer::handover::DetachedBytes;

/// How much a connection may read at a time, and how much in the middle of a large transfer.
const READ_BYTES: usize = 16 << 10;
const READ_BYTES_MAX: usize = 64 << 10;
/// With this much input waiting for its turn, a connection stops reading.
const UNPARSED_BYTES_ENOUGH: usize = 8 << 10;
/// What small reads can bring of a long line before it must wait for its charge.
const LINE_BYTES_UNCHARGED: usize = 48 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputState {
    Open,
    /// No more input will come.
    Ended,
    /// It gets the lines of `watch`, and its input is ignored.
    Watching,
    /// No more input will be run.
    Quit,
}

pub struct Input {
    state: InputState,
    /// It is a watcher's, and has ended. Only a send can tell whether the client is still there.
    is_half_closed: bool,
    /// `unparsed` holds nothing that can run.
    needs_more: bool,
    /// The driver was told not to read, and must be told when to go on.
    is_paused: bool,
    /// It reads no more, because its connection is about to leave the shard.
    is_held: bool,
    read_size: ReadSize,
    parser: Parser,
    /// Unallocated when empty.
    unparsed: BytesMut,
    transfer: Option<Box<Transfer>>,
}

impl Input {
    pub fn new(parser: Parser) -> Self {
        let (is_half_closed, is_paused, is_held, read_size, unparsed, transfer) = Default::default();
        let state = InputState::Open;
        Self {
            state,
            is_half_closed,
            needs_more: true,
            is_paused,
            is_held,
            read_size,
            parser,
            unparsed,
            transfer,
        }
    }

    pub fn state(&self) -> InputState {
        self.state
    }

    pub fn is_half_closed(&self) -> bool {
        self.is_half_closed
    }

    pub fn needs_more(&self) -> bool {
        self.needs_more
    }

    pub fn is_over(&self) -> bool {
        matches!(self.state, InputState::Ended | InputState::Quit)
    }

    fn is_ignored(&self) -> bool {
        matches!(self.state, InputState::Watching | InputState::Quit)
    }

    /// Whether new bytes would be the next to be parsed.
    pub fn is_caught_up(&self) -> bool {
        self.state == InputState::Open && self.unparsed.is_empty()
    }

    /// Whether it only waits for the next request, and holds no memory.
    #[inline]
    pub fn is_at_rest(&self) -> bool {
        let is_empty = self.transfer.is_none() && self.unparsed.capacity() == 0;
        self.needs_more && self.state == InputState::Open && !self.is_paused && is_empty
    }

    /// A long line counts as a transfer instead, but for what a wide read has brought beyond its charge.
    pub fn buffered_bytes(&self) -> usize {
        let line = self.transfer.as_ref().filter(|transfer| transfer.is_line());
        self.unparsed.len().saturating_sub(line.map_or(0, |line| line.charge.bytes() + LINE_BYTES_UNCHARGED))
    }

    fn read_len_max(&self) -> usize {
        if self.is_over() || self.is_half_closed || self.is_held || self.shortage().is_some() {
            0
        } else if !self.needs_more {
            if self.unparsed.len() < UNPARSED_BYTES_ENOUGH { READ_BYTES } else { 0 }
        } else {
            let room = self.transfer.as_ref().map_or(0, |transfer| transfer.room(self.unparsed.len()));
            room.clamp(READ_BYTES, READ_BYTES_MAX)
        }
    }

    /// How many bytes the driver may read next. A zero pauses it.
    #[inline]
    pub fn read_limit(&mut self, has_buffer_room: bool) -> usize {
        let limit = self.read_len_max();
        self.is_paused = limit == 0;
        self.read_size
            .large()
            .filter(|_| self.needs_more && has_buffer_room && limit > 0 && !self.holds_line())
            .unwrap_or(limit)
    }

    pub fn hold(&mut self, is_held: bool) {
        self.is_held = is_held;
    }

    /// True, once, when a paused driver may read again.
    pub fn unpause(&mut self) -> bool {
        self.is_paused && self.read_len_max() > 0 && mem::take(&mut self.is_paused)
    }

    /// Keeps what a round has not `taken` of new bytes. None at all are the end of the stream.
    #[inline]
    pub fn receive(&mut self, bytes: &[u8], taken: Option<usize>, buffers: &mut InputBuffers) {
        if self.is_ignored() {
            self.is_half_closed |= bytes.is_empty() && self.state == InputState::Watching;
        } else if bytes.is_empty() {
            self.state = InputState::Ended;
        } else {
            self.needs_more &= taken.is_some();
            if let rest @ [_, ..] = &bytes[taken.unwrap_or(0)..] {
                buffers.append(&mut self.unparsed, rest);
            }
        }
    }

    /// What is still to come of a large value, if the next bytes are worth a `fill_upload`.
    #[inline]
    pub fn fillable_len(&self) -> usize {
        let can_fill =
            |it: &&Upload| it.is_worth_filling() && self.is_caught_up() && self.shortage().is_none();
        self.upload().filter(can_fill).map_or(0, Upload::unread_len)
    }

    /// See [`Upload::fill`]. It must be fillable.
    pub fn fill_upload(
        &mut self,
        coming: (usize, &mut [u8]),
        read: impl FnOnce(&mut [IoSliceMut]) -> usize,
    ) -> (usize, usize) {
        match (self.fillable_len(), self.transfer.as_deref_mut()) {
            (1.., Some(Transfer { charge, content: Content::Upload(it) })) => it.fill(coming, charge, read),
            _ => unreachable!("it has no pages to fill"),
        }
    }

    /// The bytes that have waited, for `put_back`.
    pub fn take(&mut self) -> BytesMut {
        mem::take(&mut self.unparsed)
    }

    pub fn put_back(&mut self, mut unparsed: BytesMut, taken: usize) {
        debug_assert!(self.unparsed.is_empty(), "later input would be lost");
        unparsed.advance(taken);
        // What follows a long line must not keep that line's buffer.
        let is_oversized = taken + unparsed.capacity() > 4 * READ_BYTES_MAX && !self.holds_line();
        self.unparsed = if is_oversized { unparsed[..].into() } else { unparsed };
    }

    #[inline]
    pub fn read_round<'a>(
        &mut self,
        bytes: &'a [u8],
        (limits, payer): (Limits, Payer),
        router: &mut Router,
        cx: &mut Context,
    ) -> ParsedRound<'a> {
        debug_assert!(self.unparsed.is_empty(), "new input would overtake what has waited");
        let round;
        (round, self.parser) =
            Reader::new(self.parser, bytes, limits, router, cx).read(&mut self.transfer, payer);
        self.needs_more = round.stop != Stop::Enough;
        if self.read_size.needs_note(bytes.len(), self.transfer.is_some()) {
            let ParsedRound { taken, requests, .. } = round;
            let (input_len, upload_len) = (bytes.len(), self.upload_len());
            let has_rest = self.transfer.is_some() || taken < input_len;
            self.read_size.note(RoundInput { input_len, taken, requests, has_rest, upload_len });
        }
        round
    }

    /// See [`Parser::set_clearance`].
    pub fn set_clearance(&mut self, clearance: Clearance, may_log_in: bool) {
        self.parser.set_clearance(clearance, may_log_in);
    }

    pub fn take_denials(&mut self) -> u32 {
        self.parser.take_denials()
    }

    pub fn watch(&mut self) {
        if self.state != InputState::Quit {
            (self.is_half_closed, self.state) = (self.state == InputState::Ended, InputState::Watching);
        }
    }

    pub fn quit(&mut self) {
        self.state = InputState::Quit;
    }

    /// Ends here, unless that is in the middle of a request.
    pub fn end_between_requests(&mut self) {
        if self.unparsed.is_empty() && self.transfer.is_none() && !self.is_over() {
            self.state = if self.state == InputState::Open { InputState::Ended } else { InputState::Quit };
        }
    }

    /// Frees what is no longer needed.
    pub fn trim(&mut self, buffers: &mut InputBuffers) {
        if self.is_ignored() {
            self.unparsed.clear();
            (self.transfer, self.needs_more) = (None, true);
        }
        buffers.reclaim(&mut self.unparsed);
    }

    /// That of its transfer, if it has one.
    #[inline]
    pub fn charge(&self) -> Option<&Charge> {
        self.transfer.as_ref().map(|transfer| &transfer.charge)
    }

    #[inline]
    fn upload(&self) -> Option<&Upload> {
        self.transfer.as_ref().and_then(|transfer| transfer.upload())
    }

    /// The length of the value that is arriving, or zero.
    pub fn upload_len(&self) -> usize {
        self.upload().map_or(0, Upload::value_len)
    }

    pub fn holds_line(&self) -> bool {
        self.transfer.as_ref().is_some_and(|transfer| transfer.is_line())
    }

    pub fn shortage(&self) -> Option<Shortage> {
        self.charge().and_then(Charge::shortage)
    }

    pub fn resume_transfer(&mut self, permit: Option<Permit>) {
        self.transfer.as_mut().expect("it waits for its transfer").charge.resume(permit);
        self.needs_more = false;
    }

    /// Frees its transfer's memory. The client is told in the next round.
    pub fn refuse_transfer(&mut self) {
        self.transfer.as_mut().expect("only a transfer is refused").refuse();
        self.needs_more = false;
    }

    /// Where it stands, and what has not run, as a client would have sent it.
    pub fn detach(
        &mut self,
        peer: &Peer,
        tenant: Option<String>,
    ) -> Option<(ConnectionState, Vec<DetachedBytes>)> {
        let (protocol, skip, line_start) = self.parser.suspend();
        let mut bytes = vec![DetachedBytes::Bytes(line_start.into())];
        match self.transfer.take().map(|transfer| transfer.content) {
            Some(Content::Upload(upload)) => bytes.extend(upload.into_input()?),
            Some(Content::Line { is_refused: true }) => return None,
            _ => {}
        }
        bytes.push(DetachedBytes::Bytes(self.take().freeze()));
        let (user, has_quit) = (peer.user().map(str::to_owned), self.state == InputState::Quit);
        let listener = peer.listener.filter(|_| self.state != InputState::Watching)?;
        Some((
            ConnectionState { listener, peer: peer.address, protocol, user, skip, has_quit, tenant },
            bytes,
        ))
    }

    pub fn attach(&mut self, session: &ConnectionState, bytes: BytesMut) {
        self.parser.resume(session.protocol, session.skip);
        self.state = if session.has_quit { InputState::Quit } else { InputState::Open };
        (self.needs_more, self.unparsed) = (bytes.is_empty(), bytes);
    }
}
