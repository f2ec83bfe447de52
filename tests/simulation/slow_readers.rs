//! Clients that are slow to read values from flash: they get them whole, and cost others nothing.

use fastrand::Rng;
use shardcached::base::counters::Event;
use shardcached::config::Config;

use crate::cluster::{Client, Cluster};
use crate::disk::{Disk, DiskPlan, cluster_with_disk};

struct Server {
    cluster: Cluster,
    disk: Disk,
    writer: Client,
    value_len: usize,
}

impl Server {
    /// `-t 2 -m 32` with `count` values, of which the first are on flash.
    fn filled(flash_mib: u64, count: usize, value_len: usize) -> Self {
        let config = Config { memory_bytes: 32 << 20, item_bytes_max: 2 << 20, ..Config::default() };
        let plan =
            DiskPlan { devices: 1, extents_each: flash_mib / 4, slot_bytes: 4 << 20, ..DiskPlan::default() };
        let (mut cluster, disk) = cluster_with_disk(config, 2, plan);
        let mut server = Self { writer: cluster.open(1), cluster, disk, value_len };
        (0..count).for_each(|id| _ = server.set(id));
        server
    }

    fn value(&self, id: usize) -> Vec<u8> {
        let mut bytes = vec![0; self.value_len];
        Rng::with_seed(id as u64).fill(&mut bytes);
        bytes
    }

    fn pass_millis(&mut self, millis: usize) {
        for _ in 0..millis {
            self.cluster.run_until_asleep();
            self.disk.finish(&mut self.cluster, &mut Rng::with_seed(0));
            self.cluster.advance(1_000);
        }
    }

    /// Returns how many milliseconds `reply` took.
    #[track_caller]
    fn ask(&mut self, request: &[u8], reply: &[u8]) -> usize {
        self.cluster.send(self.writer, request);
        let is_answered = |_: &usize| {
            self.pass_millis(1);
            self.cluster.replies(self.writer).len() >= reply.len()
        };
        let millis = (0..5_000).find(is_answered).expect("an answer");
        assert!(self.cluster.take_replies(self.writer) == reply, "the reply is wrong");
        millis
    }

    fn set(&mut self, id: usize) -> usize {
        let line = format!("set {id} 0 0 {}\r\n", self.value_len);
        self.ask(&[line.as_bytes(), &self.value(id), b"\r\n"].concat(), b"STORED\r\n")
    }

    fn get(&self, ids: impl Iterator<Item = usize>) -> (Vec<u8>, Vec<u8>) {
        let (mut request, mut reply) = (b"get".to_vec(), Vec::new());
        for id in ids {
            request.extend(format!(" {id}").bytes());
            let line = format!("VALUE {id} 0 {}\r\n", self.value_len);
            reply.extend([line.as_bytes(), &self.value(id), b"\r\n"].concat());
        }
        ([&request[..], b"\r\n"].concat(), [&reply[..], b"END\r\n"].concat())
    }

    /// A client that has sent `request`, and whose socket takes 100 kB.
    fn open_reader(&mut self, shard: usize, request: &[u8]) -> Client {
        let reader = self.cluster.open(shard);
        self.cluster.narrow(reader, 100_000, usize::MAX);
        self.cluster.send(reader, request);
        reader
    }

    /// Takes what has arrived, up to `len`, off the front of what is `expected`.
    #[track_caller]
    fn read(&mut self, reader: Client, len: usize, expected: &mut &[u8]) {
        let len = len.min(self.cluster.replies(reader).len());
        assert!(
            expected.split_off(..len) == Some(&self.cluster.replies(reader)[..len]),
            "the reply is wrong"
        );
        assert!(!self.cluster.is_closed(reader), "closed in mid-reply");
        self.cluster.consume(reader, len);
    }

    fn read_all(&mut self, readers: &mut [(Client, &[u8])]) {
        for _ in 0..5_000 {
            readers.iter_mut().for_each(|(reader, expected)| self.read(*reader, usize::MAX, expected));
            if readers.iter().all(|(_, expected)| expected.is_empty()) {
                return;
            }
            self.pass_millis(1);
        }
        panic!("the replies do not end");
    }

    fn evictions(&mut self) -> u64 {
        self.cluster.total(Event::Evicted) + self.cluster.total(Event::FlashEvicted)
    }
}

#[test]
fn a_slow_get_of_the_whole_cache_delays_no_set_and_evicts_nothing() {
    let mut server = Server::filled(256, 209, 500_000);
    let (request, reply) = server.get(0..209);
    let (reader, mut expected) = (server.open_reader(0, &request), &reply[..]);
    for id in (0..209).chain(0..209) {
        assert!(server.set(id) < 5);
        server.read(reader, 15_000, &mut expected);
    }
    server.read_all(&mut [(reader, expected)]);
    assert_eq!(server.evictions(), 0);
}

#[test]
fn clients_that_begin_to_read_late_get_every_value_and_delay_nobody_meanwhile() {
    let mut server = Server::filled(256, 70, 1_500_000);
    // The last ones are in RAM when they are asked for, and move to flash while the replies hold them.
    let gets: Vec<_> = (0..48).map(|number| server.get(19 + number..22 + number)).collect();
    let mut readers: Vec<_> =
        (0..).zip(&gets).map(|(number, get)| (server.open_reader(number % 2, &get.0), &get.1[..])).collect();
    // This one is overwritten there, so its replies have the last copy.
    let (request, reply) = server.get(69..70);
    readers.extend((0..4).map(|_| (server.open_reader(0, &request), &reply[..])));
    server.pass_millis(1);
    server.set(69);
    for id in 0..20 {
        server.pass_millis(100);
        let (request, reply) = server.get(id..id + 1);
        assert!(server.ask(&request, &reply) < 150 && server.set(100 + id) < 150);
        assert!(server.cluster.shared.pool.budget.used() < 36 << 20);
    }
    server.read_all(&mut readers);
    assert_eq!(server.evictions(), 0);
}

#[test]
fn a_stalled_reply_keeps_its_value_and_not_its_extent_when_flash_is_full() {
    let mut server = Server::filled(64, 80, 1_000_000);
    let gets: Vec<_> = (0..6).map(|number| server.get(4 * number..4 * number + 1)).collect();
    let mut readers: Vec<_> = gets.iter().map(|get| (server.open_reader(0, &get.0), &get.1[..])).collect();
    for id in 80..200 {
        server.pass_millis(10);
        assert!(server.set(id) < 100);
    }
    assert_eq!(server.cluster.total(Event::Evicted), 0);
    let extents = server.cluster.shared.pool.flash().unwrap().status(0).extents;
    assert!(extents.iter().filter(|extent| extent.live_bytes == 0).count() <= 3, "{extents:?}");
    server.read_all(&mut readers);
}

#[test]
fn a_value_that_cannot_be_read_again_ends_its_connection() {
    let mut server = Server::filled(256, 70, 1_500_000);
    let gets: Vec<_> = (0..20).map(|id| server.get(id..id + 1)).collect();
    let readers: Vec<_> = gets.iter().map(|get| server.open_reader(0, &get.0)).collect();
    server.pass_millis(500);
    server.disk.wipe();
    readers.iter().for_each(|&reader| server.cluster.narrow(reader, usize::MAX, usize::MAX));
    server.pass_millis(50);
    for (&reader, (_, reply)) in readers.iter().zip(&gets) {
        let received = server.cluster.replies(reader);
        assert!(reply.starts_with(received) && server.cluster.is_closed(reader) == (received != reply));
    }
    assert!(readers.iter().any(|&reader| server.cluster.is_closed(reader)));
}
