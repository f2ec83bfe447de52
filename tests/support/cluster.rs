//! Any number of shards on one thread, with sockets and a clock that exist only in memory.
//!
//! It keeps to what a real driver does: it reads no more than a connection's read limit, waits for a
//! notice after a refusal, and runs a sleeping shard only when that is woken, given input or timed
//! out. It makes no choices of its own, so the caller's calls determine a run.
//!
//! The simulation, the fuzzers and a benchmark include this file by path, so it needs only the library.

#![allow(dead_code, reason = "each user takes a different part")]

use std::io::{IoSliceMut, Read};
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use shardcached::access::Accounts;
use shardcached::base::counters::Event;
use shardcached::base::operation::Now;
use shardcached::config::{Config, Protocol};
use shardcached::observe::peer::{CloseReason, Peer};
use shardcached::observe::stats::Process;
use shardcached::shard::{ConnectionId, Job, Notice, Shard, Shared};
use shardcached::store::Pool;
use shardcached::transfer::handover::{Detached, InheritedState};

pub const SECOND_MICROS: u64 = 1_000_000;
const FIRST_SECOND: u32 = 1_800_000_000;

/// A client's end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Client(usize);

#[derive(Default)]
struct Socket {
    shard: usize,
    listener: usize,
    /// `None` until the shard's next turn after the opening or a migration, and once the server has closed it.
    id: Option<ConnectionId>,
    is_closed: bool,
    is_migrating: bool,
    /// It arrives whole and with its end, whatever the read limit.
    is_datagram: bool,
    requests: Vec<u8>,
    read_len: usize,
    replies: Vec<u8>,
    window: usize,
    piece_len: usize,
    is_shut: bool,
    is_broken: bool,
    has_failed: bool,
    has_reported_end: bool,
    was_probed: bool,
    /// In its shard's `to_read`.
    is_listed: bool,
    is_paused: bool,
    awaits_room: bool,
    /// The last send was cut short.
    has_unsent: bool,
}

/// A shard with the input of a turn, apart from the cluster, so that others can move while it runs.
pub struct Turn(Box<Running>);

struct Running {
    number: usize,
    shard: Shard,
    bytes: Vec<u8>,
    inputs: Vec<(ConnectionId, Range<usize>)>,
}

impl Turn {
    pub fn run(&mut self) {
        let Running { shard, bytes, inputs, .. } = &mut *self.0;
        shard.turn(inputs.drain(..).map(|(id, range)| (id, &bytes[range])));
        bytes.clear();
    }
}

struct Seat {
    /// `None` during a turn.
    turn: Option<Turn>,
    /// By connection.
    clients: Vec<usize>,
    to_open: Vec<(usize, Protocol)>,
    writable: Vec<ConnectionId>,
    to_read: Vec<usize>,
    /// A client, and the shard that is to take it.
    to_migrate: Option<(usize, usize)>,
    /// By transmit of the last turn, until the shard is told.
    accepted: Vec<Option<usize>>,
    /// While it sleeps, the time that it asked to be run at.
    alarm: Option<u64>,
    last_second: u32,
    /// Something outside has woken it since its turn began.
    is_woken: bool,
    /// With the bytes that the disk has delivered.
    finished_jobs: Vec<(Box<Job>, Option<usize>)>,
}

pub struct Cluster {
    pub shared: Arc<Shared>,
    /// Report sends at the start of the next turn, as on io_uring, not at once, as on epoll.
    pub defers_sends: bool,
    pub turns: u64,
    pub bytes_written: u64,
    pub short_writes: u64,
    pub acks: u64,
    /// Reads for the caller's disk, each with its shard.
    pub flash_jobs: Vec<(usize, Box<Job>)>,
    seats: Vec<Seat>,
    sockets: Vec<Socket>,
    now: Now,
    /// By handovers.
    reopened: u64,
    turns_under_way: usize,
    notices: Vec<Notice>,
}

impl Cluster {
    /// The limit is `config.memory_bytes`, however small. `seed` places the keys.
    pub fn new(config: Config, shards: usize, seed: u64) -> Self {
        Self::with_accounts(config, shards, seed, None)
    }

    pub fn with_accounts(config: Config, shards: usize, seed: u64, accounts: Option<Arc<Accounts>>) -> Self {
        let pool = Pool::new(config.memory_bytes, shards, false, seed);
        Self::with_pool(config, pool, accounts)
    }

    pub fn with_pool(config: Config, pool: Arc<Pool>, accounts: Option<Arc<Accounts>>) -> Self {
        let shards = pool.budget.partitions();
        let process =
            Process { listeners: (3..7).map(|it| (it, "listener".into())).collect(), ..Process::default() };
        let shared = Shared::new(config, pool, accounts, Box::new(process));
        let now = Now { micros: 0, seconds: FIRST_SECOND, unix: FIRST_SECOND };
        let seat = |number| Seat {
            turn: Some(Turn(Box::new(Running {
                number,
                shard: Shard::new(number, &shared, now),
                bytes: Vec::new(),
                inputs: Vec::new(),
            }))),
            to_open: Vec::new(),
            writable: Vec::new(),
            clients: Vec::new(),
            to_read: Vec::new(),
            to_migrate: None,
            accepted: Vec::new(),
            alarm: None,
            last_second: now.seconds,
            is_woken: false,
            finished_jobs: Vec::new(),
        };
        Self {
            seats: (0..shards).map(seat).collect(),
            shared,
            defers_sends: false,
            turns: 0,
            bytes_written: 0,
            short_writes: 0,
            acks: 0,
            flash_jobs: Vec::new(),
            sockets: Vec::new(),
            now,
            reopened: 0,
            turns_under_way: 0,
            notices: Vec::new(),
        }
    }

    pub fn shards(&self) -> usize {
        self.seats.len()
    }

    pub fn shard(&mut self, number: usize) -> &mut Shard {
        &mut self.seats[number].turn.as_mut().expect("no turn is under way").0.shard
    }

    /// The sum over all shards.
    pub fn total(&mut self, event: Event) -> u64 {
        (0..self.shards()).map(|number| self.shard(number).counters().total(event)).sum()
    }

    pub fn connections_opened(&self) -> u64 {
        self.sockets.len() as u64 + self.reopened
    }

    pub fn now(&self) -> Now {
        self.now
    }

    pub fn advance(&mut self, micros: u64) {
        let micros = self.now.micros + micros;
        let seconds = FIRST_SECOND + (micros / SECOND_MICROS) as u32;
        self.now = Now { micros, seconds, unix: seconds };
    }

    pub fn open(&mut self, shard: usize) -> Client {
        self.open_with(shard, self.shared.config.protocol)
    }

    pub fn open_with(&mut self, shard: usize, protocol: Protocol) -> Client {
        let (seat, client) = (&mut self.seats[shard], self.sockets.len());
        seat.to_open.push((client, protocol));
        seat.alarm = None;
        self.sockets.push(Socket { shard, window: usize::MAX, piece_len: usize::MAX, ..Socket::default() });
        Client(client)
    }

    pub fn open_at(&mut self, shard: usize, listener: usize) -> Client {
        let client = self.open(shard);
        self.sockets[client.0].listener = listener;
        client
    }

    /// Has its shard give it to `target`, as a busy one would.
    pub fn migrate(&mut self, client: Client, target: usize) {
        let shard = self.sockets[client.0].shard;
        self.seats[shard].to_migrate = Some((client.0, target));
        self.wake(shard);
    }

    /// The connections that are in an inbox.
    pub fn migrating(&self) -> usize {
        self.sockets.iter().filter(|socket| socket.is_migrating).count()
    }

    /// Freezes the shards, and gives their connections to new ones, each to the shard that `place` names. The
    /// items stay where they are.
    pub fn hand_over(&mut self, mut place: impl FnMut() -> usize) {
        for number in 0..self.shards() {
            self.seats[number].to_migrate = None;
            self.shard(number).migration().cancel();
            self.shard(number).freeze().begin();
            self.wake(number);
        }
        let is_at_rest =
            |it: &mut Shard| !it.freeze().has_parked_rounds() && it.freeze().abandon_purges(&mut Vec::new());
        self.run_until_asleep();
        while !(0..self.shards()).all(|number| is_at_rest(self.shard(number))) {
            self.advance(self.micros_to_alarm().expect("a frozen shard comes to rest"));
            self.run_until_asleep();
        }
        let mut detached = Vec::new();
        for number in 0..self.shards() {
            let successor = Shard::new(number, &self.shared, self.now);
            let mut shard = mem::replace(self.shard(number), successor);
            *self.shard(number).counters() += shard.counters();
            for id in shard.connections() {
                detached.push((
                    self.seats[number].clients[id],
                    shard.connection(id).detach().expect("it is at rest"),
                ));
            }
            self.wake(number);
        }
        for (client, Detached { session, input, unsent }) in detached {
            let (number, protocol) = (place(), self.shared.config.protocol);
            let input = input.iter().flat_map(|part| part.chunks()).flatten().collect();
            let id =
                self.shard(number).open(Peer::new(client as i32, Some(session.listener), None), protocol);
            self.shard(number).connection(id).attach(InheritedState { session, input, unsent });
            (self.sockets[client].has_reported_end, self.sockets[client].has_failed) = (false, false);
            self.reopened += 1;
            self.seat_client(client, number, id);
        }
    }

    fn seat_client(&mut self, client: usize, number: usize, id: ConnectionId) {
        let (seat, socket) = (&mut self.seats[number], &mut self.sockets[client]);
        seat.clients.resize(seat.clients.len().max(id + 1), 0);
        (seat.clients[id], socket.id, socket.shard) = (client, Some(id), number);
        (socket.is_migrating, socket.is_paused, socket.is_listed, socket.awaits_room) = Default::default();
        self.seats.iter_mut().for_each(|seat| seat.to_read.retain(|&listed| listed != client));
        self.note_readable(client);
    }

    fn balance(&mut self, &mut Running { number, ref mut shard, .. }: &mut Running) {
        if let Some((client, target)) = self.seats[number].to_migrate.take()
            && let Some(id) = self.sockets[client].id.filter(|_| self.sockets[client].shard == number)
        {
            shard.migration().begin(id, target);
        }
        let Some(id) = shard.migration().departing() else { return };
        let seat = &mut self.seats[number];
        shard.migration().depart(|| {
            let client = seat.clients[id];
            (self.sockets[client].id, self.sockets[client].is_migrating) = (None, true);
            Box::new(client)
        });
    }

    pub fn send_datagram(&mut self, shard: usize, payload: &[u8]) -> Client {
        let client = self.open_with(shard, Protocol::Auto);
        self.sockets[client.0].is_datagram = true;
        self.send(client, payload);
        self.shut(client);
        client
    }

    /// Writes are cut short once `window` bytes of replies wait for the client, and what a turn
    /// reads is handed to the shard in pieces of `piece_len`. At first neither has a limit.
    pub fn narrow(&mut self, client: Client, window: usize, piece_len: usize) {
        let socket = &mut self.sockets[client.0];
        (socket.window, socket.piece_len) = (window, piece_len);
        self.note_room(client);
    }

    pub fn send(&mut self, client: Client, bytes: &[u8]) {
        let socket = &mut self.sockets[client.0];
        assert!(!socket.is_shut, "sending after the end of the stream");
        if socket.read_len == socket.requests.len() {
            socket.requests.clear();
            socket.read_len = 0;
        }
        socket.requests.extend_from_slice(bytes);
        self.note_readable(client.0);
    }

    /// Ends the client's stream. Replies still arrive.
    pub fn shut(&mut self, client: Client) {
        self.sockets[client.0].is_shut = true;
        self.note_readable(client.0);
    }

    /// Breaks the connection, and returns how many bytes of requests the server will never read.
    pub fn reset(&mut self, client: Client) -> usize {
        let socket = &mut self.sockets[client.0];
        let lost = socket.requests.drain(socket.read_len..).len();
        (socket.is_broken, socket.replies) = (true, Vec::new());
        self.shut(client);
        self.note_room(client);
        lost
    }

    /// What has arrived and has not been consumed.
    pub fn replies(&self, client: Client) -> &[u8] {
        &self.sockets[client.0].replies
    }

    pub fn consume(&mut self, client: Client, len: usize) {
        self.sockets[client.0].replies.drain(..len);
        self.note_room(client);
    }

    pub fn take_replies(&mut self, client: Client) -> Vec<u8> {
        let replies = mem::take(&mut self.sockets[client.0].replies);
        self.note_room(client);
        replies
    }

    pub fn is_closed(&self, client: Client) -> bool {
        self.sockets[client.0].is_closed
    }

    /// Whether the server has closed it with replies unsent, and before any send had failed.
    pub fn was_dropped(&self, client: Client) -> bool {
        self.is_closed(client) && self.sockets[client.0].has_unsent
    }

    fn note_readable(&mut self, client: usize) {
        let socket = &mut self.sockets[client];
        let has_news = socket.read_len < socket.requests.len() || socket.is_shut && !socket.has_reported_end;
        if has_news && !socket.is_closed && !socket.is_paused && !mem::replace(&mut socket.is_listed, true) {
            self.seats[socket.shard].to_read.push(client);
        }
    }

    fn note_room(&mut self, client: Client) {
        let socket = &mut self.sockets[client.0];
        if let Some(id) = socket.id
            && socket.replies.len() < socket.window
            && mem::take(&mut socket.awaits_room)
        {
            let seat = &mut self.seats[socket.shard];
            seat.writable.push(id);
            seat.alarm = None;
        }
    }

    pub fn wake(&mut self, shard: usize) {
        (self.seats[shard].alarm, self.seats[shard].is_woken) = (None, true);
    }

    pub fn return_flash_job(&mut self, shard: usize, job: Box<Job>, delivered: Option<usize>) {
        self.seats[shard].finished_jobs.push((job, delivered));
        self.wake(shard);
    }

    /// Whether a real driver would start a turn now.
    pub fn is_due(&self, number: usize) -> bool {
        let seat = &self.seats[number];
        seat.turn.is_some()
            && (seat.alarm.is_none_or(|alarm| alarm <= self.now.micros)
                || !seat.to_read.is_empty()
                || seat.last_second != self.now.seconds)
    }

    /// How long until a sleeping shard has asked to be run. The start of a second does not count.
    pub fn micros_to_alarm(&self) -> Option<u64> {
        let alarm = self.seats.iter().filter_map(|seat| seat.alarm).min().filter(|&alarm| alarm != u64::MAX);
        alarm.map(|alarm| alarm.saturating_sub(self.now.micros))
    }

    /// Runs one turn of a shard, if it is due, and says whether it was.
    pub fn turn(&mut self, number: usize) -> bool {
        let Some(mut turn) = self.begin_turn(number) else { return false };
        turn.run();
        self.end_turn(turn);
        true
    }

    /// `None` unless the shard is due.
    pub fn begin_turn(&mut self, number: usize) -> Option<Turn> {
        // A sender wakes the shard only when its own turn ends.
        let is_unaware = self.seats[number].alarm.is_some() && self.shared.inbox(number).has_mail();
        assert!(!is_unaware || self.turns_under_way > 0, "lost wake-up: shard {number} sleeps with mail");
        if !self.is_due(number) {
            return None;
        }
        (self.turns, self.turns_under_way) = (self.turns + 1, self.turns_under_way + 1);
        let seat = &mut self.seats[number];
        let mut turn = seat.turn.take().expect("it is due");
        let shard = &mut turn.0.shard;
        (seat.alarm, seat.is_woken, seat.last_second) = (None, false, self.now.seconds);
        seat.finished_jobs.drain(..).for_each(|(job, delivered)| shard.return_flash_job(job, delivered));
        shard.set_time(self.now);
        for (client, protocol) in seat.to_open.drain(..) {
            let listener = (!self.sockets[client].is_datagram).then_some(self.sockets[client].listener);
            let id = shard.open(Peer::new(client as i32, listener, None), protocol);
            listener.inspect(|_| shard.connection(id).admit(Vec::new));
            seat.clients.resize(seat.clients.len().max(id + 1), 0);
            (seat.clients[id], self.sockets[client].id) = (client, Some(id));
        }
        self.read_sockets(&mut turn.0);
        self.report_sends(&mut turn.0);
        self.seats[number].writable.drain(..).for_each(|id| turn.0.shard.connection(id).note_writable());
        Some(turn)
    }

    pub fn end_turn(&mut self, mut turn: Turn) {
        self.turns_under_way -= 1;
        self.act_on_notices(&mut turn.0);
        self.balance(&mut turn.0);
        self.act_on_notices(&mut turn.0);
        self.write_sockets(&turn.0);
        if !self.defers_sends {
            self.report_sends(&mut turn.0);
            self.act_on_notices(&mut turn.0);
        }
        let Running { number, shard, .. } = &mut *turn.0;
        self.flash_jobs.extend(std::iter::from_fn(|| Some((*number, shard.pop_flash_job()?))));
        let seat = &mut self.seats[turn.0.number];
        if !seat.is_woken
            && seat.accepted.is_empty()
            && seat.to_read.is_empty()
            && seat.to_open.is_empty()
            && seat.writable.is_empty()
        {
            seat.alarm = turn.0.shard.sleep().map(|micros| self.now.micros.saturating_add(micros));
        }
        seat.turn = Some(turn);
    }

    /// Runs the shards in order until all of them sleep. Time stands still.
    pub fn run_until_asleep(&mut self) {
        while (0..self.shards()).filter(|&number| self.turn(number)).count() > 0 {}
    }

    /// Sends `request`, and returns all the replies that come without time passing.
    pub fn ask(&mut self, client: Client, request: &[u8]) -> Vec<u8> {
        self.send(client, request);
        self.run_until_asleep();
        self.take_replies(client)
    }

    fn read_sockets(&mut self, Running { number, shard, bytes, inputs }: &mut Running) {
        self.seats[*number].to_read.retain(|&client| {
            let socket = &mut self.sockets[client];
            let Some(id) = socket.id else { return false };
            if !socket.is_datagram && shard.connection(id).fillable_len() > 0 {
                let mut arrived = &socket.requests[socket.read_len..];
                let len = arrived.len().min(socket.piece_len);
                let read = |pages: &mut [IoSliceMut]| arrived.read_vectored(pages).unwrap();
                let after = &mut [0; 100];
                let (paged_len, after_len) = shard.connection(id).fill_upload(len, after, read);
                socket.read_len += paged_len;
                // They are offered again below, with the rest.
                assert!(socket.requests[socket.read_len..].starts_with(&after[..after_len]));
            }
            let limit = if socket.is_datagram {
                socket.requests.len() + 1
            } else {
                shard.connection(id).read_limit()
            };
            let end = socket.requests.len().min(socket.read_len + limit);
            let is_at_end = socket.is_shut && (socket.read_len == end || socket.is_datagram);
            socket.is_paused = limit == 0;
            for piece in socket.requests[socket.read_len..end].chunks(socket.piece_len) {
                inputs.push((id, bytes.len()..bytes.len() + piece.len()));
                bytes.extend_from_slice(piece);
            }
            socket.read_len = end;
            if is_at_end && !socket.is_paused {
                socket.has_reported_end = true;
                inputs.push((id, 0..0));
            }
            let has_more = end < socket.requests.len() || socket.is_shut && !socket.has_reported_end;
            socket.is_listed = has_more && !socket.is_paused;
            socket.is_listed
        });
    }

    fn write_sockets(&mut self, Running { number, shard, .. }: &Running) {
        let Seat { clients, accepted, .. } = &mut self.seats[*number];
        for transmit in shard.output().transmits() {
            let socket = &mut self.sockets[clients[transmit.connection]];
            assert_eq!(socket.id, Some(transmit.connection), "a transmit for a closed connection");
            assert!(!socket.has_failed, "a transmit after a send has failed");
            socket.has_failed = socket.is_broken;
            let room = if socket.is_broken { 0 } else { socket.window.saturating_sub(socket.replies.len()) };
            let len = transmit.len.min(room);
            socket.has_unsent = len < transmit.len && !socket.is_broken;
            let mut left = len;
            for chunk in shard.output().chunks(transmit) {
                let part = &chunk[..chunk.len().min(left)];
                socket.replies.extend_from_slice(part);
                left -= part.len();
            }
            assert_eq!(left, 0, "a transmit is shorter than it says");
            self.bytes_written += len as u64;
            self.short_writes += u64::from(len < transmit.len);
            accepted.push((!socket.is_broken).then_some(len));
        }
    }

    fn report_sends(&mut self, &mut Running { number, ref mut shard, .. }: &mut Running) {
        for transmit in 0..self.seats[number].accepted.len() {
            let seat = &mut self.seats[number];
            if shard.sent(transmit, seat.accepted[transmit]) {
                let client = seat.clients[shard.output().transmits()[transmit].connection];
                self.sockets[client].awaits_room = true;
                self.note_room(Client(client));
            }
        }
        self.seats[number].accepted.clear();
    }

    fn act_on_notices(&mut self, &mut Running { number, ref mut shard, .. }: &mut Running) {
        let mut notices = mem::take(&mut self.notices);
        shard.swap_notices(&mut notices);
        for notice in notices.drain(..) {
            match notice {
                Notice::Wake(shard) => self.seats[shard].alarm = None,
                Notice::Read(id) => {
                    let client = self.seats[number].clients[id];
                    self.sockets[client].is_paused = false;
                    self.note_readable(client);
                }
                Notice::Close(id) => {
                    let seat = &mut self.seats[number];
                    let socket = &mut self.sockets[seat.clients[id]];
                    assert_eq!(socket.id.take(), Some(id), "a connection closes once");
                    (socket.requests, socket.read_len, socket.is_closed) = (Vec::new(), 0, true);
                    shard.forget(id);
                }
                // The client has left by the second.
                Notice::Probe(id) => {
                    let socket = &mut self.sockets[self.seats[number].clients[id]];
                    if mem::replace(&mut socket.was_probed, true) && !socket.is_closed {
                        shard.connection(id).close(CloseReason::Normal);
                    }
                }
                Notice::Acknowledge(_) => self.acks += 1,
                Notice::Arrived(id, client) => self.seat_client(*client.downcast().unwrap(), number, id),
                Notice::Adopt(_) | Notice::Listen => {
                    unreachable!("connections are opened on their own shard")
                }
            }
        }
        self.notices = notices;
    }
}
