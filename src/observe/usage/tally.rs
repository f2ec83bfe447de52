//! Sums by prefix, in bounded memory.

use hashbrown::HashMap;

use super::grouping::Grouping;
use super::samples::Samples;
use crate::base::tenant::Tenant;

/// With this many prefixes a tally keeps only its largest quarter. A large prefix is never dropped,
/// since it outweighs most of those that came since the last time.
const PREFIXES_MAX: usize = 1024;

/// For each prefix a weight, by which it ranks, and a second sum.
#[derive(Default)]
pub struct Tally(HashMap<Box<[u8]>, [f64; 2]>);

impl Tally {
    pub fn add(&mut self, prefix: &[u8], amounts: [f64; 2]) {
        if let Some(sums) = self.0.get_mut(prefix) {
            *sums = [sums[0] + amounts[0], sums[1] + amounts[1]];
            return;
        }
        if self.0.len() == PREFIXES_MAX {
            self.trim();
        }
        self.0.insert(prefix.into(), amounts);
    }

    fn trim(&mut self) {
        let mut ranking: Vec<_> = self.0.drain().collect();
        ranking.sort_unstable_by(|(_, first), (_, second)| second[0].total_cmp(&first[0]));
        self.0.extend(ranking.into_iter().take(PREFIXES_MAX / 4));
    }

    fn merge(&mut self, other: &Self) {
        other.0.iter().for_each(|(prefix, &amounts)| self.add(prefix, amounts));
    }

    pub fn get(&self, prefix: &[u8]) -> [f64; 2] {
        self.0.get(prefix).copied().unwrap_or_default()
    }

    /// The heaviest first.
    pub fn ranking(&self) -> Vec<(&[u8], [f64; 2])> {
        let mut ranking: Vec<_> = self.0.iter().map(|(prefix, &sums)| (&prefix[..], sums)).collect();
        ranking
            .sort_unstable_by(|first, second| second.1[0].total_cmp(&first.1[0]).then(first.0.cmp(second.0)));
        ranking
    }
}

#[derive(Default)]
pub struct Usage {
    /// Bytes and items.
    pub memory: Tally,
    /// Reads and hits.
    pub reads: Tally,
    pub writes: Tally,
    pub evictions: Tally,
    /// The time over which those three were counted.
    pub window_seconds: u64,
}

impl Usage {
    /// `samples` are those of the reads, the writes and the evictions.
    pub fn add_samples(
        &mut self,
        samples: [&Samples; 3],
        tenant: Tenant,
        grouping: Grouping,
        now_micros: u64,
    ) {
        for (tally, samples) in
            [&mut self.reads, &mut self.writes, &mut self.evictions].into_iter().zip(samples)
        {
            for (key, weight, is_hit) in samples.iter(tenant) {
                tally.add(grouping.prefix(key), [weight, if is_hit { weight } else { 0.0 }]);
            }
        }
        self.window_seconds = samples[0].window_seconds(now_micros);
    }

    /// Reads and writes together.
    pub fn requests(&self) -> Tally {
        let mut requests = Tally::default();
        [&self.reads, &self.writes].into_iter().for_each(|tally| requests.merge(tally));
        requests
    }

    pub fn merge(&mut self, other: &Self) {
        self.memory.merge(&other.memory);
        self.reads.merge(&other.reads);
        self.writes.merge(&other.writes);
        self.evictions.merge(&other.evictions);
        self.window_seconds = self.window_seconds.max(other.window_seconds);
    }
}
