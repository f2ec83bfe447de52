//! Decides when input that earns no reply is acknowledged at once.
//!
//! TCP holds an acknowledgement back for 40 ms, to send it with the reply. A client with Nagle's algorithm
//! holds its next small write back until then. So after a `noreply`, or half a command, both would wait.

use std::mem;

use crate::shard::context::Ack;

/// With so many silent rounds in a row, a connection is a stream of writes.
const STREAM_ROUNDS: u8 = 3;
/// Once told to, the kernel acknowledges a segment below 536 bytes when it is read. It may take a larger one
/// for a full one, and wait for a second. This leaves room for the frame of a TLS record.
const SMALL_INPUT_BYTES: u16 = 448;

#[derive(Default)]
pub struct Acks {
    /// Since the last reply or acknowledgement.
    input_bytes: u16,
    silent_rounds: u8,
    is_streaming: bool,
}

impl Acks {
    pub fn note_input(&mut self, len: usize) {
        self.input_bytes = self.input_bytes.saturating_add(len.try_into().unwrap_or(u16::MAX));
    }

    pub fn note_silent_round(&mut self) {
        self.silent_rounds = self.silent_rounds.saturating_add(1);
    }

    pub fn note_reply(&mut self) {
        *self = Self::default();
    }

    /// What is owed now that the connection waits for its client.
    pub fn take(&mut self) -> Option<Ack> {
        match mem::take(&mut self.input_bytes) {
            0 => None,
            ..SMALL_INPUT_BYTES if self.is_streaming => None,
            _ => {
                self.is_streaming = self.silent_rounds >= STREAM_ROUNDS;
                Some(if self.is_streaming { Ack::UntilNextReply } else { Ack::Once })
            }
        }
    }
}
