//! What a shard's thread sleeps in, and how other threads end that sleep.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use super::poller::Poller;
use crate::sys::ring::Ring;

/// Made before the server starts, so that it can still fall back from io_uring to epoll.
pub struct Driver {
    pub(super) poller: Poller,
    pub(super) ring: Option<Ring>,
}

impl Driver {
    /// Call it on the thread that will use it: a ring belongs to the thread that made it.
    pub fn new(uses_ring: bool) -> io::Result<(Self, Waker)> {
        let (poller, eventfd) = Poller::new()?;
        let ring = uses_ring.then(Ring::new).transpose()?;
        let waker = Waker { eventfd, ring: ring.as_ref().map(Ring::duplicate_descriptor).transpose()? };
        Ok((Self { poller, ring }, waker))
    }
}

pub struct Waker {
    eventfd: mio::Waker,
    /// A descriptor of our own, which therefore stays valid after the shard has stopped.
    ring: Option<OwnedFd>,
}

impl Waker {
    /// Works from any thread, at the cost of a system call.
    pub fn wake(&self) {
        self.eventfd.wake().expect("writing to an eventfd");
    }

    /// Another ring can wake this one without a system call of its own.
    pub(super) fn ring(&self) -> Option<RawFd> {
        self.ring.as_ref().map(AsRawFd::as_raw_fd)
    }
}
