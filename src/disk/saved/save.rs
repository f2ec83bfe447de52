//! Has the cache written, and then gives the file its name.

use std::hash::{BuildHasher, RandomState};
use std::{fs, io};

use super::files::MemoryFile;
use super::threads::FileThreads;
use crate::config::Failure;
use crate::disk::flash::{FlashFiles, SealRecipient};
use crate::host::clock::Clock;
use crate::shard::Shared;
use crate::transfer::saved;

/// Call it once the threads of all shards have ended.
pub fn save(
    files: &MemoryFile,
    flash: Option<&FlashFiles>,
    shared: &Shared,
    (cpus, clock): (&[Option<usize>], Clock),
) -> Result<(), Failure> {
    let MemoryFile { path, saving, .. } = files;
    log::info!("saving the cache to {path:?}");
    let (id, seal) = (RandomState::new().hash_one("id"), flash.map(|it| it.seal(SealRecipient::SavedCache)));
    let write = || -> io::Result<()> {
        let (draft, threads) = (files.create_draft()?, FileThreads::new("saving", cpus, clock));
        let server = (&shared.config, &*shared.warming);
        let header = saved::save(&draft, (id, seal), shared.idle_stores(), server, &threads)?;
        draft.file.sync_all()?;
        files.rename(saving, path)?;
        log::info!("saved {} items to {path:?} ({})", header.cache.items, threads.summary(header.file_bytes));
        Ok(())
    };
    write().map_err(|error| {
        // If this fails too, the next start removes it.
        _ = fs::remove_file(saving);
        Failure::system(format!("cannot save the cache to {path:?}: {error}"))
    })
}
