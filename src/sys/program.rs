//! The pages of the program's own file.

#![allow(unsafe_code)]

use super::mapping::system_page_bytes;

unsafe extern "C" {
    /// The linker puts these before the program's first segment, and after its code.
    static __executable_start: u8;
    static etext: u8;
}

/// Lets go of the code that has run so far, most of which only a start needs. The rest comes back from the page
/// cache when it next runs. It does nothing if the memory is locked.
pub fn release_code() {
    let (start, end) = (&raw const __executable_start, &raw const etext);
    let len = (end.addr() - start.addr()) / system_page_bytes() * system_page_bytes();
    // SAFETY: these pages map the file read-only and have never been written, so they read the same afterwards.
    unsafe { libc::madvise(start.cast_mut().cast(), len, libc::MADV_DONTNEED) };
}
