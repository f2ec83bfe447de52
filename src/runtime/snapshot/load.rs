//! Reads a saved cache back. Keys hash differently in every process, so any block has items for all.
//!
//! Shards repeat two steps. Each reads and verifies one block, and lists its records by owner; then
//! each takes its own from all those blocks. A barrier follows either step, so the locks are never
//! contended, and every shard sees the same reason to stop.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, OnceLock, RwLock};
use std::time::Duration;
use std::{fs, thread};

use super::blocks::{Block, BlockReader};
use super::files::{MemoryFile, unusable};
use super::format::{Damage, HEADER_BYTES, Header};
use super::progress::ProgressLog;
use super::recency::RecencyFilter;
use crate::base::counters::Counters;
use crate::base::operation::{NEVER, Now};
use crate::config::Failure;
use crate::runtime::clock::{Clock, wall_time};
use crate::shard::Shared;
use crate::store::{Portable, Store};
use crate::sys::mapping::prefetch;
use crate::transfer::formats::item::{self, RECORD_HEAD_BYTES};

/// How many records have their place in the index loaded at once.
const BATCH_RECORDS: usize = 16;
/// How long to wait when the flash tier is behind.
const FLASH_PAUSE: Duration = Duration::from_micros(200);
const NO_PANIC: &str = "a panic aborts the process";

pub struct Load {
    files: Arc<MemoryFile>,
    shared: Arc<Shared>,
    reader: BlockReader,
    header: Header,
    /// What the budget's limit goes back to.
    limit_bytes: usize,
    /// By the shard that reads them.
    blocks: Vec<RwLock<Block>>,
    step_done: Barrier,
    /// The shards, and the thread that announces the server.
    all_done: Barrier,
    damage: OnceLock<Damage>,
    spare_flash_bytes: OnceLock<u64>,
    expired_items: AtomicU64,
    held_items: AtomicU64,
    progress: ProgressLog,
}

/// One shard's part of the load.
struct ShardLoader<'a> {
    load: &'a Load,
    number: usize,
    store: &'a mut Store,
    /// What does not fit is reported in the log, and is no eviction that a client has caused.
    counters: Counters,
    clock: Clock,
    filter: RecencyFilter,
    expired_items: u64,
}

impl Load {
    /// Takes the saved cache, if there is one. From here on no later start will find it.
    pub fn begin(files: &Arc<MemoryFile>, shared: &Arc<Shared>) -> Result<Option<Arc<Self>>, Failure> {
        Self::open(files, shared)
            .map(|load| load.map(Arc::new))
            .map_err(|error| unusable(&files.path, &error))
    }

    fn open(files: &Arc<MemoryFile>, shared: &Arc<Shared>) -> io::Result<Option<Self>> {
        let Some(file) = files.open_saved()? else {
            log::info!("starting empty: there is no saved cache at {:?}", files.path);
            return Ok(None);
        };
        let (metadata, mut start) = (file.metadata()?, Vec::new());
        (&file).take(HEADER_BYTES as u64).read_to_end(&mut start)?;
        // Checked before the renaming, so that a foreign file is never taken for a leftover.
        let header = match Header::decode(&start, metadata.len()) {
            Ok(header) => header,
            Err(damage) => return files.set_aside(&files.path, &damage).map(|()| None),
        };
        // A file from the future is of unknown age, since the clock has been set back.
        let age = wall_time().as_secs().abs_diff(header.saved_at.into());
        if let Some(age_max) = shared.config.saved_age_max.filter(|&age_max| age > age_max.into()) {
            log::warn!(
                "starting empty: {:?} was saved {age} s ago, and --max-saved-age is {age_max}",
                files.path
            );
            return files.discard_saved().map(|()| None);
        }
        files.rename(&files.path, &files.loading)?;
        log::info!("loading {} items from {:?}", header.items, files.path);
        if header.flash_seal.is_some() && shared.pool.flash().is_none() {
            log::warn!("there is no ext_path, so the items that were on flash are lost");
        }
        let (shards, budget) = (shared.shards(), &shared.pool.budget);
        let limit_bytes = budget.limit();
        if !shared.config.evictions && header.file_bytes <= limit_bytes as u64 {
            // Items pack a little differently each time, and under -M a full cache must keep them all.
            budget.set_limit(limit_bytes + shared.pool.slack_bytes());
        }
        Ok(Some(Self {
            files: Arc::clone(files),
            shared: Arc::clone(shared),
            // Blocks are not freed if the file has another name too, as a backup made with `ln` does.
            reader: BlockReader::new(file, &header, metadata.nlink() == 1),
            limit_bytes,
            blocks: (0..shards).map(|_| RwLock::new(Block::new(shards))).collect(),
            step_done: Barrier::new(shards),
            all_done: Barrier::new(shards + 1),
            damage: OnceLock::new(),
            spare_flash_bytes: OnceLock::new(),
            expired_items: AtomicU64::new(0),
            held_items: AtomicU64::new(0),
            progress: ProgressLog::start("loading", header.items),
            header,
        }))
    }

    /// Every shard calls this before it serves.
    pub fn fill_shard(&self, number: usize, store: &mut Store, clock: &mut Clock) {
        let header = &self.header;
        let streams = u64::from(header.writers) * self.blocks.len() as u64;
        let filter = RecencyFilter::new(&header.histogram, header.saved_at, self.room_bytes(store), streams);
        store.raise_cas(header.last_cas);
        let mut importer = ShardLoader {
            load: self,
            number,
            store,
            counters: Counters::default(),
            clock: *clock,
            filter,
            expired_items: 0,
        };
        let (hasher, mut imported) = (self.shared.pool.hasher(), Ok(()));
        loop {
            // Another shard may have run out of memory after this one had finished its round.
            importer.make_room();
            // Damage is made known only in this step, so that all shards see it in the same round.
            match imported.and_then(|()| {
                self.reader.read_next(&mut self.blocks[number].write().expect(NO_PANIC), &hasher)
            }) {
                Ok(items) => self.progress.advance(items),
                Err(damage) => _ = self.damage.set(damage),
            }
            self.step_done.wait();
            let blocks = self.blocks.iter().map(|block| block.read().expect(NO_PANIC));
            let mut blocks: Vec<_> = blocks.filter(|block| block.offset().is_some()).collect();
            if blocks.is_empty() || self.damage.get().is_some() {
                break;
            }
            blocks.sort_unstable_by_key(|block| block.offset());
            imported = blocks.into_iter().try_for_each(|block| importer.import(&block, clock.now()));
            self.step_done.wait();
        }
        self.expired_items.fetch_add(importer.expired_items, Relaxed);

        let (found, expected) = (self.progress.items(), header.items);
        if found != expected {
            _ = self.damage.set(Damage::Items { found, expected });
        }
        if self.damage.get().is_some() {
            store.flush(0);
        } else if header.flush_at != NEVER {
            store.flush(item::shift(header.flush_at, self.lead(store.now())));
        }
        self.held_items.fetch_add(store.items() as u64, Relaxed);
        if self.step_done.wait().is_leader() {
            self.conclude();
        }
    }

    /// Every shard calls this after `fill_shard`, and so does the main thread, whose `work` runs before any serves.
    pub fn finish<T>(&self, work: impl FnOnce() -> T) -> T {
        self.all_done.wait();
        let result = work();
        self.all_done.wait();
        result
    }

    pub fn is_intact(&self) -> bool {
        self.damage.get().is_none()
    }

    pub fn flash_seal(&self) -> Option<u64> {
        self.header.flash_seal
    }

    /// What RAM has no room for can move to the flash that is free when the load begins.
    fn spare_flash_bytes(&self) -> u64 {
        *self
            .spare_flash_bytes
            .get_or_init(|| self.shared.pool.flash().map_or(0, |flash| flash.spare_bytes()))
    }

    fn fits_whole(&self) -> bool {
        self.header.file_bytes <= self.limit_bytes as u64 + self.spare_flash_bytes()
    }

    /// How much of the file to take. Evicting would go by the order of loading, not by that of use,
    /// so a file that is too large is cut down to what surely fits.
    fn room_bytes(&self, store: &Store) -> u64 {
        let Header { file_bytes, items, .. } = self.header;
        if self.fits_whole() {
            return file_bytes;
        }
        let record_bytes = file_bytes / items.max(1);
        store.items_that_fit(record_bytes.saturating_sub(RECORD_HEAD_BYTES as u64)) * record_bytes
            + self.spare_flash_bytes()
    }

    /// How far the shards' clock is ahead of the file's. A wall clock set back makes no item younger.
    fn lead(&self, now: Now) -> i64 {
        i64::from(now.seconds) - i64::from(now.unix.max(self.header.saved_at))
    }

    fn conclude(&self) {
        self.shared.pool.budget.set_limit(self.limit_bytes);
        let MemoryFile { path, loading, .. } = &*self.files;
        let cleared = match self.damage.get() {
            Some(damage) => self.files.set_aside(loading, damage),
            None => {
                let (held, expired) = (self.held_items.load(Relaxed), self.expired_items.load(Relaxed));
                self.shared.warming.restored_items.store(held, Relaxed);
                log::info!(
                    "loaded {held} items from {path:?} ({}); {expired} had expired, \
                     {} were flushed or did not fit",
                    self.progress.summary(self.header.file_bytes),
                    self.header.items - held - expired,
                );
                fs::remove_file(loading)
            }
        };
        if let Err(error) = cleared {
            log::warn!("cannot clear {loading:?} away: {error}");
        }
    }
}

impl ShardLoader<'_> {
    fn make_room(&mut self) {
        while !self.store.make_room_alone(&mut self.counters) {
            thread::sleep(FLASH_PAUSE);
            self.store.set_time(self.clock.now());
        }
    }

    fn import(&mut self, block: &Block, now: Now) -> Result<(), Damage> {
        self.store.set_time(now);
        if block.is_oversized() {
            return self.import_oversized(block);
        }
        let records = block.records();
        for batch in block.records_of(self.number).chunks(BATCH_RECORDS) {
            for &(hash, start) in batch {
                self.store.prefetch_index(hash);
                prefetch(&raw const records[start]);
            }
            for &(hash, start) in batch {
                let mut record = item::decode_record(&records[start..]).expect("a listed record");
                if self.select(&mut record, block) {
                    self.store.import(&mut self.counters, hash, record, None, false);
                }
            }
            self.make_room();
        }
        Ok(())
    }

    fn import_oversized(&mut self, block: &Block) -> Result<(), Damage> {
        let &[(hash, _)] = block.records_of(self.number) else { return Ok(()) };
        let mut record = item::decode_record_start(block.records()).expect("a listed record");
        let (Load { shared, reader, .. }, value_len) = (self.load, record.item.value_len as usize);
        let is_wanted = self.select(&mut record, block) && value_len <= shared.config.item_bytes_max;
        let body = if is_wanted { self.store.allocate(&mut self.counters, value_len) } else { None };
        // The filter goes by averages, which say little about a few large items.
        let mut body = body.filter(|_| self.load.fits_whole() || !shared.pool.budget.is_overdrawn());
        let rest = reader.read_value(block, body.as_mut())?;
        if body.is_some() {
            record.item.inline = &rest;
            self.store.import(&mut self.counters, hash, record, body, false);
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
        (is_recent || record.item.on_flash) && !has_expired
    }
}
