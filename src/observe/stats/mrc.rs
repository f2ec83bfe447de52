//! `stats mrc`: a row for each memory limit, numbered by its MiB.

use super::values::{Stats, Value};
use crate::base::curve::Curve;

pub fn mrc(curve: &Curve) -> Stats {
    let mut stats = Stats::default();
    let points = curve.limits.into_iter().zip(curve.miss_ratios.into_iter().flatten());
    for (limit, miss_ratio) in points.filter(|&(limit, _)| limit >> 20 > 0) {
        stats.add_row(limit >> 20).add("miss_ratio", Value::Ratio(miss_ratio));
    }
    stats.add("samples", curve.samples);
    stats.add("status", if curve.miss_ratios.is_some() { "ok" } else { "too_few_samples" });
    stats
}
