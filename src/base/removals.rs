//! Where a partition says which items it has evicted or found expired.
//!
//! Each thread has its own list, which it empties soon after. The list takes every removal while a
//! watcher wants them, and otherwise a sample of the evictions or nothing.

use super::countdown::Countdown;
use super::holdings::Queue;
use super::operation::Item;

/// What an empty list may keep allocated.
const SPARE_ENTRIES_MAX: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Expired,
    /// It reached the end of this queue without having been used there.
    Unused(Queue),
    /// It was in use, but so was all around it, and a write could not wait.
    Forced(Queue),
    /// It stood unused in this queue, and its tenant was at its maximum.
    TenantFull(Queue),
    /// Its extent was the oldest of a full flash tier.
    FlashFull,
    /// It is still there, with its value on flash. These are listed whenever all evictions are.
    Spilled,
}

#[derive(Clone, Copy)]
pub struct Removal {
    pub cause: Cause,
    /// Without its value.
    pub item: Item<'static>,
    /// It stands for two to this power of its kind.
    pub rarity: u8,
    key_len: u8,
}

#[derive(Clone)]
pub struct Removals {
    evictions: Countdown,
    lists_expiries: bool,
    lists_spills: bool,
    entries: Vec<Removal>,
    keys: Vec<u8>,
}

impl Default for Removals {
    fn default() -> Self {
        let evictions = Countdown::new(Countdown::NEVER, 0);
        Self { evictions, lists_expiries: false, lists_spills: false, entries: Vec::new(), keys: Vec::new() }
    }
}

impl Removals {
    pub fn listen(&mut self, eviction_rarity: u8, lists_expiries: bool) {
        self.evictions.set_rarity(eviction_rarity);
        (self.lists_expiries, self.lists_spills) = (lists_expiries, eviction_rarity == 0);
    }

    /// Call it once for each eviction, and `add` that if it says so.
    #[inline(always)]
    pub fn wants_eviction(&mut self) -> bool {
        self.evictions.is_due()
    }

    #[inline(always)]
    pub fn wants_expiry(&self) -> bool {
        self.lists_expiries
    }

    pub fn wants_spill(&self) -> bool {
        self.lists_spills
    }

    pub fn add(&mut self, cause: Cause, key: &[u8], item: Item) {
        let rarity =
            if matches!(cause, Cause::Expired | Cause::Spilled) { 0 } else { self.evictions.restart() };
        self.entries.push(Removal { cause, item: item.without_value(), rarity, key_len: key.len() as u8 });
        self.keys.extend_from_slice(key);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Hands over each removal with its key, oldest first.
    pub fn drain(&mut self, mut take: impl FnMut(&[u8], &Removal)) {
        let mut keys = &self.keys[..];
        for removal in self.entries.drain(..) {
            take(keys.split_off(..usize::from(removal.key_len)).expect("each entry has its key"), &removal);
        }
        self.keys.clear();
        self.entries.shrink_to(SPARE_ENTRIES_MAX);
        self.keys.shrink_to(SPARE_ENTRIES_MAX * 64);
    }
}
