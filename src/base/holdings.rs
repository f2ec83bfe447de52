//! What a partition holds now, as opposed to what has happened to it.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use super::classes::CLASSES;

/// The items of one size class that a partition holds now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    pub items: u64,
    pub bytes: u64,
    /// What they would take more in their plain form.
    pub saved_bytes: u64,
    /// How long the item evicted last had gone unused.
    pub evicted_idle_seconds: u32,
}

impl Census {
    /// A class may hold a single item, whose compressed size would tell something of its value.
    pub fn plain_bytes(&self) -> u64 {
        self.bytes + self.saved_bytes
    }
}

/// The queues in which items wait to be judged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// New items.
    Probation,
    /// Items that were last used long before they were judged, or that came back long after eviction.
    SecondChance,
    /// Items that were in use when they were judged, or that came back soon after eviction.
    Protected,
    /// With a flash tier: stubs, and the small items that the other queues have judged to be unused.
    Cold,
    /// With tenants: items that would have been evicted, but for their tenant's reservation.
    Reserved,
}

impl Queue {
    /// Those that the eviction policy manages.
    pub const ALL: [Self; 3] = [Self::Probation, Self::SecondChance, Self::Protected];
    pub const EVERY: [Self; 5] =
        [Self::Probation, Self::SecondChance, Self::Protected, Self::Cold, Self::Reserved];
    pub const NAMES: [&str; 5] = ["probation", "second_chance", "protected", "cold", "reserved"];

    #[inline(always)]
    pub fn is_managed(self) -> bool {
        (self as usize) < Self::ALL.len()
    }
}

/// What a tenant has lost since the server started.
#[derive(Clone, Copy, Debug, Default)]
pub struct RemovalCounts {
    pub evicted: u64,
    pub evicted_unfetched: u64,
    pub expired: u64,
    pub expired_unfetched: u64,
    pub flash_evicted: u64,
}

impl AddAssign for RemovalCounts {
    fn add_assign(&mut self, other: Self) {
        self.evicted += other.evicted;
        self.evicted_unfetched += other.evicted_unfetched;
        self.expired += other.expired;
        self.expired_unfetched += other.expired_unfetched;
        self.flash_evicted += other.flash_evicted;
    }
}

/// The least that a table of all tenants needs of each.
#[derive(Clone, Copy, Default)]
pub struct TenantTotals {
    pub items: u64,
    pub bytes: u64,
    pub removed: RemovalCounts,
}

#[derive(Clone, Copy, Default)]
pub struct QueueHoldings {
    pub bytes: u64,
    /// How long its oldest item has stood in it.
    pub age_seconds: u64,
}

#[derive(Clone, Default)]
pub struct Holdings {
    pub census: [Census; CLASSES],
    pub sizes: BTreeMap<u32, u64>,
    pub index_bytes: u64,
    pub segment_bytes: u64,
    pub garbage_bytes: u64,
    pub queues: [QueueHoldings; 3],
    pub cold_bytes: u64,
    pub flash_items: u64,
    pub compressed_items: u64,
    /// What those would take more in their plain form.
    pub saved_bytes: u64,
    /// Only in the holdings of a tenant, whose removals no thread's counters tell apart.
    pub removed: RemovalCounts,
}

impl Holdings {
    pub fn items(&self) -> u64 {
        self.census.iter().map(|class| class.items).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.census.iter().map(|class| class.bytes).sum()
    }

    /// How long a new item stays if nobody uses it.
    pub fn retention_seconds(&self) -> u64 {
        let mut queues = self.queues.iter().filter(|queue| queue.bytes > 0);
        queues.next().map_or(0, |queue| queue.age_seconds)
    }

    pub fn merge(&mut self, other: Self) {
        for (sum, class) in self.census.iter_mut().zip(other.census) {
            sum.items += class.items;
            sum.bytes += class.bytes;
            sum.saved_bytes += class.saved_bytes;
            sum.evicted_idle_seconds = sum.evicted_idle_seconds.max(class.evicted_idle_seconds);
        }
        for (size, count) in other.sizes {
            *self.sizes.entry(size).or_default() += count;
        }
        self.index_bytes += other.index_bytes;
        self.segment_bytes += other.segment_bytes;
        self.garbage_bytes += other.garbage_bytes;
        self.cold_bytes += other.cold_bytes;
        self.flash_items += other.flash_items;
        self.compressed_items += other.compressed_items;
        self.saved_bytes += other.saved_bytes;
        self.removed += other.removed;
        for (sum, queue) in self.queues.iter_mut().zip(other.queues) {
            sum.bytes += queue.bytes;
            sum.age_seconds = sum.age_seconds.max(queue.age_seconds);
        }
    }
}
