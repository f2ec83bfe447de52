//! The time from taking a partition's latch to releasing it.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::store::Store;
use crate::sys::inbox::{Envelope, Inbox};
use crate::sys::latch::{Guard, Latch, PendingWork};

/// In this order, so that all that every visit writes lies in one cache line.
#[repr(C)]
pub(super) struct Contended<M: Send> {
    /// Only the holder of the latch writes it.
    pub requests: AtomicU64,
    pub latch: Latch<Held<M>>,
    pub channel: Inbox<M>,
}

/// What the latch guards.
#[repr(C)]
pub struct Held<M> {
    pub(super) store: Store,
    /// Mail that has left the channel, and that earlier stays had no time for.
    pub(super) backlog: VecDeque<Envelope<M>>,
}

pub struct Stay<'a, M: Send> {
    partition: &'a Contended<M>,
    guard: Guard<'a, Held<M>>,
}

impl<'a, M: Send> Stay<'a, M> {
    #[inline(always)]
    pub(super) fn new(partition: &'a Contended<M>, guard: Guard<'a, Held<M>>) -> Self {
        Self { partition, guard }
    }

    #[inline(always)]
    pub fn count_requests(&mut self, count: usize) {
        let requests = &self.partition.requests;
        requests.store(requests.load(Relaxed) + count as u64, Relaxed);
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        self.partition.latch.has_mail()
    }

    /// Hands `run` the mail, oldest first, until it gives some back. That waits for the next stay, and
    /// releasing the latch then reports it.
    pub fn read_mail(&mut self, mut run: impl FnMut(&mut Self, Envelope<M>) -> Option<Envelope<M>>) {
        if self.guard.take_mail() {
            self.guard.backlog.extend(self.partition.channel.collect());
        }
        while let Some(mail) = self.guard.backlog.pop_front() {
            if let Some(unfinished) = run(self, mail) {
                self.guard.backlog.push_front(unfinished);
                return self.partition.latch.announce_mail();
            }
        }
    }

    #[inline(always)]
    pub fn release(self) -> PendingWork {
        debug_assert!(self.guard.backlog.is_empty() || self.has_mail(), "a batch would be left unannounced");
        self.guard.release()
    }
}

impl<M: Send> Deref for Stay<'_, M> {
    type Target = Store;

    #[inline(always)]
    fn deref(&self) -> &Store {
        &self.guard.store
    }
}

impl<M: Send> DerefMut for Stay<'_, M> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Store {
        &mut self.guard.store
    }
}
