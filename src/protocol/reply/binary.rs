//! Responses of the binary protocol.

use super::writer::Writer;
use crate::base::operation::{Mode, Outcome, Refusal};
use crate::protocol::packet::{ResponseHeader as Header, Status, Verb, decode};

#[inline(always)]
pub fn put(out: &mut Writer, opcode: u8, opaque: u32, key: &[u8], outcome: &Outcome) {
    let (verb, quiet) = decode(opcode);
    let key = if matches!(verb, Verb::GetWithKey | Verb::GetAndTouchWithKey) { key } else { &[] };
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
