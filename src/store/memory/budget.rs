//! The one limit that all partitions draw from, and whose turn it is to free memory.
//!
//! ```text
//! 0 ............ soft ...... limit ...... limit + overdraft
//!   grow freely  | free memory | uploads wait | small writes wait too
//! ```
//!
//! Every figure here is advice to a decision that tolerates lag, and no other memory is published
//! through it, so all accesses are relaxed.

use crossbeam_utils::CachePadded;

use crate::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// What a partition has to offer. Lower goes first; between the two ends it is the time at which the
/// partition's oldest item on probation was stored.
pub type ReclaimRank = u64;
/// It can free memory without evicting: garbage, expired items or slack.
pub const HAS_WASTE: ReclaimRank = 0;
pub const HAS_NOTHING: ReclaimRank = u64::MAX;

const RESERVE_BYTES_PER_PARTITION: usize = 512 << 10;

pub struct Budget {
    used: CachePadded<AtomicUsize>,
    limit: AtomicUsize,
    /// Above `limit` only while a lowered limit is being reached, so that writes go on meanwhile.
    ceiling: AtomicUsize,
    /// What the shards' page caches hold on average. It is counted as used, and is a part of the reserve.
    credit: AtomicUsize,
    wasteful_partitions: CachePadded<AtomicUsize>,
    /// Each is written only from within its partition.
    ranks: Box<[CachePadded<AtomicU64>]>,
}

impl Budget {
    pub fn new(limit: usize, partitions: usize) -> Self {
        assert!(partitions > 0);
        Self {
            used: CachePadded::new(AtomicUsize::new(0)),
            limit: AtomicUsize::new(limit),
            ceiling: AtomicUsize::new(limit),
            credit: AtomicUsize::new(0),
            wasteful_partitions: CachePadded::new(AtomicUsize::new(0)),
            ranks: (0..partitions).map(|_| CachePadded::new(AtomicU64::new(HAS_NOTHING))).collect(),
        }
    }

    pub fn partitions(&self) -> usize {
        self.ranks.len()
    }

    pub fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    pub fn set_limit(&self, limit: usize) {
        self.ceiling.store(limit.max(self.used() + self.reserve()), Relaxed);
        self.limit.store(limit, Relaxed);
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn charge(&self, bytes: usize) {
        self.used.fetch_add(bytes, Relaxed);
    }

    /// Charges `bytes` only if that stays within the limit.
    pub fn try_charge(&self, bytes: usize) -> bool {
        let ceiling = self.ceiling();
        self.used
            .fetch_update(Relaxed, Relaxed, |used| Some(used + bytes).filter(|&sum| sum <= ceiling))
            .is_ok()
    }

    pub fn refund(&self, bytes: usize) {
        let used = self
            .used
            .fetch_sub(bytes, Relaxed)
            .checked_sub(bytes)
            .expect("only what was charged is refunded");
        if self.ceiling.load(Relaxed) > self.limit() {
            self.ceiling.fetch_min(used + self.reserve(), Relaxed);
        }
    }

    /// The limit, or more while a lowered one is being reached.
    pub fn ceiling(&self) -> usize {
        self.ceiling.load(Relaxed).max(self.limit())
    }

    /// Kept free, so that writes need not wait while another partition frees memory.
    pub fn reserve(&self) -> usize {
        self.reserve_of(self.limit())
    }

    pub fn reserve_of(&self, limit: usize) -> usize {
        (limit / 64).min(self.partitions() * RESERVE_BYTES_PER_PARTITION)
    }

    pub fn has_room(&self, bytes: usize) -> bool {
        self.used() + bytes + self.reserve().saturating_sub(self.credit.load(Relaxed)) <= self.limit()
    }

    /// The credit that a shard may have. Twice that for each still fits in the reserve.
    pub fn credit_each(&self) -> usize {
        self.reserve() / self.partitions() / 2
    }

    pub fn grant_credit(&self, bytes: usize) {
        self.credit.fetch_add(bytes, Relaxed);
    }

    pub fn end_credit(&self, bytes: usize) {
        assert!(self.credit.fetch_sub(bytes, Relaxed) >= bytes, "only credit that was granted ends");
    }

    pub fn is_overdrawn(&self) -> bool {
        self.used() > self.ceiling() + self.reserve()
    }

    /// Replaces `old`, which must be what this partition published last.
    pub fn publish(&self, partition: usize, old: ReclaimRank, new: ReclaimRank) {
        debug_assert_eq!(self.ranks[partition].load(Relaxed), old, "only a partition publishes its rank");
        self.ranks[partition].store(new, Relaxed);
        match (old == HAS_WASTE, new == HAS_WASTE) {
            (false, true) => _ = self.wasteful_partitions.fetch_add(1, Relaxed),
            (true, false) => assert_ne!(self.wasteful_partitions.fetch_sub(1, Relaxed), 0),
            _ => {}
        }
    }

    pub fn has_waste(&self) -> bool {
        self.wasteful_partitions.load(Relaxed) > 0
    }

    pub fn can_any_free_memory(&self) -> bool {
        self.ranks.iter().any(|rank| rank.load(Relaxed) != HAS_NOTHING)
    }

    /// Whether requests must wait for memory to be freed.
    #[inline]
    pub fn is_starved(&self) -> bool {
        self.is_overdrawn() && self.can_any_free_memory()
    }

    /// The partition that should free memory next. Reads a cache line a partition, so callers remember it.
    ///
    /// Of those with waste it is the next after `asker`, so that not all who ask go to the same one.
    pub fn first_to_give(&self, asker: usize) -> (ReclaimRank, usize) {
        let mut first = (HAS_NOTHING, asker);
        for partition in (asker..self.ranks.len()).chain(0..asker) {
            first = first.min((self.ranks[partition].load(Relaxed), partition));
            if first.0 == HAS_WASTE {
                break;
            }
        }
        first
    }
}
