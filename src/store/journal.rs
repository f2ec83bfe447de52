//! The keys that have changed in a partition since a follower was last told.
//!
//! It holds no values: a follower is sent what a key holds when its turn comes. So a write costs a copy
//! of its key at most, and a key that changes all the time is listed once.

use std::mem;
use std::ops::RangeInclusive;
use std::sync::Weak;

use hashbrown::HashTable;

use super::memory::hasher::KeyHasher;
use super::memory::pool::Pool;
use crate::base::operation::Key;

/// A key's length, and its place in the table.
const ENTRY_OVERHEAD_BYTES: usize = 12;
/// A follower's journals may together take one part in this many of the limit, within these bounds.
const LIMIT_SHARE: usize = 64;
const ALL_BYTES: RangeInclusive<usize> = 4 << 20..=64 << 20;
/// What an empty list may keep allocated.
const SPARE_BYTES_MAX: usize = 16 << 10;

/// The journal is dropped once this is gone.
pub type Lease = Weak<()>;

pub struct Journal {
    pub(super) lease: Lease,
    hasher: KeyHasher,
    bytes_max: usize,
    /// Each key follows a byte with its length.
    incoming: Vec<u8>,
    places: HashTable<u32>,
    /// What `incoming` held at `outgoing_micros`, of which `taken` bytes are done with.
    outgoing: Vec<u8>,
    taken: usize,
    outgoing_micros: u64,
    current_micros: u64,
    is_lost: bool,
}

fn key_at(list: &[u8], place: usize) -> &[u8] {
    &list[place + 1..][..usize::from(list[place])]
}

impl Journal {
    pub(super) fn new(lease: Lease, pool: &Pool, now_micros: u64) -> Self {
        let all_bytes = (pool.budget.limit() / LIMIT_SHARE).clamp(*ALL_BYTES.start(), *ALL_BYTES.end());
        let (hasher, bytes_max) = (pool.hasher(), all_bytes / pool.budget.shards());
        let (incoming, places, outgoing) = Default::default();
        let (outgoing_micros, current_micros) = (now_micros, now_micros);
        Self {
            lease,
            hasher,
            bytes_max,
            incoming,
            places,
            outgoing,
            taken: 0,
            outgoing_micros,
            current_micros,
            is_lost: false,
        }
    }

    pub(super) fn add(&mut self, key: Key) {
        let Self { incoming, places, hasher, .. } = self;
        if self.is_lost || places.find(key.hash, |&at| key_at(incoming, at as usize) == key.bytes).is_some() {
            return;
        }
        places
            .insert_unique(key.hash, incoming.len() as u32, |&at| hasher.hash(key_at(incoming, at as usize)));
        incoming.push(key.bytes.len() as u8);
        incoming.extend_from_slice(key.bytes);
        if incoming.len() + places.len() * ENTRY_OVERHEAD_BYTES + self.outgoing.len() > self.bytes_max {
            self.lose();
        }
    }

    pub(super) fn lose(&mut self) {
        (self.incoming, self.places, self.outgoing, self.taken) = Default::default();
        self.is_lost = true;
    }

    /// Hands over keys, oldest first, for as long as `take` wants more. Returns the time before which
    /// every change has been taken, or `None` if some have gone unlisted.
    pub(super) fn take(&mut self, now_micros: u64, mut take: impl FnMut(Key) -> bool) -> Option<u64> {
        if self.outgoing.is_empty() {
            mem::swap(&mut self.incoming, &mut self.outgoing);
            self.places.clear();
            self.places.shrink_to(SPARE_BYTES_MAX / ENTRY_OVERHEAD_BYTES, |_| unreachable!("it is empty"));
            self.outgoing_micros = now_micros;
        }
        let mut wants_more = true;
        while wants_more && self.taken < self.outgoing.len() {
            let bytes = key_at(&self.outgoing, self.taken);
            self.taken += 1 + bytes.len();
            wants_more = take(Key { bytes, hash: self.hasher.hash(bytes) });
        }
        if self.taken == self.outgoing.len() {
            self.outgoing.clear();
            self.outgoing.shrink_to(SPARE_BYTES_MAX);
            (self.taken, self.current_micros) = (0, self.outgoing_micros);
        }
        (!self.is_lost).then_some(self.current_micros)
    }
}
