//! Values that are not in their plain form. The rest of the store handles their records like any others,
//! and reports here when one comes, moves or goes.

use super::compression::{self, DictionaryTable};
use super::flash::{Locator, Stubs};
use super::log::record::{self, COMPRESSED, HAS_BODY, Header, ON_FLASH};
use super::memory::pool::Pool;
use super::recent_reads::RecentReads;
use crate::base::holdings::Holdings;
use crate::base::operation::{Item, PAGE_BYTES, ValueForm};
use crate::base::tenant::Tenant;

/// Values that are read often get one part in this many of a partition back in their plain form, at a rate of
/// half of that a second.
const RESTORED_PART: usize = 32;

#[derive(Default)]
pub struct Forms {
    /// `None` without a flash tier.
    stubs: Option<Box<Stubs>>,
    stub_reads: RecentReads,
    /// By tenant, so that each has all the slots of one.
    tables: Vec<DictionaryTable>,
    has_tenants: bool,
    compressed_count: usize,
    compressed_reads: RecentReads,
    /// A second, and the bytes that have been chosen in it to be made plain.
    restored: (u32, usize),
}

/// `None` unless the record is a stub.
#[inline]
pub fn locator(header: &Header, record: &[u8]) -> Option<Locator> {
    header.is(ON_FLASH).then(|| Locator::of_stub(header.inline(record)))
}

/// The form and the length of a value that is not plain, and the size that its item is reported to have.
#[inline(never)]
pub fn describe(header: &Header, inline: &[u8]) -> (ValueForm, u32, u32) {
    if header.is(ON_FLASH) {
        return (ValueForm::OnFlash, Locator::of_stub(inline).len, header.record_len() as u32);
    }
    let (len, slot_bytes) = (compression::plain_len(inline), |has_body| 4 * u32::from(has_body));
    let before_value = (header.record_len() - inline.len()) as u32 - slot_bytes(header.is(HAS_BODY));
    (ValueForm::Compressed, len, before_value + slot_bytes(len as usize >= PAGE_BYTES) + len)
}

/// What an item would take with its value in RAM, as the miss-ratio curve counts it.
pub fn sampled_size(item: &Item) -> u32 {
    item.size + if item.is_on_flash() { item.value_len } else { 0 }
}

/// The length of the value that an item from another server stands for.
pub fn imported_len(item: &Item) -> u32 {
    if item.is_plain() { item.value_len } else { Locator::decode(item.inline).map_or(u32::MAX, |at| at.len) }
}

impl Forms {
    pub fn new(pool: &Pool) -> Self {
        let (stubs, has_tenants) =
            (pool.flash().map(|flash| Box::new(Stubs::new(flash))), pool.tenants().is_some());
        Self { stubs, has_tenants, ..Self::default() }
    }

    /// Whether a value that is not plain can be met.
    #[inline]
    pub fn may_have_any(&self) -> bool {
        self.stubs.is_some() || self.compressed_count > 0
    }

    fn table_number(&self, stored_key: &[u8]) -> usize {
        if self.has_tenants { Tenant::split(stored_key).0.index() } else { 0 }
    }

    /// That of a compressed item.
    pub fn table(&self, stored_key: &[u8]) -> &DictionaryTable {
        &self.tables[self.table_number(stored_key)]
    }

    pub fn table_mut(&mut self, stored_key: &[u8]) -> &mut DictionaryTable {
        let number = self.table_number(stored_key);
        self.tables.resize_with(self.tables.len().max(number + 1), DictionaryTable::default);
        &mut self.tables[number]
    }

    /// Counts a read of a stub, and says whether its value is worth a place among `room` like it in RAM.
    pub fn note_stub_read(&mut self, hash: u64, room: usize) -> bool {
        self.stub_reads.note(hash, room)
    }

    /// Counts a read of a compressed value, and says whether that should be made plain.
    pub fn note_compressed_read(
        &mut self,
        hash: u64,
        len: usize,
        partition_bytes: usize,
        second: u32,
    ) -> bool {
        let room_bytes = partition_bytes / RESTORED_PART;
        let restored = if self.restored.0 == second { self.restored.1 } else { 0 };
        let is_chosen = self.compressed_reads.note(hash, room_bytes / len) && restored < room_bytes / 2;
        self.restored = (second, restored + if is_chosen { len } else { 0 });
        is_chosen
    }

    pub fn stubs_mut(&mut self) -> &mut Stubs {
        self.stubs.as_mut().expect("there is a flash tier")
    }

    /// The number of values that are not in RAM.
    pub fn absent_count(&self) -> usize {
        self.stubs.as_ref().map_or(0, |stubs| stubs.count())
    }

    /// Call it before any value changes its form that was stored after that flush.
    pub fn note_flush(&self, generation: u32) {
        self.stubs.as_ref().inspect(|stubs| stubs.flash().note_flush(generation));
    }

    /// The state bits and the inline bytes that a stub of an earlier server has here, if its value is there.
    /// It must then be stored.
    pub fn inherit(&self, inline: &[u8]) -> Option<(u32, [u8; Locator::BYTES])> {
        Some((ON_FLASH, self.stubs.as_ref()?.flash().inherit(Locator::decode(inline)?)?.encode()))
    }

    pub fn report(&self, holdings: &mut Holdings) {
        holdings.flash_items = self.absent_count() as u64;
        holdings.compressed_items = self.compressed_count as u64;
    }

    #[inline(never)]
    pub fn add(&mut self, record: &[u8], segment: u32) {
        let header = Header::read(record);
        match locator(&header, record) {
            Some(at) => self.stubs_mut().add(at, segment),
            None => {
                self.table_mut(record::key(record)).add(header.inline(record));
                self.compressed_count += 1;
            }
        }
    }

    #[cold]
    pub fn note_move(&mut self, record: &[u8], segment: u32) {
        locator(&Header::read(record), record).inspect(|&at| self.stubs_mut().note_place(at, segment));
    }

    #[inline(never)]
    pub fn remove(&mut self, record: &[u8]) {
        let header = Header::read(record);
        match locator(&header, record) {
            Some(at) => self.stubs_mut().remove(at),
            None => {
                self.table_mut(record::key(record)).remove(header.inline(record));
                self.compressed_count -= 1;
            }
        }
    }

    /// `headers` are all of the partition.
    pub fn check_invariants(&self, headers: impl Iterator<Item = Header> + Clone) {
        let count = |form| headers.clone().filter(|header| header.is(form)).count();
        assert_eq!([ON_FLASH, COMPRESSED].map(count), [self.absent_count(), self.compressed_count]);
    }
}
