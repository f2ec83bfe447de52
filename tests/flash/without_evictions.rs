//! Under `-M`, no item that was acknowledged is lost, whatever becomes of the server.

use crate::support::{Client, PATIENCE, Port, Server, Signal, eventually};
use crate::{Home, count_held, key, value};

const FLAGS: &str = "-t 2 -m 8 -M -o ext_path=flash:16m -l 127.0.0.1";

/// Stores items from `first` on until one is refused, and returns its number.
fn fill_up(client: &mut Client, first: usize, len: usize) -> usize {
    (first..).find(|&id| client.store("set", &key(id), 0, value(id, len)) != "STORED").unwrap()
}

/// Passes a full cache on several times, and deletes and stores in between.
fn check_nothing_is_lost(flags: &str, replace: impl Fn(Server, &dyn Fn() -> Server) -> Server) {
    for len in [1_500, 50_000] {
        let (home, port) = (Home::new(), Port::reserve());
        let start = || {
            let mut command = home.command(&format!("{FLAGS} -p {port} {flags}"));
            let server = Server::spawn_exactly(&mut command, Port::reserve());
            eventually(PATIENCE, || server.log().contains("listening on"));
            server
        };
        let (mut server, mut end, mut deleted) = (start(), 0, 0);
        for round in 0..3 {
            end = fill_up(&mut Client::connect(port.address()), end, len);
            server = replace(server, &start);
            let mut client = Client::connect(port.address());
            assert_eq!(count_held(&mut client, 0..end, len), end - deleted, "round {round} with {len} bytes");
            if round == 1 {
                (0..end).step_by(2).for_each(|id| assert_eq!(client.line(&format!("md {}", key(id))), "HD"));
                deleted = end.div_ceil(2);
                end = fill_up(&mut client, end, len);
                assert!(end > deleted * 5 / 2, "the room of {deleted} deletes is not used");
            }
            assert_eq!(client.stat("extstore_objects_evicted") + client.stat("evictions"), 0);
        }
    }
}

#[test]
fn a_change_that_finds_no_room_leaves_its_item_on_flash() {
    let home = Home::new();
    let server = home.start("-t 2 -m 8 -M -o ext_path=flash:16m");
    let mut client = server.client();
    let end = fill_up(&mut client, 0, 1_500);
    let mut refused = Vec::new();
    // Random bytes may begin with a number.
    for id in (0..end).filter(|&id| value(id, 1_500)[0].is_ascii_alphabetic()).take(500) {
        let reply = client.line(&format!("incr {} 1", key(id)));
        assert!(reply.contains("non-numeric"), "{reply}");
        match &client.line(&format!("ms {} 1 MA\r\nx", key(id)))[..] {
            "NS" => refused.push(id),
            reply => assert_eq!(reply, "HD"),
        }
    }
    assert!(!refused.is_empty());
    assert!(refused.iter().all(|&id| count_held(&mut client, id..id + 1, 1_500) == 1));
}

#[test]
fn a_full_cache_survives_restarts() {
    check_nothing_is_lost("-e cache", |mut old, start| {
        assert!(old.stop(Signal::SIGTERM).success());
        start()
    });
}

#[test]
fn a_full_cache_survives_handovers() {
    check_nothing_is_lost("--handover socket", |mut old, start| {
        let new = start();
        assert!(old.wait().success());
        eventually(PATIENCE, || new.log().contains("took over"));
        new
    });
}
