//! Has every shard's thread write its items, and then gives the file its name.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, OnceLock};
use std::{fs, io};

use super::files::{MemoryFile, SavedFile};
use super::progress::ProgressLog;
use crate::config::Failure;
use crate::disk::flash::{FlashFiles, SealRecipient};
use crate::host::clock::Clock;
use crate::shard::{Shard, Shared};
use crate::transfer::formats::handover::Following;
use crate::transfer::saved::SavedDraft;

pub struct Save {
    files: Arc<MemoryFile>,
    flash: Option<Arc<FlashFiles>>,
    shared: Arc<Shared>,
    all_stopped: Barrier,
    following: OnceLock<Following>,
    /// Made by the first shard to need it.
    draft: OnceLock<io::Result<(SavedDraft<SavedFile>, ProgressLog)>>,
}

impl Save {
    pub fn new(files: &Arc<MemoryFile>, flash: Option<&Arc<FlashFiles>>, shared: &Arc<Shared>) -> Arc<Self> {
        let (files, all_stopped) = (Arc::clone(files), Barrier::new(shared.shards()));
        Arc::new(Self {
            files,
            flash: flash.cloned(),
            shared: Arc::clone(shared),
            all_stopped,
            following: OnceLock::new(),
            draft: OnceLock::new(),
        })
    }

    /// Every shard calls this once it has stopped serving.
    pub fn write_shard(&self, number: usize, mut shard: Shard, mut clock: Clock) {
        // No client may still be answered, from a copy say, about an item that is being taken apart.
        self.all_stopped.wait();
        shard.finish_removals();
        let following =
            *self.following.get_or_init(|| self.shared.warming.pass_on(&self.shared.pool, clock.now()));
        shard.with_store(|store| {
            store.set_time(clock.now());
            if let Ok((draft, progress)) = self.draft.get_or_init(|| self.begin(store.now().unix, following))
            {
                progress.total_items.fetch_add(store.items() as u64, Relaxed);
                draft.write_store(number, store, &|items| progress.advance(items));
            }
        });
    }

    fn begin(&self, saved_at: u32, following: Following) -> io::Result<(SavedDraft<SavedFile>, ProgressLog)> {
        log::info!("saving the cache to {:?}", self.files.path);
        let seal = self.flash.as_ref().map(|files| files.seal(SealRecipient::SavedCache));
        let (file, id) = (self.files.create_draft()?, RandomState::new().hash_one("id"));
        let draft = SavedDraft::new(
            file,
            id,
            saved_at,
            seal,
            &self.shared.pool,
            self.shared.config.memory_bytes,
            following,
        );
        Ok((draft, ProgressLog::start("saving", 0)))
    }

    /// Gives the file its header and its name, once the threads of all shards have ended.
    pub fn finish(self: Arc<Self>) -> Result<(), Failure> {
        let Self { files, draft, .. } = Arc::into_inner(self).expect("every shard has ended");
        let draft = draft.into_inner().expect("every shard has saved");
        let publish = |(draft, progress): (SavedDraft<SavedFile>, ProgressLog)| {
            let (SavedFile { file, .. }, header) = draft.finish()?;
            file.sync_all()?;
            files.rename(&files.saving, &files.path)?;
            log::info!(
                "saved {} items to {:?} ({})",
                header.items,
                files.path,
                progress.summary(header.file_bytes)
            );
            Ok(())
        };
        draft.and_then(publish).map_err(|error| {
            // If this fails too, the next start removes it.
            _ = fs::remove_file(&files.saving);
            Failure::system(format!("cannot save the cache to {:?}: {error}", files.path))
        })
    }
}
