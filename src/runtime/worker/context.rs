//! What the workers of a server have in common, beside what their shards do.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::driver::Waker;
use crate::config::{Protocol, Security};
use crate::runtime::host::System;
use crate::runtime::startup::Listener;
use crate::shard::Shared;

pub struct Context {
    shared: Arc<Shared>,
    system: Arc<System>,
    /// By shard.
    wakers: Vec<Waker>,
    listener_settings: Vec<(Protocol, Security)>,
    is_stopping: AtomicBool,
    drained_shards: AtomicUsize,
}

impl Context {
    pub fn new(shared: Arc<Shared>, system: Arc<System>, wakers: Vec<Waker>, listeners: &[Listener]) -> Self {
        let listener_settings =
            listeners.iter().map(|listener| (listener.protocol, listener.security)).collect();
        let (is_stopping, drained_shards) = Default::default();
        Self { shared, system, wakers, listener_settings, is_stopping, drained_shards }
    }

    pub fn shared(&self) -> &Shared {
        &self.shared
    }

    pub(super) fn system(&self) -> &System {
        &self.system
    }

    pub fn wakers(&self) -> &[Waker] {
        &self.wakers
    }

    pub(super) fn listener_settings(&self, listener: usize) -> (Protocol, Security) {
        self.listener_settings[listener]
    }

    /// Tells every worker to finish the requests that it has received, and to return.
    pub fn stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.wakers.iter().for_each(Waker::wake);
    }

    #[inline]
    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    pub(super) fn note_drained(&self) {
        self.drained_shards.fetch_add(1, Relaxed);
    }

    pub(super) fn are_all_drained(&self) -> bool {
        self.drained_shards.load(Relaxed) == self.wakers.len()
    }
}
