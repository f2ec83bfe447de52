//! What a request needs when it finds a value that is not in its plain form.

use super::flash::{self, FlashView};
use crate::base::counters::{Counters, Event};
use crate::base::holdings::Queue;
use crate::base::operation::{Key, PAGE_BYTES};
use crate::store::commands::is_number;
use crate::store::compression::CompressedValue;
use crate::store::flash_read::Read;
use crate::store::items::{Found, Items};
use crate::store::log::Place;
use crate::store::log::record::{COMPRESSED, STAYS_PLAIN, mark_state};
use crate::store::memory::body::Body;
use crate::store::state::Store;

/// What must happen before a value can be changed.
pub enum Obstacle {
    /// This must run, and be given to `restore`.
    Read(Read),
    /// It must be copied out, expanded, and given to `restore_compressed`.
    Compressed,
}

/// No memory can be had for a plain value, and its item stays as it is.
pub struct NoRoom {
    pub may_be_number: bool,
}

pub struct FormsView<'a>(pub(super) &'a mut Store);

impl FormsView<'_> {
    /// The read that fetches a value which a request has just found, and whether the value is read often.
    pub fn start_read(&mut self, key: Key) -> (Read, bool) {
        let found = self.0.parts.items.find(key).expect("the partition has not been left");
        let read = flash::start_read(&self.0.parts.items, &found).expect("it is not plain");
        let is_read_often = FlashView(self.0).note_read(&read);
        (read, is_read_often)
    }

    /// Call it before an operation that `changes_value`. With `None`, the value stays plain until the
    /// partition is left.
    #[inline]
    pub fn prepare_change(&mut self, key: Key) -> Option<Obstacle> {
        self.0.parts.items.forms().may_have_any().then_some(())?;
        if self.0.pool().flash().is_some() {
            self.0.parts.housekeeper.pause_spills();
        }
        let found =
            self.0.parts.items.find(key).filter(|found| found.header.expiry > self.0.now().seconds)?;
        match found.header.is(COMPRESSED) {
            true => Some(Obstacle::Compressed),
            false => flash::start_read(&self.0.parts.items, &found).map(Obstacle::Read),
        }
    }

    /// Copies out a compressed value that a request has just found. True if that `is_use`, and the value is
    /// read so often that it should be plain.
    pub fn copy_compressed(&mut self, key: Key, is_use: bool, copy: &mut CompressedValue) -> bool {
        let (second, budget) = (self.0.now().seconds, &self.0.pool.budget);
        let (partition_bytes, items) = (budget.limit() / budget.partitions(), &mut self.0.parts.items);
        let found = items.find(key).expect("the partition has not been left");
        assert!(found.header.is(COMPRESSED));
        let (item, body) = items.view(&found);
        items.forms().table(key.bytes).copy_out((body.map(|body| &**body), item.inline), copy);
        let len = item.value_len as usize;
        is_use && items.forms_mut().note_compressed_read(key.hash, len, partition_bytes, second)
    }

    /// Gives an item the plain form of its value, or removes it if expanding that has failed. Neither happens to
    /// an item that has changed since. Less memory is risked `for_reads`.
    pub fn restore_compressed(
        &mut self,
        counters: &mut Counters,
        key: Key,
        copy: &CompressedValue,
        for_reads: bool,
    ) -> Result<(), NoRoom> {
        let budget = &self.0.pool.budget;
        let is_spare =
            if self.0.parts.housekeeper.evicts() { !budget.is_overdrawn() } else { budget.has_room(0) };
        let mut tx = self.0.begin(counters);
        let Some(plain) = copy.plain() else {
            find_same(tx.items, key, copy).inspect(|found| tx.items.remove(found));
            return Ok(());
        };
        tx.prepare_write();
        let has_room = (is_spare || !for_reads) && tx.can_grow(plain.len() / PAGE_BYTES * PAGE_BYTES);
        let Some(found) = find_same(tx.items, key, copy) else { return Ok(()) };
        let value = has_room.then(|| Body::split(tx.items.pool(), plain)).flatten();
        let value = value.ok_or_else(|| NoRoom { may_be_number: is_number(plain) })?;
        let queue = if for_reads { Queue::Protected } else { tx.items.queue_of(&found) };
        let (state, now_micros) = (STAYS_PLAIN | mark_state(found.header.mark()), tx.now.micros);
        tx.items.change_form(&found, (Place::Newest(queue), state), value, now_micros);
        tx.items.log_mut().note_missed(plain.len());
        tx.counters.count(Event::Restored);
        Ok(())
    }

    /// Makes the value plain, unless its item has changed since.
    pub fn restore(&mut self, counters: &mut Counters, mut read: Read) -> Result<(), NoRoom> {
        if FlashView(self.0).restore(counters, &mut read) {
            return Ok(());
        }
        let may_be_number = (read.locator().len as usize) < PAGE_BYTES
            && (read.outcome() != Some(Ok(())) || is_number(&read.value().collect::<Vec<_>>().concat()));
        Err(NoRoom { may_be_number })
    }
}

fn find_same(items: &Items, key: Key, copy: &CompressedValue) -> Option<Found> {
    items.find(key).filter(|found| {
        let (item, body) = items.view(found);
        found.header.is(COMPRESSED)
            && items.forms().table(key.bytes).is_same((body.map(|body| &**body), item.inline), copy)
    })
}
