//! No client can hurt another, or make the server grow.

use std::time::Duration;

use clap::ValueEnum;

use crate::scenarios::{self, Scenario};
use crate::support::{PATIENCE, eventually, in_parallel};
use crate::{MIB, OUT_OF_MEMORY, value, with_server};

fn survives(scenario: Scenario) {
    println!("{}", scenario.description());
    with_server(&scenarios::FLAGS.join(" "), |server| {
        let mut client = server.client();
        scenarios::prepare(&mut client);
        assert!(client.stat("evictions") > 0, "the cache is not full");
        let (items, resident) = (client.stat("curr_items"), server.resident_bytes());

        let unsent = scenario.play(server, Duration::from_millis(1_200)).unsent_bytes;
        println!("{} MiB unsent: {}", unsent / MIB, scenario.description());
        assert!(unsent < 256 * MIB, "{} MiB lie unsent in the kernel", unsent / MIB);

        let peak = server.peak_resident_bytes();
        assert!(peak < 100 * MIB, "the peak was {} MiB", peak / MIB);
        eventually(PATIENCE, || client.stat("curr_connections") == 1);
        // Stalled transfers may take a quarter of the cache, and the visitor's values some more.
        let items_left = client.stat("curr_items");
        assert!(items_left > items / 2, "{items_left} of {items} items are left");
        eventually(PATIENCE, || client.stat("transit_bytes") == 0);
        eventually(PATIENCE, || client.stat("buffered_bytes") == 0);
        eventually(PATIENCE, || server.resident_bytes() < resident + 8 * MIB);
    });
}

#[test]
fn each_kind_of_abuse_leaves_others_served_and_memory_bounded() {
    // Each lasts a fixed time, so they overlap.
    const AT_ONCE: usize = 3;
    in_parallel(AT_ONCE, |first| {
        Scenario::value_variants()[first..].iter().copied().step_by(AT_ONCE).for_each(survives)
    });
}

#[test]
fn stalled_uploads_lose_their_share_and_their_connections_stay_in_step() {
    const SIZE: usize = 1_000_000;
    const SENT: usize = 500_000;
    with_server("-t 2 -m 64", |server| {
        let mut client = server.client();
        scenarios::prepare(&mut client);
        let stall = |id| {
            let mut uploader = server.client();
            uploader.send(format!("set stalled:{id} 0 0 {SIZE}\r\n"));
            uploader.send(&value(id, SIZE)[..SENT]);
            (id, uploader)
        };
        let stalled: Vec<_> = (0..40).map(stall).collect();
        eventually(PATIENCE, || {
            client.set("moving", value(99, SIZE));
            let stats = client.stats();
            assert!(stats.number("transit_bytes") <= 19 * MIB, "{stats:?}");
            stats.number("stalled_drops") > 0
        });

        let mut refused = 0;
        for (id, mut uploader) in stalled {
            uploader.send([&value(id, SIZE)[SENT..], b"\r\n"].concat());
            let reply = uploader.read_line();
            assert!(reply == "STORED" || reply == OUT_OF_MEMORY, "{reply}");
            let expected = (reply == "STORED").then(|| value(id, SIZE));
            refused += u64::from(expected.is_none());
            assert!(uploader.get(&format!("stalled:{id}")) == expected, "upload {id} after {reply}");
        }
        assert_eq!(client.stat("stalled_drops"), refused);
        assert_eq!(client.stat("transit_bytes"), 0);
    });
}

#[test]
fn clients_that_announce_large_values_and_trickle_block_nobody() {
    with_server("-t 2 -m 64", |server| {
        let mut tricklers: Vec<_> = (0..32).map(|_| server.client()).collect();
        tricklers.iter_mut().for_each(|client| client.send("set slow 0 0 1048400\r\nxx"));
        eventually(PATIENCE, || server.client().stat("transit_bytes") == 32 * 4096);
        server.client().set("large", value(1, 1_000_000));
        assert_eq!(server.client().stat("stalled_drops"), 0);
    });
}

#[test]
fn slow_uploads_are_left_alone_while_nobody_needs_their_room() {
    with_server("-t 2 -m 256", |server| {
        let (mut clients, value) = ([(); 100].map(|()| server.client()), value(1, 900_000));
        clients
            .iter_mut()
            .for_each(|client| client.send([b"set slow 0 0 900000\r\n", &value[..60_000]].concat()));
        eventually(PATIENCE, || server.client().stat("transit_bytes") >= 100 * 60_000);
        // Longer than a stalled transfer is given when others wait. `stats` gives every shard a turn.
        for _ in 0..3 {
            server.clock().advance(Duration::from_millis(600));
            assert_eq!(server.client().stat("stalled_drops"), 0);
        }
        clients.iter_mut().for_each(|client| client.send([&value[60_000..], b"\r\n"].concat()));
        assert!(clients.iter_mut().all(|client| client.read_line() == "STORED"));
        assert!(clients[0].get("slow") == Some(value));
    });
}
