//! Connections move until the shards are about equally busy, and then stay.

use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::config::Config;
use shardcached::shard::ThreadLoad;

use crate::cluster::{Client, Cluster, SECOND_MICROS};

const STEPS_PER_SECOND: u64 = 100;

/// Each client asks at its rate. A shard's load is in proportion to its requests.
struct Site {
    cluster: Cluster,
    clients: Vec<(Client, u64)>,
    mean_load: u64,
}

impl Site {
    fn new(shards: usize, rates: impl Iterator<Item = u64>, mean_load: u64) -> Self {
        let mut cluster = Cluster::new(Config { memory_bytes: 1 << 30, ..Config::default() }, shards, 0);
        let clients = rates.enumerate().map(|(number, rate)| (cluster.open(number % shards), rate)).collect();
        Self { cluster, clients, mean_load }
    }

    /// Returns the busiest shard's requests in percent of the mean.
    fn run_second(&mut self) -> u64 {
        let Self { cluster, clients, mean_load } = self;
        let counts = |cluster: &mut Cluster| -> Vec<_> {
            (0..cluster.shards()).map(|shard| cluster.shard(shard).counters().total(Event::Request)).collect()
        };
        let before = counts(cluster);
        for step in 0..STEPS_PER_SECOND {
            let due = |rate: u64| (step + 1) * rate / STEPS_PER_SECOND - step * rate / STEPS_PER_SECOND;
            let asking: Vec<_> = clients.iter().filter(|&&(_, rate)| due(rate) > 0).collect();
            asking.iter().for_each(|&&(client, _)| cluster.send(client, b"mn\r\n"));
            cluster.advance(SECOND_MICROS / STEPS_PER_SECOND);
            cluster.run_until_asleep();
            asking.iter().for_each(|&&(client, _)| assert_eq!(cluster.take_replies(client), b"MN\r\n"));
        }
        let requests: Vec<_> =
            counts(cluster).iter().zip(before).map(|(after, before)| after - before).collect();
        let mean = requests.iter().sum::<u64>() / requests.len() as u64;
        for (shard, count) in requests.iter().enumerate() {
            let running = (count * *mean_load / mean) as u32;
            cluster.shard(shard).migration().note_load(ThreadLoad { running, waiting: 0 });
            cluster.wake(shard);
        }
        requests.iter().max().unwrap() * 100 / mean
    }

    fn migrations(&mut self) -> u64 {
        self.cluster.total(Event::Migrated)
    }
}

/// With a sigma of 1, as for the connections of proxies and pools.
fn log_normal_rates(count: usize) -> impl Iterator<Item = u64> {
    let mut random = Rng::with_seed(1);
    (0..count).map(move |_| {
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos();
        ((2.0 * normal.exp()).round() as u64).clamp(1, STEPS_PER_SECOND)
    })
}

#[test]
fn the_busiest_of_192_shards_comes_within_15_percent_of_the_mean_and_the_moves_end() {
    let mut site = Site::new(192, log_normal_rates(192 * 32), 500);
    let busiest: Vec<_> = (0..14).map(|_| site.run_second()).collect();
    let migrations = site.migrations();
    println!("{busiest:?} percent of the mean, with {migrations} migrations");
    assert!(busiest[0] > 150 && busiest[13] <= 115);
    (0..2).for_each(|_| _ = site.run_second());
    assert_eq!(site.migrations(), migrations);
}

#[test]
fn four_busy_connections_of_one_shard_are_split_unless_the_load_is_light() {
    for (mean_load, migrations, busiest) in [(450, 2, 100), (100, 0, 200)] {
        let mut site = Site::new(2, [100, 0].repeat(4).into_iter(), mean_load);
        (0..8).for_each(|_| _ = site.run_second());
        assert_eq!((site.run_second(), site.migrations()), (busiest, migrations));
    }
}

/// Returns a connection that moves while `command` is under way, and the reply.
fn ask_amid_migration(cluster: &mut Cluster, command: &str) -> (Client, String) {
    let (moving, operator) = (cluster.open(0), cluster.open(2));
    cluster.run_until_asleep();
    cluster.send(operator, command.as_bytes());
    cluster.migrate(moving, 1);
    // Shard 1 looks before it has the connection, and shard 0 after it has given it away.
    let mut giving = cluster.begin_turn(0).unwrap();
    giving.run();
    assert!(cluster.turn(2) && cluster.turn(1));
    cluster.end_turn(giving);
    assert_eq!(cluster.migrating(), 1);
    cluster.run_until_asleep();
    (moving, String::from_utf8(cluster.take_replies(operator)).unwrap())
}

#[test]
fn close_client_finds_a_connection_that_is_between_two_shards() {
    let mut cluster = Cluster::new(Config::default(), 3, 0);
    let (moving, reply) = ask_amid_migration(&mut cluster, "close_client 0\r\n");
    assert_eq!(reply, "OK\r\n");
    assert!(cluster.is_closed(moving));
}

#[test]
fn the_lists_of_connections_have_one_that_is_between_two_shards() {
    for (command, field) in
        [("stats conns\r\n", ":secs_since_last_cmd "), ("stats clients\r\n", ":requests ")]
    {
        let mut cluster = Cluster::new(Config::default(), 3, 0);
        let (moving, amid) = ask_amid_migration(&mut cluster, command);
        let at_rest = String::from_utf8(cluster.ask(moving, command.as_bytes())).unwrap();
        assert!(at_rest.matches(field).count() >= 2, "{at_rest}");
        assert_eq!(amid.matches(field).count(), at_rest.matches(field).count(), "{amid}");
    }
}
