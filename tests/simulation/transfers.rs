//! Uploads, long lines and slow readers, on a clock that the test controls.

use shardcached::base::counters::Event;
use shardcached::config::Config;

use crate::cluster::{Client, Cluster};

const OUT_OF_MEMORY: &[u8] = b"SERVER_ERROR out of memory storing object\r\n";

fn set(key: &str, len: usize) -> Vec<u8> {
    [format!("set {key} 0 0 {len}\r\n").as_bytes(), &vec![b'x'; len], b"\r\n"].concat()
}

fn pass_millis(cluster: &mut Cluster, millis: usize) {
    for _ in 0..millis {
        cluster.run_until_asleep();
        cluster.advance(1_000);
    }
}

/// Two shards, and a client that has been answered.
fn start(mebibytes: usize, is_full: bool) -> (Cluster, Client) {
    let mut cluster = Cluster::new(Config { memory_bytes: mebibytes << 20, ..Config::default() }, 2, 1);
    let client = cluster.open(1);
    for key in 0..if is_full { mebibytes * 12 } else { 1 } {
        assert_eq!(cluster.ask(client, &set(&key.to_string(), 100_000)), b"STORED\r\n");
        cluster.advance(100);
    }
    (cluster, client)
}

/// Clients that have each sent `opening`.
fn crowd(cluster: &mut Cluster, count: usize, opening: &[u8]) -> Vec<Client> {
    let clients: Vec<_> = (0..count).map(|number| cluster.open(number % 2)).collect();
    clients.iter().for_each(|&client| cluster.send(client, opening));
    cluster.run_until_asleep();
    clients
}

fn assert_answered(cluster: &mut Cluster, client: Client, request: &[u8], reply: &[u8], millis: usize) {
    cluster.send(client, request);
    pass_millis(cluster, millis);
    assert_eq!(cluster.take_replies(client).escape_ascii().to_string(), reply.escape_ascii().to_string());
}

#[test]
fn a_crowd_of_stalled_transfers_holds_up_no_known_client_and_starves_no_new_one() {
    let (upload, line) = (set("key", 1_000_000), format!("get{}\r\n", " key:1".repeat(40_000)).into_bytes());
    for opening in [&upload[..200_000], &line[..200_000]] {
        let (mut cluster, known) = start(64, true);
        crowd(&mut cluster, 300, opening);
        assert_answered(&mut cluster, known, &line, b"END\r\n", 5);
        assert_answered(&mut cluster, known, &upload, b"STORED\r\n", 5);
        let newcomer = cluster.open(0);
        assert_answered(&mut cluster, newcomer, &[&line[..], &upload].concat(), b"END\r\nSTORED\r\n", 1_500);
    }
}

#[test]
fn an_announced_length_takes_no_room() {
    let (mut cluster, _) = start(64, true);
    let tricklers = crowd(&mut cluster, 64, b"set slow 0 0 1048400\r\n");
    for _ in 0..5 {
        tricklers.iter().for_each(|&client| cluster.send(client, b"xx"));
        pass_millis(&mut cluster, 1_000);
        let newcomer = cluster.open(0);
        assert_eq!(cluster.ask(newcomer, &set("key", 1_000_000)), b"STORED\r\n");
    }
    assert_eq!(cluster.total(Event::StalledDrop), 0);
}

#[test]
fn uploads_that_trickle_lose_their_room_once_others_need_it() {
    let ((mut cluster, _), upload) = (start(64, true), set("slow", 1_048_400));
    let tricklers = crowd(&mut cluster, 16, &upload[..1_048_000]);
    for _ in 0..20 {
        tricklers.iter().for_each(|&client| cluster.send(client, b"x"));
        pass_millis(&mut cluster, 100);
    }
    assert_eq!(cluster.total(Event::StalledDrop), 0, "nobody needed the room");
    for client in crowd(&mut cluster, 20, &set("key", 1_000_000)) {
        assert_answered(&mut cluster, client, b"", b"STORED\r\n", 100);
    }
    crowd(&mut cluster, 4, &upload[..1_048_000]);
    pass_millis(&mut cluster, 1_100);
    for client in tricklers {
        // Each stays in step.
        let rest = [&upload[1_048_020..], b"mn\r\n"].concat();
        assert_answered(&mut cluster, client, &rest, &[OUT_OF_MEMORY, b"MN\r\n"].concat(), 1);
    }
}

#[test]
fn uploads_that_pause_finish_where_memory_is_free_or_they_hold_little() {
    let upload = set("key", 900_000);
    for (mebibytes, is_full, sent) in
        [(256, false, 60_000), (256, false, 890_000), (64, false, 60_000), (64, true, 60_000)]
    {
        let (mut cluster, _) = start(mebibytes, is_full);
        let clients = crowd(&mut cluster, 100, &upload[..sent]);
        pass_millis(&mut cluster, 1_500);
        clients.iter().for_each(|&client| cluster.send(client, &upload[sent..]));
        pass_millis(&mut cluster, 200);
        assert!(clients.iter().all(|&client| cluster.replies(client) == b"STORED\r\n"), "at -m {mebibytes}");
    }
}

#[test]
fn a_steady_reader_keeps_values_that_were_deleted_and_one_that_has_stopped_does_not() {
    for (bytes_per_milli, is_kept) in [(500, true), (0, false)] {
        let (mut cluster, writer) = start(64, true);
        let keys: Vec<_> = (0..25).map(|key| format!("large:{key}")).collect();
        keys.iter()
            .for_each(|key| assert_answered(&mut cluster, writer, &set(key, 1_000_000), b"STORED\r\n", 1));
        let readers: Vec<_> = keys.iter().map(|_| cluster.open(0)).collect();
        for (&reader, key) in readers.iter().zip(&keys) {
            cluster.narrow(reader, 100_000, usize::MAX);
            cluster.send(reader, format!("get {key}\r\n").as_bytes());
        }
        cluster.run_until_asleep();
        assert_eq!(cluster.ask(writer, b"delete_prefix large:\r\n"), b"OK\r\n");
        let mut received = 0;
        for _ in 0..2_500 {
            for &reader in &readers {
                let len = cluster.replies(reader).len().min(bytes_per_milli);
                cluster.consume(reader, len);
                received += len;
            }
            pass_millis(&mut cluster, 1);
        }
        let is_any_closed = readers.iter().any(|&reader| cluster.is_closed(reader));
        assert_eq!((received > 25_000_000, is_any_closed), (is_kept, !is_kept));
    }
}

#[test]
fn a_turn_sends_a_bounded_part_of_a_crowds_large_replies_and_every_small_one() {
    let (mut cluster, writer) = start(64, false);
    assert_eq!(cluster.ask(writer, &set("large", 300_000)), b"STORED\r\n");
    let (readers, newcomer): (Vec<_>, _) = ((0..98).map(|_| cluster.open(0)).collect(), cluster.open(0));
    readers.iter().for_each(|&reader| cluster.send(reader, b"get large\r\n"));
    cluster.send(newcomer, b"mn\r\n");
    for _ in 0..7 {
        let before = cluster.bytes_written;
        assert!(cluster.turn(0));
        assert_eq!(cluster.replies(newcomer), b"MN\r\n");
        assert!((4_200_000..4_210_000).contains(&(cluster.bytes_written - before)));
    }
    assert!(readers.iter().all(|&reader| cluster.replies(reader).ends_with(b"x\r\nEND\r\n")));
}

#[test]
fn a_client_that_asks_for_the_whole_cache_and_does_not_read_holds_one_or_two_values() {
    let (mut cluster, writer) = start(32, false);
    let keys: Vec<_> = (0..50).map(|key| format!("large:{key}")).collect();
    let overwrite = |cluster: &mut Cluster| {
        keys.iter().for_each(|key| assert_eq!(cluster.ask(writer, &set(key, 500_000)), b"STORED\r\n"));
    };
    overwrite(&mut cluster);
    let reader = cluster.open(0);
    cluster.narrow(reader, 100_000, usize::MAX);
    cluster.send(reader, format!("get {}\r\nset last 0 0 1\r\nx\r\n", keys.join(" ")).as_bytes());
    cluster.run_until_asleep();
    overwrite(&mut cluster);
    assert!(cluster.shared.pool.transit.bytes() <= 1_000_000);
    assert_eq!(cluster.total(Event::Evicted), 0);

    cluster.narrow(reader, usize::MAX, usize::MAX);
    let replies = cluster.ask(reader, b"");
    assert!(replies.len() > 25_000_000 && replies.ends_with(b"x\r\nEND\r\nSTORED\r\n"));
}
