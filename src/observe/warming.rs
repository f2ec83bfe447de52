//! How far the cache has been filled from elsewhere: a saved cache, a predecessor or a peer.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub struct Warming {
    pub is_loading: AtomicBool,
    pub is_taking_over: AtomicBool,
}

impl Warming {
    /// Why the server should get no traffic yet.
    pub fn unreadiness(&self) -> Option<&'static str> {
        self.is_loading.load(Relaxed).then_some("the saved cache is being loaded")
    }
}
