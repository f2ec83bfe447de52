//! Address space whose front part is usable memory, and grows and shrinks in place.
//!
//! The rest is inaccessible, so no limit on writable memory counts it. A huge page needs all of its
//! range to be accessible, so the usable length also decides where there can be one. Neighbours that
//! are full are one mapping to the kernel, which keeps a large cache far from `vm.max_map_count`.

#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::LazyLock;
use std::{fs, slice};

use super::mapping::{self, system_page_bytes};

/// The step by which regions grow, and so the largest huge page that they can use.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Small, because even an empty partition has three, and `ulimit -v` counts them whole.
pub const REGION_BYTES: usize = 8 << 20;

/// With 16 or 64 KiB pages, Arm's huge pages have 32 or 512 MiB. The kernel would stall a shard to
/// build one, and keep all of it when a part is given back.
static HUGE_PAGE_ADVICE: LazyLock<i32> = LazyLock::new(|| {
    let stated = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").ok();
    let bytes = stated.and_then(|text| text.trim().parse().ok());
    // Where /sys is hidden: a huge page spans one page of 8-byte table entries.
    let bytes = bytes.unwrap_or(system_page_bytes() / 8 * system_page_bytes());
    if bytes <= HUGE_PAGE_BYTES { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE }
});

/// `REGION_BYTES` of address space, aligned to a huge page.
pub struct Region {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: a region is plain bytes with one owner, like a `Box<[u8]>`.
unsafe impl Send for Region {}
// SAFETY: as above; `&self` methods only read.
unsafe impl Sync for Region {}

impl Region {
    /// Empty regions that lie side by side, or `None` if the system refuses.
    pub fn reserve(count: usize) -> Option<Vec<Self>> {
        let len = count * REGION_BYTES;
        let start = mapping::map(len + HUGE_PAGE_BYTES, libc::PROT_NONE, *HUGE_PAGE_ADVICE)?;
        let skipped = start.align_offset(HUGE_PAGE_BYTES);
        // SAFETY: the extra huge page leaves room to round up. What is left of it on either side is
        // unmapped, and each region gets its own part of the middle.
        unsafe {
            let base = start.add(skipped);
            libc::munmap(start.as_ptr().cast(), skipped);
            libc::munmap(base.add(len).as_ptr().cast(), HUGE_PAGE_BYTES - skipped);
            Some((0..count).map(|number| Self { base: base.add(number * REGION_BYTES), len: 0 }).collect())
        }
    }

    /// For owners that lend parts of the region out, and so never take a slice of the whole.
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `len` bytes at `base` are accessible, until `shrink` or `drop` gets `&mut self`.
        unsafe { slice::from_raw_parts(self.base.as_ptr(), self.len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` rules out a second view.
        unsafe { slice::from_raw_parts_mut(self.base.as_ptr(), self.len) }
    }

    /// False if the system refuses. The new bytes have unspecified contents.
    #[must_use]
    pub fn grow(&mut self, len: usize) -> bool {
        assert!(self.len <= len && len <= REGION_BYTES);
        let [from, to] = [self.len, len].map(|len| len.next_multiple_of(system_page_bytes()));
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the range lies inside the region, above all that is in use.
        let is_granted =
            unsafe { libc::mprotect(self.base.add(from).as_ptr().cast(), to - from, protection) } == 0;
        if is_granted {
            self.len = len;
        }
        is_granted
    }

    /// Gives the memory above `len` back to the system.
    pub fn shrink(&mut self, len: usize) {
        assert!(len <= self.len);
        let [from, to] = [len, self.len].map(|len| len.next_multiple_of(system_page_bytes()));
        self.len = len;
        // SAFETY: the range lies inside the region, above all that is still in use.
        unsafe {
            let start = self.base.add(from);
            mapping::release(start, to - from);
            libc::mprotect(start.as_ptr().cast(), to - from, libc::PROT_NONE);
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the range belongs to this region alone, and no view of it outlives `self`.
        unsafe { libc::munmap(self.base.as_ptr().cast(), REGION_BYTES) };
    }
}
