//! Keeps the allocator's free memory small, and returns it to the system.
//!
//! glibc keeps what is freed in the middle of its heaps, so the buffers of a crowd of clients would
//! stay resident long after the crowd has gone.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

/// The system's allocator, with few sizes of small blocks.
///
/// For each thread, glibc keeps seven freed blocks of every size up to 1 KiB, which `malloc_trim` does not see. The
/// lists of large values' pages come in all 64 sizes, so those blocks would slowly grow to 230 KiB, all over the heap.
pub struct Heap;

/// Two sizes for each doubling.
#[inline]
fn rounded(size: usize) -> usize {
    if (129..=1024).contains(&size) { size.next_multiple_of(size.next_power_of_two() / 4) } else { size }
}

#[inline]
fn widened(layout: Layout) -> Layout {
    Layout::from_size_align(rounded(layout.size()), layout.align()).unwrap_or(layout)
}

// SAFETY: each call is the system's, whose layout for a block is always the same, and at least that which was asked.
unsafe impl GlobalAlloc for Heap {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc(widened(layout)) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.alloc_zeroed(widened(layout)) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(block, widened(layout)) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe { System.realloc(block, widened(layout), rounded(size)) }
    }
}

#[cfg(target_env = "gnu")]
pub fn keep_trimmed() {
    // Left alone, these rise with the largest block freed so far, such as a long line's. A thread
    // then keeps many MiB at the top of its heap, where `malloc_trim` does not look.
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: `mallopt` takes any value, under the allocator's own lock.
        unsafe { libc::mallopt(threshold, 128 << 10) };
    }
    // Each thread's own heap would take 64 MiB of the address space.
    if super::mapping::is_address_space_limited() {
        // SAFETY: as above.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(std::time::Duration::from_secs(2));
            trim();
        }
    });
}

pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` has no preconditions, and takes the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(not(target_env = "gnu"))]
pub fn keep_trimmed() {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_blocks_have_few_sizes_and_none_shrinks() {
        let mut sizes: Vec<_> = (129..=1024).map(rounded).collect();
        sizes.dedup();
        assert_eq!(sizes, [192, 256, 384, 512, 768, 1024]);
        assert!((0..2000).all(|size| (size..=size * 3 / 2).contains(&rounded(size))));
    }
}
