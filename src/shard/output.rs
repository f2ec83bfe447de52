//! The replies of one turn, in the memory from which they are sent.
//!
//! Sends never wait, so this memory is free again by the next turn. What a socket did not take is
//! copied to its connection's backlog: a client that does not read holds none of it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::{iter, mem};

use bytes::Bytes;

use super::context::ConnectionId;
use super::expansion::{ExpandedPages, Expansion};
use super::piece::Piece;
use super::replies::{Deferred, Part, Replies};
use crate::protocol::reply::{Rendered, ReplyBuffer};
use crate::store::{Body, Pool};
use crate::sys::mapping::Mapping;

/// The part that a driver registers with the kernel.
const REGISTERED_BYTES: usize = 256 << 10;
/// Beyond this no more rounds start in a turn.
const FULL_BYTES: usize = 192 << 10;
/// Beyond this a turn sends no more large replies, so that copying them delays no small one for long.
const SEND_BYTES_MAX: usize = 4 << 20;
const LARGE_REPLY_BYTES: usize = 32 << 10;
const MAPPED_BYTES: usize = 2 << 20;
/// Rounds that have started finish, whatever their replies turn out to weigh.
pub const OVERRUN_BYTES: usize = MAPPED_BYTES - FULL_BYTES;

/// All that one connection sends in this turn.
pub struct Transmit {
    pub connection: ConnectionId,
    pub len: usize,
    /// How much of that is sent by reference.
    pub referenced_len: usize,
    pieces: Range<usize>,
}

pub struct Output {
    buffer: Mapping,
    len: usize,
    /// Where the bytes start that no piece covers yet.
    loose_from: usize,
    touched: usize,
    pieces: Vec<Piece>,
    /// How many of the pieces, and of the bytes, are addressed to a connection.
    sealed: (usize, usize),
    transmits: Vec<Transmit>,
    /// Their length together.
    send_bytes: usize,
    /// Connections whose round ended with nothing to send.
    silent: Vec<ConnectionId>,
    /// The replies of the round under way, up to the last that was deferred.
    deferred: Replies,
    /// Rounds that have ended with deferred replies.
    unready: Vec<(ConnectionId, Replies)>,
}

impl Output {
    pub(super) fn new() -> Self {
        let buffer = Mapping::new(MAPPED_BYTES);
        let (pieces, transmits, silent, deferred, unready) = Default::default();
        Self {
            buffer,
            len: 0,
            loose_from: 0,
            touched: 0,
            pieces,
            sealed: (0, 0),
            transmits,
            send_bytes: 0,
            silent,
            deferred,
            unready,
        }
    }

    /// The memory, and how much of it keeps its pages for as long as the shard lives.
    pub fn memory_to_register(&self) -> (&Mapping, usize) {
        (&self.buffer, REGISTERED_BYTES)
    }

    pub fn transmits(&self) -> &[Transmit] {
        &self.transmits
    }

    /// The transmit's bytes, if they are in one piece.
    #[inline]
    pub fn contiguous(&self, transmit: &Transmit) -> Option<&[u8]> {
        match &self.pieces[transmit.pieces.clone()] {
            [Piece::Buffered(range)] => Some(&self.buffer.bytes()[range.clone()]),
            [Piece::Owned(bytes)] => Some(bytes),
            _ => None,
        }
    }

    pub fn chunks(&self, transmit: &Transmit) -> impl Iterator<Item = &[u8]> {
        self.pieces[transmit.pieces.clone()].iter().flat_map(|piece| {
            let (bytes, pages) = match piece {
                Piece::Buffered(range) => (Some(&self.buffer.bytes()[range.clone()]), None),
                Piece::Owned(bytes) => (Some(&bytes[..]), None),
                Piece::Body(body, offset) => (None, Some(body.slices(*offset))),
                Piece::Unloaded(..) => unreachable!("it is read before it is sent"),
            };
            bytes.into_iter().chain(pages.into_iter().flatten())
        })
    }

    #[inline]
    pub(super) fn is_full(&self) -> bool {
        self.len > FULL_BYTES
    }

    /// Whether `commit_copied` may be given pages. Deferred replies come back into the buffer later.
    #[inline]
    pub(super) fn has_room_for_pages(&self) -> bool {
        self.len + self.deferred.len() <= FULL_BYTES
    }

    /// Where the next reply is rendered, to be followed by `commit`.
    #[inline(always)]
    pub(super) fn room(&mut self) -> &mut ReplyBuffer {
        self.buffer.bytes_mut()[self.len..].first_chunk_mut().expect("the rounds of a turn are bounded")
    }

    #[inline(always)]
    pub(super) fn commit(&mut self, len: usize, body: Option<(usize, &Arc<Body>)>) {
        if let Some((at, body)) = body {
            self.bundle_loose(self.len + at);
            let body = Arc::clone(body);
            self.push_in_place(|| Piece::Body(body, 0));
        }
        self.len += len;
    }

    /// `commit` for a value whose pages have been copied, and so go into the buffer too.
    #[inline]
    pub(super) fn commit_copied(&mut self, rendered: Rendered, pages: &[u8]) {
        if let (Some(at), [_, ..]) = (rendered.body_at, pages) {
            let reply = &mut self.buffer.bytes_mut()[self.len..];
            reply.copy_within(at..rendered.len, at + pages.len());
            reply[at..][..pages.len()].copy_from_slice(pages);
        }
        self.len += rendered.len + pages.len();
    }

    /// Renders and commits the reply of a read whose value has been expanded. False if that took pages of its own.
    pub(super) fn commit_expanded(&mut self, expansion: &Expansion, pool: &Arc<Pool>) -> bool {
        let may_copy = self.has_room_for_pages();
        match expansion.render(self.room(), may_copy, pool) {
            (rendered, ExpandedPages::ToCopy(pages)) => {
                self.commit_copied(rendered, pages);
                true
            }
            (rendered, ExpandedPages::Shared(body)) => {
                self.commit(rendered.len, rendered.body_at.zip(Some(&body)));
                false
            }
        }
    }

    /// `commit` for a value whose pages start at an offset.
    pub(super) fn commit_from(&mut self, rendered: Rendered, pages: Option<(Arc<Body>, usize)>) {
        if let Some((at, (body, offset))) = rendered.body_at.zip(pages) {
            self.bundle_loose(self.len + at);
            self.pieces.push(Piece::Body(body, offset));
        }
        self.len += rendered.len;
    }

    pub(super) fn put(&mut self, bytes: &[u8]) {
        self.buffer.bytes_mut()[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    /// Keeps the place of a reply that is not ready. Nothing of its round is sent until it is.
    #[cold]
    pub(super) fn defer(&mut self, deferred: Box<Deferred>) {
        let mut replies = Replies::default();
        self.take_unsealed(&mut replies);
        replies.defer(deferred);
        self.deferred = replies;
    }

    pub(super) fn drain_unready(&mut self) -> impl Iterator<Item = (ConnectionId, Replies)> {
        self.unready.drain(..)
    }

    #[inline]
    fn bundle_loose(&mut self, end: usize) {
        if end > self.loose_from {
            let start = mem::replace(&mut self.loose_from, end);
            self.push_in_place(|| Piece::Buffered(start..end));
        }
    }

    /// `Vec::push` would build it on the stack, and reading that back waits for the stores of the whole reply.
    #[inline(always)]
    fn push_in_place(&mut self, piece: impl FnOnce() -> Piece) {
        self.pieces.extend(iter::once_with(piece));
    }

    pub(super) fn push(&mut self, piece: Piece) {
        self.bundle_loose(self.len);
        if piece.len() > 0 {
            self.pieces.push(piece);
        }
    }

    /// Addresses all that was added since the last call.
    #[inline]
    pub(super) fn seal(&mut self, connection: ConnectionId) {
        if self.deferred.is_unready() {
            return self.seal_unready(connection);
        }
        self.bundle_loose(self.len);
        let pieces = self.sealed.0..self.pieces.len();
        self.sealed = (self.pieces.len(), self.len);
        let (mut len, mut referenced_len) = (0, 0);
        for piece in &self.pieces[pieces.clone()] {
            len += piece.len();
            referenced_len += if matches!(piece, Piece::Body(..)) { piece.len() } else { 0 };
        }
        self.send_bytes += len;
        match len {
            0 => self.silent.push(connection),
            _ => self.transmits.push(Transmit { connection, len, referenced_len, pieces }),
        }
    }

    #[cold]
    fn seal_unready(&mut self, connection: ConnectionId) {
        let mut replies = Replies::default();
        self.take_unsealed(&mut replies);
        self.unready.push((connection, replies));
    }

    /// Moves the replies that were committed since the last `seal` out of the output, into empty `replies`.
    pub(super) fn take_unsealed(&mut self, replies: &mut Replies) {
        if self.deferred.is_unready() {
            *replies = mem::take(&mut self.deferred);
        }
        self.bundle_loose(self.len);
        for piece in self.pieces.drain(self.sealed.0..) {
            match piece {
                Piece::Buffered(range) => replies.push(&self.buffer.bytes()[range], None),
                Piece::Owned(bytes) => replies.push(&bytes, None),
                Piece::Body(body, _) => replies.push(&[], Some((0, &body))),
                Piece::Unloaded(..) => unreachable!("it is read before it is sent"),
            }
        }
        self.touched = self.touched.max(self.len);
        (self.len, self.loose_from) = (self.sealed.1, self.sealed.1);
    }

    /// Takes all the replies of a round, and seals them.
    pub(super) fn append(&mut self, connection: ConnectionId, replies: &mut Replies) {
        if replies.is_unready() {
            return self.unready.push((connection, mem::take(replies)));
        }
        while let Some((before, part)) = replies.pop_part() {
            let Part::Piece(piece) = part else { unreachable!("no reply needs a read") };
            self.put(before);
            self.push(piece);
        }
        self.put(replies.last_bytes());
        self.seal(connection);
    }

    /// Treats the rounds of these connections as having nothing to send.
    pub(super) fn silence(&mut self, is_silenced: impl Fn(ConnectionId) -> bool) {
        let silenced = self.transmits.extract_if(.., |transmit| is_silenced(transmit.connection));
        self.silent.extend(silenced.map(|transmit| transmit.connection));
    }

    #[inline]
    pub(super) fn pop_silent(&mut self) -> Option<ConnectionId> {
        self.silent.pop()
    }

    #[inline]
    pub(super) fn has_enough_to_send(&self) -> bool {
        self.send_bytes >= SEND_BYTES_MAX
    }

    /// Takes out the large transmits that are too much for this turn, and gives their pieces to `keep`.
    pub(super) fn postpone_excess(&mut self, mut keep: impl FnMut(ConnectionId, VecDeque<Piece>)) {
        let (mut transmits, mut bytes) = (mem::take(&mut self.transmits), 0);
        let is_excess = |transmit: &mut Transmit| {
            bytes += transmit.len;
            bytes - transmit.len >= SEND_BYTES_MAX && transmit.referenced_len >= LARGE_REPLY_BYTES
        };
        for transmit in transmits.extract_if(.., is_excess) {
            keep(transmit.connection, self.rest(&transmit, 0));
            self.pieces[transmit.pieces].fill(Piece::Buffered(0..0));
        }
        self.transmits = transmits;
    }

    /// Lets go of the values of a transmit that has been reported, since the next turn may be a second away.
    #[inline]
    pub(super) fn release(&mut self, number: usize) {
        if self.transmits[number].referenced_len > 0 {
            self.pieces[self.transmits[number].pieces.clone()].fill(Piece::Buffered(0..0));
        }
    }

    /// Copies what follows the first `sent` bytes of a transmit out of the turn's memory.
    pub(super) fn rest(&self, transmit: &Transmit, mut sent: usize) -> VecDeque<Piece> {
        let rest_of = |piece: &Piece| {
            let skipped = sent.min(piece.len());
            sent -= skipped;
            let mut rest = (skipped < piece.len()).then(|| piece.clone())?;
            rest.advance(skipped);
            Some(match rest {
                Piece::Buffered(range) => Piece::Owned(Bytes::copy_from_slice(&self.buffer.bytes()[range])),
                other => other,
            })
        };
        self.pieces[transmit.pieces.clone()].iter().filter_map(rest_of).collect()
    }

    #[inline]
    pub(super) fn clear(&mut self) {
        self.touched = self.touched.max(self.len);
        (self.len, self.loose_from, self.sealed, self.send_bytes) = (0, 0, (0, 0), 0);
        self.pieces.clear();
        self.transmits.clear();
    }

    /// Gives back the memory that an unusually heavy turn touched. Only between turns.
    pub(super) fn shrink(&mut self) {
        if mem::take(&mut self.touched) > REGISTERED_BYTES {
            self.buffer.release(REGISTERED_BYTES..MAPPED_BYTES);
        }
    }
}
