//! Which extents are in use, and which one to empty next.
//!
//! One word counts an extent's live bytes and its *pins*. The open extent has a pin, and so has each
//! batch and each read under way. Only the holder of one or the other can add more, so the thread that
//! brings the word to zero frees the extent, and no extent is written while a read may still look at it.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crossbeam_queue::SegQueue;

use super::layout::Layout;
use crate::base::flash::ExtentStatus;

pub const PIN: u64 = 1 << 32;

#[derive(Default)]
struct Extent {
    references: AtomicU64,
    sequence: AtomicU64,
    /// The bytes of all values that it has taken. Zero until it is closed.
    value_bytes: AtomicU32,
    /// What lies before this offset has been written.
    written_bytes: AtomicU32,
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
    free: SegQueue<u32>,
    last_sequence: AtomicU64,
    opened: AtomicU64,
    freed: AtomicU64,
}

impl Extents {
    /// None is free before `begin`.
    pub fn new(count: usize) -> Self {
        let (free, last_sequence, opened, freed) = Default::default();
        Self { extents: (0..count).map(|_| Extent::default()).collect(), free, last_sequence, opened, freed }
    }

    /// `sequences` are those of an earlier server. The extents that it used get a pin each.
    pub fn begin(&self, layout: &Layout, sequences: &[u64]) {
        let extents = &self.extents;
        self.last_sequence.store(sequences.iter().copied().max().unwrap_or(0), Relaxed);
        for (extent, &sequence) in extents.iter().zip(sequences).filter(|(_, sequence)| **sequence != 0) {
            extent.references.store(PIN, Relaxed);
            extent.sequence.store(sequence, Relaxed);
            extent.value_bytes.store(layout.extent_bytes() as u32, Relaxed);
            extent.written_bytes.store(layout.extent_bytes() as u32, Relaxed);
        }
        // In turns that fill all devices at the same rate.
        let mut order: Vec<_> = (0..extents.len() as u32).collect();
        order.retain(|&number| extents[number as usize].sequence.load(Relaxed) == 0);
        order.sort_by_key(|&number| {
            let numbers = &layout.devices()[layout.device_of(number)];
            (u64::from(number - numbers.start) << 32) / numbers.len() as u64
        });
        order.into_iter().for_each(|number| self.free.push(number));
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    /// How many have been opened, and how many freed.
    pub fn turnover(&self) -> (u64, u64) {
        (self.opened.load(Relaxed), self.freed.load(Relaxed))
    }

    /// Takes a free extent that `is_usable`, with a pin.
    pub fn open(&self, is_usable: impl Fn(u32) -> bool) -> Option<u32> {
        let take = |_| {
            let number = self.free.pop()?;
            if !is_usable(number) {
                self.free.push(number);
                return None;
            }
            Some(number)
        };
        let number = (0..self.free.len()).find_map(take)?;
        let extent = &self.extents[number as usize];
        extent.references.store(PIN, Relaxed);
        extent.written_bytes.store(0, Relaxed);
        extent.sequence.store(self.last_sequence.fetch_add(1, Relaxed) + 1, Relaxed);
        self.opened.fetch_add(1, Relaxed);
        Some(number)
    }

    /// Gives up the pin of `open`.
    pub fn close(&self, number: u32, value_bytes: usize) {
        self.extents[number as usize].value_bytes.store(value_bytes as u32, Relaxed);
        self.release(number, PIN);
    }

    /// Adds live bytes or a pin. The caller must hold some of either already.
    #[inline]
    pub fn hold(&self, number: u32, references: u64) {
        self.extents[number as usize].references.fetch_add(references, Relaxed);
    }

    /// Returns whether the extent has no live bytes left.
    pub fn release(&self, number: u32, references: u64) -> bool {
        let extent = &self.extents[number as usize];
        // As for an `Arc`: all that was done with the extent precedes its reuse.
        let left = extent.references.fetch_sub(references, AcqRel) - references;
        if left == 0 {
            extent.sequence.store(0, Relaxed);
            extent.value_bytes.store(0, Relaxed);
            self.freed.fetch_add(1, Relaxed);
            self.free.push(number);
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
    pub fn is_written(&self, number: u32, offset: usize) -> bool {
        offset < self.extents[number as usize].written_bytes.load(Acquire) as usize
    }

    pub fn status(&self, number: u32) -> ExtentStatus {
        let extent = &self.extents[number as usize];
        ExtentStatus {
            sequence: extent.sequence.load(Relaxed),
            live_bytes: extent.references.load(Relaxed) % PIN,
            value_bytes: extent.value_bytes.load(Relaxed).into(),
        }
    }

    pub fn statuses(&self) -> impl Iterator<Item = ExtentStatus> {
        (0..self.extents.len() as u32).map(|number| self.status(number))
    }

    /// The extent with the most garbage if that is `garbage_bytes_min` or more, and otherwise the oldest.
    pub fn choose_victim(&self, garbage_bytes_min: u64, is_usable: impl Fn(u32) -> bool) -> Option<Victim> {
        let is_closed = |extent: &ExtentStatus| extent.value_bytes > 0 && extent.live_bytes > 0;
        let closed =
            || (0..).zip(self.statuses()).filter(|(number, extent)| is_usable(*number) && is_closed(extent));
        let (emptiest, status) = closed().max_by_key(|(_, extent)| extent.garbage_bytes())?;
        if status.garbage_bytes() >= garbage_bytes_min {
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
    pub fn is_any_draining(&self) -> bool {
        self.statuses().any(|extent| extent.value_bytes > 0 && extent.live_bytes == 0)
    }
}
