//! The flash that all partitions share: one log of values, across the extents of all devices.
//!
//! Shards only ever try its lock, and hold it to copy one value. A thread for each device writes the
//! batches and chooses the extent to reclaim. Figures that only steer decisions are relaxed.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::Thread;

use super::buffers::{Batch, Buffers};
use super::extents::{Extents, PIN, Victim};
use super::layout::{BLOCK_BYTES, Layout};
use super::locator::Locator;
use super::tuning::Tuning;
use crate::base::flash::{Setting, Settings, Status};

const BUFFER_BYTES: usize = 1 << 20;
/// With this many buffers waiting no value is taken, and with half of them writers are slowed.
const QUEUED_BUFFERS_MAX: usize = 8;
/// After this long without a write or a freed extent, items are evicted rather than kept waiting.
const STALL_MICROS: u64 = 1_000_000;
/// How long a device is left alone after a write to it has failed.
const REST_MICROS: u64 = 10_000_000;
/// When no write has succeeded for this long, stubs are no longer worth their RAM.
const FAILED_MICROS: u64 = 60_000_000;
const NOT_BLOCKED: u64 = u64::MAX;
const NO_VICTIM: u64 = u64::MAX;
const NO_PANIC: &str = "a panic aborts the process";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The value leaves RAM.
    Spill,
    /// The value leaves the victim. The last free extent is kept for these.
    Rewrite,
}

/// Why a value was not taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Try again soon.
    Busy,
    /// It has been busy for too long, is full and may not evict, or has just failed a write.
    Stalled,
    /// No device has taken a write for a long time.
    Failed,
}

struct Log {
    /// The open extent, and how much of it is filled.
    open: Option<(u32, usize)>,
    /// What it has been given without padding, which a compaction would only write again.
    value_bytes: usize,
    buffers: Buffers,
}

pub struct Flash {
    layout: Layout,
    pub tuning: Tuning,
    evicts: bool,
    extents: Extents,
    log: Mutex<Log>,
    buffer_bytes: usize,
    queued_bytes: AtomicUsize,
    /// When a value was first refused since the last sign of progress.
    blocked_since: AtomicU64,
    /// By device, the time until which it rests.
    resting_until: Box<[AtomicU64]>,
    /// When a write first failed since the last that succeeded.
    failing_since: AtomicU64,
    victim: AtomicU64,
    /// Makes one thread choose at a time.
    planning: Mutex<()>,
    /// What may still be rewritten of a victim that is being evicted.
    rescue_bytes: AtomicUsize,
    is_full: AtomicBool,
    is_closed: AtomicBool,
    /// The extents of an earlier server, in order. They stay pinned while its stubs arrive.
    inherited: OnceLock<Vec<u32>>,
    is_inheriting: AtomicBool,
    writers: OnceLock<Vec<Thread>>,
    extents_evicted: AtomicU64,
    device_bytes_written: AtomicU64,
    write_errors: AtomicU64,
}

impl Flash {
    /// It takes no value before `begin`.
    pub fn new(layout: Layout, settings: Settings, evicts: bool) -> Self {
        let (devices, buffer_bytes) = (layout.devices().len(), BUFFER_BYTES.min(layout.extent_bytes()));
        Self {
            tuning: Tuning::new(settings),
            evicts,
            extents: Extents::new(layout.extents()),
            log: Mutex::new(Log { open: None, value_bytes: 0, buffers: Buffers::new(devices, buffer_bytes) }),
            buffer_bytes,
            queued_bytes: AtomicUsize::new(0),
            blocked_since: AtomicU64::new(NOT_BLOCKED),
            resting_until: (0..devices).map(|_| AtomicU64::new(0)).collect(),
            failing_since: AtomicU64::new(u64::MAX),
            victim: AtomicU64::new(NO_VICTIM),
            planning: Mutex::new(()),
            rescue_bytes: AtomicUsize::new(0),
            is_full: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            is_inheriting: AtomicBool::new(true),
            inherited: OnceLock::new(),
            writers: OnceLock::new(),
            extents_evicted: AtomicU64::new(0),
            device_bytes_written: AtomicU64::new(0),
            write_errors: AtomicU64::new(0),
            layout,
        }
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    // For partitions

    /// The least that key and value take together in an item that belongs on flash.
    ///
    /// memcached counts its header too, and moves the whole slab class in which `ext_item_size` lies.
    pub fn item_bytes_min(&self) -> usize {
        (self.tuning.get(Setting::ItemSize) as usize / 16 * 15).saturating_sub(58)
    }

    #[inline]
    pub fn suits(&self, key_len: usize, value_len: usize) -> bool {
        key_len + value_len >= self.item_bytes_min()
            && (Locator::BYTES + 1..=self.layout.extent_bytes()).contains(&value_len)
    }

    /// What the free extents could take.
    pub fn spare_bytes(&self) -> u64 {
        (self.extents.free_count().saturating_sub(1) * self.layout.extent_bytes()) as u64
    }

    /// Whether a value was written in the more recent half of what flash can hold.
    pub fn is_young(&self, locator: Locator) -> bool {
        self.extents.age(self.layout.extent_of(locator.address)) < self.layout.extents() as u64 / 2
    }

    /// Whether `append` would probably take a value now.
    pub fn readiness(&self, purpose: Purpose, now_micros: u64) -> Result<(), Refusal> {
        if (0..self.resting_until.len()).all(|device| self.is_resting(device, now_micros)) {
            let has_given_up = now_micros.saturating_sub(self.failing_since.load(Relaxed)) > FAILED_MICROS;
            Err(if has_given_up || self.is_closed.load(Relaxed) { Refusal::Failed } else { Refusal::Stalled })
        } else if self.queued_bytes.load(Relaxed) >= QUEUED_BUFFERS_MAX * self.buffer_bytes
            || purpose == Purpose::Spill && self.extents.free_count() == 0
        {
            Err(self.refuse(now_micros))
        } else {
            Ok(())
        }
    }

    fn is_resting(&self, device: usize, now_micros: u64) -> bool {
        self.is_closed.load(Relaxed) || now_micros < self.resting_until[device].load(Relaxed)
    }

    fn refuse(&self, now_micros: u64) -> Refusal {
        if self.blocked_since.fetch_min(now_micros, Relaxed) == NOT_BLOCKED {
            self.wake_writers();
        }
        if self.is_stalled(now_micros) { Refusal::Stalled } else { Refusal::Busy }
    }

    fn is_stalled(&self, now_micros: u64) -> bool {
        now_micros.saturating_sub(self.blocked_since.load(Relaxed)) > STALL_MICROS || self.is_full()
    }

    /// Whether it has no room and, under `-M`, may not make any.
    pub fn is_full(&self) -> bool {
        self.is_full.load(Relaxed) && self.extents.free_count() == 0
    }

    /// Whether clients that write should wait for the disk.
    #[inline]
    pub fn is_behind(&self, now_micros: u64) -> bool {
        let is_long = self.queued_bytes.load(Relaxed) >= QUEUED_BUFFERS_MAX / 2 * self.buffer_bytes;
        (is_long || self.extents.free_count() == 0) && self.refuse(now_micros) == Refusal::Busy
    }

    /// Takes a value of `len` bytes and returns its address, whose bytes are live until they are released.
    pub fn append<'a>(
        &self,
        (len, value): (usize, impl Iterator<Item = &'a [u8]>),
        purpose: Purpose,
        now_micros: u64,
    ) -> Result<u64, Refusal> {
        self.readiness(purpose, now_micros)?;
        let mut log = self.try_lock().ok_or(Refusal::Busy)?;
        let fits = |log: &Log| log.open.is_some_and(|(_, filled)| filled + len <= self.layout.extent_bytes());
        if !(fits(&log) && log.buffers.fits(len)) {
            self.end_batch(&mut log);
            let is_usable = |extent| !self.is_resting(self.layout.device_of(extent), now_micros);
            if !fits(&log) || log.open.is_some_and(|(extent, _)| !is_usable(extent)) {
                if purpose == Purpose::Spill && self.would_crowd_out_rewrites(len) {
                    return Err(self.refuse(now_micros));
                }
                // Once this has taken the last, only rewrites are let in.
                let next = self.extents.open(is_usable).ok_or_else(|| self.refuse(now_micros))?;
                if let Some((extent, _)) = log.open.replace((next, 0)) {
                    self.extents.close(extent, mem::take(&mut log.value_bytes).max(1));
                }
                self.wake_writers();
            }
            let (extent, filled) = log.open.expect("an extent is open");
            if !log.buffers.begin(self.layout.address(extent, filled), len) {
                return Err(Refusal::Stalled);
            }
        }
        log.buffers.push(value);
        log.value_bytes += len;
        let (extent, filled) = log.open.as_mut().expect("an extent is open");
        self.extents.hold(*extent, len as u64);
        *filled += len;
        Ok(self.layout.address(*extent, *filled - len))
    }

    /// Whether a value that took the last free extent would leave too little of it to empty the victim.
    fn would_crowd_out_rewrites(&self, len: usize) -> bool {
        if self.extents.free_count() > 1 {
            return false;
        }
        let Some(victim) = self.current_victim() else {
            // Unless one of these holds, `plan` is about to choose one.
            return !(self.is_inheriting.load(Relaxed)
                || self.is_full.load(Relaxed)
                || self.extents.is_any_draining());
        };
        let (live_bytes, extent_bytes) =
            (self.extents.status(victim.extent).live_bytes as usize, self.layout.extent_bytes());
        let to_rewrite = if victim.evicts { live_bytes.min(self.rescue_bytes_max()) } else { live_bytes };
        let padding = extent_bytes / self.buffer_bytes * 2 * BLOCK_BYTES;
        len + to_rewrite + padding > extent_bytes
    }

    /// Outlasts a holder that is copying a small value.
    fn try_lock(&self) -> Option<MutexGuard<'_, Log>> {
        (0..64).find_map(|_| self.log.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
    }

    fn end_batch(&self, log: &mut Log) {
        let Some((extent, filled)) = &mut log.open else { return };
        let device = self.layout.device_of(*extent);
        if let Some(batch) = log.buffers.end(device) {
            *filled = filled.next_multiple_of(BLOCK_BYTES);
            self.extents.hold(*extent, PIN);
            self.queued_bytes.fetch_add(batch.capacity(), Relaxed);
            self.writers.get().inspect(|writers| writers[device].unpark());
        }
    }

    pub(in crate::store) fn hold(&self, extent: u32, references: u64) {
        self.extents.hold(extent, references);
    }

    pub(in crate::store) fn release(&self, extent: u32, references: u64) {
        if self.extents.release(extent, references) {
            self.note_progress();
            self.wake_writers();
        }
    }

    fn note_progress(&self) {
        self.blocked_since.store(NOT_BLOCKED, Relaxed);
    }

    fn wake_writers(&self) {
        self.writers.get().into_iter().flatten().for_each(Thread::unpark);
    }

    #[inline]
    pub fn victim(&self) -> Option<Victim> {
        Some(self.victim.load(Acquire)).filter(|&bits| bits != NO_VICTIM).map(Victim::from_bits)
    }

    /// The answer holds for as long as the caller has a stub in the victim.
    pub fn is_current(&self, victim: Victim) -> bool {
        self.extents.is_current(victim)
    }

    fn current_victim(&self) -> Option<Victim> {
        self.victim().filter(|&victim| self.is_current(victim))
    }

    /// At most half of an evicted extent is kept, so that room is made.
    fn rescue_bytes_max(&self) -> usize {
        self.layout.extent_bytes() / 2
    }

    /// Whether a value in use may be kept out of an eviction.
    pub fn may_rescue(&self, len: usize) -> bool {
        self.rescue_bytes.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(len)).is_ok()
    }

    // For reads

    pub(in crate::store) fn is_awaited(&self, extent: u32) -> bool {
        self.extents.status(extent).live_bytes == 0 && self.extents.free_count() <= self.free_extents_wanted()
    }

    fn free_extents_wanted(&self) -> usize {
        (self.layout.extents() / 128).clamp(2, 8)
    }

    /// `None` if the lock is taken. Otherwise whether the value was in a buffer, and so has been handed over.
    pub(in crate::store) fn find_buffered(&self, locator: Locator, take: impl FnOnce(&[u8])) -> Option<bool> {
        let extent = self.layout.extent_of(locator.address);
        if self.extents.is_written(extent, self.layout.offset_in_extent(locator.address)) {
            return Some(false);
        }
        let log = self.try_lock()?;
        let found = log.buffers.find(self.layout.device_of(extent), locator.address);
        Some(found.map(|bytes| take(&bytes[..locator.len as usize])).is_some())
    }

    // For the threads that write

    /// One thread for each device, which is unparked when there is something for it to do.
    pub fn set_writers(&self, writers: Vec<Thread>) {
        self.writers.set(writers).expect("the writers start once");
        self.wake_writers();
    }

    /// The next batch for a device, and its offset in the file. It stays the next until `finish_write`.
    pub fn next_write(&self, device: usize) -> Option<(Arc<Batch>, u64)> {
        let batch = self.log.lock().expect(NO_PANIC).buffers.first(device)?;
        let (_, offset) = self.layout.place(batch.address);
        Some((batch, offset))
    }

    /// The values of a batch that failed are lost. Each is found out by its checksum.
    pub fn finish_write(&self, batch: Arc<Batch>, has_failed: bool, now_micros: u64) {
        let (extent, len, capacity) =
            (self.layout.extent_of(batch.address), batch.bytes().len(), batch.capacity());
        let device = self.layout.device_of(extent);
        self.extents.note_written(extent, self.layout.offset_in_extent(batch.address) + len);
        drop(batch);
        let unused = self.log.lock().expect(NO_PANIC).buffers.remove_first(device);
        drop(unused);
        if has_failed {
            self.write_errors.fetch_add(1, Relaxed);
            self.failing_since.fetch_min(now_micros, Relaxed);
            self.resting_until[device].store(now_micros + REST_MICROS, Relaxed);
        } else {
            self.device_bytes_written.fetch_add(len as u64, Relaxed);
            self.failing_since.store(u64::MAX, Relaxed);
        }
        self.queued_bytes.fetch_sub(capacity, Relaxed);
        self.extents.release(extent, PIN);
        self.note_progress();
    }

    /// Chooses a victim if free extents are few. True if the shards must be woken for a new one.
    pub fn plan(&self, now_micros: u64) -> bool {
        let _planning = self.planning.lock().expect(NO_PANIC);
        if self.current_victim().is_some() {
            return false;
        }
        self.victim.store(NO_VICTIM, Release);
        let is_usable = |extent| !self.is_resting(self.layout.device_of(extent), now_micros);
        let is_any_resting = (0..self.resting_until.len()).any(|device| self.is_resting(device, now_micros));
        let free = match is_any_resting {
            true => {
                (0..).zip(self.extents.statuses()).filter(|(n, e)| e.sequence == 0 && is_usable(*n)).count()
            }
            false => self.extents.free_count(),
        };
        // Only one that is draining counts, since a slow client may keep many from being free.
        let wanted = self.free_extents_wanted();
        if self.is_inheriting.load(Relaxed)
            || free >= wanted
            || free + 1 == wanted && self.extents.is_any_draining()
        {
            return false;
        }
        let extent_bytes = self.layout.extent_bytes();
        let garbage_percent = 100 - self.tuning.get(Setting::LivePercentMax) as usize;
        let victim = self.extents.choose_victim((extent_bytes * garbage_percent / 100) as u64, is_usable);
        self.is_full.store(!self.evicts && victim.is_some_and(|victim| victim.evicts), Relaxed);
        let Some(victim) = victim.filter(|victim| self.evicts || !victim.evicts) else { return false };
        self.rescue_bytes.store(self.rescue_bytes_max(), Relaxed);
        self.extents_evicted.fetch_add(victim.evicts.into(), Relaxed);
        self.victim.store(victim.to_bits(), Release);
        true
    }

    // For the start and the stop

    /// `sequences` is what `sequences` returned in an earlier server, or empty. Nothing is reclaimed until
    /// `end_inheritance`.
    pub fn begin(&self, sequences: &[u64]) {
        self.extents.begin(&self.layout, sequences);
        let used = (0..).zip(sequences).filter(|(_, sequence)| **sequence != 0).map(|(extent, _)| extent);
        self.inherited.set(used.collect()).expect("it begins once");
        self.note_progress();
    }

    /// Whether a stub of an earlier server may be kept. If so, its bytes are now live.
    pub(in crate::store) fn inherit(&self, locator: Locator) -> bool {
        let end = self.layout.offset_in_extent(locator.address) + locator.len as usize;
        let extent = self.layout.extent_of(locator.address);
        let is_inherited = self.is_inheriting.load(Relaxed)
            && self.inherited.get().is_some_and(|used| used.binary_search(&extent).is_ok());
        let is_good = is_inherited && locator.len > 0 && end <= self.layout.extent_bytes();
        if is_good {
            self.extents.hold(extent, locator.len.into());
        }
        is_good
    }

    /// Says that no more stubs of an earlier server will come, which frees the extents that none refers to.
    pub fn end_inheritance(&self) {
        if self.is_inheriting.swap(false, Relaxed) {
            self.inherited.get().into_iter().flatten().for_each(|&extent| self.release(extent, PIN));
        }
        self.wake_writers();
    }

    /// Queues the batch that is being filled, and takes no more values. No shard may be adding one.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.end_batch(&mut self.log.lock().expect(NO_PANIC));
    }

    pub fn has_queued_writes(&self) -> bool {
        self.queued_bytes.load(Relaxed) > 0
    }

    /// By extent: zero for a free one, and otherwise its place in the order of writing.
    pub fn sequences(&self) -> Vec<u64> {
        self.extents.statuses().map(|extent| extent.sequence).collect()
    }

    pub fn status(&self, now_micros: u64) -> Status {
        let (extents_opened, extents_freed) = self.extents.turnover();
        let resting = (0..self.resting_until.len()).filter(|&device| self.is_resting(device, now_micros));
        Status {
            settings: self.tuning.all(),
            extent_bytes: self.layout.extent_bytes() as u64,
            extents: self.extents.statuses().collect(),
            extents_opened,
            extents_evicted: self.extents_evicted.load(Relaxed),
            extents_freed,
            buffer_bytes: self.buffer_bytes as u64,
            queued_batches: self.queued_bytes.load(Relaxed).div_ceil(self.buffer_bytes) as u64,
            device_bytes_written: self.device_bytes_written.load(Relaxed),
            write_errors: self.write_errors.load(Relaxed),
            failed_devices: resting.count() as u64,
        }
    }
}
