//! Moves the stubs of a shard's own partition out of the extent that the flash tier wants back.

use std::collections::VecDeque;

use super::jobs::{Jobs, Owner};
use crate::base::counters::Counters;
use crate::shard::context::Context;
use crate::shard::route::{Attempt, Router};
use crate::store::Store;
use crate::store::flash::{Flash, Victim};
use crate::store::flash_read::Read;

/// What rescues may have of the disk's queue and of memory, so that clients' reads come first.
const RESCUES_MAX: usize = 32;
const RESCUE_BYTES_MAX: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Scanning {
        cursor: u32,
    },
    /// A pass has ended. If stubs are left once its rescues have, they were moved meanwhile: another pass follows.
    Rescuing,
    Done,
}

pub struct Reclaim {
    shard: usize,
    victim: Option<Victim>,
    state: State,
    unstarted: Vec<Read>,
    /// From their start until they have been rewritten.
    started: usize,
    started_bytes: usize,
    finished: VecDeque<Read>,
    /// The partition was taken, or the write buffers were full.
    is_kept_waiting: bool,
}

impl Reclaim {
    pub fn new(shard: usize) -> Self {
        let (unstarted, finished) = Default::default();
        let (victim, state) = (None, State::Done);
        Self {
            shard,
            victim,
            state,
            unstarted,
            started: 0,
            started_bytes: 0,
            finished,
            is_kept_waiting: false,
        }
    }

    pub fn finish(&mut self, read: Read) {
        self.finished.push_back(read);
    }

    pub fn run(&mut self, flash: &Flash, router: &mut Router, jobs: &mut Jobs, cx: &mut Context) {
        if let victim @ Some(_) = flash.victim()
            && victim != self.victim
        {
            (self.victim, self.state) = (victim, State::Scanning { cursor: 0 });
        }
        if self.needs_partition() {
            let shard = self.shard;
            let step = |store: &mut Store, cx: &mut Context| self.step(flash, store, &mut cx.counters);
            self.is_kept_waiting = router.visit(shard, Attempt::Spinning, cx, step) != Some(true);
            cx.observer.take_removals(&mut cx.counters, cx.now);
        }
        while self.started < RESCUES_MAX
            && self.started_bytes < RESCUE_BYTES_MAX
            && let Some(read) = self.unstarted.pop()
        {
            self.started += 1;
            self.started_bytes += read.page_bytes();
            jobs.start(Owner::Rescue, read, cx.now.micros);
        }
    }

    fn needs_partition(&self) -> bool {
        !self.finished.is_empty()
            || match self.state {
                State::Scanning { .. } => self.unstarted.is_empty(),
                State::Rescuing => self.unstarted.is_empty() && self.started == 0,
                State::Done => false,
            }
    }

    /// False if a rewrite must wait.
    fn step(&mut self, flash: &Flash, store: &mut Store, counters: &mut Counters) -> bool {
        while let Some(read) = self.finished.pop_front_if(|read| store.rewrite(counters, read)) {
            self.started -= 1;
            self.started_bytes -= read.page_bytes();
        }
        let victim =
            self.victim.filter(|&victim| store.has_stubs_in(victim.extent) && flash.is_current(victim));
        self.state = match (victim, self.state) {
            (None, _) => State::Done,
            (Some(victim), State::Scanning { cursor }) if self.unstarted.is_empty() => {
                let next = store.reclaim(counters, victim, cursor, &mut self.unstarted);
                self.unstarted.reverse();
                next.map_or(State::Rescuing, |cursor| State::Scanning { cursor })
            }
            (_, State::Rescuing) if self.unstarted.is_empty() && self.started == 0 => {
                State::Scanning { cursor: 0 }
            }
            (_, state) => state,
        };
        self.finished.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.needs_partition() && !self.is_kept_waiting
    }

    pub fn has_retries(&self) -> bool {
        self.needs_partition()
    }
}
