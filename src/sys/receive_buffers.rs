//! The buffers that the kernel picks from when a connection has data.
//!
//! They belong to the shard, so an idle connection holds none, and each is given back in the turn
//! that received it, so a stalled one holds none either.

#![allow(unsafe_code)]

use std::io;
use std::slice;
use std::sync::atomic::{AtomicU16, Ordering};

use io_uring::Submitter;
use io_uring::types::BufRingEntry;

use crate::sys::mapping::Mapping;

pub const GROUP: u16 = 0;
pub const BUFFERS: usize = 96;
pub const BUFFER_BYTES: usize = 8 << 10;
/// An odd cache line apart, so that the buffers' first lines do not compete for one cache set.
const STRIDE_BYTES: usize = BUFFER_BYTES + 64;
const ENTRIES: usize = BUFFERS.next_power_of_two();
const ENTRIES_BYTES: usize = 4096;
const _: () = assert!(ENTRIES * size_of::<BufRingEntry>() <= ENTRIES_BYTES);

/// A buffer that the kernel has filled and will leave alone until it is given back.
pub struct Filled {
    id: u16,
    len: u32,
}

impl Filled {
    /// # Safety
    /// `id` and `len` must come from the completion of a receive into some `ReceiveBuffers`.
    pub unsafe fn new(id: u16, len: u32) -> Self {
        Self { id, len }
    }
}

pub struct ReceiveBuffers {
    /// The ring of entries, then the buffers. The kernel writes to it, so it is never sliced whole.
    memory: Mapping,
    tail: u16,
}

impl ReceiveBuffers {
    /// # Safety
    /// The result must outlive every receive that the ring may still perform.
    pub unsafe fn register(submitter: &Submitter) -> io::Result<Self> {
        let mut buffers = Self { memory: Mapping::new(ENTRIES_BYTES + BUFFERS * STRIDE_BYTES), tail: 0 };
        let entries = buffers.memory.base().as_ptr() as u64;
        // SAFETY: the entries are page aligned and zeroed, and the caller keeps them mapped.
        unsafe { submitter.register_buf_ring_with_flags(entries, ENTRIES as u16, GROUP, 0)? };
        (0..BUFFERS as u16).for_each(|id| buffers.give_back(Filled { id, len: 0 }));
        Ok(buffers)
    }

    fn address(&self, id: u16) -> *mut u8 {
        self.memory.base().as_ptr().wrapping_add(ENTRIES_BYTES + usize::from(id) * STRIDE_BYTES)
    }

    #[inline]
    pub fn bytes<'a>(&'a self, filled: &'a Filled) -> &'a [u8] {
        // SAFETY: `id` and `len` fit any set of buffers. The kernel writes to these only inside a
        // call to their ring, which this borrow rules out.
        unsafe { slice::from_raw_parts(self.address(filled.id), filled.len as usize) }
    }

    #[inline]
    pub fn give_back(&mut self, filled: Filled) {
        let entries = self.memory.base().as_ptr().cast::<BufRingEntry>();
        // SAFETY: the entry lies within the ring, and names one of these buffers. The setters leave
        // alone the field that holds the tail, and the kernel reads the ring only while this thread
        // is inside `io_uring_enter`.
        unsafe {
            let entry = &mut *entries.add(usize::from(self.tail) % ENTRIES);
            entry.set_addr(self.address(filled.id) as u64);
            entry.set_len(BUFFER_BYTES as u32);
            entry.set_bid(filled.id);
            self.tail = self.tail.wrapping_add(1);
            AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()).store(self.tail, Ordering::Release);
        }
    }
}
