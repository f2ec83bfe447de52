//! The reads of files that a ring has in flight, and the memory that they fill.

#![allow(unsafe_code)]

use std::any::Any;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use io_uring::types::Fd;
use io_uring::{opcode, squeue};
use slab::Slab;

/// The most that `readv` and `sendmsg` take.
pub const CHUNKS_MAX: usize = 1024;

/// Memory for a read to fill, in order.
pub trait ReadTarget: Any + Send {
    fn parts(&mut self) -> Box<dyn Iterator<Item = &mut [u8]> + '_>;
}

/// Whether a ring can start a read of this file without waiting for it. On FUSE, for one, it cannot.
pub fn reads_without_waiting(file: BorrowedFd) -> bool {
    let mut byte = 0u8;
    let chunk = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    // SAFETY: the one chunk is a byte of this frame, and the call does not keep it.
    let read = unsafe { libc::preadv2(file.as_raw_fd(), &chunk, 1, 0, libc::RWF_NOWAIT) };
    read >= 0 || io::Error::last_os_error().raw_os_error() != Some(libc::EOPNOTSUPP)
}

/// It is leaked if its completion is never seen, since the kernel might still write to it.
struct InFlight {
    target: *mut dyn ReadTarget,
    /// The kernel has copied these once the read is submitted.
    _chunks: Vec<libc::iovec>,
}

#[derive(Default)]
pub struct FileReads {
    in_flight: Slab<InFlight>,
    finished: VecDeque<(Box<dyn ReadTarget>, Option<usize>)>,
}

impl FileReads {
    /// Returns an entry that reads into the first `CHUNKS_MAX` parts, and its number. The memory that it
    /// names stays valid, and out of anybody's reach, until `finish`.
    pub fn begin(&mut self, file: RawFd, offset: u64, target: Box<dyn ReadTarget>) -> (squeue::Entry, usize) {
        let (target, mut chunks) = (Box::into_raw(target), Vec::<libc::iovec>::new());
        // SAFETY: the pointer is that of a box which nothing else refers to.
        for part in unsafe { &mut *target }.parts().take(CHUNKS_MAX) {
            match chunks.last_mut() {
                Some(last) if last.iov_base.addr() + last.iov_len == part.as_ptr().addr() => {
                    last.iov_len += part.len()
                }
                _ => chunks.push(libc::iovec { iov_base: part.as_mut_ptr().cast(), iov_len: part.len() }),
            }
        }
        let entry = match chunks[..] {
            [only] => {
                opcode::Read::new(Fd(file), only.iov_base.cast(), only.iov_len as u32).offset(offset).build()
            }
            _ => opcode::Readv::new(Fd(file), chunks.as_ptr(), chunks.len() as u32).offset(offset).build(),
        };
        (entry, self.in_flight.insert(InFlight { target, _chunks: chunks }))
    }

    /// # Safety
    /// The kernel must have reported the completion of the entry with this number.
    pub unsafe fn finish(&mut self, number: usize, result: i32) {
        // SAFETY: `begin` made the pointer from a box, and by the caller's promise the kernel is done with it.
        let target = unsafe { Box::from_raw(self.in_flight.remove(number).target) };
        self.finished.push_back((target, usize::try_from(result).ok()));
    }

    pub fn pop_finished(&mut self) -> Option<(Box<dyn ReadTarget>, Option<usize>)> {
        self.finished.pop_front()
    }
}
