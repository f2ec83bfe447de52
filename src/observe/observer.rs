//! The one place where a shard's thread tells what happened to which key, and for whom.
//!
//! A request asks [`Observer::is_due`], which costs a branch. Only those that somebody listens for
//! take the longer way, through [`Observer::expect`] and [`Observer::record`].

use std::fmt::Display;
use std::sync::Arc;

use super::peer::{CloseReason, Peer};
use super::prefixes::Prefixes;
use super::watch::lines::{self, Access};
use super::watch::{Audience, Publisher, Watcher};
use crate::base::countdown::Countdown;
use crate::base::counters::Counters;
use crate::base::operation::{Item, Now, Op, Outcome};
use crate::base::removals::Cause;
use crate::config::Config;
use crate::protocol::Topic;

/// The watchers that want the lines of one request.
#[derive(Clone, Copy)]
pub struct Interest {
    lookup: Audience,
    store: Audience,
    delete: Audience,
}

impl Interest {
    /// Whether `record` needs to know what the key held before the request.
    pub fn needs_before(self) -> bool {
        !self.lookup.is_empty() || !self.delete.is_empty()
    }

    pub fn needs_after(self) -> bool {
        !self.store.is_empty()
    }
}

/// What a key held around a request, as far as its [`Interest`] needs that.
#[derive(Default)]
pub struct Change {
    pub before: Option<Item<'static>>,
    pub after: Option<Item<'static>>,
    pub offered_len: usize,
}

pub struct Observer {
    reads: Countdown,
    sees_writes: bool,
    is_detailed: bool,
    detail: Prefixes,
    publisher: Publisher,
}

impl Observer {
    pub fn new(config: &Config, seed: u64, counters: &mut Counters) -> Self {
        let delimiter = config.prefix_delimiter.unwrap_or(b':');
        let mut observer = Self {
            reads: Countdown::new(0, seed),
            sees_writes: false,
            is_detailed: false,
            detail: Prefixes::new(delimiter),
            publisher: Publisher::new(config.worker_buffer_bytes, seed),
        };
        observer.set_detailed(config.prefix_delimiter.is_some(), counters);
        observer
    }

    /// Call it once for each request, and `expect` and `record` for that if it says so.
    #[inline(always)]
    pub fn is_due(&mut self, is_read: bool) -> bool {
        if is_read { self.reads.is_due() } else { self.sees_writes }
    }

    pub fn expect(&mut self, key: &[u8], op: &Op) -> Interest {
        let mut audience = |topic, applies: bool| match applies {
            true => self.publisher.audience(topic, Some(key)),
            false => Audience::default(),
        };
        Interest {
            lookup: audience(Topic::Fetchers, !matches!(op, Op::Refuse(_))),
            store: audience(Topic::Mutations, matches!(op, Op::Write(_) | Op::Refuse(_) | Op::Count(_))),
            delete: audience(Topic::Deletions, matches!(op, Op::Delete(delete) if !delete.invalidate)),
        }
    }

    pub fn record(&mut self, interest: Interest, access: &Access, change: &Change) {
        let Access { key, options, outcome, now, .. } = *access;
        if options.op.is_read() {
            self.reads.restart();
        }
        if self.is_detailed {
            self.detail.record(key, &options.op, outcome);
        }
        if !interest.lookup.is_empty() {
            self.publisher.publish(interest.lookup, now, lines::item_get(access, change.before));
        }
        if !interest.store.is_empty() {
            self.publisher.publish(
                interest.store,
                now,
                lines::item_store(access, change.offered_len, change.after),
            );
        }
        if *outcome == Outcome::Deleted {
            self.publisher.publish(interest.delete, now, lines::deleted(access, change.before));
        }
    }

    /// Takes the evictions and expiries that the partitions have listed.
    #[inline]
    pub fn take_removals(&mut self, counters: &mut Counters, now: Now) {
        if !counters.removals.is_empty() {
            self.drain_removals(counters, now);
        }
    }

    fn drain_removals(&mut self, counters: &mut Counters, now: Now) {
        counters.removals.drain(|key, removal| {
            let topic = if removal.cause == Cause::Expired { Topic::Expirations } else { Topic::Evictions };
            let audience = self.publisher.audience(topic, Some(key));
            self.publisher.publish(audience, now, lines::removal(key, removal, now));
        });
    }

    /// A connection has opened, or has closed for a reason.
    pub fn note_connection(&mut self, peer: &Peer, closed: Option<CloseReason>, now: Now) {
        let audience = self.publisher.audience(Topic::Connections, None);
        self.publisher.publish(audience, now, lines::connection(peer, closed));
    }

    /// A command removes all keys with a prefix, which may be empty.
    pub fn note_purge(&mut self, prefix: &[u8], now: Now, line: impl Display) {
        let audience = self.publisher.audience_of_purge(prefix);
        self.publisher.publish(audience, now, line);
    }

    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        !self.publisher.is_idle()
    }

    /// Connections open and close between turns too.
    #[inline(always)]
    pub fn has_unflushed_lines(&self) -> bool {
        self.publisher.has_unflushed_lines()
    }

    pub fn add_watcher(&mut self, watcher: Arc<Watcher>, counters: &mut Counters) {
        self.publisher.add(watcher);
        self.tune(counters);
    }

    /// Hands the watchers their lines, and names the shards that must take another turn to send them.
    pub fn flush(&mut self, counters: &mut Counters, now: Now, to_nudge: &mut Vec<usize>) {
        self.take_removals(counters, now);
        self.publisher.flush(counters, to_nudge);
        self.tune(counters);
    }

    /// Turns `stats detail` on or off.
    pub fn set_detailed(&mut self, is_on: bool, counters: &mut Counters) {
        self.is_detailed = is_on;
        self.tune(counters);
    }

    pub fn detail(&self) -> &Prefixes {
        &self.detail
    }

    pub fn reset_stats(&mut self) {
        self.detail.clear();
    }

    /// Asks for no more events than somebody listens for.
    fn tune(&mut self, counters: &mut Counters) {
        let topics = self.publisher.topics();
        let sees_reads = self.is_detailed || topics.has(Topic::Fetchers);
        self.sees_writes = sees_reads || topics.has(Topic::Mutations) || topics.has(Topic::Deletions);
        self.reads.set_rarity(if sees_reads { 0 } else { Countdown::NEVER });
        let eviction_rarity = if topics.has(Topic::Evictions) { 0 } else { Countdown::NEVER };
        counters.removals.listen(eviction_rarity, topics.has(Topic::Expirations));
    }
}
