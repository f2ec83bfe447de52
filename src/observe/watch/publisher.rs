//! One shard's side of all watchers: it filters, writes each line once, and hands lines over in chunks.

use std::fmt::Display;
use std::io::Write;
use std::mem;
use std::sync::Arc;

use super::watcher::Watcher;
use crate::base::counters::{Counters, Event};
use crate::base::operation::Now;
use crate::base::tenant::Tenant;
use crate::observe::peer::Viewer;
use crate::protocol::{Topic, Topics};

/// A line is not even written for a watcher that has less room than this.
const USUAL_LINE_BYTES: usize = 256;

/// The watchers that want a line, one bit each. Good until the publisher is flushed or added to.
#[derive(Clone, Copy, Default)]
pub struct Audience(u32);

impl Audience {
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }
}

struct WatcherBuffer {
    watcher: Arc<Watcher>,
    lines: Vec<u8>,
    skipped: u64,
}

pub struct Publisher {
    targets: Vec<WatcherBuffer>,
    topics: Topics,
    /// In all outlets together.
    gathered_bytes: usize,
    gathered_bytes_max: usize,
    line: Vec<u8>,
    random: fastrand::Rng,
    /// Since the last flush.
    sent: usize,
    skipped: usize,
    to_nudge: Vec<usize>,
}

impl Publisher {
    pub fn new(gathered_bytes_max: usize, seed: u64) -> Self {
        Self {
            targets: Vec::new(),
            topics: Topics::default(),
            gathered_bytes: 0,
            gathered_bytes_max,
            line: Vec::new(),
            random: fastrand::Rng::with_seed(seed),
            sent: 0,
            skipped: 0,
            to_nudge: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.targets.is_empty()
    }

    #[inline(always)]
    pub fn has_unflushed_lines(&self) -> bool {
        self.gathered_bytes > 0
    }

    /// What any watcher wants.
    pub fn topics(&self) -> Topics {
        self.topics
    }

    pub fn add(&mut self, watcher: Arc<Watcher>) {
        self.targets.push(WatcherBuffer { watcher, lines: Vec::new(), skipped: 0 });
        self.drop_closed();
    }

    fn drop_closed(&mut self) {
        self.targets.retain(|outlet| !outlet.watcher.is_closed());
        self.topics =
            self.targets.iter().fold(Topics::default(), |all, outlet| all.union(outlet.watcher.topics));
    }

    fn select(
        &mut self,
        topic: Topic,
        mut wants: impl FnMut(&Watcher, &mut fastrand::Rng) -> bool,
    ) -> Audience {
        let mut audience = 0;
        if self.topics.has(topic) {
            for (bit, WatcherBuffer { watcher, .. }) in self.targets.iter().enumerate() {
                audience |= u32::from(watcher.topics.has(topic) && wants(watcher, &mut self.random)) << bit;
            }
        }
        Audience(audience)
    }

    /// Who wants a line about this key.
    pub fn audience(&mut self, topic: Topic, tenant: Tenant, key: &[u8]) -> Audience {
        self.select(topic, |watcher, random| {
            watcher.viewer.tenant == tenant && key.starts_with(&watcher.prefix) && watcher.picks(random)
        })
    }

    pub fn audience_of_connection(&mut self, is_shown_to: impl Fn(Viewer) -> bool) -> Audience {
        self.select(Topic::Connections, |watcher, random| {
            is_shown_to(watcher.viewer) && watcher.picks(random)
        })
    }

    /// Who is concerned when all keys with this prefix are removed. That is too rare to sample.
    pub fn audience_of_purge(&mut self, tenant: Tenant, prefix: &[u8]) -> Audience {
        self.select(Topic::Deletions, |watcher, _| {
            watcher.viewer.tenant == tenant
                && (prefix.starts_with(&watcher.prefix) || watcher.prefix.starts_with(prefix))
        })
    }

    pub fn publish(&mut self, Audience(mut audience): Audience, now: Now, facts: impl Display) {
        self.line.clear();
        while audience != 0 {
            let WatcherBuffer { watcher, lines, skipped } =
                &mut self.targets[audience.trailing_zeros() as usize];
            audience &= audience - 1;
            if self.line.is_empty() && watcher.has_room(USUAL_LINE_BYTES) {
                let (micros, number) = (watcher.epoch_micros + now.micros, watcher.number_line());
                writeln!(
                    self.line,
                    "ts={}.{:06} gid={number} {facts}",
                    micros / 1_000_000,
                    micros % 1_000_000
                )
                .expect("a vector takes any write");
            }
            if !self.line.is_empty() && watcher.try_reserve(self.line.len()) {
                lines.extend_from_slice(&self.line);
                self.gathered_bytes += self.line.len();
                self.sent += 1;
            } else {
                *skipped += 1;
                self.skipped += 1;
            }
        }
        if self.gathered_bytes >= self.gathered_bytes_max {
            self.hand_over();
        }
    }

    fn hand_over(&mut self) {
        self.gathered_bytes = 0;
        for WatcherBuffer { watcher, lines, skipped } in &mut self.targets {
            if watcher.post(mem::take(lines), mem::take(skipped)) {
                self.to_nudge.push(watcher.shard);
            }
        }
    }

    /// Hands over all lines, and names the shards that must take another turn to send them.
    pub fn flush(&mut self, counters: &mut Counters, to_nudge: &mut Vec<usize>) {
        self.hand_over();
        to_nudge.append(&mut self.to_nudge);
        counters.add(Event::WatchLineSent, mem::take(&mut self.sent));
        counters.add(Event::WatchLineSkipped, mem::take(&mut self.skipped));
        self.drop_closed();
    }
}
