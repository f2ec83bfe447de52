//! Learns a dictionary from a sample of values, and judges it on values that it has not seen.

use std::collections::HashSet;
use std::sync::Arc;

use super::codec::{Encoder, LEVEL, MemoryCharge, SHARE_MAX};
use crate::store::memory::pool::Pool;
use crate::sys::mapping::Mapping;
use crate::sys::zstd::{self, EncodingContext, Parameter};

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
/// With a small table and small blocks, which is the last of these, its context takes a tenth of the usual memory.
const PROBE_PARAMETERS: [(Parameter, i32); 3] = [
    (Parameter::ZSTD_c_compressionLevel, LEVEL),
    (Parameter::ZSTD_c_hashLog, 12),
    (Parameter::ZSTD_c_experimentalParam18, 4 << 10),
];
/// A sample gets room for this many times what it has, and at least for twice the probe.
const GROWTH: usize = 3;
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
    /// Samples come and go all the time, and would leave holes in the shards' heaps.
    room: Option<Mapping>,
    len: usize,
    lens: Vec<usize>,
    /// A partition may be scanned twice, and an item that counted twice would flatter the dictionary.
    hashes: HashSet<u64>,
    charge: MemoryCharge,
    /// Clients were writing while it was taken.
    pub has_seen_writes: bool,
}

impl TrainingSet {
    pub fn new(pool: &Arc<Pool>) -> Self {
        let (room, len, lens, hashes, has_seen_writes) = Default::default();
        Self { room, len, lens, hashes, charge: MemoryCharge::new(pool, 0), has_seen_writes }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    fn bytes(&self) -> &[u8] {
        self.room.as_ref().map_or(&[], |room| &room.bytes()[..self.len])
    }

    /// `None` if the system refuses the memory.
    fn append(&mut self, bytes: &[u8]) -> Option<()> {
        let end = self.len + bytes.len();
        if self.room.as_ref().is_none_or(|room| room.bytes().len() < end) {
            let mut room = Mapping::try_new((GROWTH * end).max(2 * PROBE_BYTES))?;
            room.bytes_mut()[..self.len].copy_from_slice(self.bytes());
            self.room = Some(room);
        }
        self.room.as_mut()?.bytes_mut()[self.len..end].copy_from_slice(bytes);
        self.len = end;
        Some(())
    }

    pub fn add(&mut self, pool: &Pool, hash: u64, value: &[u8]) -> Verdict {
        let is_probed = self.len() >= PROBE_BYTES;
        let start = &value[..value.len().min(dictionary_bytes(pool) / 4)];
        if self.hashes.insert(hash) && self.append(start).is_some() {
            self.lens.push(start.len());
            self.charge.set(
                self.len.next_multiple_of(4096) + self.lens.len().next_multiple_of(64) * VALUE_OVERHEAD_BYTES,
                0,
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
        zstd::fits(self.bytes(), (self.len() as f32 * share) as usize, &PROBE_PARAMETERS)
    }

    /// The best encoder for such values, which may be the `old` one, and the share of their size that it
    /// leaves. `None` if they do not compress. It makes a new one only if it `may_add`, and calls
    /// `make_room` first, with the bytes that this takes. It keeps the result of that until it has freed them.
    pub fn train<T>(
        self,
        pool: &Arc<Pool>,
        old: Option<Arc<Encoder>>,
        may_add: bool,
        make_room: impl FnOnce(usize) -> T,
    ) -> Option<(Arc<Encoder>, f32)> {
        self.shrinks_to(PROBE_SHARE_MAX).then_some(())?;
        let table_bits = dictionary_bytes(pool).ilog2() + 1;
        let _room = may_add.then(|| make_room(zstd::training_bytes(table_bits)));
        let (mut context, mut room) = (EncodingContext::new()?, Vec::new());
        // The newest values judge, since the next ones will be most like them.
        let (learnt, judging) = self.lens.split_at(self.lens.len() - self.lens.len().div_ceil(JUDGING_PART));
        let (learnt_bytes, judging_bytes) = self.bytes().split_at(learnt.iter().sum());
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
        let content =
            may_add.then(|| zstd::train(learnt_bytes, learnt, (bytes_max, table_bits), LEVEL)).flatten();
        let new = content.and_then(|content| Encoder::new(pool, &content)).map(Arc::new).map(judge);
        let is_better =
            |(_, share): &(_, f32)| old.as_ref().is_none_or(|(_, old)| *share < old * IMPROVEMENT);
        new.filter(is_better).or(old).filter(|(_, share)| *share <= SHARE_MAX)
    }
}
