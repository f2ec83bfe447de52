//! Carries out the eviction policy in a partition.
//!
//! The oldest items of a queue are judged together, in slices of a few microseconds. The first slices read
//! their marks. If nearly all go to the same queue, the next ones clear the marks and the segment is
//! relinked. Otherwise they move or evict the items one by one.

use std::mem;
use std::sync::Arc;

use super::ghosts::Ghosts;
use super::spill::{self, Plan, Planner, SpillTargets};
use crate::base::counters::{Counters, Event};
use crate::base::holdings::Queue;
use crate::base::operation::NEVER;
use crate::base::removals::Cause;
use crate::store::access::{StoreAccess, list_removal};
use crate::store::flash::FlashRefusal;
use crate::store::items::{Found, Items};
use crate::store::log::record::{FETCHED, Header, ON_FLASH, PUBLISHED};
use crate::store::log::{Address, Cursor, Log, Place, QueuedAt};
use crate::store::memory::arena::Arena;
use crate::store::memory::pool::Pool;
use crate::store::policy::{Policy, QueueState, Terms, Use};

/// After this many segments in a row of nothing but used items, one is evicted regardless, so that
/// a write never waits for a pass over the whole cache.
const KEPT_SEGMENTS_MAX: u32 = 256;
/// How many headers a slice reads or writes.
const SLICE_HEADERS: usize = 256;

/// The oldest items of a queue, while they are being judged.
struct Victims {
    queue: Queue,
    terms: Terms,
    targets: SpillTargets,
    spares_used: bool,
    arrival: QueuedAt,
    cursor: Cursor,
    stage: Stage,
}

enum Stage {
    /// With how many are bound for each queue, how many there are, and what they have in pages.
    Reading {
        bound_for: [usize; 4],
        count: usize,
        body_len: usize,
    },
    Relinking(Queue),
    /// They end at this offset. If more items follow there, the arrival is that of the next.
    Moving {
        end: u32,
        next: Option<QueuedAt>,
    },
}

impl Victims {
    /// `None` is out of RAM.
    #[inline(always)]
    fn destination(&self, items: &Items, found: &Found) -> Option<Queue> {
        // Reads from the hot table leave no mark, so such an item gets a second chance outside the table.
        let least = if found.header.is(PUBLISHED) { Use::Early } else { Use::Never };
        let mark = found.header.mark().max(least);
        if found.header.is(ON_FLASH) {
            return (self.spares_used && mark != Use::Never || self.targets.cold).then_some(Queue::Cold);
        }
        match self.terms.destination(mark, found.header.is(FETCHED | PUBLISHED), items.size(found)) {
            Some(to) if self.spares_used => Some(to),
            _ => (self.targets.cold && !spill::is_movable(items, found)).then_some(Queue::Cold),
        }
    }
}

pub struct Evictor {
    policy: Policy,
    ghosts: Ghosts,
    planner: Planner,
    /// Under `-M` it only moves values to flash.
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

    /// Call it before `note_use`, when a value is read for the first time.
    #[inline(never)]
    pub fn note_first_read(&mut self, items: &Items, address: Address) {
        let found = items.at(0, address);
        if found.header.mark() == Use::Never && items.queue_of(&found) == Queue::Probation {
            self.policy.note_first_read(items.size(&found));
        }
    }

    /// The mark of an item that is being used in the second `now`.
    #[inline(always)]
    pub fn note_use(&mut self, items: &Items, found: &Found, now: u32) -> Use {
        match found.header.mark() {
            Use::Late => Use::Late,
            // A hot item comes here for half of its pass.
            Use::Early if items.log().is_young(found.address.segment()) => Use::Early,
            _ => self.judge_use(items, found.address, now),
        }
    }

    /// Reads the header again, so that the caller's can stay in registers.
    #[inline(never)]
    fn judge_use(&mut self, items: &Items, address: Address, now: u32) -> Use {
        let found = items.at(0, address);
        let mark = found.header.mark();
        if items.log().segments()[address.segment() as usize].queue == Queue::Cold {
            let is_young =
                items.flash().zip(items.locator(&found)).is_some_and(|(flash, at)| flash.is_young(at));
            return if mark == Use::Never && is_young { Use::Early } else { Use::Late };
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
    pub fn seniority_micros(&self, items: &Items, now_micros: u64) -> Option<u64> {
        let log = items.log();
        if !self.evicts && !spill::is_open(items, now_micros) {
            return None;
        }
        let first = |queue| log.first_arrival(queue).map(|arrival| arrival.micros);
        let next_queue = || self.next_queue(log, now_micros);
        // A promotion frees nothing, so the turn lasts until room has been made for it.
        let is_unfinished =
            self.segments_kept > 0 && next_queue().is_some_and(|queue| queue != Queue::Probation);
        // If a flood lies in other partitions alone, the room is theirs to make.
        let is_bystander = self.policy.is_flooded() && first(Queue::Probation).is_none();
        let judged = self.judged_micros.filter(|_| is_unfinished && !is_bystander);
        // Evicting a cold item frees little, so that comes last, and only where they are what fills RAM.
        let budget = &items.pool().budget;
        let is_cold_large = || log.bytes_in(Queue::Cold) > budget.limit() / budget.partitions() / 4;
        let cold = || (self.evicts && is_cold_large()).then_some(now_micros);
        judged.or(first(Queue::Probation)).or_else(|| first(next_queue()?)).or_else(cold)
    }

    /// Does a slice of judging the oldest items of the queue that is due.
    ///
    /// False if it waits for the flash tier, which it does only if `may_wait`.
    pub fn evict(&mut self, cx: &mut StoreAccess, items: &mut Vec<Found>, may_wait: bool) -> bool {
        if let Some(victims) = self.victims.take() {
            return self.judge(cx, items, victims);
        }
        self.fit_ghosts(cx.items);
        cx.items.log_mut().find_middles();
        let (capacity, cold_bytes) = (self.capacity(cx.items), cx.items.log().bytes_in(Queue::Cold) as u64);
        self.policy.set_capacity(capacity.saturating_sub(cold_bytes).max(capacity / 16));
        cx.items.log_mut().close_older_than(self.policy.batch_span_max());
        let pool = cx.items.pool();
        if let Ok(mut balance) = pool.balance.try_lock() {
            self.policy.consult(&mut balance, pool.budget.partitions());
        }
        let (may_keep, now_micros) = (self.segments_kept < KEPT_SEGMENTS_MAX, cx.now.micros);
        let plan =
            cx.items.flash().map(|flash| self.planner.plan(cx.items, flash, capacity, may_keep, now_micros));
        let due = self.next_queue(cx.items.log(), now_micros);
        let (queue, targets) = match plan {
            _ if !self.evicts => (due, SpillTargets { flash: true, cold: true }),
            Some(Plan::Wait) if may_wait => return false,
            None | Some(Plan::Wait) => (due, SpillTargets::default()),
            Some(Plan::EvictCold) => (Some(Queue::Cold), SpillTargets::default()),
            Some(Plan::Judge(targets)) => (due, targets),
        };
        let log = cx.items.log();
        let Some((queue, oldest)) = queue.and_then(|queue| Some((queue, log.oldest(queue)?))) else {
            return true;
        };
        let arrival = log.segments()[oldest as usize].arrival;
        if queue == Queue::Probation {
            self.judged_micros = Some(arrival.micros);
        }
        let stage = Stage::Reading { bound_for: [0; 4], count: 0, body_len: 0 };
        let (cursor, terms) = (log.cursor(oldest), self.policy.terms(queue, log.bytes_in(queue) as u64));
        self.judge(
            cx,
            items,
            Victims { queue, terms, targets, spares_used: may_keep, arrival, cursor, stage },
        )
    }

    fn judge(&mut self, cx: &mut StoreAccess, items: &mut Vec<Found>, mut victims: Victims) -> bool {
        if cx.items.log().segment_at(victims.cursor).is_none() {
            return true;
        }
        match victims.stage {
            Stage::Reading { .. } => {
                victims.stage = self.read_marks(cx, &mut victims);
                self.victims = Some(victims);
            }
            Stage::Relinking(to) => self.victims = relink(cx, items, victims, to),
            Stage::Moving { end, next } => return self.move_items(cx, items, victims, (end, next)),
        }
        true
    }

    /// Returns the next stage. Large items end the victims before their segment does: once they weigh a
    /// segment, or where one is much younger than the rest.
    fn read_marks(&mut self, cx: &mut StoreAccess, victims: &mut Victims) -> Stage {
        let Stage::Reading { mut bound_for, mut count, mut body_len } = victims.stage else {
            unreachable!("it is that stage")
        };
        let Victims { queue, arrival, mut cursor, .. } = *victims;
        let (items, log) = (&*cx.items, cx.items.log());
        let (peers_until, mut stop) =
            (arrival.micros + cx.now.micros.saturating_sub(arrival.micros) / 16, None);
        for (address, record) in log.live_from(&mut cursor).take(SLICE_HEADERS) {
            let found = Found { hash: 0, address, header: Header::read(record) };
            if let Some(stored) = items.body(&found) {
                if body_len >= log.frames().frame_bytes() || stored.arrival.micros > peers_until {
                    stop = Some((address.offset() as u32, stored.arrival.max(arrival)));
                    break;
                }
                body_len += stored.body.len();
            }
            if items.flash().is_some() {
                self.planner.learn_from(items, &[found]);
            }
            count += 1;
            victims.destination(items, &found).inspect(|&to| bound_for[to as usize] += 1);
        }
        if stop.is_none() && !log.is_at_end(cursor) {
            victims.cursor = cursor;
            return Stage::Reading { bound_for, count, body_len };
        }
        victims.cursor = log.cursor(cursor.segment);

        let is_most = |part: usize| part * 8 > count * 7;
        // An unused item joins the cold queue only once, so that is no reinsertion.
        let reinserted =
            if queue == Queue::Cold { &bound_for[..] } else { &bound_for[..Queue::Cold as usize] };
        self.segments_kept = if is_most(reinserted.iter().sum()) { self.segments_kept + 1 } else { 0 };
        count_moves(cx.counters, queue, bound_for);

        // Relinking the segment saves copying nearly all of it.
        let may_relink = stop.is_none() && queue != Queue::Cold && log.is_mostly_filled(cursor.segment);
        let common = Queue::ALL.into_iter().find(|&to| is_most(bound_for[to as usize]));
        match common.or((bound_for[Queue::Cold as usize] == count).then_some(Queue::Cold)) {
            Some(to) if may_relink => Stage::Relinking(to),
            _ => Stage::Moving {
                end: stop.map_or(cursor.offset, |(end, _)| end),
                next: stop.map(|(_, next)| next),
            },
        }
    }

    /// False if an item must wait for the flash tier.
    fn move_items(
        &mut self,
        cx: &mut StoreAccess,
        items: &mut Vec<Found>,
        mut victims: Victims,
        (end, next): (u32, Option<QueuedAt>),
    ) -> bool {
        cx.items.list_slice(&mut victims.cursor, end, items);
        items.iter().for_each(|found| self.ghosts.prefetch(found.hash));
        let Victims { queue, targets, arrival, cursor, .. } = victims;
        for found in items.drain(..) {
            if let Some(to) = victims.destination(cx.items, &found) {
                let found = start_over(cx.items, found, to);
                cx.items.relocate(&found, Place::Newest(to), cx.now.micros);
            } else if !(targets.flash
                && found.header.expiry > cx.now.seconds
                && spill::is_movable(cx.items, &found))
            {
                self.evict_item(cx, &found, queue);
            } else if !self.spill_item(cx, &found, queue) {
                cx.items.log_mut().advance_start(cursor.segment, found.address.offset() as u32, arrival);
                return false;
            }
        }
        if cx.items.log().segment_at(cursor).is_none() {
        } else if cursor.offset < end {
            self.victims = Some(victims);
        } else if let Some(next) = next {
            cx.items.log_mut().advance_start(cursor.segment, end, next);
        }
        true
    }

    /// False if the item must wait.
    #[cold]
    fn spill_item(&mut self, cx: &mut StoreAccess, found: &Found, queue: Queue) -> bool {
        let size = cx.items.size(found);
        match spill::spill(cx, found) {
            Ok(()) => _ = self.policy.note_eviction(queue, size),
            Err(FlashRefusal::Stalled | FlashRefusal::Failed) if self.evicts => {
                self.evict_item(cx, found, queue)
            }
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
        if cx.counters.removals.wants_eviction() {
            let was_used = header.mark() != Use::Never;
            let cause = if was_used { Cause::Forced(queue) } else { Cause::Unused(queue) };
            list_removal(cx.counters, cx.items, found, cause);
        }
        if queue != Queue::Cold {
            self.ghosts.remember(found.hash, self.policy.note_eviction(queue, size));
        }
        cx.items.note_eviction(size, cx.now.seconds.saturating_sub(header.last_access));
        cx.items.remove(found);
    }
}

/// An item as it joins the young end of a queue.
#[inline]
fn start_over(items: &mut Items, mut found: Found, to: Queue) -> Found {
    if found.header.is(PUBLISHED) {
        found = items.withdraw(items.rediscover(found.address));
    }
    // An item that has earned protection keeps its claim when its neighbours take it elsewhere.
    if matches!(to, Queue::Protected | Queue::Cold) || found.header.mark() != Use::Late {
        found.header.set_mark(Use::Never);
    }
    found
}

/// Clears a slice of the marks, and moves the segment after the last. Returns the victims until then.
fn relink(cx: &mut StoreAccess, items: &mut Vec<Found>, mut victims: Victims, to: Queue) -> Option<Victims> {
    let live = cx.items.log().live_from(&mut victims.cursor).take(SLICE_HEADERS);
    items.extend(live.map(|(address, record)| Found { hash: 0, address, header: Header::read(record) }));
    for found in items.drain(..) {
        let found = start_over(cx.items, found, to);
        cx.items.mark(found.address, &found.header);
    }
    if !cx.items.log().is_at_end(victims.cursor) {
        return Some(victims);
    }
    cx.items.log_mut().requeue(victims.cursor.segment, to, cx.now.micros);
    None
}

fn count_moves(counters: &mut Counters, from: Queue, bound_for: [usize; 4]) {
    let [_, second_chance, protected, _] = bound_for;
    if from == Queue::Protected {
        counters.add(Event::Demoted, second_chance);
        counters.add(Event::Requeued, protected);
    } else {
        counters.add(Event::Promoted, second_chance + protected);
    }
}
