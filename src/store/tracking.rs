//! What a partition notes of each change while it has followers, or is filled from a source.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use hashbrown::HashTable;

use super::journal::{Journal, Lease};
use super::memory::pool::Pool;
use crate::base::following::MARK;
use crate::base::operation::{Key, Mode, Now, Op, Outcome, Ttl};

/// With many tables, none is large enough for its growth to stall its partition.
const TABLES: usize = 64;
/// A hash, in a table that is between half full and full.
const WRITTEN_KEY_BYTES: usize = 16;
/// The keys that clients have written may take one part in this many of the limit.
const WRITTEN_SHARE: usize = 8;

/// What the partitions and the follower tell each other. Nothing else is published through it.
pub struct CopyState {
    /// From then on, the items that no client has written here count as missing.
    visible_until: AtomicU64,
    has_writes: AtomicBool,
    has_lost_track: AtomicBool,
}

impl Default for CopyState {
    fn default() -> Self {
        Self { visible_until: u64::MAX.into(), has_writes: false.into(), has_lost_track: false.into() }
    }
}

impl CopyState {
    pub fn visible_until(&self) -> u64 {
        self.visible_until.load(Relaxed)
    }

    pub fn set_visible_until(&self, micros: u64) {
        if micros != self.visible_until() {
            self.visible_until.store(micros, Relaxed);
        }
    }

    pub fn are_hidden(&self, now_micros: u64) -> bool {
        now_micros >= self.visible_until()
    }

    /// A client has changed something. `has_room` is false if that was too much to remember.
    pub fn note_write(&self, has_room: bool) {
        if !self.has_writes.load(Relaxed) {
            self.has_writes.store(true, Relaxed);
        }
        if !has_room {
            self.has_lost_track.store(true, Relaxed);
        }
    }

    /// Whether there has been a write since the last `clear_writes`.
    pub fn has_writes(&self) -> bool {
        self.has_writes.load(Relaxed)
    }

    pub fn clear_writes(&self) {
        self.has_writes.store(false, Relaxed);
    }

    pub fn has_lost_track(&self) -> bool {
        self.has_lost_track.load(Relaxed)
    }
}

#[derive(Default)]
pub struct Tracking {
    journals: Vec<Journal>,
    pub written: Option<Box<Written>>,
}

impl Tracking {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        !self.journals.is_empty() || self.written.is_some()
    }

    pub fn list_first_changes(&mut self, pool: &Pool) {
        self.journals.push(Journal::new(pool));
    }

    /// With `from_start` it begins with the first changes, and is not opened if those have been given up.
    pub fn open_journal(&mut self, lease: Lease, from_start: bool, pool: &Pool) {
        let first = || self.journals.iter().find(|journal| journal.lease.is_none()).cloned();
        let journal = if from_start { first() } else { Some(Journal::new(pool)) };
        self.journals.retain(|journal| journal.lease.as_ref().is_none_or(|lease| lease.strong_count() > 0));
        self.journals.extend(journal.map(|journal| journal.leased(lease, pool)));
    }

    pub fn journal(&mut self, lease: &Lease) -> Option<&mut Journal> {
        self.journals.iter_mut().find(|journal| journal.lease.as_ref().is_some_and(|own| own.ptr_eq(lease)))
    }

    pub fn note_change(&mut self, key: Key, now: Now) {
        self.journals.retain_mut(|journal| journal.add(key, now.micros));
    }

    /// The same for a change that `source` has sent. It does not go back there, and is none of the first.
    pub fn note_copy(&mut self, source: u64, key: Key, now: Now) {
        let is_source =
            |lease: &Lease| source != 0 && lease.upgrade().is_some_and(|id| id.load(Relaxed) == source);
        self.journals.retain_mut(|journal| {
            journal.lease.as_ref().is_none_or(is_source) || journal.add(key, now.micros)
        });
    }

    pub fn may_hide(&self) -> bool {
        self.written.as_ref().is_some_and(|written| written.state.visible_until() != u64::MAX)
    }

    /// Whether a key's item, if it has one, is a copy that must not be served now.
    #[inline]
    pub fn hides(&self, hash: u64, now: Now) -> bool {
        self.written
            .as_ref()
            .is_some_and(|written| written.state.are_hidden(now.micros) && !written.has(hash))
    }
}

/// A request that finds no item counts, since it would have changed a copy that had come in time. One that
/// finds an item and leaves its value does not, so that such a copy goes on following its source.
pub fn outdates_copies(op: &Op, outcome: &Outcome, now: Now) -> bool {
    let ends = |ttl: Ttl| ttl.expiry(now) <= now.seconds;
    match (op, outcome) {
        (Op::Get | Op::Inspect, _) => false,
        (Op::Touch(ttl), _) => ends(*ttl),
        (Op::Fetch(fetch), _) => {
            let has_found = matches!(outcome, Outcome::Found(item) if !item.created);
            fetch.lifetime.touch.is_some_and(ends) || !has_found && fetch.lifetime.create.is_some()
        }
        (Op::Refuse(refused), _) => refused.removes,
        (Op::Write(write), Outcome::Refused(why)) => write.refused(*why, 0).removes,
        (Op::Write(write), Outcome::NotStored) => write.mode != Mode::Add,
        (_, outcome) => !matches!(outcome, Outcome::Exists | Outcome::NotANumber | Outcome::Refused(_)),
    }
}

/// The hashes of the keys that clients have written or deleted, which no copy may have. Charged to `-m`.
pub struct Written {
    pool: Arc<Pool>,
    state: Arc<CopyState>,
    tables: Box<[HashTable<u64>]>,
    len: usize,
    /// No more are added, so any key may have been written.
    is_full: bool,
}

impl Written {
    pub fn new(pool: &Arc<Pool>, state: Arc<CopyState>) -> Self {
        Self {
            pool: Arc::clone(pool),
            state,
            tables: vec![HashTable::new(); TABLES].into(),
            len: 0,
            is_full: false,
        }
    }

    fn table_of(hash: u64) -> usize {
        (hash >> 30) as usize % TABLES
    }

    pub fn add(&mut self, Key { bytes, hash }: Key) {
        if !self.may_have(hash) {
            self.tables[Self::table_of(hash)].insert_unique(hash, hash, |&hash| hash);
            self.len += 1;
            let budget = &self.pool.budget;
            budget.charge(WRITTEN_KEY_BYTES);
            self.is_full =
                self.len * WRITTEN_KEY_BYTES * budget.partitions() > budget.limit() / WRITTEN_SHARE;
        }
        if self.pool.client_key(bytes) != MARK.as_bytes() {
            self.state.note_write(!self.is_full);
        }
    }

    fn has(&self, hash: u64) -> bool {
        self.tables[Self::table_of(hash)].find(hash, |&own| own == hash).is_some()
    }

    pub fn may_have(&self, hash: u64) -> bool {
        self.is_full || self.has(hash)
    }
}

impl Drop for Written {
    fn drop(&mut self) {
        self.pool.budget.refund(self.len * WRITTEN_KEY_BYTES);
    }
}
