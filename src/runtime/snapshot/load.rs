//! Reads a saved cache back. Keys hash differently in every process, so any block has items for all.
//!
//! Shards work in rounds. Each reads and verifies one block, and lists its records by owner; then
//! each takes its own from all those blocks. A barrier follows either step, so the locks are never
//! contended, and every shard sees the same reason to stop.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex, OnceLock, RwLock};

use nix::fcntl::{FallocateFlags, fallocate};

use super::files::{MemoryFile, unusable};
use super::format::{
    self, BLOCK_BYTES, BLOCK_HEAD_BYTES, BlockHead, Damage, HEADER_BYTES, Header, RECORD_HEAD_BYTES,
};
use super::progress::ProgressLog;
use super::recency::RecencyFilter;
use crate::base::counters::Counters;
use crate::base::operation::{NEVER, Now};
use crate::config::Failure;
use crate::runtime::clock::Clock;
use crate::shard::Shared;
use crate::store::Store;
use crate::sys::mapping::prefetch;

/// How many records have their place in the index loaded at once.
const BATCH_RECORDS: usize = 16;
const NO_PANIC: &str = "a panic aborts the process";

pub struct Load {
    files: Arc<MemoryFile>,
    shared: Arc<Shared>,
    file: File,
    header: Header,
    /// Not if the file has another name too, as a backup made with `ln` does.
    frees_blocks: bool,
    /// What the budget's limit goes back to.
    limit_bytes: usize,
    next_offset: Mutex<u64>,
    /// By the shard that reads them.
    blocks: Vec<RwLock<Block>>,
    step_done: Barrier,
    /// The shards, and the thread that announces the server.
    all_done: Barrier,
    damage: OnceLock<Damage>,
    expired_items: AtomicU64,
    held_items: AtomicU64,
    progress: ProgressLog,
}

#[derive(Default)]
struct Block {
    /// `None` once the file has no more.
    offset: Option<u64>,
    writer: u32,
    records: Vec<u8>,
    /// For each shard, the hashes of its keys and where their records start.
    by_owner: Vec<Vec<(u64, usize)>>,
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
        files.rename(&files.path, &files.loading)?;
        log::info!("loading {} items from {:?}", header.items, files.path);
        let (shards, budget) = (shared.shards(), &shared.pool.budget);
        let limit_bytes = budget.limit();
        if !shared.config.evictions && header.file_bytes <= limit_bytes as u64 {
            // Items pack a little differently each time, and under -M a full cache must keep them all.
            budget.set_limit(limit_bytes + shared.pool.slack_bytes());
        }
        let block = || RwLock::new(Block { by_owner: vec![Vec::new(); shards], ..Block::default() });
        Ok(Some(Self {
            files: Arc::clone(files),
            shared: Arc::clone(shared),
            file,
            frees_blocks: metadata.nlink() == 1,
            limit_bytes,
            next_offset: Mutex::new(HEADER_BYTES as u64),
            blocks: (0..shards).map(|_| block()).collect(),
            step_done: Barrier::new(shards),
            all_done: Barrier::new(shards + 1),
            damage: OnceLock::new(),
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
        let mut filter =
            RecencyFilter::new(&header.histogram, header.saved_at, self.room_bytes(store), streams);
        store.raise_cas(header.last_cas);
        // What does not fit is reported in the log, and is no eviction that a client has caused.
        let counters = &mut Counters::default();
        loop {
            // Another shard may have run out of memory after this one had finished its round.
            store.make_room_alone(counters);
            if let Err(damage) = self.read_block(&mut self.blocks[number].write().expect(NO_PANIC)) {
                _ = self.damage.set(damage);
            }
            self.step_done.wait();
            let blocks = self.blocks.iter().map(|block| block.read().expect(NO_PANIC));
            let mut blocks: Vec<_> = blocks.filter(|block| block.offset.is_some()).collect();
            if blocks.is_empty() || self.damage.get().is_some() {
                break;
            }
            blocks.sort_unstable_by_key(|block| block.offset);
            for block in blocks {
                store.set_time(clock.now());
                self.import(&block, number, store, counters, &mut filter);
            }
            self.step_done.wait();
        }

        let (found, expected) = (self.progress.items(), header.items);
        if found != expected {
            _ = self.damage.set(Damage::Items { found, expected });
        }
        if self.damage.get().is_some() {
            store.flush(0);
        } else if header.flush_at != NEVER {
            store.flush(format::shift(header.flush_at, self.lead(store.now())));
        }
        self.held_items.fetch_add(store.items() as u64, Relaxed);
        if self.step_done.wait().is_leader() {
            self.conclude();
        }
        self.all_done.wait();
    }

    /// Returns once every shard is ready to serve.
    pub fn wait(self: Arc<Self>) {
        self.all_done.wait();
    }

    /// How much of the file to take. Evicting would go by the order of loading, not by that of use,
    /// so a file that is too large is cut down to what surely fits.
    fn room_bytes(&self, store: &Store) -> u64 {
        let Header { file_bytes, items, .. } = self.header;
        if file_bytes <= self.limit_bytes as u64 {
            return file_bytes;
        }
        let record_bytes = file_bytes / items.max(1);
        store.items_that_fit(record_bytes.saturating_sub(RECORD_HEAD_BYTES as u64)) * record_bytes
    }

    /// How far the shards' clock is ahead of the file's. A wall clock set back makes no item younger.
    fn lead(&self, now: Now) -> i64 {
        i64::from(now.seconds) - i64::from(now.unix.max(self.header.saved_at))
    }

    fn next_block(&self) -> Result<Option<(u64, BlockHead)>, Damage> {
        let mut next_offset = self.next_offset.lock().expect(NO_PANIC);
        let (offset, mut bytes) = (*next_offset, [0; BLOCK_HEAD_BYTES]);
        if offset == self.header.file_bytes {
            return Ok(None);
        }
        self.file.read_exact_at(&mut bytes, offset)?;
        let head = BlockHead::decode(&bytes, self.header.id, offset).ok_or(Damage::Block(offset))?;
        let end = offset + BLOCK_HEAD_BYTES as u64 + u64::from(head.records_bytes);
        if end > self.header.file_bytes {
            return Err(Damage::Block(offset));
        }
        *next_offset = end;
        Ok(Some((offset, head)))
    }

    fn read_block(&self, block: &mut Block) -> Result<(), Damage> {
        block.offset = None;
        block.by_owner.iter_mut().for_each(Vec::clear);
        let Some((offset, head)) = self.next_block()? else { return Ok(()) };
        (block.offset, block.writer) = (Some(offset), head.writer);
        let len = head.records_bytes as usize;
        if len > BLOCK_BYTES.max(self.shared.config.item_bytes_max) {
            // A single item, which this server's -I would refuse.
            self.progress.advance(1);
        } else {
            block.records.resize(len, 0);
            block.records.shrink_to(2 * BLOCK_BYTES);
            self.file.read_exact_at(&mut block.records, offset + BLOCK_HEAD_BYTES as u64)?;
            let is_intact = crc32fast::hash(&block.records) == head.checksum;
            let items = if is_intact { self.list_by_owner(block) } else { None };
            self.progress.advance(items.ok_or(Damage::Block(offset))?);
        }
        if self.frees_blocks {
            // On tmpfs the file is memory too. Where holes are not supported, it goes at the end.
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            _ = fallocate(&self.file, hole, offset.cast_signed(), (BLOCK_HEAD_BYTES + len) as i64);
        }
        Ok(())
    }

    /// Counts the records, unless one is malformed.
    fn list_by_owner(&self, block: &mut Block) -> Option<u64> {
        let (hasher, mut start, mut items) = (self.shared.pool.hasher(), 0, 0);
        while start < block.records.len() {
            let record = format::decode_record(&block.records[start..])?;
            let hash = hasher.hash(record.key);
            block.by_owner[hasher.shard(hash)].push((hash, start));
            start += format::record_bytes(&record);
            items += 1;
        }
        Some(items)
    }

    fn import(
        &self,
        block: &Block,
        number: usize,
        store: &mut Store,
        counters: &mut Counters,
        filter: &mut RecencyFilter,
    ) {
        let (now, mut expired_items) = (store.now(), 0);
        let lead = self.lead(now);
        for batch in block.by_owner[number].chunks(BATCH_RECORDS) {
            for &(hash, start) in batch {
                store.prefetch_index(hash);
                prefetch(&raw const block.records[start]);
            }
            for &(hash, start) in batch {
                let mut record = format::decode_record(&block.records[start..]).expect("a listed record");
                let is_recent = filter.admits(&record, block.writer);
                record.item.expiry = format::shift(record.item.expiry, lead);
                record.item.last_access = format::shift(record.item.last_access, lead).min(now.seconds);
                if record.item.expiry <= now.seconds {
                    expired_items += 1;
                } else if is_recent {
                    store.import(counters, hash, record);
                }
            }
            store.make_room_alone(counters);
        }
        self.expired_items.fetch_add(expired_items, Relaxed);
    }

    fn conclude(&self) {
        self.shared.pool.budget.set_limit(self.limit_bytes);
        let MemoryFile { path, loading, .. } = &*self.files;
        let cleared = match self.damage.get() {
            Some(damage) => self.files.set_aside(loading, damage),
            None => {
                let (held, expired) = (self.held_items.load(Relaxed), self.expired_items.load(Relaxed));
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
