//! How long commands take inside the server: from the start of the turn that parses one until its
//! reply is first offered to the socket. The time for which a full socket then holds it up is the
//! client's doing, and is counted apart.

use std::ops::{AddAssign, SubAssign};

use crate::base::operation::Op;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestKind {
    Get,
    Set,
    Delete,
    Arithmetic,
    Touch,
    Other,
}

impl RequestKind {
    pub const COUNT: usize = 6;
    pub const NAMES: [&str; Self::COUNT] = ["get", "set", "delete", "arithmetic", "touch", "other"];

    #[inline(always)]
    pub fn of(op: &Op) -> Self {
        match op {
            Op::Get | Op::Fetch(_) => Self::Get,
            Op::Write(_) | Op::Refuse { .. } => Self::Set,
            Op::Delete(_) => Self::Delete,
            Op::Count(_) => Self::Arithmetic,
            Op::Touch(_) => Self::Touch,
            Op::Inspect => Self::Other,
        }
    }
}

/// The index of the waits for clients, which follows those of the kinds.
pub const CLIENT_WAIT: usize = RequestKind::COUNT;
const SERIES: usize = CLIENT_WAIT + 1;

/// Four to each doubling, from a microsecond to half a minute.
pub const BUCKETS: usize = 96;

fn bucket_of(micros: u64) -> usize {
    let shift = micros.max(4).ilog2() - 2;
    (4 * shift as usize + (micros >> shift) as usize).min(BUCKETS - 1)
}

/// Every time in a bucket is below this, except in the last, which has no bound.
pub fn bucket_end_micros(bucket: usize) -> u64 {
    let shift = (bucket / 4).saturating_sub(1);
    ((bucket - 4 * shift + 1) as u64) << shift
}

#[derive(Clone)]
pub struct Latency {
    /// By bucket and then by kind, so that a round touches few cache lines.
    counts: Box<[[u64; SERIES]; BUCKETS]>,
    pub total_micros: [u64; SERIES],
}

impl Default for Latency {
    fn default() -> Self {
        Self { counts: Box::new([[0; SERIES]; BUCKETS]), total_micros: [0; SERIES] }
    }
}

impl Latency {
    #[inline]
    pub fn record(&mut self, commands: [u16; RequestKind::COUNT], micros: u64) {
        let counts = &mut self.counts[bucket_of(micros)];
        for kind in 0..RequestKind::COUNT {
            counts[kind] += u64::from(commands[kind]);
            self.total_micros[kind] += u64::from(commands[kind]) * micros;
        }
    }

    #[cold]
    pub fn record_client_wait(&mut self, micros: u64) {
        self.counts[bucket_of(micros)][CLIENT_WAIT] += 1;
        self.total_micros[CLIENT_WAIT] += micros;
    }

    /// The counts of the kind with this index in `RequestKind::NAMES`, or of `CLIENT_WAIT`, by bucket.
    pub fn buckets(&self, kind: usize) -> impl Iterator<Item = u64> {
        self.counts.iter().map(move |counts| counts[kind])
    }

    /// A time that this many thousandths of the commands stayed below.
    pub fn percentile_micros(&self, kind: usize, thousandths: u64) -> u64 {
        let wanted = (u128::from(self.buckets(kind).sum::<u64>()) * u128::from(thousandths)).div_ceil(1000);
        let mut seen = 0;
        let bucket = self.buckets(kind).position(|count| {
            seen += u128::from(count);
            count > 0 && seen >= wanted
        });
        bucket.map_or(0, bucket_end_micros)
    }
}

impl AddAssign<&Self> for Latency {
    fn add_assign(&mut self, other: &Self) {
        let sums = self.counts.as_flattened_mut().iter_mut().chain(&mut self.total_micros);
        for (sum, count) in sums.zip(other.counts.as_flattened().iter().chain(&other.total_micros)) {
            *sum += count;
        }
    }
}

/// The same with one bucket to each doubling.
#[derive(Clone, Default)]
pub struct CoarseLatency {
    counts: [[u64; SERIES]; BUCKETS / 4],
    total_micros: [u64; SERIES],
}

impl CoarseLatency {
    #[inline]
    pub fn record(&mut self, commands: [u16; RequestKind::COUNT], micros: u64) {
        let bucket = bucket_of(micros) / 4;
        for (kind, count) in commands.map(u64::from).into_iter().enumerate() {
            self.counts[bucket][kind] += count;
            self.total_micros[kind] += count * micros;
        }
    }

    pub fn record_client_wait(&mut self, micros: u64) {
        self.counts[bucket_of(micros) / 4][CLIENT_WAIT] += 1;
        self.total_micros[CLIENT_WAIT] += micros;
    }

    /// Each doubling's count goes to its last bucket.
    pub fn spread(&self) -> Latency {
        let mut latency = Latency { total_micros: self.total_micros, ..Latency::default() };
        latency.counts.chunks_mut(4).zip(self.counts).for_each(|(buckets, counts)| buckets[3] = counts);
        latency
    }

    fn combine(&mut self, other: &Self, change: impl Fn(&mut u64, u64)) {
        let pairs = self.counts.as_flattened_mut().iter_mut().zip(other.counts.as_flattened());
        pairs
            .chain(self.total_micros.iter_mut().zip(&other.total_micros))
            .for_each(|(own, &other)| change(own, other));
    }
}

impl AddAssign<&Self> for CoarseLatency {
    fn add_assign(&mut self, other: &Self) {
        self.combine(other, u64::add_assign);
    }
}

impl SubAssign<&Self> for CoarseLatency {
    fn sub_assign(&mut self, other: &Self) {
        self.combine(other, u64::sub_assign);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bucket_ends_where_the_next_begins() {
        for bucket in 0..BUCKETS - 1 {
            let end = bucket_end_micros(bucket);
            assert_eq!((bucket_of(end - 1), bucket_of(end)), (bucket, bucket + 1));
        }
    }

    #[test]
    fn percentiles_bound_the_recorded_times() {
        let mut latency = Latency::default();
        latency.record([99, 0, 0, 0, 0, 0], 9);
        latency.record([1, 0, 0, 0, 0, 0], 1000);
        assert_eq!([500, 990, 999].map(|share| latency.percentile_micros(0, share)), [10, 10, 1024]);
        assert_eq!(latency.percentile_micros(1, 500), 0);
    }
}
