//! A queue with many senders and one reader at a time, and the handshake by which that reader sleeps.
//!
//! Senders push onto a stack, and the owner takes the whole stack at once. The same word says that
//! the owner is asleep, so a send is one atomic operation that also tells whether to wake it, and no
//! envelope can slip in between the owner's last look and its going to sleep.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr;

use crate::sync::atomic::{AtomicPtr, Ordering};

struct InboxNode<T> {
    next: *mut InboxNode<T>,
    content: T,
}

/// A box that can be posted. Reusing one makes sending free of allocation.
pub struct Envelope<T>(Box<InboxNode<T>>);

// SAFETY: `next` is only followed while the node is in an inbox or a `Envelopes`, which own it.
unsafe impl<T: Send> Send for Envelope<T> {}

impl<T> Envelope<T> {
    pub fn new(content: T) -> Self {
        Self(Box::new(InboxNode { next: ptr::null_mut(), content }))
    }

    pub fn open(self) -> T {
        self.0.content
    }
}

impl<T> Deref for Envelope<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.content
    }
}

impl<T> DerefMut for Envelope<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.content
    }
}

pub struct Inbox<T: Send> {
    /// The newest envelope, null, `asleep()` or `nudged()`.
    newest: AtomicPtr<InboxNode<T>>,
}

/// No node lies at these two addresses, because nodes are aligned.
fn asleep<T>() -> *mut InboxNode<T> {
    ptr::without_provenance_mut(1)
}

fn nudged<T>() -> *mut InboxNode<T> {
    ptr::without_provenance_mut(2)
}

fn envelopes<T>(newest: *mut InboxNode<T>) -> *mut InboxNode<T> {
    if newest == asleep() || newest == nudged() { ptr::null_mut() } else { newest }
}

impl<T: Send> Default for Inbox<T> {
    fn default() -> Self {
        Self { newest: AtomicPtr::new(ptr::null_mut()) }
    }
}

impl<T: Send> Inbox<T> {
    /// Returns true, to exactly one sender, if the owner must be woken.
    #[must_use]
    pub fn post(&self, envelope: Envelope<T>) -> bool {
        let node = Box::into_raw(envelope.0);
        let mut newest = self.newest.load(Ordering::Relaxed);
        loop {
            // SAFETY: the node came from a box, and is ours until the exchange succeeds.
            unsafe { (*node).next = envelopes(newest) };
            // Release publishes the node. Later exchanges continue the release sequence, so the
            // owner's one acquire covers every node in the stack.
            match self.newest.compare_exchange_weak(newest, node, Ordering::Release, Ordering::Relaxed) {
                Ok(_) => return newest == asleep(),
                Err(current) => newest = current,
            }
        }
    }

    /// Has the effect of an envelope with nothing in it: the owner does not sleep before it has collected,
    /// and then sees what was written before this call. Returns true if the owner must be woken.
    #[must_use]
    pub fn nudge(&self) -> bool {
        let mark = |newest| Some(if envelopes(newest).is_null() { nudged() } else { newest });
        self.newest.fetch_update(Ordering::Release, Ordering::Relaxed, mark) == Ok(asleep())
    }

    /// Takes every envelope, in the order posted, and marks the owner as awake.
    pub fn collect(&self) -> Envelopes<T> {
        let mut oldest = ptr::null_mut();
        // The load keeps the cache line shared while there is no mail.
        if !self.newest.load(Ordering::Relaxed).is_null() {
            let mut node = envelopes(self.newest.swap(ptr::null_mut(), Ordering::Acquire));
            while !node.is_null() {
                // SAFETY: the swap made every node of the stack ours.
                let older = unsafe { ptr::replace(&raw mut (*node).next, oldest) };
                (oldest, node) = (node, older);
            }
        }
        Envelopes { oldest }
    }

    pub fn has_mail(&self) -> bool {
        let newest = self.newest.load(Ordering::Relaxed);
        !newest.is_null() && newest != asleep()
    }

    /// Asks to be woken by the next envelope. False if there is mail already.
    pub fn try_sleep(&self) -> bool {
        // Relaxed: changes to one word are totally ordered, and nothing else is being published.
        match self.newest.compare_exchange(ptr::null_mut(), asleep(), Ordering::Relaxed, Ordering::Relaxed) {
            Ok(_) => true,
            Err(newest) => newest == asleep(),
        }
    }
}

impl<T: Send> Drop for Inbox<T> {
    fn drop(&mut self) {
        self.collect();
    }
}

pub struct Envelopes<T> {
    oldest: *mut InboxNode<T>,
}

impl<T> Iterator for Envelopes<T> {
    type Item = Envelope<T>;

    fn next(&mut self) -> Option<Envelope<T>> {
        (!self.oldest.is_null()).then(|| {
            // SAFETY: `post` made this pointer from a box, and the list holds it exactly once.
            let node = unsafe { Box::from_raw(self.oldest) };
            self.oldest = node.next;
            Envelope(node)
        })
    }
}

impl<T> Drop for Envelopes<T> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
