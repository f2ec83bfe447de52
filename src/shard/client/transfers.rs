//! Decides which waiting transfers go on, and which slow ones are dropped.
//!
//! A transfer is dropped only while others need its room, and only if its client is below the minimum
//! rate at two checks in a row. A reply whose values are on flash is not dropped, but reads them again. Each
//! shard decides for its own connections, and waits for no other.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

use slab::Slab;

use super::charge::{Charge, Shortage, TransferKind, TransferQuota};
use super::connection::{Connection, State};
use crate::shard::context::ConnectionId;
use crate::shard::piece::Piece;
use crate::store::Permit;

/// Room comes free on any shard, and nothing announces it. Polling also gives every shard an equal chance.
const ROOM_POLL_MICROS: u64 = 1_000;
const MEMORY_POLL_MICROS: u64 = 100;
const CHECK_MICROS: u64 = 20_000;
/// With this many waiting, slow clients get less time.
const OVERLOADED_WAITERS: usize = 64;
/// What each transfer that goes on is expected to take next.
const STEP_BYTES: usize = 256 << 10;
/// While a shard's buffers are over their limit, a client that holds this much of them is in the way.
const BUFFERED_BYTES_EACH_MAX: usize = 32 << 10;

pub enum TransferAction {
    Resume(Option<Permit>),
    /// Offer the socket its backlog again: it may have room without having said so.
    Probe,
    /// Let go of the values that can be read from flash again.
    Unload,
    RefuseTransfer,
    Close,
}

type Actions = Vec<(ConnectionId, TransferAction)>;

pub struct Transfers {
    quota: Arc<TransferQuota>,
    /// By kind, oldest first.
    awaiting_room: [VecDeque<ConnectionId>; 2],
    awaiting_memory: Vec<ConnectionId>,
    /// The permit goes to the oldest and the newest in turn, so that neither waits for the whole queue.
    permits_newest: bool,
    /// By kind. It lasts until nobody waits.
    is_overloaded: [bool; 2],
    poll_at: u64,
    /// Connections that hold memory, or did lately. True for those that were in the way at the last check.
    holders: BTreeMap<ConnectionId, bool>,
    check_at: u64,
}

impl Transfers {
    pub fn new(quota: &Arc<TransferQuota>) -> Self {
        let (awaiting_room, awaiting_memory, holders) = Default::default();
        Self {
            quota: Arc::clone(quota),
            awaiting_room,
            awaiting_memory,
            permits_newest: false,
            is_overloaded: [false; 2],
            poll_at: 0,
            holders,
            check_at: 0,
        }
    }

    pub fn watch(&mut self, id: ConnectionId) {
        self.holders.entry(id).or_default();
    }

    pub fn unwatch(&mut self, id: ConnectionId) {
        self.holders.remove(&id);
    }

    pub fn wait(&mut self, id: ConnectionId, connection: &Connection, shortage: Shortage) {
        match shortage {
            Shortage::Memory => self.awaiting_memory.push(id),
            Shortage::Room(kind) => {
                charge_of(connection).set_waiting(true);
                self.awaiting_room[kind as usize].push_back(id);
            }
        }
    }

    /// A waiting transfer is a holder too.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.holders.is_empty()
    }

    pub fn sleep_micros_max(&self) -> u64 {
        if self.is_idle() {
            u64::MAX
        } else if !self.awaiting_memory.is_empty() {
            MEMORY_POLL_MICROS
        } else if self.awaiting_room.iter().any(|queue| !queue.is_empty()) {
            ROOM_POLL_MICROS
        } else {
            CHECK_MICROS
        }
    }

    /// `are_buffers_full` says that the shard holds as much input and unsent replies as it may.
    pub fn decide(
        &mut self,
        connections: &Slab<Connection>,
        are_buffers_full: bool,
        now_micros: u64,
    ) -> Actions {
        let mut actions = Actions::new();
        if now_micros >= self.check_at {
            self.check_at = now_micros + CHECK_MICROS;
            self.check_holders(connections, are_buffers_full, now_micros, &mut actions);
        }
        if !self.awaiting_memory.is_empty() && !self.quota.is_freeing_memory() {
            actions.extend(self.awaiting_memory.drain(..).map(|id| (id, TransferAction::Resume(None))));
        }
        if now_micros >= self.poll_at {
            self.poll_at = now_micros + ROOM_POLL_MICROS;
            self.give_room(TransferKind::Upload, connections, &mut actions);
            self.give_room(TransferKind::Line, connections, &mut actions);
        }
        actions
    }

    fn give_room(&mut self, kind: TransferKind, connections: &Slab<Connection>, actions: &mut Actions) {
        let (queue, transit) = (&mut self.awaiting_room[kind as usize], self.quota.transit(kind));
        if queue.is_empty() {
            return;
        }
        let charge = |id: ConnectionId| charge_of(&connections[id]);
        let mut resume = |id, permit| {
            charge(id).set_waiting(false);
            actions.push((id, TransferAction::Resume(permit)));
        };
        // A tenant does not get both permits while another waits.
        let may_hold = |&id: &ConnectionId| {
            charge(id).has_tenant_a_permit() != Some(true) || !charge(id).do_other_tenants_wait()
        };
        let mut places = (0..queue.len()).filter(|&place| may_hold(&queue[place]));
        let mut permitted = None;
        if let Some(place) = if self.permits_newest { places.next_back() } else { places.next() }
            && transit.try_take_permit(Permit::Any)
        {
            let id = queue.remove(place).expect("it was found there");
            (self.permits_newest, permitted) = (!self.permits_newest, charge(id).tenant());
            resume(id, Some(Permit::Any));
        }
        let may_permit = |id: &ConnectionId| {
            let (connection, own) = (&connections[*id], charge(*id));
            let is_known = connection.traffic.was_answered();
            let is_due = match own.has_tenant_a_permit().map(|has| has || own.tenant() == permitted) {
                Some(false) => true,
                _ => is_known && !own.do_other_tenants_wait(),
            };
            // Two of the very largest values could not both finish within `-m`.
            is_due && connection.input.upload_len() <= self.quota.share(kind) / 2
        };
        if let Some(place) = queue.iter().rposition(may_permit)
            && transit.try_take_permit(Permit::Known)
        {
            resume(queue.remove(place).expect("it was found there"), Some(Permit::Known));
        }
        let (mut free, mut promised) =
            (self.quota.limit(kind).saturating_sub(transit.bytes()), BTreeMap::new());
        queue.retain(|&id| {
            if free < STEP_BYTES {
                return true;
            } else if let Some(tenant) = charge(id).tenant() {
                let held = promised.entry(tenant).or_insert_with(|| charge(id).tenant_bytes());
                if *held + 2 * STEP_BYTES > free {
                    return true;
                }
                *held += STEP_BYTES;
            }
            free -= STEP_BYTES;
            resume(id, None);
            false
        });
    }

    fn check_holders(
        &mut self,
        connections: &Slab<Connection>,
        are_buffers_full: bool,
        now_micros: u64,
        actions: &mut Actions,
    ) {
        self.holders.retain(|&id, _| connections[id].holds_memory());
        let quota = &self.quota;
        for (kind, is_overloaded) in
            [TransferKind::Upload, TransferKind::Line].into_iter().zip(&mut self.is_overloaded)
        {
            *is_overloaded =
                quota.transit(kind).waiting() >= if *is_overloaded { 1 } else { OVERLOADED_WAITERS };
        }
        // Whether it is the client that keeps a transfer or a reply from moving at the minimum rate.
        let is_slow = |connection: &Connection| match connection.state() {
            State::Idle => {
                let is_overloaded = |charge: &Charge| self.is_overloaded[charge.kind() as usize];
                connection
                    .progress
                    .is_behind(now_micros, connection.input.charge().is_some_and(is_overloaded))
            }
            // A socket takes replies in bursts, for which the shorter time would not do.
            State::Blocked => {
                !connection.backlog.awaits_send() && connection.progress.is_behind(now_micros, false)
            }
            _ => false,
        };
        // Slow clients that hold little between them are in nobody's way.
        let slow =
            || self.holders.keys().map(|&id| &connections[id]).filter(|connection| is_slow(connection));
        let part = |kind| quota.share(kind) / quota.pool().budget.partitions();
        let orphaned_bytes =
            if quota.is_contested(TransferKind::Upload) { orphaned_bytes(slow()) } else { 0 };
        let is_wanted_back =
            [(TransferKind::Upload, orphaned_bytes), (TransferKind::Line, 0)].map(|(kind, more)| {
                let charges =
                    slow().filter_map(|it| it.input.charge()).filter(|charge| charge.kind() == kind);
                quota.is_contested(kind) && charges.map(Charge::bytes).sum::<usize>() + more >= part(kind) / 8
            });
        // A reply can be dropped only with its connection, so that waits until replies alone fill the share.
        let are_replies_wanted_back = orphaned_bytes >= part(TransferKind::Upload);
        let is_in_the_way = |charge: &Charge| {
            charge.bytes() > 0 && is_wanted_back[charge.kind() as usize] && !charge.is_modest()
                || charge.has_permit() && quota.is_contested(charge.kind())
        };
        let has_flash = quota.pool().flash().is_some();
        let unloads = has_flash && quota.is_contested(TransferKind::Upload);
        for (&id, was_in_the_way) in &mut self.holders {
            let connection @ Connection { input, backlog, progress, .. } = &connections[id];
            let is_blocked = connection.state() == State::Blocked;
            if has_flash && !backlog.pieces().all(Piece::try_unpin) {
                actions.push((id, TransferAction::Probe));
            } else if unloads && backlog.can_unload(progress.idle_micros(now_micros)) {
                actions.push((id, TransferAction::Unload));
            }
            let has_replies_in_the_way = || {
                are_replies_wanted_back && backlog.orphans().next().is_some()
                    || are_buffers_full && connection.buffered_bytes() > BUFFERED_BYTES_EACH_MAX
            };
            let action = if !is_slow(connection) {
                None
            } else if input.charge().is_some_and(is_in_the_way) {
                // A line whose replies have begun cannot be refused any more.
                Some(if is_blocked && input.holds_line() {
                    TransferAction::Close
                } else {
                    TransferAction::RefuseTransfer
                })
            } else {
                (is_blocked && has_replies_in_the_way()).then_some(TransferAction::Close)
            };
            match (mem::replace(was_in_the_way, action.is_some()), action) {
                (true, Some(action)) => actions.push((id, action)),
                (false, Some(_)) if is_blocked => actions.push((id, TransferAction::Probe)),
                _ => {}
            }
        }
    }
}

fn charge_of(connection: &Connection) -> &Charge {
    connection.input.charge().expect("it waits for its transfer")
}

/// A value that several replies hold counts once.
fn orphaned_bytes<'a>(connections: impl Iterator<Item = &'a Connection>) -> usize {
    let orphans = connections.flat_map(|it| it.backlog.orphans()).map(|body| (Arc::as_ptr(body), body.len()));
    orphans.collect::<BTreeMap<_, _>>().values().sum()
}
