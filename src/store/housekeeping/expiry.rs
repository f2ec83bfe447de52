//! Finds expired items without waiting for a read.

use crate::base::counters::Event;
use crate::base::operation::NEVER;
use crate::store::access::StoreAccess;
use crate::store::items::Found;
use crate::store::log::record::Header;

/// A sweep that frees little is repeated no sooner than it takes to sweep everything at this rate.
const SWEPT_SEGMENTS_PER_SECOND: usize = 4096;

/// Removes the expired items of the next segment that may have some.
pub fn sweep(cx: &mut StoreAccess, expired: &mut Vec<Found>) {
    let now = cx.now.seconds;
    if cx.items.calendar_mut().is_between_passes() {
        cx.counters.count(Event::SweepStarted);
    }
    let Some(segment) = cx.items.calendar_mut().take_due(now) else { return };
    let (mut checked, mut first, mut last) = (0, NEVER, 0);
    for address in cx.items.addresses_in(segment) {
        checked += 1;
        match Header::read(cx.items.log().record(address)).expiry {
            NEVER => {}
            expiry if expiry <= now => expired.push(cx.items.rediscover(address)),
            expiry => (first, last) = (first.min(expiry), last.max(expiry)),
        }
    }
    if first != NEVER && expired.len() < checked / 8 {
        let rest = cx.items.log().segments_in_use() / SWEPT_SEGMENTS_PER_SECOND;
        first = (now + rest as u32).clamp(first, last);
    }
    cx.items.calendar_mut().note(segment, first);
    cx.counters.add(Event::SweepChecked, checked);
    cx.counters.add(Event::SweepReclaimed, expired.len());
    expired.drain(..).for_each(|found| cx.expire(&found));
}
