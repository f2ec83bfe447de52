//! How far the cache has been filled from elsewhere: a saved cache, a predecessor or a source.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::formats::handover::{FeedPlace, Following};
use crate::base::operation::Now;
use crate::store::{CopyState, Pool};

/// Where `--warm-from` stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FillState {
    Off,
    Copying,
    Following,
    /// The same for a memcached.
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

    /// Whether the source is followed, or will be when it answers.
    pub fn is_active(self) -> bool {
        !matches!(self, Self::Off | Self::Stopped)
    }
}

#[derive(Default)]
pub struct Warming {
    pub is_loading: AtomicBool,
    pub is_taking_over: AtomicBool,
    /// The predecessor has gone before it had sent all.
    pub(super) is_takeover_broken: AtomicBool,
    pub restored_items: AtomicU64,
    fill_state: AtomicU8,
    /// The first copy is not complete, and there may be a source to complete it from.
    pub(super) is_incomplete: AtomicBool,
    /// It has not heard yet whether there is a source, and so whether its items will stay.
    pub is_undecided: AtomicBool,
    pub(super) is_told_to_stop: AtomicBool,
    /// Clients have written here of late.
    pub(super) is_written: AtomicBool,
    pub(super) is_handed_over: AtomicBool,
    /// The id of the source, if that has one.
    pub(super) source: AtomicU64,
    pub copies: Arc<CopyState>,
    pub(super) lag_micros_max: AtomicU64,
    /// One more than the time up to which the source's changes are here, or zero if they do not come.
    pub(super) current_micros: AtomicU64,
    /// What a successor needs to go on from the last reply that has been stored.
    pub(super) following: Mutex<Following>,
    pub fill_items: AtomicU64,
    pub fill_bytes: AtomicU64,
    pub fill_changes: AtomicU64,
    pub fill_restarts: AtomicU64,
    pub source_items: AtomicU64,
}

impl Warming {
    /// Why the server should get no traffic.
    pub fn unreadiness(&self, now_micros: u64) -> Option<&'static str> {
        if self.is_loading.load(Relaxed) {
            Some("the saved cache is being loaded")
        } else if self.is_incomplete.load(Relaxed) {
            Some("the copy from the source is not complete")
        } else {
            self.copies
                .are_hidden(now_micros)
                .then_some("it is too far behind the source to serve its copies")
        }
    }

    pub fn source(&self) -> u64 {
        self.source.load(Relaxed)
    }

    pub fn fill_state(&self) -> FillState {
        STATES[usize::from(self.fill_state.load(Relaxed))].0
    }

    pub(super) fn set_fill_state(&self, state: FillState) {
        self.fill_state.store(state as u8, Relaxed);
    }

    /// False if no fill is active. Otherwise the shards get `Delivery::EndOfFill` once it has ended.
    pub fn stop_fill(&self) -> bool {
        self.is_told_to_stop.store(true, Relaxed);
        self.fill_state().is_active()
    }

    /// How old a change on the source may be that is not here yet, while they are being followed.
    pub fn lag_micros(&self, now_micros: u64) -> Option<u64> {
        self.current_micros.load(Relaxed).checked_sub(1).map(|current| now_micros.saturating_sub(current))
    }

    /// How much of the limit on the lag is used up, which is also lost to the followers of this server.
    pub(super) fn spent_micros(&self, now_micros: u64) -> u64 {
        (now_micros + self.lag_micros_max.load(Relaxed)).saturating_sub(self.copies.visible_until())
    }

    /// For a successor or a saved cache, once no client is served. The follower asks for nothing more, so the
    /// source has sent at most one reply beyond this place.
    pub fn pass_on(&self, pool: &Pool, now: Now) -> Following {
        // Before the lock, which the follower takes between one request and the next.
        self.is_handed_over.store(true, Relaxed);
        let following = *self.following.lock().expect("a panic aborts the process");
        let (is_written, until) =
            (self.copies.has_writes() || self.is_written.load(Relaxed), self.copies.visible_until());
        let is_flushed = is_written && self.copies.are_hidden(now.micros);
        let following = match following {
            Following::At(place) if !is_flushed && !self.is_takeover_broken.load(Relaxed) => {
                let visible_micros = if until == u64::MAX { until } else { until.saturating_sub(now.micros) };
                Following::At(FeedPlace { visible_micros, is_written, ..place })
            }
            _ if is_written || following == Following::Ended => Following::Ended,
            _ => Following::Nobody,
        };
        // The next server may take the items for the better ones, and would serve the copies among them.
        if is_flushed {
            log::warn!("leaving no items: the copies are hidden, and cannot be told from what clients wrote");
            pool.flushes.request(0, now.seconds);
        }
        following
    }
}
