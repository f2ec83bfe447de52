//! Finds expired items without waiting for a read.

use crate::base::counters::Event;
use crate::base::operation::NEVER;
use crate::store::access::StoreAccess;
use crate::store::items::Found;
use crate::store::log::Cursor;
use crate::store::log::record::Header;

/// A sweep that frees little is repeated no sooner than it takes to sweep everything at this rate.
const SWEPT_SEGMENTS_PER_SECOND: usize = 4096;
/// A slice ends when it has looked at this many items, or has found this many expired.
const SLICE_CHECKED_MAX: usize = 256;
const SLICE_EXPIRED_MAX: usize = 32;

/// The sweep of one segment.
pub struct Sweep {
    cursor: Cursor,
    checked: usize,
    expired: usize,
    /// The earliest and the latest expiry of those that stay.
    first: u32,
    last: u32,
}

impl Sweep {
    /// Takes the next segment that may have expired items off the calendar.
    pub fn start(cx: &mut StoreAccess) -> Option<Self> {
        if cx.items.calendar_mut().is_between_passes() {
            cx.counters.count(Event::SweepStarted);
        }
        let segment = cx.items.calendar_mut().take_due(cx.now.seconds)?;
        Some(Self { cursor: cx.items.log().cursor(segment), checked: 0, expired: 0, first: NEVER, last: 0 })
    }

    /// `None` once the segment is back on the calendar.
    pub fn run_slice(mut self, cx: &mut StoreAccess, expired: &mut Vec<Found>) -> Option<Self> {
        let (now, mut checked) = (cx.now.seconds, 0);
        for (address, record) in cx.items.log().live_from(&mut self.cursor).take(SLICE_CHECKED_MAX) {
            checked += 1;
            match Header::read(record).expiry {
                _ if cx.items.is_flushed(address) => expired.push(cx.items.with_hash(address)),
                NEVER => {}
                expiry if expiry <= now => expired.push(cx.items.with_hash(address)),
                expiry => (self.first, self.last) = (self.first.min(expiry), self.last.max(expiry)),
            }
            if expired.len() == SLICE_EXPIRED_MAX {
                break;
            }
        }
        (self.checked, self.expired) = (self.checked + checked, self.expired + expired.len());
        cx.counters.add(Event::SweepChecked, checked);
        cx.counters.add(Event::SweepReclaimed, expired.len());
        expired.drain(..).for_each(|found| cx.expire(&found));
        if !cx.items.log().is_at_end(self.cursor) {
            return Some(self);
        }
        cx.items.log().segment_at(self.cursor)?;
        if self.first != NEVER && self.expired < self.checked / 8 {
            let rest = cx.items.log().segments_in_use() / SWEPT_SEGMENTS_PER_SECOND;
            self.first = (now + rest as u32).clamp(self.first, self.last);
        }
        cx.items.calendar_mut().note(self.cursor.segment, self.first);
        None
    }
}
