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
    set_option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, bytes as libc::c_int);
}

/// Sends the acknowledgement that TCP is holding back.
pub fn acknowledge(socket: &impl AsFd) {
    // With an even value Linux goes back to delaying, so the next request costs no packet of its own.
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_QUICKACK, 2);
}

/// The CPU that has processed the socket's last packet, after any steering by RPS.
pub fn incoming_cpu(socket: &impl AsFd) -> Option<usize> {
    socket2::SockRef::from(socket).cpu_affinity().ok().filter(|&cpu| cpu < libc::CPU_SETSIZE as usize)
}

/// The kernel's number for the card's queue that has received it, if one has.
pub fn incoming_napi_id(socket: &impl AsFd) -> Option<u32> {
    let (descriptor, mut id, mut len) =
        (socket.as_fd().as_raw_fd(), 0u32, size_of::<u32>() as libc::socklen_t);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_INCOMING_NAPI_ID);
    // SAFETY: the call writes at most `len` bytes, and the borrow keeps the descriptor open.
    unsafe { libc::getsockopt(descriptor, level, name, (&raw mut id).cast(), &raw mut len) };
    (id != 0).then_some(id)
}

fn set_option(socket: &impl AsFd, level: libc::c_int, name: libc::c_int, value: libc::c_int) {
    let len = size_of_val(&value) as libc::socklen_t;
    // SAFETY: the call reads one `int`, and the borrow keeps the descriptor open.
    unsafe { libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), len) };
}
