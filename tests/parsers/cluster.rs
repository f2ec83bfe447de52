//! Real shards on one thread, driven as `runtime::worker` drives them, with vectors for sockets.

use std::sync::Arc;

use shardcached::base::operation::Now;
use shardcached::config::{Config, Protocol};
use shardcached::observe::stats::Process;
use shardcached::shard::{ConnectionId, Endpoint, Logins, Notice, Shard, Shared};
use shardcached::store::Pool;

const TURN_MICROS: u64 = 50;
const STARTED_AT: u32 = 1_800_000_000;
/// Turns in which no byte moves before the shards count as stuck.
const STILL_TURNS_MAX: usize = 100_000;

/// The most that a socket delivers, and takes, in one turn.
#[derive(Clone, Copy)]
pub struct Pace {
    pub read_bytes: usize,
    pub write_bytes: usize,
}

impl Pace {
    pub const WHOLE: Self = Self { read_bytes: usize::MAX, write_bytes: usize::MAX };
}

/// A connection that sends `unread` and then ends its stream.
pub struct Client<'a> {
    shard: usize,
    /// `None` once the shard has closed it.
    id: Option<ConnectionId>,
    /// `None` once the end has been delivered.
    unread: Option<&'a [u8]>,
    pace: Pace,
    is_datagram: bool,
    /// The shard has said not to read until further notice.
    is_paused: bool,
    pub replies: Vec<u8>,
}

pub struct Cluster {
    pub shared: Arc<Shared>,
    shards: Vec<Shard>,
    micros: u64,
}

fn time(micros: u64, seconds: u32) -> Now {
    Now { micros, seconds, unix: seconds }
}

impl Cluster {
    pub fn new(config: Config, shards: usize, logins: Logins) -> Self {
        let pool = Pool::new(config.memory_bytes, shards, false, 1);
        let shared = Shared::new(
            config,
            pool,
            logins,
            Box::new(Process { listeners: vec![(3, "listener".into())], ..Process::default() }),
        );
        let shards = (0..shards).map(|number| Shard::new(number, &shared, time(0, STARTED_AT))).collect();
        Self { shared, shards, micros: 0 }
    }

    pub fn pass_seconds(&mut self, seconds: u64) {
        self.micros += seconds * 1_000_000;
    }

    pub fn connect<'a>(
        &mut self,
        shard: usize,
        protocol: Protocol,
        input: &'a [u8],
        pace: Pace,
    ) -> Client<'a> {
        let shard = shard % self.shards.len();
        let id = self.shards[shard].open(Endpoint { listener: Some(0), ..Endpoint::default() }, protocol);
        let (unread, replies) = (Some(input), Vec::new());
        Client { shard, id: Some(id), unread, pace, is_datagram: false, is_paused: false, replies }
    }

    /// A datagram arrives whole and with its end, whatever the shard's appetite.
    pub fn deliver<'a>(&mut self, shard: usize, payload: &'a [u8]) -> Client<'a> {
        let shard = shard % self.shards.len();
        let id = self.shards[shard].open(Endpoint::default(), Protocol::Auto);
        let (unread, replies) = (Some(payload), Vec::new());
        Client {
            shard,
            id: Some(id),
            unread,
            pace: Pace::WHOLE,
            is_datagram: true,
            is_paused: false,
            replies,
        }
    }

    /// Turns the shards until they have closed all `clients`, and panics if they never would.
    pub fn serve(&mut self, clients: &mut [Client]) {
        let mut still_turns = 0;
        while clients.iter().any(|client| client.id.is_some()) {
            let moved: usize = (0..self.shards.len()).map(|shard| self.turn(shard, clients)).sum();
            still_turns = if moved == 0 { still_turns + 1 } else { 0 };
            assert!(still_turns < STILL_TURNS_MAX, "a connection is neither served nor closed");
            // A clock that stands still while bytes move keeps the pace from showing in expiries.
            self.micros += if still_turns > 16 { TURN_MICROS } else { 0 };
        }
    }

    /// Returns the number of bytes read and written.
    fn turn(&mut self, number: usize, clients: &mut [Client]) -> usize {
        let (shard, mut inputs) = (&mut self.shards[number], Vec::new());
        for client in clients.iter_mut().filter(|client| client.shard == number && !client.is_paused) {
            let (Some(id), Some(unread)) = (client.id, client.unread) else { continue };
            if client.is_datagram {
                inputs.extend([(id, unread), (id, &[][..])]);
                client.unread = None;
                continue;
            }
            let appetite = shard.appetite(id);
            client.is_paused = appetite == 0;
            if !client.is_paused {
                let (input, rest) = unread.split_at(unread.len().min(appetite).min(client.pace.read_bytes));
                client.unread = (!input.is_empty()).then_some(rest);
                inputs.push((id, input));
            }
        }
        let mut moved = inputs.iter().map(|(_, input)| input.len()).sum();
        shard.set_time(time(self.micros, STARTED_AT + (self.micros / 1_000_000) as u32));
        shard.turn(inputs.into_iter());

        // Notices come before the sends, as in the driver; those that a send causes wait a turn.
        let mut notices = Vec::new();
        shard.swap_notices(&mut notices);
        for notice in notices {
            match notice {
                Notice::Read(id) => find(clients, number, id).is_paused = false,
                Notice::Close(id) => {
                    find(clients, number, id).id = None;
                    shard.forget(id);
                }
                Notice::Wake(_) | Notice::Adopt(_) => {}
            }
        }
        for index in 0..shard.output().transmits().len() {
            let transmit = &shard.output().transmits()[index];
            let (id, client) = (transmit.connection, find(clients, number, transmit.connection));
            // The socket's buffer grows with use, so that long replies do not take a turn a byte.
            let accepted = transmit.len.min(client.pace.write_bytes.max(client.replies.len() / 8));
            let end = client.replies.len() + accepted;
            for chunk in shard.output().chunks(transmit) {
                client.replies.extend_from_slice(&chunk[..chunk.len().min(end - client.replies.len())]);
            }
            assert_eq!(client.replies.len(), end, "a transmit is shorter than it says");
            moved += accepted;
            if shard.sent(index, Some(accepted)) {
                shard.writable(id);
            }
        }
        moved
    }
}

fn find<'c, 'a>(clients: &'c mut [Client<'a>], shard: usize, id: ConnectionId) -> &'c mut Client<'a> {
    let is_it = |client: &&mut Client| client.shard == shard && client.id == Some(id);
    clients.iter_mut().find(is_it).expect("a shard speaks only of open connections")
}
