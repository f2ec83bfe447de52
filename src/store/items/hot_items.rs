//! Keeps the hot table equal to the records that are marked `PUBLISHED`.

use std::sync::Arc;

use super::records::{Found, Records};
use crate::base::operation::Key;
use crate::store::hot::{Admission, HotTable};
use crate::store::log::Address;
use crate::store::log::record::{FETCHED, Header, PUBLISHED};

/// It has no table unless other shards read hot items.
#[derive(Default)]
pub struct HotItems(Option<Admission>);

impl HotItems {
    pub fn share(&mut self, partitions: usize) -> Arc<HotTable> {
        Arc::clone(self.0.insert(Admission::new(partitions)).table())
    }

    #[inline]
    pub fn table(&self) -> Option<&HotTable> {
        self.0.as_ref().map(|admission| &**admission.table())
    }

    /// The table, and the slot of an item that is `PUBLISHED`.
    pub fn slot_of(&self, hash: u64) -> (&HotTable, usize) {
        self.table().and_then(|table| Some((table, table.locate(hash)?))).expect("the item is published")
    }

    /// The slot for a nominee, whose present item must be withdrawn before `publish`.
    pub fn choose_slot(&mut self, records: &Records, key: Key, found: &Found) -> Option<usize> {
        self.0.as_mut()?.choose_slot(key, &records.view(found).0)
    }

    pub fn publish(&self, records: &mut Records, slot: usize, mut found: Found) {
        let (item, body) = records.view(&found);
        assert!(item.is_plain(), "a reader of the table takes the bytes as they are");
        self.slot_of(found.hash).0.write(slot, records.key(&found), &item, body.map(|body| &**body));
        found.header.set(PUBLISHED);
        records.mark(found.address, &found.header);
    }

    /// For an item that was `PUBLISHED`, and has changed. `was_read` is about its last value.
    #[inline(never)]
    pub fn republish(&mut self, records: &mut Records, hash: u64, address: Address, was_read: bool) {
        let (found, slot) = (records.at(hash, address), self.slot_of(hash).1);
        let (key, item) = (Key { bytes: records.key(&found), hash }, records.view(&found).0);
        match self.0.as_mut().is_some_and(|admission| admission.keeps(slot, key, &item, was_read)) {
            true => self.publish(records, slot, found),
            false => _ = self.withdraw(records, found),
        }
    }

    /// Returns the item as it is afterwards.
    pub fn withdraw(&self, records: &mut Records, mut found: Found) -> Found {
        let (table, slot) = self.slot_of(found.hash);
        table.clear(slot);
        found.header.clear(PUBLISHED);
        records.mark(found.address, &found.header);
        found
    }

    #[cold]
    pub fn note_reads(&self, records: &mut Records, hash: u64, address: Address) -> Header {
        let ((table, slot), mut header) = (self.slot_of(hash), records.at(hash, address).header);
        if let (second, true) = table.last_read(slot) {
            header.set(FETCHED);
            header.last_access = header.last_access.max(second);
            records.mark(address, &header);
        }
        header
    }
}
