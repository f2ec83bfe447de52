//! What a partition notes of each change while it has followers, or is filled from a peer.

use std::sync::Arc;

use hashbrown::HashTable;

use super::journal::Journal;
use super::memory::pool::Pool;
use crate::base::operation::{Item, Key, Mode, Now, Op, Ttl};

/// With many tables, none is large enough for its growth to stall a shard.
const TABLES: usize = 64;
/// A hash, in a table that is between half full and full.
const WRITTEN_KEY_BYTES: usize = 16;
/// The keys that clients have written may take one part in this many of the limit.
const WRITTEN_SHARE: usize = 8;

#[derive(Default)]
pub struct Tracking {
    pub journals: Vec<Journal>,
    pub written: Option<Written>,
}

impl Tracking {
    pub fn is_idle(&self) -> bool {
        self.journals.is_empty() && self.written.is_none()
    }

    /// Call it before `op` runs. `old` is what the key holds, unless that has expired.
    pub fn note_request(&mut self, op: &Op, key: Key, old: impl FnOnce() -> Option<Item<'static>>, now: Now) {
        self.note_change(key);
        if let Some(written) = &mut self.written
            && outdates_copies(op, old(), now)
        {
            written.add(key.hash);
        }
    }

    pub fn is_written(&self, hash: u64) -> bool {
        self.written.as_ref().is_some_and(|written| written.has(hash))
    }

    pub fn has_lost_track(&self) -> bool {
        self.written.as_ref().is_some_and(|written| written.is_full)
    }

    pub fn note_change(&mut self, key: Key) {
        self.journals.retain_mut(|journal| {
            journal.add(key);
            journal.lease.strong_count() > 0
        });
    }
}

/// A request that finds no item counts, since it would have changed a copy that had come in time. One that
/// finds an item and leaves its value does not, so that such a copy goes on following its source.
fn outdates_copies(op: &Op, old: Option<Item>, now: Now) -> bool {
    let matches = |compare: Option<u64>| compare.zip(old).is_none_or(|(cas, old)| cas == old.cas);
    let ends = |ttl: Ttl| ttl.expiry(now) <= now.seconds;
    match op {
        Op::Write(write) if write.mode == Mode::Add => old.is_none(),
        Op::Write(write) if matches!(write.mode, Mode::Append | Mode::Prepend) => {
            matches(write.compare.filter(|&cas| cas != 0))
        }
        Op::Write(write) => write.accept_stale || matches(write.compare),
        Op::Delete(delete) => matches(delete.compare),
        Op::Count(count) => matches(Some(count.compare).filter(|&cas| cas != 0)),
        Op::Refuse(refused) => refused.removes,
        Op::Touch(ttl) => ends(*ttl),
        Op::Fetch(fetch) => {
            fetch.lifetime.touch.is_some_and(ends) || old.is_none() && fetch.lifetime.create.is_some()
        }
        Op::Get | Op::Inspect => false,
    }
}

/// The hashes of the keys that clients have written or deleted, which no copy may touch. Charged to `-m`.
pub struct Written {
    pool: Arc<Pool>,
    tables: Box<[HashTable<u64>]>,
    len: usize,
    /// No more are added, so any key may have been written.
    is_full: bool,
}

impl Written {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { pool: Arc::clone(pool), tables: vec![HashTable::new(); TABLES].into(), len: 0, is_full: false }
    }

    fn table_of(hash: u64) -> usize {
        (hash >> 30) as usize % TABLES
    }

    fn add(&mut self, hash: u64) {
        if !self.is_full && !self.has(hash) {
            self.tables[Self::table_of(hash)].insert_unique(hash, hash, |&hash| hash);
            self.len += 1;
            let budget = &self.pool.budget;
            budget.charge(WRITTEN_KEY_BYTES);
            self.is_full = self.len * WRITTEN_KEY_BYTES * budget.shards() > budget.limit() / WRITTEN_SHARE;
        }
    }

    fn has(&self, hash: u64) -> bool {
        self.tables[Self::table_of(hash)].find(hash, |&own| own == hash).is_some()
    }
}

impl Drop for Written {
    fn drop(&mut self) {
        self.pool.budget.refund(self.len * WRITTEN_KEY_BYTES);
    }
}
