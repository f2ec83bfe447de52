//! Passes open descriptors over a Unix socket.

#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

/// The most that the kernel takes in one call.
pub const DESCRIPTORS_MAX: usize = 253;

/// The descriptors arrive with the first of the bytes. Returns how many bytes were sent.
pub fn send(socket: &UnixStream, bytes: &[u8], descriptors: &[RawFd]) -> io::Result<usize> {
    let (bytes, rights) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(descriptors)]);
    Ok(sendmsg::<()>(socket.as_raw_fd(), &bytes, &rights, MsgFlags::MSG_NOSIGNAL, None)?)
}

/// As `read`. It fails if a descriptor was lost, because this process may open no more.
pub fn receive(socket: &UnixStream, buffer: &mut [u8], into: &mut impl Extend<OwnedFd>) -> io::Result<usize> {
    let (mut buffers, mut space) = ([IoSliceMut::new(buffer)], nix::cmsg_space!([RawFd; DESCRIPTORS_MAX]));
    let received =
        recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
    for message in received.cmsgs().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))? {
        if let ControlMessageOwned::ScmRights(descriptors) = message {
            // SAFETY: the kernel has just opened these for this process, so nothing else owns them.
            into.extend(descriptors.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }));
        }
    }
    Ok(received.bytes)
}
