//! Reads a saved cache back. Keys hash differently in every process, so any block has items for all.
//!
//! Shards repeat two steps. Each reads and verifies one block, and lists its records by owner; then each
//! takes its own from all those blocks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::blocks::{Block, BlockReader};
use super::recency::RecencyFilter;
use crate::base::counters::Counters;
use crate::base::operation::{NEVER, Now};
use crate::config::Config;
use crate::store::{Pool, Portable, Store};
use crate::sys::mapping::prefetch;
use crate::transfer::formats::item::{self, RECORD_HEAD_BYTES};
use crate::transfer::formats::saved::{Damage, SavedHeader};
use crate::transfer::intake::inherit_limit;
use crate::transfer::link::Storage;

/// How many records have their place in the index loaded at once.
const BATCH_RECORDS: usize = 16;

pub struct Loading {
    pub header: SavedHeader,
    pool: Arc<Pool>,
    reader: BlockReader,
    item_bytes_max: usize,
    overdraws: bool,
    spare_flash_bytes: OnceLock<u64>,
    /// It becomes known only as a block is read, so that all shards see it in the same round.
    pub damage: OnceLock<Damage>,
    read_items: AtomicU64,
    pub expired_items: AtomicU64,
    pub held_items: AtomicU64,
}

/// One shard's part of the load.
pub struct ShardLoader<'a> {
    load: &'a Loading,
    number: usize,
    store: &'a mut Store,
    /// What does not fit is reported in the log, and is no eviction that a client has caused.
    counters: Counters,
    /// Waits a moment for the flash tier, and returns the time.
    pause: &'a dyn Fn() -> Now,
    filter: RecencyFilter,
    expired_items: u64,
    damage: Option<Damage>,
}

impl Loading {
    pub fn new(file: impl Storage + 'static, header: SavedHeader, pool: &Arc<Pool>, config: &Config) -> Self {
        let limit_bytes =
            if header.limit_bytes == 0 { header.file_bytes as usize } else { header.limit_bytes };
        let (spare_flash_bytes, damage, read_items, expired_items, held_items) = Default::default();
        Self {
            overdraws: inherit_limit(pool, config, header.flag_bytes, limit_bytes),
            reader: BlockReader::new(Box::new(file), &header),
            header,
            pool: Arc::clone(pool),
            item_bytes_max: config.item_bytes_max,
            spare_flash_bytes,
            damage,
            read_items,
            expired_items,
            held_items,
        }
    }

    /// What RAM has no room for can move to the flash that is free when the load begins.
    fn spare_flash_bytes(&self) -> u64 {
        *self.spare_flash_bytes.get_or_init(|| self.pool.flash().map_or(0, |flash| flash.spare_bytes()))
    }

    fn fits_whole(&self) -> bool {
        self.overdraws || self.header.file_bytes <= self.pool.budget.limit() as u64 + self.spare_flash_bytes()
    }

    /// How much of the file to take. Evicting would go by the order of loading, not by that of use,
    /// so a file that is too large is cut down to what surely fits.
    fn room_bytes(&self, store: &mut Store) -> u64 {
        let SavedHeader { file_bytes, items, .. } = self.header;
        if self.fits_whole() {
            return file_bytes;
        }
        let record_bytes = file_bytes / items.max(1);
        store.transfer().items_that_fit(record_bytes.saturating_sub(RECORD_HEAD_BYTES as u64)) * record_bytes
            + self.spare_flash_bytes()
    }

    /// How far the shards' clock is ahead of the file's. A wall clock set back makes no item younger.
    fn lead(&self, now: Now) -> i64 {
        i64::from(now.seconds) - i64::from(now.unix.max(self.header.saved_at))
    }
}

impl<'a> ShardLoader<'a> {
    pub fn new(load: &'a Loading, number: usize, store: &'a mut Store, pause: &'a dyn Fn() -> Now) -> Self {
        let header = &load.header;
        let streams = u64::from(header.writers) * load.pool.budget.partitions() as u64;
        let filter = RecencyFilter::new(&header.histogram, header.saved_at, load.room_bytes(store), streams);
        store.transfer().raise_cas(header.last_cas);
        Self {
            load,
            number,
            store,
            counters: Counters::default(),
            pause,
            filter,
            expired_items: 0,
            damage: None,
        }
    }

    /// The first step. Returns how many items the block has.
    pub fn read(&mut self, block: &mut Block) -> u64 {
        // Another shard may have run out of memory after this one had finished its round.
        self.make_room();
        let Loading { reader, pool, damage, read_items, .. } = self.load;
        let read = self.damage.take().map_or_else(|| reader.read_next(block, &pool.hasher()), Err);
        let items = read.map_err(|found| damage.set(found)).unwrap_or(0);
        read_items.fetch_add(items, Relaxed);
        items
    }

    /// The second step, once every shard has taken the first. False if the load is over.
    pub fn import_all(&mut self, mut blocks: Vec<&Block>, now: Now) -> bool {
        blocks.retain(|block| block.offset().is_some() && self.load.damage.get().is_none());
        blocks.sort_unstable_by_key(|block| block.offset());
        self.store.set_time(now);
        self.damage = blocks.iter().try_for_each(|block| self.import(block)).err();
        !blocks.is_empty()
    }

    /// A damaged file leaves the cache empty.
    pub fn finish(self) {
        let Self { load, store, expired_items, .. } = self;
        let (found, expected) = (load.read_items.load(Relaxed), load.header.items);
        if found != expected {
            _ = load.damage.set(Damage::Items { found, expected });
        }
        if load.damage.get().is_some() {
            store.transfer().flush(0);
        } else if load.header.flush_at != NEVER {
            let at = item::shift(load.header.flush_at, load.lead(store.now()));
            store.transfer().flush(at);
        }
        load.expired_items.fetch_add(expired_items, Relaxed);
        load.held_items.fetch_add(store.items() as u64, Relaxed);
    }

    fn make_room(&mut self) {
        // What overdraws was in RAM before, and a full flash tier may have no room for it.
        while !self.load.overdraws && !self.store.housekeeping().make_room_alone(&mut self.counters) {
            self.store.set_time((self.pause)());
        }
    }

    fn import(&mut self, block: &Block) -> Result<(), Damage> {
        if block.is_oversized() {
            return self.import_oversized(block);
        }
        let records = block.records();
        for batch in block.records_of(self.number).chunks(BATCH_RECORDS) {
            for &(hash, start) in batch {
                self.store.transfer().prefetch_index(hash);
                prefetch(&raw const records[start]);
            }
            for &(hash, start) in batch {
                let mut record = item::decode_record(&records[start..]).expect("a listed record");
                if self.select(&mut record, block) {
                    self.store.transfer().import(&mut self.counters, hash, record, None, self.load.overdraws);
                }
            }
            self.make_room();
        }
        Ok(())
    }

    fn import_oversized(&mut self, block: &Block) -> Result<(), Damage> {
        let &[(hash, _)] = block.records_of(self.number) else { return Ok(()) };
        let mut record = item::decode_record_start(block.records()).expect("a listed record");
        let (Loading { pool, reader, item_bytes_max, overdraws, .. }, value_len) =
            (self.load, record.item.value_len as usize);
        let is_wanted = self.select(&mut record, block) && value_len <= *item_bytes_max;
        let body =
            if is_wanted { self.store.transfer().allocate(&mut self.counters, value_len) } else { None };
        // The filter goes by averages, which say little about a few large items.
        let mut body = body.filter(|_| self.load.fits_whole() || !pool.budget.is_overdrawn());
        let rest = reader.read_value(block, body.as_mut())?;
        if body.is_some() {
            record.item.inline = &rest;
            self.store.transfer().import(&mut self.counters, hash, record, body, *overdraws);
        }
        Ok(())
    }

    /// Moves the record's times to the shards' clock, and returns whether to keep it.
    #[inline]
    fn select(&mut self, record: &mut Portable, block: &Block) -> bool {
        let (is_recent, now) = (self.filter.admits(record, block.writer()), self.store.now());
        let lead = self.load.lead(now);
        item::shift_times(&mut record.item, lead, now.seconds);
        let has_expired = record.item.expiry <= now.seconds;
        self.expired_items += u64::from(has_expired);
        (is_recent || record.item.is_on_flash()) && !has_expired
    }
}
