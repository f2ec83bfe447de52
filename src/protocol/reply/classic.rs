//! Replies to the classic text commands.

use super::writer::Writer;
use crate::base::operation::{Item, Op, Outcome, Refusal};

#[inline(always)]
pub fn put_retrieved(out: &mut Writer, key: &[u8], item: &Item, with_cas: bool) {
    out.put(b"VALUE ");
    out.put_key(key);
    out.put(b" ");
    out.put_number(item.flags.into());
    out.put(b" ");
    out.put_number(item.value_len.into());
    if with_cas {
        out.put(b" ");
        out.put_number(item.cas);
    }
    out.put(b"\r\n");
    out.put_value(item);
    out.put(b"\r\n");
}

pub fn line(op: &Op, outcome: &Outcome) -> &'static str {
    match outcome {
        Outcome::Found(_) => "TOUCHED",
        Outcome::Missing => "NOT_FOUND",
        Outcome::Stored { .. } | Outcome::Counted { .. } => "STORED",
        Outcome::NotStored => "NOT_STORED",
        Outcome::Exists => "EXISTS",
        Outcome::Deleted => "DELETED",
        Outcome::NotANumber => "CLIENT_ERROR cannot increment or decrement non-numeric value",
        Outcome::Refused(Refusal::TooLarge) => "SERVER_ERROR object too large for cache",
        Outcome::Refused(_) if matches!(op, Op::Count(_) | Op::Delete(_)) => "SERVER_ERROR out of memory",
        Outcome::Refused(_) => "SERVER_ERROR out of memory storing object",
    }
}
