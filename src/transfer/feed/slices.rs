//! `replicate next` in one partition: the changes that a follower has not had, and a slice of a scan.
//!
//! A follower asks for each slice, so nothing piles up for a slow one but the keys in its journals.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::compressed::CompressedItems;
use super::followers::{FeedRequest, FeedSlice, Subscription};
use crate::base::following::Start;
use crate::store::{Body, CompressedValue, Lease, Portable, Store, Verdict, Walk};
use crate::transfer::formats::{feed, frame};

/// What one request takes from all partitions together, and from each.
const SLICES_BYTES: usize = 1 << 20;
const SLICE_BYTES: RangeInclusive<usize> = 16 << 10..=512 << 10;
/// One stay in the partition takes this many changes, or bytes of them, or a slice of the scan.
const STEP_CHANGES: usize = 32;
const STEP_BYTES: usize = 16 << 10;
/// A slice has no more tables than this, however few of their items the scan wants.
const SLICE_TABLES: usize = 2;

/// The scan goes over the partition twice, so that a follower with less room gets the items that matter.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ScanPhase {
    InUse,
    Others,
    Over,
}

struct FeedScan {
    lease: Lease,
    started: u32,
    phase: ScanPhase,
    walk: Walk,
}

struct SliceJob<R> {
    requester: R,
    request: Arc<FeedRequest>,
    slice: FeedSlice,
    /// What the frames will cost the follower.
    bytes: usize,
    /// Once the changes are in, the bytes and the tables that are left for the scan.
    scan_room: Option<(usize, usize)>,
}

/// `R` says who gets a slice.
pub struct Feeds<R> {
    scans: Vec<FeedScan>,
    jobs: VecDeque<SliceJob<R>>,
    /// Those that the last step has met.
    compressed: CompressedItems,
}

impl<R> Default for Feeds<R> {
    fn default() -> Self {
        Self { scans: Vec::new(), jobs: VecDeque::new(), compressed: CompressedItems::default() }
    }
}

impl<R> Feeds<R> {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty()
    }

    pub fn open(&mut self, Subscription { lease, opening, .. }: &Subscription, store: &mut Store) {
        self.scans.retain(|scan| scan.lease.strong_count() > 0);
        if !matches!(opening.from, Start::Place { .. }) {
            store.transfer().open_journal(lease.clone(), opening.from == Start::Launch);
            let started = store.now().seconds;
            self.scans.push(FeedScan {
                lease: lease.clone(),
                started,
                phase: ScanPhase::InUse,
                walk: Walk::at(0),
            });
        }
    }

    pub fn add(&mut self, requester: R, request: Arc<FeedRequest>) {
        self.jobs.push_back(SliceJob {
            requester,
            request,
            slice: FeedSlice::default(),
            bytes: 0,
            scan_room: None,
        });
    }

    /// `end_step` must follow, once the partition has been left.
    pub fn step(&mut self, store: &mut Store) {
        let Some(SliceJob { request, slice, bytes, scan_room, .. }) = self.jobs.front_mut() else { return };
        let mut put = |is_change, record: &Portable, body: Option<&Body>, frames: &mut Vec<u8>| {
            self.compressed
                .set_aside(is_change, record)
                .unwrap_or_else(|| feed::put_item(frames, is_change, record, body))
        };
        let (lease, shards) = (&request.subscription.lease, store.pool().budget.partitions());
        let bytes_max = (SLICES_BYTES / shards).clamp(*SLICE_BYTES.start(), *SLICE_BYTES.end());
        let scan =
            self.scans.iter_mut().find(|scan| scan.lease.ptr_eq(lease) && scan.phase != ScanPhase::Over);
        slice.is_copying = scan.is_some();
        if let Some((room_bytes, tables)) = scan_room {
            if let Some(scan) = scan {
                let put =
                    |record: &Portable, body: Option<&Body>| put(false, record, body, &mut slice.frames);
                *room_bytes -= scan.step(store, STEP_BYTES.min(*room_bytes), put).min(*room_bytes);
                *tables -= usize::from(scan.walk.is_between_tables());
            }
        } else {
            let (mut changes, step_end) = (0, bytes_max.min(*bytes + STEP_BYTES));
            slice.oldest_micros = store.transfer().take_changes(lease, |key, item| {
                *bytes += match item {
                    Some((record, body)) => put(true, &record, body, &mut slice.frames),
                    None => {
                        frame::put(&mut slice.frames, feed::REMOVAL, key);
                        frame::HEAD_BYTES + key.len()
                    }
                };
                changes += 1;
                *bytes < step_end && changes < STEP_CHANGES
            });
            if *bytes >= bytes_max || slice.oldest_micros.is_none_or(|oldest| oldest == u64::MAX) {
                // Changes go first, but cannot starve the scan.
                let room_bytes = bytes_max.saturating_sub(*bytes).max(bytes_max / 4);
                *scan_room = Some((room_bytes.min(request.scan_bytes.div_ceil(shards)), SLICE_TABLES));
            }
        }
        slice.items = store.items() as u64;
        self.compressed.copy_out(store);
    }

    /// Returns a slice, if the last step has completed one.
    pub fn end_step(&mut self, expand: impl FnMut(&mut CompressedValue)) -> Option<(R, FeedSlice)> {
        let SliceJob { slice, scan_room, .. } = self.jobs.front_mut()?;
        self.compressed.put_all(&mut slice.frames, expand);
        let is_whole =
            scan_room.is_some_and(|(bytes, tables)| bytes == 0 || tables == 0 || !slice.is_copying);
        self.jobs.pop_front_if(|_| is_whole).map(|job| (job.requester, job.slice))
    }
}

impl ScanPhase {
    fn wants(self, record: &Portable, started: u32) -> bool {
        let is_in_use = record.item.fetched && (record.used || record.protected);
        match self {
            Self::InUse => is_in_use,
            // One that has been read since the start may have come into use behind the first pass.
            _ => !is_in_use || record.item.last_access >= started,
        }
    }
}

impl FeedScan {
    /// Returns the bytes that it has taken.
    fn step(
        &mut self,
        store: &mut Store,
        bytes_max: usize,
        mut put: impl FnMut(&Portable, Option<&Body>) -> usize,
    ) -> usize {
        let mut bytes = 0;
        store.transfer().walk(&mut self.walk, |record, body| {
            if self.phase.wants(&record, self.started) {
                bytes += put(&record, body);
            }
            if bytes < bytes_max { Verdict::Keep } else { Verdict::Enough }
        });
        if self.walk.cursor().is_none() {
            self.walk = Walk::at(0);
            self.phase = if self.phase == ScanPhase::InUse { ScanPhase::Others } else { ScanPhase::Over };
        }
        bytes
    }
}
