//! What a server answers to `replicate next`: a list of frames. `docs/peer-fill.md` specifies them.

use std::io;

use super::frame::{self, Fields, put_number};
use super::item::{encode_record_head, record_bytes};
use crate::store::flash::Locator;
use crate::store::{Body, Portable};

/// The highest version that this release speaks.
pub const VERSION: u32 = 1;
/// The answer to `replicate start`, with the version that both speak from then on.
pub const ACCEPTED: &str = "OK 1";

/// A [`Status`]. It comes first.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// The source's clock, in which the times of the records are given.
    pub second: u32,
    pub items: u64,
    /// How long before the request the last change was made up to which all have now been sent.
    pub lag_micros: u64,
    /// The scan has items left.
    pub is_copying: bool,
}

impl Status {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        put_number(&mut bytes, 1, self.second);
        put_number(&mut bytes, 2, self.items);
        put_number(&mut bytes, 3, self.lag_micros);
        put_number(&mut bytes, 4, self.is_copying);
        bytes
    }

    pub fn decode(payload: &[u8]) -> io::Result<Self> {
        let fields = Fields::decode(payload)?;
        Ok(Self {
            second: fields.number(1)?,
            items: fields.number(2)?,
            lag_micros: fields.number(3)?,
            is_copying: fields.number::<u64>(4)? != 0,
        })
    }
}

/// Appends an item, as a `COPY` or as a `CHANGE`, and returns how many bytes it will cost the follower.
#[inline]
pub fn put_item(frames: &mut Vec<u8>, is_change: bool, record: &Portable, body: Option<&Body>) -> usize {
    let stub = record.item.on_flash.then(|| Locator::of_stub(record.item.inline));
    if stub.is_none() && record.item.value_len <= VALUE_BYTES_MAX {
        frames.extend_from_slice(&frame::head(if is_change { CHANGE } else { COPY }, record_bytes(record)));
        frames.extend_from_slice(&encode_record_head(record));
        frames.extend_from_slice(record.key);
        body.into_iter().flat_map(|body| body.chunks(0)).for_each(|page| frames.extend_from_slice(page));
        frames.extend_from_slice(record.item.inline);
    } else if record.item.stale {
        // Fetching it would win the right to refill it, and giving that back would be another change.
        frame::put(frames, REMOVAL, record.key);
    } else {
        frame::put(frames, if is_change { CHANGE_BY_KEY } else { COPY_BY_KEY }, record.key);
    }
    record_bytes(record) + stub.map_or(0, |locator| locator.len as usize)
}
