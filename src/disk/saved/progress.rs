//! Tells the log and the service manager how far a long save or load has come.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use crate::host::clock::instant;
use crate::host::notify;

const SECONDS_PER_LINE: u64 = 2;

pub struct ProgressLog {
    verb: &'static str,
    started: Instant,
    pub total_items: AtomicU64,
    items: AtomicU64,
    lines: AtomicU64,
}

impl ProgressLog {
    pub fn start(verb: &'static str, total_items: u64) -> Self {
        notify::progress(verb);
        let (items, lines) = Default::default();
        Self { verb, started: instant(), total_items: total_items.into(), items, lines }
    }

    pub fn advance(&self, items: u64) {
        let done = self.items.fetch_add(items, Relaxed) + items;
        let due = (instant() - self.started).as_secs() / SECONDS_PER_LINE;
        if self.lines.fetch_max(due, Relaxed) < due {
            let line = format!("{}: {done} of {} items", self.verb, self.total_items.load(Relaxed));
            log::info!("{line}");
            notify::progress(&line);
        }
    }

    pub fn summary(&self, bytes: u64) -> String {
        format!("{:.1} MB in {:.2} s", bytes as f64 / 1e6, (instant() - self.started).as_secs_f64())
    }
}
