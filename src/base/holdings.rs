//! What a partition holds now, as opposed to what has happened to it.

use std::collections::BTreeMap;

use super::counters::CLASSES;

/// The items of one size class that a partition holds now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    pub items: u64,
    pub bytes: u64,
    /// How long the item evicted last had gone unused.
    pub evicted_idle_seconds: u32,
}

#[derive(Clone, Default)]
pub struct Holdings {
    pub census: [Census; CLASSES],
    pub sizes: BTreeMap<u32, u64>,
    pub index_bytes: u64,
    pub segment_bytes: u64,
    pub garbage_bytes: u64,
    /// How long the oldest segment has stood in its queue.
    pub oldest_seconds: u64,
}

impl Holdings {
    pub fn items(&self) -> u64 {
        self.census.iter().map(|class| class.items).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.census.iter().map(|class| class.bytes).sum()
    }

    pub fn merge(&mut self, other: Self) {
        for (sum, class) in self.census.iter_mut().zip(other.census) {
            sum.items += class.items;
            sum.bytes += class.bytes;
            sum.evicted_idle_seconds = sum.evicted_idle_seconds.max(class.evicted_idle_seconds);
        }
        for (size, count) in other.sizes {
            *self.sizes.entry(size).or_default() += count;
        }
        self.index_bytes += other.index_bytes;
        self.segment_bytes += other.segment_bytes;
        self.garbage_bytes += other.garbage_bytes;
        self.oldest_seconds = self.oldest_seconds.max(other.oldest_seconds);
    }
}
