//! `stats mrc`: a row for each memory limit, numbered by its MiB.

use super::values::{Stats, Value};
use crate::base::curve::Curve;

/// Each limit in MiB, with its miss ratio.
pub fn points(curve: &Curve) -> impl Iterator<Item = (usize, f64)> + use<> {
    let points =
        curve.limits.map(|limit| limit >> 20).into_iter().zip(curve.miss_ratios.into_iter().flatten());
    points.filter(|&(mebibytes, _)| mebibytes > 0)
}

pub fn mrc(curve: &Curve) -> Stats {
    let mut stats = Stats::default();
    for (mebibytes, miss_ratio) in points(curve) {
        stats.add_row(mebibytes).add("miss_ratio", Value::Ratio(miss_ratio));
    }
    stats.add("samples", curve.samples);
    stats.add("status", if curve.miss_ratios.is_some() { "ok" } else { "too_few_samples" });
    stats
}
