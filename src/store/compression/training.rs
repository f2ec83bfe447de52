//! Learns a dictionary from a sample of values, and judges it on values that it has not seen.

use std::collections::HashSet;
use std::sync::Arc;

use zstd::zstd_safe::{CCtx, CParameter};

use super::codec::{Encoder, HeapCharge, LEVEL, SHARE_MAX};
use crate::store::memory::pool::Pool;
use crate::sys::zdict;

/// A dictionary takes one part in this many of the limit, within these bounds.
const DICTIONARY_PART: usize = 256;
const DICTIONARY_BYTES: (usize, usize) = (4 << 10, 64 << 10);
/// The sample is this many times as large.
const SAMPLE_FACTOR: usize = 8;
/// One part in this many of the sample is kept for judging.
const JUDGING_PART: usize = 8;
/// A sample ends at this size if it does not shrink even to this share, so that noise takes little memory.
const PROBE_BYTES: usize = 32 << 10;
const PROBE_SHARE_MAX: f32 = 0.95;
/// With these its context takes a tenth of the usual memory.
const PROBE_PARAMETERS: [CParameter; 3] =
    [CParameter::CompressionLevel(LEVEL), CParameter::HashLog(12), CParameter::MaxBlockSize(4 << 10)];
/// Its length, and its key's hash in a set.
const VALUE_OVERHEAD_BYTES: usize = 32;
/// Old values keep the old dictionary alive, so a new one must bring values down to this share of their size with that.
const IMPROVEMENT: f32 = 0.85;

fn dictionary_bytes(pool: &Pool) -> usize {
    (pool.budget.limit() / DICTIONARY_PART).clamp(DICTIONARY_BYTES.0, DICTIONARY_BYTES.1)
}

pub enum Verdict {
    WantsMore,
    Complete,
    /// Its values have nothing in common.
    Noise,
}

pub struct TrainingSet {
    bytes: Vec<u8>,
    lens: Vec<usize>,
    /// A partition may be scanned twice, and an item that counted twice would flatter the dictionary.
    hashes: HashSet<u64>,
    charge: HeapCharge,
}

impl TrainingSet {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { bytes: Vec::new(), lens: Vec::new(), hashes: HashSet::new(), charge: HeapCharge::new(pool, 0) }
    }

    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    pub fn add(&mut self, pool: &Pool, hash: u64, value: &[u8]) -> Verdict {
        let is_probed = self.len() >= PROBE_BYTES;
        if self.hashes.insert(hash) {
            let start = &value[..value.len().min(dictionary_bytes(pool) / 4)];
            self.bytes.extend_from_slice(start);
            self.lens.push(start.len());
            self.charge.set(
                self.bytes.len().next_multiple_of(4096)
                    + self.lens.len().next_multiple_of(64) * VALUE_OVERHEAD_BYTES,
            );
        }
        if !is_probed && self.len() >= PROBE_BYTES && !self.shrinks_to(PROBE_SHARE_MAX) {
            Verdict::Noise
        } else if self.len() >= SAMPLE_FACTOR * dictionary_bytes(pool) {
            Verdict::Complete
        } else {
            Verdict::WantsMore
        }
    }

    /// Values that have nothing in common are found out in a fraction of the time that training takes.
    fn shrinks_to(&self, share: f32) -> bool {
        let Some(mut context) = CCtx::try_create() else { return false };
        let mut room = Vec::with_capacity((self.len() as f32 * share) as usize);
        PROBE_PARAMETERS.into_iter().all(|parameter| context.set_parameter(parameter).is_ok())
            && context.compress2(&mut room, &self.bytes).is_ok()
    }

    /// The best encoder for such values, which may be the `old` one, and the share of their size that it
    /// leaves. `None` if they do not compress. It makes a new one only if it `may_add`.
    pub fn train(
        self,
        pool: &Arc<Pool>,
        old: Option<Arc<Encoder>>,
        may_add: bool,
    ) -> Option<(Arc<Encoder>, f32)> {
        self.shrinks_to(PROBE_SHARE_MAX).then_some(())?;
        let (mut context, mut room) = (CCtx::try_create()?, Vec::new());
        // The newest values judge, since the next ones will be most like them.
        let (learnt, judging) = self.lens.split_at(self.lens.len() - self.lens.len().div_ceil(JUDGING_PART));
        let (learnt_bytes, judging_bytes) = self.bytes.split_at(learnt.iter().sum());
        let mut judge = |encoder: Arc<Encoder>| {
            let mut rest = judging_bytes;
            let values = judging.iter().map(|&len| rest.split_off(..len).expect("the lengths add up"));
            let len =
                |value| encoder.compress(&mut context, value, &mut room).map_or(value.len(), <[u8]>::len);
            let share = values.map(len).sum::<usize>() as f32 / judging_bytes.len() as f32;
            (encoder, share)
        };
        let old = old.map(&mut judge);
        let bytes_max = dictionary_bytes(pool).min(self.len() / 4);
        let content = may_add.then(|| zdict::train(learnt_bytes, learnt, bytes_max, LEVEL)).flatten();
        let new = content.and_then(|content| Encoder::new(pool, &content)).map(Arc::new).map(judge);
        let is_better =
            |(_, share): &(_, f32)| old.as_ref().is_none_or(|(_, old)| *share < old * IMPROVEMENT);
        new.filter(is_better).or(old).filter(|(_, share)| *share <= SHARE_MAX)
    }
}
