//! Anonymous memory. The rest of the crate sees only slices of it.

#![allow(unsafe_code)]

use std::alloc::{Layout, handle_alloc_error};
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::{fs, io, slice};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

/// Zeroed, resident only where it has been touched, and never in huge pages.
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
    pinned_len: AtomicUsize,
}

// SAFETY: a mapping is plain bytes with one owner, like a `Box<[u8]>`.
unsafe impl Send for Mapping {}
// SAFETY: as above; `&self` methods only read.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// For buffers that the server cannot start without.
    pub fn new(len: usize) -> Self {
        Self::try_new(len).unwrap_or_else(|| out_of_memory(len))
    }

    pub fn try_new(len: usize) -> Option<Self> {
        // The advice keeps a host with THP set to "always" from making 2 MiB resident for one byte.
        map(len, libc::PROT_READ | libc::PROT_WRITE, libc::MADV_NOHUGEPAGE).map(|base| Self {
            base,
            len,
            pinned_len: AtomicUsize::new(0),
        })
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

    /// Makes the first `len` bytes keep their pages, and their addresses, until the process ends.
    pub(super) fn pin(&self, len: usize) {
        self.pinned_len.fetch_max(len, Relaxed);
    }

    /// Gives memory back to the system. Its contents are unspecified afterwards.
    pub fn release(&mut self, range: Range<usize>) {
        assert!(
            *self.pinned_len.get_mut() <= range.start && range.start <= range.end && range.end <= self.len
        );
        // SAFETY: the range lies inside the mapping, which `&mut self` holds exclusively.
        unsafe { release(self.base.add(range.start), range.len()) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let kept = self.pinned_len.get_mut().next_multiple_of(system_page_bytes()).min(self.len);
        // SAFETY: this is the end of the range that `new` mapped, and no view of it outlives `self`.
        unsafe { libc::munmap(self.base.as_ptr().add(kept).cast(), self.len - kept) };
    }
}

/// Words for threads to share: zero at first, and resident only where they have been written.
pub struct AtomicWords(Mapping);

impl AtomicWords {
    pub fn new(count: usize) -> Self {
        Self(Mapping::new(count * size_of::<AtomicU64>()))
    }

    /// Words that every process which maps `file` shares. It is given their length.
    pub fn in_file(file: &fs::File, count: usize) -> io::Result<Self> {
        let (len, protection) = (count * size_of::<AtomicU64>(), libc::PROT_READ | libc::PROT_WRITE);
        file.set_len(len as u64)?;
        // SAFETY: a new mapping at an address of the kernel's choice, which is only ever seen as atomics.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), len, protection, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        let base = NonNull::new(start).filter(|at| at.as_ptr() != libc::MAP_FAILED);
        Ok(Self(Mapping {
            base: base.ok_or_else(io::Error::last_os_error)?.cast(),
            len,
            pinned_len: AtomicUsize::new(0),
        }))
    }
}

impl Deref for AtomicWords {
    type Target = [AtomicU64];

    #[inline(always)]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and initialised, and is never seen as anything else.
        unsafe { slice::from_raw_parts(self.0.base.as_ptr().cast(), self.0.len / size_of::<AtomicU64>()) }
    }
}

/// Ends the process as a failed allocation does.
pub fn out_of_memory(len: usize) -> ! {
    handle_alloc_error(Layout::array::<u8>(len).expect("a size that fits the address space"))
}

/// Kernels without huge pages refuse advice about them, which is harmless.
pub(super) fn map(len: usize, protection: i32, advice: i32) -> Option<NonNull<u8>> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new anonymous mapping at an address of the kernel's choice aliases nothing, so no
    // advice about it can change what anybody reads.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0);
        let start = NonNull::new(start).filter(|at| at.as_ptr() != libc::MAP_FAILED)?;
        libc::madvise(start.as_ptr(), len, advice);
        Some(start.cast())
    }
}

pub fn system_page_bytes() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// How much more writable memory `ulimit -d` allows the process, its heap included.
pub fn writable_bytes_left() -> usize {
    bytes_left(Resource::RLIMIT_DATA, 5).unwrap_or(usize::MAX)
}

/// The same for address space and `ulimit -v`.
pub fn address_bytes_left() -> usize {
    bytes_left(Resource::RLIMIT_AS, 0).unwrap_or(usize::MAX)
}

pub fn is_address_space_limited() -> bool {
    getrlimit(Resource::RLIMIT_AS).is_ok_and(|(soft, _)| soft != RLIM_INFINITY)
}

fn bytes_left(resource: Resource, statm_column: usize) -> Option<usize> {
    let (limit, _) = getrlimit(resource).ok().filter(|&(soft, _)| soft != RLIM_INFINITY)?;
    let pages: usize =
        fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(statm_column)?.parse().ok()?;
    Some((limit as usize).saturating_sub(pages * system_page_bytes()))
}

/// Gives the system pages that lie wholly inside a range back.
///
/// # Safety
/// The range must be anonymous memory that nobody else reads or writes.
pub unsafe fn release(start: NonNull<u8>, len: usize) {
    let page = system_page_bytes();
    // SAFETY: rounding inward keeps the advice within the caller's range where system pages are
    // larger than ours. The second advice serves memory locked by `-k`.
    unsafe {
        let skipped = start.align_offset(page);
        let whole = len.saturating_sub(skipped) / page * page;
        let first = start.as_ptr().wrapping_add(skipped).cast();
        if whole > 0 && libc::madvise(first, whole, libc::MADV_DONTNEED) != 0 {
            libc::madvise(first, whole, libc::MADV_DONTNEED_LOCKED);
        }
    }
}

/// Makes a range resident, as one huge page if the system has one.
///
/// The advice is taken back at once. Otherwise the kernel would later fill in again what `release` has
/// given back of it.
///
/// # Safety
/// As for `release`. The range must be the size of a huge page, and aligned to that.
pub unsafe fn populate_huge(start: NonNull<u8>, len: usize) {
    // SAFETY: the range is the caller's to write, and neither advice changes its contents.
    unsafe {
        libc::madvise(start.as_ptr().cast(), len, libc::MADV_HUGEPAGE);
        start.write_volatile(0);
        libc::madvise(start.as_ptr().cast(), len, libc::MADV_NOHUGEPAGE);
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

/// The same for a line that is about to be written, which takes it from the other cores at once.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as in `prefetch`. Processors that lack the instruction treat it as none.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as in `prefetch`.
    unsafe {
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
