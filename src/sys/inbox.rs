//! A queue with many senders and one reader at a time, and the handshake by which that reader sleeps.
//!
//! Senders push onto a stack, and the owner takes the whole stack at once. The same word says that
//! the owner is asleep, so a send is one atomic operation that also tells whether to wake it, and no
//! letter can slip in between the owner's last look and its going to sleep.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr;

use crate::sync::atomic::{AtomicPtr, Ordering};

struct Node<T> {
    next: *mut Node<T>,
    content: T,
}

/// A box that can be posted. Reusing one makes sending free of allocation.
pub struct Letter<T>(Box<Node<T>>);

// SAFETY: `next` is only followed while the node is in an inbox or a `Delivery`, which own it.
unsafe impl<T: Send> Send for Letter<T> {}

impl<T> Letter<T> {
    pub fn new(content: T) -> Self {
        Self(Box::new(Node { next: ptr::null_mut(), content }))
    }

    pub fn open(self) -> T {
        self.0.content
    }
}

impl<T> Deref for Letter<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.content
    }
}

impl<T> DerefMut for Letter<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.content
    }
}

pub struct Inbox<T: Send> {
    /// The newest letter, null, `asleep()` or `nudged()`.
    newest: AtomicPtr<Node<T>>,
}

/// No node lies at these two addresses, because nodes are aligned.
fn asleep<T>() -> *mut Node<T> {
    ptr::without_provenance_mut(1)
}

fn nudged<T>() -> *mut Node<T> {
    ptr::without_provenance_mut(2)
}

fn letters<T>(newest: *mut Node<T>) -> *mut Node<T> {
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
    pub fn post(&self, letter: Letter<T>) -> bool {
        let node = Box::into_raw(letter.0);
        let mut newest = self.newest.load(Ordering::Relaxed);
        loop {
            // SAFETY: the node came from a box, and is ours until the exchange succeeds.
            unsafe { (*node).next = letters(newest) };
            // Release publishes the node. Later exchanges continue the release sequence, so the
            // owner's one acquire covers every node in the stack.
            match self.newest.compare_exchange_weak(newest, node, Ordering::Release, Ordering::Relaxed) {
                Ok(_) => return newest == asleep(),
                Err(current) => newest = current,
            }
        }
    }

    /// Has the effect of a letter with nothing in it: the owner does not sleep before it has collected,
    /// and then sees what was written before this call. Returns true if the owner must be woken.
    #[must_use]
    pub fn nudge(&self) -> bool {
        let mark = |newest| Some(if letters(newest).is_null() { nudged() } else { newest });
        self.newest.fetch_update(Ordering::Release, Ordering::Relaxed, mark) == Ok(asleep())
    }

    /// Takes every letter, in the order posted, and marks the owner as awake.
    pub fn collect(&self) -> Delivery<T> {
        let mut oldest = ptr::null_mut();
        // The load keeps the cache line shared while there is no mail.
        if !self.newest.load(Ordering::Relaxed).is_null() {
            let mut node = letters(self.newest.swap(ptr::null_mut(), Ordering::Acquire));
            while !node.is_null() {
                // SAFETY: the swap made every node of the stack ours.
                let older = unsafe { ptr::replace(&raw mut (*node).next, oldest) };
                (oldest, node) = (node, older);
            }
        }
        Delivery { oldest }
    }

    pub fn has_mail(&self) -> bool {
        let newest = self.newest.load(Ordering::Relaxed);
        !newest.is_null() && newest != asleep()
    }

    /// Asks to be woken by the next letter. False if there is mail already.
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

pub struct Delivery<T> {
    oldest: *mut Node<T>,
}

impl<T> Iterator for Delivery<T> {
    type Item = Letter<T>;

    fn next(&mut self) -> Option<Letter<T>> {
        (!self.oldest.is_null()).then(|| {
            // SAFETY: `post` made this pointer from a box, and the list holds it exactly once.
            let node = unsafe { Box::from_raw(self.oldest) };
            self.oldest = node.next;
            Letter(node)
        })
    }
}

impl<T> Drop for Delivery<T> {
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
