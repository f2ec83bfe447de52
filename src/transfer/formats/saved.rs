//! Encodes and decodes a saved cache. `docs/formats.md` specifies the bytes.

use std::io::{self, Read};

use bytes::{Buf, BufMut};

use super::frame::Field;
use super::handover::{FeedPlace, Following, Frozen};
use super::tenants::TenantEntry;

/// How many degrees of recency the header tells apart.
pub const RANKS: usize = 480;

/// The bytes of the records of each rank.
pub type Histogram = [u64; RANKS];

const MAGIC: &[u8; 8] = b"SHRDCACH";
/// A cache is saved in the lowest version that can hold it: 2 has stubs, 3 compressed blocks, and 4 tenants.
const VERSION: u32 = 4;
/// Of each field in the table of tenants.
const TENANT: u8 = 1;
const TABLE_BYTES_MAX: u32 = 1 << 20;
/// In the field of a block's writer.
const COMPRESSED: u32 = 1 << 31;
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
    pub saved_at: u32,
    pub histogram: Histogram,
    /// With its flush in Unix time. 0.2.0 left both limits zero.
    pub cache: Frozen,
}

impl SavedHeader {
    pub fn encode(&self) -> Vec<u8> {
        let (Self { cache, .. }, mut bytes) = (self, MAGIC.to_vec());
        let needs = [true, cache.flash_seal.is_some(), cache.saved_bytes > 0, !cache.tenants.is_empty()];
        bytes.put_u32_le(needs.iter().rposition(|&is_needed| is_needed).map_or(0, |index| index as u32) + 1);
        bytes.put_u32_le(self.writers);
        [self.id, self.file_bytes, cache.items, cache.last_cas].iter().for_each(|&it| bytes.put_u64_le(it));
        [self.saved_at, cache.flush_at].iter().for_each(|&field| bytes.put_u32_le(field));
        let rest = [cache.flash_seal.unwrap_or(0), cache.flag_bytes as u64, cache.limit_bytes as u64];
        self.histogram.iter().chain(&rest).for_each(|&field| bytes.put_u64_le(field));
        // A place in a feed is not kept, since the source cannot wait for as long as a restart may take.
        bytes.put_u8(match cache.following {
            Following::Ended | Following::At(FeedPlace { is_written: true, .. }) => 0,
            Following::Nobody | Following::At(_) => 1,
        });
        bytes.put_u64_le(cache.saved_bytes);
        let table = encode_table(&cache.tenants);
        [table.len() as u32, crc32fast::hash(&table)].iter().for_each(|&field| bytes.put_u32_le(field));
        bytes.resize(HEADER_BYTES - 4, 0);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        [bytes, table].concat()
    }

    /// Where the first block lies in a file with these tenants.
    pub fn blocks_start(tenants: &Vec<TenantEntry>) -> u64 {
        (HEADER_BYTES + encode_table(tenants).len()) as u64
    }

    /// From the start of a file of `file_bytes`.
    pub fn read(mut file: impl Read, file_bytes: u64) -> Result<Self, Damage> {
        let (mut start, mut table) = (Vec::new(), Vec::new());
        file.by_ref().take(HEADER_BYTES as u64).read_to_end(&mut start)?;
        let mut fields = start.strip_prefix(MAGIC).ok_or(Damage::Foreign)?;
        let version = match fields.try_get_u32_le() {
            Ok(version) if !(1..=VERSION).contains(&version) => return Err(Damage::Version(version)),
            Ok(version) if start.len() == HEADER_BYTES && ends_with_checksum(&start) => version,
            _ => return Err(Damage::Header),
        };
        let writers = fields.get_u32_le();
        let [id, expected, items, last_cas] = [(); 4].map(|()| fields.get_u64_le());
        let [saved_at, flush_at] = [(); 2].map(|()| fields.get_u32_le());
        let histogram = [(); RANKS].map(|()| fields.get_u64_le());
        let flash_seal = Some(fields.get_u64_le()).filter(|&seal| version == 2 || version > 2 && seal != 0);
        let [flag_bytes, limit_bytes] = [(); 2].map(|()| fields.get_u64_le() as usize);
        let following = if fields.get_u8() == 0 { Following::Ended } else { Following::Nobody };
        if writers == 0 || last_cas > u64::MAX / 2 {
            return Err(Damage::Header);
        } else if expected != file_bytes {
            return Err(Damage::Length { found: file_bytes, expected });
        }
        let (saved_bytes, table_bytes, checksum) =
            (fields.get_u64_le(), fields.get_u32_le(), fields.get_u32_le());
        file.take(table_bytes.min(TABLE_BYTES_MAX).into()).read_to_end(&mut table)?;
        let tenants = Vec::get(&table, TENANT).filter(|_| crc32fast::hash(&table) == checksum);
        let cache = Frozen {
            tenants: tenants.ok_or(Damage::Header)?,
            items,
            last_cas,
            flush_at,
            limit_bytes,
            held_bytes: 0,
            saved_bytes,
            flash_seal,
            flag_bytes,
            following,
        };
        Ok(Self { writers, id, file_bytes, saved_at, histogram, cache })
    }
}

fn encode_table(tenants: &Vec<TenantEntry>) -> Vec<u8> {
    let mut table = Vec::new();
    tenants.put(&mut table, TENANT);
    table
}

fn ends_with_checksum(bytes: &[u8]) -> bool {
    bytes.split_last_chunk().is_some_and(|(covered, sum)| crc32fast::hash(covered).to_le_bytes() == *sum)
}

#[derive(Clone, Copy)]
pub struct BlockHead {
    pub records_bytes: u32,
    pub writer: u32,
    pub checksum: u32,
    /// The bytes that follow are a zstd frame, and the length and the checksum are that frame's.
    pub is_compressed: bool,
}

impl BlockHead {
    /// Its own checksum also covers the file's id and the offset, so a block is good in one place only.
    pub fn encode(self, id: u64, offset: u64) -> [u8; BLOCK_HEAD_BYTES] {
        let mut bytes = [0; BLOCK_HEAD_BYTES];
        let (mut rest, mut hasher) = (&mut bytes[..], crc32fast::Hasher::new());
        hasher.update(&id.to_le_bytes());
        hasher.update(&offset.to_le_bytes());
        for field in
            [self.records_bytes, self.writer | if self.is_compressed { COMPRESSED } else { 0 }, self.checksum]
        {
            rest.put_u32_le(field);
            hasher.update(&field.to_le_bytes());
        }
        rest.put_u32_le(hasher.finalize());
        bytes
    }

    pub fn decode(bytes: &[u8; BLOCK_HEAD_BYTES], id: u64, offset: u64) -> Option<Self> {
        Some(Self::unverified(bytes)).filter(|head| head.encode(id, offset) == *bytes)
    }

    #[inline]
    pub fn unverified(bytes: &[u8; BLOCK_HEAD_BYTES]) -> Self {
        let mut fields = &bytes[..];
        let [records_bytes, writer, checksum] = [(); 3].map(|()| fields.get_u32_le());
        let (writer, is_compressed) = (writer & !COMPRESSED, writer & COMPRESSED != 0);
        Self { records_bytes, writer, checksum, is_compressed }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_good_only_at_its_offset_in_its_file() {
        let bytes =
            BlockHead { records_bytes: 30, writer: 1, checksum: 5, is_compressed: true }.encode(77, 4096);
        let is_good = |id, offset| BlockHead::decode(&bytes, id, offset).is_some();
        assert_eq!([is_good(77, 4096), is_good(78, 4096), is_good(77, 4097)], [true, false, false]);
    }
}
