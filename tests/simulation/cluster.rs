//! Any number of shards on one thread, with sockets and a clock that exist only in memory.
//!
//! It keeps to what a real driver does: it reads no more than a connection's appetite, waits for a
//! notice after a refusal, and runs a sleeping shard only when that is woken, given input or timed
//! out. It makes no choices of its own, so the caller's calls determine a run.
//!
//! A benchmark includes this file by path, so it needs only the library.

#![allow(dead_code, reason = "each user takes a different part")]

use std::mem;
use std::ops::Range;
use std::sync::Arc;

use shardcached::base::counters::Event;
use shardcached::base::operation::Now;
use shardcached::config::Config;
use shardcached::observe::stats::Process;
use shardcached::shard::{ConnectionId, Endpoint, Logins, Notice, Shard, Shared};
use shardcached::store::Pool;

pub const SECOND_MICROS: u64 = 1_000_000;
const FIRST_SECOND: u32 = 1_800_000_000;

/// A client's end of a connection.
#[derive(Clone, Copy, Debug)]
pub struct Client(usize);

#[derive(Default)]
struct Socket {
    shard: usize,
    /// `None` once the server has closed it.
    id: Option<ConnectionId>,
    requests: Vec<u8>,
    read_len: usize,
    replies: Vec<u8>,
    window: usize,
    piece_len: usize,
    is_shut: bool,
    is_broken: bool,
    has_reported_end: bool,
    /// In its shard's `to_read`.
    is_listed: bool,
    is_paused: bool,
    awaits_room: bool,
}

struct Seat {
    shard: Shard,
    /// By connection.
    clients: Vec<usize>,
    to_read: Vec<usize>,
    /// By transmit of the last turn, until the shard is told.
    accepted: Vec<Option<usize>>,
    /// While it sleeps, the time that it asked to be run at.
    alarm: Option<u64>,
    last_second: u32,
}

pub struct Cluster {
    pub shared: Arc<Shared>,
    /// Report sends at the start of the next turn, as on io_uring, not at once, as on epoll.
    pub defers_sends: bool,
    pub turns: u64,
    pub bytes_written: u64,
    pub short_writes: u64,
    seats: Vec<Seat>,
    sockets: Vec<Socket>,
    now: Now,
    inputs: Vec<(ConnectionId, usize, Range<usize>)>,
    notices: Vec<Notice>,
}

impl Cluster {
    /// The limit is `config.memory_bytes`, however small. `seed` places the keys.
    pub fn new(config: Config, shards: usize, seed: u64) -> Self {
        Self::with_logins(config, shards, seed, Logins::default())
    }

    pub fn with_logins(config: Config, shards: usize, seed: u64, logins: Logins) -> Self {
        let pool = Pool::new(config.memory_bytes, shards, false, seed);
        let shared = Shared::new(config, pool, logins, Box::new(Process::default()));
        let now = Now { micros: 0, seconds: FIRST_SECOND, unix: FIRST_SECOND };
        let seat = |number| Seat {
            shard: Shard::new(number, &shared, now),
            clients: Vec::new(),
            to_read: Vec::new(),
            accepted: Vec::new(),
            alarm: None,
            last_second: now.seconds,
        };
        Self {
            seats: (0..shards).map(seat).collect(),
            shared,
            defers_sends: false,
            turns: 0,
            bytes_written: 0,
            short_writes: 0,
            sockets: Vec::new(),
            now,
            inputs: Vec::new(),
            notices: Vec::new(),
        }
    }

    pub fn shards(&self) -> usize {
        self.seats.len()
    }

    pub fn shard(&mut self, number: usize) -> &mut Shard {
        &mut self.seats[number].shard
    }

    /// The sum over all shards.
    pub fn total(&mut self, event: Event) -> u64 {
        self.seats.iter_mut().map(|seat| seat.shard.counters().total(event)).sum()
    }

    pub fn connections_opened(&self) -> u64 {
        self.sockets.len() as u64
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
        let (seat, client) = (&mut self.seats[shard], self.sockets.len());
        let endpoint = Endpoint { descriptor: client as i32, listener: Some(0), peer: None };
        seat.shard.set_time(self.now);
        let id = seat.shard.open(endpoint, self.shared.config.protocol);
        seat.clients.resize(seat.clients.len().max(id + 1), 0);
        (seat.clients[id], seat.alarm) = (client, None);
        let (window, piece_len) = (usize::MAX, usize::MAX);
        self.sockets.push(Socket { shard, id: Some(id), window, piece_len, ..Socket::default() });
        Client(client)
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
        self.sockets[client.0].id.is_none()
    }

    fn note_readable(&mut self, client: usize) {
        let socket = &mut self.sockets[client];
        let has_news = socket.read_len < socket.requests.len() || socket.is_shut && !socket.has_reported_end;
        if has_news && socket.id.is_some() && !socket.is_paused && !mem::replace(&mut socket.is_listed, true)
        {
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
            seat.shard.writable(id);
            seat.alarm = None;
        }
    }

    /// Whether a real driver would start a turn now.
    pub fn is_due(&self, number: usize) -> bool {
        let seat = &self.seats[number];
        seat.alarm.is_none_or(|alarm| alarm <= self.now.micros)
            || !seat.to_read.is_empty()
            || seat.last_second != self.now.seconds
    }

    /// How long until a sleeping shard has asked to be run. The start of a second does not count.
    pub fn micros_to_alarm(&self) -> Option<u64> {
        let alarm = self.seats.iter().filter_map(|seat| seat.alarm).min().filter(|&alarm| alarm != u64::MAX);
        alarm.map(|alarm| alarm.saturating_sub(self.now.micros))
    }

    /// Runs one turn of a shard, if it is due, and says whether it was.
    pub fn turn(&mut self, number: usize) -> bool {
        let is_unaware = self.seats[number].alarm.is_some() && self.shared.inbox(number).has_mail();
        assert!(!is_unaware, "lost wake-up: shard {number} sleeps with mail in its inbox");
        if !self.is_due(number) {
            return false;
        }
        self.turns += 1;
        self.read_sockets(number);
        let seat = &mut self.seats[number];
        (seat.alarm, seat.last_second) = (None, self.now.seconds);
        seat.shard.set_time(self.now);
        self.report_sends(number);

        let sockets = &self.sockets;
        let inputs = self.inputs.drain(..).map(|(id, client, range)| (id, &sockets[client].requests[range]));
        self.seats[number].shard.turn(inputs);
        self.act_on_notices(number);
        self.write_sockets(number);
        if !self.defers_sends {
            self.report_sends(number);
            self.act_on_notices(number);
        }
        let seat = &mut self.seats[number];
        if seat.accepted.is_empty() && seat.to_read.is_empty() {
            seat.alarm = seat.shard.sleep().map(|micros| self.now.micros.saturating_add(micros));
        }
        true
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

    fn read_sockets(&mut self, number: usize) {
        let Seat { shard, to_read, .. } = &mut self.seats[number];
        to_read.retain(|&client| {
            let socket = &mut self.sockets[client];
            let Some(id) = socket.id else { return false };
            let appetite = shard.appetite(id);
            let end = socket.requests.len().min(socket.read_len + appetite);
            socket.is_paused = appetite == 0;
            if !socket.is_paused && socket.read_len == end && socket.is_shut {
                socket.has_reported_end = true;
                self.inputs.push((id, client, 0..0));
            }
            while socket.read_len < end {
                let len = socket.piece_len.min(end - socket.read_len);
                self.inputs.push((id, client, socket.read_len..socket.read_len + len));
                socket.read_len += len;
            }
            let has_more = end < socket.requests.len() || socket.is_shut && !socket.has_reported_end;
            socket.is_listed = has_more && !socket.is_paused;
            socket.is_listed
        });
    }

    fn write_sockets(&mut self, number: usize) {
        let Seat { shard, clients, accepted, .. } = &mut self.seats[number];
        for transmit in shard.output().transmits() {
            let socket = &mut self.sockets[clients[transmit.connection]];
            assert_eq!(socket.id, Some(transmit.connection), "a transmit for a closed connection");
            let room = if socket.is_broken { 0 } else { socket.window.saturating_sub(socket.replies.len()) };
            let len = transmit.len.min(room);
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

    fn report_sends(&mut self, number: usize) {
        for transmit in 0..self.seats[number].accepted.len() {
            let seat = &mut self.seats[number];
            if seat.shard.sent(transmit, seat.accepted[transmit]) {
                let client = seat.clients[seat.shard.output().transmits()[transmit].connection];
                self.sockets[client].awaits_room = true;
                self.note_room(Client(client));
            }
        }
        self.seats[number].accepted.clear();
    }

    fn act_on_notices(&mut self, number: usize) {
        let mut notices = mem::take(&mut self.notices);
        self.seats[number].shard.swap_notices(&mut notices);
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
                    (socket.requests, socket.read_len) = (Vec::new(), 0);
                    seat.shard.forget(id);
                }
                Notice::Adopt(_) => unreachable!("connections are opened on their own shard"),
            }
        }
        self.notices = notices;
    }
}
