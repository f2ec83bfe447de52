//! Binary packets that lie about themselves, and the choice of protocol. Opcodes are in the transcripts.

use std::net::Shutdown;

use crate::support::Client;
use crate::support::binary::{HEADER_BYTES, Packet, opcode, status};
use crate::{noise, numbered, on_each_server};

fn header(opcode: u8, key_bytes: u16, extras_bytes: u8, body_bytes: u32) -> Vec<u8> {
    let mut header = Packet::new(opcode, "").encode();
    header[2..4].copy_from_slice(&key_bytes.to_be_bytes());
    header[4] = extras_bytes;
    header[8..12].copy_from_slice(&body_bytes.to_be_bytes());
    header
}

fn assert_noop_works(client: &mut Client) {
    let noop = Packet { opaque: 77, ..Packet::new(opcode::NOOP, "") };
    assert_eq!(client.call(&noop), noop);
}

#[test]
fn a_bad_magic_byte_closes_the_connection() {
    on_each_server(&[], |server| {
        for magic in [0x00, 0x81, b'g'] {
            let mut client = server.client();
            assert_noop_works(&mut client);
            let mut packet = Packet::set("k", "v").encode();
            packet[0] = magic;
            client.send(packet);
            assert_eq!(client.read_until_closed(), b"");
        }
        assert_eq!(server.client().get("k"), None);
    });
}

#[test]
fn impossible_lengths_get_an_error_or_a_close_and_no_memory() {
    let cases = [
        ("key longer than the body", header(opcode::GET, 10, 0, 4), 4),
        ("extras longer than the body", header(opcode::SET, 1, 200, 9), 9),
        ("key over 250 bytes", header(opcode::GET, 251, 0, 251), 251),
        ("get without a key", header(opcode::GET, 0, 0, 0), 0),
        ("get with a value", header(opcode::GET, 1, 0, 5), 5),
        ("set without extras", header(opcode::SET, 1, 0, 2), 2),
        ("increment with short extras", header(opcode::INCREMENT, 1, 8, 9), 9),
        ("noop with a body", header(opcode::NOOP, 0, 0, 3), 3),
        ("set of 1 GiB", header(opcode::SET, 1, 8, 1 << 30), 100),
        ("set of 4 GiB", header(opcode::SET, 1, 8, u32::MAX), 100),
        ("get of 4 GiB", header(opcode::GET, 1, 0, u32::MAX), 100),
    ];
    on_each_server(&[], |server| {
        for (name, header, sent_bytes) in &cases {
            let mut client = server.client();
            client.send([header, &b"k".repeat(*sent_bytes)[..]].concat());
            // Fails only if the server has reset the connection already.
            let _ = client.stream().shutdown(Shutdown::Write);
            let reply = client.read_until_closed();
            let is_error = reply.len() >= HEADER_BYTES && reply[0] == 0x81 && reply[6..8] != [0, 0];
            assert!(reply.is_empty() || is_error, "{name}: {}", reply.escape_ascii());
        }
        assert_eq!(server.client().stat("total_items"), 0);
        assert!(server.peak_resident_bytes() < 100 << 20);
    });
}

#[test]
fn refused_bodies_are_swallowed_so_the_connection_stays_in_step() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        assert_eq!(client.call(&Packet::set("k", noise(2 << 20))).status, status::TOO_LARGE);
        assert_noop_works(&mut client);
        assert_eq!(
            client.call(&Packet::new(0x7e, "").with_value(noise(5000))).status,
            status::UNKNOWN_COMMAND
        );
        assert_noop_works(&mut client);
    });
}

#[test]
fn a_quiet_pipeline_answers_in_request_order() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        let keys = numbered("k", 1000);
        let sets = keys.iter().step_by(2).map(|key| Packet { opcode: opcode::SETQ, ..Packet::set(key, key) });
        let gets = keys.iter().map(|key| Packet::new(opcode::GETKQ, key));
        client.send(sets.chain(gets).flat_map(|packet| packet.encode()).collect::<Vec<_>>());
        for key in keys.iter().step_by(2) {
            let reply = client.read_packet();
            assert_eq!((&reply.key[..], &reply.value[..]), (key.as_bytes(), key.as_bytes()));
        }
        assert_noop_works(&mut client);
    });
}

#[test]
fn forced_binary_takes_no_text() {
    on_each_server(&["-B", "binary"], |server| {
        let mut text = server.client();
        text.send("set long-enough-for-a-header 0 0 1\r\nx\r\n");
        assert_eq!(text.read_until_closed(), b"");
        let reply = server.client().call(&Packet::new(opcode::GET, "long-enough-for-a-header"));
        assert_eq!(reply.status, status::NOT_FOUND);
    });
}

#[test]
fn forced_text_takes_no_packets() {
    on_each_server(&["-B", "ascii"], |server| {
        let mut client = server.client();
        client.send(Packet::set("k", "value\r\n").encode());
        assert!(client.read_line().contains("ERROR"));
        assert_eq!(client.get("k"), None);
    });
}
