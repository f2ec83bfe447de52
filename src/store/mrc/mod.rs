//! Estimates the miss-ratio curve: what recent reads would have missed with other memory limits.
//!
//! As in SHARDS, keys are sampled by their hash, and a cache that is scaled down by the same rate misses
//! about as often as the full one. The policy is no LRU, so each size is simulated on its own.
//!
//! The miniatures give only the differences between the sizes. Their level comes from the real count of
//! reads and misses, so it does not matter whether a hot key is sampled, or is read from the hot table.

mod miniature;
mod simulation;

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crossbeam_queue::ArrayQueue;

use self::simulation::{MissTally, REAL, Simulation};
pub use self::simulation::{Sample, SampledAccess};
use crate::base::curve::{Curve, POINTS};

/// The simulation takes one part in this many of the limit, within the bounds below.
const MEMORY_PART: usize = 101;
/// With fewer, the smallest miniature holds so few items that it is off by a tenth.
const SLOTS_MIN: usize = 2048;
const SLOTS_MAX: usize = 8192;
/// The share of the slots that the largest miniature fills. The rest are for ghosts.
const SLOTS_HELD: f64 = 0.8;

/// Old traffic loses half its weight after this many reads, or later if too few of them are sampled.
const HALF_LIFE_READS: f64 = 500_000.0;
const HALF_LIFE_SAMPLES: f64 = 2_000.0;
/// It also does after this long, while there are samples to spare.
const HALF_LIFE_SECONDS: f64 = 600.0;

const SAMPLES_MIN: f64 = 400.0;
const KEYS_MIN: usize = 50;

pub const BATCH_SAMPLES: usize = 32;
const WAITING_UPDATES_MAX: usize = 16;

/// What a partition has to tell.
pub struct Update {
    pub partition: usize,
    pub items: usize,
    pub item_bytes: usize,
    /// What the items would take more without compression.
    pub saved_bytes: usize,
    pub generation: u32,
    pub now_seconds: u32,
    pub samples: [Option<Sample>; BATCH_SAMPLES],
    /// Since its thread last told, of any keys.
    pub reads: u64,
    pub misses: u64,
}

/// Shared by all partitions. The lock is only ever tried, and what it guards is published in atomics.
pub struct Estimator {
    /// Partitions only leave their updates here, since playing one takes longer than a stay should.
    waiting: ArrayQueue<Update>,
    state: Mutex<EstimatorState>,
    rank_limit: AtomicU64,
    /// The bits of floats: the miss ratios, or NaN while too little is known.
    miss_ratios: [AtomicU64; POINTS],
    samples: AtomicU64,
}

struct EstimatorState {
    simulation: Simulation,
    tally: MissTally,
    rate: f64,
    reads: f64,
    misses: f64,
    /// The items and their bytes, and the bytes that compression saves, by partition and in all.
    held: Box<[[usize; 3]]>,
    all_held: [usize; 3],
    generation: u32,
    second: u32,
}

/// Led by bits that do not choose the partition.
#[inline(always)]
pub fn rank(hash: u64) -> u64 {
    hash.rotate_left(28)
}

fn rank_limit(rate: f64) -> u64 {
    (rate * u64::MAX as f64) as u64
}

fn slots(limit: usize) -> usize {
    (limit / MEMORY_PART / Simulation::SLOT_BYTES).clamp(SLOTS_MIN, SLOTS_MAX)
}

impl Estimator {
    /// What one for `limit` takes.
    pub fn bytes(limit: usize) -> usize {
        slots(limit) * Simulation::SLOT_BYTES + WAITING_UPDATES_MAX * size_of::<Update>()
    }

    pub fn new(limit: usize, partitions: usize) -> Self {
        let state = EstimatorState {
            simulation: Simulation::new(slots(limit)),
            tally: MissTally::default(),
            rate: 1.0,
            reads: 0.0,
            misses: 0.0,
            held: vec![[0; 3]; partitions].into(),
            all_held: [0; 3],
            generation: 0,
            second: 0,
        };
        let miss_ratios = [f64::NAN.to_bits(); POINTS].map(AtomicU64::new);
        Self {
            waiting: ArrayQueue::new(WAITING_UPDATES_MAX),
            state: Mutex::new(state),
            rank_limit: AtomicU64::new(u64::MAX),
            miss_ratios,
            samples: AtomicU64::new(0),
        }
    }

    /// The rank below which keys are to be sampled.
    pub fn rank_limit(&self) -> u64 {
        self.rank_limit.load(Relaxed)
    }

    pub fn has_room(&self) -> bool {
        !self.waiting.is_full()
    }

    /// The update is lost if another thread has just taken the last room.
    pub fn post(&self, update: Update) {
        _ = self.waiting.push(update);
    }

    /// Plays the updates that wait, unless another thread is at it.
    ///
    /// `capacity` gives the bytes of items that fit in a limit, if they have a certain size.
    #[inline]
    pub fn update(&self, limit: usize, capacity: impl Fn(usize, usize) -> usize) {
        let Some(Ok(mut state)) = (!self.waiting.is_empty()).then(|| self.state.try_lock()) else { return };
        for update in std::iter::from_fn(|| self.waiting.pop()).take(WAITING_UPDATES_MAX) {
            state.scale(&update, limit, &capacity);
            state.play(&update);
        }
        let miss_ratios = state.miss_ratios().unwrap_or([f64::NAN; POINTS]);
        self.miss_ratios
            .iter()
            .zip(miss_ratios)
            .for_each(|(shown, ratio)| shown.store(ratio.to_bits(), Relaxed));
        self.samples.store(state.tally.reads as u64, Relaxed);
        self.rank_limit.store(rank_limit(state.rate), Relaxed);
    }

    pub fn curve(&self, limit: usize) -> Curve {
        let miss_ratios = self.miss_ratios.each_ref().map(|bits| f64::from_bits(bits.load(Relaxed)));
        Curve {
            limits: Curve::limits_around(limit),
            miss_ratios: Some(miss_ratios).filter(|ratios| !ratios.iter().any(|ratio| ratio.is_nan())),
            samples: self.samples.load(Relaxed),
        }
    }
}

impl EstimatorState {
    /// Samples as many keys as fit in the slots. That is a share in proportion to the size of the items,
    /// and so is what a request costs anyway.
    fn scale(&mut self, update: &Update, limit: usize, capacity: impl Fn(usize, usize) -> usize) {
        let new = [update.items, update.item_bytes, update.saved_bytes];
        let old = std::mem::replace(&mut self.held[update.partition], new);
        self.all_held = std::array::from_fn(|index| self.all_held[index] - old[index] + new[index]);
        let [items, bytes, saved_bytes] = self.all_held;
        // With nothing stored, assume the items that would cost most to sample.
        let item_bytes = bytes.checked_div(items).unwrap_or(64);
        // Samples have their plain sizes, so a cache that compresses counts as that much larger.
        let gain = 1.0 + saved_bytes as f64 / bytes.max(1) as f64;
        let capacities = Curve::limits_around(limit).map(|limit| capacity(limit, item_bytes) as f64 * gain);

        let held_bytes = self.simulation.slots() as f64 * SLOTS_HELD * item_bytes as f64 * gain;
        let ideal = (held_bytes / capacities[POINTS - 1]).min(1.0);
        if !(ideal / 1.5..=ideal * 1.125).contains(&self.rate) {
            if ideal < self.rate {
                self.simulation.forget_from(rank_limit(ideal));
            }
            // Each miss stands for more reads now, or for fewer.
            self.tally.misses.iter_mut().for_each(|misses| *misses *= ideal / self.rate);
            self.rate = ideal;
        }
        self.simulation.set_capacities(capacities.map(|bytes| (bytes * self.rate) as u64));
    }

    fn play(&mut self, update: &Update) {
        let mut half_lives = update.reads as f64 / HALF_LIFE_READS.max(HALF_LIFE_SAMPLES / self.rate);
        if update.now_seconds > self.second {
            if self.tally.reads > HALF_LIFE_SAMPLES {
                half_lives += (f64::from(update.now_seconds - self.second) / HALF_LIFE_SECONDS).min(1.0);
            }
            self.second = update.now_seconds;
            self.simulation.remove_expired(self.second);
        }
        let factor = (-half_lives).exp2();
        self.tally.fade(factor);
        self.reads = self.reads * factor + update.reads as f64;
        self.misses = self.misses * factor + update.misses as f64;

        if update.generation > self.generation {
            self.generation = update.generation;
            self.simulation.forget_from(0);
        }
        let rank_limit = rank_limit(self.rate);
        for &sample in update.samples.iter().flatten().filter(|sample| sample.rank < rank_limit) {
            self.simulation.play(sample, self.second, &mut self.tally);
        }
    }

    fn miss_ratios(&self) -> Option<[f64; POINTS]> {
        let has_keys = self.simulation.keys() >= KEYS_MIN || self.rate == 1.0;
        if self.tally.reads < SAMPLES_MIN || !has_keys || self.reads < 1.0 {
            return None;
        }
        let real = self.misses / self.reads;
        let simulated = self.tally.misses.map(|misses| misses / self.rate / self.reads);
        // A small error is the sample's luck, and the same at every size. A large one is a hot key that
        // always misses, which changes no difference.
        let scale = Some(real / simulated[REAL]).filter(|scale| (0.87..1.15).contains(scale)).unwrap_or(1.0);
        Some(simulated.map(|ratio| (real + scale * (ratio - simulated[REAL])).clamp(0.0, 1.0)))
    }
}
