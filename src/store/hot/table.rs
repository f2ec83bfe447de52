//! The memory that readers and the partition share. Every method that writes needs the latch.
//!
//! ```text
//! | tags, a word for each set of 4 slots | epoch | set 0 | set 1 | ...
//!
//! set:     | large slot | small slot | small slot | small slot |
//! slot:    | state, use mark, write score | buffers |
//! buffer:  | CAS 8 | flags 4 | expiry 4 | size 4 | value length 2 | key length 2 | key | value |
//! ```

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::base::keys;
use crate::base::operation::{Item, KEY_BYTES_MAX, Key, PAGE_BYTES};
use crate::store::memory::body::Body;
use crate::sys::mapping::AtomicWords;
use crate::sys::slot::{self, Slot, Word};

pub(super) const WAYS: usize = 4;
pub(super) const SETS: usize = 8;
pub const SLOTS: usize = SETS * WAYS;

const HEAD_WORDS: usize = 3;
const SMALL_WORDS: usize = 144;
const LARGE_WORDS: usize = 1536;
/// Processors fetch cache lines in pairs.
const LINE_WORDS: usize = 16;
const SMALL_SLOT_WORDS: usize = LINE_WORDS + slot::BUFFERS * SMALL_WORDS;
const LARGE_SLOT_WORDS: usize = LINE_WORDS + slot::BUFFERS * LARGE_WORDS;
const SET_WORDS: usize = LARGE_SLOT_WORDS + (WAYS - 1) * SMALL_SLOT_WORDS;
const _: () = assert!(SMALL_WORDS.is_multiple_of(LINE_WORDS) && LARGE_WORDS.is_multiple_of(LINE_WORDS));

const EPOCH_AT: usize = SETS;
const LOW_BITS: u64 = 0x0001_0001_0001_0001;

/// Where a reader copies an item to.
pub struct HotCopy(Box<[Word; LARGE_WORDS]>);

impl Default for HotCopy {
    fn default() -> Self {
        Self(Box::new([[0; 8]; LARGE_WORDS]))
    }
}

pub struct HotTable {
    words: AtomicWords,
}

/// Zero marks a free slot.
#[inline(always)]
fn tag(hash: u64) -> u64 {
    (hash >> 16) & 0xffff | 1
}

#[inline(always)]
pub(super) fn set_of(hash: u64) -> usize {
    (hash >> 32) as usize % SETS
}

fn words_of(key_len: usize, value_len: u32) -> usize {
    HEAD_WORDS + key_len.div_ceil(8) + (value_len as usize).div_ceil(8)
}

/// Whether an item needs the first slot of its set.
pub(super) fn is_large(key_len: usize, value_len: u32) -> bool {
    words_of(key_len, value_len) > SMALL_WORDS
}

/// The key, and the item with all of its value inline.
#[inline(always)]
fn decode(copy: &[Word]) -> (&[u8], Item<'_>) {
    let [cas, second, third] = [0, 1, 2].map(|index| u64::from_le_bytes(copy[index]));
    let (value_len, key_len) = (u32::from((third >> 32) as u16), usize::from((third >> 48) as u16));
    let (key, value) = copy[HEAD_WORDS..].split_at(key_len.div_ceil(8));
    let value = value.as_flattened();
    let (flags, expiry, size) = (second as u32, (second >> 32) as u32, third as u32);
    let inline = &value[..value.len().min(value_len as usize)];
    (&key.as_flattened()[..key_len], Item { inline, value_len, flags, cas, expiry, size, ..Item::default() })
}

impl HotTable {
    pub(in crate::store) fn new() -> Self {
        Self { words: AtomicWords::new(LINE_WORDS + SETS * SET_WORDS) }
    }

    /// The slot that probably has the key.
    #[inline(always)]
    pub fn locate(&self, hash: u64) -> Option<usize> {
        let tags = self.words[set_of(hash)].load(Relaxed);
        if tags == 0 {
            return None;
        }
        let differences = tags ^ (tag(hash) * LOW_BITS);
        let equal = differences.wrapping_sub(LOW_BITS) & !differences & LOW_BITS << 15;
        (equal != 0).then(|| set_of(hash) * WAYS + equal.trailing_zeros() as usize / 16)
    }

    /// A hint that saves copying a large value in vain.
    pub fn may_have_pages(&self, hash: u64) -> bool {
        self.locate(hash).is_some_and(|number| self.parts(number).0.len_words() * 8 > PAGE_BYTES)
    }

    /// The slot, its use mark and its write score.
    #[inline(always)]
    fn parts(&self, number: usize) -> (Slot<'_>, &AtomicU64, &AtomicU64) {
        let (offset, buffer_words) = match number % WAYS {
            0 => (0, LARGE_WORDS),
            way => (LARGE_SLOT_WORDS + (way - 1) * SMALL_SLOT_WORDS, SMALL_WORDS),
        };
        let start = LINE_WORDS + number / WAYS * SET_WORDS + offset;
        let (line, buffers) =
            self.words[start..start + LINE_WORDS + slot::BUFFERS * buffer_words].split_at(LINE_WORDS);
        (Slot::new(&line[0], buffers, buffer_words), &line[1], &line[2])
    }

    /// The key's item with all of its value inline, if the table can answer. That is the moment at which
    /// the read takes effect. The item does not say when or whether it was read before.
    ///
    /// The partition must have been entered in the reader's `second` and version of the `flushes`, and in
    /// no later one. So a read here takes part in expiry and flushes as a visit would.
    #[inline(always)]
    pub fn read<'a>(&self, key: Key, flushes: u32, second: u32, copy: &'a mut HotCopy) -> Option<Item<'a>> {
        let (slot, mark, _) = self.parts(self.locate(key.hash)?);
        let is_current = || self.words[EPOCH_AT].load(SeqCst) == epoch(flushes, second);
        let version = is_current().then(|| slot.read(&mut copy.0[..]))?.filter(|_| is_current())?;
        let (found_key, item) = decode(&copy.0[..]);
        if !keys::equal(found_key, key.bytes) || item.expiry <= second {
            return None;
        }
        // Only the first reader of a version in each second writes.
        let own = version << 32 | u64::from(second);
        _ = mark.fetch_update(Relaxed, Relaxed, |old| (own.wrapping_sub(old) as i64 > 0).then_some(own));
        Some(item)
    }

    pub(in crate::store) fn set_epoch(&self, flushes: u32, second: u32) {
        self.words[EPOCH_AT].store(epoch(flushes, second), SeqCst);
    }

    pub(in crate::store) fn is_free(&self, number: usize) -> bool {
        self.words[number / WAYS].load(Relaxed) >> (number % WAYS * 16) & 0xffff == 0
    }

    fn set_tag(&self, number: usize, tag: u64) {
        let (tags, shift) = (&self.words[number / WAYS], number % WAYS * 16);
        tags.store(tags.load(Relaxed) & !(0xffff << shift) | tag << shift, Relaxed);
    }

    pub(in crate::store) fn fits(&self, number: usize, key_len: usize, value_len: u32) -> bool {
        words_of(key_len, value_len) <= self.parts(number).0.capacity_words()
    }

    /// Gives a free slot to a key. It counts as read in `second`.
    pub(in crate::store) fn claim(&self, number: usize, hash: u64, second: u32) {
        let (slot, mark, score) = self.parts(number);
        mark.store(slot.version() << 32 | u64::from(second), Relaxed);
        score.store(0, Relaxed);
        self.set_tag(number, tag(hash));
    }

    /// The item must fit.
    pub(in crate::store) fn write(&self, number: usize, key: &[u8], item: &Item, body: Option<&Body>) {
        let sizes = u64::from(item.size) | u64::from(item.value_len) << 32 | (key.len() as u64) << 48;
        let head = [item.cas, u64::from(item.flags) | u64::from(item.expiry) << 32, sizes];
        let (head, pages) = (head.map(u64::to_le_bytes), body.into_iter().flat_map(|body| body.chunks(0)));
        self.parts(number).0.write([head.as_flattened(), key].into_iter().chain(pages).chain([item.inline]));
    }

    pub(in crate::store) fn clear(&self, number: usize) {
        self.parts(number).0.write([]);
        self.set_tag(number, 0);
    }

    /// Shows `look` the key of a slot that is not free.
    pub(in crate::store) fn with_key<T>(&self, number: usize, look: impl FnOnce(&[u8]) -> T) -> T {
        let mut start = [[0; 8]; HEAD_WORDS + KEY_BYTES_MAX.div_ceil(8)];
        self.parts(number).0.read(&mut start).expect("only the holder of the latch writes");
        look(decode(&start).0)
    }

    /// The second of a slot's last read, and whether that read found what the slot has now.
    pub(in crate::store) fn last_read(&self, number: usize) -> (u32, bool) {
        let (slot, mark, _) = self.parts(number);
        let mark = mark.load(Relaxed);
        (mark as u32, (mark >> 32) as u32 == slot.version() as u32)
    }

    /// It lies here because each write takes this cache line anyway.
    pub(super) fn write_score(&self, number: usize) -> &AtomicU64 {
        self.parts(number).2
    }
}

#[inline(always)]
fn epoch(flushes: u32, second: u32) -> u64 {
    u64::from(flushes) << 32 | u64::from(second)
}
