//! What a partition has on flash: how much in each extent, and in which segments to look for it.

use std::sync::Arc;

use super::locator::Locator;
use super::tier::Flash;

/// Extents whose numbers are equal modulo this share a bit.
const MASK_BITS: usize = 256;

#[derive(Clone, Copy, Default)]
struct Mask([u64; MASK_BITS / 64]);

impl Mask {
    fn place(extent: u32) -> (usize, u64) {
        (extent as usize % MASK_BITS / 64, 1 << (extent % 64))
    }
}

pub struct Stubs {
    flash: Arc<Flash>,
    count: usize,
    /// By extent.
    live_bytes: Vec<u32>,
    /// By segment, the extents that its stubs may refer to.
    masks: Vec<Mask>,
}

impl Stubs {
    pub fn new(flash: &Arc<Flash>) -> Self {
        let live_bytes = vec![0; flash.layout().extents()];
        Self { flash: Arc::clone(flash), count: 0, live_bytes, masks: Vec::new() }
    }

    #[inline]
    pub fn flash(&self) -> &Arc<Flash> {
        &self.flash
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn has_any_in(&self, extent: u32) -> bool {
        self.live_bytes[extent as usize] > 0
    }

    /// Takes over the live bytes that `Flash::append` or `Flash::inherit` has added.
    pub fn add(&mut self, locator: Locator, segment: u32) {
        self.count += 1;
        self.live_bytes[self.flash.layout().extent_of(locator.address) as usize] += locator.len;
        self.note_place(locator, segment);
    }

    pub fn remove(&mut self, locator: Locator) {
        let extent = self.flash.layout().extent_of(locator.address);
        self.count -= 1;
        self.live_bytes[extent as usize] -= locator.len;
        self.flash.release(extent, locator.len.into());
    }

    pub fn note_place(&mut self, locator: Locator, segment: u32) {
        self.masks.resize(self.masks.len().max(segment as usize + 1), Mask::default());
        let (word, bit) = Mask::place(self.flash.layout().extent_of(locator.address));
        self.masks[segment as usize].0[word] |= bit;
    }

    /// The first segment from `start` on that may refer to `extent`. The caller must note its stubs' places again.
    pub fn take_segment(&mut self, extent: u32, start: u32) -> Option<u32> {
        let (word, bit) = Mask::place(extent);
        let skipped = self.masks.get(start as usize..)?.iter().position(|mask| mask.0[word] & bit != 0)?;
        self.masks[start as usize + skipped] = Mask::default();
        Some(start + skipped as u32)
    }
}

impl Drop for Stubs {
    fn drop(&mut self) {
        for (extent, &bytes) in (0..).zip(&self.live_bytes).filter(|(_, bytes)| **bytes > 0) {
            self.flash.release(extent, bytes.into());
        }
    }
}
