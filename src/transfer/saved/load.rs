//! Reads a saved cache back, through a sink and an intake like any other items that arrive.
//!
//! Each reader takes the blocks of some of the writers, in their order. Keys hash differently in every
//! process, so any block has items for all partitions, and the readers enter those in turn.

use std::io::ErrorKind;
use std::ops::DerefMut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::task::Poll;

use super::block::{self, Block};
use super::recency::RecencyFilter;
use crate::base::counters::Counters;
use crate::base::operation::Now;
use crate::config::Config;
use crate::store::{Chores, Compressor, Pool, Portable, Store};
use crate::transfer::formats::handover::Frozen;
use crate::transfer::formats::item::{self, RECORD_HEAD_BYTES};
use crate::transfer::formats::saved::{BLOCK_BYTES, BLOCK_HEAD_BYTES, Damage, SavedHeader};
use crate::transfer::frozen;
use crate::transfer::intake::{Delivery, Intake, Receipt, Rule};
use crate::transfer::key_map::KeyMap;
use crate::transfer::link::{Local, Storage, Workers, block_on};
use crate::transfer::sink::Sink;
use crate::transfer::warming::Warming;

pub struct Loaded {
    pub expired_items: u64,
    /// Those of damaged blocks, and the first damage that was met.
    pub lost: Option<(u64, Damage)>,
}

/// A damaged block is left out. Any other damage leaves the cache empty.
pub fn load(
    file: Arc<dyn Storage>,
    header: &SavedHeader,
    mut stores: Vec<impl DerefMut<Target = Store>>,
    (config, warming): (&Config, &Warming),
    workers: &dyn Workers,
) -> Result<Loaded, Damage> {
    let SavedHeader { file_bytes, saved_at, ref cache, .. } = *header;
    let (now, pool) = (workers.now(), Arc::clone(stores[0].pool()));
    // 0.2.0 does not say what its limit was.
    let limit_bytes = if cache.limit_bytes == 0 { file_bytes as usize } else { cache.limit_bytes };
    let rule = frozen::inherit(&mut stores, config, &Frozen { limit_bytes, ..cache.clone() });
    let dictionaries = stores[0].compression().dictionaries().cloned();
    // What the records take in all, and what they should take here, where they may be compressed again.
    let histogram_bytes = header.histogram.iter().fold(0, |sum: u64, &bytes| sum.saturating_add(bytes));
    let plain_bytes = if cache.saved_bytes == 0 { file_bytes } else { histogram_bytes };
    let needed_bytes = plain_bytes.saturating_sub(dictionaries.as_ref().map_or(0, |_| cache.saved_bytes));
    let overdraws = rule.overdraws(&pool);
    // What RAM has no room for can move to the flash that is free now.
    let flash_bytes = pool.flash().map_or(0, |flash| flash.spare_bytes());
    let fits = overdraws || needed_bytes <= pool.budget.limit() as u64 + flash_bytes;
    // Evicting would go by the order of loading, not by that of use, so a file that is too large is cut
    // down to what surely fits.
    let [record_bytes, item_bytes] = [plain_bytes, needed_bytes].map(|bytes| bytes / cache.items.max(1));
    let ram_items = stores[0].transfer().items_that_fit(item_bytes.saturating_sub(RECORD_HEAD_BYTES as u64));
    let loader = Loader {
        file,
        header,
        pool: &pool,
        workers,
        keys: KeyMap::new(&cache.tenants, &pool),
        rule,
        room_bytes: (!fits).then(|| ram_items * record_bytes + flash_bytes),
        // A wall clock set back makes no item younger.
        lead: i64::from(now.seconds) - i64::from(now.unix.max(saved_at)),
        readers: stores.len().min(header.writers as usize),
        damage: OnceLock::new(),
        damaged_at: AtomicU64::new(u64::MAX),
        items: AtomicU64::new(0),
        expired_items: AtomicU64::new(0),
    };
    frozen::log_lost_tenants(cache, &loader.keys);
    let locked: Vec<_> = stores.iter_mut().map(|store| Mutex::new(&mut **store)).collect();
    workers.run_all(loader.readers, &|number| {
        let (intake, counters, chores) = Default::default();
        let compressor = dictionaries.as_ref().map(|dictionaries| Compressor::new(dictionaries, number));
        let local =
            IdleStores { compressor, stores: &locked, workers, warming, rule, intake, counters, chores };
        let read = block_on(loader.read(number, Sink::new(local, &pool, config.item_bytes_max)));
        _ = read.map_err(|damage| loader.damage.set(damage));
    });
    let (found, expected) = (loader.items.into_inner(), cache.items);
    let lost =
        Some(loader.damaged_at.into_inner()).filter(|&offset| offset < file_bytes && found <= expected);
    let miscount = (found != expected && lost.is_none()).then_some(Damage::Items { found, expected });
    let damage = loader.damage.into_inner().or(miscount);
    if damage.is_some() {
        pool.flush(None, 0, now.seconds);
    } else {
        frozen::inherit_flushes(&pool, cache, loader.lead, workers.now().seconds);
    }
    stores.iter_mut().for_each(|store| store.set_time(workers.now()));
    let lost = lost.map(|offset| (expected - found, Damage::Block(offset)));
    damage.map_or(Ok(Loaded { expired_items: loader.expired_items.into_inner(), lost }), Err)
}

struct Loader<'a> {
    file: Arc<dyn Storage>,
    header: &'a SavedHeader,
    pool: &'a Pool,
    workers: &'a dyn Workers,
    keys: KeyMap,
    rule: Rule,
    /// How much of the file to take, unless it fits.
    room_bytes: Option<u64>,
    /// How far the shards' clock is ahead of the file's.
    lead: i64,
    readers: usize,
    damage: OnceLock<Damage>,
    /// The first block that has been left out.
    damaged_at: AtomicU64,
    items: AtomicU64,
    expired_items: AtomicU64,
}

impl Loader<'_> {
    /// Whether the key's tenant has room left in its reservation, which holds however old its items are.
    fn is_reserved(&self, key: &[u8]) -> bool {
        let tenant = self.pool.tenants().zip(self.keys.ours(self.keys.split(key).0));
        tenant.is_some_and(|(tenants, it)| tenants.bytes(it) < tenants.quota(it).reserved_bytes)
    }

    async fn read(&self, number: usize, mut sink: Sink<'_>) -> Result<(), Damage> {
        let (SavedHeader { file_bytes, cache, .. }, mut next) =
            (self.header, SavedHeader::blocks_start(&self.header.cache.tenants));
        sink.keys = self.keys.clone();
        let mut filter = RecencyFilter::new(self.header, self.room_bytes.unwrap_or(u64::MAX));
        while next < *file_bytes && self.damage.get().is_none() {
            let found = block::find_head(&*self.file, self.header, next)?;
            if found.is_none_or(|(offset, _)| offset != next) {
                self.damaged_at.fetch_min(next, Relaxed);
            }
            let Some((offset, head)) = found else { break };
            next = offset + BLOCK_HEAD_BYTES as u64 + u64::from(head.records_bytes);
            if head.writer as usize % self.readers != number {
                continue;
            }
            let (second, mut items, mut expired_items) = (sink.now().seconds, 0, 0);
            let adjust = |record: &mut Portable| {
                let (is_recent, len) = (filter.admits(record, head.writer), record.item.value_len as usize);
                item::shift_times(&mut record.item, self.lead, second);
                (items, expired_items) = (items + 1, expired_items + u64::from(record.item.expiry <= second));
                // The filter goes by averages, which say little about a few large items.
                let has_room =
                    len <= BLOCK_BYTES || self.room_bytes.is_none() || self.pool.has_free_room(len);
                if !(is_recent && has_room || record.item.is_on_flash() || self.is_reserved(record.key)) {
                    record.item.expiry = 0;
                }
            };
            let block = Block::new(&self.file, head, offset);
            let added = async {
                let (mut link, len) = block.open()?;
                // A damaged length would otherwise end a large record before its checksum is known.
                if len > BLOCK_BYTES {
                    block::expect_one_record(&mut link, len).await?;
                }
                sink.add_records(&mut link, len, self.rule, adjust).await
            };
            match added.await {
                Err(error) if block::is_damage(&error) => {
                    self.damaged_at.fetch_min(offset, Relaxed);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::InvalidData => return Err(Damage::Block(offset)),
                added => added?,
            }
            self.items.fetch_add(items, Relaxed);
            self.expired_items.fetch_add(expired_items, Relaxed);
            self.workers.advance(items, cache.items);
        }
        sink.store_all().await;
        Ok(())
    }
}

/// The partitions while no shard runs, so that a reader stores its own batches.
struct IdleStores<'a, 'b> {
    stores: &'a [Mutex<&'b mut Store>],
    workers: &'a dyn Workers,
    warming: &'a Warming,
    rule: Rule,
    intake: Intake,
    compressor: Option<Compressor>,
    /// What does not fit is reported in the log, and is no eviction that a client has caused.
    counters: Counters,
    chores: Chores,
}

impl Local for IdleStores<'_, '_> {
    fn now(&mut self) -> Now {
        self.workers.now()
    }

    fn sleep_until(&mut self, _: u64) -> Poll<()> {
        unreachable!("a reader waits for nothing")
    }

    fn deliver(&mut self, shard: usize, delivery: Delivery) {
        let mut store = self.stores[shard].lock().expect("a panic aborts the process");
        store.set_time(self.workers.now());
        self.intake.accept(delivery);
        while !self.intake.is_idle() {
            self.intake.run_slice(&mut store, &mut self.counters, self.warming);
            while let Some(compressor) = &mut self.compressor
                && !store.compression().run_alone(compressor, &mut self.counters)
            {
                self.workers.pause();
            }
            // What overdraws was in RAM before, and a full flash tier may have no room for it.
            while !self.rule.overdraws(store.pool())
                && !store.housekeeping().make_room_alone(&mut self.counters)
            {
                self.workers.pause();
                store.set_time(self.workers.now());
            }
            store.housekeeping().end_writes(&mut self.chores);
            self.chores.run(store.pool());
        }
    }

    fn receipt(&mut self, receipts: &mpsc::Receiver<Receipt>) -> Poll<Receipt> {
        Poll::Ready(receipts.try_recv().expect("a batch is stored as it is delivered"))
    }
}
