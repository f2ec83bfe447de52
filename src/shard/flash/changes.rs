//! Rounds that have stopped at an `append`, a `prepend` or an `incr` of a value that is on flash.
//!
//! The value is read, and the round takes it along to the partition. There it returns to RAM just
//! before the request runs.

use std::collections::{BTreeMap, VecDeque};

use super::jobs::{Jobs, Owner, READ_TIMEOUT_MICROS};
use crate::base::counters::Event;
use crate::shard::context::Context;
use crate::shard::route::{Round, Router};
use crate::store::Read;

/// No further read starts while this much is being read.
const READING_BYTES_MAX: usize = 1 << 20;

struct WaitingChange {
    round: Box<Round>,
    since_micros: u64,
    bytes: usize,
}

#[derive(Default)]
pub struct Changes {
    queued: VecDeque<(WaitingChange, Read)>,
    /// Oldest first.
    reading: BTreeMap<u64, WaitingChange>,
    reading_bytes: usize,
    last_number: u64,
}

impl Changes {
    /// Each value takes RAM, so none is read unless there `is_room`.
    pub fn start(&mut self, router: &mut Router, jobs: &mut Jobs, is_room: bool, cx: &mut Context) {
        let now_micros = cx.now.micros;
        while let Some((round, read)) = router.pop_blocked() {
            self.queued.push_back((
                WaitingChange { round, since_micros: now_micros, bytes: read.page_bytes() },
                read,
            ));
        }
        while let Some(first) = self.reading.first_entry()
            && now_micros >= first.get().since_micros + READ_TIMEOUT_MICROS
        {
            let WaitingChange { round, bytes, .. } = first.remove();
            self.reading_bytes -= bytes;
            cx.counters.count(Event::FlashAbandoned);
            router.unblock(round, None);
        }
        while let Some((waiting, read)) =
            self.queued.pop_front_if(|_| is_room && self.reading_bytes < READING_BYTES_MAX)
        {
            if jobs.is_stalled(&read, now_micros) {
                cx.counters.count(Event::FlashAbandoned);
                router.unblock(waiting.round, None);
                continue;
            }
            self.last_number += 1;
            self.reading_bytes += waiting.bytes;
            self.reading.insert(self.last_number, WaitingChange { since_micros: now_micros, ..waiting });
            jobs.start(Owner::Change(self.last_number), read, now_micros);
        }
    }

    pub fn has_retries(&self) -> bool {
        !self.queued.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.reading.is_empty()
    }

    pub fn finish(&mut self, number: u64, read: Read, router: &mut Router) {
        if let Some(WaitingChange { round, bytes, .. }) = self.reading.remove(&number) {
            self.reading_bytes -= bytes;
            router.unblock(round, Some(read));
        }
    }
}
