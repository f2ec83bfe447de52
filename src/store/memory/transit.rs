//! Counts the memory that unfinished transfers hold, and the transfers that wait for more.
//!
//! Relaxed accesses suffice: each decision is a single read-modify-write, or tolerates lag.

use crossbeam_utils::CachePadded;

use crate::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// Lets one transfer grow beyond the share. Without that, half-finished ones could fill the share and
/// all wait for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    /// For any transfer, so that none starves.
    Any,
    /// For a client that has been answered before, so that it need not wait for a crowd of strangers.
    Known,
}

#[derive(Default)]
pub struct Transit {
    held: AtomicUsize,
    /// Values that have left the cache while a reply still refers to them.
    orphaned: AtomicUsize,
    /// The part of both that is values read from flash.
    from_flash: AtomicUsize,
    waiting: AtomicUsize,
    permits: [AtomicBool; 2],
    /// By shard, a few bytes more. No decision takes them into account, so no other shard reads them.
    own: Box<[CachePadded<AtomicUsize>]>,
}

impl Transit {
    pub fn new(shards: usize) -> Self {
        Self { own: (0..shards).map(|_| CachePadded::default()).collect(), ..Self::default() }
    }

    /// Counts `bytes` as a shard's own, if those then stay within `limit`.
    pub fn try_take_own(&self, shard: usize, bytes: usize, limit: usize) -> bool {
        let take = |own| Some(own + bytes).filter(|&sum| sum <= limit);
        self.own.get(shard).is_some_and(|own| own.fetch_update(Relaxed, Relaxed, take).is_ok())
    }

    pub fn give_back_own(&self, shard: usize, bytes: usize) {
        self.own[shard].fetch_sub(bytes, Relaxed);
    }

    /// With the shards' own.
    pub fn all_bytes(&self) -> usize {
        self.bytes() + self.own.iter().map(|own| own.load(Relaxed)).sum::<usize>()
    }

    pub fn bytes(&self) -> usize {
        self.held.load(Relaxed) + self.orphaned()
    }

    pub fn orphaned(&self) -> usize {
        self.orphaned.load(Relaxed)
    }

    /// Takes `bytes` only if all transfers together then stay within `limit`.
    pub fn try_take(&self, bytes: usize, limit: usize) -> bool {
        let orphaned = self.orphaned();
        let take = |held| (held + orphaned + bytes <= limit).then_some(held + bytes);
        self.held.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    pub fn take(&self, bytes: usize) {
        self.held.fetch_add(bytes, Relaxed);
    }

    pub fn give_back(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
    }

    pub fn try_take_permit(&self, permit: Permit) -> bool {
        !self.permits[permit as usize].swap(true, Relaxed)
    }

    pub fn give_back_permit(&self, permit: Permit) {
        self.permits[permit as usize].store(false, Relaxed);
    }

    pub fn add_orphan(&self, bytes: usize) {
        self.orphaned.fetch_add(bytes, Relaxed);
    }

    pub fn remove_orphan(&self, bytes: usize) {
        self.orphaned.fetch_sub(bytes, Relaxed);
    }

    pub fn flash_bytes(&self) -> usize {
        self.from_flash.load(Relaxed)
    }

    pub fn add_flash(&self, bytes: usize) {
        self.from_flash.fetch_add(bytes, Relaxed);
    }

    pub fn remove_flash(&self, bytes: usize) {
        self.from_flash.fetch_sub(bytes, Relaxed);
    }

    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn start_waiting(&self) {
        self.waiting.fetch_add(1, Relaxed);
    }

    pub fn stop_waiting(&self) {
        self.waiting.fetch_sub(1, Relaxed);
    }
}
