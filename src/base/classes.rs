//! The size classes into which reports sort items.

/// Size classes double from 64 bytes to 1 GiB. Class 0 takes the events that concern no item.
pub const CLASSES: usize = 26;

#[inline]
pub fn class_of(item_size: u32) -> usize {
    ((item_size.max(64) - 1).ilog2() as usize - 4).min(CLASSES - 1)
}

pub fn class_bytes_max(class: usize) -> u64 {
    32 << class
}
