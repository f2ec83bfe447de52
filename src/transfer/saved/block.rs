//! Finds the blocks of a saved cache, and gives out no record that their checksum has not covered.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::task::Poll;

use crate::base::tenant::STORED_KEY_BYTES_MAX;
use crate::transfer::formats::item::{self, RECORD_HEAD_BYTES};
use crate::transfer::formats::saved::{BLOCK_BYTES, BLOCK_HEAD_BYTES, BlockHead, SavedHeader};
use crate::transfer::link::{Link, Remote, Storage};

/// How much is read at a time in the search for a head.
const SEARCH_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("a block is damaged")]
struct DamagedBlock;

/// Whether a block is damaged, in which case none of its records has been given out whole.
pub fn is_damage(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|cause| cause.is::<DamagedBlock>())
}

/// The first intact head from `start` on, and its offset. Its checksum covers that and the file's secret id, so no
/// value can pass for one.
pub fn find_head(
    file: &dyn Storage,
    header: &SavedHeader,
    mut start: u64,
) -> io::Result<Option<(u64, BlockHead)>> {
    let mut bytes = vec![0; BLOCK_HEAD_BYTES];
    while let Some(left) =
        header.file_bytes.checked_sub(start).filter(|&left| left >= BLOCK_HEAD_BYTES as u64)
    {
        bytes.truncate(left.min(SEARCH_BYTES as u64) as usize);
        file.read(&mut bytes, start)?;
        for (offset, bytes) in (start..).zip(bytes.array_windows()) {
            let room = header.file_bytes - offset - BLOCK_HEAD_BYTES as u64;
            // Most places fail this, which is far quicker than the checksum.
            let may_be_head = |head: BlockHead| {
                (1..=room).contains(&head.records_bytes.into()) && head.writer < header.writers
            };
            if may_be_head(BlockHead::unverified(bytes))
                && let Some(head) = BlockHead::decode(bytes, header.id, offset)
            {
                return Ok(Some((offset, head)));
            }
        }
        start += (bytes.len() + 1 - BLOCK_HEAD_BYTES) as u64;
        bytes.resize(SEARCH_BYTES, 0);
    }
    Ok(None)
}

/// Checks that a record of `len` bytes comes next.
pub async fn expect_one_record(link: &mut Link, len: usize) -> io::Result<()> {
    let record = item::decode_record_start(link.next(RECORD_HEAD_BYTES + STORED_KEY_BYTES_MAX, false).await?);
    record
        .filter(|record| item::record_bytes(record) == len)
        .map(drop)
        .ok_or_else(|| io::Error::other(DamagedBlock))
}

/// The records of a block. They are freed as they are read, and the last read verifies them.
pub struct Block {
    file: Arc<dyn Storage>,
    head: BlockHead,
    start: u64,
    read_bytes: usize,
    freed_bytes: usize,
    hasher: crc32fast::Hasher,
}

impl Block {
    pub fn new(file: &Arc<dyn Storage>, head: BlockHead, offset: u64) -> Self {
        let (file, start) = (Arc::clone(file), offset + BLOCK_HEAD_BYTES as u64);
        Self { file, head, start, read_bytes: 0, freed_bytes: 0, hasher: crc32fast::Hasher::new() }
    }

    /// A link to its records, and their length. Only a single large record is verified as it is read.
    pub fn open(mut self) -> io::Result<(Link, usize)> {
        let len = self.head.records_bytes as usize;
        if len > BLOCK_BYTES && !self.head.is_compressed {
            return Ok((Link::new(self), len));
        } else if len > BLOCK_BYTES {
            return Err(ErrorKind::InvalidData.into());
        }
        let mut records = vec![0; len];
        self.read(&mut records)?;
        if self.head.is_compressed {
            records = zstd::bulk::decompress(&records, BLOCK_BYTES).or(Err(ErrorKind::InvalidData))?;
        }
        let len = records.len();
        Ok((Link::new(VerifiedBlock(io::Cursor::new(records))), len))
    }

    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(self.head.records_bytes as usize - self.read_bytes);
        self.file.read(&mut buffer[..len], self.start + self.read_bytes as u64)?;
        self.hasher.update(&buffer[..len]);
        self.read_bytes += len;
        let is_last = self.read_bytes == self.head.records_bytes as usize;
        if is_last && self.hasher.clone().finalize() != self.head.checksum {
            return Err(io::Error::other(DamagedBlock));
        } else if is_last || self.read_bytes > self.freed_bytes + BLOCK_BYTES {
            // The head stays, since the other readers find their blocks by it.
            self.file.free(self.start, self.read_bytes);
            self.freed_bytes = self.read_bytes;
        }
        Ok(len)
    }
}

impl Remote for Block {
    fn receive(&mut self, buffer: &mut [u8], _: bool) -> Poll<io::Result<usize>> {
        Poll::Ready(self.read(buffer))
    }
}

struct VerifiedBlock(io::Cursor<Vec<u8>>);

impl Remote for VerifiedBlock {
    fn receive(&mut self, buffer: &mut [u8], _: bool) -> Poll<io::Result<usize>> {
        Poll::Ready(io::Read::read(&mut self.0, buffer))
    }
}
