//! Draws workloads: one to three phases, each a mix of one to three streams of requests.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt::Write;

use fastrand::Rng;

use crate::cache::Cache;

#[derive(Clone, Copy)]
pub enum Request {
    /// With the size that a refill would have.
    Get(u64, usize),
    Set(u64, usize),
    Delete(u64),
}

/// Returns the share of the reads that missed. With `refills`, what missed is stored.
pub fn play(cache: &mut impl Cache, requests: &[Request], refills: bool) -> f64 {
    let (mut reads, mut misses) = (0, 0);
    for &request in requests {
        match request {
            Request::Get(id, size) => {
                reads += 1;
                if !cache.get(id) {
                    misses += 1;
                    if refills {
                        cache.set(id, size);
                    }
                }
            }
            Request::Set(id, size) => cache.set(id, size),
            Request::Delete(id) => cache.delete(id),
        }
    }
    f64::from(misses) / f64::from(reads.max(1))
}

#[derive(Clone, Copy, Debug)]
enum Pattern {
    Uniform,
    Skewed,
    Loop,
    Scan,
    /// Interest in a key decays with its age.
    Moving,
    /// Each key is written and then read at a distance that is fixed, or spread from zero to that.
    Delayed {
        reads: u32,
        is_spread: bool,
    },
}

#[derive(Debug)]
struct Shape {
    pattern: Pattern,
    weight: f64,
    size: usize,
    /// Sizes differ from key to key, and from write to write.
    sizes_vary: bool,
    /// The working set, or the reuse distance.
    keys: f64,
    /// From 0 to 1: the skew, or the speed at which interest moves.
    intensity: f64,
    write_share: f64,
    delete_share: f64,
}

struct Stream {
    shape: Shape,
    first_id: u64,
    count: u64,
    /// When each is due, its key, and how many reads that has left.
    delayed: BinaryHeap<Reverse<(u64, u64, u32)>>,
}

fn log_uniform(rng: &mut Rng, least: f64, most: f64) -> f64 {
    least * (most / least).powf(rng.f64())
}

impl Stream {
    fn draw(rng: &mut Rng, cache_bytes: usize, refills: bool) -> Self {
        let delayed = Pattern::Delayed { reads: rng.u32(1..=4), is_spread: rng.bool() };
        let patterns =
            [Pattern::Uniform, Pattern::Skewed, Pattern::Loop, Pattern::Scan, Pattern::Moving, delayed];
        let size = log_uniform(rng, 300.0, 12_000.0);
        let shape = Shape {
            pattern: patterns[rng.usize(..patterns.len())],
            weight: log_uniform(rng, 0.2, 1.0),
            size: size as usize,
            sizes_vary: rng.bool(),
            keys: log_uniform(rng, 0.1, 2.0) * cache_bytes as f64 / size,
            intensity: rng.f64(),
            write_share: if refills && rng.bool() { 0.0 } else { log_uniform(rng, 0.05, 0.5) },
            delete_share: if rng.u8(..4) == 0 { 0.03 } else { 0.0 },
        };
        Self { shape, first_id: rng.u64(..) >> 1, count: 0, delayed: BinaryHeap::new() }
    }

    fn next(&mut self, rng: &mut Rng) -> Request {
        let Shape { pattern, size, sizes_vary, keys, intensity, write_share, delete_share, .. } = self.shape;
        let size = if sizes_vary { rng.usize(size / 2..size * 3 / 2) } else { size };
        let key = match pattern {
            Pattern::Delayed { reads, is_spread } => {
                let delay = keys / 2.0 * if is_spread { rng.f64() } else { 1.0 };
                return self.next_delayed(reads, delay as u64, size);
            }
            Pattern::Uniform => (keys * rng.f64()) as u64,
            Pattern::Skewed => (8.0 * keys).powf(rng.f64().powf(1.0 - intensity / 2.0)) as u64,
            Pattern::Loop => self.count % (1 + keys as u64),
            Pattern::Scan => self.count,
            Pattern::Moving => {
                let newest = 100.0 * keys + self.count as f64 * (0.05 + 0.4 * intensity);
                (newest + keys / 2.0 * (1.0 - rng.f64()).ln()) as u64
            }
        };
        self.count += 1;
        match rng.f64() {
            draw if draw < write_share => Request::Set(self.first_id + key, size),
            draw if draw < write_share + delete_share => Request::Delete(self.first_id + key),
            _ => Request::Get(self.first_id + key, size),
        }
    }

    fn next_delayed(&mut self, reads: u32, delay: u64, size: usize) -> Request {
        let (request, id, left) = match self.delayed.peek() {
            Some(&Reverse((due, id, left))) if due <= self.count => {
                self.delayed.pop();
                (Request::Get(id, size), id, left - 1)
            }
            _ => {
                self.count += 1;
                (Request::Set(self.first_id + self.count, size), self.first_id + self.count, reads)
            }
        };
        if left > 0 {
            self.delayed.push(Reverse((self.count + delay, id, left)));
        }
        request
    }
}

pub struct Workload {
    pub description: String,
    pub requests: Vec<Request>,
    pub refills: bool,
}

impl Workload {
    /// Each phase asks for forty times `cache_bytes`.
    pub fn draw(seed: u64, cache_bytes: usize) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let refills = rng.u8(..3) > 0;
        let (mut description, mut requests) = (format!("seed {seed}, refills: {refills}"), Vec::new());
        for phase in 0..rng.u8(1..=3) {
            let count = rng.usize(1..=3);
            let mut streams: Vec<_> =
                (0..count).map(|_| Stream::draw(rng, cache_bytes / count, refills)).collect();
            streams
                .iter()
                .for_each(|stream| write!(description, "\n  {phase}: {:.2?}", stream.shape).unwrap());
            let total_weight: f64 = streams.iter().map(|stream| stream.shape.weight).sum();
            let mut bytes = 0;
            while bytes < 40 * cache_bytes {
                let mut point = rng.f64() * total_weight;
                let chosen = streams.iter().position(|stream| {
                    point -= stream.shape.weight;
                    point < 0.0
                });
                let stream = &mut streams[chosen.unwrap_or(0)];
                bytes += stream.shape.size;
                requests.push(stream.next(rng));
            }
        }
        Self { description, requests, refills }
    }
}
