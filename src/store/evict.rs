//! The three ways to free a segment: expiry, compaction and eviction. Each call does at most one.

use std::mem;

use super::Store;
use super::contents::Found;
use super::log::{Place, Queue};
use super::record::{FETCHED, Header, USES};
use crate::base::counters::{Event, class_of};
use crate::base::operation::NEVER;

/// Probation is evicted from while it holds more than this. S3-FIFO's 10% forgets new items too
/// soon when the popular keys keep moving.
const PROBATION_PERCENT: usize = 55;

/// After this many segments in a row of nothing but used items, one is evicted regardless, so that
/// a write never waits for a pass over the whole cache.
const REPRIEVES_MAX: u32 = 256;

/// A sweep that frees little is repeated no sooner than it takes to sweep everything at this rate.
const SWEPT_SEGMENTS_PER_SECOND: usize = 4096;

impl Store {
    pub(super) fn expire(&mut self, found: &Found) {
        let size = self.contents.size(found);
        self.counters.count_item(Event::Expired, size);
        if !found.header.is(FETCHED) {
            self.counters.count_item(Event::ExpiredUnfetched, size);
        }
        self.contents.remove(found);
    }

    /// Removes the expired items of the next segment that may have some.
    pub(super) fn sweep(&mut self) {
        let now = self.now.seconds;
        if self.contents.calendar.is_between_passes() {
            self.counters.count(Event::SweepStarted);
        }
        let Some(segment) = self.contents.calendar.take_due(now) else { return };
        let mut expired = mem::take(&mut self.found);
        let (mut checked, mut first, mut last) = (0, NEVER, 0);
        for address in self.contents.addresses_in(segment) {
            checked += 1;
            match Header::read(self.contents.log.record(address)).expiry {
                NEVER => {}
                expiry if expiry <= now => expired.push(self.contents.rediscover(address)),
                expiry => (first, last) = (first.min(expiry), last.max(expiry)),
            }
        }
        if first != NEVER && expired.len() < checked / 8 {
            let rest = self.contents.log.segments_in_use() / SWEPT_SEGMENTS_PER_SECOND;
            first = (now + rest as u32).clamp(first, last);
        }
        self.contents.calendar.note(segment, first);
        self.counters.add(Event::SweepChecked, checked);
        self.counters.add(Event::SweepReclaimed, expired.len());
        expired.drain(..).for_each(|found| self.expire(&found));
        self.found = expired;
    }

    /// Moves the live items out of a segment that is at least `percent` garbage, if one is near.
    pub(super) fn compact(&mut self, percent: usize) {
        const SAMPLE: usize = 32;
        const SAMPLES_MAX: usize = 128;
        let segments = self.contents.log.segments();
        let garbage = |&number: &usize| (segments[number].end - segments[number].live_bytes) as usize;
        let enough = self.contents.log.frames.frame_bytes() * percent / 100;
        let hand = &mut self.progress.compaction_hand;
        let mut worst_of_samples = (0..SAMPLES_MAX.min(segments.len().div_ceil(SAMPLE))).filter_map(|_| {
            let start = if *hand < segments.len() { *hand } else { 0 };
            *hand = (start + SAMPLE).min(segments.len());
            (start..*hand).max_by_key(garbage)
        });
        let Some(victim) = worst_of_samples.find(|number| garbage(number) >= enough) else { return };

        let victim = victim as u32;
        self.contents.log.close(victim);
        let mut live = mem::take(&mut self.found);
        live.extend(self.contents.addresses_in(victim).map(|address| self.contents.rediscover(address)));
        self.counters.add(Event::Compacted, live.len());
        for found in live.drain(..) {
            self.contents.relocate(&found, Place::Beside(victim), self.now.micros);
        }
        self.found = live;
    }

    pub(super) fn next_victim(&self) -> Option<u32> {
        let log = &self.contents.log;
        let (probation, protected) = (log.bytes_in(Queue::Probation), log.bytes_in(Queue::Protected));
        let is_long = probation * 100 > (probation + protected) * PROBATION_PERCENT;
        log.oldest(if is_long { Queue::Probation } else { Queue::Protected })
    }

    /// Evicts the unused items of the oldest segment, and gives the used ones another round.
    pub(super) fn evict(&mut self) {
        let Some(victim) = self.next_victim() else { return };
        self.contents.ghosts.adapt(self.items());
        let mut items = mem::take(&mut self.found);
        let is_whole = self.gather_oldest(victim, &mut items);
        let queue = self.contents.log.segments()[victim as usize].queue;
        let spares_used = self.progress.reprieves < REPRIEVES_MAX;
        let earns_round = |found: &Found| spares_used && found.header.is(USES);
        let used = items.iter().filter(|found| earns_round(found)).count();
        let is_mostly_used = used * 8 > items.len() * 7;
        self.progress.reprieves = if is_mostly_used { self.progress.reprieves + 1 } else { 0 };
        self.counters.add(if queue == Queue::Probation { Event::Promoted } else { Event::Requeued }, used);

        let moves_whole = is_mostly_used && is_whole;
        let mut body_len = 0;
        for mut found in items.drain(..) {
            if !moves_whole && !earns_round(&found) {
                self.evict_item(&found, queue);
                continue;
            }
            match queue {
                Queue::Probation => found.header.clear(USES),
                Queue::Protected => found.header.spend_use(),
            }
            if moves_whole {
                body_len += self.contents.body_len(&found);
                self.contents.mark(found.address, &found.header);
            } else {
                self.contents.relocate(&found, Place::Newest(Queue::Protected), self.now.micros);
            }
        }
        if moves_whole {
            self.contents.log.protect(victim, body_len, self.now.micros);
        }
        self.found = items;
    }

    /// Lists the items to judge, and says whether they are the whole segment. Large items end the
    /// list early: once they weigh a segment, or where one is much younger than the rest.
    fn gather_oldest(&mut self, victim: u32, items: &mut Vec<Found>) -> bool {
        let born = self.contents.log.segments()[victim as usize].born;
        let peers_born_by = born + self.now.micros.saturating_sub(born) / 16;
        let (mut body_len, mut stop) = (0, None);
        for address in self.contents.addresses_in(victim) {
            let found = self.contents.rediscover(address);
            if let Some(slot) = self.contents.body_slot(&found) {
                let stored = &self.contents.bodies[slot];
                if body_len >= self.contents.log.frames.frame_bytes() || stored.born > peers_born_by {
                    stop = Some((address.offset() as u32, stored.born));
                    break;
                }
                body_len += stored.body.len();
            }
            self.contents.ghosts.prefetch(found.hash);
            items.push(found);
        }
        if let Some((start, next_born)) = stop {
            let segment = self.contents.log.segment_mut(victim);
            (segment.start, segment.born) = (start, next_born.max(born));
        }
        stop.is_none()
    }

    #[inline]
    fn evict_item(&mut self, found: &Found, queue: Queue) {
        let (header, size) = (&found.header, self.contents.size(found));
        if header.expiry <= self.now.seconds {
            return self.expire(found);
        }
        self.counters.count_item(Event::Evicted, size);
        if header.expiry != NEVER {
            self.counters.count_item(Event::EvictedWithExpiry, size);
        }
        if !header.is(FETCHED) {
            self.counters.count_item(Event::EvictedUnfetched, size);
        }
        self.contents.census[class_of(size)].evicted_idle_seconds =
            self.now.seconds.saturating_sub(header.last_access);
        if queue == Queue::Probation {
            self.contents.ghosts.remember(found.hash);
        }
        self.contents.remove(found);
    }
}
