//! Takes the saved cache, has it loaded, and clears it away.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::files::{MemoryFile, SavedFile, unusable};
use super::threads::FileThreads;
use crate::config::Failure;
use crate::host::clock::{Clock, wall_time};
use crate::shard::Shared;
use crate::transfer::formats::handover::Following;
use crate::transfer::formats::saved::{Damage, SavedHeader};
use crate::transfer::saved::{self, Loaded};

/// Long enough for a reboot. After a longer absence, clients have surely changed its keys elsewhere.
const AGE_SECONDS_MAX: u32 = 3600;

pub struct SavedCache<'a> {
    files: &'a MemoryFile,
    file: SavedFile,
    pub header: SavedHeader,
}

impl<'a> SavedCache<'a> {
    /// From here on no later start will find it.
    pub fn take(files: &'a MemoryFile, shared: &Shared) -> Result<Option<Self>, Failure> {
        Self::open(files, shared).map_err(|error| unusable(&files.path, &error))
    }

    fn open(files: &'a MemoryFile, shared: &Shared) -> io::Result<Option<Self>> {
        let Some(file) = files.open_saved()? else {
            log::info!("starting empty: there is no saved cache at {:?}", files.path);
            return Ok(None);
        };
        let metadata = file.metadata()?;
        // Checked before the renaming, so that a foreign file is never taken for a leftover.
        let header = match SavedHeader::read(&file, metadata.len()) {
            Ok(header) => header,
            Err(Damage::Unreadable(error)) => return Err(error),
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
        log::info!("loading {} items from {:?}", header.cache.items, files.path);
        if header.cache.flash_seal.is_some() && shared.pool.flash().is_none() {
            log::warn!("there is no ext_path, so the items that were on flash are lost");
        }
        // Blocks are not freed if the file has another name too, as a backup made with `ln` does.
        Ok(Some(Self { files, file: SavedFile { file, frees_blocks: metadata.nlink() == 1 }, header }))
    }

    /// Call it before the shards start. `None` if the file was of no use.
    pub fn load(self, shared: &Shared, (cpus, clock): (&[Option<usize>], Clock)) -> Option<Following> {
        let (Self { files, file, header }, threads) = (self, FileThreads::new("loading", cpus, clock));
        let (MemoryFile { path, loading, .. }, server) = (files, (&shared.config, &*shared.warming));
        let outcome = saved::load(Arc::new(file), &header, shared.idle_stores(), server, &threads);
        let cleared = match &outcome {
            Err(damage) => files.set_aside(loading, damage),
            Ok(Loaded { expired_items: expired, lost }) => {
                let held = shared.idle_stores().iter().map(|store| store.items() as u64).sum();
                shared.warming.restored_items.store(held, Relaxed);
                log::info!(
                    "loaded {held} items from {path:?} ({}); {expired} had expired, \
                     {} were flushed or did not fit",
                    threads.summary(header.file_bytes),
                    header.cache.items - held - expired - lost.as_ref().map_or(0, |(items, _)| *items),
                );
                match lost {
                    Some((items, damage)) => {
                        files.set_aside_after(&format!("starting without {items} items"), loading, damage)
                    }
                    None => fs::remove_file(loading),
                }
            }
        };
        if let Err(error) = cleared {
            log::warn!("cannot clear {loading:?} away: {error}");
        }
        outcome.ok().map(|_| header.cache.following)
    }
}
