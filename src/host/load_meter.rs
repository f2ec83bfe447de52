//! Measures, once a second, how much a shard's thread has run and has waited for a CPU.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use nix::time::ClockId;

use crate::shard::ThreadLoad;

pub struct LoadMeter {
    /// Without it, the wait is not known.
    schedstat: Option<File>,
    /// Nanoseconds of running and of waiting, and when they were read.
    last: ([u64; 2], Instant),
    spun_micros: u64,
}

impl LoadMeter {
    /// It measures the thread that calls this.
    pub fn start() -> Self {
        let schedstat = File::open("/proc/thread-self/schedstat").ok();
        Self { last: (read(schedstat.as_ref()), Instant::now()), schedstat, spun_micros: 0 }
    }

    /// Time that `--spin` has spent on finding nothing to do is no load.
    pub fn note_spin(&mut self, micros: u64) {
        self.spun_micros += micros;
    }

    /// The load since the last call.
    pub fn take(&mut self) -> ThreadLoad {
        let ([ran, waited], now) = (read(self.schedstat.as_ref()), Instant::now());
        let ([had_run, had_waited], since) = std::mem::replace(&mut self.last, ([ran, waited], now));
        // A moment's burst, as at the start, must not pass for a second's.
        let micros = (now - since).max(Duration::from_secs(1)).as_micros() as u64;
        let spun = std::mem::take(&mut self.spun_micros) * 1000;
        let running = (ran.saturating_sub(had_run + spun) / micros) as u32;
        ThreadLoad { running, waiting: (waited.saturating_sub(had_waited) / micros) as u32 }
    }
}

fn read(schedstat: Option<&File>) -> [u64; 2] {
    let ran = ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(0, |time| Duration::from(time).as_nanos() as u64);
    let waited = schedstat.and_then(|file| {
        let mut text = [0; 64];
        let len = file.read_at(&mut text, 0).ok()?;
        str::from_utf8(&text[..len]).ok()?.split(' ').nth(1)?.parse().ok()
    });
    [ran, waited.unwrap_or(0)]
}
