//! Every release takes over from the versions of the protocol that the `.stream` files have recorded.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::Duration;

use shardcached::sys::descriptors;
use shardcached::transfer::formats::frame::{self, Field};

use crate::relay::{Relay, THROUGH_RELAY};
use crate::support::{Client, PATIENCE, Server, eventually};
use crate::{Site, await_log, value};

const USERS: &str = "ann:secret\nbob:secret\nops:secret\n";
/// Whole pages, of which a client leaves this many copies unread.
const SHARED_BYTES: usize = 40_960;
const UNREAD_COPIES: usize = 200;

fn read_frame(socket: &mut UnixStream) -> (u8, Vec<u8>) {
    let mut head = [0; 5];
    socket.read_exact(&mut head).unwrap();
    let mut payload = vec![0; u32::from_le_bytes(head[1..].try_into().unwrap()) as usize];
    socket.read_exact(&mut payload).unwrap();
    (head[0], payload)
}

fn log_in(site: &Site, user: &str) -> Client {
    let mut client = site.client();
    client.set("login", format!("{user} secret"));
    client
}

/// Says what an earlier server said, and expects what it would have understood. Returns the successor, and the
/// client whose connection it got.
fn play(site: &Site, mut recorded: &[u8], flags: &str) -> (Server, Client) {
    let (handover, listener) =
        (UnixListener::bind(site.path("handover")).unwrap(), TcpListener::bind(site.port.address()).unwrap());
    let (client, (accepted, _)) = (Client::connect(site.port.address()), listener.accept().unwrap());
    assert!(
        listener
            .set_nonblocking(true)
            .and(accepted.set_nonblocking(true))
            .and(handover.set_nonblocking(false))
            .is_ok()
    );
    std::fs::write(site.path("users"), USERS).unwrap();
    let new = site.spawn(&format!("-Y users {flags}"));
    let mut socket = handover.accept().unwrap().0;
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
    (new, client)
}

#[track_caller]
fn assert_goes_on(client: &mut Client, large_len: usize) {
    assert_eq!(client.line("lf"), "STORED");
    assert_eq!(client.get("cut").unwrap(), b"half");
    assert_eq!(client.get("large"), Some(value(7, large_len)));
    assert_eq!(client.line("mg plain f c s"), "HD f77 c1234 s1");
    assert!((4900..=5000).contains(&client.line("mg plain t")[4..].parse::<u32>().unwrap()));
    assert_eq!(client.line("mg stale"), "HD X W");
}

#[test]
fn a_server_of_version_1_is_taken_over_from() {
    // It cannot say whether it has items that its source lacks, so they stay.
    let (site, source) = (Site::new(), Server::start(&[]));
    let (_new, mut client) =
        play(&site, include_bytes!("version-1.stream"), &format!("--warm-from {}", source.address()));
    assert_goes_on(&mut client, 40_000);
    assert_eq!(client.stats().text("warm_state"), "off");
    assert_eq!(
        Client::over(TcpStream::connect(site.port.address()).unwrap()).line("mn"),
        "CLIENT_ERROR unauthenticated"
    );
}

/// `record` says what the server had.
#[test]
fn a_server_of_version_2_is_taken_over_from() {
    let (site, source) = (Site::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    // They have other numbers than in the sample.
    let tenants =
        "admins = ['ops']\ntenants.about = {}\ntenants.batch.users = ['bob']\ntenants.shop.users = ['ann']";
    std::fs::write(site.path("tenants"), tenants).unwrap();
    let flags = format!("--tenants tenants --warm-max-lag 999 --warm-from {}", source.local_addr().unwrap());
    let (_new, mut client) = play(&site, include_bytes!("version-2.stream"), &flags);

    let mut unread = Vec::new();
    while !unread.ends_with(b"END\r\n") {
        unread.extend(client.read_line().bytes().chain(*b"\r\n"));
    }
    let copy =
        [format!("VALUE large 0 {SHARED_BYTES}\r\n").as_bytes(), &value(7, SHARED_BYTES), b"\r\n"].concat();
    assert!(
        unread.len() > 2 * copy.len()
            && [&copy.repeat(UNREAD_COPIES)[..], b"END\r\n"].concat().ends_with(&unread)
    );
    assert_goes_on(&mut client, SHARED_BYTES);

    // It goes on from its predecessor's place in the feed.
    let mut follower = Client::over(source.accept().unwrap().0);
    for answer in ["EN\r\n", "OK 2 5244983664718668401 0 empty\r\n"] {
        follower.read_line();
        follower.send(answer);
    }
    let request = follower.read_line();
    assert!(request.starts_with("replicate resume ") && request.ends_with(" 1 190"), "{request}");

    let [mut default, mut batch] = ["ops", "bob"].map(|user| log_in(&site, user));
    assert_eq!([default.get("plain"), batch.get("plain")], [Some("default".into()), Some("batch".into())]);
    assert_eq!(default.stat("limit_maxbytes"), 48 << 20);
    site.clock.advance(Duration::from_secs(505));
    eventually(PATIENCE, || batch.get("plain").is_none());
    assert!(default.get("plain").is_some() && client.get("plain").is_some());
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
    let (site, source) = (Site::new(), Server::start(&[]));
    std::fs::write(site.path("users"), USERS).unwrap();
    let tenants = "admins = ['ops']\ntenants.shop.users = ['ann']\ntenants.batch.users = ['bob']";
    std::fs::write(site.path("tenants"), tenants).unwrap();
    let flags = format!("-Y users --tenants tenants --warm-max-lag 999 --warm-from {}", source.address());
    let mut old = site.start(&flags);
    let [mut client, mut default, mut batch] = ["ann", "ops", "bob"].map(|user| log_in(&site, user));
    eventually(PATIENCE, || default.stats().text("warm_state") == "following");
    default.set("plain", "default");
    batch.set("plain", "batch");
    assert_eq!([default.line("cache_memlimit 48"), batch.line("flush_all 500")], ["OK", "OK"]);
    client.set("large", value(7, SHARED_BYTES));
    assert_eq!(
        client.line("ms plain 1 F77 T5000 E1234 q\r\nx\r\nms stale 1 q\r\ny\r\nmd stale I q\r\nmn"),
        "MN"
    );
    client.send(format!("get{}\r\nset cut 0 0 4\r\nha", " large".repeat(UNREAD_COPIES)));
    eventually(PATIENCE, || default.lines("stats conns").iter().any(|line| line.ends_with("conn_mwrite")));
    drop(batch);
    eventually(PATIENCE, || default.stat("curr_connections") == 2);
    default.send("quit\r\n");
    default.read_until_closed();
    let relay = Relay::slow(&site);
    let new = site.start(&format!("{flags} {THROUGH_RELAY}"));
    await_log(&new, "took over");
    old.wait();
    let name = format!("tests/handover/version-{}.stream", shardcached::transfer::formats::handover::VERSION);
    std::fs::write(name, relay.sent_to_successor()).unwrap();
}
