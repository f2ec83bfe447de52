//! With a flash tier, decides what leaves RAM in the stead of an eviction.
//!
//! An unused large item moves its value to flash. Its stub, and any unused small item, joins the cold
//! queue, so that nothing is evicted while large values can still make room.

use std::sync::Arc;

use crate::base::classes::class_of;
use crate::base::counters::Event;
use crate::base::flash::Setting;
use crate::base::holdings::Queue;
use crate::base::operation::Key;
use crate::base::removals::Cause;
use crate::store::access::{StoreAccess, list_removal};
use crate::store::flash::{Flash, FlashRefusal, Locator, Pinned, Purpose};
use crate::store::forms;
use crate::store::items::{Found, Items};
use crate::store::log::Place;
use crate::store::log::record::{HEADER_BYTES, ON_FLASH};
use crate::store::memory::pool::Pool;

/// Large values keep one part in this many of RAM, and so does the cold queue.
const LEAST_PART: u64 = 8;

/// Where unused items may go other than out of the cache.
#[derive(Clone, Copy, Default)]
pub struct SpillTargets {
    pub values: bool,
    pub cold: bool,
}

pub enum Plan {
    /// The disk is catching up.
    Wait,
    EvictCold,
    Judge(SpillTargets),
}

/// Estimates how much of a partition's RAM is values that could move.
#[derive(Default)]
pub struct Planner {
    /// Of the items lately judged in the size class that has both kinds, the share that must stay.
    fixed_share: f32,
}

fn mixed_class(flash: &Flash) -> usize {
    class_of((flash.item_bytes_min() + HEADER_BYTES).clamp(256, 1 << 30) as u32)
}

impl Planner {
    /// `capacity` is the partition's part of RAM. Without `may_keep`, something must be freed now.
    pub fn plan(&self, items: &Items, capacity: u64, may_keep: bool, now_micros: u64) -> Plan {
        let Some(flash) = items.pool().flash() else { return Plan::Judge(SpillTargets::default()) };
        let (log, readiness) = (items.log(), flash.readiness(Purpose::Spill, now_micros));
        let (live, cold) =
            ((log.live_bytes() - log.bytes_in(Queue::Reserved)) as u64, log.bytes_in(Queue::Cold) as u64);
        let fixed = cold.max(live.saturating_sub(self.movable_bytes(items, flash)));
        let is_crowded = readiness == Err(FlashRefusal::Failed) || fixed > capacity - capacity / LEAST_PART;
        if cold == live || is_crowded && cold > capacity / LEAST_PART {
            Plan::EvictCold
        } else if readiness == Err(FlashRefusal::Busy) {
            Plan::Wait
        } else {
            Plan::Judge(SpillTargets { values: readiness.is_ok(), cold: may_keep && !is_crowded })
        }
    }

    fn movable_bytes(&self, items: &Items, flash: &Flash) -> u64 {
        let [with_mixed, larger] =
            [0, 1].map(|more| items.counts().bytes_from_class(mixed_class(flash) + more));
        larger + (((with_mixed - larger) as f32 * (1.0 - self.fixed_share)) as u64).min(with_mixed - larger)
    }

    #[inline]
    pub fn learn_from(&mut self, items: &Items, judged: &Found) {
        if items.pool().flash().is_some_and(|flash| class_of(items.size(judged)) == mixed_class(flash)) {
            self.fixed_share += (f32::from(!is_movable(items, judged)) - self.fixed_share) / 64.0;
        }
    }

    /// Whether the partition has values to give, and flash takes them now or soon.
    pub fn can_make_room(&self, items: &Items, now_micros: u64) -> bool {
        let has_warm_items = Queue::ALL.iter().any(|&queue| items.log().bytes_in(queue) > 0);
        let has_values = items.pool().flash().is_some_and(|flash| self.movable_bytes(items, flash) > 0);
        has_warm_items && has_values && can_spill(items, now_micros)
    }
}

/// Whether there is a tier to spill values to.
pub fn has_tier(pool: &Pool) -> bool {
    pool.flash().is_some()
}

/// `None` unless the item is a stub.
pub fn locator_of(items: &Items, found: &Found) -> Option<Locator> {
    forms::locator(&found.header, items.log().record(found.address))
}

#[inline(always)]
pub fn is_stub(found: &Found) -> bool {
    found.header.is(ON_FLASH)
}

/// Whether the item is a stub whose value is among the more recent half on flash.
pub fn is_young(items: &Items, found: &Found) -> bool {
    items.pool().flash().zip(locator_of(items, found)).is_some_and(|(flash, at)| flash.is_young(at))
}

/// Whether flash takes values now or soon.
pub fn can_spill(items: &Items, now_micros: u64) -> bool {
    let readiness = items.pool().flash().map(|flash| flash.readiness(Purpose::Spill, now_micros));
    matches!(readiness, Some(Ok(()) | Err(FlashRefusal::Busy)))
}

/// Whether the item's value is in RAM and belongs on flash.
pub fn is_movable(items: &Items, found: &Found) -> bool {
    let item = items.view(found).0;
    item.is_plain()
        && items
            .pool()
            .flash()
            .is_some_and(|flash| flash.suits(items.key(found).len(), item.value_len as usize))
}

/// Moves the value of an item that `is_movable`.
pub fn spill(cx: &mut StoreAccess, found: &Found) -> Result<(), FlashRefusal> {
    let (flash, (item, body)) = (cx.items.pool().flash().expect("the item is movable"), cx.items.view(found));
    let value = || body.into_iter().flat_map(|body| body.chunks(0)).chain([item.inline]);
    let len = item.value_len;
    let address = flash.append((len as usize, value()), Purpose::Spill, cx.now.micros)?;
    let key = Key { bytes: cx.items.key(found), hash: found.hash };
    let locator =
        Locator { address, len, checksum: Locator::checksum(cx.items.pool().client_key(key.bytes), value()) };
    // A reply that is held up can then let go of the pages, and read the value again later.
    if let Some(body) = body.filter(|body| Arc::strong_count(body) > 1) {
        *body.source() = Some(Pinned::new(flash, (key, cx.items.pool().tag_len()), locator));
    }
    cx.counters.count(Event::FlashWritten);
    cx.counters.add(Event::FlashBytesWritten, len as usize);
    if cx.counters.removals.wants_spill() {
        list_removal(cx.counters, cx.items, found, Cause::Spilled);
    }
    // To the queues' clock, the value has left the cache.
    let size = cx.items.size(found);
    cx.items.log_mut().note_eviction(size);
    cx.items.change_form(
        found,
        (Place::Newest(Queue::Cold), ON_FLASH),
        (None, &locator.encode()),
        cx.now.micros,
    );
    Ok(())
}

/// Under `ext_item_age`, goes through a segment that has stood for that long. False if there is nothing to do now.
pub fn spill_idle(cx: &mut StoreAccess, listed: &mut Vec<Found>) -> bool {
    let Some(flash) = cx.items.pool().flash() else { return false };
    let (age, now) = (flash.tuning.get(Setting::ItemAge), cx.now);
    let is_old = |queue: &Queue| {
        let first = cx.items.log().first_arrival(*queue);
        first.is_some_and(|first| now.micros.saturating_sub(first.micros) / 1_000_000 >= age.max(1).into())
    };
    let Some(queue) = Queue::ALL.into_iter().find(is_old) else { return false };
    if flash.readiness(Purpose::Spill, now.micros).is_err() {
        return false;
    }
    let segment = cx.items.log().oldest(queue).expect("the queue is not empty");
    cx.items.log_mut().close(segment);
    listed.extend(cx.items.addresses_in(segment).map(|address| cx.items.with_hash(address)));
    for found in listed.drain(..) {
        // On flash, another tenant's flood could push it out.
        let is_reserved =
            cx.items.account_of(&found).is_some_and(|(it, tenants)| it.is_within_reservation(tenants));
        if is_reserved || now.seconds.saturating_sub(found.header.last_access) < age {
            cx.items.relocate(&found, Place::Newest(queue), now.micros);
        } else if !is_movable(cx.items, &found) {
            cx.items.relocate(&found, Place::Newest(Queue::Cold), now.micros);
        } else if spill(cx, &found).is_err() {
            return false;
        }
    }
    true
}
