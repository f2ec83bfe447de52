//! Rebuilds, splits or merges tables a slice at a time, so that no stay in the partition is long.
//!
//! The old tables go on answering lookups while their successors are built beside them. A change to a
//! bucket that has been copied already is made to the copy too.

use super::tables::{self, BUCKETS, Entry, Table, Tables};
use crate::store::log::record;
use crate::store::log::{Address, Log};
use crate::store::memory::hasher::KeyHasher;
use crate::sys::mapping::prefetch;

pub const SLICE_BUCKETS: usize = BUCKETS / 32;

/// Shows `take` the hash and address of the items in a slice of a table's buckets. Returns where the
/// next slice starts, if there is one.
pub fn list_slice(
    table: &Table,
    start: usize,
    (log, hasher): (&Log, &KeyHasher),
    mut take: impl FnMut(u64, Address),
) -> Option<usize> {
    let (mut addresses, mut count) = ([Address(0); SLICE_BUCKETS], 0);
    for entry in (start..start + SLICE_BUCKETS).filter_map(|bucket| table.get_bucket(bucket)) {
        let record = log.record(entry.address()).as_ptr();
        prefetch(record);
        prefetch(record.wrapping_add(record::HEADER_BYTES + 24));
        addresses[count] = entry.address();
        count += 1;
    }
    for &address in &addresses[..count] {
        take(hasher.hash(record::key(log.record(address))), address);
    }
    Some(start + SLICE_BUCKETS).filter(|&next| next < table.num_buckets())
}

pub struct Rehash {
    /// The tables that it reads, each with the bucket that it has come to. A merge has two.
    sources: Vec<(usize, Option<usize>)>,
    /// How many tables there will be.
    count: usize,
    /// With the numbers that they will have. A split has two.
    successors: Vec<(usize, Table)>,
}

impl Rehash {
    pub fn new(sources: &[usize], successors: &[usize], count: usize) -> Box<Self> {
        Box::new(Self {
            sources: sources.iter().map(|&number| (number, Some(0))).collect(),
            count,
            successors: successors.iter().map(|&number| (number, tables::on_heap())).collect(),
        })
    }

    /// The table that will have a key, if that is being built.
    fn successor(&mut self, hash: u64) -> Option<&mut Table> {
        let wanted = tables::number_of(hash, self.count, tables::mask_for(self.count));
        self.successors.iter_mut().find(|(number, _)| *number == wanted).map(|(_, table)| table)
    }

    fn copy(&mut self, hash: u64, address: Address, (log, hasher): (&Log, &KeyHasher)) {
        let rehash = |entry: &Entry| hasher.hash(record::key(log.record(entry.address())));
        self.successor(hash).expect("its table is a source").insert_unique(hash, address.into(), rehash);
    }

    #[cold]
    pub fn note_insert(
        &mut self,
        place: (usize, usize),
        hash: u64,
        address: Address,
        keys: (&Log, &KeyHasher),
    ) {
        let (table, bucket) = place;
        if self.sources.iter().any(|&(number, next)| number == table && next.is_none_or(|next| bucket < next))
        {
            self.copy(hash, address, keys);
        }
    }

    /// Without an address to go `to`, the item is removed.
    #[cold]
    pub fn note_move(&mut self, hash: u64, from: Address, to: Option<Address>) {
        let copied =
            self.successor(hash).map(|table| table.find_entry(hash, |entry| entry.address() == from));
        match (copied, to) {
            (Some(Ok(entry)), Some(to)) => *entry.into_mut() = to.into(),
            (Some(Ok(entry)), None) => _ = entry.remove(),
            _ => {}
        }
    }

    /// Copies a slice of buckets. False if none was left, so that it is time to `install`.
    pub fn run_slice(&mut self, tables: &Tables, keys: (&Log, &KeyHasher)) -> bool {
        let unread =
            self.sources.iter().enumerate().find_map(|(at, &(number, next))| Some((at, number, next?)));
        let Some((at, number, start)) = unread else { return false };
        self.sources[at].1 =
            list_slice(tables.get(number), start, keys, |hash, address| self.copy(hash, address, keys));
        true
    }

    pub fn install(self, tables: &mut Tables) {
        if self.count > tables.count() {
            tables.push();
        } else if self.count < tables.count() {
            tables.pop();
        }
        self.successors.iter().for_each(|(number, table)| tables.replace(*number, table));
    }
}
