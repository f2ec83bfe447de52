//! Goes through one tenant's items in a queue that all tenants share, oldest first.

use super::segments::SegmentTenants;
use crate::base::holdings::Queue;
use crate::base::tenant::Tenant;
use crate::store::log::{Address, Cursor, Log, QueuedAt, record};

/// How many headers and segments one step looks at.
const STEP_LOOKS: usize = 64;

pub enum HandStep {
    /// It stays there until `pass` is called or the item goes.
    Item(Address),
    Searching,
    End,
}

/// A segment that has been freed or queued anew has lost its place.
#[derive(Clone, Copy)]
struct HandPlace {
    cursor: Cursor,
    arrival: QueuedAt,
}

#[derive(Clone, Copy)]
pub struct Hand {
    queue: Queue,
    place: Option<HandPlace>,
    /// The segment after that, for when this one goes.
    next: Option<HandPlace>,
    /// What its caller has kept and removed in this queue.
    pub kept_bytes: usize,
    pub removed_bytes: usize,
    /// How many queues in a row have had nothing to remove.
    pub fruitless_queues: u8,
}

impl Default for Hand {
    fn default() -> Self {
        Self::new(Queue::Probation)
    }
}

impl Hand {
    pub fn new(queue: Queue) -> Self {
        Self { queue, place: None, next: None, kept_bytes: 0, removed_bytes: 0, fruitless_queues: 0 }
    }

    /// Goes to the start of the next queue.
    pub fn turn(&mut self) {
        let fruitless_queues = if self.removed_bytes > 0 { 0 } else { self.fruitless_queues + 1 };
        *self = Self {
            fruitless_queues,
            ..Self::new(Queue::EVERY[(self.queue as usize + 1) % Queue::EVERY.len()])
        };
    }

    pub fn queue(&self) -> Queue {
        self.queue
    }

    /// Whether it has found nothing since the start of its queue.
    pub fn is_empty_handed(&self) -> bool {
        self.kept_bytes + self.removed_bytes == 0
    }

    pub fn step(&mut self, tenant: Tenant, log: &Log, segments: &SegmentTenants) -> HandStep {
        let start = |segment: u32| HandPlace {
            cursor: log.cursor(segment),
            arrival: log.segments()[segment as usize].arrival,
        };
        let stands = |place: &HandPlace| {
            log.segment_at(place.cursor)
                .is_some_and(|it| it.queue == self.queue && it.arrival == place.arrival)
        };
        let known = self.place.filter(stands).or(self.next.filter(stands));
        let Some(mut place) = known.or_else(|| log.oldest(self.queue).map(start)) else {
            return HandStep::End;
        };
        let (mut step, mut looks) = (HandStep::Searching, 0);
        'search: while looks < STEP_LOOKS {
            if segments.may_have(place.cursor.segment, tenant) {
                for (address, bytes) in log.live_from(&mut { place.cursor }).take(STEP_LOOKS) {
                    (place.cursor.offset, looks) = (address.offset() as u32, looks + 1);
                    if Tenant::split(record::key(bytes)).0 == tenant {
                        step = HandStep::Item(address);
                        break 'search;
                    } else if looks >= STEP_LOOKS {
                        break 'search;
                    }
                }
            }
            match log.newer(place.cursor.segment) {
                Some(newer) => (place, looks) = (start(newer), looks + 1),
                None => return HandStep::End,
            }
        }
        (self.place, self.next) = (Some(place), log.newer(place.cursor.segment).map(start));
        step
    }

    /// Moves past the item that `step` has found.
    pub fn pass(&mut self, record_len: usize) {
        self.place.as_mut().expect("it has found an item").cursor.offset += record_len as u32;
    }
}
