//! One shard's partition of the cache, and the pool that all partitions share.
//!
//! Knows no protocol and does no I/O: it applies an operation at a time that it is given.

mod apply;
mod arena;
mod body;
mod budget;
mod calendar;
mod contents;
mod evict;
mod frames;
mod ghosts;
mod housekeeping;
mod index;
mod log;
mod pages;
mod pool;
mod record;
mod stamps;
mod tables;
mod transit;
mod walk;
mod write;

use std::mem;
use std::sync::Arc;

pub use apply::{Applied, Key};
pub use body::Body;
pub use housekeeping::Chore;
pub use pool::{KeyHasher, Pool};
pub use walk::{Portable, Verdict};

use self::contents::{Contents, Found, Remains};
use self::log::Queue;
use self::record::{CLAIMED, LENT, STALE};
use crate::base::counters::Counters;
use crate::base::holdings::Holdings;
use crate::base::operation::{Item, NEVER, Now, SizeLimit};
use crate::sys::mapping::prefetch;

#[derive(Clone, Copy)]
pub struct Rules {
    pub size_limit: SizeLimit,
    pub evictions: bool,
    pub cas: bool,
    pub track_sizes: bool,
}

pub struct Store {
    pub counters: Counters,
    contents: Contents,
    remains: Vec<Remains>,
    pool: Arc<Pool>,
    shard: usize,
    rules: Rules,
    now: Now,
    /// Shards step by their number from different starts, so no two generate the same value.
    last_cas: u64,
    flush_at: u32,
    progress: housekeeping::Progress,
    found: Vec<Found>,
    joined_inline: Vec<u8>,
}

impl Store {
    pub fn new(pool: &Arc<Pool>, shard: usize, rules: Rules, now: Now) -> Self {
        Self {
            counters: Counters::default(),
            contents: Contents::new(pool, shard, rules.track_sizes),
            remains: Vec::new(),
            pool: Arc::clone(pool),
            shard,
            rules,
            now,
            last_cas: shard as u64,
            flush_at: NEVER,
            progress: housekeeping::Progress::default(),
            found: Vec::new(),
            joined_inline: Vec::new(),
        }
    }

    #[inline]
    pub fn now(&self) -> Now {
        self.now
    }

    #[inline]
    pub fn set_time(&mut self, now: Now) {
        self.now = now;
        if self.flush_at <= now.seconds {
            self.flush(0);
        }
    }

    /// Drops every item in the second `at`, and forgets any flush that was pending.
    pub fn flush(&mut self, at: u32) {
        self.flush_at = if at > self.now.seconds { at } else { NEVER };
        if self.flush_at == NEVER && self.contents.index.len() > 0 {
            self.pool.stamps(self.shard).revoke_all();
            let fresh = Contents::new(&self.pool, self.shard, self.rules.track_sizes);
            let mut remains = mem::replace(&mut self.contents, fresh).into_remains();
            if remains.release_slice() {
                self.remains.push(remains);
            }
        }
    }

    pub fn pending_flush(&self) -> Option<u32> {
        Some(self.flush_at).filter(|&at| at != NEVER)
    }

    pub fn last_cas(&self) -> u64 {
        self.last_cas
    }

    /// Generates only values above `floor` from now on.
    pub fn raise_cas(&mut self, floor: u64) {
        self.last_cas = floor + self.shard as u64;
    }

    #[inline]
    fn next_cas(&mut self, chosen: Option<u64>) -> u64 {
        if !self.rules.cas {
            return 0;
        }
        chosen.filter(|&cas| cas != 0).unwrap_or_else(|| {
            self.last_cas += self.pool.budget.shards() as u64;
            self.last_cas
        })
    }

    /// The first of two hints before `apply`: starts loading the key's place in the index.
    #[inline]
    pub fn prefetch_index(&self, hash: u64) {
        self.contents.index.prefetch(hash);
    }

    /// The second, once the first has had time to work: starts loading the item.
    #[inline(always)]
    pub fn prefetch_item(&self, hash: u64) {
        match self.contents.index.guess(hash) {
            Some(address) => {
                let record = self.contents.log.record(address).as_ptr();
                (0..3).for_each(|line| prefetch(record.wrapping_add(64 * line)));
            }
            None => self.contents.ghosts.prefetch(hash),
        }
    }

    /// Lends a plain item for the rest of this second, under the stamp value returned.
    ///
    /// Expiries and delayed flushes fall between seconds, so a copy never outlives one.
    pub fn lend(&mut self, key: Key, value_len_max: usize) -> Option<(Item<'_>, u64)> {
        let mut found = self.find(key).filter(|found| !found.header.is(STALE | CLAIMED))?;
        if self.contents.view(&found).0.value_len as usize > value_len_max {
            return None;
        }
        found.header.set(LENT);
        self.contents.mark(found.address, &found.header);
        Some((self.contents.view(&found).0, self.pool.stamps(self.shard).read(key.hash)))
    }

    pub fn items(&self) -> usize {
        self.contents.index.len()
    }

    pub fn holdings(&self, with_sizes: bool) -> Holdings {
        let Contents { log, index, ghosts, census, sizes, .. } = &self.contents;
        let oldest = [Queue::Probation, Queue::Protected].into_iter().filter_map(|queue| log.oldest(queue));
        let born = oldest.map(|segment| log.segments()[segment as usize].born).min();
        Holdings {
            census: *census,
            sizes: sizes.as_ref().filter(|_| with_sizes).cloned().unwrap_or_default(),
            index_bytes: (index.tables.resident() + ghosts.resident()) as u64,
            segment_bytes: log.frames.resident() as u64,
            garbage_bytes: log.garbage_bytes() as u64,
            oldest_seconds: born.map_or(0, |born| self.now.micros.saturating_sub(born) / 1_000_000),
        }
    }
}
