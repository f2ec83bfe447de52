//! Plays the requests for sampled keys on a miniature of each size.

use std::mem;

use super::miniature::Miniature;
use crate::base::curve::POINTS;
use crate::base::operation::NEVER;

/// The miniature that has the size of the real cache.
pub const REAL: usize = 2;

/// A key may take any slot of one set.
const SET_SLOTS: usize = 16;
/// No client refills a key sooner, so one that it names twice in a batch misses twice.
const REFILL_MICROS_MIN: u32 = 10;
const VACANT: u64 = u64::MAX;

/// What the real cache did with a request.
#[derive(Clone, Copy)]
pub enum SampledAccess {
    Hit {
        size: u32,
        expiry: u32,
    },
    Miss,
    /// With no expiry, the item keeps the one that it has.
    Store {
        size: u32,
        expiry: Option<u32>,
    },
    /// Follows the hit of a read that changes the expiry.
    Touch {
        expiry: u32,
    },
    Delete,
}

#[derive(Clone, Copy)]
pub struct Sample {
    /// Uniform over the keys, which are sampled if it is low.
    pub rank: u64,
    /// The low bits of its time.
    pub micros: u32,
    pub access: SampledAccess,
}

/// How the client treats a key.
#[derive(Clone, Copy, Default)]
struct KeyHistory {
    /// Zero is none.
    ttl_seconds: u32,
    /// The low bits of the time at which it was last used.
    micros: u32,
    /// A bit for each miniature in which it missed then.
    missed_in: u8,
    /// The real cache has missed it, and it has not been stored since.
    is_wanted: bool,
    was_refilled: bool,
}

/// Of sampled keys. The owner lets these fade.
#[derive(Default)]
pub struct MissTally {
    pub reads: f64,
    pub misses: [f64; POINTS],
    /// Keys that the real cache missed, and those of them that were then stored.
    wanted: f64,
    refills: f64,
}

impl MissTally {
    pub fn fade(&mut self, factor: f64) {
        let sums = [&mut self.reads, &mut self.wanted, &mut self.refills];
        sums.into_iter().chain(&mut self.misses).for_each(|sum| *sum *= factor);
    }
}

pub struct Simulation {
    ranks: Box<[u64]>,
    /// Zero for a key that has only missed.
    sizes: Box<[u32]>,
    histories: Box<[KeyHistory]>,
    keys: usize,
    miniatures: [Miniature; POINTS],
    has_expiries: bool,
}

impl Simulation {
    /// A rank, a size and a history, and a node and an expiry in each miniature.
    pub const SLOT_BYTES: usize = 8 + 4 + size_of::<KeyHistory>() + POINTS * (6 + 4);

    pub fn new(slots: usize) -> Self {
        let slots = slots / SET_SLOTS * SET_SLOTS;
        Self {
            ranks: vec![VACANT; slots].into(),
            sizes: vec![0; slots].into(),
            histories: vec![KeyHistory::default(); slots].into(),
            keys: 0,
            miniatures: std::array::from_fn(|_| Miniature::new(slots)),
            has_expiries: false,
        }
    }

    pub fn slots(&self) -> usize {
        self.ranks.len()
    }

    pub fn keys(&self) -> usize {
        self.keys
    }

    pub fn set_capacities(&mut self, bytes: [u64; POINTS]) {
        self.miniatures.iter_mut().zip(bytes).for_each(|(miniature, bytes)| miniature.set_capacity(bytes));
    }

    /// Forgets the keys whose rank is `least` or more.
    pub fn forget_from(&mut self, least: u64) {
        for slot in 0..self.slots() {
            if (least..VACANT).contains(&self.ranks[slot]) {
                self.vacate(slot);
            }
        }
    }

    pub fn remove_expired(&mut self, now: u32) {
        if self.has_expiries {
            self.miniatures.iter_mut().for_each(|miniature| miniature.remove_expired(now, &self.sizes));
        }
    }

    fn vacate(&mut self, slot: usize) {
        self.miniatures.iter_mut().for_each(|miniature| miniature.remove(slot, self.sizes[slot]));
        self.keys -= usize::from(self.ranks[slot] != VACANT);
        (self.ranks[slot], self.sizes[slot], self.histories[slot]) = (VACANT, 0, KeyHistory::default());
    }

    /// A new key takes the slot of the one that the fewest miniatures hold.
    fn slot_of(&mut self, rank: u64) -> usize {
        let mixed = rank.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let first = ((mixed * (self.slots() / SET_SLOTS) as u64) >> 32) as usize * SET_SLOTS;
        let position = |wanted| self.ranks[first..first + SET_SLOTS].iter().position(|&rank| rank == wanted);
        if let Some(way) = position(rank) {
            return first + way;
        }
        let slot = position(VACANT).map(|way| first + way).unwrap_or_else(|| {
            // Starting anywhere, so that no slot is always the first to go.
            let slots = (0..SET_SLOTS).map(|way| first + (way + mixed as usize) % SET_SLOTS);
            let holders = |&slot: &usize| self.miniatures.iter().filter(|cache| cache.holds(slot)).count();
            let is_unheld = |&slot: &usize| !self.miniatures.iter().rev().any(|cache| cache.holds(slot));
            slots.clone().find(is_unheld).or_else(|| slots.min_by_key(holders)).expect("a set has slots")
        });
        self.vacate(slot);
        self.ranks[slot] = rank;
        self.keys += 1;
        slot
    }

    pub fn play(&mut self, Sample { rank, micros, access }: Sample, now: u32, tally: &mut MissTally) {
        let slot = self.slot_of(rank);
        let history = &mut self.histories[slot];
        let idle_micros = micros.wrapping_sub(mem::replace(&mut history.micros, micros));
        let is_burst = idle_micros < 1_000_000;
        if idle_micros >= REFILL_MICROS_MIN || matches!(access, SampledAccess::Store { .. }) {
            history.missed_in = 0;
        }
        match access {
            SampledAccess::Hit { size, expiry } => {
                // It was stored before it was sampled, and a larger cache would have kept it too.
                if self.sizes[slot] == 0 {
                    self.sizes[slot] = size;
                    self.note_expiry(slot, expiry, now);
                    self.miniatures[REAL..].iter_mut().for_each(|cache| cache.add(slot, expiry, &self.sizes));
                }
                let refills = self.histories[slot].was_refilled || 2.0 * tally.refills >= tally.wanted;
                self.read(slot, is_burst, refills.then(|| self.expiry_from(slot, now)), tally);
            }
            SampledAccess::Miss => {
                tally.wanted += f64::from(!self.histories[slot].is_wanted);
                self.histories[slot].is_wanted = true;
                self.read(slot, is_burst, None, tally);
            }
            SampledAccess::Store { size, expiry } => {
                expiry.inspect(|&expiry| self.note_expiry(slot, expiry, now));
                let is_refill = mem::take(&mut self.histories[slot].is_wanted);
                self.histories[slot].was_refilled |= is_refill;
                tally.refills += f64::from(is_refill);
                self.miniatures.iter_mut().for_each(|cache| cache.resize(slot, self.sizes[slot], size));
                self.sizes[slot] = size;
                let fresh_expiry = self.expiry_from(slot, now);
                for miniature in &mut self.miniatures {
                    if !miniature.holds(slot) {
                        miniature.add(slot, fresh_expiry, &self.sizes);
                    } else if !is_refill {
                        // A cache that had not missed would not have been refilled.
                        miniature.note_use(slot, false, is_burst);
                        expiry.inspect(|&expiry| miniature.set_expiry(slot, expiry));
                    }
                }
            }
            SampledAccess::Touch { expiry } => {
                self.note_expiry(slot, expiry, now);
                self.miniatures.iter_mut().for_each(|miniature| miniature.set_expiry(slot, expiry));
            }
            SampledAccess::Delete => self.vacate(slot),
        }
    }

    /// With a `refill_expiry`, a miniature that misses stores the item, as the client would have.
    fn read(&mut self, slot: usize, is_burst: bool, refill_expiry: Option<u32>, tally: &mut MissTally) {
        tally.reads += 1.0;
        let missed_in = &mut self.histories[slot].missed_in;
        for (point, miniature) in self.miniatures.iter_mut().enumerate() {
            if *missed_in >> point & 1 == 0 && !miniature.look_up(slot, self.sizes[slot], is_burst) {
                *missed_in |= 1 << point;
                refill_expiry.inspect(|&expiry| miniature.add(slot, expiry, &self.sizes));
            }
            tally.misses[point] += f64::from(*missed_in >> point & 1);
        }
    }

    fn note_expiry(&mut self, slot: usize, expiry: u32, now: u32) {
        self.has_expiries |= expiry != NEVER;
        self.histories[slot].ttl_seconds =
            if expiry == NEVER { 0 } else { expiry.saturating_sub(now).max(1) };
    }

    fn expiry_from(&self, slot: usize, now: u32) -> u32 {
        Some(self.histories[slot].ttl_seconds)
            .filter(|&ttl| ttl > 0)
            .map_or(NEVER, |ttl| now.saturating_add(ttl))
    }
}
