//! Memory that can be freed without evicting: flushed and expired items, garbage, and spare room.

use super::compaction::Compactor;
use super::eviction::Evictor;
use super::expiry::Sweep;
use crate::base::operation::Now;
use crate::store::access::StoreAccess;
use crate::store::chores::Chores;
use crate::store::items::{Found, Items};
use crate::store::memory::flushed::FlushedMemory;

pub const SPARE_SEGMENTS_MAX: usize = 4;

#[derive(Clone, Copy)]
pub enum Waste {
    FlushedMemory,
    Expired,
    SpareSegments,
    SpareIndex,
    SparseIndex,
    Garbage { percent: usize },
}

#[derive(Default)]
pub struct WasteCollector {
    compactor: Compactor,
    sweep: Option<Sweep>,
    flushed: Vec<FlushedMemory>,
}

impl WasteCollector {
    pub fn add_flushed(&mut self, flushed: FlushedMemory) {
        self.flushed.push(flushed);
    }

    /// Whether some segment is half done.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.compactor.is_busy() || self.sweep.is_some()
    }

    /// `spare_bytes_max` is given the bytes that an arena has in use.
    #[inline]
    pub fn find(
        &self,
        (items, evictor): (&Items, &Evictor),
        now: Now,
        spare_bytes_max: impl Fn(usize) -> usize,
        percent: usize,
    ) -> Option<Waste> {
        let is_too_spare = |spare: usize, resident: usize| spare > spare_bytes_max(resident - spare);
        let (log, index) = (items.log(), items.index());
        let segment_bytes = log.frames().frame_bytes();
        if !self.flushed.is_empty() {
            Some(Waste::FlushedMemory)
        } else if is_too_spare(log.frames().spare_bytes(), log.frames().resident()) {
            Some(Waste::SpareSegments)
        } else if self.sweep.is_some() || items.calendar().is_due(now.seconds) {
            Some(Waste::Expired)
        } else if is_too_spare(index.spare_bytes(), index.resident()) {
            Some(Waste::SpareIndex)
        } else if self.compactor.is_busy()
            || log.garbage_bytes() > log.segments_in_use() * segment_bytes * percent / 100 + segment_bytes
        {
            Some(Waste::Garbage { percent })
        } else if index.is_oversized() || evictor.is_oversized(items.resident_len()) {
            Some(Waste::SparseIndex)
        } else {
            None
        }
    }

    /// Does a slice. False if another thread must first finish a chore.
    pub fn reclaim(
        &mut self,
        cx: &mut StoreAccess,
        waste: Waste,
        (evictor, chores, found): (&mut Evictor, &mut Chores, &mut Vec<Found>),
    ) -> bool {
        match waste {
            Waste::FlushedMemory if self.flushed.last().is_some_and(FlushedMemory::is_in_use) => {
                return false;
            }
            Waste::SpareSegments | Waste::SpareIndex if cx.items.is_being_touched() => return false,
            Waste::FlushedMemory => {
                self.flushed.pop_if(|flushed| flushed.is_gone());
                chores.flushed = self.flushed.last().cloned();
            }
            Waste::Expired => {
                let sweep = self.sweep.take().or_else(|| Sweep::start(cx));
                self.sweep = sweep.and_then(|sweep| sweep.run_slice(cx, found));
            }
            Waste::SpareSegments => cx.items.trim_segments(SPARE_SEGMENTS_MAX),
            Waste::SpareIndex => cx.items.index_mut().trim(),
            Waste::SparseIndex if cx.items.index().is_oversized() => cx.items.merge_tables(),
            Waste::SparseIndex => evictor.fit_ghosts(cx.items),
            Waste::Garbage { percent } => self.compactor.compact(cx, found, percent),
        }
        true
    }
}
