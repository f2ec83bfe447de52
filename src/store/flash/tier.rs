//! The flash that all partitions share: one log of values, across the extents of all devices.
//!
//! Shards only ever try its lock, and hold it to copy one value. A thread for each device writes the
//! batches and chooses the extent to reclaim.
//!
//! Each device has its own queue of batches and its own open extent, so one that is slow or hangs
//! holds up no other.

use std::cmp::Reverse;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::buffers::{Buffers, WriteBatch};
use super::layout::{BLOCK_BYTES, Layout};
use super::locator::Locator;
use super::references::PIN;
use super::space::{FlashRefusal, GARBAGE_PERCENT_WHEN_FULL, NO_PANIC, Purpose, Space};
use crate::base::flash::{ExtentStatus, FlashStatus, Settings};

#[derive(Clone, Copy)]
struct OpenExtent {
    number: u32,
    filled_bytes: usize,
    /// The same without padding, which a compaction would only write again.
    value_bytes: usize,
}

struct ExtentLog {
    /// By device.
    open: Vec<Option<OpenExtent>>,
    /// That of the batch that is being filled.
    device: usize,
    buffers: Buffers,
    /// That of the flushes, as of the last value.
    generation: u32,
    /// The extents up to this place in the order of writing hold only values from before a flush.
    flushed_sequence: u64,
}

pub struct Flash {
    space: Space,
    log: Mutex<ExtentLog>,
    /// The latest that any partition has seen.
    generation: AtomicU32,
    /// By its number in an earlier server, the number that each extent has now, and then those that it
    /// used, in order. They stay pinned while its stubs arrive.
    inherited: OnceLock<(Vec<u32>, Vec<u32>)>,
    device_bytes_written: AtomicU64,
    write_errors: AtomicU64,
}

impl Deref for Flash {
    type Target = Space;

    fn deref(&self) -> &Space {
        &self.space
    }
}

impl Flash {
    /// It takes no value before `begin`.
    pub fn new(layout: Layout, settings: Settings, evicts: bool) -> Self {
        let (devices, space) = (layout.devices().len(), Space::new(layout, settings, evicts));
        let (open, buffers) = (vec![None; devices], Buffers::new(devices, space.buffer_bytes()));
        let log = Mutex::new(ExtentLog { open, device: 0, buffers, generation: 0, flushed_sequence: 0 });
        let (generation, inherited, device_bytes_written, write_errors) = Default::default();
        Self { space, log, generation, inherited, device_bytes_written, write_errors }
    }

    /// A partition calls it before it appends any value that was stored after that flush.
    pub(in crate::store) fn note_flush(&self, generation: u32) {
        self.generation.fetch_max(generation, Relaxed);
    }

    /// Takes a value of `len` bytes and returns its address, whose bytes are live until they are released.
    pub fn append<'a>(
        &self,
        (len, value): (usize, impl Iterator<Item = &'a [u8]>),
        purpose: Purpose,
        now_micros: u64,
    ) -> Result<u64, FlashRefusal> {
        self.readiness(purpose, now_micros)?;
        let log = &mut *self.try_lock().ok_or(FlashRefusal::Busy)?;
        self.catch_up_with_flushes(log, now_micros);
        if !(self.fits(log, log.device, len) && log.buffers.fits(len)) {
            self.end_batch(log, now_micros);
            let open =
                self.find_room(log, len, purpose, now_micros).ok_or_else(|| self.refuse(now_micros))?;
            if !log.buffers.begin(self.layout().address(open.number, open.filled_bytes), len) {
                return Err(FlashRefusal::Stalled);
            }
        }
        log.buffers.push(value);
        let OpenExtent { number, filled_bytes, value_bytes } =
            log.open[log.device].expect("an extent is open");
        self.extents.hold(number, len as u64);
        let open = OpenExtent { number, filled_bytes: filled_bytes + len, value_bytes: value_bytes + len };
        self.set_open(log, log.device, open);
        if len > self.buffer_bytes() {
            // It has a batch to itself, which must count as queued before a second is begun.
            self.end_batch(log, now_micros);
        }
        Ok(self.layout().address(number, filled_bytes))
    }

    fn fits(&self, log: &ExtentLog, device: usize, len: usize) -> bool {
        log.open[device].is_some_and(|open| open.filled_bytes + len <= self.layout().extent_bytes())
    }

    /// Chooses the device for the next batch, and returns its open extent.
    fn find_room(
        &self,
        log: &mut ExtentLog,
        len: usize,
        purpose: Purpose,
        now_micros: u64,
    ) -> Option<OpenExtent> {
        if purpose == Purpose::Spill {
            if !self.admits_spill(len, now_micros) {
                return None;
            }
            for device in self.devices.numbers() {
                if !self.fits(log, device, len) {
                    self.close_extent(log, device);
                }
            }
        }
        let device = self.choose_device((len, purpose), |device| self.fits(log, device, len), now_micros)?;
        if !self.fits(log, device, len) {
            let number = self.open_extent(device)?;
            self.close_extent(log, device);
            self.set_open(log, device, OpenExtent { number, filled_bytes: 0, value_bytes: 0 });
            self.devices.wake_writers();
        }
        log.device = device;
        log.open[device]
    }

    fn set_open(&self, log: &mut ExtentLog, device: usize, open: OpenExtent) {
        self.devices.set_room_bytes(device, (self.layout().extent_bytes() - open.filled_bytes).max(1));
        log.open[device] = Some(open);
    }

    /// No batch may be being filled for it.
    fn close_extent(&self, log: &mut ExtentLog, device: usize) {
        let Some(open) = log.open[device].take() else { return };
        self.devices.set_room_bytes(device, 0);
        self.extents.close(open.number, open.value_bytes);
        self.release(open.number, PIN);
        self.devices.wake_writers();
    }

    /// Keeps the values from before a flush in extents of their own, so that a stop can erase them.
    fn catch_up_with_flushes(&self, log: &mut ExtentLog, now_micros: u64) {
        let generation = self.generation.load(Relaxed);
        if log.generation != generation {
            self.end_batch(log, now_micros);
            self.devices.numbers().for_each(|device| self.close_extent(log, device));
            (log.generation, log.flushed_sequence) = (generation, self.extents.last_sequence());
        }
    }

    /// Outlasts a holder that is copying a small value.
    fn try_lock(&self) -> Option<MutexGuard<'_, ExtentLog>> {
        (0..64).find_map(|_| self.log.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
    }

    fn end_batch(&self, log: &mut ExtentLog, now_micros: u64) {
        let (device, Some(open)) = (log.device, log.open[log.device]) else { return };
        if let Some(batch) = log.buffers.end(device) {
            self.extents.hold(open.number, PIN);
            self.devices.note_queued(device, batch.capacity(), now_micros);
            let filled_bytes = open.filled_bytes.next_multiple_of(BLOCK_BYTES);
            self.set_open(log, device, OpenExtent { filled_bytes, ..open });
        }
    }

    /// `None` if the lock is taken. Otherwise whether the value was in a buffer, and so has been handed over.
    pub(in crate::store) fn find_buffered(&self, locator: Locator, take: impl FnOnce(&[u8])) -> Option<bool> {
        let extent = self.layout().extent_of(locator.address);
        if self.layout().offset_in_extent(locator.address) < self.extents.written_bytes(extent) {
            return Some(false);
        }
        let log = self.try_lock()?;
        let found = log.buffers.find(self.layout().device_of(extent), locator.address);
        Some(found.map(|bytes| take(&bytes[..locator.len as usize])).is_some())
    }

    /// The next batch for a device, and its offset in the file. It stays the next until `finish_write`.
    pub fn next_write(&self, device: usize) -> Option<(Arc<WriteBatch>, u64)> {
        let batch = self.log.lock().expect(NO_PANIC).buffers.first(device)?;
        let (_, offset) = self.layout().place(batch.address);
        Some((batch, offset))
    }

    /// The values of a batch that failed are lost. Each is found out by its checksum.
    pub fn finish_write(&self, batch: Arc<WriteBatch>, has_failed: bool, now_micros: u64) {
        let (extent, len, capacity) =
            (self.layout().extent_of(batch.address), batch.bytes().len(), batch.capacity());
        let device = self.layout().device_of(extent);
        self.extents.note_written(extent, self.layout().offset_in_extent(batch.address) + len);
        drop(batch);
        let unused = self.log.lock().expect(NO_PANIC).buffers.remove_first(device);
        drop(unused);
        if has_failed {
            self.write_errors.fetch_add(1, Relaxed);
        } else {
            self.device_bytes_written.fetch_add(len as u64, Relaxed);
        }
        self.devices.note_written(device, capacity, has_failed, now_micros);
        self.extents.release(extent, PIN);
        self.note_progress();
    }

    /// `sequences` is what `sequences` returned in an earlier server, or empty, and `renumbering` gives the
    /// number that each of its extents has now. Nothing is reclaimed until `end_inheritance`.
    pub fn begin(&self, sequences: &[u64], renumbering: Vec<u32>) {
        self.extents.begin(sequences);
        let used = (0..).zip(sequences).filter(|(_, sequence)| **sequence != 0).map(|(extent, _)| extent);
        self.inherited.set((renumbering, used.collect())).expect("it begins once");
        self.note_progress();
    }

    /// Where the value of an earlier server's stub is now, if it may be kept. Its bytes are then live.
    pub(in crate::store) fn inherit(&self, old: Locator) -> Option<Locator> {
        let ((renumbering, used), layout) =
            (self.inherited.get().filter(|_| self.is_inheriting())?, self.layout());
        let (extent, offset) =
            (*renumbering.get(layout.extent_of(old.address) as usize)?, layout.offset_in_extent(old.address));
        let end = offset + old.len as usize;
        (used.binary_search(&extent).is_ok() && old.len > 0 && end <= layout.extent_bytes()).then(|| {
            self.extents.inherit(extent, old.len, end);
            Locator { address: layout.address(extent, offset), ..old }
        })
    }

    /// Says that no more stubs of an earlier server will come, which frees the extents that none refers to.
    ///
    /// The newest of each device is filled further. Its rest may be all the room that a compaction has.
    pub fn end_inheritance(&self) {
        let log = &mut *self.log.lock().expect(NO_PANIC);
        let mut inherited = self
            .inherited
            .get()
            .filter(|_| self.is_inheriting())
            .map_or(Vec::new(), |(_, used)| used.clone());
        inherited.sort_by_key(|&number| Reverse(self.extents.status(number).sequence));
        // A shorter rest would only make a tier that is full take a round of writes for which it has no room.
        let filled_bytes_max =
            self.layout().extent_bytes() / 100 * (100 - GARBAGE_PERCENT_WHEN_FULL as usize);
        let mut may_reopen: Vec<_> = log.open.iter().map(Option::is_none).collect();
        for number in inherited {
            let (device, filled_bytes) =
                (self.layout().device_of(number), self.extents.end_inheritance(number));
            let is_unflushed = self.extents.status(number).sequence > log.flushed_sequence;
            if std::mem::take(&mut may_reopen[device])
                && is_unflushed
                && (1..=filled_bytes_max).contains(&filled_bytes)
            {
                self.extents.reopen(number);
                self.set_open(log, device, OpenExtent { number, filled_bytes, value_bytes: filled_bytes });
            } else {
                self.release(number, PIN);
            }
        }
        self.start_reclaiming();
    }

    /// Queues the batch that is being filled, and takes no more values. No shard may be adding one.
    pub fn close(&self) {
        self.devices.close();
        let log = &mut *self.log.lock().expect(NO_PANIC);
        self.catch_up_with_flushes(log, 0);
        self.end_batch(log, 0);
    }

    /// By extent, how much of its start may hold values of items. Call it once all has been written.
    pub fn used_bytes(&self) -> Vec<usize> {
        let flushed_sequence = self.log.lock().expect(NO_PANIC).flushed_sequence;
        let used = |(number, extent): (u32, ExtentStatus)| {
            let is_used = extent.live_bytes > 0 && extent.sequence > flushed_sequence;
            if is_used { self.extents.written_bytes(number) } else { 0 }
        };
        (0..).zip(self.extents.statuses()).map(used).collect()
    }

    /// By extent: zero for a free one, and otherwise its place in the order of writing.
    pub fn sequences(&self) -> Vec<u64> {
        self.extents.statuses().map(|extent| extent.sequence).collect()
    }

    pub fn status(&self, now_micros: u64) -> FlashStatus {
        let (extents_opened, extents_freed) = self.extents.turnover();
        let queued_bytes: usize =
            self.devices.numbers().map(|device| self.devices.queued_bytes(device)).sum();
        FlashStatus {
            settings: self.tuning.all(),
            extent_bytes: self.layout().extent_bytes() as u64,
            extents: self.extents.statuses().collect(),
            extents_opened,
            extents_evicted: self.extents_evicted(),
            extents_freed,
            buffer_bytes: self.buffer_bytes() as u64,
            queued_batches: queued_bytes.div_ceil(self.buffer_bytes()) as u64,
            device_bytes_written: self.device_bytes_written.load(Relaxed),
            write_errors: self.write_errors.load(Relaxed),
            failed_devices: (self.devices.numbers().len() - self.devices.writable(now_micros).count()) as u64,
        }
    }
}
