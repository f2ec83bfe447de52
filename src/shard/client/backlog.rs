//! The replies that a connection's socket has not taken.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use crate::shard::context::ConnectionId;
use crate::shard::output::Output;
use crate::shard::piece::Piece;
use crate::shard::replies::Replies;
use crate::store::Body;

/// How long a client may stand still before its values from flash make way for others. It doubles each time
/// that they have to be read again, so that a slow reader does not keep the disk busy.
const UNLOAD_MICROS: u64 = 40_000;
const UNLOAD_DOUBLINGS_MAX: u8 = 4;

#[derive(Default)]
pub struct ReplyBacklog {
    pieces: VecDeque<Piece>,
    /// The socket may have room, and it is the shard that has yet to offer them.
    awaits_send: bool,
    /// How often its values have lately been read from flash again.
    reloads: u8,
}

impl ReplyBacklog {
    pub fn pieces(&self) -> impl Iterator<Item = &Piece> {
        self.pieces.iter()
    }

    pub fn len(&self) -> usize {
        self.pieces().map(Piece::len).sum()
    }

    /// Without the values that it only refers to.
    pub fn owned_len(&self) -> usize {
        self.pieces().filter(|piece| matches!(piece, Piece::Owned(_))).map(Piece::len).sum()
    }

    pub fn keep(&mut self, pieces: VecDeque<Piece>) {
        assert!(self.pieces.is_empty(), "a round has run before the last one's replies were sent");
        debug_assert!(!pieces.iter().any(|it| matches!(it, Piece::Buffered(_))), "the output is reused");
        self.pieces = pieces;
    }

    pub fn awaits_send(&self) -> bool {
        self.awaits_send
    }

    /// False if it waits for that already.
    pub fn await_send(&mut self) -> bool {
        !mem::replace(&mut self.awaits_send, true)
    }

    pub fn take(&mut self) -> VecDeque<Piece> {
        self.reloads = (self.reloads + u8::from(self.has_unloaded())).min(UNLOAD_DOUBLINGS_MAX);
        self.awaits_send = false;
        mem::take(&mut self.pieces)
    }

    pub fn note_all_sent(&mut self) {
        self.reloads = self.reloads.saturating_sub(1);
    }

    pub fn has_unloaded(&self) -> bool {
        self.pieces().any(Piece::is_unloaded)
    }

    /// Whether its client has stood still for long enough, and its values could all be read from flash again.
    pub fn can_unload(&self, idle_micros: u64) -> bool {
        !self.awaits_send
            && idle_micros >= UNLOAD_MICROS << self.reloads
            && self.pieces().any(|piece| piece.orphan().is_some())
            && !self.pieces().any(Piece::has_last_copy)
    }

    pub fn unload(&mut self) {
        self.pieces.iter_mut().for_each(Piece::unload);
    }

    /// The values that have left the cache, if only closing the connection can free them.
    pub fn orphans(&self) -> impl Iterator<Item = &Arc<Body>> {
        let is_needed = self.pieces().any(Piece::has_last_copy);
        self.pieces().filter(move |_| is_needed).filter_map(Piece::orphan)
    }
}

/// Offers a connection's socket what was taken from its backlog.
pub fn resend(id: ConnectionId, pieces: VecDeque<Piece>, output: &mut Output) {
    if pieces.iter().any(Piece::is_unloaded) {
        let mut replies = Replies::default();
        replies.push_backlog(pieces);
        output.append(id, &mut replies);
    } else {
        pieces.into_iter().for_each(|piece| output.push(piece));
        output.seal(id);
    }
}
