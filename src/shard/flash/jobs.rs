//! The reads that a shard has started, on their way to the disk and back.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::counters::Event;
use crate::shard::context::Context;
use crate::store::Pool;
use crate::store::flash_read::{Read, ReadFailure};
use crate::sys::ring::ReadTarget;

/// With this many under way, no more start.
const UNDER_WAY_MAX: usize = 256;
/// A client that has waited this long for the disk gets a miss.
pub const READ_TIMEOUT_MICROS: u64 = 5_000_000;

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
        let (unstarted, for_disk, finished) = Default::default();
        Self {
            pool: Arc::clone(pool),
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
        self.try_start(Box::new(Job { owner, read, has_reached_disk: false }));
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
        std::mem::take(&mut self.unstarted).into_iter().for_each(|job| self.try_start(job));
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
        !self.unstarted.is_empty()
    }
}
