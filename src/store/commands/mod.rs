//! The rules of the cache: what each operation does to an item.

mod arithmetic;
mod delete;
mod join;
mod read;
mod transaction;
mod write;

pub use arithmetic::is_number;
pub use transaction::{Applied, Transaction};

use super::memory::body::Body;
use crate::base::operation::{Key, Op};

/// `body` and then `inline` are the value of a write.
#[inline(always)]
pub fn apply<'a>(tx: Transaction<'a>, op: &Op, key: Key, inline: &[u8], body: Option<Body>) -> Applied<'a> {
    match op {
        Op::Get => read::get(tx, key),
        Op::Fetch(fetch) if op.is_read_only() && !fetch.never_wins => read::fetch_unchanged(tx, key),
        Op::Write(write) if write.is_unconditional_set() && body.is_none() => {
            (write::set(tx, write.flags, write.ttl, key, inline), None)
        }
        Op::Write(write) => (write::write(tx, write, key, inline, body), None),
        _ => apply_rarer(tx, op, key),
    }
}

#[inline(never)]
fn apply_rarer<'a>(mut tx: Transaction<'a>, op: &Op, key: Key) -> Applied<'a> {
    match op {
        Op::Touch(ttl) => read::touch(tx, *ttl, key),
        Op::Fetch(fetch) => read::fetch(tx, fetch, key),
        Op::Inspect => read::inspect(tx, key),
        Op::Delete(delete) => (delete::delete(tx, delete, key), None),
        Op::Count(count) => (arithmetic::count(tx, count, key), None),
        Op::Refuse(refused) => (write::refuse(&mut tx, *refused, key), None),
        Op::Get | Op::Write(_) => unreachable!("`apply` handles these"),
    }
}
