//! Slow work that a stay in a partition leaves behind, for its thread to do once it has left.

use std::sync::Arc;

use super::memory::body::Body;
use super::memory::flushed::FlushedMemory;
use super::memory::pool::Pool;
use crate::sys::region::Untouched;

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
}

impl Chores {
    /// Does them all, and keeps its lists for the next stay.
    pub fn run(&mut self, pool: &Pool) {
        self.bodies.drain(..).for_each(Body::disown);
        self.untouched.drain(..).for_each(Untouched::touch);
        if let Some(flushed) = self.flushed.take() {
            flushed.release_slice();
        }
        if let Some(second) = self.surplus_of.take() {
            pool.release_surplus(second);
        }
    }
}
