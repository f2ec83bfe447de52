//! What a server answers to `replicate`. `docs/formats.md` specifies it.

use std::{io, iter};

use super::frame::{self, Fields, put_number};
use super::item::{Encoded, decode_record_start, record_bytes};
use crate::base::prefix_set::PrefixSet;
use crate::store::flash::Locator;
use crate::store::{Body, Portable};

/// The highest version that this release speaks.
pub const VERSION: u32 = 2;
pub const FLUSHED: &str = "RESET the source has been flushed";

/// A [`FeedStatus`]. It comes first.
pub const STATUS: u8 = 1;
/// A prefix whose keys have been deleted. These come before any item.
pub const DELETED_PREFIX: u8 = 2;
/// The record of an item that the scan has come to.
pub const COPY: u8 = 3;
/// The same by its key alone, for an item that is to be fetched with `mg`.
pub const COPY_BY_KEY: u8 = 4;
/// The record of an item that has changed.
pub const CHANGE: u8 = 5;
pub const CHANGE_BY_KEY: u8 = 6;
/// A key that no longer has an item.
pub const REMOVAL: u8 = 7;

/// Longer values, and those on flash, are fetched by key, so that the source need not copy or wait for them.
const VALUE_BYTES_MAX: u32 = 16 << 10;

/// Where the items came from that a source had at its start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Origin {
    Empty,
    Saved,
    /// Another server, whose changes it cannot list.
    #[default]
    Other,
}

const ORIGINS: [(Origin, &str); 3] =
    [(Origin::Empty, "empty"), (Origin::Saved, "saved"), (Origin::Other, "other")];

/// The answer to `replicate start` in version 2.
#[derive(Clone, Copy)]
pub struct Greeting {
    /// Random for each process.
    pub id: u64,
    pub second: u32,
    pub origin: Origin,
    /// It has a source of its own, which may be the very server that asks.
    pub is_follower: bool,
}

impl Greeting {
    pub fn encode(self) -> String {
        let Self { id, second, origin, is_follower } = self;
        format!("OK {VERSION} {id} {second} {} {}\r\n", ORIGINS[origin as usize].1, u8::from(is_follower))
    }

    pub fn decode(line: &[u8]) -> Option<Self> {
        let ["OK", "2", id, second, origin, follows, ..] =
            str::from_utf8(line).ok()?.split(' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let origin = ORIGINS.iter().find(|known| known.1 == origin).map_or(Origin::Other, |known| known.0);
        Some(Self {
            id: id.parse().ok().filter(|&id| id > 1)?,
            second: second.parse().ok()?,
            origin,
            is_follower: follows != "0",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeedStatus {
    /// The source's clock, in which the times of the records are given.
    pub second: u32,
    pub items: u64,
    /// How long before the request the oldest change was made that has not been sent. Zero if there is none.
    pub lag_micros: u64,
    /// The scan has items left.
    pub is_copying: bool,
    /// The source is stopping, and every change has been sent.
    pub is_last: bool,
    /// How far the source is behind a source of its own.
    pub own_lag_micros: u64,
}

impl FeedStatus {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_number(&mut bytes, 1, self.second);
        put_number(&mut bytes, 2, self.items);
        put_number(&mut bytes, 3, self.lag_micros);
        put_number(&mut bytes, 4, self.is_copying);
        put_number(&mut bytes, 5, self.is_last);
        put_number(&mut bytes, 6, self.own_lag_micros);
        bytes
    }

    pub fn decode(payload: &[u8]) -> io::Result<Self> {
        let fields = Fields::decode(payload)?;
        Ok(Self {
            second: fields.number(1)?,
            items: fields.number(2)?,
            lag_micros: fields.number(3)?,
            is_copying: fields.number::<u64>(4)? != 0,
            is_last: fields.number::<u64>(5)? != 0,
            own_lag_micros: fields.number(6)?,
        })
    }
}

/// Appends an item, as a `COPY` or as a `CHANGE`, and returns how many bytes it will cost the follower.
#[inline]
pub fn put_item(frames: &mut Vec<u8>, is_change: bool, record: &Portable, body: Option<&Body>) -> usize {
    let stub = record.item.is_on_flash().then(|| Locator::of_stub(record.item.inline));
    if stub.is_none() && record.item.value_len <= VALUE_BYTES_MAX {
        frames.extend_from_slice(&frame::head(if is_change { CHANGE } else { COPY }, record_bytes(record)));
        Encoded::new(record, body).put(frames);
    } else if record.item.stale {
        // Fetching it would win the right to refill it, and giving that back would be another change.
        frame::put(frames, REMOVAL, record.key);
    } else {
        frame::put(frames, if is_change { CHANGE_BY_KEY } else { COPY_BY_KEY }, record.key);
    }
    record_bytes(record) + stub.map_or(0, |locator| locator.len as usize)
}

/// The same frames, with the key alone in place of each record that `prefixes` covers.
pub fn by_key_under(prefixes: &PrefixSet, mut frames: &[u8]) -> Vec<u8> {
    let mut rewritten = Vec::with_capacity(frames.len());
    for (kind, payload) in iter::from_fn(|| frame::take(&mut frames).ok()) {
        let record = decode_record_start(payload).filter(|_| matches!(kind, COPY | CHANGE));
        match record.filter(|record| prefixes.covers(record.key)) {
            Some(record) if record.item.stale => frame::put(&mut rewritten, REMOVAL, record.key),
            Some(record) => frame::put(&mut rewritten, CHANGE_BY_KEY, record.key),
            None => frame::put(&mut rewritten, kind, payload),
        }
    }
    rewritten
}
