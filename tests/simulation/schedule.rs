//! One run: the seed picks who moves next, who stalls, and how time passes.

use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::store::Pool;

use crate::audit::{self, Totals};
use crate::cluster::{Cluster, SECOND_MICROS, Turn};
use crate::disk::Disk;
use crate::ledger::Ledger;
use crate::preemption::{self, Schedule};
use crate::scenario::{Dice, Scenario};
use crate::session::Session;

const HANDOVERS: u64 = 20;
const STALL_STEPS_MAX: usize = 4_000;
const PREEMPTION_STEPS_MAX: usize = 400;
/// A run that takes this many steps without a new request is stuck.
const BARREN_STEPS_MAX: u64 = 3_000_000;

struct World {
    scenario: Scenario,
    random: Rng,
    cluster: Cluster,
    disk: Disk,
    disk_stalled_until: u64,
    ledger: Ledger,
    sessions: Vec<Session>,
    sessions_opened: u32,
    first_second: u32,
    operations: u64,
    step: u64,
    /// How many operations had been issued when that last grew, and the step at which it did.
    last_request: (u64, u64),
    /// The step until which each stands still: the shards, and then the sessions.
    stalled_until: Vec<u64>,
}

/// Names the seed if the run panics, whether in a check or in the server.
struct Witness(u64, Scenario);

impl Drop for Witness {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let Self(seed, scenario) = self;
            eprintln!("{scenario:?}\nreplay: SIMULATION_SEED={seed} cargo test --test simulation seeded");
        }
    }
}

pub fn run(seed: u64, operations: u64) -> Totals {
    let mut random = Rng::with_seed(seed);
    let scenario = Scenario::new(&mut random);
    let _witness = Witness(seed, scenario);
    let pool = Pool::new(scenario.memory_bytes, scenario.shards, false, random.u64(..));
    let disk = Disk::new(scenario.disk, &pool, scenario.evictions);
    let mut cluster = Cluster::with_pool(scenario.config(), pool, None);
    cluster.defers_sends = scenario.defers_sends;
    let mut world = World {
        scenario,
        ledger: Ledger::new(&scenario, &mut random),
        random,
        first_second: cluster.now().seconds,
        cluster,
        disk,
        disk_stalled_until: 0,
        sessions: Vec::new(),
        sessions_opened: 0,
        operations,
        step: 0,
        last_request: (0, 0),
        stalled_until: vec![0; scenario.shards + scenario.connections],
    };
    world.sessions = (0..scenario.connections).map(|seat| world.connect_anyhow(seat)).collect();
    // New shards would not know what the old ones were doing on the disk, or were deleting.
    let handovers = if scenario.is_ordered && scenario.disk.devices == 0 { HANDOVERS } else { 0 };
    let mut migrating = 0;
    for part in 1..=handovers {
        world.operations = operations * part / (handovers + 1);
        world = preemption::run(world);
        migrating += world.hand_over_amid_migrations();
    }
    world.operations = operations;
    let mut world = preemption::run(world);
    world.calm_down();
    world.read_every_key();

    let World { mut cluster, mut ledger, mut disk, mut random, .. } = world;
    let losses = [Event::Evicted, Event::FlashEvicted, Event::FlashDamaged, Event::FlashUnreadable];
    let may_evict = losses.into_iter().any(|event| cluster.total(event) > 0);
    let may_refuse =
        !scenario.evictions || cluster.total(Event::NoMemory) + cluster.total(Event::StalledDrop) > 0;
    assert!(
        disk.has_lost_data || cluster.total(Event::FlashDamaged) == 0,
        "a read found other bytes than its own"
    );
    if cluster.total(Event::FlashMiss) > 0 {
        ledger.doubt_misses();
    }
    ledger.assert_linearizable(&scenario, may_evict, may_refuse);
    let mut totals = audit::counters(&mut cluster, &ledger);
    totals.insert("reads of extents being reclaimed".into(), disk.reads_of_victims);
    totals.insert("migrations under way at a handover".into(), migrating as u64);
    audit::memory(cluster, |cluster| disk.finish(cluster, &mut random));
    totals
}

impl Schedule for World {
    fn next_move(&mut self) -> Option<Turn> {
        let Scenario { shards, connections, step_micros_max, memory_bytes, .. } = self.scenario;
        self.step += 1;
        if self.last_request.0 < self.ledger.issued {
            self.last_request = (self.ledger.issued, self.step);
        }
        assert!(
            self.step - self.last_request.1 < BARREN_STEPS_MAX,
            "no progress: {}",
            self.describe_waiting()
        );
        let jumps = self.random.one_in(self.scenario.time_jump_rate);
        let micros = self.random.u64(..=if jumps { 3 * SECOND_MICROS / 2 } else { step_micros_max });
        self.advance(micros);
        if self.random.one_in(self.scenario.resize_rate) {
            self.cluster.shared.pool.budget.set_limit(memory_bytes * self.random.usize(1..=2));
        }
        if self.scenario.disk.devices > 0 && self.disk_stalled_until <= self.step && self.random.one_in(4) {
            self.disk.step(&mut self.cluster, &mut self.random);
            if self.random.one_in(self.scenario.disk.stall_rate) {
                self.disk_stalled_until = self.step + self.random.up_to(STALL_STEPS_MAX) as u64;
            }
        }
        if self.random.one_in(self.scenario.migration_rate) {
            self.begin_migration();
        }
        let (actor, stall_rate) = if self.random.bool() {
            (self.random.usize(..shards), self.scenario.shard_stall_rate)
        } else {
            (shards + self.random.usize(..connections), self.scenario.client_stall_rate)
        };
        if self.stalled_until[actor] > self.step {
            return None;
        }
        if self.random.one_in(stall_rate) {
            self.stalled_until[actor] = self.step + self.random.up_to(STALL_STEPS_MAX) as u64;
        }
        let Some(session) = actor.checked_sub(shards) else { return self.cluster.begin_turn(actor) };
        self.move_session(session);
        None
    }

    fn end_turn(&mut self, turn: Turn) {
        self.cluster.end_turn(turn);
    }

    fn stall_moves(&mut self) -> u64 {
        if self.random.one_in(self.scenario.preemption_rate) {
            self.random.up_to(PREEMPTION_STEPS_MAX) as u64
        } else {
            0
        }
    }

    fn is_over(&self) -> bool {
        self.ledger.issued >= self.operations
    }
}

impl World {
    fn connect(&mut self, seat: usize, is_binary: bool, is_narrow: bool) -> Session {
        self.sessions_opened += 1;
        let client = self.cluster.open(self.random.usize(..self.scenario.shards));
        Session::new(self.sessions_opened, seat as u32, client, is_binary, is_narrow)
    }

    fn connect_anyhow(&mut self, seat: usize) -> Session {
        let (is_binary, is_narrow) =
            (self.random.one_in(3), self.random.one_in(self.scenario.narrow_socket_rate));
        self.connect(seat, is_binary, is_narrow)
    }

    fn begin_migration(&mut self) {
        let client = self.sessions[self.random.usize(..self.sessions.len())].client();
        self.cluster.migrate(client, self.random.usize(..self.scenario.shards));
    }

    /// Returns how many connections were between two shards.
    fn hand_over_amid_migrations(&mut self) -> usize {
        (0..self.scenario.connections).for_each(|_| self.begin_migration());
        for _ in 0..self.scenario.shards {
            self.cluster.turn(self.random.usize(..self.scenario.shards));
        }
        let migrating = self.cluster.migrating();
        self.cluster.hand_over(|| self.random.usize(..self.scenario.shards));
        migrating
    }

    fn advance(&mut self, micros: u64) {
        self.cluster.advance(micros);
        self.ledger.second = self.cluster.now().seconds - self.first_second;
    }

    fn move_session(&mut self, number: usize) {
        let Self { scenario, random, cluster, ledger, sessions, .. } = self;
        let session = &mut sessions[number];
        session.receive(cluster, ledger);
        if session.wind_up(cluster, ledger) {
            self.sessions[number] = self.connect_anyhow(number);
            return;
        }
        if session.is_ready_to_ask(random) {
            session.composer(scenario, random, ledger).pipeline();
            if random.one_in(200) {
                session.leave(scenario, random, ledger);
            }
        }
        session.send(cluster, random);
        if random.one_in(scenario.reset_rate) {
            session.reset(cluster);
        }
    }

    /// Lets every client finish and leave. Time passes only as far as a shard has asked to sleep, so
    /// the tick of the next second cannot rescue a request that a shard has forgotten.
    fn calm_down(&mut self) {
        let Self { scenario, random, ledger, .. } = self;
        self.sessions.iter_mut().for_each(|session| session.leave(scenario, random, ledger));
        for _ in 0..BARREN_STEPS_MAX / 10 {
            let Self { random, cluster, disk, ledger, sessions, .. } = self;
            let mut has_moved = (0..cluster.shards()).filter(|&shard| cluster.turn(shard)).count() > 0;
            has_moved |= disk.finish(cluster, random);
            sessions.retain_mut(|session| {
                has_moved |= session.receive(cluster, ledger) | session.send(cluster, random);
                !session.wind_up(cluster, ledger)
            });
            if sessions.is_empty() {
                return;
            }
            if !has_moved && !(0..cluster.shards()).any(|shard| cluster.is_due(shard)) {
                let Some(micros) = cluster.micros_to_alarm() else { break };
                self.advance(micros);
            }
        }
        panic!("stuck: {}", self.describe_waiting());
    }

    /// So that no write goes unchecked for want of a later read.
    fn read_every_key(&mut self) {
        let keys: Vec<_> = (0..self.scenario.keys).filter(|&key| self.ledger.has_history(key)).collect();
        let mut reader = self.connect(0, false, false);
        reader.composer(&self.scenario, &mut self.random, &mut self.ledger).retrieve(&keys, None);
        self.sessions.push(reader);
        self.calm_down();
    }

    fn describe_waiting(&self) -> String {
        let waiting = self.sessions.iter().filter(|session| session.is_waiting());
        waiting.take(5).map(Session::describe).collect::<Vec<_>>().join("\n")
    }
}
