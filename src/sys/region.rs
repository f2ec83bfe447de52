//! Address space whose front part is usable memory, and grows and shrinks in place.
//!
//! The rest is inaccessible, so no limit on writable memory counts it. A huge page needs all of its
//! range to be accessible, so the usable length also decides where there can be one. Neighbours that
//! are full are one mapping to the kernel, which keeps a large cache far from `vm.max_map_count`.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock};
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
    reservation: Arc<Reservation>,
}

/// Keeps a region's address space mapped.
struct Reservation(NonNull<u8>);

// SAFETY: it gives no access to the memory but for `Untouched::touch`, which any thread may run.
unsafe impl Send for Reservation {}
// SAFETY: as above.
unsafe impl Sync for Reservation {}

/// A part of a region that is not resident yet. The region does not shrink while this lives.
pub struct Untouched {
    reservation: Arc<Reservation>,
    range: Range<usize>,
}

impl Untouched {
    /// Faults the pages in, and leaves their contents alone, though their owner may be writing to them.
    ///
    /// `MADV_POPULATE_WRITE` would hold the process's `mmap` lock meanwhile, and so stall every `grow`.
    pub fn touch(self) {
        for offset in self.range.step_by(system_page_bytes()) {
            let byte = self.reservation.0.as_ptr().wrapping_add(offset);
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the byte is writable, since its region cannot shrink. An atomic write of the value
            // that it has is one that no thread can observe.
            unsafe {
                std::arch::asm!("lock or byte ptr [{}], 0", in(reg) byte, options(nostack));
            }
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as above. The store takes place only if nobody has written since the load.
            unsafe {
                std::arch::asm!(
                    "2: ldxrb {value:w}, [{byte}]",
                    "stxrb {failed:w}, {value:w}, [{byte}]",
                    "cbnz {failed:w}, 2b",
                    byte = in(reg) byte, value = out(reg) _, failed = out(reg) _, options(nostack),
                );
            }
        }
    }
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
            let region = |base| Self { base, len: 0, reservation: Arc::new(Reservation(base)) };
            Some((0..count).map(|number| region(base.add(number * REGION_BYTES))).collect())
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

    /// Lets another thread fault in the usable bytes from `start` on.
    pub fn untouched(&self, start: usize) -> Untouched {
        Untouched { reservation: Arc::clone(&self.reservation), range: start..self.len }
    }

    pub fn is_being_touched(&self) -> bool {
        Arc::strong_count(&self.reservation) > 1
    }

    /// Gives the memory above `len` back to the system. False while a part is [`Untouched`].
    #[must_use]
    pub fn shrink(&mut self, len: usize) -> bool {
        assert!(len <= self.len);
        if Arc::get_mut(&mut self.reservation).is_none() {
            return false;
        }
        let [from, to] = [len, self.len].map(|len| len.next_multiple_of(system_page_bytes()));
        self.len = len;
        // SAFETY: the range lies inside the region, above all that is still in use.
        unsafe {
            let start = self.base.add(from);
            mapping::release(start, to - from);
            libc::mprotect(start.as_ptr().cast(), to - from, libc::PROT_NONE);
        }
        true
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range belongs to one region alone, which has gone with all views of it.
        unsafe { libc::munmap(self.0.as_ptr().cast(), REGION_BYTES) };
    }
}
