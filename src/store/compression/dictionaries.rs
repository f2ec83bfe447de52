//! What is known of each kind of value, for all shards: its dictionary, or the sample that is to become one.
//!
//! ```text
//! sampling --> training --+--> ready ---(values compress worse)----> sampling
//!                         +--> paused --(many values have passed)--> sampling
//! ```
//!
//! Shards only try the lock, and the trainer does not hold it while it trains. The atomics only tell a shard
//! when to take the lock, so they are relaxed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::codec::{Encoder, MemoryCharge};
use super::kinds::{KINDS_MAX, KINDS_PER_TENANT};
use super::training::{TrainingSet, Verdict};
use crate::store::memory::pool::Pool;

/// There is a dictionary for so much of the limit.
const BYTES_PER_KIND: usize = 4 << 20;
/// The samples together take one part in this many of the limit. Beyond that the largest is used as it is.
const SAMPLES_PART: usize = 32;
const HURRIED_BYTES_MIN: usize = 48 << 10;
/// While compression holds more than one part in this many, a kind that has a dictionary gets no other.
const OVERHEAD_PART: usize = 16;
/// Values that do not compress are tried again after one part in this many of the limit has passed. The pause
/// doubles each time, this often.
const PAUSE_PART: u64 = 16;
const PAUSE_DOUBLINGS: u32 = 3;
/// A search that finds no better dictionary raises the share that is expected by this factor, so that such
/// searches end. It stays below the second, since the sample may have missed values that need a new one.
const LENIENCE: f32 = 1.2;
const EXPECTED_SHARE_MAX: f32 = 0.75;
/// How long a dictionary stays that no value refers to, and a sample that does not grow.
const UNUSED_DICTIONARY_SECONDS: u32 = 10;
const UNUSED_SAMPLE_SECONDS: u32 = 600;
/// How long the trainer waits for shards to evict. Idle ones look for work every 10 ms while it has any.
const EVICTION_MILLIS_MAX: usize = 100;

/// What a shard does with the values of a kind.
#[derive(Clone)]
pub enum Treatment {
    Sample,
    /// With the share of their size that values should be left with.
    Compress(Arc<Encoder>, f32),
    Skip,
}

enum KindState {
    Sampling(Option<TrainingSet>),
    /// `None` once the trainer has taken it.
    Training(Option<TrainingSet>),
    Ready,
    Paused {
        until_bytes: u64,
    },
}

struct Kind {
    state: KindState,
    encoder: Option<Arc<Encoder>>,
    /// The share of their size that `encoder` has lately left of values.
    share: f32,
    pauses: u32,
    used_at: u32,
}

impl Default for Kind {
    fn default() -> Self {
        Self { state: KindState::Sampling(None), encoder: None, share: 0.0, pauses: 0, used_at: 0 }
    }
}

impl Kind {
    /// Whether it has a dictionary, or is about to.
    fn is_learnt(&self) -> bool {
        self.encoder.is_some() || matches!(self.state, KindState::Training(_))
    }

    fn sampled_bytes(&self) -> usize {
        if let KindState::Sampling(Some(set)) = &self.state { set.len() } else { 0 }
    }

    fn queued_bytes(&self) -> usize {
        if let KindState::Training(Some(set)) = &self.state { set.len() } else { 0 }
    }
}

struct Kinds {
    each: Vec<Kind>,
    /// That of the flushes. All that is here comes from values that were stored in it.
    generation: u32,
    /// The same by tenant, as of that version of the flushes.
    tenant_generations: Vec<u32>,
    flushes: u32,
    /// Tenants have more kinds than there is room for.
    learnt_max: usize,
    second: u32,
}

impl Kinds {
    /// Says of a kind whether it may get a dictionary. Half of the room is for tenants' first ones.
    fn admission(&self) -> impl Fn(&[Kind], usize) -> bool + use<> {
        let (learnt, max) = (self.each.iter().filter(|kind| kind.is_learnt()).count(), self.learnt_max);
        move |each, number| {
            let is_first = || {
                !each[number - number % KINDS_PER_TENANT..][..KINDS_PER_TENANT].iter().any(Kind::is_learnt)
            };
            each.len() <= max || each[number].is_learnt() || 2 * learnt < max || learnt < max && is_first()
        }
    }
}

/// A shard's copy of what to do with each kind.
#[derive(Default)]
pub struct Treatments {
    pub each: Vec<Treatment>,
    version: Option<u64>,
    pub generation: u32,
    pub tenant_generations: Vec<u32>,
    flushes: u32,
    /// That of the pool's backlog.
    pub epoch: u64,
    /// How often a kind has become ready, after which the values that were passed over need another look.
    pub readied: u64,
}

pub struct Dictionaries {
    pool: Arc<Pool>,
    kinds: Mutex<Kinds>,
    /// It changes whenever a treatment does.
    version: AtomicU64,
    readied: AtomicU64,
    scanned_bytes: AtomicU64,
    /// When the first pause ends.
    resume_at_bytes: AtomicU64,
    trainer: OnceLock<Thread>,
    training_nanos: AtomicU64,
}

impl Dictionaries {
    pub fn new(pool: &Arc<Pool>) -> Arc<Self> {
        let learnt_max = (pool.budget.limit() / BYTES_PER_KIND).max(1);
        let each =
            (0..pool.tenants().map_or(learnt_max.min(KINDS_MAX), |_| 0)).map(|_| Kind::default()).collect();
        let kinds = Kinds {
            each,
            generation: 0,
            tenant_generations: Vec::new(),
            flushes: u32::MAX,
            learnt_max,
            second: 0,
        };
        let (version, readied, scanned_bytes, trainer, training_nanos) = Default::default();
        let (kinds, resume_at_bytes) = (Mutex::new(kinds), u64::MAX.into());
        Arc::new(Self {
            pool: Arc::clone(pool),
            kinds,
            resume_at_bytes,
            version,
            readied,
            scanned_bytes,
            trainer,
            training_nanos,
        })
    }

    pub(super) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub fn training_time(&self) -> Duration {
        Duration::from_nanos(self.training_nanos.load(Relaxed))
    }

    /// The body of the trainer's thread. Without one, as in a simulation, whoever completes a sample trains on it.
    pub fn train_forever(&self) -> ! {
        loop {
            while self.train_next() {}
            thread::park();
        }
    }

    pub fn set_trainer(&self, trainer: Thread) {
        self.trainer.set(trainer).expect("there is one trainer");
    }

    /// `None` if the lock is taken, or there has been a later flush. An earlier one's dictionaries are dropped.
    fn try_lock(&self, generation: u32) -> Option<MutexGuard<'_, Kinds>> {
        let mut kinds = self.kinds.try_lock().ok()?;
        if generation > kinds.generation {
            self.forget(&mut kinds.each);
            kinds.generation = generation;
            self.version.fetch_add(1, Relaxed);
        }
        let flushes = self.flushes();
        if std::mem::replace(&mut kinds.flushes, flushes) != flushes && self.pool.tenants().is_some() {
            let (Kinds { each, tenant_generations, .. }, now) =
                (&mut *kinds, self.pool.tenant_generations(0));
            each.resize_with(now.len() * KINDS_PER_TENANT, Kind::default);
            let tenants = each.chunks_mut(KINDS_PER_TENANT).zip(tenant_generations.iter().zip(&now));
            tenants.filter(|(_, (then, now))| then != now).for_each(|(own, _)| self.forget(own));
            *tenant_generations = now;
        }
        (generation == kinds.generation).then_some(kinds)
    }

    fn forget(&self, kinds: &mut [Kind]) {
        for kind in kinds {
            if matches!(std::mem::take(kind).state, KindState::Training(_)) {
                self.pool.backlog.end_training();
            }
        }
    }

    /// Their version. It has no clock, so it leaves a delayed flush to the partitions.
    fn flushes(&self) -> u32 {
        self.pool.flushes.read(0).version()
    }

    /// Whether a shard's copy may hold dictionaries that a flush has ended.
    pub(super) fn has_dropped(&self, copy: &Treatments) -> bool {
        copy.flushes != self.flushes()
    }

    /// Brings a shard's copy up to date. False if it must be called again.
    pub(super) fn refresh(&self, copy: &mut Treatments, generation: u32) -> bool {
        let scanned_bytes = self.scanned_bytes.load(Relaxed);
        let resumes = scanned_bytes >= self.resume_at_bytes.load(Relaxed);
        let current = (Some(self.version.load(Relaxed)), generation, self.pool.backlog.epoch());
        if (copy.version, copy.generation, copy.epoch) == current && !resumes && !self.has_dropped(copy) {
            return true;
        }
        let Some(mut kinds) = self.try_lock(generation) else { return false };
        if resumes {
            self.resume_at_bytes.store(u64::MAX, Relaxed);
            self.version.fetch_add(1, Relaxed);
        }
        copy.each.clear();
        let admits = kinds.admission();
        for number in 0..kinds.each.len() {
            let (is_admitted, kind) = (admits(&kinds.each, number), &mut kinds.each[number]);
            match kind.state {
                KindState::Paused { until_bytes } if resumes && until_bytes <= scanned_bytes => {
                    kind.state = KindState::Sampling(None)
                }
                KindState::Paused { until_bytes } => _ = self.resume_at_bytes.fetch_min(until_bytes, Relaxed),
                _ => {}
            }
            copy.each.push(match (&kind.state, &kind.encoder) {
                (KindState::Sampling(_), _) if is_admitted => Treatment::Sample,
                (KindState::Ready, Some(encoder)) => Treatment::Compress(Arc::clone(encoder), kind.share),
                _ => Treatment::Skip,
            });
        }
        (copy.version, copy.generation) = (Some(self.version.load(Relaxed)), generation);
        (copy.tenant_generations, copy.flushes) = (kinds.tenant_generations.clone(), kinds.flushes);
        (copy.epoch, copy.readied) = (self.pool.backlog.epoch(), self.readied.load(Relaxed));
        true
    }

    pub(super) fn note_scanned(&self, bytes: usize) {
        if bytes > 0 {
            self.scanned_bytes.fetch_add(bytes as u64, Relaxed);
        }
    }

    /// Takes values, each with its kind and the hash of its key. They are left out if the lock is taken, or the
    /// trainer or eviction is behind: samples would then pile up faster than room is made for them.
    pub(super) fn sample<'a>(
        &self,
        copy: &Treatments,
        is_written: bool,
        values: impl Iterator<Item = (usize, u64, &'a [u8])>,
    ) {
        let Some(mut kinds) = self.try_lock(copy.generation) else { return };
        let bytes_max = self.pool.budget.limit() / SAMPLES_PART;
        if kinds.each.iter().map(Kind::queued_bytes).sum::<usize>() > bytes_max / 2
            || is_written && self.is_eviction_behind()
        {
            return;
        }
        let (second, mut has_work) = (kinds.second, false);
        for (number, hash, value) in values {
            let tenant = number / KINDS_PER_TENANT;
            let is_current = kinds.tenant_generations.get(tenant) == copy.tenant_generations.get(tenant);
            let kind = &mut kinds.each[number];
            let (KindState::Sampling(set), true) = (&mut kind.state, is_current) else { continue };
            kind.used_at = second;
            let set = set.get_or_insert_with(|| TrainingSet::new(&self.pool));
            set.has_seen_writes |= is_written;
            match set.add(&self.pool, hash, value) {
                Verdict::WantsMore => {}
                Verdict::Complete => has_work |= self.queue(&mut kinds, number),
                Verdict::Noise => self.pause(kind),
            }
        }
        if kinds.each.iter().map(Kind::sampled_bytes).sum::<usize>() > bytes_max {
            has_work |= self.queue_largest(&mut kinds, 0);
        }
        drop(kinds);
        if has_work {
            self.wake_trainer();
        }
    }

    fn is_eviction_behind(&self) -> bool {
        let budget = &self.pool.budget;
        budget.used() > budget.ceiling() && budget.can_any_free_memory()
    }

    /// Makes do with the largest sample, if that is of any use, since no more values can come without room.
    pub(super) fn hurry(&self, generation: u32) -> bool {
        let has_work = self
            .try_lock(generation)
            .is_some_and(|mut kinds| self.queue_largest(&mut kinds, HURRIED_BYTES_MIN));
        if has_work {
            self.wake_trainer();
        }
        has_work
    }

    fn wake_trainer(&self) {
        match self.trainer.get() {
            Some(trainer) => trainer.unpark(),
            None => while self.train_next() {},
        }
    }

    fn queue_largest(&self, kinds: &mut Kinds, bytes_min: usize) -> bool {
        let largest = kinds.each.iter().map(Kind::sampled_bytes).zip(0..).max();
        largest.is_some_and(|(bytes, number)| bytes > bytes_min && self.queue(kinds, number))
    }

    /// The sample is dropped if others have taken the room for its dictionary meanwhile.
    fn queue(&self, kinds: &mut Kinds, number: usize) -> bool {
        let (is_admitted, kind) = (kinds.admission()(&kinds.each, number), &mut kinds.each[number]);
        let KindState::Sampling(set) = &mut kind.state else { return false };
        let (set, true) = (set.take(), is_admitted) else { return false };
        kind.state = KindState::Training(set);
        self.pool.backlog.start_training();
        self.version.fetch_add(1, Relaxed);
        true
    }

    /// For a kind whose values do not compress.
    fn pause(&self, kind: &mut Kind) {
        let bytes = (self.pool.budget.limit() as u64 / PAUSE_PART) << kind.pauses;
        let state = KindState::Paused { until_bytes: self.scanned_bytes.load(Relaxed) + bytes };
        *kind = Kind { state, pauses: PAUSE_DOUBLINGS.min(kind.pauses + 1), ..Kind::default() };
        self.version.fetch_add(1, Relaxed);
    }

    /// Says that `encoder` has left this `share` of some values, which is far more than it should.
    pub(super) fn relearn(&self, generation: u32, number: usize, encoder: &Arc<Encoder>, share: f32) {
        let Some(mut kinds) = self.try_lock(generation) else { return };
        let kind = &mut kinds.each[number];
        if matches!(kind.state, KindState::Ready)
            && kind.encoder.as_ref().is_some_and(|own| Arc::ptr_eq(own, encoder))
        {
            kind.share = share.min(kind.share * LENIENCE).min(EXPECTED_SHARE_MAX);
            kind.state = KindState::Sampling(None);
            self.version.fetch_add(1, Relaxed);
        }
    }

    /// False if no sample is complete.
    fn train_next(&self) -> bool {
        let lock = || self.kinds.lock().expect("a panic aborts the process");
        let mut kinds = lock();
        let take = |(number, kind): (usize, &mut Kind)| match &mut kind.state {
            KindState::Training(set) => Some((number, set.take()?, kind.encoder.clone())),
            _ => None,
        };
        let Some((number, set, old)) = kinds.each.iter_mut().enumerate().find_map(take) else { return false };
        drop(kinds);

        // Only the stats depend on this clock.
        let (started, limit) = (Instant::now(), self.pool.budget.limit());
        let may_add = old.is_none() || self.pool.compression_block_bytes() < limit / OVERHEAD_PART;
        let (may_evict, mut waited) =
            (set.has_seen_writes && self.pool.budget.can_any_free_memory(), Duration::ZERO);
        let best = set.train(&self.pool, old, may_add, |bytes| {
            let since = Instant::now();
            let charge = self.make_room(bytes, may_evict);
            waited = since.elapsed();
            charge
        });
        self.training_nanos.fetch_add((started.elapsed() - waited).as_nanos() as u64, Relaxed);

        let mut kinds = lock();
        // A flush has ended it. Only this thread takes samples, so it cannot be a later one's turn.
        if !matches!(kinds.each[number].state, KindState::Training(None)) {
            return true;
        }
        let (used_at, kind) = (kinds.second, &mut kinds.each[number]);
        match best {
            Some((encoder, share)) => {
                self.readied.fetch_add(1, Relaxed);
                // If nothing better was found, less is expected from now on.
                let is_kept = kind.encoder.as_ref().is_some_and(|old| Arc::ptr_eq(old, &encoder));
                let share = if is_kept { share.max(kind.share) } else { share };
                *kind = Kind { state: KindState::Ready, encoder: Some(encoder), share, pauses: 0, used_at };
                self.version.fetch_add(1, Relaxed);
            }
            None => self.pause(kind),
        }
        self.pool.backlog.end_training();
        true
    }

    /// For a training. It is charged only if it `may_evict`, so that a transfer, or a cache that is left alone,
    /// loses nothing for it.
    fn make_room(&self, bytes: usize, may_evict: bool) -> MemoryCharge {
        let (pool, charged) = (&self.pool, if may_evict { bytes } else { 0 });
        let (charge, budget) = (MemoryCharge::new(pool, charged), &pool.budget);
        for _ in 0..EVICTION_MILLIS_MAX {
            if !may_evict || self.trainer.get().is_none() || !self.is_eviction_behind() {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        // What was evicted has left idle pages.
        while pool.release_idle(budget.limit().saturating_sub(budget.used() + bytes - charged)) {}
        charge
    }

    /// Frees what is unused or from before a flush. Call it once a second.
    pub(super) fn age(&self, generation: u32, second: u32) {
        let Some(mut kinds) = self.try_lock(generation).filter(|kinds| kinds.second < second) else { return };
        kinds.second = second;
        for kind in &mut kinds.each {
            let (has_values, unused_seconds) = (
                kind.encoder.as_ref().is_some_and(|it| Arc::strong_count(it.dictionary()) > 1),
                second - kind.used_at,
            );
            match &mut kind.state {
                KindState::Ready if has_values => kind.used_at = second,
                KindState::Ready if unused_seconds >= UNUSED_DICTIONARY_SECONDS => {
                    *kind = Kind::default();
                    self.version.fetch_add(1, Relaxed);
                }
                KindState::Sampling(set) if unused_seconds >= UNUSED_SAMPLE_SECONDS => {
                    *set = None;
                    kind.encoder.take_if(|_| !has_values);
                }
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 64 << 20;

    /// With a trainer that never comes, and the shard's copy of its treatments.
    fn dictionaries() -> (Arc<Dictionaries>, Treatments) {
        let (dictionaries, mut copy) =
            (Dictionaries::new(&Pool::new(LIMIT, 1, false, 0)), Treatments::default());
        dictionaries.set_trainer(thread::current());
        assert!(dictionaries.refresh(&mut copy, 0));
        (dictionaries, copy)
    }

    /// Offers more than a whole sample of a kind, and returns the memory that compression then has.
    fn offer((dictionaries, copy): &(Arc<Dictionaries>, Treatments), kind: usize) -> usize {
        for number in 0..600 {
            let value = format!("{number:>1000}");
            dictionaries.sample(copy, true, [(kind, number, value.as_bytes())].into_iter());
        }
        dictionaries.pool.compression_bytes()
    }

    #[test]
    fn samples_do_not_pile_up_while_the_trainer_is_behind() {
        let both = dictionaries();
        let held: Vec<_> = (0..8).map(|kind| offer(&both, kind)).collect();
        assert!(held[0] > 0 && held[7] <= LIMIT / SAMPLES_PART, "{held:?}");
        while both.0.train_next() {}
        let trained = both.0.pool.compression_bytes();
        assert!(offer(&both, 8) >= trained + held[0]);
    }

    #[test]
    fn samples_do_not_grow_while_eviction_is_behind() {
        let both = dictionaries();
        let budget = &both.0.pool.budget;
        budget.publish(0, u64::MAX, 1);
        budget.charge(LIMIT - (100 << 10));
        assert!((100 << 10..110 << 10).contains(&offer(&both, 0)));
    }
}
