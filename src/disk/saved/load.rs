//! Takes the saved cache, and has every shard's thread load its items.
//!
//! A barrier follows each step of the load, so the locks are never contended, and every shard sees the
//! same reason to stop.

use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, RwLock};
use std::time::Duration;
use std::{fs, thread};

use super::files::{MemoryFile, SavedFile, unusable};
use super::progress::ProgressLog;
use crate::config::Failure;
use crate::host::clock::{Clock, wall_time};
use crate::shard::Shared;
use crate::store::Store;
use crate::transfer::formats::handover::Following;
use crate::transfer::formats::saved::{HEADER_BYTES, SavedHeader};
use crate::transfer::saved::{Block, Loading, ShardLoader};

/// Long enough for a reboot. After a longer absence, clients have surely changed its keys elsewhere.
const AGE_SECONDS_MAX: u32 = 3600;
/// How long to wait when the flash tier is behind.
const FLASH_PAUSE: Duration = Duration::from_micros(200);
const NO_PANIC: &str = "a panic aborts the process";

pub struct Load {
    files: Arc<MemoryFile>,
    shared: Arc<Shared>,
    loading: Loading,
    /// By the shard that reads them.
    blocks: Vec<RwLock<Block>>,
    step_done: Barrier,
    /// The shards, and the thread that announces the server.
    all_done: Barrier,
    progress: ProgressLog,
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
        let header = match SavedHeader::decode(&start, metadata.len()) {
            Ok(header) => header,
            Err(damage) => return files.set_aside(&files.path, &damage).map(|()| None),
        };
        // A file from the future is of unknown age, since the clock has been set back.
        let age = wall_time().as_secs().abs_diff(header.saved_at.into());
        let age_max = shared.config.saved_age_max.unwrap_or(AGE_SECONDS_MAX);
        if age > age_max.into() {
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
        // Blocks are not freed if the file has another name too, as a backup made with `ln` does.
        let (file, shards) = (SavedFile { file, frees_blocks: metadata.nlink() == 1 }, shared.shards());
        Ok(Some(Self {
            files: Arc::clone(files),
            shared: Arc::clone(shared),
            blocks: (0..shards).map(|_| RwLock::new(Block::new(shards))).collect(),
            step_done: Barrier::new(shards),
            all_done: Barrier::new(shards + 1),
            progress: ProgressLog::start("loading", header.items),
            loading: Loading::new(file, header, &shared.pool, &shared.config),
        }))
    }

    /// Every shard calls this before it serves.
    pub fn fill_shard(&self, number: usize, store: &mut Store, clock: Clock) {
        let now = || { clock }.now();
        let pause = || {
            thread::sleep(FLASH_PAUSE);
            now()
        };
        let (mut loader, mut has_more) = (ShardLoader::new(&self.loading, number, store, &pause), true);
        while has_more {
            self.progress.advance(loader.read(&mut self.blocks[number].write().expect(NO_PANIC)));
            self.step_done.wait();
            let blocks: Vec<_> = self.blocks.iter().map(|block| block.read().expect(NO_PANIC)).collect();
            has_more = loader.import_all(blocks.iter().map(|block| &**block).collect(), now());
            drop(blocks);
            self.step_done.wait();
        }
        loader.finish();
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

    /// `None` if the file was damaged.
    pub fn following(&self) -> Option<Following> {
        self.loading.damage.get().is_none().then_some(self.loading.header.following)
    }

    pub fn flash_seal(&self) -> Option<u64> {
        self.loading.header.flash_seal
    }

    fn conclude(&self) {
        let MemoryFile { path, loading, .. } = &*self.files;
        let cleared = match self.loading.damage.get() {
            Some(damage) => self.files.set_aside(loading, damage),
            None => {
                let (held, expired) =
                    (self.loading.held_items.load(Relaxed), self.loading.expired_items.load(Relaxed));
                self.shared.warming.restored_items.store(held, Relaxed);
                log::info!(
                    "loaded {held} items from {path:?} ({}); {expired} had expired, \
                     {} were flushed or did not fit",
                    self.progress.summary(self.loading.header.file_bytes),
                    self.loading.header.items - held - expired,
                );
                fs::remove_file(loading)
            }
        };
        if let Err(error) = cleared {
            log::warn!("cannot clear {loading:?} away: {error}");
        }
    }
}
