//! The most requested keys of the last seconds, from a sample of the requests that a shard receives.
//!
//! Each slot keeps the key that has the majority of the samples landing there, and counts the
//! samples of that key since it took the slot. So a rate can fall short, but is not inflated.

use std::mem;

const SLOTS: usize = 256;
const WINDOW_MICROS: u64 = 5_000_000;
/// The gap between samples doubles after this many, so a quiet server counts every request and a
/// busy one spends next to nothing.
const SAMPLES_PER_GAP: u32 = 1024;
const MEAN_GAP_MAX: u32 = 256;

#[derive(Clone, Default)]
struct HotKeyCount {
    key: Vec<u8>,
    lead: u64,
    /// In the window before this one, and in this one.
    requests: [u64; 2],
}

pub struct HotKeys {
    countdown: u32,
    mean_gap: u32,
    samples: u32,
    /// Random gaps keep a client's periodic pattern from hiding a key.
    random: fastrand::Rng,
    slots: Vec<HotKeyCount>,
    window_starts: [u64; 2],
}

impl HotKeys {
    pub fn new(now_micros: u64, seed: u64) -> Self {
        let (random, slots) = (fastrand::Rng::with_seed(seed), vec![HotKeyCount::default(); SLOTS]);
        Self { countdown: 1, mean_gap: 1, samples: 0, random, slots, window_starts: [now_micros; 2] }
    }

    #[inline(always)]
    pub fn see(&mut self, key: &[u8], hash: u64) {
        self.countdown -= 1;
        if self.countdown == 0 {
            self.sample(key, hash);
        }
    }

    #[cold]
    fn sample(&mut self, key: &[u8], hash: u64) {
        let (slot, weight) = (&mut self.slots[hash as usize % SLOTS], u64::from(self.mean_gap));
        if slot.key == key {
            slot.lead += weight;
            slot.requests[1] += weight;
        } else if slot.lead > weight {
            slot.lead -= weight;
        } else {
            key.clone_into(&mut slot.key);
            (slot.lead, slot.requests) = (weight, [0, weight]);
        }
        self.samples += 1;
        if self.samples == SAMPLES_PER_GAP {
            (self.samples, self.mean_gap) = (0, MEAN_GAP_MAX.min(self.mean_gap * 2));
        }
        self.countdown = self.random.u32(1..2 * self.mean_gap);
    }

    pub fn age(&mut self, now_micros: u64) {
        if now_micros >= self.window_starts[1] + WINDOW_MICROS {
            self.window_starts = [self.window_starts[1], now_micros];
            for slot in &mut self.slots {
                slot.requests[0] = mem::take(&mut slot.requests[1]);
                slot.lead = slot.lead.min(slot.requests[0]) / 2;
            }
            (self.samples, self.mean_gap) = (0, (self.mean_gap / 4).max(1));
            self.countdown = self.countdown.min(self.mean_gap);
        }
    }

    /// Keys and their requests a second, in no order.
    pub fn rates(&self, now_micros: u64) -> Vec<(Vec<u8>, f64)> {
        let seconds = ((now_micros - self.window_starts[0]) as f64 / 1e6).max(1.0);
        let seen = self.slots.iter().filter(|slot| slot.requests != [0, 0]);
        seen.map(|slot| (slot.key.clone(), slot.requests.iter().sum::<u64>() as f64 / seconds)).collect()
    }
}
