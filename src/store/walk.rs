//! Visiting every item: in slices while serving, or all at once to carry them over a restart.

use std::mem;

use super::Store;
use super::apply::Key;
use super::body::Body;
use super::index::{Index, position};
use super::log::Queue;
use super::record::{self, CLAIMED, Draft, FETCHED, STALE, USED_ONCE, USES};
use crate::base::operation::{Item, PAGE_BYTES};

pub enum Verdict {
    Keep,
    Remove,
    /// Keep it, and end the slice.
    Enough,
}

/// An item apart from how it is stored. Its value starts with the pages handed over beside it.
#[derive(Clone, Copy)]
pub struct Portable<'a> {
    pub key: &'a [u8],
    pub item: Item<'a>,
    /// It has been used since it last reached the end of a queue.
    pub used: bool,
    pub protected: bool,
}

impl Store {
    /// Visits a slice of the items from `cursor` (zero at first), and returns where to go on.
    ///
    /// An item that exists throughout a walk is visited exactly once, whatever happens in between.
    pub fn walk(&mut self, cursor: u64, mut visit: impl FnMut(&[u8], &Item) -> Verdict) -> Option<u64> {
        let mut listed = Vec::new();
        let next_table = self.contents.index.list_at(cursor, &self.contents.log, &mut listed);
        listed.retain(|&(hash, _)| position(hash) >= cursor);
        listed.sort_unstable_by_key(|&(hash, _)| position(hash));
        let mut last = None;
        for (hash, address) in listed {
            if last.is_some_and(|last| position(hash) > last) {
                return Some(position(hash));
            }
            let found = self.contents.at(hash, address);
            if found.header.expiry > self.now.seconds {
                match visit(record::key(self.contents.log.record(address)), &self.contents.view(&found).0) {
                    Verdict::Keep => {}
                    Verdict::Remove => self.contents.remove(&found),
                    Verdict::Enough => last = Some(position(hash)),
                }
            }
        }
        next_table
    }

    /// Hands over every item, each queue oldest first, giving memory back along the way.
    pub fn export<E>(
        mut self,
        mut take: impl FnMut(Portable, Option<&Body>) -> Result<(), E>,
    ) -> Result<(), E> {
        // Nothing is looked up any more, and the file's records are a little longer than ours.
        self.contents.index = Index::new(&self.pool);
        let mut items = mem::take(&mut self.found);
        for queue in [Queue::Protected, Queue::Probation] {
            while let Some(segment) = self.contents.log.oldest(queue) {
                items.extend(self.contents.addresses_in(segment).map(|address| self.contents.at(0, address)));
                for found in items.drain(..) {
                    let (item, body) = self.contents.view(&found);
                    if item.expiry > self.now.seconds {
                        let key = record::key(self.contents.log.record(found.address));
                        let (used, protected) = (found.header.is(USES), queue == Queue::Protected);
                        take(Portable { key, item, used, protected }, body.map(|body| &**body))?;
                    }
                    self.contents.discard(&found);
                    while self.pool.idle_bytes() > 1 << 20 && self.pool.pages.release(usize::MAX) {}
                }
                if self.contents.log.frames.spare_bytes() > 1 << 20 {
                    self.contents.log.frames.trim(0, &mut self.contents.scratch);
                }
            }
        }
        Ok(())
    }

    /// A low estimate of how many items all stores hold together, at `item_bytes` of key and value.
    pub fn items_that_fit(&self, item_bytes: u64) -> u64 {
        /// A header, client flags, and a place in the index.
        const ITEM_OVERHEAD_BYTES: u64 = record::HEADER_BYTES as u64 + 14;
        // Records do not fill a segment to its end.
        let usable = self.pool.budget.limit().saturating_sub(self.pool.slack_bytes()) as u64 / 16 * 15;
        usable / (item_bytes + ITEM_OVERHEAD_BYTES)
    }

    /// Stores an exported item, all of whose value is in `item.inline`. False if it found no room.
    pub fn import(&mut self, hash: u64, Portable { key, item, used, protected }: Portable) -> bool {
        let pages = item.inline.len() / PAGE_BYTES;
        self.keep_spare_segments();
        // A shard with waste may be waiting for this one, and frees it only afterwards.
        if !self.rules.size_limit.admits(key.len(), item.flags, item.inline.len())
            || !(self.pool.budget.has_waste() || self.can_afford(pages * PAGE_BYTES))
            || self.find(Key { bytes: key, hash }).is_some()
        {
            return false;
        }
        let mut inline = item.inline;
        let body = (pages > 0).then(|| {
            let mut body = Body::new(&self.pool, inline.len());
            body.grow(pages);
            inline = body.fill(0, inline);
            body
        });
        let states =
            [(item.fetched, FETCHED), (item.stale, STALE), (item.claimed, CLAIMED), (used, USED_ONCE)];
        let state = states.iter().map(|&(is_set, bit)| if is_set { bit } else { 0 }).sum();
        let Item { flags, expiry, last_access, cas, .. } = item;
        let draft = Draft { key, inline, flags, state, expiry, last_access, cas: self.next_cas(Some(cas)) };
        let queue = if protected { Queue::Protected } else { Queue::Probation };
        self.contents.insert(hash, queue, &draft, body, self.now.micros);
        true
    }
}
