//! Listings of keys: `stats cachedump`, and `lru_crawler metadump` and `mgdump`.

use super::escape::escape;
use crate::base::classes::class_of;
use crate::base::operation::{Item, NEVER, Now};
use crate::base::tenant::{self, Tenant};
use crate::protocol::{DumpFormat, reply};

const SLICE_BYTES: usize = 64 << 10;

/// A listing and how far it has come.
#[derive(Clone)]
pub struct Listing {
    /// Whose keys it lists, if there are tenants.
    tenant: Option<Tenant>,
    format: DumpFormat,
    classes: u64,
    keys_left: u64,
    pub shard: usize,
    pub cursor: u64,
}

impl Listing {
    pub fn new(tenant: Option<Tenant>, format: DumpFormat, classes: u64, limit: u32) -> Self {
        Self {
            tenant,
            format,
            classes,
            keys_left: if limit == 0 { u64::MAX } else { limit.into() },
            shard: 0,
            cursor: 0,
        }
    }

    /// What comes before the lines of the next slice.
    pub fn opening(&self) -> &'static [u8] {
        let is_first = self.shard == 0 && self.cursor == 0;
        if is_first && self.format != DumpFormat::Cachedump { b"OK\r\n" } else { b"" }
    }

    pub fn ending(&self) -> &'static [u8] {
        if self.format == DumpFormat::Mgdump { b"EN\r\n" } else { b"END\r\n" }
    }

    pub fn advance(&mut self, cursor: Option<u64>) {
        (self.shard, self.cursor) = cursor.map_or((self.shard + 1, 0), |cursor| (self.shard, cursor));
    }

    pub fn is_over(&self, shards: usize) -> bool {
        self.shard == shards || self.keys_left == 0
    }

    /// The key to list for one that the store shows, unless it is another tenant's.
    pub fn own_key<'a>(&self, stored_key: &'a [u8]) -> Option<&'a [u8]> {
        tenant::own_key(self.tenant, stored_key)
    }

    /// Lists an item if it is of a wanted class. False once the slice is full.
    pub fn add(&mut self, lines: &mut Vec<u8>, key: &[u8], item: &Item, now: Now) -> bool {
        let class = class_of(item.size);
        if self.classes >> class & 1 == 0 || self.keys_left == 0 {
            return self.keys_left > 0;
        }
        let date = |second: u32| i64::from(second) - i64::from(now.seconds) + i64::from(now.unix);
        let expiry = (item.expiry != NEVER).then(|| date(item.expiry));
        match self.format {
            DumpFormat::Mgdump => reply::put_fetch_command(lines, key),
            DumpFormat::Metadump => {
                let (key, expiry, used) = (escape(key), expiry.unwrap_or(-1), date(item.last_access));
                let (Item { cas, flags, .. }, size, fetched) =
                    (item, item.whole_size(), if item.fetched { "yes" } else { "no" });
                let facts = format!("cas={cas} fetch={fetched} cls={class} size={size} flags={flags}");
                lines.extend(format!("key={key} exp={expiry} la={used} {facts} \n").bytes());
            }
            // It has no escapes, so a key that would break the line is left out.
            DumpFormat::Cachedump if key.iter().any(|byte| *byte == b' ' || byte.is_ascii_control()) => {
                return true;
            }
            DumpFormat::Cachedump => {
                let facts = format!(" [{} b; {} s]\r\n", item.value_len, expiry.unwrap_or(0));
                lines.extend([b"ITEM ", key, facts.as_bytes()].concat());
            }
        }
        self.keys_left -= 1;
        lines.len() < SLICE_BYTES
    }
}
