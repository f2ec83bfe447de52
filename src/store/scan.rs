//! Visiting every item, in short slices, while serving.
//!
//! Items are visited in the order of their [`position`], so one that exists throughout a walk is visited
//! exactly once, whatever happens in between. For each table of the index, some slices list the hashes
//! of its keys, and the next ones look those up.

use super::index::position;
use super::items::{Found, Items};
use crate::base::operation::Now;

/// A table's hashes are put into this many ranges of positions, and a slice sorts and visits one.
const RANGES: usize = 64;

pub enum Verdict {
    Keep,
    Remove,
    /// Keep it, and end the slice.
    Enough,
}

enum WalkPhase {
    /// The next bucket of a table, and how often the index had changed shape at the first.
    Listing { bucket: usize, reshapes: u64 },
    /// The next range.
    Visiting(usize),
}

pub struct Walk {
    /// All items before it have been visited. `None` at the end.
    cursor: Option<u64>,
    /// `None` between tables.
    phase: Option<WalkPhase>,
    /// How many leading bits the positions of the table have in common.
    table_bits: u32,
    ranges: Vec<Vec<u64>>,
}

impl Walk {
    /// Goes on where another walk's [`Walk::cursor`] stood. Zero is the start.
    pub fn at(cursor: u64) -> Self {
        Self { cursor: Some(cursor), phase: None, table_bits: 0, ranges: vec![Vec::new(); RANGES] }
    }

    /// `None` at the end.
    pub fn cursor(&self) -> Option<u64> {
        self.cursor
    }

    /// Whether a new walk could go on from here without listing anything again.
    pub fn is_between_tables(&self) -> bool {
        self.phase.is_none()
    }

    pub(super) fn run_slice(
        &mut self,
        items: &mut Items,
        now: Now,
        visit: impl FnMut(&Items, &Found) -> Verdict,
        on_removal: impl FnMut(u64),
    ) {
        let Some(cursor) = self.cursor else { return };
        match self.phase {
            Some(WalkPhase::Visiting(range)) => self.visit(range, (items, now), visit, on_removal),
            Some(WalkPhase::Listing { bucket, reshapes }) if reshapes == items.index().reshapes() => {
                self.list(cursor, bucket, items)
            }
            _ => {
                self.ranges.iter_mut().for_each(Vec::clear);
                self.table_bits = items.index().table_bits_at(cursor);
                self.list(cursor, 0, items);
            }
        }
    }

    fn list(&mut self, cursor: u64, bucket: usize, items: &Items) {
        let range_of = |position: u64| (position << self.table_bits >> (64 - RANGES.ilog2())) as usize;
        let next = items.index().list_at(cursor, bucket, items.log(), |hash, _| {
            if position(hash) >= cursor {
                self.ranges[range_of(position(hash))].push(hash);
            }
        });
        let reshapes = items.index().reshapes();
        self.phase =
            Some(next.map_or(WalkPhase::Visiting(0), |bucket| WalkPhase::Listing { bucket, reshapes }));
    }

    fn visit(
        &mut self,
        first: usize,
        (items, now): (&mut Items, Now),
        mut visit: impl FnMut(&Items, &Found) -> Verdict,
        mut on_removal: impl FnMut(u64),
    ) {
        let cursor = self.cursor.expect("the walk is under way");
        let Some(range) = (first..RANGES).find(|&range| !self.ranges[range].is_empty()) else {
            (self.cursor, self.phase) = ((cursor | u64::MAX >> self.table_bits).checked_add(1), None);
            return;
        };
        let (hashes, mut listed) = (&mut self.ranges[range], Vec::new());
        hashes.sort_unstable_by_key(|&hash| std::cmp::Reverse((position(hash), hash)));
        hashes.dedup();
        hashes.iter().for_each(|&hash| _ = items.prefetch(hash, 0));
        // A cursor cannot stand between two items of the same position.
        let (mut last, mut has_enough) = (cursor, false);
        while let Some(hash) = hashes.pop_if(|hash| !has_enough || position(*hash) == last) {
            last = position(hash);
            listed.extend(items.index().addresses_of(hash, items.log()));
            for address in listed.drain(..) {
                let found = items.with_hot_reads(items.at(hash, address));
                match (found.header.expiry > now.seconds).then(|| visit(items, &found)) {
                    None | Some(Verdict::Keep) => {}
                    Some(Verdict::Remove) => {
                        on_removal(hash);
                        items.remove(&found);
                    }
                    Some(Verdict::Enough) => has_enough = true,
                }
            }
        }
        // A position's low bits are zero, so this stays within the table.
        (self.cursor, self.phase) = (Some(last + 1), Some(WalkPhase::Visiting(range)));
    }
}
