//! The TLS records that a ring sends in one turn.
//!
//! Small replies are encrypted into one buffer, and leave with the turn's other sends. A large one is
//! written by its session, a part at a time, so that no more is encrypted than the socket takes.

use std::ops::Range;

use crate::shard::Output;
use crate::tls::{RECORD_BYTES_MAX, Session};

const BYTES_MAX: usize = 192 << 10;

/// The records of one transmit.
struct Encrypted {
    number: usize,
    records: Range<usize>,
    plaintext_len: usize,
}

#[derive(Default)]
pub struct Ciphertext {
    bytes: Vec<u8>,
    /// In the order of their numbers.
    encrypted: Vec<Encrypted>,
}

impl Ciphertext {
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.encrypted.clear();
    }

    /// `None` if the transmit must be written instead. Call it in the order of the numbers.
    pub fn add(&mut self, session: &mut Session, output: &Output, number: usize) -> Option<()> {
        let (transmit, start) = (&output.transmits()[number], self.bytes.len());
        let is_small = transmit.len <= RECORD_BYTES_MAX && start + transmit.len <= BYTES_MAX;
        let plaintext_len =
            session.encrypt(output.contiguous(transmit).filter(|_| is_small)?, &mut self.bytes)?;
        self.encrypted.push(Encrypted { number, records: start..self.bytes.len(), plaintext_len });
        Some(())
    }

    /// What the ring is to send, with the number of each transmit.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.encrypted.iter().map(|it| (it.number, &self.bytes[it.records.clone()]))
    }

    /// Learns how much of its records the socket took, and returns how much of the transmit that is.
    pub fn sent(&self, session: &mut Session, number: usize, accepted: usize) -> usize {
        let Encrypted { records, plaintext_len, .. } =
            &self.encrypted[self.encrypted.partition_point(|it| it.number < number)];
        let rest @ [_, ..] = &self.bytes[records.clone()][accepted..] else { return *plaintext_len };
        session.keep_unsent(rest, *plaintext_len);
        0
    }
}
