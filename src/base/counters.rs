//! What a shard counts. Plain integers: only their shard touches them, and reports are messages.

use std::ops::AddAssign;

/// Size classes double from 64 bytes to 1 GiB. Class 0 takes the events that concern no item.
pub const CLASSES: usize = 26;

#[inline]
pub fn class_of(item_size: u32) -> usize {
    ((item_size.max(64) - 1).ilog2() as usize - 4).min(CLASSES - 1)
}

pub fn class_bytes_max(class: usize) -> u64 {
    32 << class
}

#[derive(Clone, Copy, Debug)]
pub enum Event {
    GetHit,
    GetMiss,
    Set,
    ItemStored,
    BytesRead,
    BytesWritten,
    Request,
    Forwarded,
    CopyHit,
    BatchSent,
    WakeSent,
    GetExpired,
    TouchHit,
    TouchMiss,
    DeleteHit,
    DeleteMiss,
    IncrHit,
    IncrMiss,
    DecrHit,
    DecrMiss,
    CasHit,
    CasMiss,
    CasBadValue,
    Inspect,
    Flush,
    TooLarge,
    NoMemory,
    Evicted,
    EvictedWithExpiry,
    EvictedUnfetched,
    Expired,
    ExpiredUnfetched,
    SweepStarted,
    SweepChecked,
    SweepReclaimed,
    Promoted,
    Requeued,
    Demoted,
    ProbationGhostHit,
    SecondChanceGhostHit,
    ProtectedGhostHit,
    Compacted,
    DirectReclaim,
    Opened,
    Rejected,
    ListenDisabled,
    Yielded,
    IdleKicked,
    StalledDrop,
    Login,
    LoginFailed,
    HandshakeFailed,
}

const EVENTS: usize = Event::HandshakeFailed as usize + 1;

#[derive(Clone)]
pub struct Counters(Box<[[u64; EVENTS]; CLASSES]>);

impl Default for Counters {
    fn default() -> Self {
        Self(Box::new([[0; EVENTS]; CLASSES]))
    }
}

impl Counters {
    #[inline]
    pub fn count(&mut self, event: Event) {
        self.add(event, 1);
    }

    #[inline]
    pub fn add(&mut self, event: Event, amount: usize) {
        self.0[0][event as usize] += amount as u64;
    }

    #[inline]
    pub fn count_item(&mut self, event: Event, item_size: u32) {
        self.0[class_of(item_size)][event as usize] += 1;
    }

    pub fn in_class(&self, event: Event, class: usize) -> u64 {
        self.0[class][event as usize]
    }

    pub fn total(&self, event: Event) -> u64 {
        self.0.iter().map(|class| class[event as usize]).sum()
    }

    /// The operations that this shard's store, or a copy on this shard, has answered.
    pub fn operations(&self) -> u64 {
        use Event::*;
        let outcomes = [
            GetHit, GetMiss, Set, TouchHit, TouchMiss, DeleteHit, DeleteMiss, IncrHit, IncrMiss, DecrHit,
            DecrMiss,
        ];
        outcomes.into_iter().map(|event| self.total(event)).sum()
    }
}

impl AddAssign<&Self> for Counters {
    fn add_assign(&mut self, other: &Self) {
        for (sum, count) in self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()) {
            *sum += count;
        }
    }
}
