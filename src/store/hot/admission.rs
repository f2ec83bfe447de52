//! Which items get a slot, and which lose theirs.
//!
//! Shards nominate a key at a rate in proportion to its reads. So it does not matter much who is
//! replaced: the hotter a key is, the sooner it is back.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::table::{self, HotTable, SETS, WAYS};
use crate::base::operation::{Item, Key, PAGE_BYTES};

/// A change of keys makes every shard load the tags again, so a full set takes only one nominee in this many.
const NOMINEES_PER_REPLACEMENT: u32 = 16;
/// Below this many partitions, copying a value's pages costs more than taking turns at its latch.
const PARTITIONS_FOR_PAGES_MIN: usize = 8;

/// A value that is replaced unread raises a slot's score, and one that was read lowers it by this much.
const READ: u64 = 2;

/// When an item counts as mostly written. The larger it is, the more its copy costs under the latch.
struct WriteRule {
    unread: u64,
    score_max: u64,
    /// The nominations that its key is then refused.
    refusals: u32,
}

impl WriteRule {
    /// It leaves if over two thirds of its values go unread, or a half, or a quarter.
    fn of(key: Key, item: &Item) -> Self {
        match (table::is_large(key.bytes.len(), item.value_len), item.value_len as usize) {
            (false, _) => Self { unread: 1, score_max: 32, refusals: 32 },
            (true, ..PAGE_BYTES) => Self { unread: 2, score_max: 32, refusals: 32 },
            (true, _) => Self { unread: 6, score_max: 96, refusals: 256 },
        }
    }
}

pub struct Admission {
    table: Arc<HotTable>,
    takes_pages: bool,
    nominees: u32,
    /// By set, the hash of the key that was last found to be mostly written, and how often it is still refused.
    refused: [(u64, u32); SETS],
}

impl Admission {
    pub fn new(partitions: usize) -> Self {
        let takes_pages = partitions >= PARTITIONS_FOR_PAGES_MIN;
        Self { table: Arc::new(HotTable::new()), takes_pages, nominees: 0, refused: [(0, 0); SETS] }
    }

    #[inline]
    pub fn table(&self) -> &Arc<HotTable> {
        &self.table
    }

    fn suits(&self, slot: usize, key: Key, item: &Item) -> bool {
        item.is_plain()
            && !(item.stale || item.claimed)
            && (self.takes_pages || (item.value_len as usize) < PAGE_BYTES)
            && self.table.fits(slot, key.bytes.len(), item.value_len)
    }

    /// The slot for a nominee, whose present key must then leave.
    pub fn choose_slot(&mut self, key: Key, item: &Item) -> Option<usize> {
        let set = table::set_of(key.hash);
        let slots =
            set * WAYS..set * WAYS + if table::is_large(key.bytes.len(), item.value_len) { 1 } else { WAYS };
        if let (hash, refusals @ 1..) = &mut self.refused[set]
            && *hash == key.hash
        {
            *refusals -= 1;
            return None;
        } else if !self.suits(slots.start, key, item) {
            return None;
        }
        // No two keys of a set have the same tag.
        let twin = self.table.locate(key.hash);
        let free = slots.clone().rfind(|&slot| self.table.is_free(slot)).filter(|_| twin.is_none());
        if free.is_some() {
            return free;
        }
        self.nominees = self.nominees.wrapping_add(1);
        let turn = (self.nominees / NOMINEES_PER_REPLACEMENT) as usize;
        let slot = twin.unwrap_or(slots.start + turn % slots.len());
        (self.nominees.is_multiple_of(NOMINEES_PER_REPLACEMENT) && slots.contains(&slot)).then_some(slot)
    }

    /// Whether an item that has changed keeps its slot. `was_read` is about its last value.
    pub fn keeps(&mut self, slot: usize, key: Key, item: &Item, was_read: bool) -> bool {
        let score = self.table.write_score(slot);
        let (rule, old_score) = (WriteRule::of(key, item), score.load(Relaxed));
        let new_score = if was_read { old_score.saturating_sub(READ) } else { old_score + rule.unread };
        score.store(new_score, Relaxed);
        if new_score > rule.score_max {
            self.refused[slot / WAYS] = (key.hash, rule.refusals);
        }
        new_score <= rule.score_max && self.suits(slot, key, item)
    }
}
