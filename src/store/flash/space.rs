//! The room on flash: whether a value can be taken now, and which extent is emptied to make more.
//!
//! Nothing here takes the lock of the write log. Figures that only steer decisions are relaxed.

use std::cmp::Reverse;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};

use super::devices::Devices;
use super::extents::{Extents, Victim};
use super::layout::{BLOCK_BYTES, Layout};
use super::locator::Locator;
use super::tuning::Tuning;
use crate::base::flash::{ExtentStatus, Setting, Settings};

const BUFFER_BYTES: usize = 1 << 20;
/// The buffers that may wait, divided among the devices. With half of them, writers are slowed.
const QUEUED_BUFFERS_MAX: usize = 8;
const QUEUED_BUFFERS_EACH_MIN: usize = 2;
/// After this long without a write or a freed extent, items are evicted rather than kept waiting.
const STALL_MICROS: u64 = 1_000_000;
/// Under `-M`, an extent with this much garbage is compacted before a write is refused.
pub const GARBAGE_PERCENT_WHEN_FULL: u64 = 5;
const NOT_BLOCKED: u64 = u64::MAX;
const NO_VICTIM: u64 = u64::MAX;
pub const NO_PANIC: &str = "a panic aborts the process";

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

impl FlashRefusal {
    /// Whether the tier will take the value soon.
    pub fn is_brief(self) -> bool {
        self == Self::Busy
    }
}

pub struct Space {
    layout: Layout,
    pub tuning: Tuning,
    pub devices: Devices,
    pub(super) extents: Extents,
    evicts: bool,
    /// For each device.
    queued_bytes_max: usize,
    /// When a value was first refused since the last sign of progress.
    blocked_since: AtomicU64,
    /// The length of the last new value that needed a new batch. If it was refused, it will be offered again.
    last_spill_bytes: AtomicUsize,
    victim: AtomicU64,
    /// Makes one thread choose at a time.
    planning: Mutex<()>,
    /// What may still be rewritten of a victim that is being evicted.
    rescue_bytes: AtomicUsize,
    /// Under `-M`, free extents are few and no extent is worth compacting.
    lacks_victim: AtomicBool,
    /// The stubs of an earlier server are still arriving.
    is_inheriting: AtomicBool,
    /// A victim may be all of values that tenants keep, so spills leave two extents for rewriting it.
    keeps_whole_victims: AtomicBool,
    extents_evicted: AtomicU64,
}

impl Space {
    pub(super) fn new(layout: Layout, settings: Settings, evicts: bool) -> Self {
        let (devices, buffer_bytes) = (layout.devices().len(), BUFFER_BYTES.min(layout.extent_bytes()));
        let (last_spill_bytes, planning, rescue_bytes, lacks_victim, extents_evicted) = Default::default();
        Self {
            tuning: Tuning::new(settings),
            devices: Devices::new(devices),
            extents: Extents::new(&layout),
            evicts,
            queued_bytes_max: (QUEUED_BUFFERS_MAX / devices).max(QUEUED_BUFFERS_EACH_MIN) * buffer_bytes,
            blocked_since: NOT_BLOCKED.into(),
            victim: NO_VICTIM.into(),
            is_inheriting: true.into(),
            keeps_whole_victims: false.into(),
            layout,
            last_spill_bytes,
            planning,
            rescue_bytes,
            lacks_victim,
            extents_evicted,
        }
    }

    /// Call it before any value is stored. A tiny tier cannot spare the room.
    pub fn share_among_tenants(&self) {
        self.keeps_whole_victims.store(self.evicts && self.layout.extents() >= 16, Relaxed);
    }

    pub(super) fn buffer_bytes(&self) -> usize {
        BUFFER_BYTES.min(self.layout.extent_bytes())
    }

    pub(super) fn is_inheriting(&self) -> bool {
        self.is_inheriting.load(Relaxed)
    }

    pub(super) fn start_reclaiming(&self) {
        self.is_inheriting.store(false, Relaxed);
        self.note_progress();
        self.devices.wake_writers();
    }

    pub(super) fn extents_evicted(&self) -> u64 {
        self.extents_evicted.load(Relaxed)
    }

    fn can_reclaim(&self, extent: u32, now_micros: u64) -> bool {
        self.devices.can_reclaim(self.layout.device_of(extent), now_micros)
    }

    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// False under `-M`.
    pub fn evicts(&self) -> bool {
        self.evicts
    }

    fn are_queues_longer(&self, bytes: usize, now_micros: u64) -> bool {
        self.devices.writable(now_micros).all(|device| self.devices.queued_bytes(device) >= bytes)
    }

    /// The free extents of the devices that take writes.
    fn free_count(&self, now_micros: u64) -> usize {
        self.devices.writable(now_micros).map(|device| self.extents.free_count(device)).sum()
    }

    fn total_free_count(&self) -> usize {
        self.devices.numbers().map(|device| self.extents.free_count(device)).sum()
    }

    fn is_any_draining(&self, now_micros: u64) -> bool {
        self.extents.is_any_draining(|extent| self.can_reclaim(extent, now_micros))
    }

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

    /// Whether `append` would probably take a value now.
    pub fn readiness(&self, purpose: Purpose, now_micros: u64) -> Result<(), FlashRefusal> {
        if self.devices.are_all_resting(now_micros) {
            Err(if self.devices.have_failed(now_micros) {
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
        let is_any_open =
            || self.devices.writable(now_micros).any(|device| self.devices.room_bytes(device) > 0);
        let may_open = || !self.would_crowd_out_rewrites(self.last_spill_bytes.load(Relaxed), now_micros);
        self.free_count(now_micros) > 0 && !self.is_full() && (is_any_open() || may_open())
    }

    pub(super) fn refuse(&self, now_micros: u64) -> FlashRefusal {
        if self.blocked_since.fetch_min(now_micros, Relaxed) == NOT_BLOCKED {
            self.devices.wake_writers();
        }
        let is_stalled = now_micros.saturating_sub(self.blocked_since.load(Relaxed)) > STALL_MICROS;
        if is_stalled || self.is_full() { FlashRefusal::Stalled } else { FlashRefusal::Busy }
    }

    /// Whether it has no room and, under `-M`, may not make any. The last free extent is no room for new
    /// values: without it, no garbage could ever be compacted.
    pub fn is_full(&self) -> bool {
        self.lacks_victim.load(Relaxed)
            && match self.total_free_count() {
                0 => true,
                1 => self.devices.numbers().all(|device| self.devices.room_bytes(device) == 0),
                _ => false,
            }
    }

    /// Whether clients that write should wait for the disk.
    #[inline]
    pub fn is_behind(&self, now_micros: u64) -> bool {
        (self.are_queues_longer(self.queued_bytes_max / 2, now_micros) || self.free_count(now_micros) == 0)
            && !self.devices.are_all_resting(now_micros)
            && self.refuse(now_micros) == FlashRefusal::Busy
    }

    /// Whether a rewrite that has stalled can go on only if its item is evicted, and may be.
    pub fn must_evict_for_room(&self, now_micros: u64) -> bool {
        self.evicts && self.free_count(now_micros) == 0 && self.devices.writable(now_micros).next().is_some()
    }

    /// Call it before `choose_device` for a new value. False if another shard has just taken the last free
    /// extent, so that only rewrites are let in.
    pub(super) fn admits_spill(&self, len: usize, now_micros: u64) -> bool {
        self.last_spill_bytes.store(len, Relaxed);
        self.free_count(now_micros) > 0
    }

    /// The device for the next batch. `fits` says whether the value fits a device's open extent.
    pub(super) fn choose_device(
        &self,
        (len, purpose): (usize, Purpose),
        fits: impl Fn(usize) -> bool,
        now_micros: u64,
    ) -> Option<usize> {
        let may_open = || purpose == Purpose::Rewrite || !self.would_crowd_out_rewrites(len, now_micros);
        let (queued, free) = (|n: usize| self.devices.queued_bytes(n), |n| self.extents.free_count(n));
        // A further extent is opened only if the others are full or behind, and so that all devices fill alike.
        let preference = |&device: &usize| {
            let free_share = ((free(device) as u64) << 32) / self.layout.devices()[device].len() as u64;
            (queued(device) >= self.queued_bytes_max / 2, !fits(device), Reverse(free_share))
        };
        self.devices
            .writable(now_micros)
            .filter(|&device| queued(device) < self.queued_bytes_max || self.devices.numbers().len() == 1)
            .filter(|&device| fits(device) || free(device) > 0 && may_open())
            .min_by_key(preference)
    }

    /// Takes a free extent, with a pin.
    pub(super) fn open_extent(&self, device: usize) -> Option<u32> {
        // With fewer free, less garbage may be worth compacting.
        self.extents.open(device).inspect(|_| self.lacks_victim.store(false, Relaxed))
    }

    /// Whether a value that took the last free extent would leave too little of it to empty the victim.
    fn would_crowd_out_rewrites(&self, len: usize, now_micros: u64) -> bool {
        if self.keeps_whole_victims.load(Relaxed) && !self.is_inheriting() {
            return self.free_count(now_micros) <= 2;
        } else if self.free_count(now_micros) > 1 {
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
        self.layout.extent_bytes() / self.buffer_bytes() * 2 * BLOCK_BYTES
    }

    pub(super) fn note_progress(&self) {
        self.blocked_since.store(NOT_BLOCKED, Relaxed);
    }

    pub(super) fn release(&self, extent: u32, references: u64) {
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
            self.devices.wake_writers();
        }
    }

    fn has_enough_garbage(&self, extent: ExtentStatus) -> bool {
        let percent = match !self.evicts && self.total_free_count() <= 1 {
            true => GARBAGE_PERCENT_WHEN_FULL,
            false => 100 - u64::from(self.tuning.get(Setting::LivePercentMax)),
        };
        extent.garbage_bytes() >= self.layout.extent_bytes() as u64 * percent / 100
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

    pub(super) fn is_awaited(&self, extent: u32) -> bool {
        self.extents.status(extent).live_bytes == 0 && self.total_free_count() <= self.free_extents_wanted()
    }

    fn free_extents_wanted(&self) -> usize {
        (self.layout.extents() / 128).clamp(2, 8) + 2 * usize::from(self.keeps_whole_victims.load(Relaxed))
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
        let room = self.devices.writable(now_micros).map(|device| self.devices.room_bytes(device)).max();
        room.unwrap_or(0).saturating_sub(self.padding_bytes_max())
    }
}
