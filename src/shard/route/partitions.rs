//! The partitions of the cache, which any shard may enter, one thread at a time.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::round::Batch;
use crate::base::operation::Now;
use crate::store::{IndexHint, Pool, Rules, Store};
use crate::sys::inbox::{Delivery, Inbox, Letter};
use crate::sys::latch::Latch;
use crate::sys::preemption;

#[repr(C)]
struct Partition {
    latch: Latch<Store>,
    /// Batches that found the latch held. Whoever holds it runs them before leaving.
    channel: Inbox<Batch>,
}

pub struct Partitions {
    partitions: Box<[CachePadded<Partition>]>,
    hints: Box<[Arc<IndexHint>]>,
    /// By shard, its batches that have been run.
    returns: Box<[CachePadded<Inbox<Batch>>]>,
}

impl Partitions {
    pub fn new(pool: &Arc<Pool>, rules: Rules) -> Self {
        let numbers = 0..pool.budget.shards();
        let stores: Vec<_> =
            numbers.clone().map(|number| Store::new(pool, number, rules, Now::default())).collect();
        let partition =
            |store| CachePadded::new(Partition { latch: Latch::new(store), channel: Inbox::default() });
        Self {
            hints: stores.iter().map(Store::index_hint).collect(),
            partitions: stores.into_iter().map(partition).collect(),
            returns: numbers.map(|_| CachePadded::default()).collect(),
        }
    }

    #[inline(always)]
    pub(super) fn count(&self) -> usize {
        self.partitions.len()
    }

    #[inline(always)]
    pub fn latch(&self, partition: usize) -> &Latch<Store> {
        &self.partitions[partition].latch
    }

    #[inline(always)]
    pub(super) fn prefetch_index(&self, partition: usize, hash: u64) {
        self.hints[partition].prefetch(hash);
    }

    /// The sender must then try the latch, in case its holder has left.
    pub(super) fn post(&self, batch: Letter<Batch>) {
        let Partition { latch, channel } = &*self.partitions[batch.partition];
        _ = channel.post(batch);
        preemption::point();
        latch.announce_mail();
        preemption::point();
    }

    pub(super) fn collect(&self, partition: usize) -> Delivery<Batch> {
        self.partitions[partition].channel.collect()
    }

    /// The caller must then nudge the batch's origin.
    pub(super) fn send_back(&self, batch: Letter<Batch>) {
        _ = self.returns[batch.origin].post(batch);
    }

    pub(super) fn collect_returns(&self, shard: usize) -> Delivery<Batch> {
        self.returns[shard].collect()
    }
}
