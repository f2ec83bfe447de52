//! How far the cache has been filled from elsewhere: a saved cache, a predecessor or a peer.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

/// Where `--warm-from` stands. It ends in one of the last four.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FillState {
    Off,
    Copying,
    Following,
    /// The copy from a source that cannot be followed is complete.
    Done,
    Stopped,
    SourceGone,
    Failed,
}

const STATES: [(FillState, &str); 7] = [
    (FillState::Off, "off"),
    (FillState::Copying, "copying"),
    (FillState::Following, "following"),
    (FillState::Done, "done"),
    (FillState::Stopped, "stopped"),
    (FillState::SourceGone, "source_gone"),
    (FillState::Failed, "failed"),
];

impl FillState {
    pub fn name(self) -> &'static str {
        STATES[self as usize].1
    }

    pub fn is_active(self) -> bool {
        matches!(self, Self::Copying | Self::Following)
    }
}

#[derive(Default)]
pub struct Warming {
    pub is_loading: AtomicBool,
    pub is_taking_over: AtomicBool,
    fill_state: AtomicU8,
    has_copied_once: AtomicBool,
    pub fill_items: AtomicU64,
    pub fill_bytes: AtomicU64,
    pub fill_changes: AtomicU64,
    pub fill_restarts: AtomicU64,
    pub source_items: AtomicU64,
    /// One more than the time up to which the source's changes are here, or zero if they do not come.
    current_micros: AtomicU64,
}

impl Warming {
    /// Why the server should get no traffic yet.
    pub fn unreadiness(&self) -> Option<&'static str> {
        if self.is_loading.load(Relaxed) {
            return Some("the saved cache is being loaded");
        }
        let is_first_copy = self.fill_state() == FillState::Copying && !self.has_copied_once.load(Relaxed);
        is_first_copy.then_some("the cache is being copied from a peer")
    }

    pub fn fill_state(&self) -> FillState {
        STATES[usize::from(self.fill_state.load(Relaxed))].0
    }

    /// A fill that has ended stays so.
    pub fn advance_fill(&self, state: FillState) {
        self.has_copied_once.fetch_or(state == FillState::Following, Relaxed);
        let advance = |old| (old <= FillState::Following as u8).then_some(state as u8);
        _ = self.fill_state.fetch_update(Relaxed, Relaxed, advance);
    }

    /// False if none is running.
    pub fn stop_fill(&self) -> bool {
        let is_active = self.fill_state().is_active();
        if is_active {
            self.advance_fill(FillState::Stopped);
        }
        is_active
    }

    pub fn note_current_at(&self, micros: u64) {
        self.current_micros.fetch_max(micros + 1, Relaxed);
    }

    /// How old a change on the source may be that is not here yet, while they are being followed.
    pub fn lag_micros(&self, now_micros: u64) -> Option<u64> {
        let current =
            self.current_micros.load(Relaxed).checked_sub(1).filter(|_| self.fill_state().is_active());
        current.map(|current| now_micros.saturating_sub(current))
    }
}
