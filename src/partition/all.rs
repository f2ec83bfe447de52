//! All the partitions of the cache, and the way back from their channels.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::one::Partition;
use crate::base::operation::Now;
use crate::store::{Dictionaries, Pool, Rules, Store};
use crate::sys::inbox::{Envelope, Envelopes, Inbox};

pub struct Partitions<M: Send> {
    partitions: Box<[Partition<M>]>,
    /// By shard, its mail that has been dealt with.
    returns: Box<[CachePadded<Inbox<M>>]>,
    pool: Arc<Pool>,
}

impl<M: Send> Partitions<M> {
    pub fn new(
        pool: &Arc<Pool>,
        rules: Rules,
        shares_hot_items: bool,
        dictionaries: Option<&Arc<Dictionaries>>,
    ) -> Self {
        let numbers = 0..pool.budget.partitions();
        // A lone shard never finds its latch taken.
        let shares_hot_items = shares_hot_items && numbers.len() > 1;
        let partition = |number| {
            let mut store = Store::new(pool, number, rules, Now::default());
            dictionaries.inspect(|dictionaries| store.compression().enable(dictionaries));
            Partition::new(store, shares_hot_items)
        };
        Self {
            partitions: numbers.clone().map(partition).collect(),
            returns: numbers.map(|_| CachePadded::default()).collect(),
            pool: Arc::clone(pool),
        }
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.partitions.len()
    }

    #[inline(always)]
    pub fn get(&self, number: usize) -> &Partition<M> {
        &self.partitions[number]
    }

    #[inline(always)]
    pub fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    /// The caller must then nudge that shard.
    pub fn send_back(&self, shard: usize, mail: Envelope<M>) {
        _ = self.returns[shard].post(mail);
    }

    pub fn collect_returns(&self, shard: usize) -> Envelopes<M> {
        self.returns[shard].collect()
    }
}
