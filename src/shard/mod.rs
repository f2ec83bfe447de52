//! One shard: its connections, its partition of the cache, and the routing between shards.
//!
//! It is fed bytes and the time, and touches no socket or clock, so one thread can simulate any
//! number of shards and every driver runs the same code. A driver repeats these steps:
//!
//! 1. [`Shard::set_time`], then [`Shard::sent`] for each transmit of the last turn;
//! 2. [`Shard::turn`] with what has been received;
//! 3. act on the notices, send the transmits, and wait no longer than [`Shard::sleep`] allows.

mod admin;
mod batch;
mod connection;
mod copies;
mod errand;
mod output;
mod patrol;
mod round;
mod router;
mod shared;
mod upload;

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::BytesMut;
use slab::Slab;

pub use admin::SHARD_BYTES_MIN;
pub use connection::Endpoint;
pub use errand::{Finding, Requester, Task};
pub use output::{Output, Transmit};
pub use shared::{Arrival, Host, Logins, Message, Shared};

use self::batch::Batch;
use self::connection::{Connection, Phase};
use self::copies::Copies;
use self::errand::Purge;
use self::patrol::{MEMORY_RETRY_MICROS, Patrol};
use self::round::{Staged, recycle};
use self::router::Router;
use crate::base::counters::{Counters, Event};
use crate::base::operation::Now;
use crate::observe::hot_keys::HotKeys;
use crate::observe::latency::Latency;
use crate::observe::prefixes::Prefixes;
use crate::store::{Chore, KeyHasher, Store};
use crate::sys::inbox::Letter;

pub type ConnectionId = usize;

const STAGING_BYTES: usize = 16 << 10;
const SPARE_LETTERS_MAX: usize = 256;
/// A shard that has been asked to free memory is not asked again for this long.
const NUDGE_INTERVAL_MICROS: u64 = 200;

/// Something for the driver to do.
pub enum Notice {
    /// The connection has an appetite again.
    Read(ConnectionId),
    /// Close the socket, then call [`Shard::forget`].
    Close(ConnectionId),
    Wake(usize),
    Adopt(Arrival),
}

pub struct Shard {
    number: usize,
    shared: Arc<Shared>,
    store: Store,
    counters: Counters,
    hasher: KeyHasher,
    now: Now,
    last_tick: u32,
    round_commands_max: usize,
    uses_copies: bool,

    connections: Slab<Connection>,
    /// Connections whose input waits for a round.
    queue: VecDeque<ConnectionId>,
    /// Connections whose round ended in this turn with nothing to send.
    silent: Vec<ConnectionId>,
    unblocked: Vec<ConnectionId>,
    /// The input and the unsent replies that all connections hold.
    buffered_bytes: usize,
    output: Output,
    notices: Vec<Notice>,
    patrol: Patrol,

    router: Router,
    copies: Copies,
    /// Batches to run, in the order they came.
    work: VecDeque<Batch>,
    purges: VecDeque<Purge>,
    reports_under_way: usize,
    postponed_reports: VecDeque<ConnectionId>,
    chore: Chore,
    next_nudge_at: u64,

    latency: Latency,
    hot_keys: HotKeys,
    prefixes: Prefixes,

    staged: Vec<Staged<'static>>,
    staging: Vec<u8>,
    spare_buffers: Vec<BytesMut>,
    spare_letters: Vec<Letter<Message>>,
}

impl Shard {
    pub fn new(number: usize, shared: &Arc<Shared>, now: Now) -> Self {
        let config = &shared.config;
        Self {
            number,
            shared: Arc::clone(shared),
            store: Store::new(&shared.pool, number, shared.rules(), now),
            counters: Counters::default(),
            hasher: shared.pool.hasher(),
            now,
            last_tick: now.seconds,
            round_commands_max: config.requests_per_round.map_or(usize::MAX, |commands| commands as usize),
            uses_copies: false,
            connections: Slab::new(),
            queue: VecDeque::new(),
            silent: Vec::new(),
            unblocked: Vec::new(),
            buffered_bytes: 0,
            output: Output::new(),
            notices: Vec::new(),
            patrol: Patrol::default(),
            router: Router::new(shared.shards()),
            copies: Copies::new(),
            work: VecDeque::new(),
            purges: VecDeque::new(),
            reports_under_way: 0,
            postponed_reports: VecDeque::new(),
            chore: Chore::None,
            next_nudge_at: 0,
            latency: Latency::default(),
            hot_keys: HotKeys::new(now.micros, number as u64),
            prefixes: Prefixes::new(config.prefix_delimiter.unwrap_or(b':')),
            staged: Vec::new(),
            staging: vec![0; STAGING_BYTES],
            spare_buffers: Vec::new(),
            spare_letters: Vec::new(),
        }
    }

    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    pub fn store(&mut self) -> &mut Store {
        &mut self.store
    }

    /// Call it once every shard has stopped. A `flush_all` or `delete_prefix` that has begun is
    /// finished first, so that it holds for all of the cache.
    pub fn into_store(mut self) -> Store {
        self.output.clear();
        self.read_mail();
        while !self.purges.is_empty() {
            self.purge_a_slice();
        }
        self.store
    }

    pub fn output(&self) -> &Output {
        &self.output
    }

    pub fn count(&mut self, event: Event) {
        self.counters.count(event);
    }

    /// Swaps the notices so far, oldest first, for an empty vector.
    pub fn swap_notices(&mut self, empty: &mut Vec<Notice>) {
        mem::swap(&mut self.notices, empty);
    }

    /// The time must have been read after the input of the coming turn arrived.
    #[inline]
    pub fn set_time(&mut self, now: Now) {
        self.now = now;
        self.store.set_time(now);
    }

    /// Runs what can be run. An empty input is the end of its connection's stream.
    pub fn turn<'a>(&mut self, inputs: impl Iterator<Item = (ConnectionId, &'a [u8])>) {
        self.output.clear();
        self.read_switches();
        if self.last_tick != self.now.seconds {
            self.tick();
        }
        self.resend_backlogs();
        // Other shards wait for these, so they come first.
        self.read_mail();
        self.run_queue();

        let mut staged = recycle(mem::take(&mut self.staged));
        inputs.for_each(|(id, input)| self.receive(id, input, &mut staged));
        self.run_staged(&mut staged);
        self.staged = recycle(staged);
        self.run_queue();

        self.dispatch();
        self.read_mail();
        while let Some(id) = self.silent.pop() {
            self.end_busy(id);
        }
        self.keep_house();
    }

    #[inline]
    fn read_switches(&mut self) {
        self.prefixes.is_on = self.shared.records_prefixes.load(Relaxed);
        // Prefixes are counted by the owner, which never hears of a read that a copy answers.
        self.uses_copies = self.shared.config.hot_copies && !self.prefixes.is_on;
    }

    fn read_mail(&mut self) {
        for mut letter in self.shared.inbox(self.number).collect() {
            let message = mem::take(&mut *letter);
            if self.spare_letters.len() < SPARE_LETTERS_MAX {
                self.spare_letters.push(letter);
            }
            match message {
                Message::Nudge => {}
                Message::Work(batch) => self.work.push_back(batch),
                Message::Done(batch) => self.batch_returned(batch),
                Message::Task(requester, task) => self.perform(requester, task),
                Message::Finding(id, finding) => self.take_finding(id, finding),
                Message::Adopt(arrival) => self.notices.push(Notice::Adopt(arrival)),
            }
        }
        self.run_batches();
        self.write_complete_rounds();
    }

    pub fn send(&mut self, shard: usize, message: Message) {
        let mut letter = self.spare_letters.pop().unwrap_or_else(|| Letter::new(Message::Nudge));
        *letter = message;
        if self.shared.inbox(shard).post(letter) {
            self.counters.count(Event::WakeSent);
            self.notices.push(Notice::Wake(shard));
        }
    }

    fn keep_house(&mut self) {
        self.purge_a_slice();
        self.chore = self.store.keep_house(&mut self.counters);
        if let Chore::Elsewhere(shard) = self.chore
            && self.now.micros >= self.next_nudge_at
        {
            (self.chore, self.next_nudge_at) = (Chore::None, self.now.micros + NUDGE_INTERVAL_MICROS);
            self.send(shard, Message::Nudge);
        }
        if !self.patrol.is_idle() {
            self.run_patrol();
        }
    }

    #[cold]
    fn tick(&mut self) {
        self.last_tick = self.now.seconds;
        self.hot_keys.age(self.now.micros);
        self.copies.drop_cold(self.now.seconds);
        self.router.shrink(4);
        self.output.shrink();
        self.close_idle_connections();
    }

    /// Whether another turn would get something done at once.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.chore == Chore::More
            || self.has_rounds_to_start()
            || self.router.has_replies_to_write()
            || !self.unblocked.is_empty()
            || !self.purges.is_empty()
            || !self.notices.is_empty()
            || !self.work.is_empty() && !self.shared.pool.budget.is_starved()
            || self.shared.inbox(self.number).has_mail()
    }

    /// Whether nothing that has been received is still to be run or answered.
    pub fn is_drained(&self) -> bool {
        let is_active = |connection: &Connection| matches!(connection.phase, Phase::Queued | Phase::Busy);
        self.work.is_empty()
            && self.router.is_idle()
            && !self.connections.iter().any(|(_, connection)| is_active(connection))
    }

    /// Goes to sleep if there is nothing to do, and says for how many microseconds at most. From
    /// then on, whoever posts to this shard is told to wake it. The driver must also start a turn
    /// whenever a new second begins.
    pub fn sleep(&self) -> Option<u64> {
        if self.has_work() || !self.shared.inbox(self.number).try_sleep() {
            return None;
        }
        let awaits_memory = self.chore != Chore::None
            || !self.work.is_empty()
            || !self.queue.is_empty() && !self.router.is_full();
        Some(if awaits_memory { MEMORY_RETRY_MICROS } else { self.patrol.sleep_micros_max() })
    }
}
