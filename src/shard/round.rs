//! Turns a connection's input into a round of requests.
//!
//! Requests are first staged, still borrowing from the receive buffer. If this shard can answer the
//! whole round, they run from there, together with those of other connections, and their replies
//! are rendered straight into the output. Otherwise the round is handed to the router.

use super::batch::in_stages;
use super::connection::Phase;
use super::copies::Lookup;
use super::upload::Progress;
use super::{ConnectionId, Shard};
use crate::base::counters::Event;
use crate::base::operation::{KEY_BYTES_MAX, Outcome};
use crate::observe::latency::Kind;
use crate::protocol::reply::{self, REPLY_BYTES_MAX, Rendered};
use crate::protocol::{Answer, Command, Dialect, Parser, Plain, Request, decode_key};
use crate::store::Body;

/// Large enough that a 100-key `get` needs a single trip to each shard.
const ROUND_REQUESTS_MAX: usize = 256;
/// The replies that a round aims for: at most this is left behind by a client that stops reading.
const ROUND_BYTES: usize = 64 << 10;
/// Rounds shrink as the buffers of stalled clients grow.
const BUFFERED_BYTES_TIGHT: usize = 2 << 20;
const ROUND_BYTES_WHEN_TIGHT: usize = 8 << 10;
pub const BUFFERED_BYTES_MAX: usize = 6 << 20;
const ROUND_REQUESTS_WHEN_OVER: usize = 4;

/// Enough requests to hide the latency of memory, and few enough to stay in the first-level cache.
const STAGED_MAX: usize = 64;

#[derive(Clone, Copy)]
pub enum Source {
    Owner { shard: u16, wants_loan: bool },
    Copy(u16),
}

#[repr(u8)]
pub enum Staged<'a> {
    Plain {
        source: Source,
        hash: u64,
        plain: Plain<'a>,
    },
    Request {
        request: Request<'a>,
        hash: u64,
        source: Source,
    },
    Answer(Answer, Dialect),
    /// Follows the last request of a round that this shard answers alone.
    End {
        connection: ConnectionId,
        requests: u32,
    },
}

/// The round being read.
struct Reading {
    connection: ConnectionId,
    /// Where its requests start among the staged ones.
    first: usize,
    routed: Option<u32>,
    has_remote: bool,
    /// A bit for each remote key so far. A copy must not overtake an earlier request for its key.
    forwarded: [u64; 4],
    requests: usize,
    requests_max: usize,
    /// A `get` of many keys is one command.
    commands: usize,
    kinds: [u16; Kind::COUNT],
}

impl Reading {
    #[inline(always)]
    fn count(&mut self, kind: Kind, parser: &Parser) {
        self.requests += 1;
        if !parser.is_between_keys() {
            self.commands += 1;
            self.kinds[kind as usize] += 1;
        }
    }
}

impl Shard {
    fn round_requests_max(&self, reply_len: u16) -> usize {
        let bytes = match self.buffered_bytes {
            ..BUFFERED_BYTES_TIGHT => ROUND_BYTES,
            BUFFERED_BYTES_TIGHT..BUFFERED_BYTES_MAX => ROUND_BYTES_WHEN_TIGHT,
            _ => return ROUND_REQUESTS_WHEN_OVER,
        };
        if usize::from(reply_len) * ROUND_REQUESTS_MAX <= bytes {
            return ROUND_REQUESTS_MAX;
        }
        (bytes / usize::from(reply_len)).max(1)
    }

    /// Starts a round for an idle connection, and returns how much of `input` it took.
    pub(super) fn read_round<'a>(
        &mut self,
        id: ConnectionId,
        input: &'a [u8],
        staged: &mut Vec<Staged<'a>>,
    ) -> usize {
        let connection = &self.connections[id];
        let (mut parser, reply_len) = (connection.parser, connection.reply_len);
        let (mut has_upload, mut is_closing) = (connection.upload.is_some(), false);
        let mut reading = Reading {
            connection: id,
            first: staged.len(),
            routed: None,
            has_remote: false,
            forwarded: [0; 4],
            requests: 0,
            requests_max: self.round_requests_max(reply_len),
            commands: 0,
            kinds: [0; Kind::COUNT],
        };
        let (mut rest, mut is_hungry, mut admin) = (input, false, None);

        while self.has_room_in(&reading) {
            if has_upload {
                match self.continue_upload(id, &mut rest) {
                    Progress::Hungry => is_hungry = true,
                    Progress::Waiting => {}
                    Progress::Ended(mut upload) => {
                        let round = self.route_staged(&mut reading, staged);
                        parser.skip(upload.unread_len());
                        match upload.finish() {
                            Ok((request, body)) => self.route_owned(&mut reading, round, &request, body),
                            Err((answer, dialect)) => staged.push(Staged::Answer(answer, dialect)),
                        }
                        reading.count(Kind::Set, &parser);
                        has_upload = false;
                        continue;
                    }
                }
                break;
            }
            rest = self.read_plain_requests(&mut reading, &mut parser, rest, staged);
            if !self.has_room_in(&reading) {
                break;
            }
            let Some((command, taken)) = parser.parse(rest) else {
                is_hungry = true;
                break;
            };
            let mut kind = Kind::Other;
            match command {
                Command::Keyed(request) => {
                    kind = Kind::of(&request.op);
                    if request.dialect.has_encoded_key() {
                        let round = self.route_staged(&mut reading, staged);
                        self.route_owned(&mut reading, round, &request, None);
                    } else {
                        let hash = self.hasher.hash(request.key);
                        let source =
                            self.choose_source(&mut reading, request.key, hash, request.op.is_plain_read());
                        staged.push(Staged::Request { request, hash, source });
                    }
                }
                Command::Answer(answer, dialect) => staged.push(Staged::Answer(answer, dialect)),
                Command::Close(last_words) => {
                    staged.extend(last_words.map(|(answer, dialect)| Staged::Answer(answer, dialect)));
                    (rest, is_closing) = (&[], true);
                    reading.requests += 1;
                    break;
                }
                // A barrier: it runs alone, once all before it has taken effect.
                Command::Admin(command, dialect) => {
                    if reading.requests == 0 {
                        (rest, admin) = (&rest[taken..], Some((command, dialect)));
                        reading.kinds[Kind::Other as usize] = 1;
                    }
                    break;
                }
                Command::Upload(request, len) => {
                    self.start_upload(id, &request, len);
                    (rest, has_upload) = (&rest[taken..], true);
                    continue;
                }
                Command::Skipped => {
                    rest = &rest[taken..];
                    continue;
                }
            }
            rest = &rest[taken..];
            reading.count(kind, &parser);
        }

        let Reading { requests, kinds, .. } = reading;
        let taken = input.len() - rest.len();
        let connection = &mut self.connections[id];
        connection.parser = parser;
        connection.is_hungry = is_hungry || rest.is_empty() && !has_upload;
        connection.is_closing |= is_closing;
        if requests > 0 || admin.is_some() {
            (connection.phase, connection.kinds, connection.round_started) =
                (Phase::Busy, kinds, self.now.micros);
        }
        if let Some((command, dialect)) = admin {
            self.run_staged(staged);
            self.administer(id, command, dialect);
        } else if requests > 0 {
            self.counters.add(Event::Request, requests);
            self.counters.add(Event::Yielded, usize::from(!is_hungry && !rest.is_empty()));
            if reading.has_remote || reading.routed.is_some() {
                let round = self.route_staged(&mut reading, staged);
                self.router.end_round(round, taken + requests * usize::from(reply_len));
            } else {
                staged.push(Staged::End { connection: id, requests: requests as u32 });
                if staged.len() >= STAGED_MAX {
                    self.run_staged(staged);
                }
            }
        }
        taken
    }

    #[inline(always)]
    fn has_room_in(&self, reading: &Reading) -> bool {
        reading.requests < reading.requests_max && reading.commands < self.round_commands_max
    }

    /// Stages the plain requests at the start of `input`, and returns the rest.
    #[inline(never)]
    fn read_plain_requests<'a>(
        &mut self,
        reading: &mut Reading,
        parser: &mut Parser,
        mut input: &'a [u8],
        staged: &mut Vec<Staged<'a>>,
    ) -> &'a [u8] {
        while self.has_room_in(reading)
            && let Some((plain, rest)) = parser.parse_plain(input)
        {
            let hash = self.hasher.hash(plain.key);
            let source = self.choose_source(reading, plain.key, hash, plain.is_read());
            // Unlike `push`, this builds the entry in place.
            staged.extend(std::iter::once_with(|| Staged::Plain { source, hash, plain }));
            reading.count(if plain.is_read() { Kind::Get } else { Kind::Set }, parser);
            input = rest;
        }
        input
    }

    #[inline(always)]
    fn choose_source(&mut self, reading: &mut Reading, key: &[u8], hash: u64, is_plain_read: bool) -> Source {
        self.hot_keys.see(key, hash);
        let shard = self.hasher.shard(hash);
        let mut wants_loan = false;
        if shard != self.number {
            let (word, bit) = (&mut reading.forwarded[hash as usize >> 6 & 3], 1 << (hash & 63));
            if self.uses_copies && *word & bit == 0 && is_plain_read {
                match self.copies.look_up(key, hash, shard, &self.shared.pool, self.now.seconds) {
                    Lookup::Hit(slot) => return Source::Copy(slot),
                    Lookup::Miss { wants_loan: wanted } => wants_loan = wanted,
                }
            }
            *word |= bit;
            reading.has_remote = true;
            self.counters.count(Event::Forwarded);
        }
        Source::Owner { shard: shard as u16, wants_loan }
    }

    /// Hands the round to the router, with all of it that is staged so far.
    #[inline]
    fn route_staged(&mut self, reading: &mut Reading, staged: &mut Vec<Staged>) -> u32 {
        let round = *reading.routed.get_or_insert_with(|| self.router.start_round(reading.connection));
        for entry in &staged[reading.first..] {
            match *entry {
                Staged::Plain { ref plain, hash, source: Source::Owner { shard, wants_loan } } => {
                    self.router.route(
                        round,
                        shard.into(),
                        #[inline(always)]
                        |batch| batch.push_plain(plain, hash, wants_loan),
                    );
                }
                Staged::Request { ref request, hash, source: Source::Owner { shard, wants_loan } } => {
                    self.router
                        .route(round, shard.into(), |batch| batch.push(request, hash, None, wants_loan));
                }
                _ => {
                    // The output's free room serves as scratch: nothing is committed.
                    let len = self.render_ready(entry).len;
                    self.router.route_reply(round, &self.output.room()[..len]);
                }
            }
        }
        staged.truncate(reading.first);
        round
    }

    /// Routes a request that cannot be staged, because its key or value is not in the input.
    #[inline(never)]
    fn route_owned(&mut self, reading: &mut Reading, round: u32, request: &Request, body: Option<Body>) {
        let mut decoded = [0; KEY_BYTES_MAX];
        let mut request = *request;
        if request.dialect.has_encoded_key() {
            request.key = decode_key(request.key, &mut decoded).expect("the parser checked the key");
        }
        let hash = self.hasher.hash(request.key);
        match self.choose_source(reading, request.key, hash, request.op.is_plain_read()) {
            Source::Owner { shard, wants_loan } => {
                self.router.route(round, shard.into(), |batch| batch.push(&request, hash, body, wants_loan));
            }
            source => {
                _ = self.route_staged(
                    &mut Reading { first: 0, ..*reading },
                    &mut vec![Staged::Request { request, hash, source }],
                )
            }
        }
    }

    /// Renders a reply that needs no store into the output's free room.
    #[inline(never)]
    fn render_ready(&mut self, entry: &Staged) -> Rendered {
        let (request, slot) = match *entry {
            Staged::Answer(answer, dialect) => return answer.render(self.output.room(), &dialect),
            Staged::Plain { plain, source: Source::Copy(slot), .. } => {
                (plain.expand(|request| *request), slot)
            }
            Staged::Request { request, source: Source::Copy(slot), .. } => (request, slot),
            _ => unreachable!("only answers and copies are ready"),
        };
        let item = self.copies.item(slot);
        self.counters.count(Event::CopyHit);
        self.counters.count_item(Event::GetHit, item.size);
        reply::render(self.output.room(), &request, &Outcome::Found(item), self.now)
    }

    pub(super) fn run_staged(&mut self, staged: &mut Vec<Staged>) {
        const _: () =
            assert!(2 * (STAGED_MAX + ROUND_REQUESTS_MAX) * REPLY_BYTES_MAX < 4 << 20, "see MAPPED_BYTES");
        let hash_of = |number: usize| match staged[number] {
            Staged::Plain { hash, source: Source::Owner { .. }, .. }
            | Staged::Request { hash, source: Source::Owner { .. }, .. } => Some(hash),
            _ => None,
        };
        in_stages(
            self,
            staged.len(),
            hash_of,
            #[inline(always)]
            |shard, number| match &staged[number] {
                &Staged::Plain { plain, hash, source: Source::Owner { .. } } => {
                    let Self { store, counters, prefixes, output, .. } = shard;
                    let (len, body) =
                        Self::execute_plain(store, counters, prefixes, plain, hash, output.room());
                    output.commit(len, body);
                }
                Staged::Request { request, hash, source: Source::Owner { .. } } => {
                    let Self { store, counters, prefixes, output, .. } = shard;
                    let (len, body) =
                        Self::execute(store, counters, prefixes, request, *hash, None, output.room());
                    output.commit(len, body);
                }
                &Staged::End { connection, requests } => shard.finish_round(connection, requests as usize),
                ready => {
                    let len = shard.render_ready(ready).len;
                    shard.output.commit(len, None);
                }
            },
        );
        staged.clear();
    }
}

/// An empty vector that keeps its memory but forgets what its elements borrowed from.
pub fn recycle<'b>(mut staged: Vec<Staged>) -> Vec<Staged<'b>> {
    staged.clear();
    staged.into_iter().map(|_| unreachable!()).collect()
}
