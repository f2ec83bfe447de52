//! Sockets that fill up, crowd in, and close at awkward moments. `tests/ring.rs` forces the same
//! cases on a bare ring; here the whole driver has to cope with them.

use std::fs;
use std::net::Shutdown;
use std::time::Duration;

use socket2::SockRef;

use crate::noise;
use crate::support::binary::Packet;
use crate::support::{Client, PATIENCE, Server, Signal, eventually, on_each_driver, uninterrupted};

/// Enough replies of `VALUE_BYTES` to overflow the largest socket buffers that Linux grants by default.
const REPLIES: usize = 32;
const VALUE_BYTES: usize = 1_000_000;

/// With one shard, all connections meet on one ring, and the shard never sleeps waiting for another.
fn on_one_shard(mut test: impl FnMut(&Server)) {
    on_each_driver(|io| test(&Server::start(&["--io", io, "-t", "1"])));
}

fn descriptors(server: &Server) -> usize {
    fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count()
}

/// Whether the shard's thread is in this scheduler state.
fn shard_is(server: &Server, state: char) -> bool {
    let tasks = fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap();
    let stats = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("stat")).unwrap_or_default());
    // Threads that the shard started have its name, and always sleep.
    stats.filter(|stat| stat.contains("(shard-0)")).all(|stat| stat.contains(&format!(") {state} ")))
}

/// A client whose socket is full, with more replies to come.
fn blocked_reader(server: &Server, half_closes: bool) -> Client {
    let mut client = server.client();
    client.send("get large\r\n".repeat(REPLIES));
    if half_closes {
        client.stream().shutdown(Shutdown::Write).unwrap();
    }
    uninterrupted(|| client.stream().peek(&mut [0])).unwrap();
    eventually(PATIENCE, || shard_is(server, 'S'));
    client
}

#[test]
fn uploads_end_where_they_should_wherever_their_pages_do() {
    on_one_shard(|server| {
        let (mut text, mut binary, mut sent_bytes) = (server.client(), server.client(), 0);
        let lengths =
            [9, 25, 128, 200].map(|pages| [pages * 4096 - 1, pages * 4096, pages * 4096 + 1]).concat();
        for &length in &lengths {
            // A second upload follows at once, and a binary one has no terminator.
            let line = format!("set t{length} 0 0 {length}\r\n");
            let request = [line.as_bytes(), &noise(length), b"\r\n"].concat().repeat(2);
            let packets = Packet::set(&format!("b{length}"), noise(length)).encode().repeat(2);
            text.send(&request);
            binary.send(&packets);
            for _ in 0..2 {
                assert_eq!((text.read_line().as_str(), binary.read_packet().status), ("STORED", 0));
            }
            sent_bytes += request.len() + packets.len();
        }
        assert!(text.stat("bytes_read").abs_diff(sent_bytes as u64) < 100);
        for length in lengths {
            assert!(
                ["t", "b"].map(|side| text.get(&format!("{side}{length}")))
                    == [(); 2].map(|()| Some(noise(length)))
            );
        }
    });
}

#[test]
fn every_piece_of_a_slow_upload_is_read_and_so_is_a_short_request_after_it() {
    on_one_shard(|server| {
        let (mut watcher, mut client, value) = (server.client(), server.client(), noise(VALUE_BYTES));
        client.send(format!("set slow 0 0 {VALUE_BYTES}\r\n"));
        let mut sent_bytes = 0;
        for piece in value.chunks(90_000) {
            client.send(piece);
            sent_bytes += piece.len() as u64;
            let mut asked_bytes = 0;
            eventually(PATIENCE, || {
                asked_bytes += "stats\r\n".len() as u64;
                watcher.stat("bytes_read") >= sent_bytes + asked_bytes
            });
            sent_bytes += asked_bytes;
        }
        assert_eq!(client.line(""), "STORED");
        assert!(client.get("slow") == Some(value));
    });
}

#[test]
fn a_shard_sleeps_while_a_socket_is_full_and_then_sends_the_rest() {
    for half_closes in [false, true] {
        on_one_shard(|server| {
            let (mut watcher, value) = (server.client(), noise(VALUE_BYTES));
            watcher.set("large", &value);
            let mut reader = blocked_reader(server, half_closes);
            assert!(watcher.stat("bytes_written") < (REPLIES * VALUE_BYTES) as u64, "no send was short");
            for _ in 0..REPLIES {
                assert!(reader.read_values() == [("large".to_owned(), value.clone())]);
            }
        });
    }
}

#[test]
fn a_reset_in_mid_reply_frees_the_descriptor_and_leaves_its_next_user_alone() {
    on_one_shard(|server| {
        let mut watcher = server.client();
        watcher.set("large", noise(VALUE_BYTES));
        let before = descriptors(server);
        for round in 0..20 {
            let reader = blocked_reader(server, round % 2 == 0);
            SockRef::from(reader.stream()).set_linger(Some(Duration::ZERO)).unwrap();
            drop(reader);
            eventually(PATIENCE, || descriptors(server) == before);
            // The lowest free descriptor is the one just closed.
            let mut successor = server.client();
            successor.send("mn\r\nquit\r\n");
            assert_eq!(successor.read_until_closed(), b"MN\r\n");
        }
        assert_eq!(watcher.stat("curr_connections"), 1);
    });
}

/// While the server is stopped, more sockets fill than the ring has buffers or submission entries.
#[test]
fn a_crowd_that_arrives_during_a_stop_is_served_in_full() {
    on_one_shard(|server| {
        let mut clients: Vec<_> = (0..300).map(|_| server.client()).collect();
        clients.iter_mut().for_each(|client| assert_eq!(client.line("mn"), "MN"));
        server.signal(Signal::SIGSTOP);
        eventually(PATIENCE, || shard_is(server, 'T'));
        for (number, client) in clients.iter_mut().enumerate() {
            let value = noise(20_000 + number);
            client.send([format!("ms k{number} {} q\r\n", value.len()).as_bytes(), &value].concat());
            client.send(format!("\r\nget k{number}\r\n"));
        }
        server.signal(Signal::SIGCONT);
        for (number, client) in clients.iter_mut().enumerate() {
            assert!(client.read_values() == [(format!("k{number}"), noise(20_000 + number))], "{number}");
        }
    });
}

#[test]
fn pipelined_values_of_any_size_arrive_whole_and_in_order_up_to_a_half_close() {
    on_one_shard(|server| {
        std::thread::scope(|scope| {
            for (seed, len_max) in [2_000, 12_000, 12_000, 70_000, 300_000].into_iter().enumerate() {
                let (mut random, mut requests, mut replies) =
                    (fastrand::Rng::with_seed(seed as u64), Vec::new(), Vec::new());
                while requests.len() < 4 << 20 {
                    let mut value = vec![0; random.usize(..len_max)];
                    random.fill(&mut value);
                    let (head, len) = (format!("set {seed} 0 0 {}\r\n", value.len()), value.len());
                    requests.extend(
                        [head.as_bytes(), &value, format!("\r\nmg {seed} v\r\n").as_bytes()].concat(),
                    );
                    replies.extend([format!("STORED\r\nVA {len}\r\n").as_bytes(), &value, b"\r\n"].concat());
                }
                let mut client = server.client();
                let mut writer = Client::over(client.stream().try_clone().unwrap());
                scope.spawn(move || {
                    writer.send(requests);
                    writer.stream().shutdown(Shutdown::Write).unwrap();
                });
                scope.spawn(move || {
                    assert!(client.read_until_closed() == replies, "values of up to {len_max} bytes")
                });
            }
        });
    });
}
