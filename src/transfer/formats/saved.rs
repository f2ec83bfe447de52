//! Encodes and decodes a saved cache. `docs/formats.md` specifies the bytes.

use std::io;

use bytes::{Buf, BufMut};

use super::handover::Following;

/// How many degrees of recency the header tells apart.
pub const RANKS: usize = 480;

/// The bytes of the records of each rank.
pub type Histogram = [u64; RANKS];

const MAGIC: &[u8; 8] = b"SHRDCACH";
/// A cache without a flash tier is saved as version 1, which every release reads.
const VERSION: u32 = 2;
pub const HEADER_BYTES: usize = 4096;
pub const BLOCK_HEAD_BYTES: usize = 16;
/// The records of a block take no more than this, unless there is only one.
pub const BLOCK_BYTES: usize = 1 << 20;

/// Why a file is not loaded.
#[derive(Debug, thiserror::Error)]
pub enum Damage {
    #[error("it is not a cache that shardcached saved")]
    Foreign,
    #[error("it has format version {0}, and this release reads versions up to {VERSION}")]
    Version(u32),
    #[error("its header is damaged")]
    Header,
    #[error("it has {found} bytes instead of {expected}")]
    Length { found: u64, expected: u64 },
    #[error("the block at byte {0} is damaged")]
    Block(u64),
    #[error("it has {found} items instead of {expected}")]
    Items { found: u64, expected: u64 },
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] io::Error),
}

pub struct SavedHeader {
    /// How many shards saved it.
    pub writers: u32,
    /// Random, so that a block of another file does not pass for one of this.
    pub id: u64,
    pub file_bytes: u64,
    pub items: u64,
    pub last_cas: u64,
    pub saved_at: u32,
    /// When a delayed `flush_all` is due, or `NEVER`.
    pub flush_at: u32,
    pub histogram: Histogram,
    /// Present if it may have stubs. They are good only for flash files with this seal.
    pub flash_seal: Option<u64>,
    /// What `-m` said, and the limit, which `cache_memlimit` may have made another. 0.2.0 left both zero.
    pub flag_bytes: usize,
    pub limit_bytes: usize,
    pub following: Following,
}

impl SavedHeader {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = MAGIC.to_vec();
        [if self.flash_seal.is_some() { VERSION } else { 1 }, self.writers]
            .into_iter()
            .for_each(|field| bytes.put_u32_le(field));
        let counts = [self.id, self.file_bytes, self.items, self.last_cas];
        counts.into_iter().for_each(|field| bytes.put_u64_le(field));
        [self.saved_at, self.flush_at].into_iter().for_each(|field| bytes.put_u32_le(field));
        self.histogram.iter().for_each(|&field| bytes.put_u64_le(field));
        let rest = [self.flash_seal.unwrap_or(0), self.flag_bytes as u64, self.limit_bytes as u64];
        rest.into_iter().for_each(|field| bytes.put_u64_le(field));
        bytes.put_u8(match self.following {
            Following::Ended => 0,
            Following::Written | Following::At { is_written: true, .. } => 1,
            Following::Nobody | Following::At { .. } => 2,
        });
        bytes.resize(HEADER_BYTES - 4, 0);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// `start` is the first `HEADER_BYTES` of a file of `file_bytes`, or all of a shorter one.
    pub fn decode(start: &[u8], file_bytes: u64) -> Result<Self, Damage> {
        let mut fields = start.strip_prefix(MAGIC).ok_or(Damage::Foreign)?;
        let version = match fields.try_get_u32_le() {
            Ok(version) if !(1..=VERSION).contains(&version) => return Err(Damage::Version(version)),
            Ok(version) if start.len() == HEADER_BYTES && ends_with_checksum(start) => version,
            _ => return Err(Damage::Header),
        };
        let header = Self {
            writers: fields.get_u32_le(),
            id: fields.get_u64_le(),
            file_bytes: fields.get_u64_le(),
            items: fields.get_u64_le(),
            last_cas: fields.get_u64_le(),
            saved_at: fields.get_u32_le(),
            flush_at: fields.get_u32_le(),
            histogram: [(); RANKS].map(|()| fields.get_u64_le()),
            flash_seal: (version > 1).then_some(fields.get_u64_le()),
            flag_bytes: fields.get_u64_le() as usize,
            limit_bytes: fields.get_u64_le() as usize,
            following: match fields.get_u8() {
                0 => Following::Ended,
                1 => Following::Written,
                _ => Following::Nobody,
            },
        };
        if header.writers == 0 || header.last_cas > u64::MAX / 2 {
            return Err(Damage::Header);
        }
        if header.file_bytes != file_bytes {
            return Err(Damage::Length { found: file_bytes, expected: header.file_bytes });
        }
        Ok(header)
    }
}

fn ends_with_checksum(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(covered, sum)| crc32fast::hash(covered).to_le_bytes() == *sum)
}

#[derive(Clone, Copy)]
pub struct BlockHead {
    pub records_bytes: u32,
    pub writer: u32,
    pub checksum: u32,
}

impl BlockHead {
    /// Its own checksum also covers the file's id and the offset, so a block is good in one place only.
    pub fn encode(self, id: u64, offset: u64) -> [u8; BLOCK_HEAD_BYTES] {
        let mut bytes = [0; BLOCK_HEAD_BYTES];
        let (mut rest, mut hasher) = (&mut bytes[..], crc32fast::Hasher::new());
        hasher.update(&id.to_le_bytes());
        hasher.update(&offset.to_le_bytes());
        for field in [self.records_bytes, self.writer, self.checksum] {
            rest.put_u32_le(field);
            hasher.update(&field.to_le_bytes());
        }
        rest.put_u32_le(hasher.finalize());
        bytes
    }

    pub fn decode(bytes: &[u8; BLOCK_HEAD_BYTES], id: u64, offset: u64) -> Option<Self> {
        let mut fields = &bytes[..];
        let [records_bytes, writer, checksum] = [(); 3].map(|()| fields.get_u32_le());
        Some(Self { records_bytes, writer, checksum }).filter(|head| head.encode(id, offset) == *bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_good_only_at_its_offset_in_its_file() {
        let bytes = BlockHead { records_bytes: 30, writer: 1, checksum: 5 }.encode(77, 4096);
        let is_good = |id, offset| BlockHead::decode(&bytes, id, offset).is_some();
        assert_eq!([is_good(77, 4096), is_good(78, 4096), is_good(77, 4097)], [true, false, false]);
    }
}
