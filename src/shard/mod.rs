//! One shard: a thread's connections, the route of their requests, and the care of one partition.
//!
//! It is fed bytes and the time, and touches no socket or clock, so one thread can simulate any
//! number of shards and every driver runs the same code. A driver repeats these steps:
//!
//! 1. [`Shard::set_time`], then [`Shard::sent`] for each transmit of the last turn;
//! 2. [`Shard::turn`] with what has been received;
//! 3. act on the notices, send the transmits, and wait no longer than [`Shard::sleep`] allows.
//!
//! [`Shard`] only wires its parts together.

mod balance;
mod client;
mod compression;
mod context;
mod control;
mod expansion;
mod flash;
mod freeze;
mod message;
mod migration;
mod output;
mod piece;
mod replies;
mod route;
mod shared;
mod tenancy;

use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Sender;

pub use balance::ThreadLoad;
pub use client::{BULK_READ_BYTES, ConnectionHandle, SEGMENT_BYTES_MAX, WIDE_READ_BYTES};
pub use context::{AcceptedSocket, ConnectionId, Notice};
pub use flash::Job;
pub use freeze::Freeze;
pub use message::{Message, Requester, Task, TaskResult};
pub use migration::Migration;
pub use output::{Output, Transmit};
pub use route::RoundBatch;
pub use shared::{Host, Shared};
pub use tenancy::Tenancy;

use self::client::{Clients, Gate, Reply, Watching, Work};
use self::compression::Compression;
use self::context::Context;
use self::control::{Broadcasts, Inventory, Tasks};
use self::flash::FlashReads;
use self::migration::MigrationState;
use self::route::{Housekeeping, Router, Staged};
use crate::base::counters::{Counters, Event};
use crate::base::operation::{Now, SizeLimit};
use crate::config::Protocol;
use crate::observe::peer::{Peer, Viewer};
use crate::observe::report::Report;
use crate::protocol::{Group, Parser};
use crate::store::Store;
use crate::transfer::handover::Wanted;
use crate::transfer::intake::Delivery;

/// How soon to look again while requests wait for memory to be freed.
const STARVED_RETRY_MICROS: u64 = 100;

pub struct Shard {
    number: usize,
    shared: Arc<Shared>,
    cx: Context,
    clients: Clients,
    watching: Watching,
    router: Router,
    staged: Staged<'static>,
    output: Output,
    housekeeping: Housekeeping,
    compression: Option<Box<Compression>>,
    flash: Option<Box<FlashReads>>,
    broadcasts: Broadcasts,
    tasks: Tasks,
    migration: MigrationState,
    last_tick: u32,
}

impl Shard {
    pub fn new(number: usize, shared: &Arc<Shared>, now: Now) -> Self {
        let Shared { config, pool, partitions, .. } = &**shared;
        Self {
            number,
            shared: Arc::clone(shared),
            cx: Context::new(number, now, config, shared.accounts.clone(), pool.tenants().is_some()),
            clients: Clients::new(
                number,
                config,
                pool,
                Gate::new(shared.accounts.clone(), shared.tenancy.clone()),
            ),
            watching: Watching::default(),
            router: Router::new(number, partitions, pool, config),
            staged: Staged::default(),
            output: Output::new(),
            housekeeping: Housekeeping::new(number, pool),
            compression: Compression::new(number, shared),
            flash: FlashReads::new(number, pool),
            broadcasts: Broadcasts::new(number, shared.shards()),
            tasks: Tasks::new(number),
            migration: MigrationState::default(),
            last_tick: now.seconds,
        }
    }

    /// Unless it is a datagram, [`ConnectionHandle::admit`] or `attach` must come before its input.
    pub fn open(&mut self, peer: Peer, protocol: Protocol) -> ConnectionId {
        let Shared { config, accounts, .. } = &*self.shared;
        let size_limit = SizeLimit::new(config.item_bytes_max, config.cas);
        let parser = Parser::new(protocol, size_limit, accounts.is_some());
        let is_datagram = peer.listener.is_none();
        let id = self.clients.open(peer, parser, &mut self.cx);
        if is_datagram {
            self.connection(id).admit(Vec::new);
        }
        id
    }

    #[inline]
    pub fn connection(&mut self, id: ConnectionId) -> ConnectionHandle<'_> {
        ConnectionHandle { id, clients: &mut self.clients, cx: &mut self.cx }
    }

    pub fn connections(&self) -> Vec<ConnectionId> {
        self.clients.iter().map(|(id, _)| id).collect()
    }

    /// Frees the id of a connection, once the driver has acted on its [`Notice::Close`].
    pub fn forget(&mut self, id: ConnectionId) {
        self.clients.remove(id, &mut self.cx);
        self.migration.forget(id);
        self.watching.forget(id);
        self.broadcasts.forget(id);
        self.router.forget(id);
    }

    /// The time must have been read after the input of the coming turn arrived.
    #[inline]
    pub fn set_time(&mut self, now: Now) {
        self.cx.now = self.cx.now.later(now);
    }

    /// Runs what can be run. An empty input is the end of its connection's stream.
    pub fn turn<'a>(&mut self, inputs: impl Iterator<Item = (ConnectionId, &'a [u8])>) {
        self.output.clear();
        if self.last_tick != self.cx.now.seconds {
            self.tick();
        }
        self.clients.follow_reloads(&mut self.cx);
        if self.clients.is_frozen() {
            self.finish_paused_rounds();
        }
        self.clients.resend_backlogs(&mut self.output);
        self.read_inbox();
        if let Some(flash) = &self.flash {
            self.clients.throttle_writers(flash.is_behind(self.cx.now.micros));
        }
        self.router.run_parked(&mut self.output, &mut self.cx);
        self.run_queue();

        let mut staged = mem::take(&mut self.staged).recycle();
        for (id, input) in inputs {
            let is_ready = !input.is_empty() && self.clients.is_ready(id) && self.can_start_round();
            let taken = is_ready.then(|| self.start_round(id, input, &mut staged));
            self.clients.receive(id, input, taken, &mut self.cx);
        }
        self.router.run(&mut staged, &mut self.output, &mut self.cx);
        self.staged = staged.recycle();
        self.run_queue();

        self.router.run_parked(&mut self.output, &mut self.cx);
        if let Some(flash) = &mut self.flash {
            flash.run(&mut self.router, &mut self.clients, &mut self.output, &mut self.cx);
        }
        while let Some(id) = self.router.pop_paused() {
            self.clients.set_paused(id, true, &self.cx);
        }
        self.clients.end_silent_rounds(&mut self.output, &mut self.cx);
        self.clients.postpone_excess(&mut self.output, &mut self.cx);
        self.run_housekeeping();
        self.clients.manage_transfers(&mut self.cx);
        if self.cx.observer.is_watched()
            && self.watching.feed(&mut self.clients, &mut self.output, &mut self.cx)
        {
            self.cx.to_nudge.push(self.number);
        }
        self.shared.send_nudges(&mut self.cx);
    }

    /// A successor can take over unsent replies, but not the rest of a round.
    #[cold]
    fn finish_paused_rounds(&mut self) {
        for id in self.router.paused() {
            if let backlog @ Some(_) = self.clients.interrupt_pause(id, &self.cx) {
                self.router.resume(id, backlog);
            }
        }
    }

    #[inline]
    fn can_start_round(&self) -> bool {
        let is_starved = || {
            self.shared.pool.budget.is_starved() && self.flash.as_ref().is_none_or(|it| it.stops_readers())
        };
        !(self.clients.is_frozen() || self.output.is_full() || self.router.is_full() || is_starved())
    }

    /// Returns how much of `input` it took.
    #[inline]
    fn start_round<'a>(&mut self, id: ConnectionId, input: &'a [u8], staged: &mut Staged<'a>) -> usize {
        self.router.begin_round(id, &self.cx);
        let (work, taken) = self.clients.read_round(id, input, &mut self.router, &mut self.cx);
        match work {
            Work::Nothing => {}
            Work::Requests { reply_len } => {
                if self.router.end_round(staged, id, &input[..taken], reply_len) {
                    self.router.run(staged, &mut self.output, &mut self.cx);
                }
            }
            Work::Admin(command, dialect) => {
                let Self { broadcasts, shared, cx, .. } = self;
                let reply = control::administer(id, command, dialect, broadcasts, shared, cx);
                self.reply(id, reply);
            }
        }
        taken
    }

    fn reply(&mut self, id: ConnectionId, reply: Reply) {
        if let Reply::Watch(watcher) = &reply {
            self.watching.add(id, watcher);
        }
        self.clients.reply(id, reply, &mut self.output, &mut self.cx);
    }

    /// Starts rounds for the connections whose input had to wait, oldest first.
    #[inline]
    fn run_queue(&mut self) {
        for _ in 0..self.clients.queued() {
            if !self.can_start_round() {
                return;
            }
            match self.clients.dequeue(&mut self.cx) {
                None => {}
                Some((id, None)) if self.router.resume(id, None) => {
                    self.clients.set_paused(id, false, &self.cx)
                }
                Some((id, None)) => self.broadcasts.resume(id, &self.shared, &mut self.cx),
                Some((id, Some(input))) => {
                    let mut staged = mem::take(&mut self.staged).recycle();
                    let taken = self.start_round(id, &input, &mut staged);
                    self.router.run(&mut staged, &mut self.output, &mut self.cx);
                    self.staged = staged.recycle();
                    self.clients.put_back(id, input, taken, &mut self.cx);
                }
            }
        }
    }

    #[inline]
    fn read_inbox(&mut self) {
        for envelope in self.shared.inbox(self.number).collect() {
            match envelope.open() {
                Message::Adopt(arrival) => self.cx.notices.push(Notice::Adopt(arrival)),
                Message::Listen => self.cx.notices.push(Notice::Listen),
                Message::Migrate(migrant, transport) => {
                    self.clients.take_in(*migrant, transport, &mut self.cx);
                    self.shared.balance.note_arrival();
                }
                Message::Task(requester, task) => self.tasks.add(requester, task, &self.shared),
                Message::Delivery(delivery) => {
                    match delivery {
                        Delivery::Moved(rounds) => self.router.release_awaited(Some(rounds), &mut self.cx),
                        Delivery::EndOfHandover => self.router.release_awaited(None, &mut self.cx),
                        _ => {}
                    }
                    self.tasks.accept(delivery);
                }
                Message::Result(number, result) => {
                    let is_broken = |id| self.clients.get(id).is_broken();
                    let reply =
                        self.broadcasts.take_result(number, result, is_broken, &self.shared, &mut self.cx);
                    if let Some((id, reply)) = reply {
                        self.reply(id, reply);
                    }
                }
            }
        }
    }

    #[inline]
    fn run_housekeeping(&mut self) {
        let Self { shared, cx, clients, router, housekeeping, tasks, .. } = self;
        if !tasks.is_empty() || housekeeping.is_due(cx.now.micros) {
            let mut partition = housekeeping.own_partition(router);
            tasks.run(&mut partition, clients, shared, cx);
            partition.run_slices(cx);
            cx.observer.take_removals(&mut cx.counters, cx.now);
            cx.tenant_counters.feed_curves(&shared.pool, cx.now, false);
        }
        if let Some(compression) = self.compression.as_mut().filter(|it| it.is_due(cx.now.micros)) {
            compression.run(&mut housekeeping.own_partition(router), shared, cx);
        }
    }

    #[cold]
    fn tick(&mut self) {
        if self.number == 0 {
            self.shared.audit.age(self.last_tick, self.cx.now.seconds);
        }
        self.last_tick = self.cx.now.seconds;
        self.cx.hot_keys.age(self.cx.now.micros);
        self.cx.observer.age(&mut self.cx.counters, self.cx.now);
        self.watching.age(&mut self.clients, &mut self.cx);
        self.clients.age(&self.shared.config, &mut self.cx);
        self.cx.tenant_counters.feed_curves(&self.shared.pool, self.cx.now, true);
        self.router.shrink();
        self.output.shrink();
        self.housekeeping.make_due();
        self.cx.expansions.age(self.cx.now.seconds);
        self.compression.iter_mut().for_each(|compression| compression.age(&self.cx));
    }

    pub fn output(&self) -> &Output {
        &self.output
    }

    /// Swaps the notices so far, oldest first, for an empty vector.
    pub fn swap_notices(&mut self, empty: &mut Vec<Notice>) {
        mem::swap(&mut self.cx.notices, empty);
    }

    /// Reports how much of a transmit the socket took, or `None` if it is broken. Returns whether
    /// there is a rest, for which the driver calls `note_writable` when the socket can take more. The transmit's
    /// bytes are gone afterwards.
    #[inline]
    pub fn sent(&mut self, transmit: usize, accepted: Option<usize>) -> bool {
        let has_rest = self.clients.sent(&self.output, transmit, accepted, &mut self.cx);
        self.output.release(transmit);
        has_rest
    }

    /// The next read for the driver to start on a flash file.
    pub fn pop_flash_job(&mut self) -> Option<Box<Job>> {
        self.flash.as_mut()?.pop_job()
    }

    /// `delivered` is how many bytes the disk has put into the job, or `None` after an error.
    pub fn return_flash_job(&mut self, job: Box<Job>, delivered: Option<usize>) {
        self.flash.as_mut().expect("the job is its own").return_job(job, delivered);
    }

    /// Whether the transmits are few and small, and nothing waits for them to be sent. A driver may then
    /// sleep before it reports them.
    #[inline]
    pub fn are_sends_final(&self) -> bool {
        self.clients.are_sends_final(self.output.transmits())
    }

    /// Without it, a driver ends the receives that it has started for `WIDE_READ_BYTES`.
    #[inline]
    pub fn has_buffer_room(&self) -> bool {
        self.clients.has_buffer_room()
    }

    /// Whether another turn would get something done at once.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.clients.queued() > 0 && self.can_start_round()
            || self.clients.has_backlogs_to_resend()
            || self.migration.can_depart(&self.clients)
            || self.router.has_work()
            || self.flash.as_ref().is_some_and(|flash| flash.has_work())
            || self.cx.observer.has_unflushed_lines()
            || self.housekeeping.has_work()
            || self.compression.as_ref().is_some_and(|compression| compression.has_work())
            || !self.tasks.is_empty() && !self.housekeeping.is_kept_out()
            || !self.cx.notices.is_empty()
            || self.shared.inbox(self.number).has_mail()
    }

    /// Goes to sleep if there is nothing to do, and says for how many microseconds at most. From
    /// then on, whoever posts to this shard is told to wake it. The driver must also start a turn
    /// whenever a new second begins.
    pub fn sleep(&self) -> Option<u64> {
        if self.has_work() || !self.shared.inbox(self.number).try_sleep() {
            return None;
        }
        let is_starved = self.clients.queued() > 0 && !self.router.is_full() || self.clients.has_throttled();
        let limits = [
            self.clients.sleep_micros_max(),
            self.migration.sleep_micros_max(self.cx.now.micros),
            self.router.sleep_micros_max(),
            self.housekeeping.sleep_micros_max(),
            self.compression.as_ref().map_or(u64::MAX, |it| it.sleep_micros_max(self.cx.now.micros)),
            self.flash.as_ref().map_or(u64::MAX, |flash| flash.sleep_micros_max()),
        ];
        Some(limits.into_iter().fold(if is_starved { STARVED_RETRY_MICROS } else { u64::MAX }, u64::min))
    }

    pub fn is_purging(&self) -> bool {
        self.broadcasts.is_purging()
    }

    /// Whether nothing that has been received is still to be run or answered.
    pub fn is_drained(&self) -> bool {
        self.router.is_idle() && self.broadcasts.is_idle() && self.clients.is_drained()
    }

    pub fn send(&mut self, shard: usize, message: Message) {
        self.shared.send(shard, message, &mut self.cx);
    }

    pub fn counters(&mut self) -> &mut Counters {
        &mut self.cx.counters
    }

    /// Lends the shard's partition, waiting for it if need be. For use while not serving.
    pub fn with_store<T>(&mut self, work: impl FnOnce(&mut Store) -> T) -> T {
        let result = self
            .housekeeping
            .own_partition(&mut self.router)
            .visit_patiently(&mut self.cx, |store, _| work(store));
        self.shared.send_nudges(&mut self.cx);
        result
    }

    /// Call it once every shard has stopped, so that a `delete_prefix` that has begun holds for all of the cache.
    pub fn finish_removals(&mut self) {
        self.output.clear();
        self.read_inbox();
        self.housekeeping
            .own_partition(&mut self.router)
            .visit_patiently(&mut self.cx, |store, cx| self.tasks.finish_purges(store, cx));
    }

    /// Call it before serving, if a predecessor has the items.
    pub fn take_over(&mut self, predecessor: Sender<Wanted>) {
        self.router.await_items(predecessor);
    }

    pub fn followers(&self) -> Vec<ConnectionId> {
        self.broadcasts.followers()
    }

    #[inline]
    pub fn migration(&mut self) -> Migration<'_> {
        let Self { number, migration, clients, broadcasts, shared, cx, .. } = self;
        Migration { shard: *number, state: migration, clients, broadcasts, shared, cx }
    }

    pub fn freeze(&mut self) -> Freeze<'_> {
        let Self { clients, router, broadcasts, tasks, shared, cx, flash, .. } = self;
        let awaits_flash = flash.as_ref().is_some_and(|flash| flash.has_rounds());
        Freeze { clients, router, broadcasts, tasks, shared, cx, awaits_flash }
    }

    /// As `stats` would get it, waiting for the partition if need be. For use while not serving.
    pub fn report(&mut self, group: Group) -> Report {
        let inventory = self.with_store(|store| Inventory::take(store, group, Viewer::OPERATOR));
        self.cx.counters.add(Event::PartitionRequest, self.router.take_partition_requests() as usize);
        control::report(self.number, (group, Viewer::OPERATOR), inventory, &self.clients, &self.cx)
    }
}
