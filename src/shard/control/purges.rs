//! `delete_prefix` in one partition.
//!
//! All the prefixes that are waiting when a walk starts share that walk, so each is done within two
//! walks, however many there are.

use std::mem;
use std::sync::Arc;

use crate::base::counters::{Counters, Event};
use crate::shard::message::Requester;
use crate::store::{Store, Verdict};

#[derive(Default)]
pub struct Purges {
    waiting: Vec<(Arc<[u8]>, Requester)>,
    /// Those of the walk under way: sorted, and none starts with another.
    prefixes: Vec<Arc<[u8]>>,
    requesters: Vec<Requester>,
    cursor: u64,
}

impl Purges {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.requesters.is_empty()
    }

    pub fn add(&mut self, prefix: Arc<[u8]>, requester: Requester) {
        self.waiting.push((prefix, requester));
    }

    /// Starts the walk over, for the waiting prefixes too.
    fn restart(&mut self) {
        for (prefix, requester) in self.waiting.drain(..) {
            self.prefixes.push(prefix);
            self.requesters.push(requester);
        }
        self.prefixes.sort_unstable();
        self.prefixes.dedup_by(|longer, shorter| longer.starts_with(shorter));
        self.cursor = 0;
    }

    /// Walks one table of the index, and returns the requesters whose prefixes that has finished.
    pub fn run_slice(&mut self, store: &mut Store, counters: &mut Counters) -> Vec<Requester> {
        if self.requesters.is_empty() {
            self.restart();
        }
        let next = store.walk(self.cursor, |key, _| {
            // Only the last prefix that sorts no later than the key can be one of its own.
            let earlier = &self.prefixes[..self.prefixes.partition_point(|prefix| **prefix <= *key)];
            if earlier.last().is_some_and(|prefix| key.starts_with(prefix)) {
                counters.count(Event::PrefixDeleted);
                return Verdict::Remove;
            }
            Verdict::Keep
        });
        let Some(next) = next else {
            self.prefixes.clear();
            return mem::take(&mut self.requesters);
        };
        self.cursor = next;
        Vec::new()
    }

    /// Finishes them all in one walk. For use once nothing is being written any more.
    pub fn finish(&mut self, store: &mut Store, counters: &mut Counters) {
        if !self.waiting.is_empty() {
            self.restart();
        }
        while !self.is_empty() {
            self.run_slice(store, counters);
        }
    }
}
