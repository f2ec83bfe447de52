//! A sample of a partition's items in which each byte has the same chance, so that a few large items
//! weigh as they should among millions of small ones.
//!
//! Segments are picked in proportion to their bytes, and then items within those. The work does not
//! grow with the cache, and a small partition is counted exactly.

use super::items::Items;
use crate::base::operation::Now;

/// How many segments all partitions read between them, and the bounds on that for one.
const SEGMENTS: usize = 4096;
const SEGMENTS_EACH: (usize, usize) = (256, 3072);
const ITEMS_PER_SEGMENT: u64 = 12;
/// What one slice reads and passes over, in some microseconds.
const SLICE_SEGMENTS: (usize, usize) = (1, 1 << 10);

/// Picks from a series of things, at one random point in every `step` of their bytes.
struct Picker {
    step: u64,
    /// The bytes so far, and where the next pick lies.
    position: u64,
    point: u64,
}

impl Picker {
    fn new(step: u64, random: &mut fastrand::Rng) -> Self {
        Self { step: step.max(1), position: 0, point: random.u64(..step.max(1)) }
    }

    /// The bytes that the next thing stands for, which is zero unless it is picked.
    #[inline]
    fn weigh(&mut self, bytes: u64, random: &mut fastrand::Rng) -> u64 {
        if bytes >= self.step {
            return bytes;
        }
        self.position += bytes;
        let mut weight = 0;
        while self.point < self.position {
            weight += self.step;
            self.point = (self.point / self.step + 1) * self.step + random.u64(..self.step);
        }
        weight
    }
}

pub struct Survey {
    next_segment: usize,
    segments: Picker,
    item_step: u64,
    random: fastrand::Rng,
}

impl Survey {
    pub(super) fn new(items: &Items, now: Now) -> Self {
        let count = (SEGMENTS / items.pool().budget.partitions()).clamp(SEGMENTS_EACH.0, SEGMENTS_EACH.1);
        let (step, mut random) =
            ((items.log().live_bytes() / count) as u64, fastrand::Rng::with_seed(now.micros));
        Self {
            next_segment: 0,
            segments: Picker::new(step, &mut random),
            item_step: step / ITEMS_PER_SEGMENT,
            random,
        }
    }

    /// Shows `visit` some keys, each with the plain bytes and the items that it stands for. True at the end.
    pub(super) fn run_slice(
        &mut self,
        items: &Items,
        now: Now,
        mut visit: impl FnMut(&[u8], f64, f64),
    ) -> bool {
        let (segments, mut read) = (items.log().segments(), 0);
        for (number, segment) in segments.iter().enumerate().skip(self.next_segment).take(SLICE_SEGMENTS.1) {
            self.next_segment = number + 1;
            let bytes = u64::from(segment.live_bytes) + segment.body_bytes;
            let weight @ 1.. = self.segments.weigh(bytes, &mut self.random) else { continue };
            let scale = weight as f64 / bytes as f64;
            let mut picker = Picker::new((self.item_step as f64 / scale) as u64, &mut self.random);
            for found in items.addresses_in(number as u32).map(|address| items.at(0, address)) {
                let size = items.size(&found);
                let weight = picker.weigh(size.into(), &mut self.random);
                if weight > 0 && found.header.expiry > now.seconds {
                    let count = weight as f64 * scale / f64::from(size);
                    visit(items.key(&found), count * f64::from(items.plain_size(&found)), count);
                }
            }
            read += 1;
            if read == SLICE_SEGMENTS.0 {
                break;
            }
        }
        self.next_segment >= segments.len()
    }
}
