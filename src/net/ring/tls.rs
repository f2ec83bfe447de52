//! The sessions of the ring's TLS connections, and their records on the way in and out.
//!
//! Small replies are encrypted into one buffer, and leave with the turn's other sends. A large one is
//! written by its session, a part at a time, so that no more is encrypted than the socket takes.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;

use socket2::Socket;

use crate::net::by_connection::ByConnection;
use crate::shard::{ConnectionId, Output, Transmit};
use crate::sys::ring::{CHUNKS_MAX, Filled, Tag};
use crate::tls::{RECORD_BYTES_MAX, Session};

const CIPHERTEXT_BYTES_MAX: usize = 192 << 10;

/// A completed receive. It keeps its buffer until the turn's input has room for the plaintext.
pub struct Received {
    pub tag: Tag,
    pub content: TlsContent,
    pub goes_on: bool,
}

pub enum TlsContent {
    Records(Filled),
    Nothing,
    End,
}

/// The records of one transmit.
struct Encrypted {
    number: usize,
    records: Range<usize>,
    plaintext_len: usize,
}

#[derive(Default)]
pub struct RingTls {
    sessions: ByConnection<Box<Session>>,
    received: VecDeque<Received>,
    ciphertext: Vec<u8>,
    /// In the order of their numbers.
    encrypted: Vec<Encrypted>,
}

impl RingTls {
    pub fn open(&mut self, id: ConnectionId, session: Session) {
        self.sessions.insert(id, Box::new(session));
    }

    pub fn close(&mut self, id: ConnectionId, socket: &Socket) {
        if let Some(mut session) = self.sessions.remove(id) {
            session.close(socket);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sessions.len() == 0
    }

    #[inline]
    pub fn serves(&self, id: ConnectionId) -> bool {
        self.sessions.get(id).is_some()
    }

    pub fn session(&mut self, id: ConnectionId) -> Option<&mut Session> {
        self.sessions.get_mut(id).map(Box::as_mut)
    }

    pub fn push_received(&mut self, received: Received) {
        self.received.push_back(received);
    }

    pub fn pop_received(&mut self) -> Option<Received> {
        self.received.pop_front()
    }

    #[inline]
    pub fn has_received(&self) -> bool {
        !self.received.is_empty()
    }

    /// Forgets the records of the last turn.
    pub fn clear(&mut self) {
        self.ciphertext.clear();
        self.encrypted.clear();
    }

    /// False if the transmit must be written instead. Call it in the order of the numbers.
    pub fn encrypt(&mut self, output: &Output, number: usize) -> bool {
        let (transmit, start) = (&output.transmits()[number], self.ciphertext.len());
        let session = self.sessions.get_mut(transmit.connection).expect("it has a session");
        let is_small = transmit.len <= RECORD_BYTES_MAX && start + transmit.len <= CIPHERTEXT_BYTES_MAX;
        let plaintext = output.contiguous(transmit).filter(|_| is_small);
        let Some(plaintext_len) = plaintext.and_then(|bytes| session.encrypt(bytes, &mut self.ciphertext))
        else {
            return false;
        };
        self.encrypted.push(Encrypted { number, records: start..self.ciphertext.len(), plaintext_len });
        true
    }

    /// How much the socket took, or `None` if it is broken.
    pub fn write(&mut self, socket: &Socket, output: &Output, transmit: &Transmit) -> Option<usize> {
        let mut chunks: Vec<_> = output.chunks(transmit).take(CHUNKS_MAX).map(IoSlice::new).collect();
        self.session(transmit.connection)?.write(socket, &mut chunks).ok()
    }

    /// What the ring is to send, with the number of each transmit.
    #[inline]
    pub fn records(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.encrypted.iter().map(|it| (it.number, &self.ciphertext[it.records.clone()]))
    }

    /// Learns how much of its records the socket took, and returns how much of the transmit that is.
    pub fn sent(&mut self, id: ConnectionId, number: usize, accepted: usize) -> usize {
        let Encrypted { records, plaintext_len, .. } =
            &self.encrypted[self.encrypted.partition_point(|it| it.number < number)];
        let rest @ [_, ..] = &self.ciphertext[records.clone()][accepted..] else { return *plaintext_len };
        self.sessions.get_mut(id).expect("it has a session").keep_unsent(rest, *plaintext_len);
        0
    }
}
