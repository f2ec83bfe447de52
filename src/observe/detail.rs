//! `stats detail`: reads, hits, writes and deletes by the part of the key before a delimiter.

use std::collections::BTreeMap;

use super::escape::escape;
use crate::base::operation::{Op, Outcome};

/// Prefixes beyond these go uncounted, so that clients cannot grow the table without bound.
const PREFIXES_PER_SHARD_MAX: usize = 4096;

#[derive(Clone, Default)]
pub struct Detail {
    delimiter: u8,
    counts: BTreeMap<Box<[u8]>, [u64; 4]>,
}

impl Detail {
    pub fn new(delimiter: u8) -> Self {
        Self { delimiter, ..Self::default() }
    }

    #[cold]
    pub fn record(&mut self, key: &[u8], op: &Op, outcome: &Outcome) {
        let counted = match op {
            Op::Get | Op::Touch(_) | Op::Fetch(_) => [1, matches!(outcome, Outcome::Found(_)).into(), 0, 0],
            Op::Write(_) | Op::Refuse { .. } => [0, 0, 1, 0],
            Op::Delete(_) => [0, 0, 0, 1],
            Op::Count(_) | Op::Inspect => return,
        };
        let Some(prefix) = memchr::memchr(self.delimiter, key).map(|end| &key[..end]) else { return };
        if let Some(counts) = self.counts.get_mut(prefix) {
            add(counts, counted);
        } else if self.counts.len() < PREFIXES_PER_SHARD_MAX {
            self.counts.insert(prefix.into(), counted);
        }
    }

    pub fn clear(&mut self) {
        self.counts.clear();
    }

    pub fn merge(&mut self, other: Self) {
        for (prefix, counted) in other.counts {
            add(self.counts.entry(prefix).or_default(), counted);
        }
    }

    pub fn dump(&self) -> String {
        let line = |(prefix, [get, hit, set, del]): (&[u8], [u64; 4])| {
            format!("PREFIX {} get {get} hit {hit} set {set} del {del}\r\n", escape(prefix))
        };
        self.counts
            .iter()
            .map(|(prefix, counts)| line((prefix, *counts)))
            .chain(["END\r\n".to_owned()])
            .collect()
    }
}

fn add(sums: &mut [u64; 4], counted: [u64; 4]) {
    sums.iter_mut().zip(counted).for_each(|(sum, count)| *sum += count);
}
