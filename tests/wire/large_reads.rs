//! Connections whose values take more than a small read are given larger ones.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::thread;

use crate::noise;
use crate::support::{PATIENCE, Server, eventually, on_each_driver};

#[test]
fn many_clients_that_change_between_sizes_get_their_own_values_back() {
    const SIZES: [usize; 10] = [10, 4096, 8192, 9_500, 9_500, 20_000, 30_000, 70_000, 110_000, 200_000];
    let bytes = &noise(300_000);
    on_each_driver(|io| {
        let server = &Server::start(&["--io", io, "-t", "1"]);
        let play = |number: u64| {
            let (mut client, mut random) = (server.client(), fastrand::Rng::with_seed(number));
            // Half of them keep to the sizes that a ring's wide buffer takes.
            let (key, sizes) =
                (format!("k{number}"), &SIZES[..if number.is_multiple_of(2) { 7 } else { 10 }]);
            for _ in 0..30 {
                let value = &bytes[random.usize(..100_000)..][..sizes[random.usize(..sizes.len())]];
                client.set(&key, value);
                assert!(client.get(&key).unwrap() == value, "{} bytes", value.len());
            }
        };
        thread::scope(|scope| (0..40).for_each(|number| _ = scope.spawn(move || play(number))));
    });
}

#[test]
fn a_read_that_fills_a_values_pages_keeps_what_follows_in_order() {
    let bytes = &noise(800_000);
    on_each_driver(|io| {
        let server = &Server::start(&["--io", io, "-t", "1", "-m", "256"]);
        let play = |number: u64| {
            let (client, mut random) = (server.client(), fastrand::Rng::with_seed(number));
            let (mut requests, mut expected, mut replies) = (Vec::new(), Vec::new(), Vec::new());
            for _ in 0..12 {
                // Around a whole number of pages, where the inline part is nothing or nearly a page.
                let len = ([1, 5, 9, 33, 40, 150][random.usize(..6)] << 12) + random.usize(..3) - 1;
                let value = [&bytes[random.usize(..100_000)..][..len], b"\r\n"].concat();
                let (set, get) = (format!("set k{number} 0 0 {len}\r\n"), format!("get k{number}\r\n"));
                requests.extend([set.as_bytes(), &value, get.as_bytes()].concat());
                let head = format!("STORED\r\nVALUE k{number} 0 {len}\r\n");
                expected.extend([head.as_bytes(), &value, b"END\r\n"].concat());
            }
            let mut stream = client.stream();
            thread::scope(|scope| {
                scope.spawn(move || {
                    requests
                        .chunks(random.usize(3_000..300_000))
                        .for_each(|part| stream.write_all(part).unwrap());
                    stream.shutdown(Shutdown::Write).unwrap();
                });
                stream.read_to_end(&mut replies).unwrap();
            });
            assert!(replies == expected, "client {number}");
        };
        thread::scope(|scope| (0..12).for_each(|number| _ = scope.spawn(move || play(number))));
    });
}

#[test]
fn clients_that_had_large_reads_and_then_stall_hold_no_more_than_others() {
    const CLIENTS: u64 = 120;
    // Whole pages, so that the replies take no buffers.
    let (value, flood) = (noise(7 << 12), "get k\r\n".repeat(30_000));
    on_each_driver(|io| {
        let server = Server::start(&["--io", io, "-t", "1"]);
        let mut clients: Vec<_> = (0..CLIENTS).map(|_| server.client()).collect();
        for client in &mut clients {
            (0..2).for_each(|_| client.set("k", &value));
        }
        let before = server.resident_bytes();
        for client in &clients {
            client.stream().set_nonblocking(true).unwrap();
            assert!(client.stream().write(flood.as_bytes()).unwrap() > 0);
        }
        let mut operator = server.client();
        eventually(PATIENCE, || {
            let states = operator.lines("stats conns");
            states.iter().filter(|line| line.ends_with("conn_mwrite")).count() as u64 == CLIENTS
        });
        let each = (server.peak_resident_bytes() - before) / CLIENTS;
        assert!(each < 100 << 10, "{each} bytes each");
    });
}
