//! The one place where a shard's thread tells what happened to which key, and for whom.
//!
//! A request asks [`Observer::is_due`], which costs a branch. Only those that somebody listens for, and
//! a sample of the reads, take the longer way through [`Observer::expect`] and [`Observer::record`].

use std::fmt::Display;
use std::sync::Arc;

use super::detail::Detail;
use super::peer::{CloseReason, Peer};
use super::usage::{Grouping, Samples, Usage};
use super::watch::lines::{self, ObservedRequest};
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
pub struct KeyChange {
    pub before: Option<Item<'static>>,
    pub after: Option<Item<'static>>,
    pub offered_len: usize,
}

pub struct Observer {
    reads: Countdown,
    sees_reads: bool,
    sees_writes: bool,
    read_samples: Samples,
    eviction_samples: Samples,
    is_detailed: bool,
    detail: Detail,
    publisher: Publisher,
}

impl Observer {
    pub fn new(config: &Config, seed: u64, now: Now, counters: &mut Counters) -> Self {
        let delimiter = config.delimiter();
        let mut observer = Self {
            reads: Countdown::new(0, seed),
            sees_reads: false,
            sees_writes: false,
            read_samples: Samples::new(delimiter, now.micros, !seed),
            eviction_samples: Samples::new(delimiter, now.micros, !seed),
            is_detailed: false,
            detail: Detail::new(delimiter),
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

    pub fn record(&mut self, interest: Interest, access: &ObservedRequest, change: &KeyChange) {
        let ObservedRequest { key, options, outcome, now, .. } = *access;
        if options.op.is_read() {
            let is_hit = matches!(outcome, Outcome::Found(item) if !item.created);
            self.read_samples.add(key, self.reads.restart(), is_hit);
            self.tune_reads();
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
            if !matches!(removal.cause, Cause::Expired | Cause::Spilled) {
                self.eviction_samples.add(key, removal.rarity, false);
            }
            let audience = self.publisher.audience(topic, Some(key));
            self.publisher.publish(audience, now, lines::removal(key, removal, now));
        });
        self.tune(counters);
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

    pub fn detail(&self) -> &Detail {
        &self.detail
    }

    pub fn add_samples_to(&self, usage: &mut Usage, grouping: Grouping, now: Now) {
        usage.add_samples(&self.read_samples, &self.eviction_samples, grouping, now.micros);
    }

    /// Call it once a second.
    pub fn age(&mut self, counters: &mut Counters, now: Now) {
        self.read_samples.age(now.micros);
        self.eviction_samples.age(now.micros);
        self.tune(counters);
    }

    pub fn reset_stats(&mut self, counters: &mut Counters, now: Now) {
        self.take_removals(counters, now);
        self.detail.clear();
        self.read_samples.clear(now.micros);
        self.eviction_samples.clear(now.micros);
        self.tune(counters);
    }

    /// Asks for no more events than somebody listens for.
    fn tune(&mut self, counters: &mut Counters) {
        let topics = self.publisher.topics();
        self.sees_reads = self.is_detailed || topics.has(Topic::Fetchers);
        self.sees_writes = self.sees_reads || topics.has(Topic::Mutations) || topics.has(Topic::Deletions);
        self.tune_reads();
        let eviction_rarity = if topics.has(Topic::Evictions) { 0 } else { self.eviction_samples.rarity() };
        counters.removals.listen(eviction_rarity, topics.has(Topic::Expirations));
    }

    fn tune_reads(&mut self) {
        self.reads.set_rarity(if self.sees_reads { 0 } else { self.read_samples.rarity() });
    }
}
