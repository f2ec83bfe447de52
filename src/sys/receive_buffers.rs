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

use super::wide_buffer::{self, WideBuffer};
use crate::sys::mapping::Mapping;

pub const GROUP: u16 = 0;
const BUFFERS: usize = 96;
/// The memory of the others goes to the wide buffer, if there is one.
const BUFFERS_BESIDE_WIDE: usize = 64;
pub const BUFFER_BYTES: usize = 8 << 10;
/// An odd cache line apart, so that the buffers' first lines do not compete for one cache set.
const STRIDE_BYTES: usize = BUFFER_BYTES + 64;
const ENTRIES: usize = BUFFERS.next_power_of_two();
const ENTRIES_BYTES: usize = 4096;
const _: () = assert!(ENTRIES * size_of::<BufRingEntry>() <= ENTRIES_BYTES);

/// Bytes that the kernel has received, and will leave alone until they are given back.
pub struct Filled {
    id: u16,
    /// Within the wide buffer.
    start: u32,
    len: u32,
}

pub struct ReceiveBuffers {
    /// The ring of entries, then the buffers. The kernel writes to it, so it is never sliced whole.
    memory: Mapping,
    tail: u16,
    count: usize,
    wide: Option<WideBuffer>,
}

impl ReceiveBuffers {
    /// # Safety
    /// The result must outlive every receive that the ring may still perform.
    pub unsafe fn register(submitter: &Submitter) -> io::Result<Self> {
        let memory = Mapping::new(ENTRIES_BYTES + BUFFERS * STRIDE_BYTES);
        let mut buffers = Self { memory, tail: 0, count: 0, wide: None };
        let entries = buffers.memory.base().as_ptr() as u64;
        // SAFETY: the entries are page aligned and zeroed, and the caller keeps them mapped.
        unsafe { submitter.register_buf_ring_with_flags(entries, ENTRIES as u16, GROUP, 0)? };
        buffers.grow_to(BUFFERS_BESIDE_WIDE);
        Ok(buffers)
    }

    fn grow_to(&mut self, count: usize) {
        (self.count..count).for_each(|id| self.offer(id as u16));
        self.count = count;
    }

    /// How many there are, without the wide one.
    pub fn count(&self) -> usize {
        self.count
    }

    /// # Safety
    /// As for `register`.
    pub unsafe fn add_wide(&mut self, submitter: &Submitter) -> io::Result<()> {
        // SAFETY: the caller's promise.
        self.wide = Some(unsafe { WideBuffer::register(submitter)? });
        Ok(())
    }

    /// For when the wide buffer will not be used.
    pub fn add_rest(&mut self) {
        self.grow_to(BUFFERS);
    }

    /// # Safety
    /// `id` and `len` must come from the next completion of a receive into these buffers.
    #[inline]
    pub unsafe fn take(&mut self, id: u16, len: u32) -> Filled {
        let wide = self.wide.as_mut().filter(|_| id == wide_buffer::ID);
        Filled { id, start: wide.map_or(0, |wide| wide.take(len)), len }
    }

    fn address(&self, id: u16) -> *mut u8 {
        self.memory.base().as_ptr().wrapping_add(ENTRIES_BYTES + usize::from(id) * STRIDE_BYTES)
    }

    #[inline]
    pub fn bytes<'a>(&'a self, filled: &'a Filled) -> &'a [u8] {
        if filled.id == wide_buffer::ID {
            return self.wide.as_ref().expect("it has filled this").bytes(filled.start, filled.len);
        }
        // SAFETY: `id` and `len` fit any set of buffers. The kernel writes to these only inside a
        // call to their ring, which this borrow rules out.
        unsafe { slice::from_raw_parts(self.address(filled.id), filled.len as usize) }
    }

    #[inline]
    pub fn give_back(&mut self, filled: Filled) {
        match filled.id {
            wide_buffer::ID => self.wide.as_mut().expect("it has filled this").give_back(filled.len),
            id => self.offer(id),
        }
    }

    #[inline]
    fn offer(&mut self, id: u16) {
        let entries = self.memory.base().as_ptr().cast::<BufRingEntry>();
        // SAFETY: the entry lies within the ring, and names one of these buffers. The setters leave
        // alone the field that holds the tail, and the kernel reads the ring only while this thread
        // is inside `io_uring_enter`.
        unsafe {
            let entry = &mut *entries.add(usize::from(self.tail) % ENTRIES);
            entry.set_addr(self.address(id) as u64);
            entry.set_len(BUFFER_BYTES as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
            AtomicU16::from_ptr(BufRingEntry::tail(entries).cast_mut()).store(self.tail, Ordering::Release);
        }
    }
}
