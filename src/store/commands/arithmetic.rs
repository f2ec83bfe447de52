//! The rules for incrementing and decrementing.

use super::transaction::Transaction;
use crate::base::counters::Event;
use crate::base::operation::{Count, Key, NEVER, Outcome, PAGE_BYTES, Refusal};
use crate::store::log::record::{CLAIMED, Draft, FETCHED, STALE};

pub fn count(mut tx: Transaction, count: &Count, key: Key) -> Outcome<'static> {
    const BLANK: [u8; 20] = [b' '; 20];
    tx.prepare_write();
    let Some(found) = tx.find(key) else { return count_missing(tx, count, key) };
    let (item, body) = tx.items.view(&found);
    if item.value_len > 0 && count.compare != 0 && count.compare != item.cas {
        return Outcome::Exists;
    }
    // A value that is not plain comes here only if it is known to be no number.
    let Some(old) = read_number(item.inline).filter(|_| body.is_none() && item.is_plain()) else {
        return Outcome::NotANumber;
    };
    let number = if count.down { old.saturating_sub(count.delta) } else { old.wrapping_add(count.delta) };

    // A number that loses digits is padded, as in memcached, so that it stays where it is.
    let (mut digits, mut padded) = (itoa::Buffer::new(), BLANK);
    let digits = digits.format(number).as_bytes();
    padded[..digits.len()].copy_from_slice(digits);
    let inline = &padded[..item.inline.len().clamp(digits.len(), BLANK.len())];

    let (flags, size, old_expiry) = (item.flags, item.size, item.expiry);
    let expiry = count.lifetime.touch.map_or(old_expiry, |ttl| ttl.expiry(tx.now));
    let state = found.header.state(FETCHED | STALE | CLAIMED);
    let draft = Draft { flags, state, expiry, ..tx.draft(key, inline, Some(count.new_cas)) };
    if !tx.put(key, Some(&found), draft, None) {
        return Outcome::Refused(Refusal::NoMemory);
    }
    tx.counters.count_item(if count.down { Event::DecrHit } else { Event::IncrHit }, size);
    Outcome::Counted { number, cas: draft.cas, expiry: old_expiry, created: false }
}

fn count_missing(mut tx: Transaction, count: &Count, key: Key) -> Outcome<'static> {
    tx.note_miss(key);
    let Some(ttl) = count.lifetime.on_miss() else {
        return tx.miss(if count.down { Event::DecrMiss } else { Event::IncrMiss });
    };
    let mut digits = itoa::Buffer::new();
    let inline = digits.format(count.initial).as_bytes();
    let draft = Draft { expiry: ttl.expiry(tx.now), ..tx.draft(key, inline, Some(count.new_cas)) };
    if !tx.put(key, None, draft, None) {
        return Outcome::Refused(Refusal::NoMemory);
    }
    tx.counters.count(Event::ItemStored);
    Outcome::Counted { number: count.initial, cas: draft.cas, expiry: NEVER, created: true }
}

pub fn is_number(value: &[u8]) -> bool {
    value.len() < PAGE_BYTES && read_number(value).is_some()
}

/// The first word of a value, which is as much as memcached looks at.
fn read_number(value: &[u8]) -> Option<u64> {
    let value = Some(value.trim_ascii_start()).filter(|value| matches!(value, [b'0'..=b'9' | b'+', ..]))?;
    let word = value.split(|&byte| byte.is_ascii_whitespace() || byte == 0).next()?;
    str::from_utf8(word).ok()?.parse().ok()
}
