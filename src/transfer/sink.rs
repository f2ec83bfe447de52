//! Gathers the items that arrive into a batch for each partition's intake.
//!
//! One set of batches is away at a time, which is the back-pressure on the sender.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, mpsc};
use std::{io, mem};

use super::formats::frame::malformed;
use super::formats::item::{self, RECORD_HEAD_BYTES, record_bytes};
use super::intake::{Delivery, IntakeBatch, IntakeEntry, Prune, Receipt, Rule};
use super::key_map::KeyMap;
use super::link::{BUFFER_BYTES, Link, Local};
use crate::base::operation::{Item, Now, PAGE_BYTES};
use crate::base::tenant::{STORED_KEY_BYTES_MAX, StoredKeyBuffer, Tenant};
use crate::store::{Body, KeyHasher, Pool, Portable};

/// What the batches hold together, and at least for each partition.
const BATCHES_BYTES: usize = 128 << 10;
const BATCH_BYTES_MIN: usize = 8 << 10;
/// How often a batch looks whether compression has made room for it, and for how long at most.
const COMPRESSION_PAUSE_MICROS: u64 = 200;
const COMPRESSION_MICROS_MAX: u64 = 1_000_000;
const VALUE_PIECE_BYTES: usize = 32 * PAGE_BYTES;

pub struct Sink<'a> {
    local: Box<dyn Local + 'a>,
    pub pool: Arc<Pool>,
    hasher: KeyHasher,
    /// The keys that it is given are the sender's.
    pub keys: KeyMap,
    key_buffer: StoredKeyBuffer,
    item_bytes_max: usize,
    /// That of the flushes which the items belong to.
    generation: u32,
    tenant_generations: Arc<[u32]>,
    /// By shard.
    batches: Vec<(VecDeque<IntakeEntry>, Vec<u8>)>,
    unsent_bytes: usize,
    /// Some of them may wait for compression to make room.
    may_wait: bool,
    piece: Vec<u8>,
    done: mpsc::Sender<Receipt>,
    receipts: mpsc::Receiver<Receipt>,
    away: usize,
    /// What has come of the batches that have been waited for.
    pub total: Receipt,
}

impl<'a> Sink<'a> {
    /// Make it before any client can flush the cache.
    pub fn new(mut local: impl Local + 'a, pool: &Arc<Pool>, item_bytes_max: usize) -> Self {
        let (done, receipts) = mpsc::channel();
        Self {
            generation: pool.flushes.read(local.now().seconds).generation(),
            tenant_generations: pool.tenant_generations(local.now().seconds).into(),
            keys: KeyMap::new(&[], pool),
            key_buffer: [0; _],
            local: Box::new(local),
            pool: Arc::clone(pool),
            hasher: pool.hasher(),
            item_bytes_max,
            batches: (0..pool.budget.partitions()).map(|_| Default::default()).collect(),
            unsent_bytes: 0,
            may_wait: false,
            piece: Vec::new(),
            done,
            receipts,
            away: 0,
            total: Receipt::default(),
        }
    }

    pub fn now(&mut self) -> Now {
        self.local.now()
    }

    pub async fn sleep(&mut self, micros: u64) {
        let until = self.now().micros + micros;
        poll_fn(|_| self.local.sleep_until(until)).await;
    }

    /// Whether somebody else has flushed the cache, which holds for all that is still to come.
    pub fn was_flushed(&mut self) -> bool {
        self.pool.flushes.read(self.local.now().seconds).generation() != self.generation
    }

    /// Drops every item of a tenant, or with `None` of this server, and those that are on their way. A delayed
    /// flush stays due.
    pub fn flush_cache(&mut self, tenant: Option<Tenant>) {
        self.pool.empty(tenant, self.local.now().seconds);
        if let Some(tenant) = tenant {
            let mut generations = self.tenant_generations.to_vec();
            generations.resize(generations.len().max(tenant.index() + 1), 0);
            generations[tenant.index()] = generations[tenant.index()].wrapping_add(1);
            self.tenant_generations = generations.into();
        } else {
            self.generation = self.generation.wrapping_add(1);
        }
        self.batches.fill_with(Default::default);
        (self.unsent_bytes, self.total.was_full) = (0, false);
    }

    /// That of a sender's key, as it is stored here.
    pub fn hash(&mut self, key: &[u8]) -> Option<u64> {
        self.keys.inward(key, &mut self.key_buffer).map(|key| self.hasher.hash(key))
    }

    /// Its value is `body` and then `item.inline`. One that has expired removes an earlier copy.
    #[inline]
    pub fn add(&mut self, record: &Portable, body: Option<Body>, rule: Rule) {
        let Some(key) = self.keys.inward(record.key, &mut self.key_buffer) else { return };
        let (record, hash) = (&Portable { key, ..*record }, self.hasher.hash(key));
        let (entries, bytes) = &mut self.batches[self.hasher.partition(hash)];
        let start = bytes.len();
        item::put(bytes, record, None);
        entries.push_back(IntakeEntry { hash, len: bytes.len() - start, body, rule });
        self.unsent_bytes += record_bytes(record);
        // Clients wait for a handover, so that does not wait for a gain which the predecessor did not have.
        self.may_wait |= rule == Rule::Copy || rule != Rule::Change && self.pool.backlog.expects_excess();
    }

    /// The same for a value that `link` has next. It is read a piece at a time, and so never held twice.
    pub async fn add_from(&mut self, link: &mut Link, record: Portable<'_>, rule: Rule) -> io::Result<()> {
        let (pool, len) = (&self.pool, record.item.value_len as usize);
        let fits = len <= self.item_bytes_max && record.item.expiry != 0;
        let has_room = rule != Rule::Copy || len < PAGE_BYTES || pool.has_free_room(len);
        // One large item that does not fit says little about the room for small ones.
        self.total.was_full |= fits && !has_room && len <= pool.budget.limit() / 16;
        let body = (fits && has_room && len >= PAGE_BYTES).then(|| Body::new(pool, len));
        let mut body = body.and_then(|mut body| body.grow(len / PAGE_BYTES).then_some(body));
        let (mut piece, mut piece_len) = (mem::take(&mut self.piece), 0);
        piece.resize(VALUE_PIECE_BYTES, 0);
        for done in (0..len).step_by(VALUE_PIECE_BYTES) {
            piece_len = VALUE_PIECE_BYTES.min(len - done);
            link.fill(&mut piece[..piece_len]).await?;
            if let Some(body) = &mut body {
                body.fill(done, &piece[..piece_len]);
            }
        }
        let item = match body.is_some() || len < PAGE_BYTES {
            true => Item { inline: &piece[piece_len - len % PAGE_BYTES..piece_len], ..record.item },
            false => Item::default(),
        };
        self.add(&Portable { item, ..record }, body, rule);
        self.piece = piece;
        Ok(())
    }

    /// Adds and sends the records in the next `len` bytes of `link`, each as `adjust` leaves it.
    pub async fn add_records(
        &mut self,
        link: &mut Link,
        mut len: usize,
        rule: Rule,
        mut adjust: impl FnMut(&mut Portable),
    ) -> io::Result<()> {
        while len > 0 {
            let start = link.next(len.min(RECORD_HEAD_BYTES + STORED_KEY_BYTES_MAX), false).await?;
            let record = item::decode_record_start(start)
                .filter(|it| record_bytes(it) <= len && self.keys.is_key(it.key));
            let record = record.ok_or_else(|| malformed("item"))?;
            let (bytes, start_bytes) = (record_bytes(&record), RECORD_HEAD_BYTES + record.key.len());
            len -= bytes;
            if bytes <= BUFFER_BYTES / 2 {
                let mut record = item::decode_record(link.next(bytes, true).await?).expect("it is whole");
                adjust(&mut record);
                self.add(&record, None, rule);
            } else {
                let start = link.next(start_bytes, true).await?.to_vec();
                let mut record = item::decode_record_start(&start).expect("it has been read");
                adjust(&mut record);
                self.add_from(link, record, rule).await?;
            }
            if self.has_full_batch() {
                self.send().await;
            }
        }
        Ok(())
    }

    pub fn has_unsent(&self) -> bool {
        self.unsent_bytes > 0
    }

    /// Whether it is time to `send`.
    #[inline]
    pub fn has_full_batch(&self) -> bool {
        self.unsent_bytes >= BATCHES_BYTES.max(self.batches.len() * BATCH_BYTES_MIN)
    }

    /// Sends what has been added, once the shards have stored what came before.
    pub async fn send(&mut self) {
        self.wait().await;
        self.await_compression().await;
        for (shard, batch) in self.batches.iter_mut().enumerate().filter(|(_, batch)| !batch.0.is_empty()) {
            let room =
                (VecDeque::with_capacity(batch.0.len() * 5 / 4), Vec::with_capacity(batch.1.len() * 5 / 4));
            let ((entries, bytes), done) = (mem::replace(batch, room), self.done.clone());
            let (generation, tenant_generations) = (self.generation, Arc::clone(&self.tenant_generations));
            self.local.deliver(
                shard,
                Delivery::Batch(IntakeBatch { entries, bytes, generation, tenant_generations, done }),
            );
            self.away += 1;
        }
        self.unsent_bytes = 0;
    }

    /// Values arrive plain, so those of a cache that was compressed fit only at the pace of compression.
    async fn await_compression(&mut self) {
        let (may_wait, until) = (mem::take(&mut self.may_wait), self.now().micros + COMPRESSION_MICROS_MAX);
        while may_wait
            && !self.pool.has_room_for_transfers()
            && !self.pool.backlog.is_empty()
            && self.now().micros < until
        {
            self.sleep(COMPRESSION_PAUSE_MICROS).await;
        }
    }

    async fn wait(&mut self) {
        for _ in 0..mem::take(&mut self.away) {
            let Receipt { stored, was_full } = poll_fn(|_| self.local.receipt(&self.receipts)).await;
            self.total.stored += stored;
            self.total.was_full |= was_full;
        }
    }

    /// Returns once all that has been added is in the cache.
    pub async fn store_all(&mut self) {
        self.send().await;
        self.wait().await;
    }

    /// Returns once the items are gone.
    pub async fn sweep(&mut self, sweep: Prune) {
        self.store_all().await;
        let (sweep, done) = (Arc::new(sweep), self.done.clone());
        self.tell_all(|| Delivery::Sweep(Arc::clone(&sweep), done.clone()));
        self.away = self.batches.len();
        self.wait().await;
    }

    pub fn tell(&mut self, shard: usize, delivery: Delivery) {
        self.local.deliver(shard, delivery);
    }

    pub fn tell_all(&mut self, delivery: impl Fn() -> Delivery) {
        (0..self.batches.len()).for_each(|shard| self.tell(shard, delivery()));
    }
}
