//! For each segment, which tenants may have items in it, and whether those are older than a flush.
//!
//! Items never move within the log without being appended anew, so a place in the log tells an item's age.

use crate::base::tenant::Tenant;
use crate::store::log::{Address, Log};

#[derive(Clone, Copy, Default)]
struct Occupancy {
    /// Tenants whose numbers are equal modulo 64 share a bit.
    tenants: u64,
    /// How many segments had been opened with this one. Unlike a serial, it never wraps.
    opened: u64,
}

/// The end of the log at some moment.
#[derive(Default)]
pub struct Watermark {
    opened: u64,
    /// Where each segment ended that was still being appended to.
    open_ends: Vec<(u32, u32)>,
}

impl Watermark {
    fn open_end(&self, segment: u32) -> Option<u32> {
        self.open_ends.iter().find(|open| open.0 == segment).map(|open| open.1)
    }
}

#[derive(Default)]
pub struct SegmentTenants {
    by_segment: Vec<Occupancy>,
    opened: u64,
}

#[inline(always)]
fn bit(tenant: Tenant) -> u64 {
    1 << (tenant.0 % 64)
}

impl SegmentTenants {
    /// Call it for each record that is appended.
    #[inline]
    pub fn note(&mut self, address: Address, tenant: Tenant) {
        let segment = address.segment() as usize;
        if address.offset() == 0 {
            self.opened += 1;
            self.by_segment.resize(self.by_segment.len().max(segment + 1), Occupancy::default());
            self.by_segment[segment] = Occupancy { tenants: 0, opened: self.opened };
        }
        self.by_segment[segment].tenants |= bit(tenant);
    }

    pub fn may_have(&self, segment: u32, tenant: Tenant) -> bool {
        self.by_segment[segment as usize].tenants & bit(tenant) != 0
    }

    pub fn watermark(&self, log: &Log) -> Watermark {
        let with_end = |segment: u32| (segment, log.segments()[segment as usize].end);
        Watermark { opened: self.opened, open_ends: log.open_segments().map(with_end).collect() }
    }

    pub fn is_below(&self, address: Address, mark: &Watermark) -> bool {
        self.by_segment[address.segment() as usize].opened <= mark.opened
            && mark.open_end(address.segment()).is_none_or(|end| address.offset() < end as usize)
    }

    /// The segments in which the tenant may have items above the mark.
    pub fn above(&self, mark: &Watermark, tenant: Tenant) -> impl Iterator<Item = u32> {
        let is_later =
            move |it: &(u32, &Occupancy)| it.1.opened > mark.opened && it.1.tenants & bit(tenant) != 0;
        let later = (0..).zip(&self.by_segment).filter(is_later).map(|it| it.0);
        later.chain(mark.open_ends.iter().map(|open| open.0))
    }
}
