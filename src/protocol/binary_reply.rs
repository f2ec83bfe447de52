//! Binary responses. Their header is a request's, with a status in the place of the vbucket.

use super::Request;
use super::binary::{HEADER_BYTES, Verb, decode};
use super::reply::Writer;
use crate::base::operation::{Mode, Outcome, Refusal};

const RESPONSE_MAGIC: u8 = 0x81;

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
pub struct Header {
    pub status: Status,
    pub extras_len: usize,
    pub key_len: usize,
    pub value_len: usize,
    pub cas: u64,
}

impl Header {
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

#[inline(always)]
pub fn put(out: &mut Writer, opcode: u8, opaque: u32, request: &Request, outcome: &Outcome) {
    let (verb, quiet) = decode(opcode);
    let key = if matches!(verb, Verb::GetWithKey | Verb::GetAndTouchWithKey) { request.key } else { &[] };
    let is_read = matches!(verb, Verb::Get | Verb::GetAndTouch) || !key.is_empty();
    let mut put_header = |header: Header| out.put(&header.bytes(opcode, opaque));
    let status = match outcome {
        Outcome::Found(item) => {
            let value_len = if is_read { item.value_len as usize } else { 0 };
            put_header(Header {
                extras_len: 4,
                key_len: key.len(),
                value_len,
                cas: item.cas,
                ..Header::default()
            });
            out.put(&item.flags.to_be_bytes());
            if !key.is_empty() {
                out.put(key);
            }
            if is_read {
                out.put_value(item);
            }
            return;
        }
        Outcome::Stored { .. } | Outcome::Counted { .. } if quiet => return,
        Outcome::Stored { cas, .. } => return put_header(Header { cas: *cas, ..Header::default() }),
        Outcome::Counted { number, cas, .. } => {
            put_header(Header { value_len: 8, cas: *cas, ..Header::default() });
            return out.put(&number.to_be_bytes());
        }
        Outcome::Missing if is_read && quiet => return,
        Outcome::Missing if !key.is_empty() => {
            put_header(Header { status: Status::NotFound, key_len: key.len(), ..Header::default() });
            return out.put(key);
        }
        Outcome::Missing => Status::NotFound,
        Outcome::Deleted => Status::Success,
        Outcome::Exists => Status::Exists,
        Outcome::NotStored if verb == Verb::Store(Mode::Add) => Status::Exists,
        Outcome::NotStored if verb == Verb::Store(Mode::Replace) => Status::NotFound,
        Outcome::NotStored => Status::NotStored,
        Outcome::NotANumber => Status::NotANumber,
        Outcome::Refused(Refusal::TooLarge) => Status::TooLarge,
        Outcome::Refused(Refusal::NoMemory) => Status::OutOfMemory,
    };
    put_status(out, opcode, opaque, status, status.message());
}

#[inline(never)]
pub fn put_status(out: &mut Writer, opcode: u8, opaque: u32, status: Status, body: &str) {
    if status != Status::Success || !decode(opcode).1 {
        out.put(&Header { status, value_len: body.len(), ..Header::default() }.bytes(opcode, opaque));
        out.put(body.as_bytes());
    }
}
