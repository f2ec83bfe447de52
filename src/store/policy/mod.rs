//! Chooses the items to evict: a segmented LRU with lazy promotion and a ghost table.

mod ghosts;

use std::mem;
use std::sync::Arc;

use self::ghosts::Ghosts;
use super::context::Context;
use super::items::Found;
use super::log::record::{FETCHED, USES};
use super::log::{Log, Place, Queue};
use super::memory::arena::Arena;
use super::memory::pool::Pool;
use crate::base::counters::Event;
use crate::base::operation::NEVER;

/// Probation is evicted from while it holds more than this. S3-FIFO's 10% forgets new items too
/// soon when the popular keys keep moving.
const PROBATION_PERCENT: usize = 55;

/// After this many segments in a row of nothing but used items, one is evicted regardless, so that
/// a write never waits for a pass over the whole cache.
const REPRIEVES_MAX: u32 = 256;

pub struct Policy {
    ghosts: Ghosts,
    reprieves: u32,
}

impl Policy {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { ghosts: Ghosts::new(pool), reprieves: 0 }
    }

    /// The queue for an item whose key has none.
    #[inline]
    pub fn admit(&mut self, hash: u64) -> Queue {
        if self.ghosts.take(hash) { Queue::Protected } else { Queue::Probation }
    }

    /// Starts loading what `admit` will need.
    #[inline]
    pub fn prefetch(&self, hash: u64) {
        self.ghosts.prefetch(hash);
    }

    pub fn resident(&self) -> usize {
        self.ghosts.resident()
    }

    pub fn is_oversized(&self, items: usize) -> bool {
        self.ghosts.is_oversized(items)
    }

    pub fn shrink(&mut self, items: usize) {
        self.ghosts.adapt(items);
    }

    /// Forgets every key, and returns the memory that this frees.
    pub fn reset(&mut self, pool: &Arc<Pool>) -> Arena {
        mem::replace(self, Self::new(pool)).ghosts.into_arena()
    }

    pub fn next_victim(&self, log: &Log) -> Option<u32> {
        let (probation, protected) = (log.bytes_in(Queue::Probation), log.bytes_in(Queue::Protected));
        let is_long = probation * 100 > (probation + protected) * PROBATION_PERCENT;
        log.oldest(if is_long { Queue::Probation } else { Queue::Protected })
    }

    /// Evicts the unused items of the oldest segment, and gives the used ones another round.
    pub fn evict(&mut self, cx: &mut Context, items: &mut Vec<Found>) {
        let Some(victim) = self.next_victim(cx.items.log()) else { return };
        self.ghosts.adapt(cx.items.len());
        let is_whole = self.gather_oldest(cx, victim, items);
        let queue = cx.items.log().segments()[victim as usize].queue;
        let spares_used = self.reprieves < REPRIEVES_MAX;
        let earns_round = |found: &Found| spares_used && found.header.is(USES);
        let used = items.iter().filter(|found| earns_round(found)).count();
        let is_mostly_used = used * 8 > items.len() * 7;
        self.reprieves = if is_mostly_used { self.reprieves + 1 } else { 0 };
        cx.counters.add(if queue == Queue::Probation { Event::Promoted } else { Event::Requeued }, used);

        let moves_whole = is_mostly_used && is_whole;
        let mut body_len = 0;
        for mut found in items.drain(..) {
            if !moves_whole && !earns_round(&found) {
                self.evict_item(cx, &found, queue);
                continue;
            }
            match queue {
                Queue::Probation => found.header.clear(USES),
                Queue::Protected => found.header.spend_use(),
            }
            if moves_whole {
                body_len += cx.items.body_len(&found);
                cx.items.mark(found.address, &found.header);
            } else {
                cx.items.relocate(&found, Place::Newest(Queue::Protected), cx.now.micros);
            }
        }
        if moves_whole {
            cx.items.log_mut().protect(victim, body_len, cx.now.micros);
        }
    }

    /// Lists the items to judge, and says whether they are the whole segment. Large items end the
    /// list early: once they weigh a segment, or where one is much younger than the rest.
    fn gather_oldest(&self, cx: &mut Context, victim: u32, items: &mut Vec<Found>) -> bool {
        let born = cx.items.log().segments()[victim as usize].born;
        let peers_born_by = born + cx.now.micros.saturating_sub(born) / 16;
        let (mut body_len, mut stop) = (0, None);
        for address in cx.items.addresses_in(victim) {
            let found = cx.items.rediscover(address);
            if let Some(stored) = cx.items.body(&found) {
                if body_len >= cx.items.log().frames().frame_bytes() || stored.born > peers_born_by {
                    stop = Some((address.offset() as u32, stored.born));
                    break;
                }
                body_len += stored.body.len();
            }
            self.ghosts.prefetch(found.hash);
            items.push(found);
        }
        if let Some((start, next_born)) = stop {
            cx.items.log_mut().advance_start(victim, start, next_born.max(born));
        }
        stop.is_none()
    }

    #[inline]
    fn evict_item(&mut self, cx: &mut Context, found: &Found, queue: Queue) {
        let (header, size) = (&found.header, cx.items.size(found));
        if header.expiry <= cx.now.seconds {
            return cx.expire(found);
        }
        cx.counters.count_item(Event::Evicted, size);
        if header.expiry != NEVER {
            cx.counters.count_item(Event::EvictedWithExpiry, size);
        }
        if !header.is(FETCHED) {
            cx.counters.count_item(Event::EvictedUnfetched, size);
        }
        cx.items.note_eviction(size, cx.now.seconds.saturating_sub(header.last_access));
        if queue == Queue::Probation {
            self.ghosts.remember(found.hash);
        }
        cx.items.remove(found);
    }
}
