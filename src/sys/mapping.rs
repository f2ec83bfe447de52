//! Anonymous memory. The rest of the crate sees only slices of it.

#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;

pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Zeroed, aligned to a huge page, and resident only where it has been touched.
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
    reserved: NonNull<libc::c_void>,
}

// SAFETY: a mapping is plain bytes with one owner, like a `Box<[u8]>`.
unsafe impl Send for Mapping {}
// SAFETY: as above; `&self` methods only read, or give advice that keeps the contents.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(len: usize) -> Self {
        let layout = Layout::array::<u8>(len).expect("a size that fits the address space");
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing.
        let reserved =
            unsafe { libc::mmap(ptr::null_mut(), len + HUGE_PAGE_BYTES, protection, flags, -1, 0) };
        let Some(reserved) = NonNull::new(reserved).filter(|at| at.as_ptr() != libc::MAP_FAILED) else {
            handle_alloc_error(layout)
        };
        let start = reserved.cast::<u8>();
        // SAFETY: the extra huge page leaves room to round up. The advice changes no contents; it
        // keeps a host with THP set to "always" from making 2 MiB resident for one touched byte.
        let base = unsafe {
            libc::madvise(reserved.as_ptr(), len + HUGE_PAGE_BYTES, libc::MADV_NOHUGEPAGE);
            start.add(start.align_offset(HUGE_PAGE_BYTES))
        };
        Self { base, len, reserved }
    }

    /// For owners that lend parts of the mapping out, and so never take a slice of the whole.
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `new` mapped `len` readable bytes at `base`, and only `drop` unmaps them.
        unsafe { slice::from_raw_parts(self.base.as_ptr(), self.len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` rules out a second view.
        unsafe { slice::from_raw_parts_mut(self.base.as_ptr(), self.len) }
    }

    /// Allows or forbids a huge page at `offset`. Kernels without them refuse, which is harmless.
    pub fn advise_huge(&self, offset: usize, huge: bool) {
        assert!(offset + HUGE_PAGE_BYTES <= self.len);
        let advice = if huge { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
        // SAFETY: the range lies inside the mapping, and this advice keeps its contents.
        unsafe { libc::madvise(self.base.as_ptr().add(offset).cast(), HUGE_PAGE_BYTES, advice) };
    }

    /// Gives memory back to the system. Its contents are unspecified afterwards.
    pub fn release(&mut self, range: Range<usize>) {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range lies inside the mapping, which `&mut self` holds exclusively.
        unsafe { release(self.base.add(range.start), range.len()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no view of it outlives `self`.
        unsafe { libc::munmap(self.reserved.as_ptr(), self.len + HUGE_PAGE_BYTES) };
    }
}

/// Gives the system pages that lie wholly inside a range back.
///
/// # Safety
/// The range must be anonymous memory that nobody else reads or writes.
pub unsafe fn release(start: NonNull<u8>, len: usize) {
    // SAFETY: `sysconf` has no preconditions. Rounding inward keeps the advice within the caller's
    // range where system pages are larger than ours. The second advice serves memory locked by `-k`.
    unsafe {
        let page = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        let skipped = start.align_offset(page);
        let whole = len.saturating_sub(skipped) / page * page;
        let first = start.as_ptr().wrapping_add(skipped).cast();
        if whole > 0 && libc::madvise(first, whole, libc::MADV_DONTNEED) != 0 {
            libc::madvise(first, whole, libc::MADV_DONTNEED_LOCKED);
        }
    }
}

/// Starts loading the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes nothing that a program can observe.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
