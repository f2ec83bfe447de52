//! One large buffer that the kernel fills piece by piece, so that a receive can take a large value whole.
//!
//! Each receive begins where the last one ended. Its completion does not say where that is, so the places
//! follow from the order of the completions. Once all pieces are back, the buffer starts over, and so
//! keeps to memory that the processor has cached.

#![allow(unsafe_code)]

use std::io;
use std::slice;

use io_uring::Submitter;
use io_uring::types::BufRingEntry;

use crate::sys::mapping::Mapping;

pub const GROUP: u16 = 1;
/// What its completions name, which none of the other buffers is called.
pub const ID: u16 = u16::MAX;
pub const WIDE_BUFFER_BYTES: usize = 384 << 10;
const ENTRY_BYTES: usize = 4096;
/// `IOU_PBUF_RING_INC`.
const INCREMENTAL: u16 = 2;

pub struct WideBuffer {
    /// A ring of one entry, then the buffer. The kernel writes to it, so it is never sliced whole.
    memory: Mapping,
    tail: u16,
    /// What completions have reported since it started over, and how much of that has been given back.
    filled_bytes: u32,
    returned_bytes: u32,
}

impl WideBuffer {
    /// # Safety
    /// The result must outlive every receive that the ring may still perform.
    pub unsafe fn register(submitter: &Submitter) -> io::Result<Self> {
        let memory = Mapping::new(ENTRY_BYTES + WIDE_BUFFER_BYTES);
        let mut buffer = Self { memory, tail: 1, filled_bytes: 0, returned_bytes: 0 };
        // SAFETY: the entry is page aligned and zeroed, and the caller keeps it mapped.
        unsafe { submitter.register_buf_ring_with_flags(buffer.entry() as u64, 1, GROUP, INCREMENTAL)? };
        buffer.offer();
        Ok(buffer)
    }

    fn entry(&self) -> *mut BufRingEntry {
        self.memory.base().as_ptr().cast()
    }

    fn address(&self, start: u32) -> *mut u8 {
        self.memory.base().as_ptr().wrapping_add(ENTRY_BYTES + start as usize)
    }

    fn offer(&mut self) {
        // SAFETY: the entry names this buffer. The kernel uses it only while this thread is inside `io_uring_enter`.
        unsafe {
            let entry = &mut *self.entry();
            entry.set_addr(self.address(0) as u64);
            entry.set_len(WIDE_BUFFER_BYTES as u32);
            entry.set_bid(ID);
            BufRingEntry::publish_tail(self.entry(), self.tail);
        }
    }

    /// Where the bytes of the next completion start.
    #[inline]
    pub fn take(&mut self, len: u32) -> u32 {
        self.filled_bytes += len;
        assert!(self.filled_bytes <= WIDE_BUFFER_BYTES as u32, "the kernel has passed the buffer's end");
        self.filled_bytes - len
    }

    #[inline]
    pub fn bytes(&self, start: u32, len: u32) -> &[u8] {
        assert!(start + len <= self.filled_bytes);
        // SAFETY: that lies within the buffer. The kernel writes to it only inside a call to the ring, which
        // this borrow rules out.
        unsafe { slice::from_raw_parts(self.address(start), len as usize) }
    }

    #[inline]
    pub fn give_back(&mut self, len: u32) {
        self.returned_bytes += len;
        // SAFETY: as in `offer`.
        let left = unsafe { (*self.entry()).len() };
        // If the kernel has got further, a completion is still to be collected.
        if self.returned_bytes == self.filled_bytes && self.filled_bytes + left == WIDE_BUFFER_BYTES as u32 {
            // The kernel leaves the entry only when it is used up.
            self.tail = self.tail.wrapping_add(u16::from(left == 0));
            (self.filled_bytes, self.returned_bytes) = (0, 0);
            self.offer();
        }
    }
}
