//! Every release takes over from version 1 of the protocol, which `version-1.stream` has recorded.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};

use shardcached::sys::descriptors;
use shardcached::transfer::formats::frame::{self, Field};

use crate::relay::{Relay, THROUGH_RELAY};
use crate::support::{Client, Server};
use crate::{Site, await_log, value};

const RECORDED: &[u8] = include_bytes!("version-1.stream");

fn read_frame(socket: &mut UnixStream) -> (u8, Vec<u8>) {
    let mut head = [0; 5];
    socket.read_exact(&mut head).unwrap();
    let mut payload = vec![0; u32::from_le_bytes(head[1..].try_into().unwrap()) as usize];
    socket.read_exact(&mut payload).unwrap();
    (head[0], payload)
}

/// Says what a server of the first version said, and expects what it would have understood.
#[test]
fn a_server_of_version_1_is_taken_over_from() {
    let site = Site::new();
    let (handover, listener) =
        (UnixListener::bind(site.path("handover")).unwrap(), TcpListener::bind(site.port.address()).unwrap());
    let (mut client, (accepted, _)) = (Client::connect(site.port.address()), listener.accept().unwrap());
    assert!(
        listener
            .set_nonblocking(true)
            .and(accepted.set_nonblocking(true))
            .and(handover.set_nonblocking(false))
            .is_ok()
    );
    std::fs::write(site.path("users"), "ann:secret\n").unwrap();
    // It cannot say whether it has items that its source lacks, so they stay.
    let source = Server::start(&[]);
    let new = site.spawn(&format!("-Y users --warm-from {}", source.address()));
    let (mut socket, mut recorded) = (handover.accept().unwrap().0, RECORDED);
    handover.set_nonblocking(true).unwrap();

    let (kind, hello) = read_frame(&mut socket);
    assert!(kind == 1 && hello.starts_with(b"\x01\x14\0\0\0shardcached handover\x02\x08\0\0\0"));
    let mut offer = Vec::new();
    let mut fields = frame::take(&mut recorded).unwrap().1;
    while let Ok((tag, field)) = frame::take(&mut fields) {
        let address = format!("tcp:{}", site.port.address());
        frame::put(&mut offer, tag, if field.starts_with(b"tcp:") { address.as_bytes() } else { field });
    }
    let offer = [&frame::head(2, offer.len())[..], &offer].concat();
    descriptors::send(&socket, &offer, &[listener.as_raw_fd(), handover.as_raw_fd()]).unwrap();
    let (kind, take) = read_frame(&mut socket);
    assert!(
        kind == 4
            && take.starts_with(&[&b"\x01\x08\0\0\0"[..], &u64::from(new.pid()).to_le_bytes()].concat())
    );
    descriptors::send(&socket, &recorded[..1], &[accepted.as_raw_fd()]).unwrap();
    socket.write_all(&recorded[1..]).unwrap();
    assert_eq!(read_frame(&mut socket), (14, Vec::new()));

    assert_eq!(client.line("lf"), "STORED");
    assert_eq!(client.get("cut").unwrap(), b"half");
    assert_eq!(client.get("large"), Some(value(7, 40_000)));
    assert_eq!(client.line("mg plain f c s"), "HD f77 c1234 s1");
    assert!((4900..=5000).contains(&client.line("mg plain t")[4..].parse::<u32>().unwrap()));
    assert_eq!(client.line("mg stale"), "HD X W");
    assert_eq!(client.stats().text("warm_state"), "off");
    assert_eq!(
        Client::over(TcpStream::connect(site.port.address()).unwrap()).line("mn"),
        "CLIENT_ERROR unauthenticated"
    );
}

#[test]
fn a_later_successor_is_spoken_to_in_this_version() {
    let site = Site::new();
    let _old = site.start("");
    let (mut socket, mut hello) = (UnixStream::connect(site.path("handover")).unwrap(), Vec::new());
    frame::put(&mut hello, 1, b"shardcached handover");
    900_u32.put(&mut hello, 2);
    frame::put(&mut hello, 200, b"a field of the future");
    socket.write_all(&[&frame::head(1, hello.len())[..], &hello].concat()).unwrap();
    let (kind, offer) = read_frame(&mut socket);
    let version = u32::get(&offer, 1).unwrap();
    assert_eq!((kind, version), (2, shardcached::transfer::formats::handover::VERSION));
}

#[test]
#[ignore = "records this release's messages, for when the protocol gets a new version"]
fn record() {
    let site = Site::new();
    std::fs::write(site.path("users"), "ann:secret\n").unwrap();
    let (mut old, mut client) = (site.start("-Y users"), site.client());
    client.set("login", "ann secret");
    client.set("large", value(7, 40_000));
    client.send(
        "ms plain 1 F77 T5000 E1234 q\r\nx\r\nms stale 1 q\r\ny\r\nmd stale I q\r\nmn\r\nset cut 0 0 4\r\nha",
    );
    assert_eq!(client.read_line(), "MN");
    let relay = Relay::slow(&site);
    let new = site.start(&format!("-Y users {THROUGH_RELAY}"));
    await_log(&new, "took over");
    old.wait();
    let name = format!("tests/handover/version-{}.stream", shardcached::transfer::formats::handover::VERSION);
    std::fs::write(name, relay.sent_to_successor()).unwrap();
}
