//! Counts items by their size: all of a partition, or those of one tenant there.

use std::collections::BTreeMap;

use crate::base::classes::{CLASSES, class_of};
use crate::base::holdings::{Census, Holdings};

#[derive(Default)]
pub struct ItemCounts {
    classes: [Census; CLASSES],
    /// Items by size in steps of 32 bytes, if `track_sizes` is on.
    sizes: Option<BTreeMap<u32, u64>>,
    /// What the compressed items would take more in their plain form.
    saved_bytes: u64,
}

impl ItemCounts {
    pub fn new(track_sizes: bool) -> Self {
        Self { sizes: track_sizes.then(BTreeMap::new), ..Self::default() }
    }

    pub fn emptied(&self) -> Self {
        Self::new(self.sizes.is_some())
    }

    /// `change` is 1 or -1. Classes go by the plain size, so that no report shows the other.
    #[inline(always)]
    pub fn count(&mut self, plain_size: u32, size: u32, change: i64) {
        let add = |sum: &mut u64, amount: u32| *sum = sum.wrapping_add_signed(change * i64::from(amount));
        let class = &mut self.classes[class_of(plain_size)];
        add(&mut class.items, 1);
        add(&mut class.bytes, size);
        if plain_size != size {
            add(&mut class.saved_bytes, plain_size - size);
            add(&mut self.saved_bytes, plain_size - size);
        }
        if let Some(sizes) = &mut self.sizes {
            add(sizes.entry(plain_size.next_multiple_of(32)).or_default(), 1);
        }
    }

    pub fn note_eviction(&mut self, plain_size: u32, idle_seconds: u32) {
        self.classes[class_of(plain_size)].evicted_idle_seconds = idle_seconds;
    }

    #[inline]
    pub fn saved_bytes(&self) -> u64 {
        self.saved_bytes
    }

    pub fn bytes_from_class(&self, first: usize) -> u64 {
        self.classes[first..].iter().map(|class| class.bytes).sum()
    }

    pub fn holdings(&self, with_sizes: bool) -> Holdings {
        let sizes = self.sizes.as_ref().filter(|_| with_sizes).cloned().unwrap_or_default();
        Holdings { census: self.classes, sizes, saved_bytes: self.saved_bytes, ..Holdings::default() }
    }
}
