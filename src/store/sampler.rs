//! Picks out a partition's requests for the miss-ratio curve, and hands them over in batches.

use super::access::StoreAccess;
use super::items::Items;
use super::mrc::{BATCH_SAMPLES, Sample, SampledAccess, Update, rank};
use crate::base::counters::Counters;
use crate::base::operation::Now;

/// Samples are lost if the estimator has no room for them until there are this many.
const SAMPLES_MAX: usize = 8 * BATCH_SAMPLES;
/// With few samples, the counts of reads are handed over after this many slices, and each second.
const SLICES_MAX: u32 = 1024;

pub struct Sampler {
    rank_limit: u64,
    samples: Vec<Sample>,
    partition: usize,
    generation: u32,
    /// The rate depends on the size of the items, so the first ones are reported early.
    was_empty: bool,
    slices: u32,
    second: u32,
}

impl Sampler {
    pub fn new(partition: usize, generation: u32) -> Self {
        let samples = Vec::with_capacity(SAMPLES_MAX);
        Self { rank_limit: u64::MAX, samples, partition, generation, was_empty: true, slices: 0, second: 0 }
    }

    #[inline(always)]
    pub fn wants(&self, hash: u64) -> bool {
        rank(hash) < self.rank_limit
    }

    /// Keeps an access to a sampled key for the next batch.
    pub fn record(&mut self, hash: u64, access: SampledAccess, now: Now) {
        if self.wants(hash) && self.samples.len() < SAMPLES_MAX {
            self.samples.push(Sample { rank: rank(hash), micros: now.micros as u32, access });
        }
    }

    /// The same, for a request that `wants` has chosen. It hands full batches over.
    #[cold]
    pub fn sample(&mut self, cx: StoreAccess, hash: u64, access: SampledAccess) {
        if self.samples.len() >= BATCH_SAMPLES {
            self.hand_over(cx.items, cx.counters, cx.now);
        }
        self.record(hash, access, cx.now);
    }

    pub fn flush(&mut self, generation: u32) {
        self.samples.clear();
        self.generation = generation;
    }

    /// Call it after writes. All keys are wanted after the first, which soon fills a batch.
    #[inline]
    pub fn note_writes(&mut self, items: &Items) {
        if self.was_empty && items.len() > 0 {
            self.rank_limit = u64::MAX;
        }
    }

    /// Call it with each slice of housekeeping, once the estimator has had what was handed over.
    #[inline]
    pub fn tick(&mut self, items: &Items, counters: &mut Counters, now: Now) {
        self.slices += 1;
        if !self.was_empty || items.len() == 0 {
            self.rank_limit = items.pool().estimator.rank_limit();
        }
        if self.slices >= SLICES_MAX || self.second != now.seconds || self.was_empty && items.len() > 0 {
            self.hand_over(items, counters, now);
        }
    }

    #[cold]
    fn hand_over(&mut self, items: &Items, counters: &mut Counters, now: Now) {
        let estimator = &items.pool().estimator;
        if !estimator.has_room() {
            return;
        }
        let ((reads, misses), count) = (counters.take_reads(), self.samples.len().min(BATCH_SAMPLES));
        let mut batch = self.samples.drain(..count);
        estimator.post(Update {
            partition: self.partition,
            items: items.len(),
            item_bytes: items.log().live_bytes(),
            saved_bytes: items.counts().saved_bytes() as usize,
            generation: self.generation,
            now_seconds: now.seconds,
            samples: std::array::from_fn(|_| batch.next()),
            reads,
            misses,
        });
        self.was_empty = items.len() == 0;
        (self.slices, self.second) = (0, now.seconds);
    }
}
