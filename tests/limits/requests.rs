//! The limits on one request sit above what clients send, and refuse without waiting for the rest.

use std::io::Write;

use crate::support::Server;
use crate::support::binary::{Packet, status};
use crate::{MIB, key, store, value, with_server};

const GET_LINE_BYTES_MAX: usize = 8 << 20;
const LINE_BYTES_MAX: usize = 2 << 10;

#[test]
fn multi_gets_up_to_the_line_limit_are_answered_in_order() {
    with_server("-t 2 -m 64", |server| {
        let mut client = server.client();
        store(&mut client, 0..18_000, 1_000);
        for line_bytes in [300_000, 6_200_000, GET_LINE_BYTES_MAX - 100] {
            // The hits come first, and their replies outgrow a socket while the line is still being sent.
            let ids = 0..line_bytes as u64 / 17;
            let keys: Vec<_> = ids.clone().map(key).collect();
            let expected = ids.filter(|&id| id < 18_000).map(|id| (key(id), value(id, 1_000)));
            assert!(client.get_many(&keys).into_iter().eq(expected), "a line of {line_bytes} bytes");
        }
    });
}

fn assert_closes(server: &Server, unfinished_line: &str) {
    let mut client = server.client();
    // The server may close before it has taken everything.
    let _ = client.stream().write_all(unfinished_line.as_bytes());
    let reply = client.read_until_closed();
    assert!(reply.is_empty() || reply.starts_with(b"CLIENT_ERROR"), "{}", reply.escape_ascii());
    server.client().set("key", "value");
}

#[test]
fn a_get_line_past_its_limit_gets_an_error_and_the_connection_goes_on() {
    let line = format!("get{}", " key:12345".repeat(GET_LINE_BYTES_MAX / 5));
    with_server("-t 2 -m 64", |server| {
        let mut client = server.client();
        assert_eq!(client.line(&line), "SERVER_ERROR out of memory reading request");
        assert_eq!(client.get("key"), None);
        assert_eq!(client.stat("transit_bytes"), 0);
    });
}

#[test]
fn any_other_line_past_its_limit_closes_the_connection() {
    with_server("-t 2 -m 64", |server| {
        let padded = format!("delete key{}", " ".repeat(LINE_BYTES_MAX - 100));
        assert_eq!(server.client().line(&padded), "NOT_FOUND");
        for start in ["", "set ", "mg "] {
            assert_closes(server, &format!("{start}{}", "x".repeat(LINE_BYTES_MAX + 100)));
        }
    });
}

#[test]
fn an_oversized_item_is_refused_before_its_data_arrives_and_takes_no_memory() {
    const SIZE: usize = 100_000_000;
    with_server("-t 2 -m 64", |server| {
        let mut client = server.client();
        assert_eq!(client.line(&format!("set key 0 0 {SIZE}")), "SERVER_ERROR object too large for cache");
        (0..100).for_each(|_| client.send(vec![b'x'; SIZE / 100]));
        client.send("\r\n");
        assert_eq!(client.get("key"), None);

        let mut client = server.client();
        client.send(&Packet::set("key", vec![b'x'; 2_000_000]).encode()[..100]);
        assert_eq!(client.read_packet().status, status::TOO_LARGE);
        assert!(server.peak_resident_bytes() < 20 * MIB, "{} bytes", server.peak_resident_bytes());
    });
}
