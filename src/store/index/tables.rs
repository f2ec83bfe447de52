//! Equal-sized hashbrown tables in an arena.
//!
//! In the arena the index is charged exactly, lies in huge pages and can be given back. Knowing
//! where a table lies also lets a lookup prefetch its bucket, for which hashbrown has no method.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::Arc;

use allocator_api2::alloc::{AllocError, Allocator, Global, Layout};
use hashbrown::HashTable;

use crate::store::log::Address;
use crate::store::memory::arena::{Arena, REGION_BYTES};
use crate::store::memory::pool::Pool;
use crate::sys::mapping::prefetch;

/// Few enough that copying a table takes some microseconds.
pub const BUCKETS: usize = 4096;
pub const CAPACITY: usize = BUCKETS / 8 * 7;

/// hashbrown's layout: entries in descending order, then a control byte each, then a mirrored group.
const CONTROL_OFFSET: usize = BUCKETS * size_of::<Entry>();
const SLOT_ALIGN: usize = 64;
pub const SLOT_BYTES: usize = CONTROL_OFFSET + BUCKETS + SLOT_ALIGN;
pub const SLOTS_PER_REGION: usize = REGION_BYTES / SLOT_BYTES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Entry([u8; 5]);

impl From<Address> for Entry {
    #[inline]
    fn from(address: Address) -> Self {
        Self(*address.0.to_le_bytes().first_chunk().expect("five of eight bytes"))
    }
}

impl Entry {
    #[inline]
    pub fn address(self) -> Address {
        let [a, b, c, d, high] = self.0;
        Address(u64::from(u32::from_le_bytes([a, b, c, d])) | u64::from(high) << 32)
    }
}

/// Hands out its slot once. A table that outgrows it, through very bad luck, moves to the heap.
pub struct TableSpace {
    start: NonNull<u8>,
    taken: Cell<bool>,
}

// SAFETY: the memory at `start` belongs to this slot alone, and to no thread in particular.
unsafe impl Send for TableSpace {}

// SAFETY: the slot is `SLOT_BYTES` of mapped memory, aligned to `SLOT_ALIGN`, that `Tables` gives to
// this allocator alone and keeps until the table is dropped. `taken` hands it out at most once.
unsafe impl Allocator for TableSpace {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if layout.size() <= SLOT_BYTES && layout.align() <= SLOT_ALIGN && !self.taken.replace(true) {
            return Ok(NonNull::slice_from_raw_parts(self.start, layout.size()));
        }
        Global.allocate(layout)
    }

    unsafe fn deallocate(&self, block: NonNull<u8>, layout: Layout) {
        if block != self.start {
            // SAFETY: every block but the slot came from `Global`, with this layout.
            unsafe { Global.deallocate(block, layout) }
        }
    }
}

/// A copy can free what the original has handed out, but only the original hands out the slot.
impl Clone for TableSpace {
    fn clone(&self) -> Self {
        Self { start: self.start, taken: Cell::new(true) }
    }
}

pub type Table = HashTable<Entry, TableSpace>;

/// An empty table outside any arena.
pub fn on_heap() -> Table {
    HashTable::with_capacity_in(CAPACITY, TableSpace { start: NonNull::dangling(), taken: Cell::new(true) })
}

/// A stack of tables. None is lent mutably, so none can be moved away from its arena.
pub struct Tables {
    // Dropped before the arena that they lie in.
    tables: Vec<Table>,
    arena: Arena,
}

/// Covers the numbers of `count` tables, and of those that they will next split into.
#[inline(always)]
pub fn mask_for(count: usize) -> usize {
    count.next_power_of_two() - 1
}

/// The table of a key, by linear hashing.
#[inline(always)]
pub fn number_of(hash: u64, count: usize, mask: usize) -> usize {
    let number = (hash >> BUCKETS.ilog2()) as usize & mask;
    if number < count { number } else { number & (mask >> 1) }
}

#[inline(always)]
pub fn prefetch_bucket(table_start: *mut u8, hash: u64) {
    let (control, bucket) = (table_start.wrapping_add(CONTROL_OFFSET), hash as usize % BUCKETS);
    // A lookup reads 16 control bytes, and an entry lies a few buckets on if its own was taken. Both often cross a line.
    prefetch(control.wrapping_add(bucket));
    prefetch(control.wrapping_add(bucket + 15));
    prefetch(control.wrapping_sub(bucket * size_of::<Entry>() + 1));
    prefetch(control.wrapping_sub((bucket + 8) * size_of::<Entry>()));
}

fn slot_offset(number: usize) -> usize {
    number / SLOTS_PER_REGION * REGION_BYTES + number % SLOTS_PER_REGION * SLOT_BYTES
}

impl Tables {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { tables: Vec::new(), arena: Arena::new(pool) }
    }

    #[inline]
    pub fn count(&self) -> usize {
        self.tables.len()
    }

    #[inline]
    pub fn get(&self, number: usize) -> &Table {
        &self.tables[number]
    }

    /// Returns the entry's bucket.
    #[inline]
    pub fn insert(
        &mut self,
        number: usize,
        hash: u64,
        entry: Entry,
        rehash: impl Fn(&Entry) -> u64,
    ) -> usize {
        self.tables[number].insert_unique(hash, entry, rehash).bucket_index()
    }

    #[inline]
    pub fn repoint(&mut self, number: usize, hash: u64, from: Address, to: Address) {
        let entry = self.tables[number].find_mut(hash, |entry| entry.address() == from);
        *entry.expect("a live item is indexed") = to.into();
    }

    #[inline]
    pub fn remove(&mut self, number: usize, hash: u64, address: Address) {
        let entry = self.tables[number].find_entry(hash, |entry| entry.address() == address);
        entry.ok().expect("a live item is indexed").remove();
    }

    /// The table stays in its slot.
    pub fn replace(&mut self, number: usize, content: &Table) {
        self.tables[number].clone_from(content);
    }

    pub fn arena_mut(&mut self) -> &mut Arena {
        &mut self.arena
    }

    /// Takes the memory for one more table.
    pub fn reserve(&mut self) {
        self.arena.grow_to(slot_offset(self.tables.len()) + SLOT_BYTES);
    }

    pub fn push(&mut self) {
        self.reserve();
        let offset = slot_offset(self.tables.len());
        let slot = TableSpace { start: self.arena.pointer(offset), taken: Cell::new(false) };
        self.tables.push(HashTable::with_capacity_in(CAPACITY, slot));
    }

    pub fn pop(&mut self) {
        self.tables.pop();
    }

    #[inline]
    pub fn start(&self, number: usize) -> *mut u8 {
        self.tables[number].allocator().start.as_ptr()
    }

    pub fn resident(&self) -> usize {
        self.arena.resident()
    }

    pub fn spare_bytes(&self) -> usize {
        self.arena.resident().saturating_sub(slot_offset(self.tables.len()))
    }

    pub fn trim(&mut self) {
        self.arena.shrink_toward(slot_offset(self.tables.len()));
    }

    pub fn into_arena(mut self) -> Arena {
        self.tables.clear();
        self.arena
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_lies_in_its_slot_as_the_prefetch_assumes() {
        let mut tables = Tables::new(&Pool::new(1 << 20, 1, false, 0));
        tables.push();
        let table = &mut tables.tables[0];
        let start = table.allocator().start.as_ptr() as usize;
        let entry = table.insert_unique(100, Address(1).into(), |_| 100).into_mut();
        assert_eq!(std::ptr::from_mut(entry) as usize, start + CONTROL_OFFSET - 101 * size_of::<Entry>());
        assert_eq!(table.num_buckets(), BUCKETS);
    }

    #[test]
    fn an_overfull_table_keeps_its_entries() {
        let mut tables = Tables::new(&Pool::new(1 << 20, 1, false, 0));
        tables.push();
        let hash = |entry: &Entry| entry.address().0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let entries = || (0..3 * BUCKETS as u64).map(|number| Entry::from(Address(number)));
        entries().for_each(|entry| _ = tables.insert(0, hash(&entry), entry, hash));
        assert!(entries().all(|entry| tables.get(0).find(hash(&entry), |found| *found == entry).is_some()));
    }
}
