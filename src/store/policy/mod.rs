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
//!
//! During a [`flood`] of values that nobody reads, what has been read is protected instead.

mod balance;
mod flood;
mod ghost;

use std::mem;

pub use self::balance::Balance;
use self::balance::{Evidence, IDLE_SHARE_MAX, Shares};
use self::flood::Flood;
pub use self::ghost::Ghost;
use self::ghost::TICKS_PER_TURNOVER;
use crate::base::holdings::Queue;

/// An item is new until one part in this many of the cache has been added after it.
const NEW_PART: u64 = 64;
/// No item stands in a queue for longer. It takes two passes to evict one that was in use.
const AGE_MAX_TURNOVERS: f32 = 2.75;
/// The most of the cache that a flood can claim, unless it consists of refills.
const FLOOD_SHARE_MAX: f32 = 0.125;
/// A key that nobody refills misses again and again. So many of those misses count for each ghost that
/// is hit, and so many can be saved up, lest one hot key decide the shares.
const REPEATS_PER_GHOST: u32 = 4;
const REPEATS_MAX: u32 = 256;

/// When an item was last used since it joined its queue. LRU would keep it for that much longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Never,
    /// While it stood in the younger half of the queue.
    Early,
    Late,
}

impl Use {
    /// After one more use in a queue that is still growing, and so has no halves.
    #[inline(always)]
    pub fn counted(self) -> Self {
        if self == Self::Never { Self::Early } else { Self::Late }
    }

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

/// How the oldest items of a queue are judged.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    /// A value below this size that has been read is protected, whatever its mark.
    read_bytes_end: u32,
    /// So is any unused item below this size.
    unused_bytes_end: u32,
    /// From this size on, writes alone are no use.
    written_bytes_min: Option<u32>,
}

impl Terms {
    /// Where an item goes from the end of its queue. `None` is out of the cache.
    #[inline(always)]
    pub fn destination(&self, mark: Use, was_read: bool, bytes: u32) -> Option<Queue> {
        match mark {
            _ if was_read && bytes < self.read_bytes_end => Some(Queue::Protected),
            Use::Never => (bytes < self.unused_bytes_end).then_some(Queue::Protected),
            _ if !was_read && self.written_bytes_min.is_some_and(|min| bytes >= min) => None,
            Use::Early => Some(Queue::SecondChance),
            Use::Late => Some(Queue::Protected),
        }
    }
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
    /// How many more misses may count on ghosts that were hit before.
    repeats_left: u32,
    flood: Flood,
    is_flooded_elsewhere: bool,
}

impl Policy {
    #[inline(always)]
    pub fn is_filling(&self) -> bool {
        self.capacity == 0
    }

    /// Call it before evicting.
    pub fn set_capacity(&mut self, bytes: u64) {
        self.capacity = bytes.max(1);
    }

    /// Tells `balance`, which `partitions` have in common, what has happened, and adopts its shares.
    pub fn consult(&mut self, balance: &mut Balance, partitions: usize) {
        self.evidence.is_unwanted = self.is_flooded() && !self.flood.is_of_refills();
        self.evidence.reports_flood = self.evidence.added_items > 0 && self.flood.is_sparse(self.capacity);
        self.shares = balance.weigh(mem::take(&mut self.evidence), self.capacity * partitions as u64);
        self.is_flooded_elsewhere = partitions > 1 && balance.has_flood();
    }

    /// Items that are judged together may differ in age by this much, which leaves the youngest a turnover.
    pub fn batch_span_max(&self) -> u64 {
        ((AGE_MAX_TURNOVERS - 1.0) * self.capacity as f32) as u64
    }

    #[inline]
    pub fn is_flooded(&self) -> bool {
        self.capacity > 0 && self.flood.is_on(self.capacity) || self.is_flooded_elsewhere
    }

    fn target_bytes(&self, queue: Queue) -> u64 {
        let share = match queue {
            // The shares were earned by other traffic, and hold again when the flood is over.
            Queue::SecondChance if self.is_flooded() => self.shares.of(queue).min(FLOOD_SHARE_MAX / 2.0),
            Queue::Protected if self.is_flooded() => {
                let most = if self.flood.is_of_refills() { IDLE_SHARE_MAX } else { FLOOD_SHARE_MAX };
                self.shares.of(queue).max(1.0 - most)
            }
            _ => self.shares.of(queue),
        };
        (share * self.capacity as f32) as u64
    }

    #[inline(always)]
    pub fn counts_first_reads(&self) -> bool {
        self.flood.counts_reads()
    }

    /// An item on probation that has no mark is read for the first time.
    #[inline]
    pub fn note_first_read(&mut self, bytes: u32) {
        self.flood.note_read(bytes);
    }

    /// A read has missed, with or without a ghost.
    #[inline]
    pub fn note_miss(&mut self) {
        self.flood.note_miss();
    }

    /// What an item's mark becomes when it is used. `is_burst` says that it was used a moment ago.
    #[inline(always)]
    pub fn note_use(&mut self, mark: Use, is_burst: bool, position: impl FnOnce() -> Position) -> Use {
        if mark == Use::Late || self.is_filling() {
            return mark.counted();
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

    /// The terms for the oldest items of `queue`, which holds `bytes`.
    pub fn terms(&mut self, queue: Queue, bytes: u64) -> Terms {
        let is_flooded = self.is_flooded();
        let end = self.flood.draw_spared_bytes();
        let sparing = Terms { read_bytes_end: end, unused_bytes_end: end, written_bytes_min: None };
        match queue {
            Queue::Probation if is_flooded => Terms {
                read_bytes_end: u32::MAX,
                unused_bytes_end: 0,
                written_bytes_min: Some(self.flood.small_bytes_max()),
            },
            // An item here was used, even if its present value has not been read.
            Queue::SecondChance if is_flooded => Terms { read_bytes_end: u32::MAX, ..sparing },
            Queue::Cold if is_flooded => Terms { unused_bytes_end: 0, ..sparing },
            // It is due for its age alone, and a flood has made it old.
            Queue::Protected
                if (is_flooded || self.flood.is_recent()) && bytes <= self.target_bytes(queue) =>
            {
                sparing
            }
            _ => Terms::default(),
        }
    }

    /// The queue whose oldest items are judged next. Probation has whatever the others leave unused.
    #[inline]
    pub fn next_queue(&self, state: impl Fn(Queue) -> Option<QueueState>) -> Option<Queue> {
        let age_max = (AGE_MAX_TURNOVERS * self.capacity as f32) as u64;
        let is_due = |queue| {
            state(queue).is_some_and(|state| match queue {
                Queue::Probation => state.age >= self.capacity / NEW_PART || self.is_flooded(),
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
        let is_of_flood = queue == Queue::Probation && self.is_flooded() && self.flood.is_typical(bytes);
        if is_of_flood { Ghost::of_flood(self.tick()) } else { Ghost::new(queue, self.tick()) }
    }

    #[inline]
    fn tick(&self) -> u64 {
        (self.turnovers * f64::from(TICKS_PER_TURNOVER)) as u64
    }

    /// A read has missed a key that has a ghost. True if it is the first such read of that ghost.
    pub fn note_ghost_hit(&mut self, ghost: &mut Ghost) -> bool {
        let Some(turnovers) = ghost.turnovers(self.tick()) else { return false };
        let is_first = ghost.count_once();
        if is_first {
            self.repeats_left = REPEATS_MAX.min(self.repeats_left + REPEATS_PER_GHOST);
            self.flood.note_ghost_hit(ghost.is_of_flood());
        } else if self.repeats_left > 0 {
            self.repeats_left -= 1;
        } else {
            return false;
        }
        self.evidence.add_ghost_hit(ghost.queue(), turnovers, &self.shares);
        is_first
    }

    /// The queue for an item whose key has none. `age` gives that of the oldest item of a queue.
    #[inline]
    pub fn admit(&mut self, ghost: Option<Ghost>, bytes: u32, age: impl Fn(Queue) -> Option<u64>) -> Queue {
        self.evidence.added_items += 1;
        self.evidence.added_bytes += u64::from(bytes);
        self.flood.note_value(bytes, self.capacity);
        let Some((turnovers, ghost)) = ghost.and_then(|ghost| ghost.turnovers(self.tick()).zip(Some(ghost)))
        else {
            return Queue::Probation;
        };
        if ghost.was_read() {
            self.flood.note_read(bytes);
        } else if self.is_flooded() {
            return Queue::Probation;
        }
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
