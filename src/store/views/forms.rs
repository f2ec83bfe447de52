//! What a request needs when it finds a value that is not in its plain form.

use super::flash::{self, FlashView};
use crate::base::counters::Counters;
use crate::base::operation::Key;
use crate::store::flash_read::Read;
use crate::store::state::Store;

pub struct FormsView<'a>(pub(super) &'a mut Store);

impl FormsView<'_> {
    /// The read that fetches a value which a request has just found, and whether the value is read often.
    pub fn start_read(&mut self, key: Key) -> (Read, bool) {
        let found = self.0.parts.items.find(key).expect("the partition has not been left");
        let read = flash::start_read(&self.0.parts.items, &found).expect("it is not plain");
        let is_read_often = FlashView(self.0).note_read(&read);
        (read, is_read_often)
    }

    /// Call it before an operation that `changes_value`. If it returns a read, that must run and be
    /// given to `restore` first. Otherwise the value stays plain until the partition is left.
    #[inline]
    pub fn prepare_change(&mut self, key: Key) -> Option<Read> {
        self.0.pool().flash()?;
        self.0.parts.housekeeper.pause_spills();
        let found =
            self.0.parts.items.find(key).filter(|found| found.header.expiry > self.0.now().seconds)?;
        flash::start_read(&self.0.parts.items, &found)
    }

    /// Makes the value plain, unless its item has changed since. False if no memory can be had.
    pub fn restore(&mut self, counters: &mut Counters, read: Read) -> bool {
        FlashView(self.0).restore(counters, read)
    }
}
