//! Reads and verifies the blocks of a saved cache, and frees each once it has been read.

use std::sync::Mutex;

use crate::base::operation::{KEY_BYTES_MAX, PAGE_BYTES};
use crate::store::{Body, KeyHasher};
use crate::transfer::formats::item::{self, RECORD_HEAD_BYTES};
use crate::transfer::formats::saved::{
    BLOCK_BYTES, BLOCK_HEAD_BYTES, BlockHead, Damage, HEADER_BYTES, SavedHeader,
};
use crate::transfer::link::Storage;

const VALUE_PIECE_BYTES: usize = 128 * PAGE_BYTES;

pub struct Block {
    /// `None` once the file has no more.
    place: Option<(u64, BlockHead)>,
    /// Of an oversized block, only the head and the key of its one record.
    records: Vec<u8>,
    /// For each shard, the hashes of its keys and where their records start.
    by_owner: Vec<Vec<(u64, usize)>>,
}

impl Block {
    pub fn new(shards: usize) -> Self {
        Self { place: None, records: Vec::new(), by_owner: vec![Vec::new(); shards] }
    }

    pub fn offset(&self) -> Option<u64> {
        self.place.map(|(offset, _)| offset)
    }

    pub(super) fn writer(&self) -> u32 {
        self.place.map_or(0, |(_, head)| head.writer)
    }

    /// Its value is still in the file, and nothing of it is verified before `read_value`.
    pub(super) fn is_oversized(&self) -> bool {
        self.place.is_some_and(|(_, head)| head.records_bytes as usize > BLOCK_BYTES)
    }

    pub(super) fn records(&self) -> &[u8] {
        &self.records
    }

    pub(super) fn records_of(&self, shard: usize) -> &[(u64, usize)] {
        &self.by_owner[shard]
    }

    /// Counts the records, unless they do not add up to `len`.
    fn list_by_owner(&mut self, len: usize, hasher: &KeyHasher) -> Option<u64> {
        let (mut start, mut items) = (0, 0);
        while start < self.records.len() {
            let record = item::decode_record_start(&self.records[start..])?;
            let hash = hasher.hash(record.key);
            self.by_owner[hasher.partition(hash)].push((hash, start));
            start += item::record_bytes(&record);
            items += 1;
        }
        (start == len && (items == 1 || !self.is_oversized())).then_some(items)
    }
}

pub struct BlockReader {
    file: Box<dyn Storage>,
    id: u64,
    file_bytes: u64,
    next_offset: Mutex<u64>,
}

impl BlockReader {
    pub fn new(file: Box<dyn Storage>, header: &SavedHeader) -> Self {
        let next_offset = Mutex::new(HEADER_BYTES as u64);
        Self { file, id: header.id, file_bytes: header.file_bytes, next_offset }
    }

    fn claim_next(&self) -> Result<Option<(u64, BlockHead)>, Damage> {
        let mut next_offset = self.next_offset.lock().expect("a panic aborts the process");
        let (offset, mut bytes) = (*next_offset, [0; BLOCK_HEAD_BYTES]);
        if offset == self.file_bytes {
            return Ok(None);
        }
        self.file.read(&mut bytes, offset)?;
        let head = BlockHead::decode(&bytes, self.id, offset).ok_or(Damage::Block(offset))?;
        let end = offset + BLOCK_HEAD_BYTES as u64 + u64::from(head.records_bytes);
        if end > self.file_bytes {
            return Err(Damage::Block(offset));
        }
        *next_offset = end;
        Ok(Some((offset, head)))
    }

    /// Reads the next block that no other thread has taken, and returns how many records it has.
    pub fn read_next(&self, block: &mut Block, hasher: &KeyHasher) -> Result<u64, Damage> {
        block.by_owner.iter_mut().for_each(Vec::clear);
        block.place = self.claim_next()?;
        let Some((offset, head)) = block.place else { return Ok(0) };
        let (len, is_oversized) = (head.records_bytes as usize, block.is_oversized());
        block.records.resize(if is_oversized { RECORD_HEAD_BYTES + KEY_BYTES_MAX } else { len }, 0);
        self.file.read(&mut block.records, offset + BLOCK_HEAD_BYTES as u64)?;
        let is_intact = is_oversized || crc32fast::hash(&block.records) == head.checksum;
        let items = if is_intact { block.list_by_owner(len, hasher) } else { None };
        let items = items.ok_or(Damage::Block(offset))?;
        if !is_oversized {
            self.file.free(offset, BLOCK_HEAD_BYTES + len);
        }
        Ok(items)
    }

    /// Verifies an oversized block. Its value goes to `body` a piece at a time, so that it is never
    /// held twice, and what does not fill a page is returned.
    pub fn read_value(&self, block: &Block, mut body: Option<&mut Body>) -> Result<Vec<u8>, Damage> {
        let (offset, head) = block.place.expect("a block has been read");
        let record = item::decode_record_start(&block.records).expect("a listed record");
        let (start, value_len) = (RECORD_HEAD_BYTES + record.key.len(), record.item.value_len as usize);
        let (mut checksum, mut piece) = (crc32fast::Hasher::new(), Vec::new());
        checksum.update(&block.records[..start]);
        for done in (0..value_len).step_by(VALUE_PIECE_BYTES) {
            piece.resize(VALUE_PIECE_BYTES.min(value_len - done), 0);
            self.file.read(&mut piece, offset + (BLOCK_HEAD_BYTES + start + done) as u64)?;
            checksum.update(&piece);
            if let Some(body) = &mut body {
                body.fill(done, &piece);
            }
            self.file.free(offset, BLOCK_HEAD_BYTES + start + done + piece.len());
        }
        if checksum.finalize() != head.checksum {
            return Err(Damage::Block(offset));
        }
        Ok(piece.split_off(piece.len() - value_len % PAGE_BYTES))
    }
}
