//! `flush_all` as one word that every partition reads, so that it takes effect in all at one moment.
//!
//! ```text
//! | generation 32 | second of the pending flush 32 |
//! ```
//!
//! While none is pending, the second half has its top bit set, and counts the changes that concern single tenants.
//! Each tenant has such a word of its own, so one load tells a partition that it need look at none of them.
//!
//! A partition or its hot table from an earlier generation counts as empty. Accesses are sequentially
//! consistent, because a client may learn of a flush over the network, which the memory model does not see.

use crate::sync::atomic::{AtomicU64, Ordering::SeqCst};

const NOT_PENDING: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FlushState(u64);

impl FlushState {
    fn new(generation: u32, pending: u32) -> Self {
        Self(u64::from(generation) << 32 | u64::from(pending))
    }

    #[inline]
    pub fn generation(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// It changes with each flush of the server or of a tenant.
    #[inline]
    pub fn version(self) -> u32 {
        self.generation().wrapping_add((self.0 as u32).saturating_sub(NOT_PENDING))
    }

    pub fn pending(self) -> Option<u32> {
        Some(self.0 as u32).filter(|&at| at < NOT_PENDING)
    }

    #[inline]
    fn is_due(self, second: u32) -> bool {
        self.0 as u32 <= second
    }

    fn as_of(self, second: u32) -> Self {
        if self.is_due(second) { Self::new(self.generation().wrapping_add(1), NOT_PENDING) } else { self }
    }
}

pub struct Flushes(AtomicU64);

impl Default for Flushes {
    fn default() -> Self {
        Self(AtomicU64::new(FlushState::new(0, NOT_PENDING).0))
    }
}

impl Flushes {
    /// The first caller to find a delayed flush due carries it out for all, whatever their clocks say.
    #[inline]
    pub fn read(&self, second: u32) -> FlushState {
        let state = FlushState(self.0.load(SeqCst));
        if state.is_due(second) { self.update(|state| state.as_of(second)) } else { state }
    }

    /// Drops every item in the second `at`, and forgets any flush that was pending.
    pub fn request(&self, at: u32, second: u32) {
        self.update(|state| {
            let (state, idle) = (state.as_of(second), NOT_PENDING.max(state.0 as u32));
            match at {
                _ if at <= second => FlushState::new(state.generation().wrapping_add(1), idle),
                _ => FlushState::new(state.generation(), if at < NOT_PENDING { at } else { idle }),
            }
        });
    }

    /// A server with tenants is flushed at once or not at all, so this overwrites no pending second.
    pub fn note_tenant_change(&self) {
        self.update(|state| {
            FlushState::new(state.generation(), (state.0 as u32).wrapping_add(1) | NOT_PENDING)
        });
    }

    #[cold]
    fn update(&self, change: impl Fn(FlushState) -> FlushState) -> FlushState {
        let (Ok(old) | Err(old)) = self.0.fetch_update(SeqCst, SeqCst, |old| Some(change(FlushState(old)).0));
        change(FlushState(old))
    }
}
