//! The servers, their clients, and the seeded schedule of what goes wrong.
//!
//! Clients write to server 0 and read from all. No server may return a value that was replaced longer ago
//! than its limit, or than the lag that it states, unless a source ended before it could send that change.
//! Whenever all is well again, each follower must have just what its source has.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use shardcached::base::operation::Now;
use shardcached::config::{Config, WarmFrom};
use shardcached::transfer::warming::FillState;

use crate::checker::{History, KEYS, Write, key};
use crate::cluster::{Client, Cluster, SECOND_MICROS};
use crate::network::{Cell, File};
use crate::process::{Address, CHECKED, Launch, NEIGHBOUR, Process};

const LAG_MICROS: u64 = SECOND_MICROS;
const EVENTS: usize = 24;
/// How many things a run counts.
pub const COUNTED: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planted {
    Nothing,
    /// A server that stops does not wait for its followers.
    StopLeavesFollowers,
    BatchIsDropped,
}

type Outcome<T = ()> = Result<T, String>;

/// A `mg`, with what was known when it was sent.
struct Read {
    key: usize,
    certain: Option<u32>,
    /// A value that was replaced before this is too old, unless that was before `excused_until`.
    too_old: u64,
    excused_until: u64,
}

/// An address, and the process that has it.
#[derive(Default)]
struct Server {
    source: Option<usize>,
    address: Cell<Address>,
    process: Option<Process>,
    predecessor: Option<Process>,
    saved: Option<File>,
    /// The changes before this may have been lost on their way here.
    excused_until: u64,
    /// Its source has ended then, and it has not caught up with another since.
    orphaned_at: Option<u64>,
    /// It has not heard from its source since it started.
    is_new: bool,
    /// When it last began to serve, or stopped being an orphan.
    sound_since: u64,
    reader: Option<(Client, Option<Read>)>,
}

pub struct World {
    random: Rng,
    planted: Planted,
    clock: Cell<Now>,
    servers: Vec<Server>,
    /// Server 0 is followed as a memcached is, and never ends.
    is_memcached: bool,
    /// A neighbour then writes and flushes the same keys, which must never show.
    has_tenants: bool,
    neighbour: Option<Client>,
    history: History,
    writer: Option<(Client, Option<(Write, u32)>)>,
    is_writing: bool,
    counts: BTreeMap<&'static str, u64>,
}

impl World {
    pub fn run(seed: u64, planted: Planted) -> Outcome<BTreeMap<&'static str, u64>> {
        let mut random = Rng::with_seed(seed);
        let sources: &[_] =
            [&[None, Some(0)][..], &[None, Some(0), Some(0)], &[None, Some(0), Some(1)]][random.usize(..3)];
        let is_memcached = random.u8(..6) == 0;
        let mut world = Self {
            is_memcached,
            has_tenants: !is_memcached && seed % 3 == 1,
            neighbour: None,
            random,
            planted,
            clock: Cell::default(),
            servers: sources.iter().map(|&source| Server { source, ..Server::default() }).collect(),
            history: History::new(),
            writer: None,
            is_writing: true,
            counts: BTreeMap::new(),
        };
        *world.clock.get() = Cluster::new(Config::default(), 1, 0).now();
        (0..sources.len()).for_each(|number| world.start(number));
        for event in 1..=EVENTS {
            let until = world.now() + ((2 * SECOND_MICROS) >> world.random.u32(..8));
            world.run_until(|world| world.now() >= until)?;
            if event % 6 == 0 { world.heal()? } else { world.go_wrong()? }
        }
        Ok(world.counts)
    }

    fn now(&self) -> u64 {
        self.clock.get().micros
    }

    fn count(&mut self, name: &'static str) {
        *self.counts.entry(name).or_default() += 1;
    }

    fn process(&self, number: usize) -> Option<&Process> {
        self.servers[number].process.as_ref()
    }

    fn lag(&self, number: usize) -> Option<u64> {
        self.process(number)?.cluster.shared.warming.lag_micros(self.now())
    }

    /// The server, its source, and so on up to the one that clients write to.
    fn upstream(&self, number: usize) -> Vec<usize> {
        std::iter::successors(Some(number), |&number| self.servers[number].source.filter(|_| number != 0))
            .collect()
    }

    fn launch(&mut self, number: usize) -> Launch {
        let source = self.servers[number].source;
        let warm_from = source.map(|_| WarmFrom {
            host: "source".into(),
            port: 1,
            bytes_per_second: self.random.bool().then_some(200_000),
            lag_max: Duration::from_micros(LAG_MICROS),
            login_file: None,
            tls_ca: None,
            tls_identity: None,
        });
        Launch {
            config: Config { warm_from, ..Config::default() },
            source: source.map(|source| self.servers[source].address.clone()),
            clock: self.clock.clone(),
            drops_batches: self.planted == Planted::BatchIsDropped,
            has_tenants: self.has_tenants,
        }
    }

    fn start(&mut self, number: usize) {
        let (launch, now) = (self.launch(number), self.now());
        let server = &mut self.servers[number];
        log::info!("at {now}, server {number} starts, with the source {:?}", server.source);
        server.process = Some(Process::start(launch, server.saved.take(), &mut self.random));
        (server.address.get().is_listening, server.sound_since) = (true, now);
        server.is_new = number != 0;
    }

    /// Its followers lose the changes that they have not had, unless they are among the `complete`.
    fn stop_listening(&mut self, number: usize, complete: &[usize]) {
        // It cannot pass on what it has not had itself.
        let (now, own_lag) = (self.now(), if number == 0 { 0 } else { self.lag(number).unwrap_or(u64::MAX) });
        for (other, server) in self.servers.iter_mut().enumerate().filter(|(_, it)| it.source == Some(number))
        {
            server.orphaned_at = server.orphaned_at.into_iter().chain([now.saturating_sub(own_lag)]).min();
            if !complete.contains(&other) {
                server.excused_until = now;
            }
        }
        if let [_, middle, last] = &mut self.servers[..]
            && last.source == Some(1)
        {
            last.orphaned_at = last.orphaned_at.into_iter().chain(middle.orphaned_at).min();
        }
        self.servers[number].address.get().is_listening = false;
    }

    fn end(&mut self, number: usize) -> Process {
        self.writer.take_if(|_| number == 0);
        let server = &mut self.servers[number];
        (server.reader, server.predecessor) = (None, None);
        server.address.get().backlog.drain(..).for_each(|wire| wire.outgoing.get().cut());
        server.process.take().expect("it runs")
    }

    fn go_wrong(&mut self) -> Outcome {
        let (number, now) = (self.random.usize(..self.servers.len()), self.now());
        let until = now + ((16 * SECOND_MICROS) >> self.random.u32(..7));
        let may_end = !(self.is_memcached && number == 0);
        let server = &mut self.servers[number];
        let Some(process) = &mut server.process else {
            // It has crashed, and fills from its standby.
            if number == 0 && server.saved.is_none() && self.random.u8(..3) == 0 {
                server.source = Some(1);
                self.count("fills from a standby");
            }
            self.start(number);
            return Ok(());
        };
        let is_free = !process.is_taking_over() && process.stalled_until <= now;
        let name = match self.random.u8(..7) {
            0 => {
                process.cut_followers();
                "lost connections"
            }
            1 => {
                server.address.get().cut_off_until = until;
                "partitions"
            }
            2 if is_free => {
                process.stalled_until = until;
                "stalls"
            }
            3 if may_end => {
                self.stop_listening(number, &[]);
                self.end(number);
                self.history
                    .certain
                    .iter_mut()
                    .for_each(|certain| *certain = certain.filter(|_| number != 0));
                "crashes"
            }
            4 if may_end && is_free => self.stop(number)?,
            5 | 6 if may_end && is_free => self.hand_over(number)?,
            _ => return Ok(()),
        };
        log::info!("from {now} to {}, server {number}: {name}, perhaps until {until}", self.now());
        self.count(name);
        Ok(())
    }

    /// Lets a server answer the write that is under way, and sends it no other.
    fn stop_writing(&mut self, number: usize) -> Outcome {
        self.is_writing = number != 0;
        self.run_until(|world| world.is_writing || world.writer.is_none_or(|(_, write)| write.is_none()))
    }

    fn stop(&mut self, number: usize) -> Outcome<&'static str> {
        self.stop_writing(number)?;
        let now = self.now();
        let shared = self.process(number).expect("it runs").cluster.shared.clone();
        let followers: Vec<_> =
            (0..self.servers.len()).filter(|&it| self.servers[it].source == Some(number)).collect();
        let are_all_connected = shared.followers.count() == followers.len()
            && self.servers[number].address.get().cut_off_until <= now;
        let is_in_touch = |&other: &usize| {
            self.process(other).is_some_and(|it| it.stalled_until <= now && !it.is_taking_over())
                && self.lag(other).is_some_and(|lag| lag < 50_000)
        };
        let complete: Vec<_> =
            followers.into_iter().filter(|_| are_all_connected).filter(is_in_touch).collect();
        self.stop_listening(number, &complete);
        if self.planted != Planted::StopLeavesFollowers {
            shared.followers.close();
            self.run_until(|world| shared.followers.have_all() || world.now() > now + 5 * SECOND_MICROS)?;
        }
        self.is_writing = true;
        let mut process = self.end(number);
        process.cluster.run_until_asleep();
        self.servers[number].saved = Some(process.save());
        Ok(if complete.is_empty() { "stops" } else { "stops that complete a follower" })
    }

    fn hand_over(&mut self, number: usize) -> Outcome<&'static str> {
        self.stop_writing(number)?;
        let launch = self.launch(number);
        self.writer.take_if(|_| number == 0);
        let server = &mut self.servers[number];
        let mut predecessor = server.process.take().expect("it runs");
        server.process = Some(predecessor.hand_over(launch, &mut self.random));
        (server.predecessor, server.reader, self.is_writing) = (Some(predecessor), None, true);
        if self.random.u8(..5) > 0 {
            return Ok("handovers");
        }
        let until = self.now() + self.random.u64(..100_000);
        self.run_until(|world| world.now() >= until)?;
        self.servers[number].predecessor = None;
        self.history.certain.iter_mut().for_each(|certain| *certain = certain.filter(|_| number != 0));
        self.servers[number]
            .reader
            .iter_mut()
            .flat_map(|(_, read)| read)
            .for_each(|read| read.certain = None);
        Ok("crashes of a predecessor")
    }

    fn heal(&mut self) -> Outcome {
        log::info!("at {}, all is well again", self.now());
        for number in 0..self.servers.len() {
            self.servers[number].address.get().cut_off_until = 0;
            match &mut self.servers[number].process {
                Some(process) => process.stalled_until = 0,
                None => self.start(number),
            }
        }
        self.stop_writing(0)?;
        let state = |world: &Self, number| world.process(number).unwrap().cluster.shared.warming.fill_state();
        // Twice, since a follower may hear from its source before that has started over.
        for number in (1..self.servers.len()).cycle().take(2 * self.servers.len()) {
            let since = self.now();
            self.run_until(|world| {
                let is_settled = |number| state(world, number) != FillState::Copying;
                matches!(state(world, number), FillState::Following | FillState::Done)
                    && (0..world.servers.len()).all(is_settled)
                    && world.lag(number).is_some_and(|lag| lag < world.now() - since)
            })?;
        }
        for number in 1..self.servers.len() {
            let source = self.servers[number].source.expect("it follows");
            for key in (0..KEYS).map(key) {
                let [theirs, own] = [source, number]
                    .map(|at| self.servers[at].process.as_mut().unwrap().peek(key.as_bytes()));
                if theirs.is_some() && own != theirs {
                    return Err(format!(
                        "server {number} has lost {key}: it has {own:?}, and its source {theirs:?}"
                    ));
                } else if own.is_some() && theirs.is_none() {
                    self.count("items that outlived their source");
                }
            }
            if self.process(number).unwrap().cluster.shared.warming.fill_restarts.load(Relaxed) > 0 {
                self.count("followers that started over");
            }
        }
        self.is_writing = true;
        Ok(())
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Outcome {
        let deadline = self.now() + 60 * SECOND_MICROS;
        while !is_done(self) {
            if self.now() > deadline {
                let state = |server: &Server| {
                    server.process.as_ref().map(|it| it.cluster.shared.warming.fill_state())
                };
                return Err(format!("it hangs: {:?}", self.servers.iter().map(state).collect::<Vec<_>>()));
            }
            self.step()?;
        }
        Ok(())
    }

    fn step(&mut self) -> Outcome {
        let before = *self.clock.get();
        let micros = before.micros + self.random.u64(1..4000);
        let seconds = before.seconds + (micros / SECOND_MICROS - before.micros / SECOND_MICROS) as u32;
        *self.clock.get() = Now { micros, seconds, unix: seconds };
        self.write();
        for number in 0..self.servers.len() {
            self.read(number)?;
            let Server { process, predecessor, address, .. } = &mut self.servers[number];
            for process in [process, predecessor].into_iter().flatten() {
                process.step(address, self.is_memcached && number == 0, &mut self.random);
            }
            if self.servers[number].is_new && self.lag(number).is_some() {
                (self.servers[number].is_new, self.servers[number].sound_since) = (false, micros);
            }
            let source = self.servers[number].source.map(|source| &self.servers[source]);
            // One that is stopping still answers its followers, but they stay orphans.
            let sound_source = source
                .filter(|it| it.address.get().is_listening)
                .filter(|it| !it.is_new && (it.orphaned_at.is_none() || number == 1));
            let has_caught_up = |source: &Server| {
                let since = source.sound_since.max(self.servers[number].orphaned_at.unwrap_or(0));
                self.lag(number).is_some_and(|lag| lag < micros - since)
            };
            if sound_source.is_some_and(has_caught_up) && self.servers[number].orphaned_at.take().is_some() {
                self.servers[number].sound_since = micros;
                self.count("returns of a source");
            }
        }
        Ok(())
    }

    fn write(&mut self) {
        let now = self.now();
        let Some(Process { cluster, .. }) = &mut self.servers[0].process else { return };
        if self.writer.is_none() {
            self.neighbour = self.has_tenants.then(|| cluster.open_at(0, NEIGHBOUR));
        }
        let (client, pending) = self.writer.get_or_insert_with(|| (cluster.open_at(0, CHECKED), None));
        if let Some((write, number)) = pending.take_if(|_| !cluster.take_replies(*client).is_empty()) {
            self.history.end(write, number, now);
        }
        if pending.is_none() && self.is_writing {
            let write = Write::draw(&mut self.random);
            let (request, number) = self.history.begin(write);
            cluster.send(*client, request.as_bytes());
            *pending = Some((write, number));
            if let Some(neighbour) = self.neighbour.filter(|_| self.random.u8(..4) == 0) {
                let (key, len) = (key(self.random.usize(..KEYS)), [9, 9, 9, 20_000][self.random.usize(..4)]);
                let set = format!("set {key} {} 0 {len} noreply\r\n{}\r\n", u32::MAX, "n".repeat(len));
                cluster.send(
                    neighbour,
                    if self.random.u8(..50) == 0 { b"flush_all noreply\r\n" } else { set.as_bytes() },
                );
            }
        }
    }

    fn new_read(&mut self, number: usize) -> Read {
        let (key, upstream, now) = (self.random.usize(..KEYS), self.upstream(number), self.now());
        // Server 0 may have been filled from server 1.
        let excuses =
            upstream.iter().chain(&self.servers[0].source).map(|&at| self.servers[at].excused_until);
        let orphaned_at =
            upstream.iter().filter(|&&at| at != 0).filter_map(|&at| self.servers[at].orphaned_at).min();
        let is_copy = number != 0;
        let lag = match self.lag(number) {
            _ if !is_copy => 0,
            // That of its source is not in the lag that it states.
            _ if self.is_memcached && upstream.len() > 2 => now,
            lag if self.is_memcached => lag.unwrap_or(now),
            lag => lag.unwrap_or(LAG_MICROS).min(LAG_MICROS),
        };
        Read {
            key,
            certain: self.history.certain[key].filter(|_| !is_copy && self.servers[0].source.is_none()),
            too_old: now.saturating_sub(lag).min(orphaned_at.map_or(u64::MAX, |at| at + 1)),
            excused_until: excuses.max().unwrap_or(0),
        }
    }

    fn read(&mut self, number: usize) -> Outcome {
        let (next, now) = (self.new_read(number), self.now());
        let Server { process: Some(Process { cluster, .. }), reader, .. } = &mut self.servers[number] else {
            return Ok(());
        };
        let (client, pending) =
            reader.get_or_insert_with(|| (cluster.open_at(cluster.shards() - 1, CHECKED), None));
        let Some(read) = pending else {
            cluster.send(*client, format!("mg {} f\r\n", key(next.key)).as_bytes());
            *pending = Some(next);
            return Ok(());
        };
        let reply = String::from_utf8(cluster.take_replies(*client)).unwrap();
        let value = match reply.trim_end() {
            "" => return Ok(()),
            "EN" => None,
            hit => Some(hit["HD f".len()..].parse::<u32>().unwrap()),
        };
        let Read { key: at, certain, too_old, excused_until } = *read;
        let (is_hidden, replaced_at) =
            (cluster.shared.warming.copies.are_hidden(now), value.map(|it| self.history.replaced_at(it)));
        *pending = None;
        let is_late = |replaced_at: &u64| *replaced_at < too_old.min(next.too_old);
        match replaced_at.filter(is_late) {
            Some(replaced_at) if replaced_at > excused_until.max(next.excused_until) => {
                return Err(format!(
                    "at {now}, server {number} has an old value of {}, replaced at {replaced_at}",
                    key(at)
                ));
            }
            Some(_) => self.count("old values after a crash"),
            None if certain.is_some() && certain == self.history.certain[at] && value != certain => {
                return Err(format!("at {now}, server {number} has lost {}", key(at)));
            }
            None if value.is_some() => self.count(if number == 0 { "hits" } else { "hits on copies" }),
            None if is_hidden => self.count("misses while hidden"),
            None => {}
        }
        Ok(())
    }
}
