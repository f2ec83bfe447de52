//! All of a shard's connections, and the order in which they get their rounds.

use std::any::Any;
use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use bytes::BytesMut;
use slab::Slab;

use super::acks::AckSchedule;
use super::backlog;
use super::buffers::InputBuffers;
use super::charge::TransferQuota;
use super::connection::{Connection, Next, Reply, State};
use super::gate::Gate;
use super::history::ClientHistory;
use super::migrant::Migrant;
use super::queue::RoundQueue;
use super::reader::{Limits, Work};
use super::traffic::{BUFFERED_BYTES_MAX, BUFFERED_BYTES_TIGHT};
use super::transfers::{TransferAction, Transfers};
use crate::base::counters::Event;
use crate::config::Config;
use crate::observe::peer::{CloseReason, Peer};
use crate::protocol::Parser;
use crate::shard::context::{ConnectionId, Context, Notice};
use crate::shard::output::{Output, Transmit};
use crate::shard::piece::Piece;
use crate::shard::route::Router;
use crate::store::Pool;

/// Beyond these, more input is likely to be there already.
const FINAL_SENDS_MAX: usize = 4;

pub struct Clients {
    connections: Slab<Connection>,
    queue: RoundQueue,
    /// Those whose socket may take more of its backlog, oldest first.
    writable: VecDeque<ConnectionId>,
    acks: AckSchedule,
    /// They are about to go to a successor.
    is_frozen: bool,
    broken: usize,
    /// The input and the unsent replies that they hold.
    buffered_bytes: usize,
    round_commands_max: usize,
    buffers: InputBuffers,
    quota: Arc<TransferQuota>,
    transfers: Transfers,
    gate: Gate,
    history: ClientHistory,
}

impl Clients {
    pub fn new(shard: usize, config: &Config, pool: &Arc<Pool>, gate: Gate) -> Self {
        let quota = TransferQuota::new(pool, shard, config.item_bytes_max, config.evictions);
        Self {
            connections: Slab::new(),
            queue: RoundQueue::default(),
            writable: VecDeque::new(),
            acks: AckSchedule::default(),
            is_frozen: false,
            broken: 0,
            buffered_bytes: 0,
            round_commands_max: config.requests_per_round.map_or(usize::MAX, |commands| commands as usize),
            buffers: InputBuffers::default(),
            transfers: Transfers::new(&quota),
            quota,
            gate,
            history: ClientHistory::default(),
        }
    }

    pub fn open(&mut self, mut peer: Peer, mut parser: Parser, cx: &mut Context) -> ConnectionId {
        self.gate.bar(&mut peer, &mut parser);
        if peer.listener.is_some() {
            cx.counters.count(Event::Opened);
            log::trace!("{peer} opened");
            cx.observer.note_connection(&peer, None, cx.now);
        }
        self.insert(Connection::new(parser, cx.now.micros), peer, cx)
    }

    fn insert(&mut self, connection: Connection, peer: Peer, cx: &mut Context) -> ConnectionId {
        self.buffered_bytes += connection.buffered_bytes();
        let id = self.connections.insert(connection);
        cx.peers.resize_with(cx.peers.len().max(id + 1), Peer::default);
        cx.peers[id] = peer;
        id
    }

    /// For a connection that has closed, or is to migrate.
    pub fn remove(&mut self, id: ConnectionId, cx: &mut Context) -> Migrant {
        debug_assert!(!self.queue.contains(id), "its id would start a round of the next connection");
        let mut connection = self.connections.remove(id);
        connection.catch_up(cx);
        assert!(connection.state() == State::Closed || connection.can_migrate(), "it is in use");
        self.broken -= usize::from(connection.is_broken());
        self.buffered_bytes -= connection.buffered_bytes();
        self.transfers.unwatch(id);
        Migrant { connection, peer: mem::take(&mut cx.peers[id]), now: cx.now }
    }

    pub fn take_in(&mut self, migrant: Migrant, transport: Box<dyn Any + Send>, cx: &mut Context) {
        let Migrant { mut connection, peer, now } = migrant;
        cx.now = cx.now.later(now);
        cx.counters.count(Event::Migrated);
        let is_blocked = connection.state() == State::Blocked;
        if is_blocked {
            connection.backlog.await_send();
        }
        let id = self.insert(connection, peer, cx);
        self.acks.note_unanswered(id);
        self.writable.extend(is_blocked.then_some(id));
        cx.notices.push(Notice::Arrived(id, transport));
        self.hold_input(id, false, cx);
        self.close_if_revoked(id, cx);
    }

    pub fn hold_input(&mut self, id: ConnectionId, is_held: bool, cx: &mut Context) {
        self.connections[id].input.hold(is_held);
        self.settle(id, cx);
    }

    /// An estimate of what each connection has cost since the last call.
    pub fn take_work(&mut self) -> Vec<(ConnectionId, u64)> {
        self.connections.iter_mut().map(|(id, connection)| (id, connection.traffic.take_work())).collect()
    }

    pub fn get(&self, id: ConnectionId) -> &Connection {
        &self.connections[id]
    }

    pub(super) fn get_mut(&mut self, id: ConnectionId) -> &mut Connection {
        &mut self.connections[id]
    }

    pub(super) fn at_gate(&mut self, id: ConnectionId) -> (&mut Gate, &mut Connection) {
        (&mut self.gate, &mut self.connections[id])
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (ConnectionId, &Connection)> {
        self.connections.iter()
    }

    fn ids_where(&self, is_wanted: impl Fn(&Connection) -> bool) -> Vec<ConnectionId> {
        self.iter().filter(|(_, connection)| is_wanted(connection)).map(|(id, _)| id).collect()
    }

    pub fn has_buffer_room(&self) -> bool {
        self.buffered_bytes < BUFFERED_BYTES_TIGHT / 2
    }

    /// Whether new input could run at once from where it lies, without overtaking any that waits.
    #[inline]
    pub fn is_ready(&self, id: ConnectionId) -> bool {
        let is_idle = self.get(id).state() == State::Idle && self.get(id).input.is_caught_up();
        self.queue.len() == 0 && is_idle && !self.is_throttled(id)
    }

    #[inline]
    fn is_throttled(&self, id: ConnectionId) -> bool {
        self.queue.is_throttling() && self.get(id).traffic.has_written() && !self.get(id).has_more_reply()
    }

    /// Holds back, or lets go, the connections that write. Those that only read go on either way.
    pub fn throttle_writers(&mut self, is_on: bool) {
        self.queue.set_throttling(is_on);
    }

    pub fn has_throttled(&self) -> bool {
        self.queue.has_held_back()
    }

    /// Keeps what a round has not `taken` of new input. No input at all is the end of the stream.
    #[inline]
    pub fn receive(&mut self, id: ConnectionId, input: &[u8], taken: Option<usize>, cx: &mut Context) {
        cx.counters.add(Event::BytesRead, input.len());
        let connection = &mut self.connections[id];
        connection.count_input(input.len(), cx.now.micros);
        connection.input.receive(input, taken, &mut self.buffers);
        if input.is_empty() && connection.input.is_half_closed() {
            cx.notices.push(Notice::Probe(id));
        }
        self.settle(id, cx);
    }

    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// The connection whose turn it is, with its input, or with none if it waits for more of a reply.
    ///
    /// `None` if it is held back instead.
    pub fn dequeue(&mut self, cx: &mut Context) -> Option<(ConnectionId, Option<BytesMut>)> {
        let id = self.queue.pop()?;
        if self.is_throttled(id) {
            cx.counters.count(Event::FlashThrottled);
            self.queue.hold_back(cx.peers[id].tenant, id);
            return None;
        }
        Some((id, self.connections[id].dequeue()))
    }

    /// Says that a connection's round has paused, or goes on again.
    pub fn set_paused(&mut self, id: ConnectionId, is_paused: bool, cx: &Context) {
        self.connections[id].set_paused(is_paused, cx.now.micros);
    }

    /// Lets a paused round go on out of turn, unless its replies are still on their way to the socket.
    /// Returns those that the socket has not taken.
    pub fn interrupt_pause(&mut self, id: ConnectionId, cx: &Context) -> Option<VecDeque<Piece>> {
        let backlog = self.connections[id].unblock().or_else(|| {
            self.queue.remove(cx.peers[id].tenant, id)?;
            self.connections[id].dequeue();
            Some(VecDeque::new())
        })?;
        self.set_paused(id, false, cx);
        Some(backlog)
    }

    pub fn restart_progress(&mut self, id: ConnectionId, cx: &Context) {
        self.connections[id].progress.restart(cx.now.micros);
    }

    /// Closes a connection whose replies wait for values from flash, and cannot have them.
    pub fn abort(&mut self, id: ConnectionId, cx: &mut Context) {
        log::debug!("{}: cannot finish a reply from flash", cx.peers[id]);
        cx.counters.count(Event::StalledDrop);
        self.connections[id].abandon_round();
        self.close(id, Some(CloseReason::Stalled), cx);
    }

    pub fn put_back(&mut self, id: ConnectionId, input: BytesMut, taken: usize, cx: &mut Context) {
        self.connections[id].input.put_back(input, taken);
        self.settle(id, cx);
    }

    /// Starts a round from `input`, if that holds one. Also returns how much of `input` it took.
    #[inline(always)]
    pub fn read_round<'a>(
        &mut self,
        id: ConnectionId,
        input: &'a [u8],
        router: &mut Router,
        cx: &mut Context,
    ) -> (Work<'a>, usize) {
        let connection = &mut self.connections[id];
        let limits = Limits {
            requests_max: connection.traffic.round_requests_max(self.buffered_bytes),
            commands_max: self.round_commands_max,
            skips_reads: connection.is_broken(),
        };
        let (work, taken) = connection.read_round(input, (limits, &self.quota), router, cx);
        if matches!(work, Work::Nothing) {
            self.acks.note_unanswered(id);
        }
        (work, taken)
    }

    /// Goes on with an administrative command. The connection is settled by the caller or by its send.
    pub fn reply(&mut self, id: ConnectionId, reply: Reply, output: &mut Output, cx: &mut Context) {
        let reply = match reply {
            Reply::LoggedIn(user, dialect) => {
                self.gate.log_in((id, &mut self.connections[id]), (&user, &dialect), cx)
            }
            reply => reply,
        };
        if let Some(pieces) = self.connections[id].reply(reply, cx.now.micros) {
            pieces.into_iter().for_each(|bytes| output.push(Piece::Owned(bytes)));
            output.seal(id);
        }
    }

    /// Ends the rounds that have nothing to send, or nobody to send it to, and has their input acknowledged.
    #[inline]
    pub fn end_silent_rounds(&mut self, output: &mut Output, cx: &mut Context) {
        if self.broken > 0 {
            output.silence(|id| self.connections[id].is_broken());
        }
        while let Some(id) = output.pop_silent() {
            self.connections[id].end_round(cx);
            self.connections[id].acks.note_silent_round();
            self.acks.note_unanswered(id);
            self.settle(id, cx);
        }
        if !self.acks.is_empty() {
            self.acknowledge(cx);
        }
    }

    fn acknowledge(&mut self, cx: &mut Context) {
        let now_micros = cx.now.micros;
        self.acks.run(cx, |id| self.connections.get_mut(id)?.take_ack(now_micros));
    }

    #[inline]
    pub fn sent(
        &mut self,
        output: &Output,
        number: usize,
        accepted: Option<usize>,
        cx: &mut Context,
    ) -> bool {
        let transmit @ &Transmit { connection: id, .. } = &output.transmits()[number];
        cx.counters.add(Event::BytesWritten, accepted.unwrap_or(0));
        self.broken += usize::from(accepted.is_none());
        let has_rest = self.connections[id].sent(output, transmit, accepted, cx);
        self.settle(id, cx);
        has_rest
    }

    #[inline]
    pub fn are_sends_final(&self, transmits: &[Transmit]) -> bool {
        let is_final = |it: &Transmit| self.connections[it.connection].is_send_final(it.len);
        transmits.len() <= FINAL_SENDS_MAX && transmits.iter().all(is_final)
    }

    pub fn note_writable(&mut self, id: ConnectionId) {
        if self.connections.get_mut(id).is_some_and(|connection| connection.backlog.await_send()) {
            self.writable.push_back(id);
        }
    }

    #[inline]
    pub fn resend_backlogs(&mut self, output: &mut Output) {
        while let Some(id) = self.writable.pop_front_if(|_| !output.has_enough_to_send()) {
            if let Some(pieces) = self.connections.get_mut(id).and_then(Connection::unblock) {
                backlog::resend(id, pieces, output);
            }
        }
    }

    /// Keeps the large replies that are too much for this turn, and sends them in order in the next ones.
    #[inline]
    pub fn postpone_excess(&mut self, output: &mut Output, cx: &mut Context) {
        if output.has_enough_to_send() {
            output.postpone_excess(|id, backlog| {
                self.connections[id].block(backlog);
                self.note_writable(id);
                self.settle(id, cx);
            });
        }
    }

    /// Call it after anything about a connection has changed.
    #[inline]
    pub(super) fn settle(&mut self, id: ConnectionId, cx: &mut Context) {
        if !self.connections[id].is_settled() {
            self.settle_fully(id, cx);
        }
    }

    fn settle_fully(&mut self, id: ConnectionId, cx: &mut Context) {
        match self.connections[id].settle(&mut self.buffers) {
            Next::Nothing => {}
            Next::Enqueue => self.queue.push(cx.peers[id].tenant, id),
            Next::Wait(shortage) => self.transfers.wait(id, &self.connections[id], shortage),
            Next::Close => return self.close(id, None, cx),
        }
        self.recount(id);
        let connection = &mut self.connections[id];
        if connection.holds_memory() {
            self.transfers.watch(id);
        }
        if connection.input.unpause() {
            cx.notices.push(Notice::Read(id));
        }
    }

    fn recount(&mut self, id: ConnectionId) {
        let (before, now) = self.connections[id].recount();
        self.buffered_bytes = self.buffered_bytes + now - before;
    }

    fn close(&mut self, id: ConnectionId, reason: Option<CloseReason>, cx: &mut Context) {
        let reason = self.connections[id].close(reason, &mut self.buffers, cx);
        self.history.note_closed(&cx.peers[id], &self.connections[id].traffic, cx.now.micros);
        if cx.peers[id].listener.is_some() {
            log::trace!("{} closed: {}", cx.peers[id], reason.name());
            cx.observer.note_connection(&cx.peers[id], Some(reason), cx.now);
        }
        self.recount(id);
        cx.notices.push(Notice::Close(id));
    }

    /// Lets waiting transfers go on, and drops slow ones that are in the way.
    #[inline]
    pub fn manage_transfers(&mut self, cx: &mut Context) {
        if !self.transfers.is_idle() {
            self.act_on_transfers(cx);
        }
    }

    fn act_on_transfers(&mut self, cx: &mut Context) {
        let are_buffers_full = self.buffered_bytes >= BUFFERED_BYTES_MAX;
        for (id, action) in self.transfers.decide(&self.connections, are_buffers_full, cx.now.micros) {
            let connection = &mut self.connections[id];
            match action {
                TransferAction::Resume(permit) => connection.resume(permit, cx.now.micros),
                TransferAction::Probe => self.note_writable(id),
                TransferAction::Unload if self.is_frozen => {}
                TransferAction::Unload => connection.backlog.unload(),
                TransferAction::RefuseTransfer | TransferAction::Close => {
                    log::debug!("{}: dropping a slow transfer", cx.peers[id]);
                    cx.counters.count(Event::StalledDrop);
                    match action {
                        TransferAction::Close => self.close(id, Some(CloseReason::Stalled), cx),
                        _ => connection.input.refuse_transfer(),
                    }
                }
            }
            self.settle(id, cx);
        }
    }

    /// False if it is closing already.
    pub fn ask_to_close(&mut self, id: ConnectionId, reason: CloseReason, cx: &mut Context) -> bool {
        let is_new = self.connections[id].ask_to_close(reason);
        if is_new {
            if reason == CloseReason::Revoked {
                log::debug!("closing {}: its access has been revoked", cx.peers[id]);
            }
            self.settle_fully(id, cx);
        }
        is_new
    }

    /// Call it before any round of a turn, so that no request starts once its account has been removed.
    #[inline]
    pub fn follow_reloads(&mut self, cx: &mut Context) {
        if self.gate.take_news(&mut self.history, cx) {
            self.ids_where(|_| true).into_iter().for_each(|id| self.close_if_revoked(id, cx));
        }
    }

    #[cold]
    fn close_if_revoked(&mut self, id: ConnectionId, cx: &mut Context) {
        if self.gate.is_revoked(id, &self.connections[id], cx) {
            self.ask_to_close(id, CloseReason::Revoked, cx);
        }
    }

    /// A successor takes only replies that are in memory, so those that were unloaded are read again.
    pub fn freeze(&mut self) {
        self.is_frozen = true;
        self.ids_where(|it| it.backlog.has_unloaded()).into_iter().for_each(|id| self.note_writable(id));
    }

    #[inline]
    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    /// Call it before the tenants' figures are read.
    pub fn catch_up(&mut self, cx: &mut Context) {
        if self.gate.has_tenants() {
            self.connections.iter_mut().for_each(|(_, connection)| connection.catch_up(cx));
        }
    }

    /// Call it once a second.
    pub fn age(&mut self, config: &Config, cx: &mut Context) {
        debug_assert_eq!(self.buffered_bytes, self.iter().map(|(_, it)| it.buffered_bytes()).sum::<usize>());
        self.quota.pages().empty();
        if self.history.age(cx.now.micros) {
            self.connections.iter_mut().for_each(|(_, connection)| connection.traffic.begin_window());
        }
        let Some(timeout) = config.idle_timeout else { return };
        let cutoff = cx.now.micros.saturating_sub(timeout.as_micros() as u64);
        for id in self.ids_where(|connection| connection.is_idle_since(cutoff)) {
            cx.counters.count(Event::IdleKicked);
            self.close(id, Some(CloseReason::IdleTimeout), cx);
        }
    }

    #[inline]
    pub fn has_backlogs_to_resend(&self) -> bool {
        !self.writable.is_empty()
    }

    pub fn sleep_micros_max(&self) -> u64 {
        self.transfers.sleep_micros_max().min(self.acks.sleep_micros_max())
    }

    /// Whether nothing that has been received is still to be run or answered.
    pub fn is_drained(&self) -> bool {
        self.writable.is_empty() && !self.connections.iter().any(|(_, connection)| connection.has_work())
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    pub fn history(&self) -> &ClientHistory {
        &self.history
    }
}
