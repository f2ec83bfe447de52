//! The packets of the binary protocol. A response has a status in the place of the vbucket.
//!
//! ```text
//! | magic 1 | opcode 1 | key len 2 | extras len 1 | type 1 | vbucket 2 | body len 4 | opaque 4 | CAS 8 |
//! | extras | key | value |
//! ```

use crate::base::operation::Mode;

pub const REQUEST_MAGIC: u8 = 0x80;
const RESPONSE_MAGIC: u8 = 0x81;
pub const HEADER_BYTES: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Get,
    GetWithKey,
    Touch,
    GetAndTouch,
    GetAndTouchWithKey,
    Store(Mode),
    Delete,
    Increment,
    Decrement,
    Quit,
    Flush,
    Noop,
    Version,
    Stat,
    SaslList,
    SaslAuth,
    Unknown,
}

/// An opcode's verb, and whether it is the quiet form.
#[inline(always)]
pub fn decode(opcode: u8) -> (Verb, bool) {
    const VERBS: [(Verb, bool); 256] = {
        let forms: [(Verb, usize, Option<usize>); 21] = [
            (Verb::Get, 0x00, Some(0x09)),
            (Verb::Store(Mode::Set), 0x01, Some(0x11)),
            (Verb::Store(Mode::Add), 0x02, Some(0x12)),
            (Verb::Store(Mode::Replace), 0x03, Some(0x13)),
            (Verb::Delete, 0x04, Some(0x14)),
            (Verb::Increment, 0x05, Some(0x15)),
            (Verb::Decrement, 0x06, Some(0x16)),
            (Verb::Quit, 0x07, Some(0x17)),
            (Verb::Flush, 0x08, Some(0x18)),
            (Verb::Noop, 0x0a, None),
            (Verb::Version, 0x0b, None),
            (Verb::GetWithKey, 0x0c, Some(0x0d)),
            (Verb::Store(Mode::Append), 0x0e, Some(0x19)),
            (Verb::Store(Mode::Prepend), 0x0f, Some(0x1a)),
            (Verb::Stat, 0x10, None),
            (Verb::Touch, 0x1c, None),
            (Verb::GetAndTouch, 0x1d, Some(0x1e)),
            (Verb::SaslList, 0x20, None),
            (Verb::SaslAuth, 0x21, None),
            (Verb::SaslAuth, 0x22, None),
            (Verb::GetAndTouchWithKey, 0x23, Some(0x24)),
        ];
        let (mut verbs, mut index) = ([(Verb::Unknown, false); 256], 0);
        while index < forms.len() {
            let (verb, loud, quiet) = forms[index];
            verbs[loud] = (verb, false);
            if let Some(quiet) = quiet {
                verbs[quiet] = (verb, true);
            }
            index += 1;
        }
        verbs
    };
    VERBS[usize::from(opcode)]
}

#[inline(always)]
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    *bytes[at..].first_chunk().expect("the length was checked")
}

#[inline(always)]
pub fn opaque(header: &[u8; HEADER_BYTES]) -> u32 {
    u32::from_ne_bytes(field(header, 12))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    #[default]
    Success = 0x00,
    NotFound = 0x01,
    Exists = 0x02,
    TooLarge = 0x03,
    InvalidArguments = 0x04,
    NotStored = 0x05,
    NotANumber = 0x06,
    AuthFailure = 0x20,
    UnknownCommand = 0x81,
    OutOfMemory = 0x82,
}

impl Status {
    pub const fn message(self) -> &'static str {
        match self {
            Self::Success => "",
            Self::NotFound => "Not found",
            Self::Exists => "Data exists for key.",
            Self::TooLarge => "Too large.",
            Self::InvalidArguments => "Invalid arguments",
            Self::NotStored => "Not stored.",
            Self::NotANumber => "Non-numeric server-side value for incr or decr",
            Self::AuthFailure => "Auth failure.",
            Self::UnknownCommand => "Unknown command",
            Self::OutOfMemory => "Out of memory",
        }
    }
}

#[derive(Default)]
pub struct ResponseHeader {
    pub status: Status,
    pub extras_len: usize,
    pub key_len: usize,
    pub value_len: usize,
    pub cas: u64,
}

impl ResponseHeader {
    #[inline(always)]
    pub fn bytes(&self, opcode: u8, opaque: u32) -> [u8; HEADER_BYTES] {
        let mut bytes = [0; HEADER_BYTES];
        (bytes[0], bytes[1], bytes[4], bytes[7]) =
            (RESPONSE_MAGIC, opcode, self.extras_len as u8, self.status as u8);
        bytes[2..4].copy_from_slice(&(self.key_len as u16).to_be_bytes());
        bytes[8..12]
            .copy_from_slice(&((self.extras_len + self.key_len + self.value_len) as u32).to_be_bytes());
        bytes[12..16].copy_from_slice(&opaque.to_ne_bytes());
        bytes[16..].copy_from_slice(&self.cas.to_be_bytes());
        bytes
    }
}
