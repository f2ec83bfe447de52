//! Chooses the most recently used items when a saved cache is larger than the memory limit.
//!
//! The file says how many bytes it has of each rank, so the choice takes no second pass over it.

use std::collections::HashMap;

use crate::store::Portable;
use crate::transfer::formats::item::record_bytes;
use crate::transfer::formats::saved::{RANKS, SavedHeader};

/// Idle times are told apart to one part in 2 to the power of this.
const PRECISION_BITS: u32 = 3;

/// Lower is more recently used. Among items that are about as idle, those that have had hits lead.
#[inline]
pub fn rank(record: &Portable, saved_at: u32) -> usize {
    let idle_seconds = saved_at.saturating_sub(record.item.last_access);
    let scale = (idle_seconds | 1 << PRECISION_BITS).ilog2() - PRECISION_BITS;
    let step = (scale << PRECISION_BITS) + (idle_seconds >> scale);
    2 * step as usize + usize::from(!record.used && !record.protected)
}

/// A choice among the records of some writers, which it must be shown in the order of the file.
pub struct RecencyFilter {
    saved_at: u32,
    /// The first rank that does not fit whole.
    last_rank: usize,
    /// How much of that rank to pass over from each writer, whose oldest records come first.
    excess_bytes: u64,
    passed_bytes: HashMap<u32, u64>,
}

impl RecencyFilter {
    pub fn new(header: &SavedHeader, mut room_bytes: u64) -> Self {
        let SavedHeader { histogram, saved_at, writers, .. } = *header;
        let mut filter = Self { saved_at, last_rank: RANKS, excess_bytes: 0, passed_bytes: HashMap::new() };
        for (rank, &bytes) in histogram.iter().enumerate() {
            if bytes > room_bytes {
                (filter.last_rank, filter.excess_bytes) = (rank, (bytes - room_bytes) / u64::from(writers));
                break;
            }
            room_bytes -= bytes;
        }
        filter
    }

    #[inline]
    pub fn admits(&mut self, record: &Portable, writer: u32) -> bool {
        let rank = rank(record, self.saved_at);
        if rank != self.last_rank {
            return rank < self.last_rank;
        }
        let passed = self.passed_bytes.entry(writer).or_default();
        *passed += record_bytes(record) as u64;
        *passed > self.excess_bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::operation::Item;
    use crate::transfer::formats::handover::Frozen;

    /// A record of 100 bytes.
    fn idle_for(seconds: u32) -> Portable<'static> {
        let item = Item { last_access: u32::MAX - seconds, value_len: 73, ..Item::default() };
        Portable { key: b"k", item, used: false, protected: false }
    }

    #[test]
    fn ranks_rise_with_idle_time_and_fill_the_histogram() {
        let times = (0..1000).chain((10..32).map(|bit| 1 << bit)).chain([u32::MAX]);
        let ranks: Vec<_> = times.map(|seconds| rank(&idle_for(seconds), u32::MAX)).collect();
        assert!(ranks.is_sorted());
        assert_eq!((ranks[0], ranks[16], ranks.last()), (1, 33, Some(&(RANKS - 1))));
    }

    #[test]
    fn the_youngest_stay_and_ties_go_to_the_last_of_each_writer() {
        let records = [(0, 0), (0, 5), (0, 5), (0, 60), (1, 5), (1, 5), (1, 0)];
        let mut histogram = [0; RANKS];
        records.iter().for_each(|&(_, idle)| histogram[rank(&idle_for(idle), u32::MAX)] += 100);
        let cache = Frozen::decode(&[]).unwrap();
        let header = SavedHeader { writers: 2, id: 0, file_bytes: 0, saved_at: u32::MAX, histogram, cache };
        let mut filter = RecencyFilter::new(&header, 400);
        let admitted = records.map(|(writer, idle)| filter.admits(&idle_for(idle), writer));
        assert_eq!(admitted, [true, false, true, false, false, true, true]);
    }
}
