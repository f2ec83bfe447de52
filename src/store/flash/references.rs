//! One word that counts an extent's live bytes and its *pins*.
//!
//! An open extent has a pin, and so has each batch and each read under way. Only the holder of one or the
//! other can add more, so the thread that brings the word to zero frees the extent, and no extent is written
//! while a read may still look at it.

use crate::sync::atomic::AtomicU64;
use crate::sync::atomic::Ordering::{AcqRel, Relaxed};

pub const PIN: u64 = 1 << 32;

#[derive(Default)]
pub struct References(AtomicU64);

impl References {
    /// Gives a free extent its first pin.
    pub fn open(&self) {
        assert_eq!(self.0.swap(PIN, Relaxed), 0, "an extent in use is opened");
    }

    /// Adds live bytes or a pin.
    #[inline]
    pub fn hold(&self, references: u64) {
        assert_ne!(self.0.fetch_add(references, Relaxed), 0, "a free extent is referred to");
    }

    /// Returns what is left. The caller that is told zero frees the extent.
    pub fn release(&self, references: u64) -> u64 {
        // As for an `Arc`: all that was done with the extent precedes its reuse.
        self.0.fetch_sub(references, AcqRel).checked_sub(references).expect("only what is held is released")
    }

    pub fn live_bytes(&self) -> u64 {
        self.0.load(Relaxed) % PIN
    }
}
