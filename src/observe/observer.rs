//! The one place where a shard's thread tells what happened to which key, and for whom.
//!
//! A request asks [`Observer::is_due`], which costs a branch. Only those that somebody listens for, and
//! a sample of the others, take the longer way through [`Observer::expect`] and [`Observer::record`].

use std::fmt::Display;
use std::sync::Arc;

use super::detail::{Detail, DetailRecorder};
use super::peer::{CloseReason, Peer};
use super::usage::{Grouping, Samples, SamplingPace, Usage};
use super::watch::lines::{self, ObservedRequest};
use super::watch::{Audience, Publisher, Watcher};
use crate::base::countdown::Countdown;
use crate::base::counters::Counters;
use crate::base::operation::{Item, Now, Op, Outcome};
use crate::base::removals::Cause;
use crate::base::tenant::Tenant;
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
    writes: Countdown,
    sees_reads: bool,
    sees_writes: bool,
    /// Whether the keys of removals are stored keys.
    has_tenants: bool,
    read_samples: Samples,
    write_samples: Samples,
    eviction_samples: Samples,
    detail: DetailRecorder,
    publisher: Publisher,
}

impl Observer {
    pub fn new(config: &Config, has_tenants: bool, seed: u64, now: Now, counters: &mut Counters) -> Self {
        let samples = |pace| Samples::new(config.delimiter(), pace, now.micros, !seed);
        let mut observer = Self {
            reads: Countdown::new(0, seed),
            writes: Countdown::new(0, seed),
            sees_reads: false,
            sees_writes: false,
            has_tenants,
            read_samples: samples(SamplingPace::FINE),
            write_samples: samples(SamplingPace::ROUGH),
            eviction_samples: samples(SamplingPace::FINE),
            detail: DetailRecorder::new(config.delimiter(), config.prefix_delimiter.is_some()),
            publisher: Publisher::new(config.worker_buffer_bytes, seed),
        };
        observer.tune(counters);
        observer
    }

    /// Call it once for each request, and `expect` and `record` for that if it says so.
    #[inline(always)]
    pub fn is_due(&mut self, is_read: bool) -> bool {
        if is_read { self.reads.is_due() } else { self.writes.is_due() }
    }

    pub fn expect(&mut self, tenant: Tenant, key: &[u8], op: &Op) -> Interest {
        let mut audience = |topic, applies: bool| match applies {
            true => self.publisher.audience(topic, tenant, key),
            false => Audience::default(),
        };
        Interest {
            lookup: audience(Topic::Fetchers, !matches!(op, Op::Refuse(_))),
            store: audience(Topic::Mutations, matches!(op, Op::Write(_) | Op::Refuse(_) | Op::Count(_))),
            delete: audience(Topic::Deletions, matches!(op, Op::Delete(delete) if !delete.invalidate)),
        }
    }

    pub fn record(&mut self, interest: Interest, access: &ObservedRequest, change: &KeyChange) {
        let ObservedRequest { key, options, outcome, now, peer } = *access;
        if options.op.is_read() {
            let is_hit = matches!(outcome, Outcome::Found(item) if !item.created);
            self.read_samples.add((peer.tenant, key), self.reads.restart(), is_hit);
        } else if let rarity = self.writes.restart()
            && options.op.may_change()
        {
            self.write_samples.add((peer.tenant, key), rarity, false);
        }
        self.tune_requests();
        if self.detail.is_on_for_any() {
            self.detail.record(peer.tenant, key, &options.op, outcome);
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
            let (tenant, key) = if self.has_tenants { Tenant::split(key) } else { (Tenant::DEFAULT, key) };
            let topic = if removal.cause == Cause::Expired { Topic::Expirations } else { Topic::Evictions };
            if !matches!(removal.cause, Cause::Expired | Cause::Spilled) {
                self.eviction_samples.add((tenant, key), removal.rarity, false);
            }
            let audience = self.publisher.audience(topic, tenant, key);
            self.publisher.publish(audience, now, lines::removal(key, removal, now));
        });
        self.tune(counters);
    }

    /// A connection has opened, or has closed for a reason.
    pub fn note_connection(&mut self, peer: &Peer, closed: Option<CloseReason>, now: Now) {
        let audience = self.publisher.audience_of_connection(|viewer| viewer.sees(peer));
        self.publisher.publish(audience, now, lines::connection(peer, closed));
    }

    /// A connection has turned out to be a tenant's, so it is new to that tenant's watchers.
    pub fn note_admission(&mut self, peer: &Peer, now: Now) {
        let audience = self.publisher.audience_of_connection(|viewer| !viewer.sees_all && viewer.sees(peer));
        self.publisher.publish(audience, now, lines::connection(peer, None));
    }

    /// A command removes all of a tenant's keys with a prefix, which may be empty.
    pub fn note_purge(&mut self, tenant: Tenant, prefix: &[u8], now: Now, line: impl Display) {
        let audience = self.publisher.audience_of_purge(tenant, prefix);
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
    pub fn set_detailed(&mut self, tenant: Tenant, is_on: bool, counters: &mut Counters) {
        self.detail.switch(self.has_tenants.then_some(tenant), is_on);
        self.tune(counters);
    }

    pub fn detail(&self, tenant: Tenant) -> Detail {
        self.detail.of(tenant)
    }

    pub fn add_samples_to(&self, usage: &mut Usage, tenant: Tenant, grouping: Grouping, now: Now) {
        let samples = [&self.read_samples, &self.write_samples, &self.eviction_samples];
        usage.add_samples(samples, tenant, grouping, now.micros);
    }

    fn samples(&mut self) -> [&mut Samples; 3] {
        [&mut self.read_samples, &mut self.write_samples, &mut self.eviction_samples]
    }

    /// Call it once a second.
    pub fn age(&mut self, counters: &mut Counters, now: Now) {
        self.samples().into_iter().for_each(|samples| samples.age(now.micros));
        self.tune(counters);
    }

    pub fn reset_stats(&mut self, tenant: Tenant, counters: &mut Counters, now: Now) {
        self.take_removals(counters, now);
        self.detail.clear(tenant);
        self.samples().into_iter().for_each(|samples| samples.clear(tenant, now.micros));
        self.tune(counters);
    }

    /// For a tenant that has been removed.
    pub fn forget(&mut self, tenant: Tenant, counters: &mut Counters, now: Now) {
        self.detail.forget(tenant);
        self.reset_stats(tenant, counters, now);
    }

    /// Asks for no more events than somebody listens for.
    fn tune(&mut self, counters: &mut Counters) {
        let topics = self.publisher.topics();
        self.sees_reads = self.detail.is_on_for_any() || topics.has(Topic::Fetchers);
        self.sees_writes = self.sees_reads || topics.has(Topic::Mutations) || topics.has(Topic::Deletions);
        self.tune_requests();
        let eviction_rarity = if topics.has(Topic::Evictions) { 0 } else { self.eviction_samples.rarity() };
        counters.removals.listen(eviction_rarity, topics.has(Topic::Expirations));
    }

    fn tune_requests(&mut self) {
        self.reads.set_rarity(if self.sees_reads { 0 } else { self.read_samples.rarity() });
        self.writes.set_rarity(if self.sees_writes { 0 } else { self.write_samples.rarity() });
    }
}
