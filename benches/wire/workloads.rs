//! Seeded streams of requests that tell eviction policies apart, sized for a 64 MiB cache.
//!
//! A request is a key id and the size of its value. The client reads the key and stores it on a
//! miss. Nothing here does I/O or depends on the rest of the benchmark, so a store can replay the
//! streams directly.

use std::f64::consts::TAU;

use fastrand::Rng;

pub type Requests = Box<dyn Iterator<Item = (u64, usize)>>;

pub struct Workload {
    pub name: &'static str,
    pub description: &'static str,
    /// Endless: `warm_up` requests that are not counted, then the passes.
    pub requests: Requests,
    pub warm_up: usize,
    pub passes: usize,
    pub pass_length: usize,
}

const ZIPF_KEYS: u64 = 2_000_000;

pub fn all(seed: u64) -> [Workload; 4] {
    [zipf(seed), zipf_with_scans(seed), recency(seed), size_shift()]
}

pub fn zipf(seed: u64) -> Workload {
    let (mut rng, popularity) = (Rng::with_seed(seed), Zipf::new(ZIPF_KEYS, 1.0));
    steady("zipf", "Zipf 1.0 over 2M keys", move || popularity.sample(&mut rng))
}

pub fn zipf_with_scans(seed: u64) -> Workload {
    const SCAN_KEYS: u64 = 10_000;
    let (mut rng, popularity) = (Rng::with_seed(seed), Zipf::new(ZIPF_KEYS, 1.0));
    let mut count = 0;
    steady("scans", "The same, a third being scans of new keys", move || {
        count += 1;
        let scanning = count / SCAN_KEYS % 3 == 2;
        if scanning { ZIPF_KEYS + count } else { popularity.sample(&mut rng) }
    })
}

/// New keys appear at a steady rate, and interest in a key decays exponentially with its age.
pub fn recency(seed: u64) -> Workload {
    const MEAN_AGE_KEYS: f64 = 80_000.0;
    const NEW_KEYS_PER_REQUEST: f64 = 0.1;
    let mut rng = Rng::with_seed(seed);
    // Far enough from zero that the oldest key asked for has an id.
    let mut newest = 100.0 * MEAN_AGE_KEYS;
    steady("recency", "Recency: the popular keys keep moving", move || {
        newest += NEW_KEYS_PER_REQUEST;
        (newest + MEAN_AGE_KEYS * (1.0 - rng.f64()).ln()) as u64
    })
}

pub fn size_shift() -> Workload {
    const SMALL_KEYS: u64 = 600_000;
    const GROUP_KEYS: u64 = 1_000;
    const READS: u64 = 4;
    const LARGE_KEYS: u64 = 8_000;
    let small = (0..SMALL_KEYS)
        .step_by(GROUP_KEYS as usize)
        .flat_map(|first| (0..READS * GROUP_KEYS).map(move |at| (first + at % GROUP_KEYS, 100)));
    let large = (SMALL_KEYS..SMALL_KEYS + LARGE_KEYS).map(|id| (id, 5_000)).cycle();
    Workload {
        name: "shift",
        description: "Once-popular 100 B items, then 40 MB of 5 kB items in a loop",
        requests: Box::new(small.chain(large)),
        warm_up: (SMALL_KEYS * READS) as usize,
        passes: 5,
        pass_length: LARGE_KEYS as usize,
    }
}

fn steady(name: &'static str, description: &'static str, next_id: impl FnMut() -> u64 + 'static) -> Workload {
    let requests = std::iter::repeat_with(next_id).map(|id| (id, log_normal_size(id, 1.0)));
    Workload {
        name,
        description,
        requests: Box::new(requests),
        warm_up: 2_000_000,
        passes: 1,
        pass_length: 1_500_000,
    }
}

/// The size of key `id`'s value: log-normal over the keys, with a median of 220 bytes.
pub fn log_normal_size(id: u64, sigma: f64) -> usize {
    let mut rng = Rng::with_seed(id.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
    ((220.0 * (sigma * normal).exp()) as usize).clamp(1, 500_000)
}

/// Draws ranks from zero, with weights of `1 / (rank + 1) ^ exponent`.
pub struct Zipf {
    cumulative: Vec<f64>,
}

impl Zipf {
    pub fn new(keys: u64, exponent: f64) -> Self {
        let sums = (1..=keys).scan(0.0, |sum, rank| {
            *sum += (rank as f64).powf(-exponent);
            Some(*sum)
        });
        Self { cumulative: sums.collect() }
    }

    /// The first rank's share of all draws.
    #[allow(dead_code, reason = "for the scaling benchmark")]
    pub fn top_share(&self) -> f64 {
        1.0 / self.cumulative[self.cumulative.len() - 1]
    }

    pub fn sample(&self, rng: &mut Rng) -> u64 {
        let point = rng.f64() * self.cumulative[self.cumulative.len() - 1];
        self.cumulative.partition_point(|&sum| sum < point) as u64
    }
}
