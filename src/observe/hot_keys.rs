//! The most requested keys of the last seconds, from a sample of the requests that a shard receives.
//!
//! Each slot keeps the key that has the majority of the samples landing there, and counts the
//! samples of that key since it took the slot. So a rate can fall short, but is not inflated.

use std::collections::BTreeMap;
use std::mem;

use crate::base::tenant::Tenant;

/// Each tenant has slots of its own, or a flood would push the keys of all others out. It gets a quarter of
/// what is left of a shard's, within these bounds.
const SLOTS_PER_SHARD: usize = 2048;
const SLOTS_PER_TENANT: (usize, usize) = (8, 256);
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
    /// For the tenants that have had a sample lately.
    slots: BTreeMap<Tenant, Box<[HotKeyCount]>>,
    slots_taken: usize,
    window_starts: [u64; 2],
}

impl HotKeys {
    pub fn new(now_micros: u64, seed: u64) -> Self {
        let (random, slots) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
        Self {
            countdown: 1,
            mean_gap: 1,
            samples: 0,
            random,
            slots,
            slots_taken: 0,
            window_starts: [now_micros; 2],
        }
    }

    #[inline(always)]
    pub fn see(&mut self, tenant: &Option<Tenant>, key: &[u8], hash: u64) {
        self.countdown -= 1;
        if self.countdown == 0 {
            self.sample(tenant.unwrap_or_default(), key, hash);
        }
    }

    #[cold]
    fn sample(&mut self, tenant: Tenant, key: &[u8], hash: u64) {
        let slots = self.slots.entry(tenant).or_insert_with(|| {
            let left = SLOTS_PER_SHARD.saturating_sub(self.slots_taken);
            let count = 1 << (left / 4).clamp(SLOTS_PER_TENANT.0, SLOTS_PER_TENANT.1).ilog2();
            self.slots_taken += count;
            vec![HotKeyCount::default(); count].into()
        });
        let (slot, weight) = (&mut slots[hash as usize & (slots.len() - 1)], u64::from(self.mean_gap));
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
            self.slots.retain(|_, slots| slots.iter().any(|slot| slot.requests[1] > 0));
            self.slots_taken = self.slots.values().map(|slots| slots.len()).sum();
            for slot in self.slots.values_mut().flatten() {
                slot.requests[0] = mem::take(&mut slot.requests[1]);
                slot.lead = slot.lead.min(slot.requests[0]) / 2;
            }
            (self.samples, self.mean_gap) = (0, (self.mean_gap / 4).max(1));
            self.countdown = self.countdown.min(self.mean_gap);
        }
    }

    pub fn forget(&mut self, tenant: Tenant) {
        self.slots_taken -= self.slots.remove(&tenant).map_or(0, |slots| slots.len());
    }

    /// Keys and their requests a second, in no order.
    pub fn rates(&self, tenant: Tenant, now_micros: u64) -> Vec<(Vec<u8>, f64)> {
        let seconds = ((now_micros - self.window_starts[0]) as f64 / 1e6).max(1.0);
        let seen = self.slots.get(&tenant).into_iter().flatten().filter(|slot| slot.requests != [0, 0]);
        seen.map(|slot| (slot.key.clone(), slot.requests.iter().sum::<u64>() as f64 / seconds)).collect()
    }
}
