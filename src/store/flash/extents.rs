//! Which extents are in use, and which one to empty next.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crossbeam_queue::SegQueue;

use super::layout::{BLOCK_BYTES, Layout};
use super::references::{PIN, References};
use crate::base::flash::ExtentStatus;

#[derive(Default)]
struct Extent {
    references: References,
    sequence: AtomicU64,
    /// The bytes of all values that it has taken. Zero until it is closed.
    value_bytes: AtomicU32,
    /// What lies before this offset has been written.
    written_bytes: AtomicU32,
    /// Where the last value ends that a stub of an earlier server refers to.
    inherited_bytes: AtomicU32,
}

/// The extent that the partitions are to move their stubs out of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Victim {
    pub extent: u32,
    /// The low bits of its sequence, which tell it from a later use of the same space.
    pub(super) serial: u32,
    /// Flash is full, so only the values that are in use are written again.
    pub evicts: bool,
}

impl Victim {
    fn new(extent: u32, status: ExtentStatus, evicts: bool) -> Self {
        Self { extent, serial: status.sequence as u32 & u32::MAX >> 1, evicts }
    }

    pub(super) fn to_bits(self) -> u64 {
        u64::from(self.extent) << 32 | u64::from(self.serial) << 1 | u64::from(self.evicts)
    }

    #[inline]
    pub(super) fn from_bits(bits: u64) -> Self {
        Self { extent: (bits >> 32) as u32, serial: bits as u32 >> 1, evicts: bits & 1 != 0 }
    }
}

pub struct Extents {
    extents: Box<[Extent]>,
    /// By device.
    free: Box<[SegQueue<u32>]>,
    layout: Layout,
    last_sequence: AtomicU64,
    opened: AtomicU64,
    freed: AtomicU64,
}

impl Extents {
    /// None is free before `begin`.
    pub fn new(layout: &Layout) -> Self {
        let (last_sequence, opened, freed) = Default::default();
        Self {
            extents: (0..layout.extents()).map(|_| Extent::default()).collect(),
            free: layout.devices().iter().map(|_| SegQueue::new()).collect(),
            layout: layout.clone(),
            last_sequence,
            opened,
            freed,
        }
    }

    /// `sequences` are those of an earlier server. The extents that it used get a pin each.
    pub fn begin(&self, sequences: &[u64]) {
        self.last_sequence.store(sequences.iter().copied().max().unwrap_or(0), Relaxed);
        for (number, extent) in (0..).zip(&self.extents) {
            let Some(&sequence @ 1..) = sequences.get(number as usize) else {
                self.free[self.layout.device_of(number)].push(number);
                continue;
            };
            extent.references.open();
            extent.sequence.store(sequence, Relaxed);
            extent.value_bytes.store(self.layout.extent_bytes() as u32, Relaxed);
            extent.written_bytes.store(self.layout.extent_bytes() as u32, Relaxed);
        }
    }

    /// Makes a value of an earlier server live. It ends at the offset `end`.
    pub fn inherit(&self, number: u32, len: u32, end: usize) {
        self.hold(number, len.into());
        self.extents[number as usize].inherited_bytes.fetch_max(end as u32, Relaxed);
    }

    /// Forgets what follows the last inherited value, and returns the offset of the next block.
    pub fn end_inheritance(&self, number: u32) -> usize {
        let inherited_bytes = self.extents[number as usize].inherited_bytes.load(Relaxed) as usize;
        let end = inherited_bytes.next_multiple_of(BLOCK_BYTES);
        self.note_written(number, end);
        end
    }

    /// Makes an inherited extent the open one again. Its pin is then that of `open`.
    pub fn reopen(&self, number: u32) {
        self.extents[number as usize].value_bytes.store(0, Relaxed);
    }

    pub fn free_count(&self, device: usize) -> usize {
        self.free[device].len()
    }

    pub fn last_sequence(&self) -> u64 {
        self.last_sequence.load(Relaxed)
    }

    /// How many have been opened, and how many freed.
    pub fn turnover(&self) -> (u64, u64) {
        (self.opened.load(Relaxed), self.freed.load(Relaxed))
    }

    /// Takes a free extent, with a pin.
    pub fn open(&self, device: usize) -> Option<u32> {
        let number = self.free[device].pop()?;
        let extent = &self.extents[number as usize];
        extent.references.open();
        extent.written_bytes.store(0, Relaxed);
        extent.sequence.store(self.last_sequence.fetch_add(1, Relaxed) + 1, Relaxed);
        self.opened.fetch_add(1, Relaxed);
        Some(number)
    }

    /// The caller then gives up the pin of `open`.
    pub fn close(&self, number: u32, value_bytes: usize) {
        self.extents[number as usize].value_bytes.store(value_bytes.max(1) as u32, Relaxed);
    }

    /// Adds live bytes or a pin. The caller must hold some of either already.
    #[inline]
    pub fn hold(&self, number: u32, references: u64) {
        self.extents[number as usize].references.hold(references);
    }

    /// Returns whether the extent has no live bytes left.
    pub fn release(&self, number: u32, references: u64) -> bool {
        let extent = &self.extents[number as usize];
        let left = extent.references.release(references);
        if left == 0 {
            extent.sequence.store(0, Relaxed);
            extent.value_bytes.store(0, Relaxed);
            self.freed.fetch_add(1, Relaxed);
            self.free[self.layout.device_of(number)].push(number);
        }
        left.is_multiple_of(PIN)
    }

    /// How many extents were opened after this one.
    pub fn age(&self, number: u32) -> u64 {
        self.last_sequence.load(Relaxed).saturating_sub(self.extents[number as usize].sequence.load(Relaxed))
    }

    pub fn note_written(&self, number: u32, end: usize) {
        self.extents[number as usize].written_bytes.store(end as u32, Release);
    }

    #[inline]
    pub fn written_bytes(&self, number: u32) -> usize {
        self.extents[number as usize].written_bytes.load(Acquire) as usize
    }

    pub fn status(&self, number: u32) -> ExtentStatus {
        let extent = &self.extents[number as usize];
        ExtentStatus {
            sequence: extent.sequence.load(Relaxed),
            live_bytes: extent.references.live_bytes(),
            value_bytes: extent.value_bytes.load(Relaxed).into(),
        }
    }

    pub fn statuses(&self) -> impl Iterator<Item = ExtentStatus> {
        (0..self.extents.len() as u32).map(|number| self.status(number))
    }

    /// The extent with the most garbage if that is worth compacting, and otherwise the oldest.
    pub fn choose_victim(
        &self,
        is_usable: impl Fn(u32) -> bool,
        is_worth_compacting: impl Fn(ExtentStatus) -> bool,
    ) -> Option<Victim> {
        let is_closed = |extent: &ExtentStatus| extent.value_bytes > 0 && extent.live_bytes > 0;
        let closed =
            || (0..).zip(self.statuses()).filter(|(number, extent)| is_closed(extent) && is_usable(*number));
        let (emptiest, status) = closed().max_by_key(|(_, extent)| extent.garbage_bytes())?;
        if is_worth_compacting(status) {
            return Some(Victim::new(emptiest, status, false));
        }
        let (oldest, status) = closed().min_by_key(|(_, extent)| extent.sequence)?;
        Some(Victim::new(oldest, status, true))
    }

    /// Whether the victim still has live bytes from the use for which it was chosen.
    pub fn is_current(&self, victim: Victim) -> bool {
        let status = self.status(victim.extent);
        status.live_bytes > 0 && Victim::new(victim.extent, status, victim.evicts) == victim
    }

    /// Whether one will be free as soon as the reads under way have ended.
    pub fn is_any_draining(&self, is_usable: impl Fn(u32) -> bool) -> bool {
        let is_draining = |extent: ExtentStatus| extent.value_bytes > 0 && extent.live_bytes == 0;
        (0..).zip(self.statuses()).any(|(number, extent)| is_draining(extent) && is_usable(number))
    }
}
