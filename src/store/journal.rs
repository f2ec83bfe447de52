//! The keys that have changed in a partition since a follower was last told.
//!
//! It holds no values: a follower is sent what a key holds when its turn comes. So a write costs a copy
//! of its key at most, and a key that changes all the time is listed once.

use std::mem;
use std::ops::RangeInclusive;
use std::sync::Weak;
use std::sync::atomic::AtomicU64;

use hashbrown::HashTable;

use super::memory::hasher::KeyHasher;
use super::memory::pool::Pool;
use crate::base::operation::Key;

/// A key's length, and its place in the table.
const ENTRY_OVERHEAD_BYTES: usize = 12;
/// A follower's journals may together take one part in this many of the limit, within these bounds.
const LIMIT_SHARE: usize = 64;
const ALL_BYTES: RangeInclusive<usize> = 4 << 20..=64 << 20;
/// Every server lists its first changes, for a follower of the one that was at its address before.
/// It stops once it has had this many, and the follower has had this long to come.
const FIRST_CHANGES: usize = 64 << 10;
const FIRST_MICROS: u64 = 1_000_000;
const FIRST_BYTES_MIN: usize = 1 << 20;
/// A journal whose follower leaves a change for this long is given up.
const AGE_MICROS_MAX: u64 = 60_000_000;
/// What an empty list may keep allocated.
const SPARE_BYTES_MAX: usize = 16 << 10;

/// The id of a follower. Its journal is dropped once this is gone.
pub type Lease = Weak<AtomicU64>;

#[derive(Clone)]
pub struct Journal {
    /// `None` for that of the first changes.
    pub(super) lease: Option<Lease>,
    hasher: KeyHasher,
    bytes_max: usize,
    changes_left: usize,
    /// Each key follows a byte with its length.
    incoming: Vec<u8>,
    places: HashTable<u32>,
    /// An earlier `incoming`, of which `taken` bytes are done with.
    outgoing: Vec<u8>,
    taken: usize,
    /// When each list got its first key, or `MAX`.
    incoming_micros: u64,
    outgoing_micros: u64,
}

fn key_at(list: &[u8], place: usize) -> &[u8] {
    &list[place + 1..][..usize::from(list[place])]
}

fn bytes_max(pool: &Pool, bytes_min: usize) -> usize {
    (pool.budget.limit() / LIMIT_SHARE).clamp(bytes_min, *ALL_BYTES.end()) / pool.budget.partitions()
}

impl Journal {
    /// That of the first changes.
    pub(super) fn new(pool: &Pool) -> Self {
        Self {
            lease: None,
            hasher: pool.hasher(),
            bytes_max: bytes_max(pool, FIRST_BYTES_MIN),
            changes_left: FIRST_CHANGES / pool.budget.partitions(),
            incoming: Vec::new(),
            places: HashTable::new(),
            outgoing: Vec::new(),
            taken: 0,
            incoming_micros: u64::MAX,
            outgoing_micros: u64::MAX,
        }
    }

    pub(super) fn leased(self, lease: Lease, pool: &Pool) -> Self {
        let bytes_max = bytes_max(pool, *ALL_BYTES.start());
        Self { lease: Some(lease), bytes_max, changes_left: usize::MAX, ..self }
    }

    /// False if it must be dropped.
    pub(super) fn add(&mut self, key: Key, now_micros: u64) -> bool {
        let Self { incoming, places, hasher, .. } = self;
        if places.find(key.hash, |&at| key_at(incoming, at as usize) == key.bytes).is_none() {
            places.insert_unique(key.hash, incoming.len() as u32, |&at| {
                hasher.hash(key_at(incoming, at as usize))
            });
            incoming.push(key.bytes.len() as u8);
            incoming.extend_from_slice(key.bytes);
        }
        self.incoming_micros = self.incoming_micros.min(now_micros);
        self.changes_left = self.changes_left.saturating_sub(1);
        incoming.len() + places.len() * ENTRY_OVERHEAD_BYTES + self.outgoing.len() <= self.bytes_max
            && (self.changes_left > 0 || now_micros < self.incoming_micros + FIRST_MICROS)
            && now_micros <= self.incoming_micros.min(self.outgoing_micros) + AGE_MICROS_MAX
            && self.lease.as_ref().is_none_or(|lease| lease.strong_count() > 0)
    }

    /// Hands over keys, oldest first, for as long as `take` wants more. Returns when the oldest change
    /// that is left was made, or `MAX`.
    pub(super) fn take(&mut self, mut take: impl FnMut(Key) -> bool) -> u64 {
        let mut wants_more = true;
        while wants_more && !(self.outgoing.is_empty() && self.incoming.is_empty()) {
            if self.outgoing.is_empty() {
                mem::swap(&mut self.incoming, &mut self.outgoing);
                self.places.clear();
                self.places
                    .shrink_to(SPARE_BYTES_MAX / ENTRY_OVERHEAD_BYTES, |_| unreachable!("it is empty"));
                self.outgoing_micros = mem::replace(&mut self.incoming_micros, u64::MAX);
            }
            let bytes = key_at(&self.outgoing, self.taken);
            self.taken += 1 + bytes.len();
            wants_more = take(Key { bytes, hash: self.hasher.hash(bytes) });
            if self.taken == self.outgoing.len() {
                self.outgoing.clear();
                self.outgoing.shrink_to(SPARE_BYTES_MAX);
                (self.taken, self.outgoing_micros) = (0, u64::MAX);
            }
        }
        self.incoming_micros.min(self.outgoing_micros)
    }
}
