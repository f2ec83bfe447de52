//! One thread's compressing: it works on a batch outside the latch, and notices when values have changed.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use super::batch::Batch;
use super::codec::MemoryCharge;
use super::dictionaries::{Dictionaries, Treatment};
use crate::base::counters::{Counters, Event};
use crate::store::memory::pool::Pool;
use crate::sys::zstd::EncodingContext;

/// With less for each partition, the contexts would take much of what there is to gain.
const PARTITION_BYTES_MIN: usize = 1 << 20;
/// Memory is short when less than one part in this many is free, or less than so much for each partition.
const HEADROOM_PART: usize = 16;
const HEADROOM_BYTES_MAX: usize = 8 << 20;
/// A small cache needs more, for its first sample and the training on that: so much, or one part in this many.
const FIRST_TRAINING: (usize, usize) = (2 << 20, 8);
/// What becomes resident of zstd's code is charged with the contexts: so much, or one part in this many.
const CODE: (usize, usize) = (512 << 10, 32);
/// A dictionary is judged on this many values at a time, and learnt again if they come out so much larger.
const JUDGED_VALUES: usize = 256;
const DECLINE: f32 = 1.3;

/// About what a value takes to compress, with a part for each byte.
const VALUE_NANOS: u64 = 1_000;
const BYTE_NANOS: u64 = 6;

/// Whether memory is short enough for compression to be worth its time.
#[inline]
pub fn is_needed(pool: &Pool) -> bool {
    let (limit, partitions) = (pool.budget.limit(), pool.budget.partitions());
    let headroom = (limit / HEADROOM_PART).min(partitions * HEADROOM_BYTES_MAX);
    limit >= partitions * PARTITION_BYTES_MIN
        && (!pool.budget.has_room(headroom.max(FIRST_TRAINING.0.min(limit / FIRST_TRAINING.1)))
            || pool.backlog.expects_excess())
}

#[derive(Clone, Copy, Default)]
struct Yield {
    values: usize,
    plain_bytes: usize,
    stored_bytes: usize,
}

pub struct Compressor {
    dictionaries: Arc<Dictionaries>,
    partition: usize,
    batch: Batch,
    /// By kind, since it was last judged.
    yields: Vec<Yield>,
    context: Option<EncodingContext>,
    room: Vec<u8>,
    charge: MemoryCharge,
    /// Its shard's count of writes at the start of the last second, and of this one.
    writes: [u64; 2],
}

impl Compressor {
    pub fn new(dictionaries: &Arc<Dictionaries>, partition: usize) -> Self {
        let (charge, (batch, yields, context, room, writes)) =
            (MemoryCharge::new(dictionaries.pool(), 0), Default::default());
        Self {
            dictionaries: Arc::clone(dictionaries),
            partition,
            charge,
            batch,
            yields,
            context,
            room,
            writes,
        }
    }

    /// An empty batch to be filled. `None` if the dictionaries are taken for the moment.
    pub fn start_batch(&mut self, generation: u32) -> Option<&mut Batch> {
        self.batch.clear();
        self.dictionaries.note_scanned(mem::take(&mut self.batch.scanned_bytes));
        self.dictionaries.refresh(&mut self.batch.treatments, generation).then_some(&mut self.batch)
    }

    /// Samples and compresses the batch. Returns about how many nanoseconds that takes, by which a shard can
    /// pace itself without a clock, or zero if there is nothing to put back.
    pub fn compress(&mut self, counters: &mut Counters) -> u64 {
        let Batch { treatments, candidates, plain, contents, .. } = &mut self.batch;
        if candidates.is_empty() {
            return 0;
        }
        let sampled = candidates.iter().filter(|it| matches!(treatments.each[it.kind], Treatment::Sample));
        if sampled.clone().next().is_some() {
            let values = sampled.map(|it| (it.kind, it.hash, &plain[it.plain.clone()]));
            self.dictionaries.sample(treatments, counters.total(Event::Set) > self.writes[0], values);
        }
        // Only the stats depend on this clock.
        let (started, mut nanos) = (Instant::now(), 0);
        self.yields.resize(treatments.each.len(), Yield::default());
        for candidate in candidates {
            let Treatment::Compress(encoder, expected) = &treatments.each[candidate.kind] else { continue };
            self.context = self.context.take().or_else(EncodingContext::new);
            let Some(context) = &mut self.context else { break };
            let value = &plain[candidate.plain.clone()];
            let content = encoder.compress(context, value, &mut self.room);
            candidate.content = content.map(|content| {
                contents.extend_from_slice(content);
                contents.len() - content.len()..contents.len()
            });
            nanos += VALUE_NANOS + BYTE_NANOS * value.len() as u64;

            let sum = &mut self.yields[candidate.kind];
            sum.values += 1;
            sum.plain_bytes += value.len();
            sum.stored_bytes += content.unwrap_or(value).len();
            if sum.values == JUDGED_VALUES {
                let Yield { plain_bytes, stored_bytes, .. } = mem::take(sum);
                let share = stored_bytes as f32 / plain_bytes as f32;
                if share > (expected * DECLINE).min((1.0 + expected) / 2.0) {
                    self.dictionaries.relearn(treatments.generation, candidate.kind, encoder, share);
                }
            }
        }
        let buffer_bytes = plain.capacity() + contents.capacity() + self.room.capacity();
        let budget = &self.dictionaries.pool().budget;
        let code_bytes = CODE.0.min(budget.limit() / CODE.1) / budget.partitions();
        let (context_bytes, code_bytes) = self.context.as_ref().map_or((0, 0), |it| (it.bytes(), code_bytes));
        self.charge.set(context_bytes + buffer_bytes, code_bytes);
        counters.add(Event::CompressionNanos, started.elapsed().as_nanos() as usize);
        nanos
    }

    /// For when it has caught up while items are arriving. True if a training has begun that may make room.
    pub fn hurry(&self) -> bool {
        !self.dictionaries.pool().has_room_for_transfers() && self.dictionaries.hurry(self.batch.generation())
    }

    /// As `compress` has left it, or empty.
    pub fn batch(&self) -> &Batch {
        &self.batch
    }

    /// Tells transfers whether the partition has more to compress. `None` if memory is not short.
    pub fn publish(&self, has_more: Option<bool>) {
        let epoch = has_more.map(|has_more| if has_more { 0 } else { self.batch.treatments.epoch });
        self.dictionaries.pool().backlog.publish(self.partition, epoch);
    }

    /// Call it once a second. It frees its own memory too if it `is_idle`, or the cache has been flushed.
    pub fn age(&mut self, generation: u32, second: u32, is_idle: bool, counters: &Counters) {
        self.writes = [self.writes[1], counters.total(Event::Set)];
        self.dictionaries.age(generation, second);
        if is_idle
            || generation != self.batch.generation()
            || self.dictionaries.has_dropped(&self.batch.treatments)
        {
            (self.batch, self.context, self.room) = Default::default();
            self.charge.set(0, 0);
        }
    }
}
