//! What belongs to a shard's thread, and is lent to each of its parts: the time, what it has counted,
//! and what it wants done when the turn ends.

use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::expansion::Expansions;
use crate::access::Accounts;
use crate::base::counters::Counters;
use crate::base::operation::Now;
use crate::base::tenant::Tenant;
use crate::config::Config;
use crate::observe::hot_keys::HotKeys;
use crate::observe::latency::Latency;
use crate::observe::observer::Observer;
use crate::observe::peer::Peer;
use crate::observe::report::BeforeReset;
use crate::observe::tenant_counts::TenantCounters;
use crate::protocol::reply::{REPLY_BYTES_MAX, ReplyBuffer};
use crate::transfer::handover::InheritedState;

pub type ConnectionId = usize;

/// A connection on its way from the shard that accepted it to the one that will serve it.
pub struct AcceptedSocket {
    pub socket: OwnedFd,
    pub listener: usize,
    pub peer: Option<SocketAddr>,
    pub inherited: Option<Box<InheritedState>>,
}

/// Something for the driver to do.
pub enum Notice {
    /// The connection may read again.
    Read(ConnectionId),
    /// Close the socket, then call `Shard::forget`.
    Close(ConnectionId),
    /// The client has ended its input, and is sent little. Close it if it has gone altogether.
    Probe(ConnectionId),
    /// Its input has earned no reply, which would have acknowledged it.
    Acknowledge(ConnectionId),
    Wake(usize),
    Adopt(AcceptedSocket),
    /// The server has a new listener.
    Listen,
    /// A connection has come from another shard, with what the driver there had for it.
    Arrived(ConnectionId, Box<dyn Any + Send>),
}

pub struct Context {
    /// Never goes back, and is never an earlier second than that of a partition which has been seen.
    pub now: Now,
    pub counters: Counters,
    pub tenant_counters: TenantCounters,
    pub latency: Latency,
    pub before_reset: Option<Box<BeforeReset>>,
    pub hot_keys: HotKeys,
    pub observer: Observer,
    pub expansions: Expansions,
    /// By connection.
    pub peers: Vec<Peer>,
    pub notices: Vec<Notice>,
    /// Shards that have something to look at, though no message is sent to them.
    pub to_nudge: Vec<usize>,
    /// `None` unless text clients can log in.
    accounts: Option<Arc<Accounts>>,
    #[allow(clippy::vec_box, reason = "a room is lent out without being copied")]
    spare_rooms: Vec<Box<ReplyBuffer>>,
}

impl Context {
    pub fn new(
        shard: usize,
        now: Now,
        config: &Config,
        accounts: Option<Arc<Accounts>>,
        has_tenants: bool,
    ) -> Self {
        let mut counters = Counters::default();
        Self {
            now,
            observer: Observer::new(config, has_tenants, shard as u64, now, &mut counters),
            counters,
            tenant_counters: TenantCounters::default(),
            latency: Latency::default(),
            before_reset: None,
            hot_keys: HotKeys::new(now.micros, shard as u64),
            expansions: Expansions::default(),
            peers: Vec::new(),
            notices: Vec::new(),
            to_nudge: Vec::new(),
            accounts: accounts.filter(|_| config.auth_file.is_some()),
            spare_rooms: Vec::new(),
        }
    }

    pub fn has_account(&self, user: &[u8]) -> bool {
        self.accounts.as_ref().is_some_and(|accounts| accounts.has_user(user))
    }

    /// Lends room for rendering a reply outside the output. One on the stack would be zeroed each time.
    pub fn with_room(&mut self, work: impl FnOnce(&mut Self, &mut ReplyBuffer)) {
        let mut room = self.spare_rooms.pop().unwrap_or_else(|| Box::new([0; REPLY_BYTES_MAX]));
        work(self, &mut room);
        self.spare_rooms.push(room);
    }

    pub fn reset_stats(&mut self) {
        self.before_reset.get_or_insert_default().add(&self.counters, &self.latency);
        self.counters.reset();
        self.latency = Latency::default();
    }

    /// For a tenant that has been removed.
    pub fn forget_tenant(&mut self, tenant: Tenant) {
        self.tenant_counters.forget(tenant);
        self.hot_keys.forget(tenant);
        self.observer.forget(tenant, &mut self.counters, self.now);
    }
}
