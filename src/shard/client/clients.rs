//! All of a shard's connections, and the order in which they get their rounds.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use slab::Slab;

use super::connection::{Connection, Endpoint, Next, Reply};
use super::hold::Allowance;
use super::input::InputBuffers;
use super::reader::Work;
use super::transfers::{Action, Transfers};
use crate::base::counters::Event;
use crate::config::Config;
use crate::observe::report::ConnectionRow;
use crate::protocol::Parser;
use crate::shard::context::{ConnectionId, Context, Notice};
use crate::shard::output::{Output, Piece};
use crate::shard::route::{ROUND_REQUESTS_MAX, Router};
use crate::store::Pool;

/// The replies that a round aims for: at most this is left behind by a client that stops reading.
const ROUND_BYTES: usize = 64 << 10;
/// Rounds shrink as the buffers of stalled clients grow.
const BUFFERED_BYTES_TIGHT: usize = 2 << 20;
const ROUND_BYTES_WHEN_TIGHT: usize = 8 << 10;
const BUFFERED_BYTES_MAX: usize = 6 << 20;
const ROUND_REQUESTS_WHEN_OVER: usize = 4;

pub struct Clients {
    connections: Slab<Connection>,
    /// Those that wait for a round, oldest first.
    queue: VecDeque<ConnectionId>,
    /// Those whose socket may take more of its backlog.
    writable: Vec<ConnectionId>,
    broken: usize,
    /// The input and the unsent replies that they hold.
    buffered_bytes: usize,
    round_commands_max: usize,
    buffers: InputBuffers,
    allowance: Arc<Allowance>,
    transfers: Transfers,
    actions: Vec<(ConnectionId, Action)>,
}

impl Clients {
    pub fn new(config: &Config, pool: &Arc<Pool>) -> Self {
        let allowance = Allowance::new(pool, config.item_bytes_max, config.evictions);
        Self {
            connections: Slab::new(),
            queue: VecDeque::new(),
            writable: Vec::new(),
            broken: 0,
            buffered_bytes: 0,
            round_commands_max: config.requests_per_round.map_or(usize::MAX, |commands| commands as usize),
            buffers: InputBuffers::default(),
            transfers: Transfers::new(&allowance),
            allowance,
            actions: Vec::new(),
        }
    }

    pub fn open(&mut self, endpoint: Endpoint, parser: Parser, cx: &mut Context) -> ConnectionId {
        cx.counters.add(Event::Opened, endpoint.listener.is_some().into());
        self.connections.insert(Connection::new(endpoint, parser, cx.now.micros))
    }

    pub fn forget(&mut self, id: ConnectionId) {
        self.broken -= usize::from(self.connections.remove(id).is_broken());
        self.transfers.unwatch(id);
    }

    #[inline]
    pub fn read_limit(&mut self, id: ConnectionId) -> usize {
        self.connections[id].read_limit()
    }

    /// Whether new input could run at once, without overtaking any that waits.
    #[inline]
    pub fn is_ready(&self, id: ConnectionId) -> bool {
        self.queue.is_empty() && self.connections[id].is_ready()
    }

    /// Keeps what a round has not `taken` of new input. No input at all is the end of the stream.
    #[inline]
    pub fn receive(&mut self, id: ConnectionId, input: &[u8], taken: Option<usize>, cx: &mut Context) {
        cx.counters.add(Event::BytesRead, input.len());
        self.connections[id].receive(input, taken, &mut self.buffers, cx.now.micros);
        self.settle(id, cx);
    }

    #[inline]
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// The connection whose turn it is, with its input, or with none if it waits for more of a reply.
    pub fn dequeue(&mut self) -> Option<(ConnectionId, Option<BytesMut>)> {
        self.queue.pop_front().map(|id| (id, self.connections[id].dequeue()))
    }

    pub fn put_back(&mut self, id: ConnectionId, input: BytesMut, taken: usize, cx: &mut Context) {
        self.connections[id].put_back(input, taken);
        self.settle(id, cx);
    }

    /// Starts a round from `input`, if that holds one. Also returns how much of `input` it took.
    #[inline]
    pub fn read_round<'a>(
        &mut self,
        id: ConnectionId,
        input: &'a [u8],
        router: &mut Router,
        cx: &mut Context,
    ) -> (Work<'a>, usize) {
        let connection = &mut self.connections[id];
        let limits =
            (round_requests_max(self.buffered_bytes, connection.reply_len()), self.round_commands_max);
        connection.read_round(input, limits, &self.allowance, router, cx)
    }

    /// Goes on with an administrative command. The connection is settled by the caller or by its send.
    pub fn reply(&mut self, id: ConnectionId, reply: Reply, output: &mut Output, cx: &Context) {
        if let Some(bytes) = self.connections[id].reply(reply, cx.now.micros) {
            output.push(Piece::Owned(bytes.into()));
            output.seal(id);
        }
    }

    /// Ends the rounds that have nothing to send, or nobody to send it to.
    #[inline]
    pub fn end_silent_rounds(&mut self, output: &mut Output, cx: &mut Context) {
        if self.broken > 0 {
            output.silence(|id| self.connections[id].is_broken());
        }
        while let Some(id) = output.pop_silent() {
            self.connections[id].end_round(cx);
            self.settle(id, cx);
        }
    }

    #[inline]
    pub fn sent(
        &mut self,
        output: &Output,
        transmit: usize,
        accepted: Option<usize>,
        cx: &mut Context,
    ) -> bool {
        let id = output.transmits()[transmit].connection;
        cx.counters.add(Event::BytesWritten, accepted.unwrap_or(0));
        self.broken += usize::from(accepted.is_none());
        let has_rest = self.connections[id].sent(output, transmit, accepted, cx);
        self.settle(id, cx);
        has_rest
    }

    pub fn note_writable(&mut self, id: ConnectionId) {
        self.writable.push(id);
    }

    #[inline]
    pub fn resend_backlogs(&mut self, output: &mut Output) {
        while let Some(id) = self.writable.pop() {
            if let Some(backlog) = self.connections.get_mut(id).and_then(Connection::take_backlog) {
                backlog.into_iter().for_each(|piece| output.push(piece));
                output.seal(id);
            }
        }
    }

    /// Call it after anything about a connection has changed.
    #[inline]
    fn settle(&mut self, id: ConnectionId, cx: &mut Context) {
        if !self.connections[id].is_settled() {
            self.settle_fully(id, cx);
        }
    }

    fn settle_fully(&mut self, id: ConnectionId, cx: &mut Context) {
        match self.connections[id].settle(&mut self.buffers) {
            Next::Nothing => {}
            Next::Enqueue => self.queue.push_back(id),
            Next::Wait(shortage) => self.transfers.wait(id, shortage),
            Next::Close => return self.close(id, cx),
        }
        self.recount(id);
        let connection = &mut self.connections[id];
        if connection.holds_memory() {
            self.transfers.watch(id);
        }
        if connection.unpause() {
            cx.notices.push(Notice::Read(id));
        }
    }

    fn recount(&mut self, id: ConnectionId) {
        let (before, now) = self.connections[id].recount();
        self.buffered_bytes = self.buffered_bytes + now - before;
    }

    fn close(&mut self, id: ConnectionId, cx: &mut Context) {
        self.connections[id].close();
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
        let (mut actions, are_buffers_full) =
            (mem::take(&mut self.actions), self.buffered_bytes >= BUFFERED_BYTES_MAX);
        self.transfers.decide(&self.connections, are_buffers_full, cx.now.micros, &mut actions);
        for (id, action) in actions.drain(..) {
            let connection = &mut self.connections[id];
            match action {
                Action::Resume(pass) => connection.resume(pass, cx.now.micros),
                Action::Probe => self.writable.push(id),
                Action::RefuseTransfer | Action::Close => {
                    log::debug!("connection {}: dropping a slow transfer", connection.endpoint().descriptor);
                    cx.counters.count(Event::StalledDrop);
                    if matches!(action, Action::Close) || !connection.refuse_transfer() {
                        self.close(id, cx);
                    }
                }
            }
            self.settle(id, cx);
        }
        self.actions = actions;
    }

    pub fn close_idle(&mut self, timeout: Duration, cx: &mut Context) {
        let cutoff = cx.now.micros.saturating_sub(timeout.as_micros() as u64);
        let idle = self.connections.iter().filter(|(_, connection)| connection.is_idle_since(cutoff));
        for id in idle.map(|(id, _)| id).collect::<Vec<_>>() {
            cx.counters.count(Event::IdleKicked);
            self.close(id, cx);
        }
    }

    #[inline]
    pub fn has_backlogs_to_resend(&self) -> bool {
        !self.writable.is_empty()
    }

    pub fn sleep_micros_max(&self) -> u64 {
        self.transfers.sleep_micros_max()
    }

    /// Whether nothing that has been received is still to be run or answered.
    pub fn is_drained(&self) -> bool {
        !self.connections.iter().any(|(_, connection)| connection.has_work())
    }

    pub fn is_broken(&self, id: ConnectionId) -> bool {
        self.connections[id].is_broken()
    }

    pub fn count(&self) -> usize {
        self.connections.len()
    }

    pub fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    pub fn rows(&self, now_micros: u64) -> impl Iterator<Item = ConnectionRow> {
        self.connections.iter().filter_map(move |(_, connection)| connection.row(now_micros))
    }
}

#[inline]
fn round_requests_max(buffered_bytes: usize, reply_len: u16) -> usize {
    let bytes = match buffered_bytes {
        ..BUFFERED_BYTES_TIGHT => ROUND_BYTES,
        BUFFERED_BYTES_TIGHT..BUFFERED_BYTES_MAX => ROUND_BYTES_WHEN_TIGHT,
        _ => return ROUND_REQUESTS_WHEN_OVER,
    };
    if usize::from(reply_len) * ROUND_REQUESTS_MAX <= bytes {
        return ROUND_REQUESTS_MAX;
    }
    (bytes / usize::from(reply_len)).max(1)
}
