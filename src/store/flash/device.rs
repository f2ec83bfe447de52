//! How one flash file is doing. The figures only steer decisions, so they are relaxed.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// A device that has not ended a write, or a read for a rewrite, in this time is passed over. That is soon
/// enough for the others to make room before writers give up waiting.
pub const HUNG_MICROS: u64 = 400_000;
/// How long a device is left alone after a write to it has failed.
const REST_MICROS: u64 = 10_000_000;

#[derive(Default)]
pub struct Device {
    queued_bytes: AtomicUsize,
    /// When a write last ended, or the first of those that are queued began.
    progress_micros: AtomicU64,
    resting_until: AtomicU64,
    hung_reads: AtomicUsize,
    /// What its open extent can still take, or zero if it has none.
    room_bytes: AtomicUsize,
}

impl Device {
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes.load(Relaxed)
    }

    pub fn note_queued(&self, bytes: usize, now_micros: u64) {
        if self.queued_bytes() == 0 {
            self.progress_micros.store(now_micros, Relaxed);
        }
        self.queued_bytes.fetch_add(bytes, Relaxed);
    }

    pub fn note_written(&self, bytes: usize, has_failed: bool, now_micros: u64) {
        if has_failed {
            self.resting_until.store(now_micros + REST_MICROS, Relaxed);
        }
        self.progress_micros.store(now_micros, Relaxed);
        self.queued_bytes.fetch_sub(bytes, Relaxed);
    }

    pub fn is_resting(&self, now_micros: u64) -> bool {
        now_micros < self.resting_until.load(Relaxed)
    }

    pub fn has_hung_write(&self, now_micros: u64) -> bool {
        self.queued_bytes() > 0 && now_micros >= self.progress_micros.load(Relaxed) + HUNG_MICROS
    }

    pub fn has_hung_reads(&self) -> bool {
        self.hung_reads.load(Relaxed) > 0
    }

    pub fn note_hung_read(&self) {
        self.hung_reads.fetch_add(1, Relaxed);
    }

    pub fn note_hung_read_ended(&self) {
        self.hung_reads.fetch_sub(1, Relaxed);
    }

    pub fn room_bytes(&self) -> usize {
        self.room_bytes.load(Relaxed)
    }

    pub fn set_room_bytes(&self, bytes: usize) {
        self.room_bytes.store(bytes, Relaxed);
    }
}
