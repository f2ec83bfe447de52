//! `stats prefixes`: a row for each of the prefixes that take the most memory.

use super::values::{Stats, Value};
use crate::observe::escape::escape;
use crate::observe::usage::Usage;

const PREFIXES_SHOWN: usize = 20;

pub fn prefixes(usage: &Usage) -> Stats {
    let (mut stats, whole) = (Stats::default(), |estimate: f64| estimate.round() as u64);
    for (rank, (prefix, [bytes, items])) in (1..=PREFIXES_SHOWN).zip(usage.memory.ranking()) {
        let (row, [reads, hits]) = (stats.add_row(rank), usage.reads.get(prefix));
        // No escaped prefix has a bracket.
        row.add("prefix", if prefix.is_empty() { "(none)".into() } else { escape(prefix).to_string() });
        row.add("bytes", whole(bytes));
        row.add("items", whole(items));
        row.add("reads", whole(reads));
        if reads > 0.0 {
            row.add("hit_ratio", Value::Ratio(hits / reads));
        }
        row.add("evictions", whole(usage.evictions.get(prefix)[0]));
    }
    stats.add("window_seconds", usage.window_seconds);
    stats
}
