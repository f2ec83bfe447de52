//! Values that are not in their plain form. The rest of the store handles their records like any others,
//! and reports here when one comes, moves or goes.

use super::flash::{Locator, Stubs};
use super::log::record::{Header, ON_FLASH};
use super::memory::pool::Pool;
use crate::base::holdings::Holdings;
use crate::base::operation::{Item, ValueForm};

pub struct Forms {
    /// `None` without a flash tier.
    stubs: Option<Box<Stubs>>,
}

/// `None` unless the record is a stub.
#[inline]
pub fn locator(header: &Header, record: &[u8]) -> Option<Locator> {
    header.is(ON_FLASH).then(|| Locator::of_stub(header.inline(record)))
}

/// The form and the length of a value that is not plain.
#[cold]
pub fn describe(inline: &[u8]) -> (ValueForm, u32) {
    (ValueForm::OnFlash, Locator::of_stub(inline).len)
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
        Self { stubs: pool.flash().map(|flash| Box::new(Stubs::new(flash))) }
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
    }

    #[cold]
    pub fn add(&mut self, record: &[u8], segment: u32) {
        locator(&Header::read(record), record).inspect(|&at| self.stubs_mut().add(at, segment));
    }

    #[cold]
    pub fn note_move(&mut self, record: &[u8], segment: u32) {
        locator(&Header::read(record), record).inspect(|&at| self.stubs_mut().note_place(at, segment));
    }

    #[cold]
    pub fn remove(&mut self, record: &[u8]) {
        locator(&Header::read(record), record).inspect(|&at| self.stubs_mut().remove(at));
    }

    /// `records` are all of the partition that are not plain.
    pub fn check_invariants<'a>(&self, records: impl Iterator<Item = &'a [u8]>) {
        let stubs = records.filter(|record| Header::read(record).is(ON_FLASH));
        assert_eq!(stubs.count(), self.absent_count(), "stubs");
    }
}
