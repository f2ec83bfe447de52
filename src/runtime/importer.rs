//! Takes items from a thread that receives them to the shards that store them.
//!
//! One set of batches is away at a time, which is the back-pressure on the sender.

use std::sync::{Arc, mpsc};
use std::{io, mem};

use super::worker::WorkerGroup;
use crate::base::operation::{Item, PAGE_BYTES};
use crate::base::prefix_set::PrefixSet;
use crate::formats::item::encode_record_head;
use crate::shard::{Entry, Import, Imported, Message, WhenFull};
use crate::store::{Body, KeyHasher, Portable};

const VALUE_PIECE_BYTES: usize = 32 * PAGE_BYTES;

pub struct Importer {
    context: Arc<WorkerGroup>,
    hasher: KeyHasher,
    /// By shard.
    batches: Vec<(Vec<Entry>, Vec<u8>)>,
    piece: Vec<u8>,
    done: mpsc::Sender<Imported>,
    outcomes: mpsc::Receiver<Imported>,
    away: usize,
    total: Imported,
}

impl Importer {
    pub fn new(context: &Arc<WorkerGroup>) -> Self {
        let (shared, (done, outcomes)) = (context.shared(), mpsc::channel());
        let batches = (0..shared.shards()).map(|_| Default::default()).collect();
        let (context, hasher) = (Arc::clone(context), shared.pool.hasher());
        Self {
            context,
            hasher,
            batches,
            piece: Vec::new(),
            done,
            outcomes,
            away: 0,
            total: Imported::default(),
        }
    }

    /// Its value is `body` and then `item.inline`. One that has expired removes an earlier copy.
    #[inline]
    pub fn add(&mut self, record: &Portable, body: Option<Body>, when_full: WhenFull) {
        let hash = self.hasher.hash(record.key);
        let (entries, bytes) = &mut self.batches[self.hasher.shard(hash)];
        let start = bytes.len();
        bytes.extend_from_slice(&encode_record_head(record));
        bytes.extend_from_slice(record.key);
        bytes.extend_from_slice(record.item.inline);
        entries.push(Entry { hash, len: bytes.len() - start, body, when_full });
    }

    /// The same for a value that `read` gives a piece at a time, so that it is never held twice.
    pub fn add_from(
        &mut self,
        record: Portable,
        when_full: WhenFull,
        mut read: impl FnMut(&mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (shared, len) = (self.context.shared(), record.item.value_len as usize);
        let fits = len <= shared.config.item_bytes_max;
        let has_room = when_full != WhenFull::Skip || len < PAGE_BYTES || shared.pool.has_free_room(len);
        // One large item that does not fit says little about the room for small ones.
        self.total.was_full |= fits && !has_room && len <= shared.pool.budget.limit() / 16;
        let body = (fits && has_room && len >= PAGE_BYTES).then(|| Body::new(&shared.pool, len));
        let mut body = body.and_then(|mut body| body.grow(len / PAGE_BYTES).then_some(body));
        let (mut piece, mut piece_len) = (mem::take(&mut self.piece), 0);
        piece.resize(VALUE_PIECE_BYTES, 0);
        for done in (0..len).step_by(VALUE_PIECE_BYTES) {
            piece_len = VALUE_PIECE_BYTES.min(len - done);
            read(&mut piece[..piece_len])?;
            if let Some(body) = &mut body {
                body.fill(done, &piece[..piece_len]);
            }
        }
        let item = match body.is_some() || len < PAGE_BYTES {
            true => Item { inline: &piece[piece_len - len % PAGE_BYTES..piece_len], ..record.item },
            false => Item::default(),
        };
        self.add(&Portable { item, ..record }, body, when_full);
        self.piece = piece;
        Ok(())
    }

    /// Sends what has been added, once the shards have stored what came before.
    pub fn send(&mut self) {
        self.wait();
        for (shard, batch) in self.batches.iter_mut().enumerate().filter(|(_, batch)| !batch.0.is_empty()) {
            let next = (Vec::with_capacity(batch.0.len() * 5 / 4), Vec::with_capacity(batch.1.len() * 5 / 4));
            let (entries, bytes) = mem::replace(batch, next);
            self.context.post(shard, Message::Import(Import { entries, bytes, done: self.done.clone() }));
            self.away += 1;
        }
    }

    /// Brings `total` up to date with what clients have done, though nothing has been sent.
    pub fn refresh(&mut self) {
        for shard in 0..self.batches.len() {
            let nothing = Import { entries: Vec::new(), bytes: Vec::new(), done: self.done.clone() };
            self.context.post(shard, Message::Import(nothing));
        }
        self.away += self.batches.len();
        self.wait();
    }

    /// Returns once all that has been sent is stored.
    pub fn wait(&mut self) {
        self.outcomes.iter().take(mem::take(&mut self.away)).for_each(|outcome| self.total.merge(outcome));
    }

    /// Returns once every item under `prefixes` is gone, but for those that clients have written.
    pub fn drop_filled_items(&mut self, prefixes: PrefixSet) {
        self.send();
        self.wait();
        self.total.was_full &= !prefixes.covers(b"");
        let prefixes = Arc::new(prefixes);
        for shard in 0..self.batches.len() {
            self.context.post(shard, Message::DropFilledItems(Arc::clone(&prefixes), self.done.clone()));
        }
        self.away = self.batches.len();
        self.wait();
    }

    /// What has come of the batches that have been waited for.
    pub fn total(&self) -> Imported {
        self.total
    }

    /// Stores what is left, and tells the shards that nothing more will come.
    pub fn end(&mut self) {
        self.send();
        self.wait();
        (0..self.batches.len()).for_each(|shard| self.context.post(shard, Message::EndOfImports));
    }
}
