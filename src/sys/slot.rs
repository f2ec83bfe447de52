//! Bytes that one thread at a time writes, and that any number read without writing anything.
//!
//! ```text
//! state:  | version 48 | length in words 16 |      the content lies in buffer `version % BUFFERS`
//! ```
//!
//! A writer fills the next buffer and then stores the state, so a writer that is descheduled blocks no
//! reader. A reader copies, and then checks that no writer can have come round to its buffer.
//!
//! The store and a reader's first load are sequentially consistent: a client may learn of a write over
//! the network, which the memory model does not see, and its next read on any shard must find it.

use super::preemption;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use crate::sync::atomic::{AtomicU64, fence};

/// With a third, a copy outlives one write, so a key that is written often can still be read.
pub const BUFFERS: usize = 3;
const LEN_BITS: u32 = 16;

pub type Word = [u8; 8];

#[derive(Clone, Copy)]
pub struct Slot<'a> {
    state: &'a AtomicU64,
    buffers: &'a [AtomicU64],
    buffer_words: usize,
}

impl<'a> Slot<'a> {
    /// A state of zero is an empty slot.
    #[inline(always)]
    pub fn new(state: &'a AtomicU64, buffers: &'a [AtomicU64], buffer_words: usize) -> Self {
        debug_assert!(buffers.len() == BUFFERS * buffer_words && buffer_words < 1 << LEN_BITS);
        Self { state, buffers, buffer_words }
    }

    #[inline(always)]
    fn buffer(self, version: u64) -> &'a [AtomicU64] {
        &self.buffers[(version % BUFFERS as u64) as usize * self.buffer_words..][..self.buffer_words]
    }

    pub fn capacity_words(self) -> usize {
        self.buffer_words
    }

    pub fn len_words(self) -> usize {
        usize::from(self.state.load(Relaxed) as u16)
    }

    /// It counts the writes. Only the writer may rely on it.
    pub fn version(self) -> u64 {
        self.state.load(Relaxed) >> LEN_BITS
    }

    /// Replaces the content with `parts`, each padded to whole words. No parts empty the slot.
    pub fn write<'p>(self, parts: impl IntoIterator<Item = &'p [u8]>) {
        let version = self.version() + 1;
        // Whoever sees a word of this write also sees the version before it, and so drops an old copy.
        fence(Release);
        let (buffer, mut len) = (self.buffer(version), 0);
        for part in parts {
            let (words, rest) = part.as_chunks();
            store_words(&buffer[len..len + words.len()], words);
            len += words.len();
            if !rest.is_empty() {
                buffer[len].store(rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)), Relaxed);
                len += 1;
            }
            preemption::point();
        }
        self.state.store(version << LEN_BITS | len as u64, SeqCst);
    }

    /// Copies the content, or as much of it as fits, and returns the version that it had when the call
    /// began. `None` if the slot is empty, or if writes have overtaken the copy.
    #[inline(always)]
    pub fn read(self, copy: &mut [Word]) -> Option<u64> {
        let state = self.state.load(SeqCst);
        let (version, len) = (state >> LEN_BITS, usize::from(state as u16));
        let count = len.min(copy.len());
        // Only so that the simulation can stall a reader halfway.
        let half = if cfg!(debug_assertions) { count / 2 } else { 0 };
        load_words(&self.buffer(version)[..half], &mut copy[..half]);
        preemption::point();
        load_words(&self.buffer(version)[half..count], &mut copy[half..count]);
        fence(Acquire);
        let writes = self.version().wrapping_sub(version);
        (len > 0 && writes < BUFFERS as u64 - 1).then_some(version)
    }
}

/// The compiler unrolls no loop over atomics by itself.
const UNROLLED: usize = 8;

#[inline(always)]
fn store_words(targets: &[AtomicU64], words: &[Word]) {
    let store = |(target, word): (&AtomicU64, &Word)| target.store(u64::from_le_bytes(*word), Relaxed);
    let ((targets, last_targets), (words, last_words)) =
        (targets.as_chunks::<UNROLLED>(), words.as_chunks::<UNROLLED>());
    targets.iter().zip(words).for_each(|(targets, words)| targets.iter().zip(words).for_each(store));
    last_targets.iter().zip(last_words).for_each(store);
}

#[inline(always)]
fn load_words(sources: &[AtomicU64], words: &mut [Word]) {
    let load = |(source, word): (&AtomicU64, &mut Word)| *word = source.load(Relaxed).to_le_bytes();
    let ((sources, last_sources), (words, last_words)) =
        (sources.as_chunks::<UNROLLED>(), words.as_chunks_mut::<UNROLLED>());
    sources.iter().zip(words).for_each(|(sources, words)| sources.iter().zip(words).for_each(load));
    last_sources.iter().zip(last_words).for_each(load);
}
