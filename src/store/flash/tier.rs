//! The flash that all partitions share: one log of values, across the extents of all devices.
//!
//! Shards only ever try its lock, and hold it to copy one value. A thread for each device writes the
//! batches and chooses the extent to reclaim. Figures that only steer decisions are relaxed.
//!
//! Each device has its own queue of batches and its own open extent, so one that is slow or hangs
//! holds up no other.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::Thread;

use super::buffers::{Buffers, WriteBatch};
use super::device::Device;
use super::extents::{Extents, PIN, Victim};
use super::layout::{BLOCK_BYTES, Layout};
use super::locator::Locator;
use super::tuning::Tuning;
use crate::base::flash::{ExtentStatus, FlashStatus, Setting, Settings};

const BUFFER_BYTES: usize = 1 << 20;
/// The buffers that may wait, divided among the devices. With half of them, writers are slowed.
const QUEUED_BUFFERS_MAX: usize = 8;
const QUEUED_BUFFERS_EACH_MIN: usize = 2;
/// After this long without a write or a freed extent, items are evicted rather than kept waiting.
const STALL_MICROS: u64 = 1_000_000;
/// When no write has succeeded for this long, stubs are no longer worth their RAM.
const FAILED_MICROS: u64 = 60_000_000;
/// Under `-M`, an extent with this much garbage is compacted before a write is refused.
const GARBAGE_PERCENT_WHEN_FULL: u64 = 5;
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
pub enum FlashRefusal {
    /// Try again soon.
    Busy,
    /// It has been busy for too long, is full and may not evict, or has just failed a write.
    Stalled,
    /// No device has taken a write for a long time.
    Failed,
}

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
    layout: Layout,
    pub tuning: Tuning,
    evicts: bool,
    extents: Extents,
    log: Mutex<ExtentLog>,
    buffer_bytes: usize,
    devices: Box<[Device]>,
    /// For each device.
    queued_bytes_max: usize,
    /// The latest that any partition has seen.
    generation: AtomicU32,
    /// When a value was first refused since the last sign of progress.
    blocked_since: AtomicU64,
    /// When a write first failed since the last that succeeded.
    failing_since: AtomicU64,
    /// The length of the last new value that needed a new batch. If it was refused, it will be offered again.
    last_spill_bytes: AtomicUsize,
    victim: AtomicU64,
    /// Makes one thread choose at a time.
    planning: Mutex<()>,
    /// What may still be rewritten of a victim that is being evicted.
    rescue_bytes: AtomicUsize,
    /// Under `-M`, free extents are few and no extent is worth compacting.
    lacks_victim: AtomicBool,
    is_closed: AtomicBool,
    /// The extents of an earlier server, in order. They stay pinned while its stubs arrive.
    inherited: OnceLock<Vec<u32>>,
    is_inheriting: AtomicBool,
    /// By its number in that server, the number that each extent has now.
    renumbering: OnceLock<Vec<u32>>,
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
            extents: Extents::new(&layout),
            log: Mutex::new(ExtentLog {
                open: vec![None; devices],
                device: 0,
                buffers: Buffers::new(devices, buffer_bytes),
                generation: 0,
                flushed_sequence: 0,
            }),
            buffer_bytes,
            devices: (0..devices).map(|_| Device::default()).collect(),
            queued_bytes_max: (QUEUED_BUFFERS_MAX / devices).max(QUEUED_BUFFERS_EACH_MIN) * buffer_bytes,
            generation: AtomicU32::new(0),
            blocked_since: AtomicU64::new(NOT_BLOCKED),
            failing_since: AtomicU64::new(u64::MAX),
            last_spill_bytes: AtomicUsize::new(0),
            victim: AtomicU64::new(NO_VICTIM),
            planning: Mutex::new(()),
            rescue_bytes: AtomicUsize::new(0),
            lacks_victim: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            is_inheriting: AtomicBool::new(true),
            inherited: OnceLock::new(),
            renumbering: OnceLock::new(),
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

    /// False under `-M`.
    pub fn evicts(&self) -> bool {
        self.evicts
    }

    // The state of the devices

    fn is_resting(&self, device: usize, now_micros: u64) -> bool {
        self.is_closed.load(Relaxed) || self.devices[device].is_resting(now_micros)
    }

    fn are_all_resting(&self, now_micros: u64) -> bool {
        (0..self.devices.len()).all(|device| self.is_resting(device, now_micros))
    }

    /// One that hangs is passed over only if there are others.
    fn takes_writes(&self, device: usize, now_micros: u64) -> bool {
        let is_passed_over = self.devices.len() > 1 && self.devices[device].has_hung_write(now_micros);
        !(is_passed_over || self.is_resting(device, now_micros))
    }

    fn writable(&self, now_micros: u64) -> impl Iterator<Item = usize> {
        (0..self.devices.len()).filter(move |&device| self.takes_writes(device, now_micros))
    }

    fn can_reclaim(&self, extent: u32, now_micros: u64) -> bool {
        let device = self.layout.device_of(extent);
        let is_passed_over = self.devices.len() > 1 && self.devices[device].has_hung_reads();
        !is_passed_over && self.takes_writes(device, now_micros)
    }

    fn are_queues_longer(&self, bytes: usize, now_micros: u64) -> bool {
        self.writable(now_micros).all(|device| self.devices[device].queued_bytes() >= bytes)
    }

    /// The free extents of the devices that take writes.
    fn free_count(&self, now_micros: u64) -> usize {
        self.writable(now_micros).map(|device| self.extents.free_count(device)).sum()
    }

    fn total_free_count(&self) -> usize {
        (0..self.devices.len()).map(|device| self.extents.free_count(device)).sum()
    }

    fn is_any_draining(&self, now_micros: u64) -> bool {
        self.extents.is_any_draining(|extent| self.can_reclaim(extent, now_micros))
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
        (self.total_free_count().saturating_sub(1) * self.layout.extent_bytes()) as u64
    }

    /// Whether a value was written in the more recent half of what flash can hold.
    pub fn is_young(&self, locator: Locator) -> bool {
        self.extents.age(self.layout.extent_of(locator.address)) < self.layout.extents() as u64 / 2
    }

    /// A partition calls it before it appends any value that was stored after that flush.
    pub(in crate::store) fn note_flush(&self, generation: u32) {
        self.generation.fetch_max(generation, Relaxed);
    }

    /// Whether `append` would probably take a value now.
    pub fn readiness(&self, purpose: Purpose, now_micros: u64) -> Result<(), FlashRefusal> {
        if self.are_all_resting(now_micros) {
            let has_given_up = now_micros.saturating_sub(self.failing_since.load(Relaxed)) > FAILED_MICROS;
            Err(if has_given_up || self.is_closed.load(Relaxed) {
                FlashRefusal::Failed
            } else {
                FlashRefusal::Stalled
            })
        } else if self.are_queues_longer(self.queued_bytes_max, now_micros)
            || purpose == Purpose::Spill && !self.has_extent_for_spills(now_micros)
        {
            Err(self.refuse(now_micros))
        } else {
            Ok(())
        }
    }

    fn has_extent_for_spills(&self, now_micros: u64) -> bool {
        let is_any_open = || self.writable(now_micros).any(|device| self.devices[device].room_bytes() > 0);
        let may_open = || !self.would_crowd_out_rewrites(self.last_spill_bytes.load(Relaxed), now_micros);
        self.free_count(now_micros) > 0 && !self.is_full() && (is_any_open() || may_open())
    }

    fn refuse(&self, now_micros: u64) -> FlashRefusal {
        if self.blocked_since.fetch_min(now_micros, Relaxed) == NOT_BLOCKED {
            self.wake_writers();
        }
        if self.is_stalled(now_micros) { FlashRefusal::Stalled } else { FlashRefusal::Busy }
    }

    fn is_stalled(&self, now_micros: u64) -> bool {
        now_micros.saturating_sub(self.blocked_since.load(Relaxed)) > STALL_MICROS || self.is_full()
    }

    /// Whether it has no room and, under `-M`, may not make any. The last free extent is no room for new
    /// values: without it, no garbage could ever be compacted.
    pub fn is_full(&self) -> bool {
        self.lacks_victim.load(Relaxed)
            && match self.total_free_count() {
                0 => true,
                1 => self.devices.iter().all(|device| device.room_bytes() == 0),
                _ => false,
            }
    }

    /// Whether clients that write should wait for the disk.
    #[inline]
    pub fn is_behind(&self, now_micros: u64) -> bool {
        (self.are_queues_longer(self.queued_bytes_max / 2, now_micros) || self.free_count(now_micros) == 0)
            && !self.are_all_resting(now_micros)
            && self.refuse(now_micros) == FlashRefusal::Busy
    }

    /// Whether a rewrite that has stalled can go on only if its item is evicted, and may be.
    pub fn must_evict_for_room(&self, now_micros: u64) -> bool {
        self.evicts && self.free_count(now_micros) == 0 && self.writable(now_micros).next().is_some()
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
            if !log.buffers.begin(self.layout.address(open.number, open.filled_bytes), len) {
                return Err(FlashRefusal::Stalled);
            }
        }
        log.buffers.push(value);
        let OpenExtent { number, filled_bytes, value_bytes } =
            log.open[log.device].expect("an extent is open");
        self.extents.hold(number, len as u64);
        let open = OpenExtent { number, filled_bytes: filled_bytes + len, value_bytes: value_bytes + len };
        self.set_open(log, log.device, open);
        if len > self.buffer_bytes {
            // It has a batch to itself, which must count as queued before a second is begun.
            self.end_batch(log, now_micros);
        }
        Ok(self.layout.address(number, filled_bytes))
    }

    fn fits(&self, log: &ExtentLog, device: usize, len: usize) -> bool {
        log.open[device].is_some_and(|open| open.filled_bytes + len <= self.layout.extent_bytes())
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
            self.last_spill_bytes.store(len, Relaxed);
            // Another shard has just taken the last, and now only rewrites are let in.
            if self.free_count(now_micros) == 0 {
                return None;
            }
            for device in 0..self.devices.len() {
                if !self.fits(log, device, len) {
                    self.close_extent(log, device);
                }
            }
        }
        let may_open = || purpose == Purpose::Rewrite || !self.would_crowd_out_rewrites(len, now_micros);
        let (queued, free) = (|n: usize| self.devices[n].queued_bytes(), |n| self.extents.free_count(n));
        // A further extent is opened only if the others are full or behind, and so that all devices fill alike.
        let preference = |&device: &usize| {
            let free_share = ((free(device) as u64) << 32) / self.layout.devices()[device].len() as u64;
            (queued(device) >= self.queued_bytes_max / 2, !self.fits(log, device, len), Reverse(free_share))
        };
        let device = self
            .writable(now_micros)
            .filter(|&device| queued(device) < self.queued_bytes_max || self.devices.len() == 1)
            .filter(|&device| self.fits(log, device, len) || free(device) > 0 && may_open())
            .min_by_key(preference)?;
        if !self.fits(log, device, len) {
            let number = self.extents.open(device)?;
            // With fewer free, less garbage may be worth compacting.
            self.lacks_victim.store(false, Relaxed);
            self.close_extent(log, device);
            self.set_open(log, device, OpenExtent { number, filled_bytes: 0, value_bytes: 0 });
            self.wake_writers();
        }
        log.device = device;
        log.open[device]
    }

    fn set_open(&self, log: &mut ExtentLog, device: usize, open: OpenExtent) {
        self.devices[device].set_room_bytes((self.layout.extent_bytes() - open.filled_bytes).max(1));
        log.open[device] = Some(open);
    }

    /// No batch may be being filled for it.
    fn close_extent(&self, log: &mut ExtentLog, device: usize) {
        let Some(open) = log.open[device].take() else { return };
        self.devices[device].set_room_bytes(0);
        self.extents.close(open.number, open.value_bytes);
        self.release(open.number, PIN);
        self.wake_writers();
    }

    /// Keeps the values from before a flush in extents of their own, so that a stop can erase them.
    fn catch_up_with_flushes(&self, log: &mut ExtentLog, now_micros: u64) {
        let generation = self.generation.load(Relaxed);
        if log.generation != generation {
            self.end_batch(log, now_micros);
            (0..self.devices.len()).for_each(|device| self.close_extent(log, device));
            (log.generation, log.flushed_sequence) = (generation, self.extents.last_sequence());
        }
    }

    /// Whether a value that took the last free extent would leave too little of it to empty the victim.
    fn would_crowd_out_rewrites(&self, len: usize, now_micros: u64) -> bool {
        if self.free_count(now_micros) > 1 {
            return false;
        }
        let Some(victim) = self.current_victim() else {
            // Under -M it is kept until there is one. Otherwise `plan` is about to choose one, unless an
            // extent will be free without that.
            let is_inheriting = self.is_inheriting.load(Relaxed);
            return if is_inheriting { !self.evicts } else { !self.is_any_draining(now_micros) };
        };
        let live_bytes = self.extents.status(victim.extent).live_bytes as usize;
        let to_rewrite = if victim.evicts { live_bytes.min(self.rescue_bytes_max()) } else { live_bytes };
        len + to_rewrite + self.padding_bytes_max() > self.layout.extent_bytes()
    }

    fn padding_bytes_max(&self) -> usize {
        self.layout.extent_bytes() / self.buffer_bytes * 2 * BLOCK_BYTES
    }

    /// Outlasts a holder that is copying a small value.
    fn try_lock(&self) -> Option<MutexGuard<'_, ExtentLog>> {
        (0..64).find_map(|_| self.log.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
    }

    fn end_batch(&self, log: &mut ExtentLog, now_micros: u64) {
        let (device, Some(open)) = (log.device, log.open[log.device]) else { return };
        if let Some(batch) = log.buffers.end(device) {
            self.extents.hold(open.number, PIN);
            self.devices[device].note_queued(batch.capacity(), now_micros);
            let filled_bytes = open.filled_bytes.next_multiple_of(BLOCK_BYTES);
            self.set_open(log, device, OpenExtent { filled_bytes, ..open });
            self.writers.get().inspect(|writers| writers[device].unpark());
        }
    }

    pub(in crate::store) fn hold(&self, extent: u32, references: u64) {
        self.extents.hold(extent, references);
    }

    pub(in crate::store) fn release(&self, extent: u32, references: u64) {
        let is_empty = self.extents.release(extent, references);
        // Under -M, the delete that makes room must be followed by no refusal. Either this sees that
        // `plan` has given up, or `plan` sees this garbage.
        let is_wanted_victim = || {
            fence(SeqCst);
            self.lacks_victim.load(Relaxed) && self.has_enough_garbage(self.extents.status(extent))
        };
        if is_empty || !self.evicts && is_wanted_victim() {
            if !self.evicts {
                self.lacks_victim.store(false, Relaxed);
            }
            self.note_progress();
            self.wake_writers();
        }
    }

    fn has_enough_garbage(&self, extent: ExtentStatus) -> bool {
        let percent = match !self.evicts && self.total_free_count() <= 1 {
            true => GARBAGE_PERCENT_WHEN_FULL,
            false => 100 - u64::from(self.tuning.get(Setting::LivePercentMax)),
        };
        extent.garbage_bytes() >= self.layout.extent_bytes() as u64 * percent / 100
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

    /// Says that a read for a rewrite is overdue. Until it has ended, other devices are reclaimed.
    pub fn note_hung_read(&self, device: usize) {
        self.devices[device].note_hung_read();
        self.wake_writers();
    }

    pub fn note_hung_read_ended(&self, device: usize) {
        self.devices[device].note_hung_read_ended();
        self.wake_writers();
    }

    // For reads

    pub(in crate::store) fn is_awaited(&self, extent: u32) -> bool {
        self.extents.status(extent).live_bytes == 0 && self.total_free_count() <= self.free_extents_wanted()
    }

    fn free_extents_wanted(&self) -> usize {
        (self.layout.extents() / 128).clamp(2, 8)
    }

    /// `None` if the lock is taken. Otherwise whether the value was in a buffer, and so has been handed over.
    pub(in crate::store) fn find_buffered(&self, locator: Locator, take: impl FnOnce(&[u8])) -> Option<bool> {
        let extent = self.layout.extent_of(locator.address);
        if self.layout.offset_in_extent(locator.address) < self.extents.written_bytes(extent) {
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
    pub fn next_write(&self, device: usize) -> Option<(Arc<WriteBatch>, u64)> {
        let batch = self.log.lock().expect(NO_PANIC).buffers.first(device)?;
        let (_, offset) = self.layout.place(batch.address);
        Some((batch, offset))
    }

    /// The values of a batch that failed are lost. Each is found out by its checksum.
    pub fn finish_write(&self, batch: Arc<WriteBatch>, has_failed: bool, now_micros: u64) {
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
        } else {
            self.device_bytes_written.fetch_add(len as u64, Relaxed);
            self.failing_since.store(u64::MAX, Relaxed);
        }
        self.devices[device].note_written(capacity, has_failed, now_micros);
        self.extents.release(extent, PIN);
        self.note_progress();
    }

    /// Chooses a victim if free extents are few. True if the shards must be woken for a new one.
    pub fn plan(&self, now_micros: u64) -> bool {
        let _planning = self.planning.lock().expect(NO_PANIC);
        if self.current_victim().is_some_and(|victim| self.can_reclaim(victim.extent, now_micros)) {
            return false;
        }
        self.victim.store(NO_VICTIM, Release);
        // Only one that is draining counts, since slow clients may keep many from being free.
        let (free, wanted) = (self.free_count(now_micros), self.free_extents_wanted());
        if self.is_inheriting.load(Relaxed)
            || free >= wanted
            || free + 1 == wanted && self.is_any_draining(now_micros)
        {
            self.lacks_victim.store(false, Relaxed);
            return false;
        }
        let room_bytes = self.room_for_rewrites(now_micros);
        let is_worth_compacting =
            |extent: ExtentStatus| self.has_enough_garbage(extent) && extent.live_bytes <= room_bytes as u64;
        let choose = || {
            let is_usable = |extent| self.can_reclaim(extent, now_micros);
            let victim = self.extents.choose_victim(is_usable, is_worth_compacting);
            victim.filter(|victim| self.evicts || !victim.evicts)
        };
        let Some(victim) = choose().or_else(|| {
            // See `release`.
            self.lacks_victim.store(!self.evicts, Relaxed);
            fence(SeqCst);
            choose()
        }) else {
            return false;
        };
        self.lacks_victim.store(false, Relaxed);
        self.rescue_bytes.store(self.rescue_bytes_max().min(room_bytes), Relaxed);
        self.extents_evicted.fetch_add(victim.evicts.into(), Relaxed);
        self.victim.store(victim.to_bits(), Release);
        true
    }

    /// How much of a victim can be written again, now or once the reads under way have ended.
    fn room_for_rewrites(&self, now_micros: u64) -> usize {
        if self.free_count(now_micros) > 0 || self.is_any_draining(now_micros) {
            return self.layout.extent_bytes();
        }
        let room = self.writable(now_micros).map(|device| self.devices[device].room_bytes()).max();
        room.unwrap_or(0).saturating_sub(self.padding_bytes_max())
    }

    // For the start and the stop

    /// `sequences` is what `sequences` returned in an earlier server, or empty. Nothing is reclaimed until
    /// `end_inheritance`.
    pub fn begin(&self, sequences: &[u64]) {
        self.extents.begin(sequences);
        let used = (0..).zip(sequences).filter(|(_, sequence)| **sequence != 0).map(|(extent, _)| extent);
        self.inherited.set(used.collect()).expect("it begins once");
        self.note_progress();
    }

    /// Call it before any stub arrives, since files may have been added or enlarged.
    pub fn renumber(&self, extents: Vec<u32>) {
        self.renumbering.set(extents).expect("it begins once");
    }

    /// Where the value of an earlier server's stub is by the present numbers.
    pub(in crate::store) fn translate(&self, locator: Locator) -> Option<Locator> {
        let extent = *self.renumbering.get()?.get(self.layout.extent_of(locator.address) as usize)?;
        Some(Locator {
            address: self.layout.address(extent, self.layout.offset_in_extent(locator.address)),
            ..locator
        })
    }

    /// Whether a stub of an earlier server may be kept. If so, its bytes are now live.
    pub(in crate::store) fn inherit(&self, locator: Locator) -> bool {
        let end = self.layout.offset_in_extent(locator.address) + locator.len as usize;
        let extent = self.layout.extent_of(locator.address);
        let is_inherited = self.is_inheriting.load(Relaxed)
            && self.inherited.get().is_some_and(|used| used.binary_search(&extent).is_ok());
        let is_good = is_inherited && locator.len > 0 && end <= self.layout.extent_bytes();
        if is_good {
            self.extents.inherit(extent, locator.len, end);
        }
        is_good
    }

    /// Says that no more stubs of an earlier server will come, which frees the extents that none refers to.
    ///
    /// The newest of each device is filled further. Its rest may be all the room that a compaction has.
    pub fn end_inheritance(&self) {
        let log = &mut *self.log.lock().expect(NO_PANIC);
        let mut inherited = self.inherited.get().cloned().unwrap_or_default();
        inherited.retain(|_| self.is_inheriting.load(Relaxed));
        inherited.sort_by_key(|&number| Reverse(self.extents.status(number).sequence));
        // A shorter rest would only make a tier that is full take a round of writes for which it has no room.
        let filled_bytes_max = self.layout.extent_bytes() / 100 * (100 - GARBAGE_PERCENT_WHEN_FULL as usize);
        let mut may_reopen: Vec<_> = log.open.iter().map(Option::is_none).collect();
        for number in inherited {
            let (device, filled_bytes) =
                (self.layout.device_of(number), self.extents.end_inheritance(number));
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
        self.is_inheriting.store(false, Relaxed);
        self.note_progress();
        self.wake_writers();
    }

    /// Queues the batch that is being filled, and takes no more values. No shard may be adding one.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        let log = &mut *self.log.lock().expect(NO_PANIC);
        self.catch_up_with_flushes(log, 0);
        self.end_batch(log, 0);
    }

    pub fn has_queued_writes(&self) -> bool {
        self.devices.iter().any(|device| device.queued_bytes() > 0)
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
        let queued_bytes: usize = self.devices.iter().map(Device::queued_bytes).sum();
        FlashStatus {
            settings: self.tuning.all(),
            extent_bytes: self.layout.extent_bytes() as u64,
            extents: self.extents.statuses().collect(),
            extents_opened,
            extents_evicted: self.extents_evicted.load(Relaxed),
            extents_freed,
            buffer_bytes: self.buffer_bytes as u64,
            queued_batches: queued_bytes.div_ceil(self.buffer_bytes) as u64,
            device_bytes_written: self.device_bytes_written.load(Relaxed),
            write_errors: self.write_errors.load(Relaxed),
            failed_devices: (self.devices.len() - self.writable(now_micros).count()) as u64,
        }
    }
}
