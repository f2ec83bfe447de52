//! The memory of flushed items, which goes back a slice at a time and outside any latch.

use std::sync::{Arc, Mutex};

use super::arena::Arena;
use super::body::Body;

const SLICE_BODIES: usize = 256;

/// The lock is only ever tried.
#[derive(Clone)]
pub struct FlushedMemory(Arc<Mutex<RetiredParts>>);

struct RetiredParts {
    arenas: Vec<Arena>,
    bodies: Box<dyn ExactSizeIterator<Item = Arc<Body>> + Send>,
}

impl FlushedMemory {
    pub fn new(
        arenas: Vec<Arena>,
        bodies: impl ExactSizeIterator<Item = Arc<Body>> + Send + 'static,
    ) -> Self {
        Self(Arc::new(Mutex::new(RetiredParts { arenas, bodies: Box::new(bodies) })))
    }

    /// Does nothing if another thread is at it.
    pub fn release_slice(&self) {
        let Ok(mut parts) = self.0.try_lock() else { return };
        parts.bodies.by_ref().take(SLICE_BODIES).for_each(Body::disown);
        parts.arenas.retain_mut(|arena| arena.shrink_toward(0) && arena.resident() > 0);
    }

    /// Whether another thread must first finish a chore.
    pub fn is_in_use(&self) -> bool {
        !self.0.try_lock().is_ok_and(|parts| !parts.arenas.iter().any(Arena::is_being_touched))
    }

    pub fn is_gone(&self) -> bool {
        self.0.try_lock().is_ok_and(|parts| parts.bodies.len() == 0 && parts.arenas.is_empty())
    }
}
