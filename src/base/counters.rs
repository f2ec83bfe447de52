//! What a shard counts. Plain integers: only their shard touches them, and reports are messages.

use std::ops::AddAssign;

use super::classes::{CLASSES, class_of};
use super::removals::Removals;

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
    Visit,
    PartitionTaken,
    /// A read that a hot table answered.
    HotRead,
    /// A request that ran inside this shard's partition, on any thread.
    PartitionRequest,
    BatchSent,
    WakeSent,
    GetExpired,
    /// A read that created its item, which also counts as a hit.
    GetCreated,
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
    PrefixDeleted,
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
    Compressed,
    CompressionNanos,
    Expanded,
    ExpansionNanos,
    /// A compressed value got its plain form back, to be changed or because it is read often.
    Restored,
    /// A reply needed a value that was on flash.
    FlashWanted,
    /// It then had to say that the item is missing.
    FlashMiss,
    /// Why reads failed.
    FlashUnreadable,
    FlashDamaged,
    FlashNoMemory,
    FlashAbandoned,
    /// A read that reached the disk, for a request or for a rewrite.
    FlashRead,
    FlashBytesRead,
    FlashWritten,
    FlashBytesWritten,
    FlashRecached,
    FlashEvicted,
    FlashBytesEvicted,
    FlashRewritten,
    FlashRewriteSkipped,
    FlashRewriteLost,
    /// A round with writes waited for the disk.
    FlashThrottled,
    Opened,
    Rejected,
    /// A connection came from another shard.
    Migrated,
    /// Under `-N`, a connection came from no queue of a card, or from one queue too many.
    RoundRobinFallback,
    UnexpectedNapiId,
    ListenDisabled,
    Yielded,
    IdleKicked,
    StalledDrop,
    WatchLineSent,
    WatchLineSkipped,
    Login,
    LoginFailed,
    HandshakeFailed,
}

const EVENTS: usize = Event::HandshakeFailed as usize + 1;

#[derive(Clone)]
pub struct Counters {
    counts: Box<[[u64; EVENTS]; CLASSES]>,
    /// The reads and misses that `take_reads` has returned.
    taken: (u64, u64),
    /// Here because this is what a thread hands to every partition that it works in.
    pub removals: Removals,
}

impl Default for Counters {
    fn default() -> Self {
        Self { counts: Box::new([[0; EVENTS]; CLASSES]), taken: (0, 0), removals: Removals::default() }
    }
}

impl Counters {
    /// Sets the counts to zero, and loses no removal.
    pub fn reset(&mut self) {
        *self = Self { removals: std::mem::take(&mut self.removals), ..Self::default() };
    }

    #[inline]
    pub fn count(&mut self, event: Event) {
        self.add(event, 1);
    }

    #[inline]
    pub fn add(&mut self, event: Event, amount: usize) {
        self.counts[0][event as usize] += amount as u64;
    }

    #[inline]
    pub fn count_item(&mut self, event: Event, item_size: u32) {
        self.counts[class_of(item_size)][event as usize] += 1;
    }

    pub fn in_class(&self, event: Event, class: usize) -> u64 {
        self.counts[class][event as usize]
    }

    pub fn total(&self, event: Event) -> u64 {
        self.counts.iter().map(|class| class[event as usize]).sum()
    }

    /// The reads since the last call, and how many of them RAM could not answer.
    pub fn take_reads(&mut self) -> (u64, u64) {
        use Event::*;
        let absent = self.in_class(GetMiss, 0) + self.in_class(TouchMiss, 0);
        let totals = (
            absent + self.total(GetHit) + self.total(TouchHit),
            absent + self.in_class(GetCreated, 0) + self.in_class(FlashWanted, 0),
        );
        let (reads, misses) = std::mem::replace(&mut self.taken, totals);
        (totals.0 - reads, totals.1 - misses)
    }

    /// The operations that this shard has run, in any partition or from a hot table.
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
        for (sum, count) in self.counts.as_flattened_mut().iter_mut().zip(other.counts.as_flattened()) {
            *sum += count;
        }
    }
}
