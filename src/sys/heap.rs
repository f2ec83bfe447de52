//! Returns the allocator's free memory to the system.
//!
//! glibc keeps what is freed in the middle of its heaps, so the buffers of a crowd of clients would
//! stay resident long after the crowd has gone.

#![allow(unsafe_code)]

#[cfg(target_env = "gnu")]
pub fn keep_trimmed() {
    // Left alone, these rise with the largest block freed so far, such as a long line's. A thread
    // then keeps many MiB at the top of its heap, where `malloc_trim` does not look. Even one MiB each
    // is too much, once compression's contexts and samples come and go there.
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
