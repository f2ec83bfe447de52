//! `stats prefixes`: a row for each of the prefixes that take the most memory, and then for the busiest others.

use super::values::{Stats, Value};
use crate::observe::escape::escape;
use crate::observe::usage::Usage;

const LARGEST_SHOWN: usize = 20;
const BUSIEST_SHOWN: usize = 10;

pub fn prefixes(usage: &Usage) -> Stats {
    let (mut stats, whole) = (Stats::default(), |estimate: f64| estimate.round() as u64);
    let (requests, mut shown) = (usage.requests(), Vec::new());
    shown.extend(usage.memory.ranking().into_iter().take(LARGEST_SHOWN).map(|(prefix, _)| prefix));
    // A prefix with under a hundredth of the requests is not why anybody looks here.
    let busiest = requests.ranking();
    let least = busiest.iter().map(|(_, [count, _])| count).sum::<f64>() / 100.0;
    for (prefix, [count, _]) in busiest.into_iter().take(BUSIEST_SHOWN) {
        if count >= least && !shown.contains(&prefix) {
            shown.push(prefix);
        }
    }
    for (rank, prefix) in (1..).zip(shown) {
        let (row, [bytes, items], [reads, hits]) =
            (stats.add_row(rank), usage.memory.get(prefix), usage.reads.get(prefix));
        // No escaped prefix has a bracket.
        row.add("prefix", if prefix.is_empty() { "(none)".into() } else { escape(prefix).to_string() });
        row.add("bytes", whole(bytes));
        row.add("items", whole(items));
        row.add("reads", whole(reads));
        if reads > 0.0 {
            row.add("hit_ratio", Value::Ratio(hits / reads));
        }
        row.add("writes", whole(usage.writes.get(prefix)[0]));
        row.add("evictions", whole(usage.evictions.get(prefix)[0]));
    }
    stats.add("window_seconds", usage.window_seconds);
    stats
}
