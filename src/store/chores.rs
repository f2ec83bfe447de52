//! Slow work that a stay in a partition leaves behind, for its thread to do once it has left.

use std::sync::Arc;

use super::memory::body::Body;
use super::memory::flushed::FlushedMemory;
use super::memory::pool::Pool;
use crate::sys::region::Untouched;

/// Beyond this many, a stay frees them itself.
const FREED_BODIES_MAX: usize = 32;

/// The bodies of items that have gone during a stay.
#[derive(Default)]
pub struct FreedBodies {
    /// Most stays free one at most, and so fetch no further cache line for it.
    last: Option<Arc<Body>>,
    earlier: Vec<Arc<Body>>,
}

impl FreedBodies {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.last.is_none()
    }

    pub fn push(&mut self, body: Arc<Body>) {
        if self.earlier.len() == FREED_BODIES_MAX {
            self.take(Body::disown);
        }
        if let Some(earlier) = self.last.replace(body) {
            self.earlier.push(earlier);
        }
    }

    #[inline]
    pub fn take(&mut self, mut receive: impl FnMut(Arc<Body>)) {
        while let Some(body) = self.last.take() {
            receive(body);
            if !self.earlier.is_empty() {
                self.last = self.earlier.pop();
            }
        }
    }
}

#[derive(Default)]
pub struct Chores {
    /// Large values that have left the cache.
    pub(super) bodies: Vec<Arc<Body>>,
    /// Memory that an arena has grown by. A huge page can take milliseconds to fault in.
    pub(super) untouched: Vec<Untouched>,
    /// A slice of it is to go back to the system.
    pub(super) flushed: Option<FlushedMemory>,
    /// The second for which idle pages are to go back to the system.
    pub(super) surplus_of: Option<u32>,
    /// The partition has values to compress, and its shard may be asleep.
    pub(super) wakes_owner: bool,
}

impl Chores {
    /// Does them all, and keeps its lists for the next stay. True if the partition's shard must be woken.
    pub fn run(&mut self, pool: &Pool) -> bool {
        self.bodies.drain(..).for_each(Body::disown);
        self.untouched.drain(..).for_each(Untouched::touch);
        if let Some(flushed) = self.flushed.take() {
            flushed.release_slice();
        }
        if let Some(second) = self.surplus_of.take() {
            pool.release_surplus(second);
        }
        std::mem::take(&mut self.wakes_owner)
    }
}
