//! Bounds the memory that transfers hold: unfinished uploads, long lines, and values that have left
//! the cache while a reply still refers to them.
//!
//! Relaxed accesses suffice: each decision is a single read-modify-write, or tolerates lag.

use crate::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

/// How long a transfer may stand still while others wait. Several TCP retransmissions fit in it.
const PATIENCE_MICROS: u64 = 1_000_000;
/// The same in a crowd, where a second for each would keep the last one waiting for minutes.
const PATIENCE_IN_A_CROWD_MICROS: u64 = 150_000;
const CROWD: usize = 64;
const CROWD_REMEMBERED_MICROS: u64 = 10_000_000;

#[derive(Default)]
pub struct Transit {
    admitted: AtomicUsize,
    orphaned: AtomicUsize,
    waiting: AtomicUsize,
    crowded_until: AtomicU64,
    /// Shards that have transfers waiting stand in line. Otherwise the one that frees some of the
    /// share would always be the first to take it again.
    tickets_issued: AtomicU64,
    ticket_served: AtomicU64,
}

impl Transit {
    pub fn bytes(&self) -> usize {
        self.admitted.load(Relaxed) + self.orphaned.load(Relaxed)
    }

    /// Admits a transfer if it fits in `share`, or if it would be the only one.
    pub fn try_admit(&self, bytes: usize, share: usize) -> bool {
        let orphaned = self.orphaned.load(Relaxed);
        let admit = |held| (held == 0 || held + orphaned + bytes <= share).then_some(held + bytes);
        self.admitted.fetch_update(Relaxed, Relaxed, admit).is_ok()
    }

    pub fn leave(&self, bytes: usize) {
        self.admitted.fetch_sub(bytes, Relaxed);
    }

    pub fn add_orphan(&self, bytes: usize) {
        self.orphaned.fetch_add(bytes, Relaxed);
    }

    pub fn remove_orphan(&self, bytes: usize) {
        self.orphaned.fetch_sub(bytes, Relaxed);
    }

    pub fn start_waiting(&self, now_micros: u64) {
        if self.waiting.fetch_add(1, Relaxed) >= CROWD {
            self.crowded_until.fetch_max(now_micros + CROWD_REMEMBERED_MICROS, Relaxed);
        }
    }

    pub fn stop_waiting(&self) {
        self.waiting.fetch_sub(1, Relaxed);
    }

    pub fn take_ticket(&self) -> u64 {
        self.tickets_issued.fetch_add(1, Relaxed)
    }

    pub fn serves(&self, ticket: u64) -> bool {
        self.ticket_served.load(Relaxed) == ticket
    }

    pub fn serve_next(&self) {
        self.ticket_served.fetch_add(1, Relaxed);
    }

    /// How long an admitted transfer may stall before it is dropped; `None` while nobody waits.
    pub fn patience_micros(&self, now_micros: u64) -> Option<u64> {
        let crowded = now_micros < self.crowded_until.load(Relaxed);
        (self.waiting.load(Relaxed) > 0).then_some(if crowded {
            PATIENCE_IN_A_CROWD_MICROS
        } else {
            PATIENCE_MICROS
        })
    }

    /// The same for a reader whose replies hold values that have left the cache.
    pub fn patience_with_orphans_micros(&self, now_micros: u64, share: usize) -> Option<u64> {
        match self.orphaned.load(Relaxed) {
            0 => None,
            orphaned if orphaned > share => Some(PATIENCE_IN_A_CROWD_MICROS),
            _ => self.patience_micros(now_micros),
        }
    }
}
