//! Carries out the eviction policy in a partition.

use std::mem;
use std::sync::Arc;

use super::ghosts::Ghosts;
use super::quotas;
use super::spill::{self, Plan, Planner, SpillTargets};
use super::victims::{Judgement, Victims};
use crate::base::counters::{Counters, Event};
use crate::base::holdings::Queue;
use crate::base::removals::Cause;
use crate::store::access::StoreAccess;
use crate::store::items::{Found, Items};
use crate::store::log::{Address, Log};
use crate::store::memory::arena::Arena;
use crate::store::memory::pool::Pool;
use crate::store::policy::{Policy, QueueState, Use};

/// After this many segments in a row of nothing but used items, one is evicted regardless, so that
/// a write never waits for a pass over the whole cache.
const KEPT_SEGMENTS_MAX: u32 = 256;

pub struct Evictor {
    policy: Policy,
    ghosts: Ghosts,
    planner: Planner,
    /// Under `-M` it only spills values.
    evicts: bool,
    victims: Option<Victims>,
    segments_kept: u32,
    /// When the items that left probation last had joined it.
    judged_micros: Option<u64>,
}

impl Evictor {
    pub fn new(pool: &Arc<Pool>, evicts: bool) -> Self {
        Self {
            policy: Policy::default(),
            ghosts: Ghosts::new(pool),
            planner: Planner::default(),
            evicts,
            victims: None,
            segments_kept: 0,
            judged_micros: None,
        }
    }

    /// The queue for an item whose key has none.
    #[inline]
    pub fn admit(&mut self, log: &Log, hash: u64, size: u32) -> Queue {
        self.policy.admit(self.ghosts.take(hash), size, |queue| log.age(queue))
    }

    /// Call it before `note_use`, when a value that has no mark is read for the first time.
    #[inline(always)]
    pub fn note_first_read(&mut self, items: &Items, address: Address) {
        if self.policy.counts_first_reads() {
            self.count_first_read(items, address);
        }
    }

    #[inline(never)]
    fn count_first_read(&mut self, items: &Items, address: Address) {
        let found = items.at(0, address);
        if items.queue_of(&found) == Queue::Probation {
            self.policy.note_first_read(items.plain_size(&found));
        }
    }

    /// The mark of an item that is being used in the second `now`.
    #[inline(always)]
    pub fn note_use(&mut self, items: &Items, found: &Found, now: u32) -> Use {
        let segment = found.address.segment();
        match found.header.mark() {
            Use::Late => Use::Late,
            mark if self.policy.is_filling()
                && items.log().segments()[segment as usize].queue.is_managed() =>
            {
                mark.counted()
            }
            // A hot item comes here for half of its pass.
            Use::Early if items.log().is_young(segment) => Use::Early,
            _ => self.judge_use(items, found.address, now),
        }
    }

    /// Reads the header again, so that the caller's can stay in registers.
    #[inline(never)]
    fn judge_use(&mut self, items: &Items, address: Address, now: u32) -> Use {
        let found = items.at(0, address);
        let mark = found.header.mark();
        if !items.log().segments()[address.segment() as usize].queue.is_managed() {
            return if mark == Use::Never && spill::is_young(items, &found) { Use::Early } else { Use::Late };
        }
        self.policy.note_use(mark, found.header.last_access == now, || items.position(&found))
    }

    #[inline]
    pub fn note_miss(&mut self, counters: &mut Counters, hash: u64) {
        const EVENTS: [Event; 3] =
            [Event::ProbationGhostHit, Event::SecondChanceGhostHit, Event::ProtectedGhostHit];
        self.policy.note_miss();
        self.ghosts.update(hash, |ghost| {
            if self.policy.note_ghost_hit(ghost) {
                counters.count(EVENTS[ghost.queue() as usize]);
            }
        });
    }

    /// A key that is not there was deleted, so no amount of memory would have kept it.
    pub fn forget(&mut self, hash: u64) {
        self.ghosts.take(hash);
    }

    /// Starts loading what `admit` and `note_miss` will need.
    #[inline]
    pub fn prefetch(&self, hash: u64) {
        self.ghosts.prefetch(hash);
    }

    pub fn ghost_arena_mut(&mut self) -> &mut Arena {
        self.ghosts.arena_mut()
    }

    /// Whether it has begun to judge some items.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.victims.is_some()
    }

    /// Whether there is any item that a reservation does not keep.
    pub fn has_victims(&self, items: &Items) -> bool {
        items.log().live_bytes() > items.log().bytes_in(Queue::Reserved)
            || quotas::find_surplus(items).is_some()
    }

    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    pub fn resident(&self) -> usize {
        self.ghosts.resident()
    }

    pub fn is_oversized(&self, items: usize) -> bool {
        self.ghosts.is_oversized(items)
    }

    pub fn fit_ghosts(&mut self, items: &Items) {
        self.ghosts.adapt(items.resident_len(), items.log().live_bytes());
    }

    /// Forgets every key, and returns the memory that this frees.
    pub fn reset(&mut self, pool: &Arc<Pool>) -> Arena {
        mem::replace(self, Self::new(pool, self.evicts)).ghosts.into_arena()
    }

    fn next_queue(&self, log: &Log, now_micros: u64) -> Option<Queue> {
        let waited =
            |queue| log.first_arrival(queue).map(|arrival| now_micros.saturating_sub(arrival.micros));
        self.policy.next_queue(|queue| {
            // A partition may hold an item that is larger than its part of a queue.
            let is_recent = waited(queue)? < waited(Queue::Probation).unwrap_or(0) / 16;
            Some(QueueState { bytes: log.bytes_in(queue) as u64, age: log.age(queue)?, is_recent })
        })
    }

    /// The time by which partitions take turns to evict. The other queues have their shares in each
    /// partition, so it is probation whose length differs, and its age that is kept equal.
    #[inline]
    pub fn oldest_micros(&self, items: &Items, now_micros: u64) -> Option<u64> {
        let log = items.log();
        if !self.evicts && !spill::can_spill(items, now_micros) {
            return None;
        }
        let first = |queue| log.first_arrival(queue).map(|arrival| arrival.micros);
        let next_queue = || self.next_queue(log, now_micros);
        // A promotion frees nothing, so the turn lasts until room has been made for it.
        let is_unfinished =
            self.segments_kept > 0 && next_queue().is_some_and(|queue| queue != Queue::Probation);
        // If a flood lies in other partitions alone, the room is theirs to make.
        let is_flood_elsewhere = self.policy.is_flooded() && first(Queue::Probation).is_none();
        let judged = self.judged_micros.filter(|_| is_unfinished && !is_flood_elsewhere);
        // Evicting a cold item frees little, so that comes last, and only where they are what fills RAM.
        let budget = &items.pool().budget;
        let unreserved =
            || (budget.limit() / budget.partitions()).saturating_sub(log.bytes_in(Queue::Reserved));
        let is_cold_large = || log.bytes_in(Queue::Cold) > unreserved() / 4;
        let cold = || {
            (self.evicts && is_cold_large() || quotas::find_surplus(items).is_some()).then_some(now_micros)
        };
        judged.or(first(Queue::Probation)).or_else(|| first(next_queue()?)).or_else(cold)
    }

    /// Does a slice of judging the oldest items of the queue that is due.
    ///
    /// False if it waits for a spill, which it does only if `may_wait`.
    pub fn evict(&mut self, cx: &mut StoreAccess, items: &mut Vec<Found>, may_wait: bool) -> bool {
        if let Some(victims) = self.victims.take() {
            return self.judge(cx, items, victims);
        }
        self.fit_ghosts(cx.items);
        cx.items.log_mut().find_middles();
        let [cold_bytes, reserved_bytes] =
            [Queue::Cold, Queue::Reserved].map(|it| cx.items.log().bytes_in(it) as u64);
        let capacity = self.capacity(cx.items);
        let capacity = capacity.saturating_sub(reserved_bytes).max(capacity / 16);
        self.policy.set_capacity(capacity.saturating_sub(cold_bytes).max(capacity / 16));
        cx.items.log_mut().close_older_than(self.policy.batch_span_max());
        let pool = cx.items.pool();
        if let Ok(mut balance) = pool.balance.try_lock() {
            self.policy.consult(&mut balance, pool.budget.partitions());
        }
        let (may_keep, now_micros) = (self.segments_kept < KEPT_SEGMENTS_MAX, cx.now.micros);
        let due = self.next_queue(cx.items.log(), now_micros);
        let (queue, targets) = match self.planner.plan(cx.items, capacity, may_keep, now_micros) {
            _ if !self.evicts => (due, SpillTargets { values: true, cold: true }),
            Plan::Wait if may_wait => return false,
            Plan::Wait => (due, SpillTargets::default()),
            Plan::EvictCold => (Some(Queue::Cold), SpillTargets::default()),
            Plan::Judge(targets) => (due, targets),
        };
        if let Some(tenant) = quotas::find_surplus(cx.items) {
            let remove = |cx: &mut StoreAccess, found: &Found| {
                self.remove(cx, found, Queue::Probation, targets.values)
            };
            return quotas::release_surplus(cx, tenant, targets, remove);
        }
        let log = cx.items.log();
        let Some((queue, arrival)) = queue.and_then(|queue| Some((queue, log.first_arrival(queue)?))) else {
            return true;
        };
        if queue == Queue::Probation {
            self.judged_micros = Some(arrival.micros);
        }
        let terms = self.policy.terms(queue, log.bytes_in(queue) as u64);
        Victims::oldest(log, queue, Judgement { terms, targets, spares_used: may_keep })
            .is_none_or(|victims| self.judge(cx, items, victims))
    }

    /// False if an item must wait for its spill.
    fn judge(&mut self, cx: &mut StoreAccess, items: &mut Vec<Found>, mut victims: Victims) -> bool {
        if victims.are_gone(cx.items.log()) {
            return true;
        } else if victims.are_being_read() {
            if let Some(stay) = victims.read_marks(cx, &mut self.planner) {
                self.segments_kept = if stay { self.segments_kept + 1 } else { 0 };
            }
            self.victims = Some(victims);
            return true;
        }
        victims.list_slice(cx.items, items);
        if victims.are_moving() {
            items.iter().for_each(|found| self.ghosts.prefetch(found.hash));
        }
        let queue = victims.queue();
        let rest =
            victims.move_slice(cx, items, |cx, found, may_spill| self.remove(cx, found, queue, may_spill));
        rest.map(|rest| self.victims = rest).is_ok()
    }

    /// Takes an item out of RAM. False if it must wait for its spill.
    #[inline(always)]
    fn remove(&mut self, cx: &mut StoreAccess, found: &Found, queue: Queue, may_spill: bool) -> bool {
        if may_spill && found.header.expiry > cx.now.seconds && spill::is_movable(cx.items, found) {
            return self.spill_item(cx, found, queue);
        }
        self.evict_item(cx, found, queue);
        true
    }

    /// False if the item must wait.
    #[cold]
    fn spill_item(&mut self, cx: &mut StoreAccess, found: &Found, queue: Queue) -> bool {
        let size = cx.items.size(found);
        match spill::spill(cx, found) {
            Ok(()) => _ = self.policy.note_eviction(queue, size),
            Err(refusal) if self.evicts && !refusal.is_brief() => self.evict_item(cx, found, queue),
            Err(_) => return false,
        }
        self.segments_kept = 0;
        true
    }

    /// The bytes of items like these that an even part of the memory holds.
    fn capacity(&self, items: &Items) -> u64 {
        let (pool, live) = (items.pool(), items.log().live_bytes());
        // The system may give less than the limit.
        let memory = pool.budget.limit().min(pool.budget.used() + pool.budget.reserve());
        let part = memory.saturating_sub(pool.slack_bytes()) / pool.budget.partitions();
        let taken = live + items.log().garbage_bytes() + items.index().resident() + self.resident();
        (part as f64 * (live as f64 / taken as f64).max(0.5)) as u64
    }

    #[inline]
    fn evict_item(&mut self, cx: &mut StoreAccess, found: &Found, queue: Queue) {
        if found.header.expiry <= cx.now.seconds {
            return cx.expire(found);
        }
        let cause =
            if found.header.mark() == Use::Never { Cause::Unused(queue) } else { Cause::Forced(queue) };
        cx.count_eviction(found, cause);
        if queue != Queue::Cold {
            self.ghosts.remember(found.hash, self.policy.note_eviction(queue, cx.items.size(found)));
        }
        cx.items.note_eviction(found, cx.now.seconds.saturating_sub(found.header.last_access));
        cx.items.remove(found);
    }
}
