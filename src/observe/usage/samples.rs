//! A sample of the keys that were read, written or evicted in the last minutes.
//!
//! It keeps keys rather than counts, so that they can be grouped at any depth later, and its size does
//! not depend on how many prefixes there are. A sample that fills up drops half of itself.

use std::mem;

use crate::base::tenant::Tenant;

const WINDOW_MICROS: u64 = 300_000_000;
const WINDOW_BYTES_MAX: usize = 64 << 10;
const HEAD_BYTES: usize = 5;

/// The gap between samples doubles after `samples_per_gap`, up to `rarity_max`. So a quiet server counts
/// every event and a busy one spends next to nothing.
#[derive(Clone, Copy)]
pub struct SamplingPace {
    samples_per_gap: u32,
    rarity_max: u8,
}

impl SamplingPace {
    pub const FINE: Self = Self { samples_per_gap: 512, rarity_max: 9 };
    /// Enough to tell who makes many of the events.
    pub const ROUGH: Self = Self { samples_per_gap: 16, rarity_max: 11 };
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    tenant: Tenant,
    /// The key without its last part.
    stem: &'a [u8],
    rarity: u8,
    is_hit: bool,
}

#[derive(Default)]
struct Window(Vec<u8>);

impl Window {
    fn push(&mut self, Entry { tenant, stem, rarity, is_hit }: Entry) {
        let (len, [low, high]) = (self.0.len() + HEAD_BYTES + stem.len(), tenant.tag());
        self.0.reserve_exact(len.next_power_of_two() - self.0.len());
        self.0.extend([stem.len() as u8, rarity, is_hit.into(), low, high]);
        self.0.extend_from_slice(stem);
    }

    fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || {
            let (&[len, rarity, is_hit, ref tag @ ..], after) = rest.split_first_chunk::<HEAD_BYTES>()?;
            let stem;
            (stem, rest) = after.split_at(len.into());
            Some(Entry { tenant: Tenant::split(tag).0, stem, rarity, is_hit: is_hit != 0 })
        })
    }
}

pub struct Samples {
    delimiter: u8,
    pace: SamplingPace,
    /// The one before this, and this one.
    windows: [Window; 2],
    window_starts: [u64; 2],
    /// One event in two to this power is wanted.
    rarity: u8,
    taken_at_rarity: u32,
    random: fastrand::Rng,
}

impl Samples {
    pub fn new(delimiter: u8, pace: SamplingPace, now_micros: u64, seed: u64) -> Self {
        let (windows, window_starts, random) =
            (Default::default(), [now_micros; 2], fastrand::Rng::with_seed(seed));
        Self { delimiter, pace, windows, window_starts, rarity: 0, taken_at_rarity: 0, random }
    }

    pub fn rarity(&self) -> u8 {
        self.rarity
    }

    /// Takes an event that was picked with `rarity`, which a watcher makes lower than is wanted here.
    pub fn add(&mut self, (tenant, key): (Tenant, &[u8]), rarity: u8, is_hit: bool) {
        let Some(rarity) = self.thin(rarity) else { return };
        let stem = &key[..key.iter().rposition(|&byte| byte == self.delimiter).map_or(0, |at| at + 1)];
        self.windows[1].push(Entry { tenant, stem, rarity, is_hit });
        self.taken_at_rarity += 1;
        if self.taken_at_rarity >= self.pace.samples_per_gap && self.rarity < self.pace.rarity_max {
            (self.rarity, self.taken_at_rarity) = (self.rarity + 1, 0);
        }
        while self.windows[1].0.len() + HEAD_BYTES + usize::from(u8::MAX) > WINDOW_BYTES_MAX {
            self.halve();
        }
    }

    /// The rarity that an event has if it survives being sampled at ours.
    fn thin(&mut self, rarity: u8) -> Option<u8> {
        (rarity >= self.rarity || self.random.u64(..1 << (self.rarity - rarity)) == 0)
            .then_some(rarity.max(self.rarity))
    }

    #[cold]
    fn halve(&mut self) {
        (self.rarity, self.taken_at_rarity) = (self.rarity + 1, 0);
        for entry in mem::take(&mut self.windows[1]).iter() {
            if let Some(rarity) = self.thin(entry.rarity) {
                self.windows[1].push(Entry { rarity, ..entry });
            }
        }
    }

    pub fn age(&mut self, now_micros: u64) {
        if now_micros >= self.window_starts[1] + WINDOW_MICROS {
            self.windows[0] = mem::take(&mut self.windows[1]);
            self.window_starts = [self.window_starts[1], now_micros];
            (self.rarity, self.taken_at_rarity) = (0, 0);
        }
    }

    /// It starts over if no other tenant has samples.
    pub fn clear(&mut self, tenant: Tenant, now_micros: u64) {
        for window in &mut self.windows {
            mem::take(window)
                .iter()
                .filter(|entry| entry.tenant != tenant)
                .for_each(|entry| window.push(entry));
        }
        if self.windows.iter().all(|window| window.0.is_empty()) {
            *self = Self::new(self.delimiter, self.pace, now_micros, self.random.u64(..));
        }
    }

    pub fn window_seconds(&self, now_micros: u64) -> u64 {
        (now_micros - self.window_starts[0]) / 1_000_000
    }

    /// Keys without their last part, how many events each stands for, and whether it was a hit.
    pub fn iter(&self, tenant: Tenant) -> impl Iterator<Item = (&[u8], f64, bool)> {
        let entries = self.windows.iter().flat_map(Window::iter).filter(move |entry| entry.tenant == tenant);
        entries.map(|Entry { stem, rarity, is_hit, .. }| (stem, (1u64 << rarity) as f64, is_hit))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_stays_small_and_stands_for_all_events_of_two_windows() {
        let (mut samples, long_key) = (Samples::new(b':', SamplingPace::FINE, 0, 1), [b':'; 250]);
        let total = |samples: &Samples| samples.iter(Tenant(7)).map(|(_, weight, _)| weight).sum::<f64>();
        for window in 1..=3 {
            for number in 0..400_000 {
                samples.add((Tenant(7), if number % 8 == 0 { &long_key } else { b"a:b" }), 0, true);
            }
            let expected = 400_000.0 * window.min(2) as f64;
            assert!((total(&samples) / expected - 1.0).abs() < 0.1, "{} of {expected}", total(&samples));
            assert!(samples.windows.iter().all(|window| window.0.capacity() <= WINDOW_BYTES_MAX));
            samples.age(window * WINDOW_MICROS);
        }
    }
}
