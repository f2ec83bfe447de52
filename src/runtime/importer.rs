//! Takes items from a thread that receives them to the shards that store them.
//!
//! One round of batches is away at a time, which is the back-pressure on the sender.

use std::mem;
use std::sync::{Arc, mpsc};

use super::worker::Context;
use crate::shard::{Entry, Import, Imported, Message};
use crate::store::{Body, KeyHasher, Portable};
use crate::transfer::item::encode_record_head;

pub struct Importer {
    context: Arc<Context>,
    hasher: KeyHasher,
    overdraws: bool,
    /// By shard.
    batches: Vec<(Vec<Entry>, Vec<u8>)>,
    done: mpsc::Sender<Imported>,
    outcomes: mpsc::Receiver<Imported>,
    away: usize,
    total: Imported,
}

impl Importer {
    /// With `overdraws`, items are stored even if there is no room.
    pub fn new(context: &Arc<Context>, overdraws: bool) -> Self {
        let (shared, (done, outcomes)) = (context.shared(), mpsc::channel());
        let batches = (0..shared.shards()).map(|_| Default::default()).collect();
        let (context, hasher) = (Arc::clone(context), shared.pool.hasher());
        Self { context, hasher, overdraws, batches, done, outcomes, away: 0, total: Imported::default() }
    }

    /// Its value is `body` and then `item.inline`.
    #[inline]
    pub fn add(&mut self, record: &Portable, body: Option<Body>) {
        let hash = self.hasher.hash(record.key);
        let (entries, bytes) = &mut self.batches[self.hasher.shard(hash)];
        let start = bytes.len();
        bytes.extend_from_slice(&encode_record_head(record));
        bytes.extend_from_slice(record.key);
        bytes.extend_from_slice(record.item.inline);
        entries.push(Entry { hash, len: bytes.len() - start, body });
    }

    /// Sends what has been added, once the shards have stored what came before.
    pub fn send(&mut self) {
        self.wait();
        for (shard, batch) in self.batches.iter_mut().enumerate().filter(|(_, batch)| !batch.0.is_empty()) {
            let next = (Vec::with_capacity(batch.0.len() * 5 / 4), Vec::with_capacity(batch.1.len() * 5 / 4));
            let (entries, bytes) = mem::replace(batch, next);
            let import = Import { entries, bytes, overdraws: self.overdraws, done: self.done.clone() };
            self.context.post(shard, Message::Import(import));
            self.away += 1;
        }
    }

    /// Returns once all that has been sent is stored.
    pub fn wait(&mut self) {
        for outcome in self.outcomes.iter().take(mem::take(&mut self.away)) {
            self.total.stored += outcome.stored;
            self.total.was_flushed |= outcome.was_flushed;
        }
    }

    /// What has come of the batches that have been waited for.
    pub fn total(&self) -> Imported {
        self.total
    }

    /// Tells the shards that nothing more will come.
    pub fn end(&mut self) {
        self.wait();
        (0..self.batches.len()).for_each(|shard| self.context.post(shard, Message::EndOfImports));
    }
}
