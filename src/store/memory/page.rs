//! One page of a large value, and views of pages that lie side by side.

#![allow(unsafe_code)]

use std::ptr::{self, NonNull};
use std::slice;

use crate::base::operation::PAGE_BYTES;

/// Exclusive ownership of one page. It must not outlive its bank: `Body` holds both.
pub struct Page(NonNull<[u8; PAGE_BYTES]>);

// SAFETY: a page is plain bytes with one owner, like a `Box<[u8]>`.
unsafe impl Send for Page {}
// SAFETY: as above.
unsafe impl Sync for Page {}

impl Page {
    /// # Safety
    /// The memory must stay mapped while the result lives, and have no other owner.
    pub unsafe fn new(start: NonNull<[u8; PAGE_BYTES]>) -> Self {
        start.expose_provenance();
        Self(start)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.0.cast()
    }

    /// Not tied to this page's mapping, since adjacent pages may belong to the next.
    fn exposed_start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.0.addr().get())
    }

    pub fn precedes(&self, next: &Self) -> bool {
        self.0.as_ptr().wrapping_add(1) == next.0.as_ptr()
    }

    pub fn bytes(&self) -> &[u8; PAGE_BYTES] {
        // SAFETY: the promise made to `new`.
        unsafe { self.0.as_ref() }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8; PAGE_BYTES] {
        // SAFETY: as above, and `&mut self` rules out a second view.
        unsafe { self.0.as_mut() }
    }
}

/// The bytes of `pages`, in as few slices as their places allow.
pub fn joined(pages: &[Page]) -> impl Iterator<Item = &[u8]> {
    // SAFETY: each slice covers exactly the pages of its group, which stay borrowed. They come from
    // `mmap` and not from Rust's allocator, and `new` has exposed each.
    let join =
        |group: &[Page]| unsafe { slice::from_raw_parts(group[0].exposed_start(), group.len() * PAGE_BYTES) };
    pages.chunk_by(Page::precedes).map(join)
}

pub fn joined_mut(pages: &mut [Page]) -> impl Iterator<Item = &mut [u8]> {
    // SAFETY: as in `joined`. The borrow is exclusive, and no page is in two groups.
    let join = |group: &mut [Page]| unsafe {
        slice::from_raw_parts_mut(group[0].exposed_start(), group.len() * PAGE_BYTES)
    };
    pages.chunk_by_mut(Page::precedes).map(join)
}
