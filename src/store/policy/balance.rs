//! Moves memory to the queue in which it would save the most misses.
//!
//! As in ARC, a read that misses on a ghost grows the queue that evicted it. Its weight is inverse to
//! the memory that the queue lacked, so the shares settle where a byte earns the same in each, and yet
//! many misses far behind the end of a queue are not overlooked.

use crate::base::holdings::Queue;

const SHARE_MIN: [f32; 3] = [1.0 / 32.0, 1.0 / 64.0, 1.0 / 64.0];

/// A ghost that lacked at most this part of the cache has the full weight.
const NEAR: f32 = 1.0 / 32.0;
/// The full weight, in items. A protected item that is kept tends to be hit more than once.
const STEP_ITEMS: [f32; 3] = [4.0, 4.0, 6.0];
/// A cache of fewer items takes the steps of one with this many, lest single misses throw it about.
const ITEMS_MIN: f32 = 128.0;
/// Steps grow up to this many times when a queue misses more than the others hit.
const BOOST_MAX: f32 = 16.0;
/// Past evidence fades by a factor of e in this many turnovers.
const MEMORY_TURNOVERS: f32 = 0.5;

/// When only probation has been of use for this many turnovers, it grows without waiting for misses.
const IDLE_TURNOVERS: f32 = 0.25;
/// The other queues count as of no use while they see less than one in this many evictions.
const IDLE_EVICTIONS_PER_USE: f32 = 100.0;
/// It leaves the rest, which is as much as memcached protects from a scan.
pub const IDLE_SHARE_MAX: f32 = 0.6;

/// A flood that one partition reports holds for all during this many turnovers.
const FLOOD_TURNOVERS: f32 = 0.25;

/// By queue.
#[derive(Clone, Copy)]
pub struct Shares {
    of_memory: [f32; 3],
    of_evictions: [f32; 3],
}

impl Default for Shares {
    fn default() -> Self {
        Self { of_memory: [2.0 / 16.0, 1.0 / 16.0, 13.0 / 16.0], of_evictions: [1.0 / 3.0; 3] }
    }
}

impl Shares {
    #[inline]
    pub fn of(&self, queue: Queue) -> f32 {
        self.of_memory[queue as usize]
    }

    /// The other queues give in proportion to what they can spare.
    fn grow(&mut self, queue: usize, amount: f32) {
        let spare =
            |other: usize| if other == queue { 0.0 } else { self.of_memory[other] - SHARE_MIN[other] };
        let spares = [0, 1, 2].map(spare);
        let total: f32 = spares.iter().sum();
        if total > 0.0 {
            let amount = amount.min(total);
            self.of_memory.iter_mut().zip(spares).for_each(|(share, spare)| *share -= amount * spare / total);
            self.of_memory[queue] = 0.0;
            self.of_memory[queue] = 1.0 - self.of_memory.iter().sum::<f32>();
        }
    }
}

/// What has happened in a partition since it last consulted the balance. Arrays are by queue.
#[derive(Default)]
pub struct Evidence {
    pub added_items: u64,
    pub added_bytes: u64,
    pub evicted_bytes: [u64; 3],
    /// Uses of items that would otherwise have been evicted at the end of their queue.
    pub first_uses: [u64; 3],
    /// Nobody has looked for the new values, before or after they were stored.
    pub is_unwanted: bool,
    /// They belong to a flood that other partitions may not notice.
    pub reports_flood: bool,
    ghost_hits: [f32; 3],
    ghost_weights: [f32; 3],
}

impl Evidence {
    pub fn add_ghost_hit(&mut self, queue: Queue, turnovers: f32, shares: &Shares) {
        let lacked = (turnovers * shares.of_evictions[queue as usize]).max(NEAR);
        // No share would have kept an item that lacked more than the other queues have.
        if lacked <= (1.0 - shares.of(queue)).max(NEAR) {
            self.ghost_hits[queue as usize] += 1.0;
            self.ghost_weights[queue as usize] += NEAR / lacked;
        }
    }
}

/// The shares of the queues, and fading sums of the evidence for them.
#[derive(Default)]
pub struct Balance {
    shares: Shares,
    added_items: f32,
    added_bytes: f32,
    evicted_bytes: [f32; 3],
    first_uses: [f32; 3],
    ghost_hits: [f32; 3],
    idle_turnovers: f32,
    flood_turnovers: f32,
}

impl Balance {
    pub(super) fn has_flood(&self) -> bool {
        self.flood_turnovers > 0.0
    }

    pub(super) fn weigh(&mut self, new: Evidence, capacity: u64) -> Shares {
        let turnovers = new.evicted_bytes.iter().sum::<u64>() as f32 / capacity as f32;
        self.remember(&new, 1.0 / (1.0 + turnovers / MEMORY_TURNOVERS));
        self.flood_turnovers =
            if new.reports_flood { FLOOD_TURNOVERS } else { (self.flood_turnovers - turnovers).max(0.0) };

        let item_share = (self.added_bytes / self.added_items / capacity as f32).min(1.0 / ITEMS_MIN);
        let earned = |queue: usize| self.first_uses[queue] + self.ghost_hits[queue];
        for queue in (0..3).filter(|&queue| new.ghost_weights[queue] > 0.0) {
            // Two more, so that a few stray misses are no proof.
            let elsewhere = earned((queue + 1) % 3) + earned((queue + 2) % 3) + 2.0;
            let boost = (self.ghost_hits[queue] / elsewhere).clamp(1.0, BOOST_MAX);
            self.shares.grow(queue, new.ghost_weights[queue] * STEP_ITEMS[queue] * item_share * boost);
        }

        let uses: f32 = (1..3).map(|queue| new.first_uses[queue] as f32 + new.ghost_hits[queue]).sum();
        self.idle_turnovers = self.idle_turnovers.min(IDLE_TURNOVERS) + turnovers;
        self.idle_turnovers = (self.idle_turnovers - uses * IDLE_EVICTIONS_PER_USE * item_share).max(0.0);
        if !new.is_unwanted
            && self.idle_turnovers > IDLE_TURNOVERS
            && self.shares.of(Queue::Probation) < IDLE_SHARE_MAX
        {
            self.shares.grow(Queue::Probation as usize, turnovers);
        }
        self.shares
    }

    fn remember(&mut self, new: &Evidence, fade: f32) {
        let add = |sum: &mut f32, amount: f32| *sum = *sum * fade + amount;
        add(&mut self.added_items, new.added_items as f32);
        add(&mut self.added_bytes, new.added_bytes as f32);
        for queue in 0..3 {
            add(&mut self.evicted_bytes[queue], new.evicted_bytes[queue] as f32);
            add(&mut self.first_uses[queue], new.first_uses[queue] as f32);
            add(&mut self.ghost_hits[queue], new.ghost_hits[queue]);
        }
        let evicted: f32 = self.evicted_bytes.iter().sum();
        if evicted > 0.0 {
            self.shares.of_evictions = self.evicted_bytes.map(|bytes| bytes / evicted);
        }
    }
}
