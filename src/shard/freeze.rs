//! Brings a shard to rest for a handover, and tells how far that has come.

use std::sync::Arc;

use super::client::Clients;
use super::context::Context;
use super::control::{Broadcasts, Tasks};
use super::route::Router;
use super::shared::Shared;

/// A handover gives a client that has more than this left to read some time for it.
const LONG_REPLY_BYTES: usize = 1 << 20;

pub struct Freeze<'a> {
    pub(super) clients: &'a mut Clients,
    pub(super) router: &'a Router,
    pub(super) broadcasts: &'a Broadcasts,
    pub(super) tasks: &'a mut Tasks,
    pub(super) shared: &'a Shared,
    pub(super) cx: &'a mut Context,
    pub(super) awaits_flash: bool,
}

impl Freeze<'_> {
    /// Whether a client is being sent a dump or much else, which a successor might not go on with.
    pub fn has_long_replies(self) -> bool {
        self.broadcasts.is_listing()
            || self.clients.iter().any(|(_, it)| it.has_more_reply() || it.backlog.len() > LONG_REPLY_BYTES)
    }

    /// From now on input is only kept.
    pub fn begin(self) {
        self.clients.freeze();
    }

    pub fn has_parked_rounds(self) -> bool {
        let has_routed = !self.router.is_idle() || !self.router.paused().is_empty();
        has_routed || self.clients.has_backlogs_to_resend() || self.awaits_flash
    }

    /// For when every shard is frozen. Keys that start with `prefixes` must not reach the successor.
    ///
    /// Returns whether every round and command that has started has been answered.
    pub fn abandon_purges(self, prefixes: &mut Vec<Arc<[u8]>>) -> bool {
        self.tasks.abandon_purges(prefixes, self.shared, self.cx);
        !self.broadcasts.awaits_results() && !self.clients.iter().any(|(_, it)| it.is_running())
    }
}
