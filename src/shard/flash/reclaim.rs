//! Moves the stubs of a shard's own partition out of the extent that the flash tier wants back.

use std::collections::VecDeque;

use slab::Slab;

use super::jobs::{Jobs, Owner};
use crate::base::counters::{Counters, Event};
use crate::shard::context::Context;
use crate::shard::route::{Attempt, Router};
use crate::store::Read;
use crate::store::Store;
use crate::store::flash::{Flash, HUNG_MICROS, Victim};

/// What rescues may have of the disk's queue and of memory, so that clients' reads come first.
const RESCUES_MAX: usize = 32;
const RESCUE_BYTES_MAX: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReclaimState {
    Scanning {
        cursor: u32,
    },
    /// A pass has ended. If stubs are left once its rescues have, they were moved meanwhile: another pass follows.
    Rescuing,
    Done,
}

/// A rescue that the disk has.
struct Reading {
    device: usize,
    bytes: usize,
    /// `None` once the tier has been told that it hangs.
    due_micros: Option<u64>,
}

pub struct Reclaim {
    shard: usize,
    victim: Option<Victim>,
    /// That of the victim.
    device: usize,
    state: ReclaimState,
    unstarted: Vec<Read>,
    reading: Slab<Reading>,
    finished: VecDeque<Read>,
    /// The partition was taken, or the write buffers were full.
    is_kept_waiting: bool,
}

impl Reclaim {
    pub fn new(shard: usize) -> Self {
        let (unstarted, reading, finished) = Default::default();
        let (victim, state) = (None, ReclaimState::Done);
        Self { shard, victim, device: 0, state, unstarted, reading, finished, is_kept_waiting: false }
    }

    pub fn finish(&mut self, number: usize, read: Read, flash: &Flash, counters: &mut Counters) {
        if let Reading { device, due_micros: None, .. } = self.reading.remove(number) {
            flash.devices.note_hung_read(device, true);
        }
        match self.victim {
            Some(victim) if victim.extent == read.extent() => self.finished.push_back(read),
            _ => counters.count(Event::FlashRewriteSkipped),
        }
    }

    pub fn run(&mut self, flash: &Flash, router: &mut Router, jobs: &mut Jobs, cx: &mut Context) {
        if flash.victim() != self.victim {
            self.change_victim(flash, &mut cx.counters);
        }
        for (_, reading) in &mut self.reading {
            if reading.due_micros.take_if(|due| cx.now.micros >= *due).is_some() {
                flash.devices.note_hung_read(reading.device, false);
            }
        }
        if self.needs_partition() {
            let shard = self.shard;
            let step = |store: &mut Store, cx: &mut Context| self.step(flash, store, &mut cx.counters);
            self.is_kept_waiting = router.visit(shard, Attempt::Spinning, cx, step) != Some(true);
            cx.observer.take_removals(&mut cx.counters, cx.now);
        }
        while !self.unstarted.is_empty() && self.has_room() {
            let read = self.unstarted.pop().expect("checked above");
            let (bytes, due_micros) = (read.page_bytes(), Some(cx.now.micros + HUNG_MICROS));
            let number = self.reading.insert(Reading { device: self.device, bytes, due_micros });
            jobs.start(Owner::Rescue(number), read, cx.now.micros);
        }
    }

    /// The last one is empty, or has been given up because its device is in trouble.
    fn change_victim(&mut self, flash: &Flash, counters: &mut Counters) {
        counters.add(Event::FlashRewriteSkipped, self.unstarted.len() + self.finished.len());
        self.unstarted.clear();
        self.finished.clear();
        self.victim = flash.victim();
        self.device = self.victim.map_or(0, |victim| flash.layout().device_of(victim.extent));
        self.state =
            if self.victim.is_some() { ReclaimState::Scanning { cursor: 0 } } else { ReclaimState::Done };
    }

    /// The sizes of the rescues that have started and are not rewritten yet, but for those that hang elsewhere.
    fn started(&self) -> impl Iterator<Item = usize> {
        let reading = self.reading.iter().filter(|(_, reading)| reading.device == self.device);
        reading.map(|(_, reading)| reading.bytes).chain(self.finished.iter().map(Read::page_bytes))
    }

    fn has_room(&self) -> bool {
        self.started().count() < RESCUES_MAX && self.started().sum::<usize>() < RESCUE_BYTES_MAX
    }

    fn has_rescues(&self) -> bool {
        !self.unstarted.is_empty() || self.started().next().is_some()
    }

    fn needs_partition(&self) -> bool {
        !self.finished.is_empty()
            || match self.state {
                ReclaimState::Scanning { .. } => self.unstarted.is_empty(),
                ReclaimState::Rescuing => !self.has_rescues(),
                ReclaimState::Done => false,
            }
    }

    /// False if a rewrite must wait.
    fn step(&mut self, flash: &Flash, store: &mut Store, counters: &mut Counters) -> bool {
        while self.finished.pop_front_if(|read| store.flash().rewrite(counters, read)).is_some() {}
        let victim = self
            .victim
            .filter(|&victim| store.flash().has_stubs_in(victim.extent) && flash.is_current(victim));
        self.state = match (victim, self.state) {
            (None, _) => ReclaimState::Done,
            (Some(victim), ReclaimState::Scanning { cursor }) if self.unstarted.is_empty() => {
                let next = store.flash().reclaim(counters, victim, cursor, &mut self.unstarted);
                self.unstarted.reverse();
                next.map_or(ReclaimState::Rescuing, |cursor| ReclaimState::Scanning { cursor })
            }
            (_, ReclaimState::Rescuing) if !self.has_rescues() => ReclaimState::Scanning { cursor: 0 },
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

    /// Whether it has reads that may yet turn out to hang.
    pub fn is_reading(&self) -> bool {
        self.reading.iter().any(|(_, reading)| reading.due_micros.is_some())
    }
}
