//! Stores the items that another server sends, in one partition.
//!
//! Each is older than anything that a client has done here. So a flush ends the intake, and a
//! `delete_prefix` also holds for what arrives after it.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::sync::Arc;

use crate::base::counters::Counters;
use crate::shard::message::{Import, Imported};
use crate::store::Store;
use crate::transfer::item::{self, RECORD_HEAD_BYTES};

/// With more, the partition takes no further item.
const PREFIXES_MAX: usize = 4096;
/// How many records have their place in the index loaded at once.
const PREFETCH_RECORDS: usize = 16;

/// None starts with another.
#[derive(Default)]
pub struct PrefixSet(BTreeSet<Arc<[u8]>>);

impl PrefixSet {
    pub fn add(&mut self, prefix: Arc<[u8]>) {
        if !self.covers(&prefix) {
            self.0.retain(|longer| !longer.starts_with(&prefix));
            self.0.insert(prefix);
        }
    }

    #[inline]
    pub fn covers(&self, key: &[u8]) -> bool {
        let up_to_key = (Bound::Unbounded, Bound::Included(key));
        !self.0.is_empty()
            && self.0.range::<[u8], _>(up_to_key).next_back().is_some_and(|prefix| key.starts_with(prefix))
    }
}

pub struct Imports {
    /// That of the flushes when the intake began.
    generation: u32,
    deleted: PrefixSet,
    waiting: Vec<Import>,
}

impl Imports {
    pub fn new(generation: u32) -> Self {
        Self { generation, deleted: PrefixSet::default(), waiting: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn add(&mut self, import: Import) {
        self.waiting.push(import);
    }

    pub fn note_deleted(&mut self, prefix: &Arc<[u8]>) {
        let is_full = self.deleted.0.len() == PREFIXES_MAX;
        self.deleted.add(if is_full { Arc::default() } else { Arc::clone(prefix) });
    }

    pub fn run(&mut self, store: &mut Store, counters: &mut Counters) {
        for Import { mut entries, bytes, overdraws, done } in self.waiting.drain(..) {
            let mut outcome = Imported { stored: 0, was_flushed: store.generation() != self.generation };
            let mut rest = &bytes[..];
            for group in entries.chunks_mut(PREFETCH_RECORDS).filter(|_| !outcome.was_flushed) {
                group.iter().for_each(|entry| store.prefetch_index(entry.hash));
                for entry in group {
                    let bytes = rest.split_off(..entry.len).expect("each entry has its record");
                    let mut record = item::decode_record_start(bytes).expect("the sender has read it");
                    record.item.inline = &bytes[RECORD_HEAD_BYTES + record.key.len()..];
                    if record.item.expiry > store.now().seconds && !self.deleted.covers(record.key) {
                        let body = entry.body.take();
                        outcome.stored +=
                            u64::from(store.take_in(counters, entry.hash, record, body, overdraws));
                    }
                }
            }
            // A sender that has given up is no fault of ours.
            _ = done.send(outcome);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_prefix_is_not_hidden_by_a_longer_one() {
        let mut set = PrefixSet::default();
        ["user:1", "user:", "user:2", "x"].into_iter().for_each(|prefix| set.add(prefix.as_bytes().into()));
        let covered = ["user:3", "user:1a", "user", "v", "xy"].map(|key| set.covers(key.as_bytes()));
        assert_eq!(covered, [true, true, false, false, true]);
    }
}
