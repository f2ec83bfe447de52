//! Moves a connection to another shard, between two of its rounds.
//!
//! The connection stops reading, and runs all that it has received. Once the driver can receive no more for
//! it, it goes whole through the other shard's inbox: with its login, an unfinished command, unsent replies,
//! and its socket. So one shard has it at a time, and nothing has to be put back in order.

use std::any::Any;

use super::balance::ThreadLoad;
use super::client::Clients;
use super::context::{ConnectionId, Context};
use super::control::Broadcasts;
use super::message::Message;
use super::shared::Shared;

/// All shards publish their loads as a second begins. By this time they have.
const CHOOSE_AFTER_MICROS: u64 = 50_000;

#[derive(Default)]
pub struct MigrationState {
    was_busy: bool,
    choose_at: Option<u64>,
    /// With the shard that is to take it.
    departing: Option<(ConnectionId, usize)>,
}

impl MigrationState {
    #[inline]
    pub fn can_depart(&self, clients: &Clients) -> bool {
        self.departing.is_some_and(|(id, _)| clients.get(id).can_migrate())
    }

    pub fn sleep_micros_max(&self, now_micros: u64) -> u64 {
        self.choose_at.map_or(u64::MAX, |at| at.saturating_sub(now_micros))
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.departing.take_if(|&mut (departing, _)| departing == id);
    }
}

/// What a driver does for it, after a turn and its notices.
pub struct Migration<'a> {
    pub(super) shard: usize,
    pub(super) state: &'a mut MigrationState,
    pub(super) clients: &'a mut Clients,
    pub(super) broadcasts: &'a Broadcasts,
    pub(super) shared: &'a Shared,
    pub(super) cx: &'a mut Context,
}

impl Migration<'_> {
    /// Call it as each second begins.
    pub fn note_load(&mut self, load: ThreadLoad) {
        self.cancel();
        self.shared.balance.publish(self.shard, load);
        // With -N the operator has tied each connection to the shard of its queue.
        let is_busy = load.is_busy() && self.shared.shards() > 1 && self.shared.config.napi_ids == 0;
        if is_busy && !self.state.was_busy {
            // What the connections did while it was not busy says nothing about now.
            self.clients.take_work();
        }
        self.state.was_busy = is_busy;
        self.state.choose_at = is_busy.then_some(self.cx.now.micros + CHOOSE_AFTER_MICROS);
    }

    /// The connection for which the driver is to stop receiving, and then to call `depart`.
    #[inline]
    pub fn departing(&mut self) -> Option<ConnectionId> {
        if self.state.choose_at.take_if(|at| self.cx.now.micros >= *at).is_some() {
            self.choose();
        }
        self.state.departing.map(|(id, _)| id)
    }

    #[cold]
    fn choose(&mut self) {
        let work = self.clients.take_work().into_iter();
        let work: Vec<_> = work.map(|(id, work)| (id, work, self.may_move(id))).collect();
        if let Some((id, target)) = self.shared.balance.choose(self.shard, &work, self.shared.topology()) {
            self.begin(id, target);
        }
    }

    /// Datagrams, watchers and followers have state in their shard.
    fn may_move(&self, id: ConnectionId) -> bool {
        self.cx.peers[id].listener.is_some()
            && self.clients.get(id).is_open()
            && !self.broadcasts.is_follower(id)
    }

    /// It does nothing for a connection that cannot move.
    pub fn begin(&mut self, id: ConnectionId, target: usize) {
        self.cancel();
        if self.may_move(id) && target != self.shard {
            self.clients.hold_input(id, true, self.cx);
            self.state.departing = Some((id, target));
        }
    }

    /// Call it also when the server stops serving.
    pub fn cancel(&mut self) {
        self.state.choose_at = None;
        if let Some((id, _)) = self.state.departing.take() {
            self.clients.hold_input(id, false, self.cx);
        }
    }

    /// Sends the connection off if it is between two rounds. The shard must have had all that the driver has
    /// received for it. The other shard's driver gets `transport` in a `Notice::Arrived`.
    pub fn depart(&mut self, transport: impl FnOnce() -> Box<dyn Any + Send>) {
        let Some((id, target)) = self.state.departing else { return };
        if !self.may_move(id) {
            self.cancel();
        } else if self.state.can_depart(self.clients) {
            self.state.departing = None;
            self.shared.balance.note_departure();
            log::trace!("{} moves from shard {} to {target}", self.cx.peers[id], self.shard);
            let migrant = Box::new(self.clients.remove(id, self.cx));
            self.shared.send(target, Message::Migrate(migrant, transport()), self.cx);
        }
    }
}
