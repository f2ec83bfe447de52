//! The requests that one connection has in flight, and the exact bytes that must answer them.

use std::collections::VecDeque;
use std::ops::Range;

use anyhow::{Result, bail};
use shardcached::base::operation::KEY_BYTES_MAX;

use crate::binary::{self, CAS_OFFSET, HEADER_BYTES, REQUEST, RESPONSE};
use crate::items::{KEY_BYTES, key, push_all, push_value};

#[derive(Clone, Copy)]
pub enum Protocol {
    Text,
    Meta,
    Binary,
}

/// The form of every request of a load.
#[derive(Clone, Copy)]
pub struct Shape {
    pub protocol: Protocol,
    pub key_bytes: usize,
    pub value_bytes: usize,
    /// Only for classic gets of one key.
    pub may_miss: bool,
}

/// A part of the expected reply that may turn out otherwise in a full cache.
enum Doubt {
    /// A miss of this key leaves it out.
    Hit(u64),
    /// memcached refuses a set now and then, when its eviction falls behind.
    Stored,
}

/// The keys that a connection remembers having missed.
const MISSED_MAX: usize = 64;

/// Holds the usual key at its end, so that a key can be longer or shorter than that.
struct KeyBuffer([u8; KEY_BYTES_MAX]);

impl Default for KeyBuffer {
    fn default() -> Self {
        Self([b'k'; KEY_BYTES_MAX])
    }
}

impl KeyBuffer {
    fn key(&mut self, id: u64, len: usize) -> &[u8] {
        self.0[KEY_BYTES_MAX - KEY_BYTES..].copy_from_slice(&key(id));
        &self.0[KEY_BYTES_MAX - len..]
    }
}

#[derive(Default)]
pub struct Batch {
    pub request: Vec<u8>,
    pub keys: u64,
    pub misses: u64,
    pub refusals: u64,
    /// The latest last. They outlast `clear`.
    pub missed: Vec<u64>,
    reply: Vec<u8>,
    doubts: VecDeque<(Range<usize>, Doubt)>,
    /// Where in `reply` the server chooses eight bytes itself.
    cas_offsets: Vec<usize>,
    checked_bytes: usize,
    key: KeyBuffer,
}

impl Batch {
    pub fn clear(&mut self) {
        self.request.clear();
        self.reply.clear();
        self.cas_offsets.clear();
        self.missed.drain(..self.missed.len().saturating_sub(MISSED_MAX));
        (self.keys, self.misses, self.refusals, self.checked_bytes) = (0, 0, 0, 0);
    }

    pub fn set(&mut self, Shape { protocol, key_bytes, value_bytes: size, may_miss }: Shape, id: u64) {
        let (key, mut digits) = (self.key.key(id, key_bytes), itoa::Buffer::new());
        let length = digits.format(size).as_bytes();
        match protocol {
            Protocol::Text => {
                push_all(&mut self.request, &[b"set ", key, b" 0 0 ", length, b"\r\n"]);
                push_data_block(&mut self.request, id, size);
                // A refusal has the same first letter.
                let start = self.reply.len() + 1;
                self.reply.extend_from_slice(b"STORED\r\n");
                self.doubts.extend(may_miss.then_some((start..self.reply.len(), Doubt::Stored)));
            }
            Protocol::Meta => {
                push_all(&mut self.request, &[b"ms ", key, b" ", length, b"\r\n"]);
                push_data_block(&mut self.request, id, size);
                self.reply.extend_from_slice(b"HD\r\n");
            }
            Protocol::Binary => {
                binary::push_head(&mut self.request, REQUEST, binary::SET, &[0; 8], key, size);
                push_value(&mut self.request, id, size);
                self.expect_packet(binary::SET, &[], 0);
            }
        }
        self.keys += 1;
    }

    /// One `get` line in the classic protocol; a request for each key in the others.
    pub fn get(
        &mut self,
        Shape { protocol, key_bytes, value_bytes: size, may_miss }: Shape,
        ids: impl Iterator<Item = u64>,
    ) {
        let mut digits = itoa::Buffer::new();
        let length = digits.format(size).as_bytes();
        if let Protocol::Text = protocol {
            self.request.extend_from_slice(b"get");
        }
        for id in ids {
            let key = self.key.key(id, key_bytes);
            match protocol {
                Protocol::Text => {
                    push_all(&mut self.request, &[b" ", key]);
                    let start = self.reply.len();
                    push_all(&mut self.reply, &[b"VALUE ", key, b" 0 ", length, b"\r\n"]);
                    push_data_block(&mut self.reply, id, size);
                    self.doubts.extend(may_miss.then_some((start..self.reply.len(), Doubt::Hit(id))));
                }
                Protocol::Meta => {
                    push_all(&mut self.request, &[b"mg ", key, b" f v\r\n"]);
                    push_all(&mut self.reply, &[b"VA ", length, b" f0\r\n"]);
                    push_data_block(&mut self.reply, id, size);
                }
                Protocol::Binary => {
                    binary::push_head(&mut self.request, REQUEST, binary::GET, &[], key, 0);
                    self.expect_packet(binary::GET, &[0; 4], size);
                    push_value(&mut self.reply, id, size);
                }
            }
            self.keys += 1;
        }
        if let Protocol::Text = protocol {
            self.request.extend_from_slice(b"\r\n");
            self.reply.extend_from_slice(b"END\r\n");
        }
    }

    pub fn no_op(&mut self, protocol: Protocol) {
        if let Protocol::Binary = protocol {
            binary::push_head(&mut self.request, REQUEST, binary::NO_OP, &[], &[], 0);
            self.expect_packet(binary::NO_OP, &[], 0);
        } else {
            // Not `mn`, which other servers lack.
            self.request.extend_from_slice(b"get absent\r\n");
            self.reply.extend_from_slice(b"END\r\n");
        }
    }

    fn expect_packet(&mut self, opcode: u8, extras: &[u8], size: usize) {
        self.cas_offsets.push(self.reply.len() + CAS_OFFSET);
        binary::push_head(&mut self.reply, RESPONSE, opcode, extras, &[], size);
    }

    /// Checks the next bytes from the server, and says whether the reply is now whole.
    pub fn check(&mut self, mut received: &[u8]) -> Result<bool> {
        while let Some((part, doubt)) =
            self.doubts.pop_front_if(|(part, _)| part.start < self.checked_bytes + received.len())
        {
            let before;
            (before, received) = received.split_at(part.start - self.checked_bytes);
            self.compare(before)?;
            match doubt {
                _ if received[0] == self.reply[part.start] => {}
                Doubt::Hit(id) => {
                    (self.checked_bytes, self.misses) = (part.end, self.misses + 1);
                    self.missed.push(id);
                }
                Doubt::Stored => self.expect_refusal(part),
            }
        }
        self.compare(received)
    }

    fn expect_refusal(&mut self, stored: Range<usize>) {
        let refusal = &b"SERVER_ERROR out of memory storing object\r\n"[1..];
        let shift = refusal.len() - stored.len();
        self.reply.splice(stored, refusal.iter().copied());
        self.doubts.iter_mut().for_each(|(part, _)| *part = part.start + shift..part.end + shift);
        self.refusals += 1;
    }

    fn compare(&mut self, received: &[u8]) -> Result<bool> {
        let (start, end) = (self.checked_bytes, self.checked_bytes + received.len());
        for &cas in &self.cas_offsets {
            let (from, to) = (cas.max(start), (cas + HEADER_BYTES - CAS_OFFSET).min(end));
            if from < to {
                self.reply[from..to].copy_from_slice(&received[from - start..to - start]);
            }
        }
        let expected = &self.reply[start..];
        if !expected.starts_with(received) {
            let same = expected.iter().zip(received).take_while(|(a, b)| a == b).count();
            let excerpt = |bytes: &[u8]| {
                bytes[same.saturating_sub(20)..bytes.len().min(same + 40)].escape_ascii().to_string()
            };
            bail!("wrong reply: expected \"{}\", got \"{}\"", excerpt(expected), excerpt(received));
        }
        self.checked_bytes = end;
        Ok(end == self.reply.len())
    }
}

fn push_data_block(out: &mut Vec<u8>, id: u64, size: usize) {
    push_value(out, id, size);
    out.extend_from_slice(b"\r\n");
}
