//! The threads that save or load. They tell the log and the service manager how far they have come.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use core_affinity::CoreId;

use crate::base::operation::Now;
use crate::host::clock::{Clock, instant};
use crate::host::notify;
use crate::transfer::link::Workers;

const SECONDS_PER_LINE: u64 = 2;
const FLASH_PAUSE: Duration = Duration::from_micros(200);

pub struct FileThreads<'a> {
    verb: &'static str,
    /// Those of the shards, which do not run meanwhile.
    cpus: &'a [Option<usize>],
    clock: Clock,
    started: Instant,
    items: AtomicU64,
    lines: AtomicU64,
}

impl<'a> FileThreads<'a> {
    pub fn new(verb: &'static str, cpus: &'a [Option<usize>], clock: Clock) -> Self {
        notify::progress(verb);
        Self { verb, cpus, clock, started: instant(), items: 0.into(), lines: 0.into() }
    }

    pub fn summary(&self, bytes: u64) -> String {
        format!("{:.1} MB in {:.2} s", bytes as f64 / 1e6, (instant() - self.started).as_secs_f64())
    }
}

impl Workers for FileThreads<'_> {
    fn now(&self) -> Now {
        { self.clock }.now()
    }

    fn pause(&self) {
        thread::sleep(FLASH_PAUSE);
    }

    fn run_all(&self, count: usize, job: &(dyn Fn(usize) + Sync)) {
        thread::scope(|scope| {
            for (number, &cpu) in self.cpus[..count].iter().enumerate() {
                let run = move || {
                    cpu.map(|id| core_affinity::set_for_current(CoreId { id }));
                    job(number);
                };
                // A limit on threads must not cost the cache.
                if thread::Builder::new().name(self.verb.into()).spawn_scoped(scope, run).is_err() {
                    job(number);
                }
            }
        });
    }

    fn advance(&self, items: u64, total: u64) {
        let done = self.items.fetch_add(items, Relaxed) + items;
        let due = (instant() - self.started).as_secs() / SECONDS_PER_LINE;
        if self.lines.fetch_max(due, Relaxed) < due {
            let line = format!("{}: {done} of {total} items", self.verb);
            log::info!("{line}");
            notify::progress(&line);
        }
    }
}
