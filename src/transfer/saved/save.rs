//! Writes the cache out: every partition its own items, in blocks at offsets that it reserves.

use std::ops::DerefMut;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::{io, mem};

use super::recency;
use crate::config::Config;
use crate::store::{Body, Portable, Store};
use crate::transfer::formats::handover::Frozen;
use crate::transfer::formats::item;
use crate::transfer::formats::saved::{BLOCK_BYTES, BLOCK_HEAD_BYTES, BlockHead, RANKS, SavedHeader};
use crate::transfer::frozen;
use crate::transfer::link::{Storage, Workers};
use crate::transfer::warming::Warming;

/// That of zstd.
const LEVEL: i32 = 1;
const NO_PANIC: &str = "a panic aborts the process";

/// Empties the stores into `file`, and writes its header last. `id` is random.
pub fn save(
    file: &dyn Storage,
    (id, flash_seal): (u64, Option<u64>),
    mut stores: Vec<impl DerefMut<Target = Store>>,
    server: (&Config, &Warming),
    workers: &dyn Workers,
) -> io::Result<SavedHeader> {
    let now = workers.now();
    let (mut cache, lead) =
        (frozen::freeze(&mut stores, server, flash_seal, now), i64::from(now.unix) - i64::from(now.seconds));
    let stores: Vec<_> = stores.iter_mut().map(|store| Mutex::new(&mut **store)).collect();
    let (end, failure, histogram) =
        (SavedHeader::blocks_start(&cache.tenants).into(), OnceLock::new(), Mutex::new([0; RANKS]));
    let draft = SavedDraft {
        file,
        id,
        workers,
        total_items: cache.items,
        items: 0.into(),
        end,
        failure,
        compresses: cache.saved_bytes > 0,
    };
    workers.run_all(stores.len(), &|number| {
        let buffer = Vec::with_capacity(BLOCK_BYTES);
        let (mut writer, mut ranks) = (BlockWriter { draft: &draft, number, buffer, items: 0 }, [0; RANKS]);
        let mut store = stores[number].lock().expect(NO_PANIC);
        let exported = store.transfer().export(|mut record, body| {
            item::shift_times(&mut record.item, lead, u32::MAX);
            ranks[recency::rank(&record, now.unix)] += item::record_bytes(&record) as u64;
            writer.push(&record, body)
        });
        _ = exported.and_then(|()| writer.end_block(None)).map_err(|error| draft.failure.set(error));
        histogram.lock().expect(NO_PANIC).iter_mut().zip(ranks).for_each(|(sum, bytes)| *sum += bytes);
    });
    draft.failure.into_inner().map_or(Ok(()), Err)?;
    cache
        .tenants
        .iter_mut()
        .flat_map(|entry| &mut entry.flush_at)
        .for_each(|at| *at = item::shift(*at, lead));
    let header = SavedHeader {
        writers: stores.len() as u32,
        id,
        file_bytes: draft.end.into_inner(),
        saved_at: now.unix,
        histogram: histogram.into_inner().expect(NO_PANIC),
        cache: Frozen {
            items: draft.items.into_inner(),
            flush_at: item::shift(cache.flush_at, lead),
            ..cache
        },
    };
    file.write(&header.encode(), 0).map(|()| header)
}

/// A saved cache that has no header yet.
struct SavedDraft<'a> {
    file: &'a dyn Storage,
    id: u64,
    workers: &'a dyn Workers,
    /// Plain, the values of a compressed cache would not fit where there is room for `-m`.
    compresses: bool,
    total_items: u64,
    items: AtomicU64,
    /// Where the next block goes. Only that no two blocks get the same offset matters.
    end: AtomicU64,
    failure: OnceLock<io::Error>,
}

/// One partition's way into the file.
struct BlockWriter<'a> {
    draft: &'a SavedDraft<'a>,
    number: usize,
    /// The records that are not written yet, and how many they are.
    buffer: Vec<u8>,
    items: u64,
}

impl BlockWriter<'_> {
    #[inline]
    fn push(&mut self, record: &Portable, body: Option<&Body>) -> io::Result<()> {
        let len = item::record_bytes(record);
        if self.buffer.len() + len > BLOCK_BYTES {
            self.end_block(None)?;
        }
        self.items += 1;
        if len > BLOCK_BYTES {
            return self.end_block(Some((record, body)));
        }
        item::put(&mut self.buffer, record, body);
        Ok(())
    }

    /// Writes the buffer, or else one `large` record, which passes through it.
    fn end_block(&mut self, large: Option<(&Portable, Option<&Body>)>) -> io::Result<()> {
        let (draft, buffer, items) = (self.draft, &mut self.buffer, mem::take(&mut self.items));
        if items == 0 || draft.failure.get().is_some() {
            return draft.failure.get().map_or(Ok(()), |error| Err(error.kind().into()));
        }
        let frame = (draft.compresses && large.is_none()).then(|| zstd::bulk::compress(buffer, LEVEL).ok());
        let frame = frame.flatten().filter(|frame| frame.len() < buffer.len());
        let is_compressed = frame.map(|frame| buffer.clone_from(&frame)).is_some();
        let len = large.map_or(buffer.len(), |(record, _)| item::record_bytes(record));
        let offset = draft.end.fetch_add((BLOCK_HEAD_BYTES + len) as u64, Relaxed);
        let (mut at, mut hasher) = (offset + BLOCK_HEAD_BYTES as u64, crc32fast::Hasher::new());
        let mut written = Ok(());
        let mut drain = |buffer: &mut Vec<u8>| {
            hasher.update(buffer);
            written = mem::replace(&mut written, Ok(())).and_then(|()| draft.file.write(buffer, at));
            at += buffer.len() as u64;
            buffer.clear();
        };
        if let Some((record, body)) = large {
            item::write(record, body, |part| {
                if buffer.len() + part.len() > BLOCK_BYTES {
                    drain(buffer);
                }
                buffer.extend_from_slice(part);
            });
        }
        drain(buffer);
        draft.items.fetch_add(items, Relaxed);
        draft.workers.advance(items, draft.total_items);
        let head = BlockHead {
            records_bytes: len as u32,
            writer: self.number as u32,
            checksum: hasher.finalize(),
            is_compressed,
        };
        written.and_then(|()| draft.file.write(&head.encode(draft.id, offset), offset))
    }
}
