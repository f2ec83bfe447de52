//! `delete_prefix` in one partition.
//!
//! All the prefixes that are waiting when a walk starts share that walk, so each is done within two
//! walks, however many there are.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::base::counters::{Counters, Event};
use crate::shard::message::Requester;
use crate::store::{Store, Verdict, Walk};

#[derive(Default)]
pub struct Purges {
    waiting: Vec<(Arc<[u8]>, Requester)>,
    /// Those of the walk under way: sorted, and none starts with another.
    /// Each has the items that it has removed.
    prefixes: Vec<(Arc<[u8]>, u64)>,
    requesters: Vec<(Arc<[u8]>, Requester)>,
    walk: Option<Walk>,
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
            self.prefixes.push((Arc::clone(&prefix), 0));
            self.requesters.push((prefix, requester));
        }
        self.prefixes.sort_unstable();
        self.prefixes.dedup_by(|longer, shorter| longer.0.starts_with(&shorter.0));
        self.walk = Some(Walk::at(0));
    }

    /// Does a slice of the walk, and returns the requesters whose prefixes that has finished, with
    /// the items removed. An item counts once, for the first request with the shortest prefix.
    pub fn run_slice(&mut self, store: &mut Store, counters: &mut Counters) -> Vec<(Requester, u64)> {
        if self.requesters.is_empty() {
            self.restart();
        }
        let walk = self.walk.as_mut().expect("it has been started");
        store.walk(walk, |key, _| {
            // Only the last prefix that sorts no later than the key can be one of its own.
            let earlier = self.prefixes.partition_point(|(prefix, _)| **prefix <= *key);
            if let Some((prefix, removed)) = self.prefixes[..earlier].last_mut()
                && key.starts_with(prefix)
            {
                *removed += 1;
                counters.count(Event::PrefixDeleted);
                return Verdict::Remove;
            }
            Verdict::Keep
        });
        if self.walk.take_if(|walk| walk.cursor().is_none()).is_some() {
            let mut counts: BTreeMap<_, _> = self.prefixes.drain(..).collect();
            let with_count =
                |(prefix, requester)| (requester, counts.remove::<Arc<[u8]>>(&prefix).unwrap_or(0));
            return self.requesters.drain(..).map(with_count).collect();
        }
        Vec::new()
    }

    /// Ends them all where they stand, for a caller that leaves the prefixes out of the cache itself.
    pub fn abandon(&mut self) -> impl Iterator<Item = (Arc<[u8]>, Requester)> {
        self.prefixes.clear();
        self.requesters.drain(..).chain(self.waiting.drain(..))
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
