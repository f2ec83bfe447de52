//! The oldest items of a queue, which are judged together, in slices of a few microseconds.
//!
//! The first slices read their marks. If nearly all go to the same queue, the next ones clear the marks and
//! the segment is relinked. Otherwise they move or leave one by one.

use super::spill::{self, Planner, SpillTargets};
use crate::base::counters::{Counters, Event};
use crate::base::holdings::Queue;
use crate::store::access::StoreAccess;
use crate::store::items::{Found, Items};
use crate::store::log::record::{FETCHED, Header, PUBLISHED, STAYS_PLAIN};
use crate::store::log::{Cursor, Log, Place, QueuedAt};
use crate::store::policy::{Terms, Use};

/// How many headers a slice reads or writes.
const SLICE_HEADERS: usize = 256;

/// What decides where an item goes from the end of its queue.
#[derive(Clone, Copy)]
pub struct Judgement {
    pub terms: Terms,
    pub targets: SpillTargets,
    /// Otherwise the items leave whatever their marks.
    pub spares_used: bool,
}

impl Judgement {
    /// `None` is out of RAM.
    #[inline(always)]
    pub fn destination(&self, items: &Items, found: &Found) -> Option<Queue> {
        // Reads from the hot table leave no mark, so such an item gets a second chance outside the table.
        let least = if found.header.is(PUBLISHED) { Use::Early } else { Use::Never };
        let mark = found.header.mark().max(least);
        if spill::is_stub(found) {
            return (self.spares_used && mark != Use::Never || self.targets.cold).then_some(Queue::Cold);
        }
        match self.terms.destination(mark, found.header.is(FETCHED | PUBLISHED), items.plain_size(found)) {
            Some(to) if self.spares_used => Some(to),
            _ => (self.targets.cold && !spill::is_movable(items, found)).then_some(Queue::Cold),
        }
    }
}

pub struct Victims {
    queue: Queue,
    judgement: Judgement,
    arrival: QueuedAt,
    cursor: Cursor,
    stage: Stage,
}

enum Stage {
    /// With how many are bound for each queue, how many there are, and what they have in pages.
    Reading {
        bound_for: [usize; Queue::EVERY.len()],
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
    /// `None` if the queue is empty.
    pub fn oldest(log: &Log, queue: Queue, judgement: Judgement) -> Option<Self> {
        let (cursor, arrival) = (log.cursor(log.oldest(queue)?), log.first_arrival(queue)?);
        let stage = Stage::Reading { bound_for: Default::default(), count: 0, body_len: 0 };
        Some(Self { queue, judgement, arrival, cursor, stage })
    }

    /// The segment may have been freed since the last slice.
    pub fn are_gone(&self, log: &Log) -> bool {
        log.segment_at(self.cursor).is_none()
    }

    pub fn queue(&self) -> Queue {
        self.queue
    }

    pub fn are_being_read(&self) -> bool {
        matches!(self.stage, Stage::Reading { .. })
    }

    #[inline(always)]
    fn destination(&self, items: &Items, found: &Found) -> Option<Queue> {
        let reserved = || (items.ledger().is_some() && is_spared(items, found)).then_some(Queue::Reserved);
        self.judgement.destination(items, found).or_else(reserved)
    }

    /// Does a slice, and after the last says whether nearly all stay. Large items end the victims before their
    /// segment does: once they weigh a segment, or where one is much younger than the rest.
    pub fn read_marks(&mut self, cx: &mut StoreAccess, planner: &mut Planner) -> Option<bool> {
        let Stage::Reading { mut bound_for, mut count, mut body_len } = self.stage else {
            unreachable!("it is that stage")
        };
        let Victims { queue, arrival, mut cursor, .. } = *self;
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
            planner.learn_from(items, &found);
            count += 1;
            self.destination(items, &found).inspect(|&to| bound_for[to as usize] += 1);
        }
        if stop.is_none() && !log.is_at_end(cursor) {
            (self.cursor, self.stage) = (cursor, Stage::Reading { bound_for, count, body_len });
            return None;
        }
        self.cursor = log.cursor(cursor.segment);

        let is_most = |part: usize| part * 8 > count * 7;
        // An unused item joins the cold queue only once, so that is no reinsertion.
        let reinserted = &bound_for[..Queue::Cold as usize + usize::from(queue == Queue::Cold)];
        count_moves(cx.counters, queue, bound_for);

        // Relinking the segment saves copying nearly all of it.
        let may_relink = stop.is_none() && queue != Queue::Cold && log.is_mostly_filled(cursor.segment);
        let common = Queue::ALL.into_iter().find(|&to| is_most(bound_for[to as usize]));
        let sole = || [Queue::Cold, Queue::Reserved].into_iter().find(|&to| bound_for[to as usize] == count);
        self.stage = match common.or_else(sole) {
            Some(to) if may_relink => Stage::Relinking(to),
            _ => Stage::Moving {
                end: stop.map_or(cursor.offset, |(end, _)| end),
                next: stop.map(|(_, next)| next),
            },
        };
        Some(is_most(reinserted.iter().sum()))
    }

    /// Lists the next slice, once the marks have been read.
    pub fn list_slice(&mut self, items: &Items, listed: &mut Vec<Found>) {
        if let Stage::Moving { end, .. } = self.stage {
            return items.list_slice(&mut self.cursor, end, listed);
        }
        let live = items.log().live_from(&mut self.cursor).take(SLICE_HEADERS);
        listed.extend(live.map(|(address, record)| Found { hash: 0, address, header: Header::read(record) }));
    }

    /// Moves the listed items to their queues, or gives them to `remove` with whether they may spill.
    /// Returns the victims if there are more, or an error if `remove` has returned false to wait.
    #[inline]
    pub fn move_slice(
        self,
        cx: &mut StoreAccess,
        listed: &mut Vec<Found>,
        mut remove: impl FnMut(&mut StoreAccess, &Found, bool) -> bool,
    ) -> Result<Option<Self>, ()> {
        let Self { judgement: Judgement { targets, .. }, arrival, cursor, .. } = self;
        let Stage::Moving { end, next } = self.stage else { return Ok(self.relink(cx, listed)) };
        for found in listed.drain(..) {
            if let Some(to) = self.destination(cx.items, &found) {
                let found = reset_mark(cx.items, found, to);
                cx.items.relocate(&found, Place::Newest(to), cx.now.micros);
            } else if !remove(cx, &found, targets.values) {
                cx.items.log_mut().advance_start(cursor.segment, found.address.offset() as u32, arrival);
                return Err(());
            }
        }
        let is_there = !self.are_gone(cx.items.log());
        if let Some(next) = next.filter(|_| is_there && cursor.offset >= end) {
            cx.items.log_mut().advance_start(cursor.segment, end, next);
        }
        Ok((is_there && cursor.offset < end).then_some(self))
    }

    pub fn are_moving(&self) -> bool {
        matches!(self.stage, Stage::Moving { .. })
    }

    /// Clears the marks of the listed items, and moves the segment after the last slice.
    fn relink(self, cx: &mut StoreAccess, listed: &mut Vec<Found>) -> Option<Self> {
        let Stage::Relinking(to) = self.stage else { unreachable!("the marks have been read") };
        for found in listed.drain(..) {
            let found = reset_mark(cx.items, found, to);
            cx.items.mark(found.address, &found.header);
        }
        if !cx.items.log().is_at_end(self.cursor) {
            return Some(self);
        }
        cx.items.log_mut().requeue(self.cursor.segment, to, cx.now.micros);
        None
    }
}

/// Whether its tenant's reservation keeps an item.
#[inline(never)]
fn is_spared(items: &Items, found: &Found) -> bool {
    items.account_of(found).is_some_and(|(account, tenants)| account.spares(tenants))
}

/// An item as it joins the young end of a queue.
#[inline]
pub fn reset_mark(items: &mut Items, mut found: Found, to: Queue) -> Found {
    if to == Queue::Reserved {
        let tenant = items.tenant_at(found.address);
        items.ledger_mut().expect("there are tenants").open(tenant).keep_reserved();
    }
    if found.header.is(PUBLISHED) {
        found = items.withdraw(items.with_hash(found.address));
    }
    found.header.clear(STAYS_PLAIN);
    // An item that has earned protection keeps its claim when its neighbours take it elsewhere.
    if !matches!(to, Queue::Probation | Queue::SecondChance) || found.header.mark() != Use::Late {
        found.header.set_mark(Use::Never);
    }
    found
}

fn count_moves(counters: &mut Counters, from: Queue, bound_for: [usize; Queue::EVERY.len()]) {
    let [_, second_chance, protected, ..] = bound_for;
    if from == Queue::Protected {
        counters.add(Event::Demoted, second_chance);
        counters.add(Event::Requeued, protected);
    } else {
        counters.add(Event::Promoted, second_chance + protected);
    }
}
