//! Writes the cache out: every shard its own items, in blocks at offsets that it reserves.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Barrier, Mutex, OnceLock};
use std::{io, mem};

use super::files::MemoryFile;
use super::format::{BLOCK_BYTES, BLOCK_HEAD_BYTES, BlockHead, HEADER_BYTES, Header, Histogram, RANKS};
use super::progress::ProgressLog;
use super::recency;
use crate::base::operation::{NEVER, Now};
use crate::config::Failure;
use crate::runtime::clock::Clock;
use crate::runtime::flash::{FlashFiles, SealRecipient};
use crate::shard::Shard;
use crate::store::{Body, Portable, Store};
use crate::transfer::formats::item;

pub struct Save {
    files: Arc<MemoryFile>,
    flash: Option<Arc<FlashFiles>>,
    shards: usize,
    all_stopped: Barrier,
    /// Made by the first shard to need it.
    draft: OnceLock<io::Result<Draft>>,
}

struct Draft {
    file: File,
    id: u64,
    /// Where the next block goes. Only that no two blocks get the same offset matters.
    end: AtomicU64,
    /// Each shard adds its part when it is done.
    header: Mutex<Header>,
    saved_at: u32,
    failure: OnceLock<io::Error>,
    progress: ProgressLog,
}

impl Save {
    pub fn new(files: &Arc<MemoryFile>, flash: Option<&Arc<FlashFiles>>, shards: usize) -> Arc<Self> {
        let (files, all_stopped) = (Arc::clone(files), Barrier::new(shards));
        Arc::new(Self { files, flash: flash.cloned(), shards, all_stopped, draft: OnceLock::new() })
    }

    /// Every shard calls this once it has stopped serving.
    pub fn write_shard(&self, number: usize, mut shard: Shard, mut clock: Clock) {
        // No client may still be answered, from a copy say, about an item that is being taken apart.
        self.all_stopped.wait();
        shard.finish_removals();
        shard.with_store(|store| self.write_store(number, store, clock.now()));
    }

    fn write_store(&self, number: usize, store: &mut Store, now: Now) {
        store.set_time(now);
        let Ok(draft) = self.draft.get_or_init(|| self.begin(now.unix)) else { return };
        draft.progress.total_items.fetch_add(store.items() as u64, Relaxed);

        let lead = i64::from(now.unix) - i64::from(now.seconds);
        let (last_cas, flush_at) =
            (store.last_cas(), item::shift(store.pending_flush().unwrap_or(NEVER), lead));
        let mut writer = BlockWriter::new(draft, number as u32);
        let exported = store.export(|mut record, body| {
            item::shift_times(&mut record.item, lead, u32::MAX);
            writer.push(&record, body)
        });
        if let Err(error) = exported.and_then(|()| writer.end_block()) {
            _ = draft.failure.set(error);
        }
        let mut header = draft.header.lock().expect("a panic aborts the process");
        header.last_cas = header.last_cas.max(last_cas);
        header.flush_at = header.flush_at.min(flush_at);
        header.histogram.iter_mut().zip(writer.histogram).for_each(|(sum, bytes)| *sum += bytes);
    }

    fn begin(&self, saved_at: u32) -> io::Result<Draft> {
        log::info!("saving the cache to {:?}", self.files.path);
        let id = RandomState::new().hash_one("id");
        let header = Header {
            writers: self.shards as u32,
            id,
            file_bytes: 0,
            items: 0,
            last_cas: 0,
            saved_at,
            flush_at: NEVER,
            histogram: [0; RANKS],
            flash_seal: self.flash.as_ref().map(|files| files.seal(SealRecipient::SavedCache)),
        };
        Ok(Draft {
            file: self.files.create_draft()?,
            id,
            end: AtomicU64::new(HEADER_BYTES as u64),
            header: Mutex::new(header),
            saved_at,
            failure: OnceLock::new(),
            progress: ProgressLog::start("saving", 0),
        })
    }

    /// Gives the file its header and its name, once the threads of all shards have ended.
    pub fn finish(self: Arc<Self>) -> Result<(), Failure> {
        let Self { files, draft, .. } = Arc::into_inner(self).expect("every shard has ended");
        let draft = draft.into_inner().expect("every shard has saved");
        draft.and_then(|draft| draft.publish(&files)).map_err(|error| {
            // If this fails too, the next start removes it.
            _ = fs::remove_file(&files.saving);
            Failure::system(format!("cannot save the cache to {:?}: {error}", files.path))
        })
    }
}

impl Draft {
    fn publish(self, files: &MemoryFile) -> io::Result<()> {
        self.failure.into_inner().map_or(Ok(()), Err)?;
        let (file_bytes, items) = (self.end.into_inner(), self.progress.items());
        let header =
            Header { file_bytes, items, ..self.header.into_inner().expect("a panic aborts the process") };
        self.file.write_all_at(&header.encode(), 0)?;
        self.file.sync_all()?;
        files.rename(&files.saving, &files.path)?;
        log::info!("saved {items} items to {:?} ({})", files.path, self.progress.summary(file_bytes));
        Ok(())
    }

    fn reserve(&self, records_bytes: usize) -> io::Result<u64> {
        match self.failure.get() {
            Some(error) => Err(error.kind().into()),
            None => Ok(self.end.fetch_add((BLOCK_HEAD_BYTES + records_bytes) as u64, Relaxed)),
        }
    }
}

/// One shard's way into the file.
struct BlockWriter<'a> {
    draft: &'a Draft,
    number: u32,
    /// Records that are not written yet.
    buffer: Vec<u8>,
    buffered_items: u64,
    histogram: Histogram,
}

impl<'a> BlockWriter<'a> {
    fn new(draft: &'a Draft, number: u32) -> Self {
        Self {
            draft,
            number,
            buffer: Vec::with_capacity(BLOCK_BYTES),
            buffered_items: 0,
            histogram: [0; RANKS],
        }
    }

    #[inline]
    fn push(&mut self, record: &Portable, body: Option<&Body>) -> io::Result<()> {
        let len = item::record_bytes(record);
        self.histogram[recency::rank(record, self.draft.saved_at)] += len as u64;
        if self.buffer.len() + len > BLOCK_BYTES {
            self.end_block()?;
        }
        self.buffered_items += 1;
        let encoded = item::Encoded::new(record, body);
        if len > BLOCK_BYTES {
            return self.write_block(len, encoded.parts());
        }
        encoded.put(&mut self.buffer);
        Ok(())
    }

    fn end_block(&mut self) -> io::Result<()> {
        if self.buffer.is_empty() { Ok(()) } else { self.write_block(self.buffer.len(), [].into_iter()) }
    }

    /// Writes the buffer and then `rest`, which passes through it so that no value is held twice.
    fn write_block<'b>(&mut self, len: usize, rest: impl Iterator<Item = &'b [u8]>) -> io::Result<()> {
        let Draft { file, id, progress, .. } = self.draft;
        let offset = self.draft.reserve(len)?;
        let (mut at, mut hasher) = (offset + BLOCK_HEAD_BYTES as u64, crc32fast::Hasher::new());
        let mut drain = |buffer: &mut Vec<u8>| {
            hasher.update(buffer);
            let written = file.write_all_at(buffer, at);
            at += buffer.len() as u64;
            buffer.clear();
            written
        };
        for part in rest {
            if self.buffer.len() + part.len() > BLOCK_BYTES {
                drain(&mut self.buffer)?;
            }
            self.buffer.extend_from_slice(part);
        }
        drain(&mut self.buffer)?;
        progress.advance(mem::take(&mut self.buffered_items));
        let head = BlockHead { records_bytes: len as u32, writer: self.number, checksum: hasher.finalize() };
        file.write_all_at(&head.encode(*id, offset), offset)
    }
}
