//! How the flash files are doing, and their writers. The figures only steer decisions, so they are relaxed.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::thread::Thread;

/// A device that has not ended a write, or a read for a rewrite, in this time is passed over. That is soon
/// enough for the others to make room before writers give up waiting.
pub const HUNG_MICROS: u64 = 400_000;
/// How long a device is left alone after a write to it has failed.
const REST_MICROS: u64 = 10_000_000;
/// When no write has succeeded for this long, stubs are no longer worth their RAM.
const FAILED_MICROS: u64 = 60_000_000;

#[derive(Default)]
struct Device {
    queued_bytes: AtomicUsize,
    /// When a write last ended, or the first of those that are queued began.
    progress_micros: AtomicU64,
    resting_until: AtomicU64,
    hung_reads: AtomicUsize,
    /// What its open extent can still take, or zero if it has none.
    room_bytes: AtomicUsize,
}

#[derive(Default)]
pub struct Devices {
    each: Box<[Device]>,
    is_closed: AtomicBool,
    /// When a write first failed since the last that succeeded.
    failing_since: AtomicU64,
    writers: OnceLock<Vec<Thread>>,
}

impl Devices {
    pub fn new(count: usize) -> Self {
        let each = (0..count).map(|_| Device::default()).collect();
        Self { each, failing_since: u64::MAX.into(), ..Self::default() }
    }

    pub fn numbers(&self) -> std::ops::Range<usize> {
        0..self.each.len()
    }

    /// One thread for each device, which is unparked when there is something for it to do.
    pub fn set_writers(&self, writers: Vec<Thread>) {
        self.writers.set(writers).expect("the writers start once");
        self.wake_writers();
    }

    pub(super) fn wake_writers(&self) {
        self.writers.get().into_iter().flatten().for_each(Thread::unpark);
    }

    pub(super) fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    pub(super) fn queued_bytes(&self, device: usize) -> usize {
        self.each[device].queued_bytes.load(Relaxed)
    }

    pub fn has_queued_writes(&self) -> bool {
        self.numbers().any(|device| self.queued_bytes(device) > 0)
    }

    pub(super) fn note_queued(&self, device: usize, bytes: usize, now_micros: u64) {
        if self.queued_bytes(device) == 0 {
            self.each[device].progress_micros.store(now_micros, Relaxed);
        }
        self.each[device].queued_bytes.fetch_add(bytes, Relaxed);
        self.writers.get().inspect(|writers| writers[device].unpark());
    }

    pub(super) fn note_written(&self, device: usize, bytes: usize, has_failed: bool, now_micros: u64) {
        if has_failed {
            self.failing_since.fetch_min(now_micros, Relaxed);
            self.each[device].resting_until.store(now_micros + REST_MICROS, Relaxed);
        } else {
            self.failing_since.store(u64::MAX, Relaxed);
        }
        self.each[device].progress_micros.store(now_micros, Relaxed);
        self.each[device].queued_bytes.fetch_sub(bytes, Relaxed);
    }

    /// Says that a read for a rewrite is overdue, or has ended after all. Meanwhile other devices are reclaimed.
    pub fn note_hung_read(&self, device: usize, has_ended: bool) {
        self.each[device].hung_reads.fetch_add(if has_ended { usize::MAX } else { 1 }, Relaxed);
        self.wake_writers();
    }

    pub(super) fn room_bytes(&self, device: usize) -> usize {
        self.each[device].room_bytes.load(Relaxed)
    }

    pub(super) fn set_room_bytes(&self, device: usize, bytes: usize) {
        self.each[device].room_bytes.store(bytes, Relaxed);
    }

    fn is_resting(&self, device: usize, now_micros: u64) -> bool {
        self.is_closed.load(Relaxed) || now_micros < self.each[device].resting_until.load(Relaxed)
    }

    pub(super) fn are_all_resting(&self, now_micros: u64) -> bool {
        self.numbers().all(|device| self.is_resting(device, now_micros))
    }

    pub(super) fn have_failed(&self, now_micros: u64) -> bool {
        self.is_closed.load(Relaxed)
            || now_micros.saturating_sub(self.failing_since.load(Relaxed)) > FAILED_MICROS
    }

    /// One that hangs is passed over only if there are others.
    fn takes_writes(&self, device: usize, now_micros: u64) -> bool {
        let is_overdue = || now_micros >= self.each[device].progress_micros.load(Relaxed) + HUNG_MICROS;
        !(self.each.len() > 1 && self.queued_bytes(device) > 0 && is_overdue()
            || self.is_resting(device, now_micros))
    }

    pub(super) fn writable(&self, now_micros: u64) -> impl Iterator<Item = usize> {
        self.numbers().filter(move |&device| self.takes_writes(device, now_micros))
    }

    pub(super) fn can_reclaim(&self, device: usize, now_micros: u64) -> bool {
        (self.each.len() == 1 || self.each[device].hung_reads.load(Relaxed) == 0)
            && self.takes_writes(device, now_micros)
    }
}
