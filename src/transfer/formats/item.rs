//! One item as bytes: a record of a saved cache, a handover or a peer fill. `docs/formats.md` specifies it.

use bytes::{Buf, BufMut};

use crate::base::operation::{Item, NEVER, ValueForm};
use crate::base::tenant::STORED_KEY_BYTES_MAX;
use crate::store::{Body, Portable};

pub const RECORD_HEAD_BYTES: usize = 26;

const FETCHED: u8 = 1;
const STALE: u8 = 1 << 1;
const CLAIMED: u8 = 1 << 2;
const USED: u8 = 1 << 3;
const PROTECTED: u8 = 1 << 4;
const ON_FLASH: u8 = 1 << 5;

#[inline]
pub fn record_bytes(record: &Portable) -> usize {
    RECORD_HEAD_BYTES + record.key.len() + record.item.value_len as usize
}

/// The one writer of records. It hands `take` a large value a few pages at a time, so that none is held twice.
#[inline]
pub fn write(record: &Portable, body: Option<&Body>, mut take: impl FnMut(&[u8])) {
    take(&encode_head(record));
    take(record.key);
    body.into_iter().flat_map(|body| body.chunks(0)).for_each(&mut take);
    take(record.item.inline);
}

#[inline]
pub fn put(bytes: &mut Vec<u8>, record: &Portable, body: Option<&Body>) {
    write(record, body, |part| bytes.extend_from_slice(part));
}

#[inline]
fn encode_head(Portable { key, item, used, protected }: &Portable) -> [u8; RECORD_HEAD_BYTES] {
    let states = [
        (item.fetched, FETCHED),
        (item.stale, STALE),
        (item.claimed, CLAIMED),
        (*used, USED),
        (*protected, PROTECTED),
        (item.is_on_flash(), ON_FLASH),
    ];
    let mut bytes = [0; RECORD_HEAD_BYTES];
    let mut rest = &mut bytes[..];
    rest.put_u8(key.len() as u8);
    rest.put_u8(states.iter().map(|&(is_set, bit)| if is_set { bit } else { 0 }).sum());
    [item.value_len, item.flags, item.expiry, item.last_access]
        .into_iter()
        .for_each(|field| rest.put_u32_le(field));
    rest.put_u64_le(item.cas);
    bytes
}

/// The record at the start of `bytes`, with all of its value inline.
#[inline]
pub fn decode_record(bytes: &[u8]) -> Option<Portable<'_>> {
    let mut record = decode_record_start(bytes)?;
    record.item.inline = bytes.get(RECORD_HEAD_BYTES + record.key.len()..record_bytes(&record))?;
    Some(record)
}

/// The same without its value, which `bytes` need not hold.
#[inline]
pub fn decode_record_start(bytes: &[u8]) -> Option<Portable<'_>> {
    let (mut head, rest) = bytes.split_at_checked(RECORD_HEAD_BYTES)?;
    let (key_len, state, value_len) = (usize::from(head.get_u8()), head.get_u8(), head.get_u32_le());
    let key = rest.get(..key_len).filter(|_| (1..=STORED_KEY_BYTES_MAX).contains(&key_len))?;
    let item = Item {
        value_len,
        flags: head.get_u32_le(),
        expiry: head.get_u32_le(),
        last_access: head.get_u32_le(),
        cas: head.get_u64_le(),
        fetched: state & FETCHED != 0,
        stale: state & STALE != 0,
        claimed: state & CLAIMED != 0,
        form: if state & ON_FLASH == 0 { ValueForm::Plain } else { ValueForm::OnFlash },
        ..Item::default()
    };
    Some(Portable { key, item, used: state & USED != 0, protected: state & PROTECTED != 0 })
}

/// Moves a time between the shards' clock and the wall clock, the second of which is `lead` ahead.
#[inline]
pub fn shift(time: u32, lead: i64) -> u32 {
    if time == NEVER { NEVER } else { (i64::from(time) + lead).clamp(0, i64::from(NEVER - 1)) as u32 }
}

/// The same for both times of an item, whose last access can then be no later than `now`.
#[inline]
pub fn shift_times(item: &mut Item, lead: i64, now: u32) {
    (item.expiry, item.last_access) = (shift(item.expiry, lead), shift(item.last_access, lead).min(now));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_read_back_whole_or_not_at_all() {
        let item =
            Item { inline: b"value", value_len: 5, flags: 7, cas: 9, expiry: NEVER, ..Item::default() };
        let item = Item { stale: true, last_access: 3, ..item };
        let record = Portable { key: b"key", item, used: true, protected: false };
        let mut bytes = [&encode_head(&record)[..], b"keyvalue"].concat();
        let read = decode_record(&bytes).unwrap();
        assert_eq!((read.key, read.item, read.used, read.protected), (record.key, item, true, false));
        assert_eq!(record_bytes(&read), bytes.len());
        assert!((0..bytes.len()).all(|len| decode_record(&bytes[..len]).is_none()));
        bytes[0] = 0;
        assert!(decode_record(&bytes).is_none(), "an empty key");
    }
}
