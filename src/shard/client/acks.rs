//! Decides when input that earns no reply is acknowledged at once.
//!
//! TCP holds an acknowledgement back for 40 ms, to send it with the reply. A client with Nagle's algorithm
//! holds its next small write back until then. So after a `noreply`, or half a command, both would wait.

use std::mem;

use crate::shard::context::{ConnectionId, Context, Notice};

/// With so many silent rounds in a row, a connection is a stream of writes.
const STREAM_ROUNDS: u8 = 8;
/// A stream is acknowledged no more often than this, so that its client still gathers many writes in a packet.
const STREAM_ACK_MICROS: u64 = 500;
/// That takes a timer and a wake-up, which only a client that writes again this soon repays.
const NEXT_WRITE_MICROS_MAX: u64 = STREAM_ACK_MICROS / 4;
/// Nagle's algorithm sends no two segments under this size without an acknowledgement between them.
const SHORT_SEGMENT_BYTES: usize = 1200;
/// So a client that does gathers nothing, and is acknowledged at once for so many rounds.
const UNGATHERED_ROUNDS: u8 = 255;

pub enum AckDue {
    Never,
    Now,
    Later,
}

#[derive(Default)]
pub struct Acks {
    /// Since the last reply or acknowledgement.
    has_input: bool,
    silent_rounds: u8,
    was_input_short: bool,
    is_deferred: bool,
    undeferred_rounds: u8,
    sent_at: u64,
}

impl Acks {
    pub fn note_input(&mut self, len: usize) {
        let is_short = len < SHORT_SEGMENT_BYTES;
        if mem::replace(&mut self.was_input_short, is_short) && is_short && self.is_deferred {
            self.undeferred_rounds = UNGATHERED_ROUNDS;
        }
        self.has_input = true;
    }

    pub fn note_silent_round(&mut self) {
        self.silent_rounds = self.silent_rounds.saturating_add(1);
    }

    pub fn note_reply(&mut self) {
        (self.has_input, self.is_deferred, self.silent_rounds) = (false, false, 0);
    }

    /// For when the connection waits for its client. After `Now` nothing is owed.
    pub fn take(&mut self, now_micros: u64) -> AckDue {
        if !self.has_input {
            return AckDue::Never;
        }
        let until = self.sent_at + if self.is_deferred { STREAM_ACK_MICROS } else { NEXT_WRITE_MICROS_MAX };
        self.is_deferred =
            self.silent_rounds >= STREAM_ROUNDS && self.undeferred_rounds == 0 && now_micros < until;
        if self.is_deferred {
            return AckDue::Later;
        }
        self.undeferred_rounds = self.undeferred_rounds.saturating_sub(1);
        (self.has_input, self.sent_at) = (false, now_micros);
        AckDue::Now
    }
}

/// A shard's connections that may owe an acknowledgement.
#[derive(Default)]
pub struct AckSchedule {
    /// Those whose input has earned no reply in this turn.
    unanswered: Vec<ConnectionId>,
    /// Those of earlier turns whose acknowledgement waits, some twice or closed since, and until when.
    later: Vec<ConnectionId>,
    due_at: u64,
}

impl AckSchedule {
    #[inline]
    pub fn note_unanswered(&mut self, id: ConnectionId) {
        self.unanswered.push(id);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unanswered.is_empty() && self.later.is_empty()
    }

    /// `take` is [`Acks::take`] for a connection that waits for its client.
    pub fn run(&mut self, cx: &mut Context, mut take: impl FnMut(ConnectionId) -> Option<AckDue>) {
        if self.later.is_empty() || cx.now.micros >= self.due_at {
            self.unanswered.append(&mut self.later);
            self.due_at = cx.now.micros + STREAM_ACK_MICROS;
        }
        for id in self.unanswered.drain(..) {
            match take(id) {
                Some(AckDue::Now) => cx.notices.push(Notice::Acknowledge(id)),
                Some(AckDue::Later) if self.later.last() != Some(&id) => self.later.push(id),
                _ => {}
            }
        }
    }

    pub fn sleep_micros_max(&self) -> u64 {
        if self.later.is_empty() { u64::MAX } else { STREAM_ACK_MICROS }
    }
}
