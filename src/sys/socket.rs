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

/// How many bytes a TCP socket has taken and not sent yet. An error counts as none.
pub fn unsent_len(socket: &impl AsFd) -> usize {
    let mut len: libc::c_int = 0;
    // SAFETY: `SIOCOUTQNSD` writes one `int`, and the borrow keeps the descriptor open.
    unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut len) };
    len.max(0) as usize
}

/// A TCP socket counts as readable only with this many bytes, or at its end. A failure costs only wake-ups.
pub fn set_receive_low_water(socket: &impl AsFd, bytes: usize) {
    let (descriptor, bytes) = (socket.as_fd().as_raw_fd(), bytes as libc::c_int);
    let (value, len) = ((&raw const bytes).cast(), size_of_val(&bytes) as libc::socklen_t);
    // SAFETY: the option reads one `int`, and the borrow keeps the descriptor open.
    unsafe { libc::setsockopt(descriptor, libc::SOL_SOCKET, libc::SO_RCVLOWAT, value, len) };
}
