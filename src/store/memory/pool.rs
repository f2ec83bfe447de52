//! All that the shards' stores have in common.

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;

use crossbeam_utils::CachePadded;
use foldhash::quality::FixedState;

use super::budget::Budget;
use super::flushes::Flushes;
use super::pages::PageBank;
use super::stamps::{STAMPS_PER_SHARD, Stamps};
use super::transit::Transit;

/// Transfers may hold one part in this many of the limit.
const TRANSIT_SHARE: usize = 4;

pub struct Pool {
    pub budget: Budget,
    pub transit: Transit,
    pub flushes: CachePadded<Flushes>,
    pub(in crate::store) pages: PageBank,
    pub(in crate::store) large_pages: bool,
    pub(in crate::store) segment_bytes: usize,
    hasher: KeyHasher,
    stamps: Box<[Stamps]>,
}

impl Pool {
    /// `seed` must be secret, or a client could aim its keys at one shard and one table.
    pub fn new(limit: usize, shards: usize, large_pages: bool, seed: u64) -> Arc<Self> {
        Arc::new(Self {
            budget: Budget::new(limit, shards),
            transit: Transit::default(),
            flushes: CachePadded::default(),
            pages: PageBank::default(),
            large_pages,
            // A shard keeps up to eight segments open or spare, which must stay a small part of it.
            segment_bytes: (limit / shards / 128).next_power_of_two().clamp(8 << 10, 64 << 10),
            hasher: KeyHasher { seed, shards: shards as u64 },
            stamps: (0..shards).map(|_| Stamps::new(STAMPS_PER_SHARD)).collect(),
        })
    }

    pub fn hasher(&self) -> KeyHasher {
        self.hasher
    }

    #[inline]
    pub fn stamps(&self, shard: usize) -> &Stamps {
        &self.stamps[shard]
    }

    pub fn transit_share(&self) -> usize {
        self.budget.limit() / TRANSIT_SHARE
    }

    /// The most that a full cache keeps empty: the reserve, and segments that are open or spare.
    pub fn slack_bytes(&self) -> usize {
        self.budget.reserve() + self.budget.shards() * 8 * self.segment_bytes
    }

    /// Pages that no value uses and that the system has not been given back yet.
    pub fn idle_bytes(&self) -> usize {
        self.pages.idle_bytes()
    }

    /// Charges memory that is not made of pages. Idle pages count as free, so some may have to go.
    pub(super) fn charge(&self, bytes: usize) {
        self.budget.charge(bytes);
        let mut excess =
            (self.budget.used() + self.idle_bytes()).saturating_sub(self.budget.limit()).min(bytes);
        while excess > 0 && self.pages.release(excess) {
            excess = excess.saturating_sub(512 << 10);
        }
    }
}

/// A key is hashed once, and each user takes its own bits:
///
/// ```text
///  63     57 56          36 35          12 11       0
/// | tag     | shard        | index table  | bucket   |
/// ```
#[derive(Clone, Copy)]
pub struct KeyHasher {
    seed: u64,
    shards: u64,
}

impl KeyHasher {
    #[inline]
    pub fn hash(self, key: &[u8]) -> u64 {
        let mut hasher = FixedState::with_seed(self.seed).build_hasher();
        hasher.write(key);
        hasher.finish()
    }

    #[inline]
    pub fn shard(self, hash: u64) -> usize {
        ((((hash >> 36) & 0x1f_ffff) * self.shards) >> 21) as usize
    }
}
