//! How an item lies in a segment: packed, unaligned, little-endian.
//!
//! ```text
//! | shape 4 | expiry 4 | last access 4 | CAS 8 | key | client flags 4? | body slot 4? | inline |
//!
//! shape:  31      20 19         8 7       0
//!        | state    | inline len | key len |
//! ```
//!
//! A shape with no key is a gap of `4 + inline len` bytes, left by a value that shrank in place.

use crate::base::keys;
use crate::base::operation::PAGE_BYTES;
use crate::store::policy::Use;

pub const HEADER_BYTES: usize = 20;
const GAP_BYTES_MIN: usize = 4;
const _: () = assert!(PAGE_BYTES == 1 << 12, "an inline length has twelve bits");

pub const DEAD: u32 = 1 << 20;
pub const FETCHED: u32 = 1 << 21;
pub const STALE: u32 = 1 << 22;
/// A reader has won the right to refill it.
pub const CLAIMED: u32 = 1 << 23;
/// It is in the partition's hot table.
pub const PUBLISHED: u32 = 1 << 24;
const HAS_FLAGS: u32 = 1 << 25;
pub const HAS_BODY: u32 = 1 << 26;
/// Two bits for its [`Use`].
const MARK_SHIFT: u32 = 27;
/// It is a stub, whose inline bytes say where on flash its value is.
pub const ON_FLASH: u32 = 1 << 29;
pub const COMPRESSED: u32 = 1 << 30;
/// The bits of the forms other than the plain one.
pub const NOT_PLAIN: u32 = ON_FLASH | COMPRESSED;
/// Its value is read often or does not compress, and is left alone for this pass through its queue.
pub const STAYS_PLAIN: u32 = 1 << 31;

/// The state bits for `mark`.
#[inline]
pub fn mark_state(mark: Use) -> u32 {
    (mark as u32) << MARK_SHIFT
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Header {
    shape: u32,
    pub expiry: u32,
    pub last_access: u32,
    pub cas: u64,
}

#[inline]
fn u32_at(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(*bytes[at..].first_chunk().expect("a whole record"))
}

impl Header {
    #[inline]
    pub fn read(record: &[u8]) -> Self {
        let bytes: &[u8; HEADER_BYTES] = record.first_chunk().expect("a whole record");
        Self {
            shape: u32_at(bytes, 0),
            expiry: u32_at(bytes, 4),
            last_access: u32_at(bytes, 8),
            cas: u64::from_le_bytes(*bytes.last_chunk().expect("eight of twenty bytes")),
        }
    }

    #[inline]
    pub fn write(&self, record: &mut [u8]) {
        let bytes: &mut [u8; HEADER_BYTES] = record.first_chunk_mut().expect("a whole record");
        bytes[..4].copy_from_slice(&self.shape.to_le_bytes());
        bytes[4..8].copy_from_slice(&self.expiry.to_le_bytes());
        bytes[8..12].copy_from_slice(&self.last_access.to_le_bytes());
        bytes[12..].copy_from_slice(&self.cas.to_le_bytes());
    }

    #[inline]
    pub fn is(&self, state: u32) -> bool {
        self.shape & state != 0
    }

    /// Those of the bits in `state` that are set.
    #[inline]
    pub fn state(&self, state: u32) -> u32 {
        self.shape & state
    }

    #[inline]
    pub fn set(&mut self, state: u32) {
        self.shape |= state;
    }

    #[inline]
    pub fn clear(&mut self, state: u32) {
        self.shape &= !state;
    }

    #[inline]
    pub fn mark(&self) -> Use {
        Use::from_bits(self.shape >> MARK_SHIFT)
    }

    #[inline]
    pub fn set_mark(&mut self, mark: Use) {
        self.shape = self.shape & !(3 << MARK_SHIFT) | mark_state(mark);
    }

    #[inline]
    pub fn record_len(&self) -> usize {
        inline_start(self.shape) + inline_len(self.shape)
    }

    #[inline]
    pub fn flags(&self, record: &[u8]) -> u32 {
        if self.is(HAS_FLAGS) { u32_at(record, HEADER_BYTES + key_len(self.shape)) } else { 0 }
    }

    #[inline(always)]
    pub fn body_slot(&self, record: &[u8]) -> Option<usize> {
        self.is(HAS_BODY).then(|| u32_at(record, inline_start(self.shape) - 4) as usize)
    }

    #[inline]
    pub fn inline<'a>(&self, record: &'a [u8]) -> &'a [u8] {
        &record[inline_start(self.shape)..self.record_len()]
    }
}

#[inline]
fn key_len(shape: u32) -> usize {
    shape as usize & 0xff
}

#[inline]
fn inline_len(shape: u32) -> usize {
    (shape as usize >> 8) & 0xfff
}

#[inline]
fn inline_start(shape: u32) -> usize {
    let optional = usize::from(shape & HAS_FLAGS != 0) + usize::from(shape & HAS_BODY != 0);
    HEADER_BYTES + key_len(shape) + 4 * optional
}

#[inline]
pub fn key(record: &[u8]) -> &[u8] {
    &record[HEADER_BYTES..][..usize::from(record[0])]
}

/// The length of the record or gap at the start of `bytes`, and whether it is a live item.
#[inline]
pub fn measure(bytes: &[u8]) -> (usize, bool) {
    let shape = u32_at(bytes, 0);
    match key_len(shape) {
        0 => (GAP_BYTES_MIN + inline_len(shape), false),
        _ => (inline_start(shape) + inline_len(shape), shape & DEAD == 0),
    }
}

/// Whether a record of `new_len` bytes can take the place of one of `old_len`.
#[inline]
pub fn fits_over(new_len: usize, old_len: usize) -> bool {
    new_len == old_len || (GAP_BYTES_MIN..PAGE_BYTES).contains(&old_len.wrapping_sub(new_len))
}

pub fn write_gap(gap: &mut [u8]) {
    let shape = ((gap.len() - GAP_BYTES_MIN) as u32) << 8;
    gap[..GAP_BYTES_MIN].copy_from_slice(&shape.to_le_bytes());
}

/// An item about to be written.
#[derive(Clone, Copy)]
pub struct Draft<'a> {
    pub key: &'a [u8],
    pub inline: &'a [u8],
    pub flags: u32,
    pub state: u32,
    pub expiry: u32,
    pub last_access: u32,
    pub cas: u64,
}

impl Draft<'_> {
    #[inline]
    pub fn header(&self, has_body: bool) -> Header {
        assert!((1..=0xff).contains(&self.key.len()) && self.inline.len() < PAGE_BYTES);
        let optional = if self.flags == 0 { 0 } else { HAS_FLAGS } | if has_body { HAS_BODY } else { 0 };
        let shape = self.key.len() as u32 | (self.inline.len() as u32) << 8 | self.state | optional;
        Header { shape, expiry: self.expiry, last_access: self.last_access, cas: self.cas }
    }

    #[inline(always)]
    pub fn write(&self, header: &Header, body_slot: Option<usize>, record: &mut [u8]) {
        header.write(record);
        let mut at = HEADER_BYTES + self.key.len();
        keys::copy(&mut record[HEADER_BYTES..], self.key);
        let mut put_optional = |field: u32| {
            record[at..at + 4].copy_from_slice(&field.to_le_bytes());
            at += 4;
        };
        if self.flags != 0 {
            put_optional(self.flags);
        }
        if let Some(slot) = body_slot {
            put_optional(slot as u32);
        }
        record[at..at + self.inline.len()].copy_from_slice(self.inline);
    }
}
