//! A lock that is only ever tried, and that tells its holder what others left for it.
//!
//! Nobody waits for a latch. A thread that finds it held leaves work in a queue beside it and says so
//! in the latch's own word. Releasing reads that word in the same atomic operation, so either the
//! holder learns of the work, or the thread that left it finds the latch free on its next try.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem;
use std::ops::{Deref, DerefMut};

use crate::sync::atomic::AtomicU32;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const HELD: u32 = 1;
const HAS_MAIL: u32 = 2;
/// The owner has been kept out, and goes next.
const RESERVED: u32 = 4;

/// The word comes first, so that it shares a cache line with the start of the value.
#[repr(C)]
pub struct Latch<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only a `Guard` reaches the value, and `HELD` lets one exist at a time.
unsafe impl<T: Send> Sync for Latch<T> {}

pub struct Guard<'a, T> {
    latch: &'a Latch<T>,
    /// Makes a guard `Sync` only if the value is.
    value: PhantomData<&'a mut T>,
}

/// What the thread that has released a latch must still do.
#[derive(Clone, Copy)]
#[must_use]
pub struct PendingWork {
    /// Try again, to take the mail. If the latch is held by then, the duty has passed to its holder.
    pub has_mail: bool,
    pub wakes_owner: bool,
}

impl<T> Latch<T> {
    pub fn new(value: T) -> Self {
        Self { state: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    /// Fails if it is held or reserved.
    #[inline(always)]
    pub fn try_enter(&self) -> Option<Guard<'_, T>> {
        // Acquire, here and below, pairs with the last holder's release.
        let enter = |state| self.state.compare_exchange(state, state | HELD, Acquire, Relaxed);
        let has_entered = match enter(0) {
            Ok(_) => true,
            // Only a holder clears the mail, so a second failure means that there is or will be one.
            Err(HAS_MAIL) => enter(HAS_MAIL).is_ok(),
            Err(_) => false,
        };
        has_entered.then(|| Guard { latch: self, value: PhantomData })
    }

    /// Fails only if it is held, and otherwise ends any reservation. With `reserves`, a failure keeps
    /// `try_enter` out from then on, and tells the holder to wake the owner.
    pub fn try_enter_first(&self, reserves: bool) -> Option<Guard<'_, T>> {
        let change = |state| match state & HELD {
            0 => Some(state & !RESERVED | HELD),
            _ => reserves.then_some(state | RESERVED),
        };
        let old = self.state.fetch_update(Acquire, Relaxed, change).ok()?;
        (old & HELD == 0).then(|| Guard { latch: self, value: PhantomData })
    }

    /// A hint that leaves the cache line with the holder.
    #[inline(always)]
    pub fn looks_free(&self) -> bool {
        self.state.load(Relaxed) & (HELD | RESERVED) == 0
    }

    /// Call it after putting work in the queue, and then try to enter.
    pub fn announce_mail(&self) {
        // Release publishes the queue's new head to whoever takes the mail.
        self.state.fetch_or(HAS_MAIL, Release);
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        self.state.load(Relaxed) & HAS_MAIL != 0
    }
}

impl<T> Guard<'_, T> {
    /// If true, the caller must empty the queue.
    #[inline(always)]
    pub fn take_mail(&mut self) -> bool {
        self.latch.has_mail() && self.latch.state.fetch_and(!HAS_MAIL, Acquire) & HAS_MAIL != 0
    }

    #[inline(always)]
    pub fn release(self) -> PendingWork {
        let state = self.latch.state.fetch_sub(HELD, Release);
        debug_assert!(state & HELD != 0, "a latch is held for as long as its guard lives");
        mem::forget(self);
        PendingWork { has_mail: state & HAS_MAIL != 0, wakes_owner: state & RESERVED != 0 }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        self.latch.state.fetch_sub(HELD, Release);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the latch's only guard.
        unsafe { &*self.latch.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above, and `&mut self` rules out a second view.
        unsafe { &mut *self.latch.value.get() }
    }
}
