//! What the socket crates do not offer.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

/// How many bytes a read would find now. An error counts as none: the next read reports it.
pub fn unread_len(socket: &impl AsFd) -> usize {
    let mut len: libc::c_int = 0;
    // SAFETY: `FIONREAD` writes one `int`, and the borrow keeps the descriptor open.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::FIONREAD, &raw mut len) };
    len.max(0) as usize
}
