//! An exact LRU, as the yardstick.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::cache::{Cache, ITEM_OVERHEAD_BYTES};

#[derive(Default)]
pub struct Lru {
    capacity_bytes: usize,
    bytes: usize,
    /// The bytes of each item, and the number of its last use.
    items: HashMap<u64, (usize, u64)>,
    /// Oldest first. A use that was not the item's last is passed over.
    uses: VecDeque<(u64, u64)>,
    last_use: u64,
}

impl Lru {
    pub fn new(capacity_bytes: usize) -> Self {
        Self { capacity_bytes, ..Self::default() }
    }
}

impl Cache for Lru {
    fn get(&mut self, id: u64) -> bool {
        let Some((_, last_use)) = self.items.get_mut(&id) else { return false };
        self.last_use += 1;
        *last_use = self.last_use;
        self.uses.push_back((id, self.last_use));
        true
    }

    fn set(&mut self, id: u64, size: usize) {
        self.delete(id);
        self.items.insert(id, (size + ITEM_OVERHEAD_BYTES, 0));
        self.bytes += size + ITEM_OVERHEAD_BYTES;
        self.get(id);
        while self.bytes > self.capacity_bytes {
            let (oldest, number) = self.uses.pop_front().unwrap();
            if self.items.get(&oldest).is_some_and(|&(_, last_use)| last_use == number) {
                self.delete(oldest);
            }
        }
    }

    fn delete(&mut self, id: u64) {
        self.bytes -= self.items.remove(&id).map_or(0, |(bytes, _)| bytes);
    }
}
