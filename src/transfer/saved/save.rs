//! Writes the cache out: every shard its own items, in blocks at offsets that it reserves.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::{io, mem};

use super::recency;
use crate::base::operation::NEVER;
use crate::store::{Body, Pool, Portable, Store};
use crate::transfer::formats::handover::Following;
use crate::transfer::formats::item::{self, Encoded};
use crate::transfer::formats::saved::{
    BLOCK_BYTES, BLOCK_HEAD_BYTES, BlockHead, HEADER_BYTES, Histogram, RANKS, SavedHeader,
};
use crate::transfer::link::Storage;

/// A saved cache that has no header yet.
pub struct SavedDraft<S> {
    file: S,
    id: u64,
    /// Where the next block goes. Only that no two blocks get the same offset matters.
    end: AtomicU64,
    /// Each shard adds its part when it is done.
    header: Mutex<SavedHeader>,
    saved_at: u32,
    failure: OnceLock<io::Error>,
}

impl<S: Storage> SavedDraft<S> {
    /// `id` is random, `saved_at` is a Unix time, and `flag_bytes` is what `-m` says.
    pub fn new(
        file: S,
        id: u64,
        saved_at: u32,
        flash_seal: Option<u64>,
        pool: &Pool,
        flag_bytes: usize,
        following: Following,
    ) -> Self {
        let header = SavedHeader {
            writers: pool.budget.partitions() as u32,
            id,
            file_bytes: 0,
            items: 0,
            last_cas: 0,
            saved_at,
            flush_at: NEVER,
            histogram: [0; RANKS],
            flash_seal,
            flag_bytes,
            limit_bytes: pool.budget.limit(),
            following,
        };
        let end = AtomicU64::new(HEADER_BYTES as u64);
        Self { file, id, end, header: Mutex::new(header), saved_at, failure: OnceLock::new() }
    }

    /// Empties a store into the file. `on_block` is told how many items each block has.
    pub fn write_store(&self, number: usize, store: &mut Store, on_block: &dyn Fn(u64)) {
        let lead = i64::from(store.now().unix) - i64::from(store.now().seconds);
        let (last_cas, flush_at) = (
            store.transfer().last_cas(),
            item::shift(store.transfer().pending_flush().unwrap_or(NEVER), lead),
        );
        let buffer = Vec::with_capacity(BLOCK_BYTES);
        let mut writer = BlockWriter {
            draft: self,
            number: number as u32,
            on_block,
            buffer,
            buffered_items: 0,
            items: 0,
            histogram: [0; RANKS],
        };
        let exported = store.transfer().export(|mut record, body| {
            item::shift_times(&mut record.item, lead, u32::MAX);
            writer.push(&record, body)
        });
        if let Err(error) = exported.and_then(|()| writer.end_block()) {
            _ = self.failure.set(error);
        }
        let mut header = self.header.lock().expect("a panic aborts the process");
        header.items += writer.items;
        header.last_cas = header.last_cas.max(last_cas);
        header.flush_at = header.flush_at.min(flush_at);
        header.histogram.iter_mut().zip(writer.histogram).for_each(|(sum, bytes)| *sum += bytes);
    }

    /// Writes the header, once every store has been written.
    pub fn finish(self) -> io::Result<(S, SavedHeader)> {
        self.failure.into_inner().map_or(Ok(()), Err)?;
        let header = self.header.into_inner().expect("a panic aborts the process");
        let header = SavedHeader { file_bytes: self.end.into_inner(), ..header };
        self.file.write(&header.encode(), 0).map(|()| (self.file, header))
    }

    fn reserve(&self, records_bytes: usize) -> io::Result<u64> {
        match self.failure.get() {
            Some(error) => Err(error.kind().into()),
            None => Ok(self.end.fetch_add((BLOCK_HEAD_BYTES + records_bytes) as u64, Relaxed)),
        }
    }
}

/// One shard's way into the file.
struct BlockWriter<'a, S> {
    draft: &'a SavedDraft<S>,
    number: u32,
    on_block: &'a dyn Fn(u64),
    /// Records that are not written yet.
    buffer: Vec<u8>,
    buffered_items: u64,
    items: u64,
    histogram: Histogram,
}

impl<S: Storage> BlockWriter<'_, S> {
    #[inline]
    fn push(&mut self, record: &Portable, body: Option<&Body>) -> io::Result<()> {
        let len = item::record_bytes(record);
        self.histogram[recency::rank(record, self.draft.saved_at)] += len as u64;
        if self.buffer.len() + len > BLOCK_BYTES {
            self.end_block()?;
        }
        self.buffered_items += 1;
        let encoded = Encoded::new(record, body);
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
        let SavedDraft { file, id, .. } = self.draft;
        let offset = self.draft.reserve(len)?;
        let (mut at, mut hasher) = (offset + BLOCK_HEAD_BYTES as u64, crc32fast::Hasher::new());
        let mut drain = |buffer: &mut Vec<u8>| {
            hasher.update(buffer);
            let written = file.write(buffer, at);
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
        self.items += self.buffered_items;
        (self.on_block)(mem::take(&mut self.buffered_items));
        let head = BlockHead { records_bytes: len as u32, writer: self.number, checksum: hasher.finalize() };
        file.write(&head.encode(*id, offset), offset)
    }
}
