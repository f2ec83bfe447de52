//! One value to a zstd block and back, and the memory that this takes.
//!
//! Only the block's content is kept. The headers of the frame and of the block take a tenth of a small
//! value's compressed size, and say nothing that its length does not.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::store::memory::pool::Pool;
use crate::sys::zstd::{DecodingContext, DecodingTables, EncodingContext, EncodingTables};

pub const LEVEL: i32 = 1;
pub const VALUE_BYTES_MIN: usize = 48;
/// A longer value would hold up a shard's connections for more than a few tenths of a millisecond.
pub const VALUE_BYTES_MAX: usize = 64 << 10;
/// Unless a value shrinks to this share of its size, and by so many bytes, it is not worth expanding.
pub const SHARE_MAX: f32 = 0.875;
const SAVED_BYTES_MIN: usize = 16;
/// About how many copies of the longest value fit in the buffers that a shard keeps for its rounds' replies.
const REPLY_COPIES: usize = 5;
/// No more is charged for them than one part in this many of its memory.
const REPLIES_PART: usize = 32;

/// The magic number, no optional field, and a window of 128 KiB.
const FRAME_HEADER: [u8; 6] = [0x28, 0xb5, 0x2f, 0xfd, 0, 7 << 3];

/// That of a compressed block which is the last of its frame.
fn block_header(len: usize) -> [u8; 3] {
    let [low, middle, high, _] = ((len as u32) << 3 | 0b101).to_le_bytes();
    [low, middle, high]
}

/// Memory of compression, which counts within `-m` for as long as this exists.
pub struct MemoryCharge {
    pool: Arc<Pool>,
    /// For its blocks, and as an allowance.
    bytes: [usize; 2],
}

impl MemoryCharge {
    pub fn new(pool: &Arc<Pool>, bytes: usize) -> Self {
        pool.charge_compression(false, 0, bytes);
        Self { pool: Arc::clone(pool), bytes: [bytes, 0] }
    }

    pub fn set(&mut self, block_bytes: usize, allowance_bytes: usize) {
        for (is_allowance, bytes) in [(false, block_bytes), (true, allowance_bytes)] {
            let old_bytes = std::mem::replace(&mut self.bytes[usize::from(is_allowance)], bytes);
            if bytes != old_bytes {
                self.pool.charge_compression(is_allowance, old_bytes, bytes);
            }
        }
    }
}

impl Drop for MemoryCharge {
    fn drop(&mut self) {
        self.set(0, 0);
    }
}

/// What expanding needs. It lives for as long as any value refers to it.
pub struct Dictionary {
    tables: DecodingTables,
    _charge: MemoryCharge,
}

/// What compressing needs. It lives only while its dictionary is the present one of a kind.
pub struct Encoder {
    tables: EncodingTables,
    dictionary: Arc<Dictionary>,
    _charge: MemoryCharge,
}

impl Encoder {
    pub fn new(pool: &Arc<Pool>, content: &[u8]) -> Option<Self> {
        let (tables, inverse) = (EncodingTables::new(content, LEVEL)?, DecodingTables::new(content)?);
        let dictionary =
            Arc::new(Dictionary { _charge: MemoryCharge::new(pool, inverse.bytes()), tables: inverse });
        Some(Self { _charge: MemoryCharge::new(pool, tables.bytes()), tables, dictionary })
    }

    pub fn dictionary(&self) -> &Arc<Dictionary> {
        &self.dictionary
    }

    /// The content of the value's block, which lies in `room`. `None` if it is not worth keeping.
    pub fn compress<'a>(
        &self,
        context: &mut EncodingContext,
        value: &[u8],
        room: &'a mut Vec<u8>,
    ) -> Option<&'a [u8]> {
        room.clear();
        room.reserve_exact(zstd::zstd_safe::compress_bound(value.len()));
        context.compress(room, value, &self.tables)?;
        // RFC 8878, 3.1.1.1: the descriptor gives the sizes of the window, the dictionary id and the length.
        let descriptor = usize::from(room[4]);
        let length_bytes = [descriptor >> 5 & 1, 2, 4, 8][descriptor >> 6];
        let header_bytes = 5 + (!descriptor >> 5 & 1) + [0, 1, 2, 4][descriptor & 3] + length_bytes;
        let (header, content) = room[header_bytes..].split_first_chunk()?;
        let len_max =
            ((value.len() as f32 * SHARE_MAX) as usize).min(value.len().saturating_sub(SAVED_BYTES_MIN));
        (*header == block_header(content.len()) && content.len() <= len_max).then_some(content)
    }
}

/// A partition's reference to a dictionary. Reads count theirs here, so that those in different partitions
/// write no common cache line.
pub struct DictionaryHandle(pub Arc<Dictionary>);

/// A value that has been copied out of its partition, to be expanded outside. It keeps its buffers.
#[derive(Default)]
pub struct CompressedValue {
    dictionary: Option<Arc<DictionaryHandle>>,
    frame: Vec<u8>,
    plain_len: usize,
    plain: Vec<u8>,
    is_expanded: bool,
}

const HEADERS_BYTES: usize = FRAME_HEADER.len() + 3;

impl CompressedValue {
    pub(super) fn set<'a>(
        &mut self,
        dictionary: &Arc<DictionaryHandle>,
        plain_len: usize,
        content: impl Iterator<Item = &'a [u8]>,
    ) {
        (self.dictionary, self.plain_len, self.is_expanded) =
            (Some(Arc::clone(dictionary)), plain_len, false);
        self.frame.resize(HEADERS_BYTES, 0);
        content.for_each(|part| self.frame.extend_from_slice(part));
        let (headers, content) = self.frame.split_at_mut(HEADERS_BYTES);
        headers[..FRAME_HEADER.len()].copy_from_slice(&FRAME_HEADER);
        headers[FRAME_HEADER.len()..].copy_from_slice(&block_header(content.len()));
    }

    /// The content of its block, if it was compressed with `dictionary`.
    pub(super) fn content_with(&self, dictionary: &Arc<DictionaryHandle>) -> Option<&[u8]> {
        self.dictionary
            .as_ref()
            .is_some_and(|own| Arc::ptr_eq(own, dictionary))
            .then(|| &self.frame[HEADERS_BYTES..])
    }

    /// `None` unless it has been expanded.
    pub fn plain(&self) -> Option<&[u8]> {
        self.is_expanded.then_some(&self.plain)
    }

    /// Lets go of its dictionary.
    pub fn clear(&mut self) {
        (self.dictionary, self.is_expanded) = (None, false);
    }
}

/// A thread's means of expanding values. It takes memory only once it is used.
pub struct Expander {
    context: Option<DecodingContext>,
    /// The most that a value's buffers have taken. Its thread keeps them for the next.
    buffer_bytes: usize,
    charge: MemoryCharge,
}

impl Expander {
    pub fn new(pool: &Arc<Pool>) -> Self {
        Self { context: None, buffer_bytes: 0, charge: MemoryCharge::new(pool, 0) }
    }

    /// Returns how long it took. If it fails, for a fault of the machine or a lack of memory, the value has no
    /// `plain` form.
    pub fn expand(&mut self, value: &mut CompressedValue) -> Duration {
        // Only the stats depend on this clock.
        let started = Instant::now();
        let CompressedValue { dictionary, frame, plain_len, plain, is_expanded } = value;
        plain.clear();
        plain.reserve_exact(*plain_len);
        let buffer_bytes = frame.capacity() + plain.capacity();
        if self.context.is_none() || buffer_bytes > self.buffer_bytes {
            self.context = self.context.take().or_else(DecodingContext::new);
            self.buffer_bytes = buffer_bytes;
            let budget = &self.charge.pool.budget;
            let reply_bytes =
                (REPLY_COPIES * plain.capacity()).min(budget.limit() / budget.partitions() / REPLIES_PART);
            self.charge
                .set(self.context.as_ref().map_or(0, DecodingContext::bytes), buffer_bytes + reply_bytes);
        }
        let tables = &dictionary.as_ref().expect("it has been copied out").0.tables;
        let outcome = self.context.as_mut().and_then(|context| context.expand(plain, frame, tables));
        *is_expanded = outcome.is_some() && plain.len() == *plain_len;
        if !*is_expanded {
            log::error!("a compressed value cannot be expanded, and counts as missing");
        }
        started.elapsed()
    }
}
