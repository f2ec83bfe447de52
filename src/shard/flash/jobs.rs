//! The reads that a shard has started, on their way to the disk and back.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use crate::base::counters::Event;
use crate::shard::context::Context;
use crate::store::Pool;
use crate::store::{Read, ReadFailure};
use crate::sys::ring::ReadTarget;

/// With this many under way, no more start.
const UNDER_WAY_MAX: usize = 256;
/// A client that has waited this long for the disk gets a miss.
pub const READ_TIMEOUT_MICROS: u64 = 5_000_000;

/// A larger read waits for RAM to be freed, if it would overdraw the limit by more than this and the reserve.
const SMALL_READ_BYTES: usize = 64 << 10;
const OVERDRAFT_BYTES: usize = 2 << 20;

/// Who waits for a read. One that may give up never uses a number twice, and is then simply not found.
#[derive(Clone, Copy)]
pub enum Owner {
    Reply { round: u64, part: usize },
    Change(u64),
    Rescue(usize),
}

pub struct Job {
    owner: Owner,
    read: Read,
    has_reached_disk: bool,
}

impl Job {
    /// The device, and the offset in its file.
    pub fn place(&self) -> (usize, u64) {
        self.read.place()
    }
}

impl ReadTarget for Job {
    fn parts(&mut self) -> Box<dyn Iterator<Item = &mut [u8]> + '_> {
        Box::new(self.read.unfilled())
    }
}

#[allow(clippy::vec_box, reason = "the kernel is given the box")]
pub struct Jobs {
    pool: Arc<Pool>,
    /// Oldest first. The first is charged to the budget, so that housekeeping makes room for it.
    awaiting_memory: VecDeque<Box<Job>>,
    charged_bytes: usize,
    /// They have found the write buffers locked.
    unstarted: Vec<Box<Job>>,
    for_disk: VecDeque<Box<Job>>,
    finished: VecDeque<Box<Job>>,
    /// By device.
    loads: Vec<DeviceActivity>,
}

#[derive(Clone, Copy, Default)]
struct DeviceActivity {
    under_way: usize,
    /// When a read last ended, or the first of those under way started.
    progress_micros: u64,
}

impl DeviceActivity {
    fn is_stalled(self, now_micros: u64) -> bool {
        self.under_way > 0 && now_micros >= self.progress_micros + READ_TIMEOUT_MICROS
    }
}

impl Jobs {
    pub fn new(pool: &Arc<Pool>, devices: usize) -> Self {
        let (awaiting_memory, unstarted, for_disk, finished) = Default::default();
        Self {
            pool: Arc::clone(pool),
            awaiting_memory,
            charged_bytes: 0,
            unstarted,
            for_disk,
            finished,
            loads: vec![DeviceActivity::default(); devices],
        }
    }

    /// The reads of a device that has stalled keep no others out.
    pub fn is_full(&self, now_micros: u64) -> bool {
        let working = self.loads.iter().filter(|load| !load.is_stalled(now_micros));
        working.map(|load| load.under_way).sum::<usize>() >= UNDER_WAY_MAX
    }

    /// Whether the device of a read has stopped answering, so that there is no point in asking it for more.
    pub fn is_stalled(&self, read: &Read, now_micros: u64) -> bool {
        self.loads[read.device()].is_stalled(now_micros)
    }

    pub fn start(&mut self, owner: Owner, read: Read, now_micros: u64) {
        let load = &mut self.loads[read.device()];
        if load.under_way == 0 {
            load.progress_micros = now_micros;
        }
        load.under_way += 1;
        // Memory may be waiting for the extent that a rescue empties.
        let may_wait = read.page_bytes() > SMALL_READ_BYTES && !matches!(owner, Owner::Rescue(_));
        let job = Box::new(Job { owner, read, has_reached_disk: false });
        if may_wait {
            self.awaiting_memory.push_back(job);
            self.start_affordable();
        } else {
            self.try_start(job);
        }
    }

    fn start_affordable(&mut self) {
        while let Some(job) = self.awaiting_memory.front() {
            let budget = &self.pool.budget;
            let uncharged_bytes = job.read.page_bytes() - self.charged_bytes;
            if budget.used() + uncharged_bytes > budget.ceiling() + budget.reserve() + OVERDRAFT_BYTES
                && budget.can_any_free_memory()
            {
                budget.charge(uncharged_bytes);
                self.charged_bytes += uncharged_bytes;
                return;
            }
            if self.charged_bytes > 0 {
                budget.refund(mem::take(&mut self.charged_bytes));
            }
            let job = self.awaiting_memory.pop_front().expect("it was just looked at");
            self.try_start(job);
        }
    }

    fn try_start(&mut self, mut job: Box<Job>) {
        if job.read.start(&self.pool) { self.route(job) } else { self.unstarted.push(job) }
    }

    fn route(&mut self, job: Box<Job>) {
        if job.read.outcome().is_some() { self.finished.push_back(job) } else { self.for_disk.push_back(job) }
    }

    pub fn pop_for_disk(&mut self) -> Option<Box<Job>> {
        self.for_disk.pop_front()
    }

    pub fn return_from_disk(&mut self, mut job: Box<Job>, delivered: Option<usize>) {
        job.has_reached_disk = true;
        job.read.advance(delivered);
        self.route(job);
    }

    pub fn pop_finished(&mut self, cx: &mut Context) -> Option<(Owner, Read)> {
        self.start_affordable();
        mem::take(&mut self.unstarted).into_iter().for_each(|job| self.try_start(job));
        let Job { owner, read, has_reached_disk } = *self.finished.pop_front()?;
        let load = &mut self.loads[read.device()];
        load.under_way -= 1;
        if has_reached_disk {
            load.progress_micros = cx.now.micros;
            cx.counters.count(Event::FlashRead);
            cx.counters.add(Event::FlashBytesRead, read.page_bytes());
        }
        match read.outcome() {
            Some(Err(ReadFailure::Unreadable)) => cx.counters.count(Event::FlashUnreadable),
            Some(Err(ReadFailure::Damaged)) => cx.counters.count(Event::FlashDamaged),
            Some(Err(ReadFailure::NoMemory)) => cx.counters.count(Event::FlashNoMemory),
            _ => {}
        }
        Some((owner, read))
    }

    pub fn has_work(&self) -> bool {
        !self.finished.is_empty() || !self.for_disk.is_empty()
    }

    pub fn has_retries(&self) -> bool {
        !(self.unstarted.is_empty() && self.awaiting_memory.is_empty())
    }
}
