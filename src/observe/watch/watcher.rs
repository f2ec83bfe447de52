//! One watcher's filter, and the bounded queue through which every shard sends it lines.
//!
//! A line is given room before it is kept, or else only counted. So nobody waits for a watcher.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use crossbeam_utils::CachePadded;

use crate::access::TenantState;
use crate::observe::peer::Viewer;
use crate::protocol::{Topics, Watch};
use crate::sys::inbox::{Envelope, Inbox};

/// As in memcached.
const WATCHERS_MAX: usize = 20;
/// So that one tenant cannot take all places.
const WATCHERS_PER_TENANT_MAX: usize = 8;
/// A tenant's first watcher needs fewer than this many to be open, and a further one fewer than that. So there
/// are places left for other tenants, and for admins.
const OPEN_MAX_FOR_TENANTS: (usize, usize) = (17, 10);

/// What all of a server's watchers share.
#[derive(Default)]
pub struct Watchers {
    open: AtomicUsize,
    /// The watchers whose clients may have gone, oldest first. A new one takes their place if it must.
    offered: Mutex<Vec<Weak<Watcher>>>,
    last_line: CachePadded<AtomicU64>,
}

impl Watchers {
    pub fn count(&self) -> usize {
        self.open.load(Relaxed)
    }

    /// Counts one more among the `open` ones, if need be in the place of a rival whose client may have gone.
    fn take_place(
        &self,
        open: &AtomicUsize,
        limit: usize,
        is_rival: impl Fn(&Watcher) -> bool,
    ) -> Option<()> {
        // Acquire, so that a shard which is told of this watcher knows that the last in its place has closed.
        while open.fetch_update(Acquire, Relaxed, |open| (open < limit).then_some(open + 1)).is_err() {
            let offered = self.offered.lock().unwrap_or_else(PoisonError::into_inner);
            offered.iter().filter_map(Weak::upgrade).find(|it| !it.is_closed() && is_rival(it))?.close();
        }
        Some(())
    }

    /// `None` if there are too many, of all or of the `tenant` that it counts against. `epoch_micros` is the Unix time at which the shards' clock began.
    pub fn open(
        self: &Arc<Self>,
        watch: &Watch,
        (viewer, tenant): (Viewer, Option<Arc<TenantState>>),
        shard: usize,
        queued_bytes_max: usize,
        epoch_micros: u64,
    ) -> Option<Arc<Watcher>> {
        let is_rival = |other: &Watcher| {
            viewer.sees_all || other.tenant.is_some() && other.viewer.tenant == viewer.tenant
        };
        let mut limit = WATCHERS_MAX;
        if let Some(own) = &tenant {
            self.take_place(&own.watchers, WATCHERS_PER_TENANT_MAX, is_rival)?;
            limit =
                if own.watchers.load(Relaxed) == 1 { OPEN_MAX_FOR_TENANTS.0 } else { OPEN_MAX_FOR_TENANTS.1 };
        }
        if self.take_place(&self.open, limit, is_rival).is_none() {
            tenant.inspect(|tenant| _ = tenant.watchers.fetch_sub(1, Relaxed));
            return None;
        }
        Some(Arc::new(Watcher {
            viewer,
            tenant,
            topics: watch.topics,
            prefix: percent_encoding::percent_decode(watch.prefix).collect(),
            sample: watch.sample,
            shard,
            epoch_micros,
            all: Arc::clone(self),
            is_closed: AtomicBool::new(false),
            has_offered_place: AtomicBool::new(false),
            queued_bytes_max,
            queue: CachePadded::default(),
        }))
    }
}

#[derive(Default)]
struct WatchQueue {
    chunks: Inbox<Box<[u8]>>,
    /// Those in `chunks`, and those that shards have yet to post.
    bytes: AtomicUsize,
    skipped: AtomicU64,
}

pub struct Watcher {
    pub(super) viewer: Viewer,
    tenant: Option<Arc<TenantState>>,
    pub(super) topics: Topics,
    pub(super) prefix: Box<[u8]>,
    sample: u32,
    /// That of its connection.
    pub(super) shard: usize,
    pub(super) epoch_micros: u64,
    all: Arc<Watchers>,
    is_closed: AtomicBool,
    has_offered_place: AtomicBool,
    queued_bytes_max: usize,
    queue: CachePadded<WatchQueue>,
}

impl Watcher {
    /// Whether a line is among its sample.
    pub(super) fn picks(&self, random: &mut fastrand::Rng) -> bool {
        self.sample == 1 || random.u32(..self.sample) == 0
    }

    /// The `gid` of a new line.
    pub(super) fn number_line(&self) -> u64 {
        self.all.last_line.fetch_add(1, Relaxed) + 1
    }

    pub(super) fn has_room(&self, bytes: usize) -> bool {
        self.queue.bytes.load(Relaxed) + bytes <= self.queued_bytes_max
    }

    pub(super) fn try_reserve(&self, bytes: usize) -> bool {
        let add = |queued| Some(queued + bytes).filter(|&sum| sum <= self.queued_bytes_max);
        self.queue.bytes.fetch_update(Relaxed, Relaxed, add).is_ok()
    }

    /// The lines must have been reserved. True if the watcher's shard must be told.
    pub(super) fn post(&self, lines: Vec<u8>, skipped: u64) -> bool {
        let has_lines = !lines.is_empty();
        if has_lines {
            _ = self.queue.chunks.post(Envelope::new(lines.into()));
        }
        (skipped > 0 && self.queue.skipped.fetch_add(skipped, Relaxed) == 0) || has_lines
    }

    pub fn has_lines(&self) -> bool {
        self.queue.chunks.has_mail() || self.queue.skipped.load(Relaxed) > 0
    }

    /// Empties the queue, and adds a line for what did not fit in it.
    pub fn take_lines(&self) -> Vec<u8> {
        let mut lines = Vec::new();
        self.queue.chunks.collect().for_each(|chunk| lines.extend_from_slice(&chunk));
        self.queue.bytes.fetch_sub(lines.len(), Relaxed);
        if let skipped @ 1.. = self.queue.skipped.swap(0, Relaxed) {
            lines.extend(format!("skipped={skipped}\n").bytes());
        }
        lines
    }

    /// For its own shard to call.
    pub fn offer_place(self: &Arc<Self>) {
        if !self.has_offered_place.load(Relaxed) {
            self.has_offered_place.store(true, Relaxed);
            let mut offered = self.all.offered.lock().unwrap_or_else(PoisonError::into_inner);
            offered.retain(|watcher| watcher.strong_count() > 0);
            offered.push(Arc::downgrade(self));
        }
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    /// Each shard lets go of it at the end of its next turn.
    pub fn close(&self) {
        if !self.is_closed.swap(true, Relaxed) {
            self.all.open.fetch_sub(1, Release);
            self.tenant.as_ref().inspect(|tenant| _ = tenant.watchers.fetch_sub(1, Relaxed));
        }
    }
}
