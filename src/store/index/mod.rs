//! Finds an item's address from its key.
//!
//! Linear hashing over small tables: the index grows by splitting one table and shrinks by merging
//! two. Tombstones are cleared by rebuilding a table before hashbrown would double it. Each of these
//! goes on a slice at a time, with the inserts that follow.

mod hint;
mod rehash;
mod tables;

use std::sync::Arc;

use crossbeam_utils::CachePadded;
pub use hint::IndexHint;

use self::rehash::Rehash;
use self::tables::{BUCKETS, CAPACITY, Entry, Tables};
use super::log::record::{self, Header};
use super::log::{Address, Log};
use super::memory::arena::Arena;
use super::memory::hasher::KeyHasher;
use super::memory::pool::Pool;
use crate::base::keys;

/// The tables of a generation split one by one while their load goes from the first of these to the
/// second. Fuller tables would make tombstones, and so rebuilds, much more frequent.
const SPLIT_LOAD_PERCENT: (usize, usize) = (66, 76);
/// A table is rebuilt when it has room for no more than this, which lasts until that is done.
const REBUILD_AT_ROOM: usize = 48;
const TABLE_BITS_SHIFT: u32 = BUCKETS.ilog2();

pub struct Index {
    tables: Tables,
    hint: Arc<IndexHint>,
    hasher: KeyHasher,
    /// Padded, so that an insert takes no cache line away from the threads that look keys up.
    len: CachePadded<usize>,
    /// Covers the table numbers of the generation being split into.
    mask: usize,
    split_above: usize,
    rehash: Option<Box<Rehash>>,
    /// How often entries have changed their buckets.
    reshapes: u64,
}

/// The number of items above which `tables` tables become one more.
fn split_point(tables: usize) -> usize {
    let generation = 1 << tables.ilog2();
    let (first, last) = SPLIT_LOAD_PERCENT;
    BUCKETS * (first * generation + (last - first) * (tables - generation)) / 100
}

/// An order of all keys in which each table is one range, however tables split and merge.
pub fn position(hash: u64) -> u64 {
    (hash >> TABLE_BITS_SHIFT).reverse_bits()
}

impl Index {
    pub fn new(pool: &Arc<Pool>, hint: Arc<IndexHint>) -> Self {
        let mut tables = Tables::new(pool);
        tables.push();
        hint.publish(&tables);
        Self {
            tables,
            hint,
            hasher: pool.hasher(),
            len: CachePadded::new(0),
            mask: 0,
            split_above: split_point(1),
            rehash: None,
            reshapes: 0,
        }
    }

    pub fn len(&self) -> usize {
        *self.len
    }

    pub fn hint(&self) -> Arc<IndexHint> {
        Arc::clone(&self.hint)
    }

    pub fn resident(&self) -> usize {
        self.tables.resident()
    }

    pub fn spare_bytes(&self) -> usize {
        self.tables.spare_bytes()
    }

    pub fn trim(&mut self) {
        self.tables.trim();
    }

    pub fn arena_mut(&mut self) -> &mut Arena {
        self.tables.arena_mut()
    }

    pub fn into_arena(self) -> Arena {
        self.tables.into_arena()
    }

    #[inline]
    fn table_of(&self, hash: u64) -> usize {
        tables::number_of(hash, self.tables.count(), self.mask)
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        tables::prefetch_bucket(self.tables.start(self.table_of(hash)), hash);
    }

    /// The item that a lookup would compare first: nearly always the right one, if any is.
    #[inline]
    pub fn guess(&self, hash: u64) -> Option<Address> {
        self.tables.get(self.table_of(hash)).iter_hash(hash).next().map(|entry| entry.address())
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, key: &[u8], log: &Log) -> Option<(Address, Header)> {
        for entry in self.tables.get(self.table_of(hash)).iter_hash(hash) {
            let record = log.record(entry.address());
            if keys::equal(record::key(record), key) {
                return Some((entry.address(), Header::read(record)));
            }
        }
        None
    }

    /// The items whose keys have exactly this hash.
    pub fn addresses_of(&self, hash: u64, log: &Log) -> impl Iterator<Item = Address> {
        let similar = self.tables.get(self.table_of(hash)).iter_hash(hash).map(|entry| entry.address());
        similar.filter(move |&address| self.hasher.hash(record::key(log.record(address))) == hash)
    }

    /// The key must be absent, and its record already written. True if it also did a slice of rehashing.
    #[inline]
    pub fn insert(&mut self, hash: u64, address: Address, log: &Log) -> bool {
        let number = self.table_of(hash);
        let table = self.tables.get(number);
        let is_due = self.rehash.is_some()
            || *self.len > self.split_above
            || table.capacity() - table.len() <= REBUILD_AT_ROOM;
        *self.len += 1;
        if is_due {
            self.insert_and_rehash(hash, address, log);
        } else {
            self.place(number, hash, address, log);
        }
        is_due
    }

    #[inline(always)]
    fn place(&mut self, number: usize, hash: u64, address: Address, log: &Log) -> usize {
        let hasher = &self.hasher;
        let rehash = |entry: &Entry| hasher.hash(record::key(log.record(entry.address())));
        self.tables.insert(number, hash, address.into(), rehash)
    }

    #[cold]
    fn insert_and_rehash(&mut self, hash: u64, address: Address, log: &Log) {
        self.start_rehash(self.table_of(hash));
        self.continue_rehash(log);
        let is_full = |index: &Self| {
            let table = index.tables.get(index.table_of(hash));
            table.len() == table.capacity()
        };
        // Its turn has not come in time. Unless it is full of live entries, it must not grow.
        while is_full(self) && self.start_rehash(self.table_of(hash)) {
            while self.continue_rehash(log) {}
        }
        self.reshapes += u64::from(is_full(self));
        let number = self.table_of(hash);
        let bucket = self.place(number, hash, address, log);
        if let Some(rehash) = &mut self.rehash {
            rehash.note_insert((number, bucket), hash, address, (log, &self.hasher));
        }
    }

    /// Starts what the index or this table needs, if anything, and says whether a rehash is under way.
    fn start_rehash(&mut self, number: usize) -> bool {
        let (table, count) = (self.tables.get(number), self.tables.count());
        let (room, tombstones) = (table.capacity() - table.len(), CAPACITY.saturating_sub(table.capacity()));
        if self.rehash.is_some() {
        } else if *self.len > self.split_above {
            let low = count - (1 << count.ilog2());
            self.tables.reserve();
            self.rehash = Some(Rehash::new(&[low], &[low, count], count + 1));
        } else if room <= REBUILD_AT_ROOM && tombstones > room {
            self.rehash = Some(Rehash::new(&[number], &[number], count));
        }
        self.rehash.is_some()
    }

    /// Does a slice of the rehash under way. False once there is none.
    fn continue_rehash(&mut self, log: &Log) -> bool {
        if let Some(rehash) =
            self.rehash.take_if(|rehash| !rehash.run_slice(&self.tables, (log, &self.hasher)))
        {
            rehash.install(&mut self.tables);
            self.reshapes += 1;
            self.mask = tables::mask_for(self.tables.count());
            self.split_above = split_point(self.tables.count());
            self.hint.publish(&self.tables);
        }
        self.rehash.is_some()
    }

    #[inline]
    pub fn repoint(&mut self, hash: u64, from: Address, to: Address) {
        self.tables.repoint(self.table_of(hash), hash, from, to);
        if let Some(rehash) = &mut self.rehash {
            rehash.note_move(hash, from, Some(to));
        }
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, address: Address) {
        self.tables.remove(self.table_of(hash), hash, address);
        *self.len -= 1;
        if let Some(rehash) = &mut self.rehash {
            rehash.note_move(hash, address, None);
        }
    }

    /// The slice of its table in which a walk finds an item.
    pub fn slice_of(&self, hash: u64, address: Address) -> usize {
        let bucket =
            self.tables.get(self.table_of(hash)).find_bucket_index(hash, |entry| entry.address() == address);
        bucket.expect("a live item is indexed") / rehash::SLICE_BUCKETS
    }

    /// For an item that was taken out of the slice `before` and put back. A walk may now pass it by.
    pub fn note_return(&mut self, before: usize, hash: u64, address: Address) {
        self.reshapes += u64::from(self.slice_of(hash, address) < before);
    }

    pub fn reshapes(&self) -> u64 {
        self.reshapes
    }

    fn table_at(&self, position: u64) -> usize {
        self.table_of(position.reverse_bits() << TABLE_BITS_SHIFT)
    }

    /// How many leading bits `position` has in common with all others of its table.
    pub fn table_bits_at(&self, position: u64) -> u32 {
        let awaits_split = self.table_at(position) | (self.mask ^ self.mask >> 1) >= self.tables.count();
        self.mask.count_ones() - u32::from(awaits_split)
    }

    /// Lists a slice of the table that holds `position`, and returns the bucket at which to go on.
    pub fn list_at(
        &self,
        position: u64,
        bucket: usize,
        log: &Log,
        take: impl FnMut(u64, Address),
    ) -> Option<usize> {
        rehash::list_slice(self.tables.get(self.table_at(position)), bucket, (log, &self.hasher), take)
    }

    pub fn is_oversized(&self) -> bool {
        self.tables.count() > 1 && *self.len < split_point(self.tables.count() - 1) / 4 * 3
    }

    /// Does a slice of making an oversized index smaller.
    pub fn merge(&mut self, log: &Log) {
        let last = self.tables.count() - 1;
        let low = last - (1 << last.ilog2());
        self.rehash.get_or_insert_with(|| Rehash::new(&[low, last], &[low], last));
        self.continue_rehash(log);
    }
}
