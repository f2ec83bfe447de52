//! What the connections of one tenant share, on whichever shards they are. It outlasts reloads.
//!
//! Each decision is one read-modify-write or tolerates lag, so accesses are relaxed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use crossbeam_utils::CachePadded;

use crate::base::tenant::Tenant;

/// A tenant's part of what all transfers of one kind hold, and of those that wait.
#[derive(Default)]
pub struct TransferUse {
    pub bytes: AtomicUsize,
    pub permits: AtomicUsize,
    pub waiting: AtomicUsize,
}

pub struct TenantState {
    pub number: Tenant,
    pub name: Arc<str>,
    /// `stats detail on`.
    pub records_detail: AtomicBool,
    pub watchers: AtomicUsize,
    /// Of its uploads, and of its long lines.
    pub transfers: CachePadded<[TransferUse; 2]>,
    connections: AtomicU32,
    connections_max: AtomicU32,
}

impl TenantState {
    pub fn new(number: Tenant, name: &str, records_detail: bool) -> Self {
        Self {
            number,
            name: name.into(),
            records_detail: records_detail.into(),
            watchers: AtomicUsize::new(0),
            transfers: CachePadded::default(),
            connections: AtomicU32::new(0),
            connections_max: AtomicU32::new(u32::MAX),
        }
    }

    pub fn connections(&self) -> u32 {
        self.connections.load(Relaxed)
    }

    pub fn connections_max(&self) -> Option<u32> {
        Some(self.connections_max.load(Relaxed)).filter(|&count| count != u32::MAX)
    }

    /// Connections beyond a new limit stay.
    pub fn limit_connections(&self, count: Option<u32>) {
        self.connections_max.store(count.unwrap_or(u32::MAX), Relaxed);
    }
}

/// One connection's place among its tenant's `max_connections`.
pub struct Seat(Arc<TenantState>);

impl Seat {
    pub fn try_take(tenant: &Arc<TenantState>) -> Option<Self> {
        let take = |count| (count < tenant.connections_max.load(Relaxed)).then_some(count + 1);
        tenant.connections.fetch_update(Relaxed, Relaxed, take).ok().map(|_| Self(Arc::clone(tenant)))
    }

    /// For a connection that had one in the server's predecessor.
    pub fn take(tenant: &Arc<TenantState>) -> Self {
        tenant.connections.fetch_add(1, Relaxed);
        Self(Arc::clone(tenant))
    }

    pub fn tenant(&self) -> &Arc<TenantState> {
        &self.0
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.connections.fetch_sub(1, Relaxed);
    }
}
