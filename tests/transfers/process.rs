//! One server process: its shards, the machines of its transfers, and the connections of its followers.
//!
//! It starts, stops and hands over in the steps that `src/runtime` takes.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Context, Waker};

use fastrand::Rng;
use shardcached::access::{Accounts, Entrance, password_file};
use shardcached::base::operation::{Key, Now};
use shardcached::base::tenant::{self, Quota};
use shardcached::config::{Config, Surroundings, TenantsFile};
use shardcached::store::Pool;
use shardcached::transfer::formats::feed::Origin;
use shardcached::transfer::formats::frame;
use shardcached::transfer::formats::handover::{END, Following, Frozen};
use shardcached::transfer::formats::saved::SavedHeader;
use shardcached::transfer::handover::{self, Outgoing, Taker, Wanted};
use shardcached::transfer::key_map::KeyMap;
use shardcached::transfer::link::block_on;
use shardcached::transfer::saved;
use shardcached::transfer::sink::Sink;

use crate::cluster::{Client, Cluster};
use crate::network::{Cell, File, OneWorker, Shards, Wire};

/// What a connection to a server finds.
#[derive(Default)]
pub struct Address {
    pub is_listening: bool,
    pub backlog: Vec<Wire>,
    /// No byte gets to its server's followers, or from them, before this time.
    pub cut_off_until: u64,
}

/// All that a process is started with.
pub struct Launch {
    pub config: Config,
    pub source: Option<Cell<Address>>,
    pub clock: Cell<Now>,
    pub drops_batches: bool,
    pub has_tenants: bool,
}

/// With tenants, the listeners of the one whose keys are checked, and of its neighbour.
pub const CHECKED: usize = 1;
pub const NEIGHBOUR: usize = 2;

type Machine = Pin<Box<dyn Future<Output = ()>>>;

pub struct Process {
    pub cluster: Cluster,
    launch: Launch,
    machines: Vec<Machine>,
    to_wake: Cell<Vec<usize>>,
    followers: Vec<(Wire, Client)>,
    /// With the keys to ask it for.
    predecessor: Option<(Wire, mpsc::Receiver<Wanted>, KeyMap)>,
    /// Its shards have ended, and it gives its items away.
    is_frozen: bool,
    pub stalled_until: u64,
}

/// Each process gives the same tenants other numbers.
fn with_tenants(config: Config, shards: usize, seed: u64) -> Cluster {
    let pool = Pool::with_tenants(config.memory_bytes, shards, false, seed, true);
    let earlier: Vec<_> =
        ["neighbour", "checked", "spare"].into_iter().cycle().skip(seed as usize % 3).take(2).collect();
    pool.tenants()
        .unwrap()
        .configure(&earlier.into_iter().map(|name| (name, Quota::default())).collect::<Vec<_>>());
    let accounts = Accounts::new(password_file::parse(b"ops:secret").unwrap());
    let cluster = Cluster::with_pool(config, pool, Some(accounts));
    let file = b"admins = ['ops']\ntenants.checked.listen = ['localhost:1']\ntenants.neighbour.listen = ['localhost:2']\ntenants.spare = {}";
    let file = TenantsFile::parse(file, Surroundings::default()).unwrap();
    let sockets: Vec<_> = [CHECKED, NEIGHBOUR]
        .map(Entrance::Stream)
        .into_iter()
        .zip(file.addresses().map(|address| address.entry.clone()))
        .collect();
    cluster.shared.tenancy.as_ref().unwrap().install(&file, &sockets);
    cluster
}

impl Process {
    fn new(launch: Launch, random: &mut Rng) -> Self {
        let (config, shards, seed) = (launch.config.clone(), random.usize(1..=3), random.u64(..));
        let mut cluster = match launch.has_tenants {
            true => with_tenants(config, shards, seed),
            false => Cluster::new(config, shards, seed),
        };
        cluster.advance(launch.clock.get().micros);
        let (machines, to_wake, followers) = Default::default();
        Self {
            cluster,
            launch,
            machines,
            to_wake,
            followers,
            predecessor: None,
            is_frozen: false,
            stalled_until: 0,
        }
    }

    fn sink(&self) -> Sink<'static> {
        let (shared, Launch { clock, drops_batches, config, .. }) =
            (Arc::clone(&self.cluster.shared), &self.launch);
        let shards = Shards {
            shared,
            clock: clock.clone(),
            to_wake: self.to_wake.clone(),
            drops_batches: *drops_batches,
        };
        Sink::new(shards, &self.cluster.shared.pool, config.item_bytes_max)
    }

    fn begin_transfers(&mut self, origin: Origin, following: Following, random: &mut Rng) {
        let login = self.launch.has_tenants.then(|| b"ops secret".into());
        let follower =
            self.cluster.shared.begin_transfers(random.u64(2..), (origin, following), login, self.sink());
        let Some((follower, address)) = follower.zip(self.launch.source.clone()) else { return };
        let clock = self.launch.clock.clone();
        self.machines.push(Box::pin(follower.run(move || {
            let mut address = address.get();
            if clock.get().micros < address.cut_off_until {
                return Err(ErrorKind::TimedOut.into());
            }
            let wire = Wire::default();
            address
                .is_listening
                .then(|| address.backlog.push(wire.other_end()))
                .ok_or(ErrorKind::ConnectionRefused)?;
            io::Result::Ok(wire.link(&clock))
        })));
    }

    pub fn start(launch: Launch, saved: Option<File>, random: &mut Rng) -> Self {
        let mut process = Self::new(launch, random);
        let Some(file) = saved else {
            process.begin_transfers(Origin::Empty, Following::Nobody, random);
            return process;
        };
        let (shared, now, len) =
            (Arc::clone(&process.cluster.shared), process.cluster.now(), file.get().len());
        let header = SavedHeader::read(&file.get()[..], len as u64).unwrap();
        let server = (&shared.config, &*shared.warming);
        saved::load(Arc::new(file), &header, shared.idle_stores(), server, &OneWorker(now)).unwrap();
        process.begin_transfers(Origin::Saved, header.cache.following, random);
        process
    }

    pub fn save(self) -> File {
        let (shared, file, worker) = (&self.cluster.shared, File::default(), OneWorker(self.cluster.now()));
        saved::save(&file, (1, None), shared.idle_stores(), (&shared.config, &shared.warming), &worker)
            .unwrap();
        file
    }

    /// Returns the successor. This process must go on taking steps until it `has_ended`.
    pub fn hand_over(&mut self, launch: Launch, random: &mut Rng) -> Self {
        self.cluster.run_until_asleep();
        self.cut_followers();
        let (wire, shared, clock) =
            (Wire::default(), Arc::clone(&self.cluster.shared), self.launch.clock.clone());
        let (link, mut own_link) = (wire.other_end().link(&clock), wire.link(&clock));
        let giving = async move {
            let (connections, deleted) = Default::default();
            let outgoing = Outgoing { connections, deleted, flash_seal: None };
            let server = (&shared.config, &*shared.warming);
            _ = handover::give(link, shared.idle_stores(), outgoing, server, || *clock.get()).await;
        };
        self.machines.insert(0, Box::pin(giving));
        self.is_frozen = true;
        self.poll();

        let mut successor = Self::new(launch, random);
        let first_len = frame::HEAD_BYTES
            + frame::take(&mut &*wire.incoming.get().bytes.make_contiguous()).unwrap().1.len();
        wire.incoming.get().let_through(first_len);
        let frozen = Frozen::decode(&block_on(own_link.frame()).unwrap().1).unwrap();
        let (shared, (asker, wants)) = (Arc::clone(&successor.cluster.shared), mpsc::channel());
        let taker = Taker::begin(
            own_link,
            &frozen,
            shared.idle_stores(),
            successor.sink(),
            (&shared.config, &shared.warming),
        );
        let keys = taker.keys();
        successor.machines.push(Box::pin(async { _ = taker.run(|_, _| {}, || {}).await }));
        successor.begin_transfers(Origin::Other, frozen.following, random);
        (0..shared.shards()).for_each(|number| successor.cluster.shard(number).take_over(asker.clone()));
        successor.predecessor = Some((wire, wants, keys));
        successor
    }

    pub fn is_taking_over(&self) -> bool {
        self.predecessor.is_some() || self.cluster.shared.warming.is_taking_over.load(Relaxed)
    }

    fn poll(&mut self) {
        let context = &mut Context::from_waker(Waker::noop());
        self.machines.retain_mut(|machine| machine.as_mut().poll(context).is_pending());
        self.to_wake.get().drain(..).for_each(|shard| self.cluster.wake(shard));
    }

    /// Moves some bytes, and gives each machine and some shards a turn. `hides_feed` makes it a memcached.
    pub fn step(&mut self, address: &Cell<Address>, hides_feed: bool, random: &mut Rng) {
        let now = self.launch.clock.get().micros;
        if now < self.stalled_until {
            return;
        }
        self.cluster.advance(now - self.cluster.now().micros);
        self.poll();
        if self.is_frozen {
            return;
        }
        let some_bytes = |random: &mut Rng| {
            [0, random.usize(..100), random.usize(..20_000), usize::MAX][random.usize(..4)]
        };
        if let Some((wire, wants, keys)) = &self.predecessor {
            let (mut frames, mut outgoing) = (Vec::new(), wire.outgoing.get());
            wants.try_iter().for_each(|wanted| wanted.put(&mut frames, keys));
            let is_over = matches!(wants.try_recv(), Err(mpsc::TryRecvError::Disconnected));
            outgoing
                .bytes
                .extend(frames.into_iter().chain(frame::head(END, 0).into_iter().filter(|_| is_over)));
            outgoing.let_through(usize::MAX);
            wire.incoming.get().let_through(some_bytes(random).min(4000));
            drop(outgoing);
            self.predecessor.take_if(|_| is_over);
        }
        if now >= address.get().cut_off_until {
            for wire in address.get().backlog.drain(..) {
                self.followers.push((wire, self.cluster.open(random.usize(..self.cluster.shards()))));
            }
            self.followers.retain(|(wire, client)| {
                let (mut incoming, mut outgoing) = (wire.incoming.get(), wire.outgoing.get());
                incoming.let_through(if hides_feed { usize::MAX } else { some_bytes(random) });
                match incoming.take_arrived() {
                    bytes if hides_feed && bytes.starts_with(b"replicate") => {
                        self.cluster.send(*client, b"unknown\r\n")
                    }
                    bytes => self.cluster.send(*client, &bytes),
                }
                outgoing.bytes.extend(self.cluster.take_replies(*client));
                outgoing.let_through(some_bytes(random));
                let is_over = incoming.is_closed && incoming.bytes.is_empty();
                if is_over {
                    self.cluster.reset(*client);
                }
                !is_over
            });
        }
        for _ in 0..2 * self.cluster.shards() {
            self.cluster.turn(random.usize(..self.cluster.shards()));
        }
    }

    pub fn cut_followers(&mut self) {
        for (wire, _) in &self.followers {
            wire.incoming.get().cut();
            wire.outgoing.get().cut();
        }
    }

    /// The client flags of a key's item, whether or not that is hidden.
    pub fn peek(&mut self, bytes: &[u8]) -> Option<u32> {
        let (pool, buffer) = (&self.cluster.shared.pool, &mut [0; _]);
        let checked = pool.tenants().and_then(|all| all.names().into_iter().find(|it| &*it.1 == "checked"));
        let (hasher, bytes) = (pool.hasher(), tenant::stored_key(checked.map(|it| it.0), bytes, buffer));
        let (key, now) = (Key { bytes, hash: hasher.hash(bytes) }, self.cluster.now());
        let shard = self.cluster.shard(hasher.partition(key.hash));
        shard.set_time(now);
        shard.with_store(|store| store.peek(key)).map(|item| item.flags)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.cut_followers();
    }
}
