//! What a server answers to `replicate`. `docs/formats.md` specifies it.

use super::frame::{self, message};
use super::item::{self, decode_record_start, record_bytes};
use super::tenants::TenantEntry;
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
pub const VALUE_BYTES_MAX: u32 = 16 << 10;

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
    pub has_tenants: bool,
}

impl Greeting {
    pub fn encode(self) -> String {
        let tenants = if self.has_tenants { " tenants" } else { "" };
        format!("OK {VERSION} {} {} {}{tenants}\r\n", self.id, self.second, ORIGINS[self.origin as usize].1)
    }

    pub fn decode(line: &[u8]) -> Option<Self> {
        let mut words = str::from_utf8(line.strip_prefix(b"OK 2 ")?).ok()?.split(' ');
        let (id, second, origin) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?, words.next()?);
        let origin = ORIGINS.iter().find(|known| known.1 == origin).map_or(Origin::Other, |known| known.0);
        (id > 1).then_some(Self { id, second, origin, has_tenants: words.next() == Some("tenants") })
    }
}

message!(
    #[derive(Default)]
    FeedStatus {
        /// The source's clock, in which the times of the records are given.
        1 second: u32,
        2 items: u64,
        /// How long before the request the oldest change was made that has not been sent. Zero if there is none.
        3 lag_micros: u64,
        /// The scan has items left.
        4 is_copying: bool,
        /// The source is stopping, and every change has been sent.
        5 is_last: bool,
        /// How far the source is behind a source of its own.
        6 own_lag_micros: u64,
        /// When a delayed `flush_all` is due there.
        7 flush_at: Option<u32>,
        8 tenants: Vec<TenantEntry>,
    }
);

/// Appends an item, as a `COPY` or as a `CHANGE`, and returns how many bytes it will cost the follower.
#[inline]
pub fn put_item(frames: &mut Vec<u8>, is_change: bool, record: &Portable, body: Option<&Body>) -> usize {
    let stub = record.item.is_on_flash().then(|| Locator::of_stub(record.item.inline));
    if record.item.is_plain() && record.item.value_len <= VALUE_BYTES_MAX {
        frames.extend_from_slice(&frame::head(if is_change { CHANGE } else { COPY }, record_bytes(record)));
        item::put(frames, record, body);
    } else if record.item.stale {
        // Fetching it would win the right to refill it, and giving that back would be another change.
        frame::put(frames, REMOVAL, record.key);
    } else {
        frame::put(frames, if is_change { CHANGE_BY_KEY } else { COPY_BY_KEY }, record.key);
    }
    record_bytes(record) + stub.map_or(0, |locator| locator.len as usize)
}

/// The same frames, with the key alone in place of each record that `prefixes` covers.
pub fn by_key_under(prefixes: &PrefixSet, frames: &[u8]) -> Vec<u8> {
    let mut rewritten = Vec::with_capacity(frames.len());
    for (kind, payload) in frame::all(frames) {
        let record = decode_record_start(payload).filter(|_| matches!(kind, COPY | CHANGE));
        match record.filter(|record| prefixes.covers(record.key)) {
            Some(record) if record.item.stale => frame::put(&mut rewritten, REMOVAL, record.key),
            Some(record) => frame::put(&mut rewritten, CHANGE_BY_KEY, record.key),
            None => frame::put(&mut rewritten, kind, payload),
        }
    }
    rewritten
}
