//! Stores on a tiny pool, checked after every operation against a model. See `docs/testing.md`.

mod choices;
mod model;

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;
use shardcached::base::counters::{Counters, Event};
use shardcached::base::operation::{
    Delete, Item, Key, Mode, NEVER, Now, Op, Outcome, PAGE_BYTES, SizeLimit, Write,
};
use shardcached::base::tenant::{self, Quota, Tenant};
use shardcached::store::{Applied, Body, HotCopy, HotTable, Pool, Rules, Store, Verdict, Walk, WorkLeft};

use self::choices::Choices;
use self::model::{Answer, Call, Entry, Value};

const STEPS: usize = 40_000;
const ITEM_BYTES_MAX: usize = 64 << 10;

#[derive(Clone, Copy, Debug)]
struct Shape {
    shards: usize,
    limit: usize,
    keys: usize,
    value_len_max: usize,
    evictions: bool,
    /// Three with the same keys: `default`, one with a reservation, and one with a maximum.
    has_tenants: bool,
}

struct Slot {
    tenant: Option<Tenant>,
    /// As it is stored.
    name: Vec<u8>,
    hash: u64,
    shard: usize,
    entry: Option<Entry>,
    /// Its store's evictions when it was last seen. While that count stands, it must be there.
    evictions_seen: u64,
    visits: u32,
    has_stayed: bool,
}

struct Rig {
    shape: Shape,
    choices: Choices,
    pool: Arc<Pool>,
    stores: Vec<Store>,
    /// By store.
    counters: Vec<Counters>,
    hot_tables: Vec<Arc<HotTable>>,
    hot_copy: HotCopy,
    hot_reads: u64,
    now: Now,
    slots: Vec<Slot>,
    /// By tenant.
    flush_at: [u32; 3],
    /// Pages that replies still refer to, and the value that they start.
    held: VecDeque<(Arc<Body>, Value)>,
    /// Over the first store.
    walk: Walk,
    lost: u64,
}

fn entry_of(item: &Item, body: Option<&Arc<Body>>) -> Entry {
    let parts: Vec<_> = body.into_iter().flat_map(|body| body.chunks(0)).chain([item.inline]).collect();
    let value = Value(parts.concat().into());
    assert_eq!(value.0.len(), item.value_len as usize);
    let Item { flags, cas, expiry, stale: is_stale, claimed: is_claimed, .. } = *item;
    Entry { value, flags, cas, expiry, is_stale, is_claimed }
}

fn answer_of((outcome, body): Applied) -> Answer {
    match outcome {
        Outcome::Found(item) => Answer::Found { entry: entry_of(&item, body), has_won: item.won },
        Outcome::Missing => Answer::Missing,
        Outcome::Stored { cas, value_len } => Answer::Stored { cas, value_len: value_len as usize },
        Outcome::NotStored => Answer::NotStored,
        Outcome::Exists => Answer::Exists,
        Outcome::Deleted => Answer::Deleted,
        Outcome::Counted { number, cas, .. } => Answer::Counted { number, cas },
        Outcome::NotANumber => Answer::NotANumber,
        Outcome::Refused(_) => Answer::Refused,
    }
}

impl Rig {
    fn new(shape: Shape, seed: u64) -> Self {
        let pool = Pool::with_tenants(shape.limit, shape.shards, false, seed, shape.has_tenants);
        let now = Now { micros: 0, seconds: 1, unix: 1 << 30 };
        let reserved = Quota { reserved_bytes: shape.limit / 6, max_bytes: None };
        let limited = Quota { reserved_bytes: 0, max_bytes: Some(shape.limit / 8) };
        pool.tenants().map(|tenants| tenants.configure(&[("reserved", reserved), ("limited", limited)]));
        let size_limit = SizeLimit::new(ITEM_BYTES_MAX, true);
        let rules = Rules { size_limit, evictions: shape.evictions, cas: true, track_sizes: true };
        let slot = |number: usize| {
            let (tenant, number) = if shape.has_tenants {
                (Some(Tenant(number as u16 % 3)), number / 3)
            } else {
                (None, number)
            };
            let name = format!("{number:0width$}", width = if number % 50 == 7 { 250 } else { 1 });
            let name = tenant::stored_key(tenant, name.as_bytes(), &mut [0; _]).to_vec();
            let hash = pool.hasher().hash(&name);
            let shard = pool.hasher().partition(hash);
            Slot { tenant, name, hash, shard, entry: None, evictions_seen: 0, visits: 0, has_stayed: false }
        };
        let mut stores: Vec<_> =
            (0..shape.shards).map(|shard| Store::new(&pool, shard, rules, now)).collect();
        Self {
            choices: Choices::new(Rng::with_seed(seed), shape.value_len_max),
            hot_tables: stores.iter_mut().map(Store::share_hot_items).collect(),
            hot_copy: HotCopy::default(),
            hot_reads: 0,
            stores,
            counters: vec![Counters::default(); shape.shards],
            slots: (0..shape.keys).map(slot).collect(),
            flush_at: [NEVER; 3],
            held: VecDeque::new(),
            walk: Walk::at(0),
            lost: 0,
            shape,
            pool,
            now,
        }
    }

    fn total(&self, event: Event) -> u64 {
        self.counters.iter().map(|counters| counters.total(event)).sum()
    }

    fn apply(&mut self, number: usize, op: Op, value: &Value) {
        let slot = &mut self.slots[number];
        let (store, key) = (&mut self.stores[slot.shard], Key { bytes: &slot.name, hash: slot.hash });
        let counters = &mut self.counters[slot.shard];
        let mut inline = &value.0[..];
        let body = (inline.len() >= PAGE_BYTES).then(|| {
            let mut body = Body::new(&self.pool, inline.len());
            assert!(body.grow(inline.len() / PAGE_BYTES));
            inline = body.fill(0, inline);
            body
        });
        let (next_cas, refusals) =
            (store.transfer().last_cas() + self.shape.shards as u64, counters.total(Event::NoMemory));
        slot.tenant.inspect(|&tenant| store.prepare_for(tenant, counters, op.may_store(), key));
        let answer = answer_of(store.apply(counters, &op, key, inline, body));
        let (outcome, body) = store.apply(counters, &Op::Inspect, key, &[], None);
        let left = if let Outcome::Found(item) = outcome { Some(entry_of(&item, body)) } else { None };
        if let (Some(body), Some(entry), true) = (body, &left, self.choices.one_in(8)) {
            self.held.push_back((Arc::clone(body), entry.value.clone()));
        }

        let size_limit = SizeLimit::new(ITEM_BYTES_MAX, true);
        let call = Call { op, key_len: slot.name.len(), value, now: self.now, size_limit, next_cas };
        let is_live = |entry: &Entry| entry.expiry > self.now.seconds;
        let may_refuse = !self.shape.evictions || counters.total(Event::NoMemory) > refusals;
        let explains = |old: &Option<Entry>| {
            let effects = [Some(call.effect(old.clone())), call.refusal(old.clone()).filter(|_| may_refuse)];
            effects
                .into_iter()
                .flatten()
                .any(|(expected, new)| expected == answer && new.filter(is_live) == left)
        };
        let (old, evictions) = (slot.entry.take().filter(is_live), counters.total(Event::Evicted));
        if !explains(&old) {
            let was_evicted = evictions > slot.evictions_seen && explains(&None);
            assert!(
                was_evicted,
                "key {number}: {op:?} of {value:?} on {old:?} gave {answer:?} and left {left:?}"
            );
            self.lost += 1;
        }
        let flushes = self.pool.flushes.read(self.now.seconds).version();
        if let Some(item) =
            self.hot_tables[slot.shard].read(key, flushes, self.now.seconds, &mut self.hot_copy)
        {
            assert_eq!(Some(entry_of(&item, None)), left, "key {number} in the hot table, after {op:?}");
            self.hot_reads += 1;
        }
        if self.choices.one_in(4) {
            store.nominate(key);
        }
        // A write can replace an item that was evicted a moment ago, and leave no sign of that.
        slot.has_stayed &= old.is_some() && left.is_some() && evictions == slot.evictions_seen;
        (slot.entry, slot.evictions_seen) = (left, evictions);
    }

    fn advance(&mut self, micros: u64) {
        self.now.micros += micros;
        self.now.seconds = 1 + (self.now.micros / 1_000_000) as u32;
        self.stores.iter_mut().for_each(|store| store.set_time(self.now));
        for (tenant, at) in self.flush_at.iter_mut().enumerate().filter(|(_, at)| **at <= self.now.seconds) {
            *at = NEVER;
            let slots =
                self.slots.iter_mut().filter(|slot| slot.tenant.unwrap_or_default().index() == tenant);
            slots.for_each(|slot| slot.entry = None);
        }
    }

    fn flush(&mut self, tenant: Option<Tenant>, delay: u32) {
        self.flush_at[tenant.unwrap_or_default().index()] = self.now.seconds + delay;
        self.pool.flush(tenant, self.now.seconds + delay, self.now.seconds);
        self.advance(0);
    }

    /// An item that is there throughout a walk is visited exactly once.
    fn walk_a_slice(&mut self) {
        self.stores[0].walk(&mut self.walk, |key, item| {
            let number = str::from_utf8(self.pool.client_key(key)).unwrap().parse::<usize>().unwrap();
            let slot = &mut self.slots
                [if self.shape.has_tenants { 3 * number + Tenant::split(key).0.index() } else { number }];
            assert_eq!(
                slot.entry.as_ref().map(|entry| entry.cas),
                Some(item.cas),
                "a walk finds a wrong item"
            );
            slot.visits += 1;
            if self.choices.one_in(400) { Verdict::Enough } else { Verdict::Keep }
        });
        let next = self.walk.cursor();
        if next.is_none() || self.choices.one_in(200) {
            self.walk = Walk::at(next.unwrap_or(0));
        }
        if next.is_none() {
            let evictions = self.counters[0].total(Event::Evicted);
            for slot in self.slots.iter_mut().filter(|slot| slot.shard == 0) {
                let is_there = slot.evictions_seen == evictions
                    && slot.entry.as_ref().is_some_and(|entry| entry.expiry > self.now.seconds);
                assert!(
                    slot.visits == 1 || slot.visits == 0 && !(slot.has_stayed && is_there),
                    "{} visits",
                    slot.visits
                );
                (slot.visits, slot.has_stayed) = (0, is_there);
            }
        }
    }

    fn release_replies(&mut self, keep: usize) {
        for (body, value) in self.held.drain(..self.held.len().saturating_sub(keep)) {
            assert!(body.chunks(0).eq(value.0.chunks_exact(PAGE_BYTES)), "a value changed under a reply");
        }
    }

    fn run_housekeeping(&mut self) -> bool {
        let stores = self.stores.iter_mut().zip(&mut self.counters);
        stores
            .map(|(store, counters)| store.housekeeping().run_slice(counters))
            .filter(|&work_left| work_left != WorkLeft::None)
            .count()
            > 0
    }

    fn step(&mut self, step: usize) {
        // A quarter of the run mostly deletes, so that the index merges as well as splits.
        let is_draining = step / (STEPS / 4) == 2;
        let number = self.choices.key(self.shape.keys);
        let (op, value) = self.choices.operation(self.slots[number].entry.as_ref(), is_draining);
        self.apply(number, op, &value);
        self.release_replies(3);
        if self.choices.one_in(16) || self.pool.budget.is_starved() {
            let micros = self.choices.micros();
            self.advance(micros);
            _ = (0..16).all(|_| self.run_housekeeping());
            assert!(
                (0..10_000).any(|_| !self.pool.budget.is_starved() || !self.run_housekeeping()),
                "starved for good"
            );
        }
        if self.choices.one_in(5) {
            self.walk_a_slice();
        }
        if self.choices.one_in(STEPS as u32 / if self.shape.has_tenants { 16 } else { 1 }) {
            self.flush(self.slots[number].tenant, step as u32 % 3);
        }
    }

    fn audit(mut self) {
        self.stores.iter().for_each(|store| store.reports().check_invariants());
        self.release_replies(0);
        assert!((0..10_000).any(|_| !self.run_housekeeping()), "housekeeping never ends");
        assert!(!self.shape.evictions || self.pool.budget.used() <= self.shape.limit, "over the limit");
        (0..self.shape.keys).for_each(|number| self.apply(number, Op::Get, &Value::default()));
        assert!(self.hot_reads > 100, "{} reads from the hot table", self.hot_reads);
        assert!(self.lost <= self.total(Event::Evicted), "more items were lost than evicted");
        let entries = self.slots.iter().filter(|slot| slot.entry.is_some()).count();
        let holdings: Vec<_> = self.stores.iter().map(|store| store.reports().holdings(true)).collect();
        let counts = [
            self.stores.iter().map(|store| store.items() as u64).sum::<u64>(),
            holdings.iter().map(|held| held.items()).sum(),
            holdings.iter().flat_map(|held| held.sizes.values()).sum(),
        ];
        assert_eq!(counts, [entries as u64; 3], "items in the index, by class and by size");
        self.release_replies(0);
        self.stores.clear();
        let counted =
            self.pool.tenants().map_or(0, |all| all.numbers().map(|tenant| all.bytes(tenant)).sum());
        assert_eq!(counted, 0, "bytes of tenants outlive the stores");
        while self.pool.release_idle(0) {}
        assert_eq!(
            (self.pool.budget.used(), self.pool.transit.bytes()),
            (0, 0),
            "memory outlives the stores"
        );
    }
}

/// Returns how often each of `events` happened.
fn run<const N: usize>(shape: Shape, events: [Event; N]) -> [u64; N] {
    let seeds = std::env::var("STORE_MODEL_SEEDS").map_or(8, |text| text.parse().expect("a number of seeds"));
    let mut totals = [0; N];
    for seed in 0..seeds {
        println!("seed {seed} of {shape:?}");
        let mut rig = Rig::new(shape, seed);
        (0..STEPS).for_each(|step| rig.step(step));
        totals.iter_mut().zip(events).for_each(|(total, event)| *total += rig.total(event));
        rig.audit();
    }
    totals
}

const TINY: Shape = Shape {
    shards: 1,
    limit: 256 << 10,
    keys: 1_500,
    value_len_max: 2_000,
    evictions: true,
    has_tenants: false,
};

#[test]
fn a_tiny_store_evicts_cleans_and_expires_without_a_wrong_answer() {
    let totals = run(TINY, [Event::Evicted, Event::Compacted, Event::Promoted, Event::SweepReclaimed]);
    assert!(totals.iter().all(|&total| total > 100), "{totals:?}");
}

#[test]
fn stores_that_share_a_pool_pass_large_values_between_them() {
    let [evicted] =
        run(Shape { shards: 3, limit: 1 << 20, keys: 600, value_len_max: 40_000, ..TINY }, [Event::Evicted]);
    assert!(evicted > 1_000, "{evicted}");
}

#[test]
fn without_evictions_a_full_store_refuses_and_loses_nothing() {
    let [evicted, refused] = run(Shape { evictions: false, ..TINY }, [Event::Evicted, Event::NoMemory]);
    assert!(evicted == 0 && refused > 100, "{evicted} evicted, {refused} refused");
}

#[test]
fn tenants_see_only_their_own_items_and_flushes() {
    let shape =
        Shape { shards: 2, limit: 1 << 20, keys: 3_000, value_len_max: 6_000, has_tenants: true, ..TINY };
    let [evicted] = run(shape, [Event::Evicted]);
    assert!(evicted > 1_000, "{evicted}");
    let [evicted, refused] = run(Shape { evictions: false, ..shape }, [Event::Evicted, Event::NoMemory]);
    assert!(evicted == 0 && refused > 100, "{evicted} evicted, {refused} refused");
}

#[test]
fn an_index_that_grows_and_shrinks_loses_nothing() {
    let shape = Shape { limit: 8 << 20, keys: 12_000, value_len_max: 30, ..TINY };
    assert_eq!(run(shape, [Event::Evicted]), [0]);
}

#[test]
fn an_append_that_may_create_does_so_when_making_room_evicts_its_item() {
    let mut rig = Rig::new(TINY, 0);
    (0..4).for_each(|_| rig.apply(0, Op::Write(Write::default()), &Value(b"old"[..].into())));
    rig.pool.budget.charge(TINY.limit - rig.pool.budget.used());
    let append = Op::Write(Write { mode: Mode::Append, create: true, ..Write::default() });
    // With the old bytes it fills one more page than it brings.
    let value = Value([b'x'; 3 * PAGE_BYTES - 1].into());
    rig.apply(0, append, &value);
    assert_eq!(
        (rig.total(Event::Evicted), rig.slots[0].entry.take().map(|entry| entry.value)),
        (1, Some(value))
    );
}

#[test]
fn a_walk_visits_an_item_that_appends_move_within_its_table() {
    const KEYS: usize = 2_600;
    let (set, append) =
        (Op::Write(Write::default()), Op::Write(Write { mode: Mode::Append, ..Write::default() }));
    for seed in 0..4 {
        let mut rig = Rig::new(Shape { limit: 8 << 20, keys: KEYS, ..TINY }, seed);
        (0..KEYS).for_each(|number| rig.apply(number, set, &Value::default()));
        // The holes are where an item may land when it is put back.
        (1..KEYS)
            .step_by(2)
            .for_each(|number| rig.apply(number, Op::Delete(Delete::default()), &Value::default()));
        let (mut walk, mut visited) = (Walk::at(0), 0);
        for slice in 0.. {
            rig.stores[0].walk(&mut walk, |_, _| {
                visited += 1;
                Verdict::Keep
            });
            if walk.cursor().is_none() {
                break;
            }
            let is_at_edge = |slot: &Slot| slot.hash as usize % 4_096 / 128 == slice;
            let edge: Vec<_> =
                (0..KEYS).step_by(2).filter(|&number| is_at_edge(&rig.slots[number])).collect();
            edge.into_iter().for_each(|number| rig.apply(number, append, &Value(b"x"[..].into())));
        }
        assert_eq!(visited, KEYS / 2, "seed {seed}");
    }
}
