//! The rules for storing a value.

use super::join::join;
use super::transaction::Transaction;
use crate::base::counters::Event;
use crate::base::operation::{Key, Mode, Outcome, Refusal, Refused, Ttl, Write};
use crate::store::log::record::{CLAIMED, Draft, HEADER_BYTES, STALE};
use crate::store::memory::body::Body;

/// The usual write, compiled on its own.
#[inline(never)]
pub fn set(tx: Transaction, flags: u32, ttl: Ttl, key: Key, inline: &[u8]) -> Outcome<'static> {
    write_inlined(tx, &Write { flags, ttl, ..Write::default() }, key, inline, None)
}

#[inline(never)]
pub fn write(
    tx: Transaction,
    write: &Write,
    key: Key,
    inline: &[u8],
    body: Option<Body>,
) -> Outcome<'static> {
    write_inlined(tx, write, key, inline, body)
}

#[inline(always)]
fn write_inlined(
    mut tx: Transaction,
    write: &Write,
    key: Key,
    inline: &[u8],
    body: Option<Body>,
) -> Outcome<'static> {
    let value_len = body.as_ref().map_or(0, Body::len) + inline.len();
    let size = (HEADER_BYTES + key.bytes.len() + value_len) as u32;
    tx.counters.count_item(Event::Set, size);
    tx.prepare_write();

    let old = tx.find(key);
    let (mut state, mut expiry) = (0, write.ttl.expiry(tx.now));
    match (write.mode, &old, write.compare) {
        (Mode::Set | Mode::Replace, None, Some(_)) => {
            tx.counters.count(Event::CasMiss);
            return Outcome::Missing;
        }
        (Mode::Set | Mode::Replace, Some(old), Some(cas)) => {
            let is_late = write.accept_stale && cas < old.header.cas;
            if cas == 0 || (cas != old.header.cas && !is_late) {
                tx.counters.count_item(Event::CasBadValue, size);
                return Outcome::Exists;
            }
            tx.counters.count_item(Event::CasHit, size);
            if is_late {
                (state, expiry) = (STALE | old.header.state(CLAIMED), old.header.expiry);
            }
        }
        (Mode::Set, ..) | (Mode::Replace, Some(_), _) | (Mode::Add, None, _) => {}
        (Mode::Replace, None, _) => return Outcome::NotStored,
        (Mode::Add, Some(old), _) => {
            let mut header = old.header;
            header.set_mark(tx.note_use(old));
            tx.items.mark(old.address, &header);
            return Outcome::NotStored;
        }
        (Mode::Append | Mode::Prepend, None, _) if write.create => {}
        (Mode::Append | Mode::Prepend, None, _) => return Outcome::NotStored,
        (Mode::Append | Mode::Prepend, Some(old), _) => return join(tx, write, key, *old, inline, body),
    }

    let draft = Draft { flags: write.flags, state, expiry, ..tx.draft(key, inline, write.new_cas) };
    if !tx.put(key, old.as_ref(), draft, body) {
        return refuse(&mut tx, write.refused(Refusal::NoMemory, value_len), key);
    }
    tx.counters.count(Event::ItemStored);
    Outcome::Stored { cas: draft.cas, value_len: value_len as u32 }
}

pub fn refuse(
    tx: &mut Transaction,
    Refused { why, removes, value_len }: Refused,
    key: Key,
) -> Outcome<'static> {
    let event = if why == Refusal::TooLarge { Event::TooLarge } else { Event::NoMemory };
    tx.counters.count_item(event, (HEADER_BYTES + key.bytes.len()) as u32 + value_len);
    if removes && let Some(found) = tx.find(key) {
        tx.items.remove(&found);
    }
    Outcome::Refused(why)
}
