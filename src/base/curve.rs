//! The miss-ratio curve: how recent reads would have fared with other memory limits.

pub const POINTS: usize = 6;

#[derive(Clone, Copy)]
pub struct Curve {
    /// In bytes.
    pub limits: [usize; POINTS],
    /// At each limit. `None` while there are too few samples.
    pub miss_ratios: Option<[f64; POINTS]>,
    /// The sampled reads that it rests on, of which older ones count for less.
    pub samples: u64,
}

impl Curve {
    /// From a quarter of `limit` to eight times it. The smaller two are whole MiB, as `-m` is.
    pub fn limits_around(limit: usize) -> [usize; POINTS] {
        let part = |part: usize| (limit / part) >> 20 << 20;
        let times = |factor| limit.saturating_mul(factor);
        [part(4), part(2), limit, times(2), times(4), times(8)]
    }
}
