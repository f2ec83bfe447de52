//! Whether compression is about to free memory, so that a transfer can wait for that rather than evict.
//!
//! It only steers decisions that tolerate lag, so all accesses are relaxed.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

const NOTHING_TO_DO: u64 = u64::MAX;

pub struct CompressionBacklog {
    /// One more than the number of trainings that have ended. After each, items may need another look.
    epoch: AtomicU64,
    trainings: AtomicUsize,
    expects_excess: AtomicBool,
    /// By partition, the epoch in which it has done all that it could, or zero.
    caught_up: Box<[CachePadded<AtomicU64>]>,
}

impl CompressionBacklog {
    pub(super) fn new(partitions: usize) -> Self {
        let caught_up = (0..partitions).map(|_| CachePadded::new(NOTHING_TO_DO.into())).collect();
        Self { epoch: 1.into(), trainings: 0.into(), expects_excess: false.into(), caught_up }
    }

    pub fn is_empty(&self) -> bool {
        !self.is_training() && self.caught_up.iter().all(|epoch| epoch.load(Relaxed) >= self.epoch())
    }

    /// Says whether more is arriving than fits plain, so that compression need not wait for memory to be short.
    pub fn expect_excess(&self, is_expected: bool) {
        self.expects_excess.store(is_expected, Relaxed);
    }

    pub fn expects_excess(&self) -> bool {
        self.expects_excess.load(Relaxed)
    }

    pub fn is_training(&self) -> bool {
        self.trainings.load(Relaxed) > 0
    }

    pub(in crate::store) fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    pub(in crate::store) fn start_training(&self) {
        self.trainings.fetch_add(1, Relaxed);
    }

    pub(in crate::store) fn end_training(&self) {
        self.epoch.fetch_add(1, Relaxed);
        self.trainings.fetch_sub(1, Relaxed);
    }

    /// `None` if memory is not short.
    pub(in crate::store) fn publish(&self, partition: usize, epoch: Option<u64>) {
        self.caught_up[partition].store(epoch.unwrap_or(NOTHING_TO_DO), Relaxed);
    }
}
