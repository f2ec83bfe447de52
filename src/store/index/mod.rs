//! Finds an item's address from its key.
//!
//! Linear hashing over small tables: the index grows by splitting one table and shrinks by merging
//! two, so no rehash stalls the shard. Tombstones are cleared by rebuilding a table where it lies,
//! before hashbrown would double it.

mod hint;
mod tables;

use std::mem;
use std::sync::Arc;

use crossbeam_utils::CachePadded;
pub use hint::IndexHint;

use self::tables::{BUCKETS, CAPACITY, Entry, Tables};
use super::log::record::{self, Header};
use super::log::{Address, Log};
use super::memory::arena::Arena;
use super::memory::hasher::KeyHasher;
use super::memory::pool::Pool;
use crate::base::keys;
use crate::sys::mapping::prefetch;

/// The tables of a generation split one by one while their load goes from the first of these to the
/// second. Fuller tables would make tombstones, and so rebuilds, much more frequent.
const SPLIT_LOAD_PERCENT: (usize, usize) = (66, 76);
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
    rehashed: Vec<(u64, Address)>,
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
            rehashed: Vec::new(),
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

    /// The key must be absent, and its record already written.
    #[inline]
    pub fn insert(&mut self, hash: u64, address: Address, log: &Log) {
        if *self.len > self.split_above {
            self.split(log);
        }
        let number = self.table_of(hash);
        let table = self.tables.get(number);
        if table.len() == table.capacity() && table.len() < CAPACITY {
            self.rebuild(number, log);
        }
        self.place(hash, address, log);
        *self.len += 1;
    }

    #[inline]
    fn place(&mut self, hash: u64, address: Address, log: &Log) {
        let hasher = &self.hasher;
        let rehash = |entry: &Entry| hasher.hash(record::key(log.record(entry.address())));
        self.tables.insert(self.table_of(hash), hash, address.into(), rehash);
    }

    #[inline]
    pub fn repoint(&mut self, hash: u64, from: Address, to: Address) {
        self.tables.repoint(self.table_of(hash), hash, from, to);
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, address: Address) {
        self.tables.remove(self.table_of(hash), hash, address);
        *self.len -= 1;
    }

    /// Lists the hash and address of every item in a table.
    fn list(&self, number: usize, log: &Log, into: &mut Vec<(u64, Address)>) {
        const LOOKAHEAD: usize = 16;
        into.clear();
        into.extend(self.tables.get(number).iter().map(|entry| (0, entry.address())));
        for at in 0..into.len() {
            if let Some(&(_, ahead)) = into.get(at + LOOKAHEAD) {
                let record = log.record(ahead).as_ptr();
                prefetch(record);
                prefetch(record.wrapping_add(record::HEADER_BYTES + 24));
            }
            into[at].0 = self.hasher.hash(record::key(log.record(into[at].1)));
        }
    }

    /// Lists the table that holds `position`, and returns where the next table's range starts.
    pub fn list_at(&self, position: u64, log: &Log, into: &mut Vec<(u64, Address)>) -> Option<u64> {
        let number = self.table_of(position.reverse_bits() << TABLE_BITS_SHIFT);
        self.list(number, log, into);
        let awaits_split = number | (self.mask ^ self.mask >> 1) >= self.tables.count();
        let bits = self.mask.count_ones() - u32::from(awaits_split);
        (position | u64::MAX >> bits).checked_add(1)
    }

    /// Empties a table, lets `reshape` add or remove one, and puts the items where they now belong.
    fn redistribute(&mut self, number: usize, log: &Log, reshape: impl FnOnce(&mut Tables)) {
        let mut rehashed = mem::take(&mut self.rehashed);
        self.list(number, log, &mut rehashed);
        self.tables.clear(number);
        reshape(&mut self.tables);
        self.mask = tables::mask_for(self.tables.count());
        self.hint.publish(&self.tables);
        self.split_above = split_point(self.tables.count());
        rehashed.iter().for_each(|&(hash, address)| self.place(hash, address, log));
        self.rehashed = rehashed;
    }

    #[cold]
    fn rebuild(&mut self, number: usize, log: &Log) {
        self.redistribute(number, log, |_| {});
    }

    #[cold]
    fn split(&mut self, log: &Log) {
        let count = self.tables.count();
        self.redistribute(count - (1 << count.ilog2()), log, Tables::push);
    }

    pub fn is_oversized(&self) -> bool {
        self.tables.count() > 1 && *self.len < split_point(self.tables.count() - 1) / 4 * 3
    }

    pub fn merge(&mut self, log: &Log) {
        let last = self.tables.count() - 1;
        // Its tombstones would otherwise use up the room that the newcomers need.
        self.rebuild(last - (1 << last.ilog2()), log);
        self.redistribute(last, log, Tables::pop);
    }
}
