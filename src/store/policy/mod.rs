//! The eviction policy: a segmented LRU with lazy promotion, whose queues size themselves.
//!
//! It holds no items, so that the partitions and the small caches behind `stats mrc` follow the same
//! rules. Ages are in bytes that have been added to the cache, so a pause in traffic changes nothing.
//!
//! ```text
//!  new key --> probation --+--> used late ---> protected ----> judged in the same way
//!                          +--> used early --> second chance -> protected if used again
//!                          +--> unused ------> evicted, and a ghost remembers it
//! ```

mod balance;
mod ghost;

use std::mem;

pub use self::balance::Balance;
use self::balance::{Evidence, Shares};
pub use self::ghost::Ghost;
use self::ghost::TICKS_PER_TURNOVER;
use crate::base::holdings::Queue;

/// An item is new until one part in this many of the cache has been added after it.
const NEW_PART: u64 = 64;
/// No item stands in a queue for longer. It takes two passes to evict one that was in use.
const AGE_MAX_TURNOVERS: f32 = 2.75;

/// When an item was last used since it joined its queue. LRU would keep it for that much longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Never,
    /// While it stood in the younger half of the queue.
    Early,
    Late,
}

impl Use {
    /// From the two lowest bits.
    #[inline]
    pub fn from_bits(bits: u32) -> Self {
        match bits & 3 {
            0 => Self::Never,
            1 => Self::Early,
            _ => Self::Late,
        }
    }
}

/// Where an item stands.
#[derive(Clone, Copy)]
pub struct Position {
    pub queue: Queue,
    pub age: u64,
    /// That of the oldest item in its queue.
    pub queue_age: u64,
}

/// A queue that is not empty.
#[derive(Clone, Copy)]
pub struct QueueState {
    pub bytes: u64,
    pub age: u64,
    /// Its oldest item has had too little time to be used, so another queue should give first.
    pub is_recent: bool,
}

/// The policy's state for one partition.
#[derive(Default)]
pub struct Policy {
    /// The bytes of items that fit. Zero until the cache is full.
    capacity: u64,
    shares: Shares,
    /// All evictions so far, in units of `capacity`.
    turnovers: f64,
    evidence: Evidence,
}

impl Policy {
    /// Call it before evicting.
    pub fn set_capacity(&mut self, bytes: u64) {
        self.capacity = bytes.max(1);
    }

    /// Tells `balance`, which `partitions` have in common, what has happened, and adopts its shares.
    pub fn consult(&mut self, balance: &mut Balance, partitions: usize) {
        self.shares = balance.weigh(mem::take(&mut self.evidence), self.capacity * partitions as u64);
    }

    /// Items that are judged together may differ in age by this much, which leaves the youngest a turnover.
    pub fn batch_span_max(&self) -> u64 {
        ((AGE_MAX_TURNOVERS - 1.0) * self.capacity as f32) as u64
    }

    fn target_bytes(&self, queue: Queue) -> u64 {
        (self.shares.of(queue) * self.capacity as f32) as u64
    }

    /// What an item's mark becomes when it is used. `is_burst` says that it was used a moment ago.
    #[inline(always)]
    pub fn note_use(&mut self, mark: Use, is_burst: bool, position: impl FnOnce() -> Position) -> Use {
        // A queue that is still growing has no halves, so uses are counted instead.
        if mark == Use::Late || self.capacity == 0 {
            return if mark == Use::Never { Use::Early } else { Use::Late };
        }
        let Position { queue, age, queue_age } = position();
        if mark == Use::Never {
            // The reads that follow a write at once say nothing about later ones.
            if is_burst && queue == Queue::Probation && age < self.capacity / NEW_PART {
                return mark;
            }
            self.evidence.first_uses[queue as usize] += 1;
        }
        if queue == Queue::SecondChance || 2 * age >= queue_age { Use::Late } else { Use::Early }
    }

    /// Where an item goes from the end of its queue. `None` is out of the cache.
    #[inline]
    pub fn destination(mark: Use) -> Option<Queue> {
        match mark {
            Use::Never => None,
            Use::Early => Some(Queue::SecondChance),
            Use::Late => Some(Queue::Protected),
        }
    }

    /// The queue whose oldest items are judged next. Probation has whatever the others leave unused.
    #[inline]
    pub fn next_queue(&self, state: impl Fn(Queue) -> Option<QueueState>) -> Option<Queue> {
        let age_max = (AGE_MAX_TURNOVERS * self.capacity as f32) as u64;
        let is_due = |queue| {
            state(queue).is_some_and(|state| match queue {
                Queue::Probation => state.age >= self.capacity / NEW_PART,
                // One whose share is small is meant to be passed quickly.
                _ if state.is_recent && self.shares.of(queue) > 0.125 => false,
                _ => state.bytes > self.target_bytes(queue) || state.age > age_max,
            })
        };
        let order = [Queue::Protected, Queue::SecondChance, Queue::Probation];
        let any = || order.into_iter().find(|&queue| state(queue).is_some());
        order.into_iter().find(|&queue| is_due(queue)).or_else(any)
    }

    /// Returns the ghost of an item that was evicted.
    #[inline]
    pub fn note_eviction(&mut self, queue: Queue, bytes: u32) -> Ghost {
        self.evidence.evicted_bytes[queue as usize] += u64::from(bytes);
        self.turnovers += f64::from(bytes) / self.capacity as f64;
        Ghost::new(queue, self.tick())
    }

    #[inline]
    fn tick(&self) -> u64 {
        (self.turnovers * f64::from(TICKS_PER_TURNOVER)) as u64
    }

    /// A read has missed a key that has a ghost. Only the first such read of a ghost counts.
    pub fn note_ghost_hit(&mut self, ghost: &mut Ghost) -> bool {
        let Some(turnovers) = ghost.turnovers(self.tick()).filter(|_| ghost.count_once()) else {
            return false;
        };
        self.evidence.add_ghost_hit(ghost.queue(), turnovers, &self.shares);
        true
    }

    /// The queue for an item whose key has none. `age` gives that of the oldest item of a queue.
    #[inline]
    pub fn admit(&mut self, ghost: Option<Ghost>, bytes: u32, age: impl Fn(Queue) -> Option<u64>) -> Queue {
        self.evidence.added_items += 1;
        self.evidence.added_bytes += u64::from(bytes);
        let Some((turnovers, ghost)) = ghost.and_then(|ghost| ghost.turnovers(self.tick()).zip(Some(ghost)))
        else {
            return Queue::Probation;
        };
        // As in LIRS, a key is protected if it came back sooner than the protected ones have to.
        let is_soon = turnovers < 1.0
            && (turnovers * self.capacity as f32) as u64 <= age(Queue::Protected).unwrap_or(u64::MAX);
        let queue =
            if is_soon && ghost.queue() != Queue::Protected { Queue::Protected } else { Queue::SecondChance };
        // A refill may be passed quickly, but any other write stays as long as that of a new key.
        let is_brief = queue == Queue::SecondChance
            && !ghost.was_read()
            && age(queue).zip(age(Queue::Probation)).is_some_and(|(second, first)| second < first);
        if !is_brief && 2 * u64::from(bytes) <= self.target_bytes(queue) { queue } else { Queue::Probation }
    }
}
