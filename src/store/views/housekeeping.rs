//! The work that a partition needs apart from its requests.

use crate::base::counters::Counters;
use crate::store::access::StoreAccess;
use crate::store::chores::Chores;
use crate::store::compression;
use crate::store::housekeeping::WorkLeft;
use crate::store::state::{Parts, Store};

pub struct HousekeepingView<'a>(pub(super) &'a mut Store);

impl HousekeepingView<'_> {
    /// Does a slice of whatever housekeeping is due, in some microseconds.
    #[inline]
    pub fn run_slice(&mut self, counters: &mut Counters) -> WorkLeft {
        let (now, Parts { items, housekeeper, sampler, .. }) = (self.0.now(), &mut *self.0.parts);
        sampler.tick(items, counters, now);
        housekeeper.run_slice(&mut StoreAccess { items, counters, now })
    }

    /// Call it at the end of a stay that has written. If that changed much, other threads learn what this
    /// partition can now free. True if it has added to `chores`.
    #[inline]
    pub fn end_writes(&mut self, chores: &mut Chores) -> bool {
        let (now, Parts { items, housekeeper, sampler, dictionaries, scan, .. }) =
            (self.0.now(), &mut *self.0.parts);
        sampler.note_writes(items);
        housekeeper.publish_changes(items, now);
        items.has_chores() && {
            housekeeper.take_chores(items, chores);
            let (log, pool) = (items.log(), items.pool());
            if dictionaries.is_some()
                && scan.is_unattended(log, pool, now.micros)
                && compression::is_needed(pool)
            {
                scan.keep_polling(now.micros);
                chores.wakes_owner = true;
            }
            true
        }
    }

    /// Frees memory until there is room, in this partition alone. For use while not serving.
    ///
    /// False if it must be called again, once the flash tier has had time to write.
    pub fn make_room_alone(&mut self, counters: &mut Counters) -> bool {
        let (now, Parts { items, housekeeper, .. }) = (self.0.now(), &mut *self.0.parts);
        housekeeper.make_room_alone(&mut StoreAccess { items, counters, now }, 0)
    }
}
