//! Connections go on in the successor, whatever they were in the middle of.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use crate::support::binary::{Packet, opcode, status};
use crate::support::{Client, PATIENCE, Port, eventually, on_each_driver, uninterrupted};
use crate::{Site, fill, key, value};

#[test]
fn a_request_may_be_cut_anywhere() {
    let large = String::from_utf8(value(1, 20_000)).unwrap();
    let text = |request: String, reply: &str| (request.into_bytes(), reply.as_bytes().to_vec());
    let binary = Packet::set("binary", &large).encode();
    let cases = [
        text("set small 0 0 2\r\nhi\r\nget small\r\n".into(), "STORED\r\nVALUE small 0 2\r\nhi\r\nEND\r\n"),
        text(
            format!("ms large 20000 Oab\r\n{large}\r\nmg large v\r\n"),
            &format!("HD Oab\r\nVA 20000\r\n{large}\r\n"),
        ),
        text(
            format!("set huge 0 0 40000\r\n{large}{large}\r\nmn\r\n"),
            "SERVER_ERROR object too large for cache\r\nMN\r\n",
        ),
        text(format!("get {}\r\n", ["absent"; 5000].join(" ")), "END\r\n"),
        (binary, vec![0x81, opcode::SET, 0, 0, 0, 0, 0, 0]),
    ];
    on_each_driver(|io| {
        let (site, flags) = (Site::new(), format!("--io {io} -I 32k"));
        let (old, mut observer, mut cut) = (site.start(&flags), site.client(), Vec::new());
        for (request, reply) in &cases {
            let len = request.len();
            for at in [1, 5, 17, 18, 4096, 4200, 8192, 17_000, 20_021, 20_022, len - 1] {
                if at < len {
                    let mut client = site.client();
                    client.send(&request[..at]);
                    cut.push((client, at, request, reply));
                }
            }
        }
        let sent: usize = cut.iter().map(|(_, at, ..)| at).sum();
        eventually(PATIENCE, || observer.stat("bytes_read") >= sent as u64);
        let second = site.replace(old, &flags);
        let _third = site.replace(second, &flags);
        for (mut client, at, request, reply) in cut {
            client.send(&request[at..]);
            assert!(client.read_bytes(reply.len()) == *reply, "{} cut at {at}", request[..12].escape_ascii());
        }
        assert_eq!(observer.get("binary").unwrap(), large.as_bytes());
    });
}

#[test]
fn a_client_that_is_not_reading_gets_every_reply_in_order() {
    on_each_driver(|io| {
        let (site, flags) = (Site::new(), format!("--io {io}"));
        let (old, mut observer) = (site.start(&flags), site.client());
        fill(&mut observer, 0..10, 3000);
        fill(&mut observer, 10..12, 300_000);
        let keys =
            |numbers: std::ops::Range<usize>, count| numbers.cycle().take(count).map(key).collect::<Vec<_>>();
        let cases = [("get", keys(0..10, 5000)), ("gats 900", keys(0..10, 5000)), ("gets", keys(0..12, 400))];
        let clients = cases.each_ref().map(|(verb, keys)| {
            let mut client = site.client();
            client.send(format!("{verb} {}\r\nmn\r\nquit\r\n", keys.join(" ")));
            client
        });
        let is_blocked = |state: &&String| *state == "conn_mwrite";
        eventually(PATIENCE, || observer.stats_of("conns").values().filter(is_blocked).count() == 3);
        let _new = site.replace(old, &flags);
        for (mut client, (verb, keys)) in clients.into_iter().zip(cases) {
            for key in keys {
                let (line, number) = (client.read_line(), key[4..].parse().unwrap());
                let (words, len) =
                    (line.split(' ').collect::<Vec<_>>(), if number < 10 { 3000 } else { 300_000 });
                assert_eq!((words[1], words.len()), (&key[..], if verb == "get" { 4 } else { 5 }));
                assert!(client.read_block(len) == value(number, len));
            }
            assert_eq!(client.read_until_closed(), b"END\r\nMN\r\n");
        }
    });
}

#[test]
fn a_login_and_the_lack_of_one_are_kept() {
    let site = Site::new();
    fs::write(site.path("users"), "ann:secret\n").unwrap();
    let (old, mut ann, mut stranger) = (site.start("-Y users"), site.client(), site.client());
    ann.set("login", "ann secret");
    ann.set("k", "v");
    assert_eq!(stranger.line("get k"), "CLIENT_ERROR unauthenticated");
    let _new = site.replace(old, "-Y users");
    assert_eq!(ann.get("k").unwrap(), b"v");
    assert!(ann.lines("stats clients").concat().contains("ann"));
    assert_eq!(stranger.line("get k"), "CLIENT_ERROR unauthenticated");
}

#[test]
fn a_successor_closes_the_connections_of_users_that_it_does_not_have() {
    let (site, long_name) = (Site::new(), "é%".repeat(80));
    fs::write(site.path("users"), format!("ann:secret\nbob:secret\n{long_name}:secret\n")).unwrap();
    fs::write(site.path("fewer"), format!("ann:changed\n{long_name}:secret\n")).unwrap();
    let old = site.start("-Y users");
    let [mut ann, mut bob, mut long] = ["ann", "bob", &long_name].map(|user| {
        let mut client = site.client();
        client.set("login", format!("{user} secret"));
        client
    });
    let _new = site.replace(old, "-Y fewer");
    assert_eq!(bob.read_until_closed(), b"");
    assert_eq!([ann.line("mn"), long.line("mn")], ["MN"; 2]);
    // It knows them by name from then on.
    fs::write(site.path("fewer"), "ann:changed\n").unwrap();
    assert_eq!((long.read_until_closed(), ann.line("mn")), (Vec::new(), "MN".into()));
}

#[test]
fn a_successor_that_wants_a_login_asks_the_open_connections_too() {
    let site = Site::new();
    fs::write(site.path("users"), "ann:secret\n").unwrap();
    let (old, mut client) = (site.start(""), site.client());
    client.set("k", "v");
    let _new = site.replace(old, "-Y users");
    assert_eq!(client.line("get k"), "CLIENT_ERROR unauthenticated");
}

#[test]
fn a_connection_keeps_its_protocol() {
    let site = Site::new();
    let (old, mut client) = (site.start(""), site.client());
    assert_eq!(client.call(&Packet::set("k", "v")).status, status::OK);
    let _new = site.replace(old, "");
    assert_eq!(client.call(&Packet::new(opcode::GET, "k")).value, b"v");
    client.send("get k\r\n");
    assert_eq!(client.read_until_closed(), b"");
}

#[test]
fn more_connections_than_one_message_holds_are_kept_and_counted() {
    let site = Site::new();
    let old = site.start("");
    let mut clients: Vec<_> = (0..600).map(|_| site.client()).collect();
    clients.iter_mut().enumerate().for_each(|(number, client)| client.set(&key(number), value(number, 9)));
    let _new = site.replace(old, "-t 3");
    for (number, client) in clients.iter_mut().enumerate() {
        assert_eq!(client.get(&key(number)), Some(value(number, 9)));
    }
    assert_eq!(clients[0].stat("curr_connections"), 600);
    clients.truncate(1);
    eventually(PATIENCE, || clients[0].stat("curr_connections") == 1);
}

#[test]
fn the_unix_socket_moves_and_takes_the_new_permissions() {
    let site = Site::new();
    let old = site.start("-s socket");
    let connect = || Client::over(UnixStream::connect(site.path("socket")).unwrap());
    let mut client = connect();
    client.set("k", "v");
    let _new = site.replace(old, "-s ./socket -a 770");
    assert_eq!((client.get("k"), connect().get("k")), (Some("v".into()), Some("v".into())));
    assert_eq!(fs::metadata(site.path("socket")).unwrap().permissions().mode() & 0o777, 0o770);
}

#[test]
fn udp_and_metrics_move_and_listeners_come_and_go() {
    let (site, [metrics, dropped, added]) = (Site::new(), [(); 3].map(|()| Port::reserve()));
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let flags = |port: &Port| format!("-U {} --metrics 127.0.0.1:{metrics} -l 127.0.0.2:{port}", udp.port());
    let other = |port: &Port| TcpStream::connect(("127.0.0.2", port.address().port())).map(Client::over);
    let old = site.start(&flags(&dropped));
    let mut client = other(&dropped).unwrap();
    client.set("k", "v");
    let _new = site.replace(old, &flags(&added));

    assert_eq!(client.read_until_closed(), b"");
    assert!(other(&dropped).is_err());
    assert_eq!(other(&added).unwrap().get("k").unwrap(), b"v");
    let (socket, mut reply) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 100]);
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.send_to(b"\0\x07\0\0\0\x01\0\0get k\r\n", udp).unwrap();
    let len = uninterrupted(|| socket.recv(&mut reply)).unwrap();
    assert_eq!(&reply[8..len], b"VALUE k 0 1\r\nv\r\nEND\r\n");
    assert_eq!(Client::connect(metrics.address()).line("GET /readyz HTTP/1.0\r\n"), "HTTP/1.1 200 OK");
}

#[test]
fn a_dump_is_finished_first_and_a_watcher_is_closed() {
    let site = Site::new();
    let (mut old, mut dumper, mut watcher) = (site.start(""), site.client(), site.client());
    fill(&mut dumper, 0..100_000, 10);
    assert_eq!(watcher.line("watch deletions"), "OK");
    dumper.send("lru_crawler metadump all\r\n");
    dumper.stream().shutdown(Shutdown::Write).unwrap();
    let first = dumper.read_log_line();
    let _new = site.spawn("");
    crate::await_log(&old, "offering");
    let rest = String::from_utf8(dumper.read_until_closed()).unwrap();
    assert!(first == "OK\r" && rest.ends_with("END\r\n") && rest.lines().count() == 100_001);
    assert_eq!((old.wait().code(), watcher.read_until_closed()), (Some(0), Vec::new()));
}

#[test]
fn tls_connections_close_between_requests() {
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    #[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum key exchange")]
    let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let builder = builder.with_safe_default_protocol_versions().unwrap();
    let config = Arc::new(builder.with_root_certificates(roots).with_no_client_auth());
    on_each_driver(|io| {
        let (site, flags) = (Site::new(), format!("--io {io} -Z -o ssl_chain_cert=identity.pem"));
        fs::write(site.path("identity.pem"), identity.cert.pem() + &identity.signing_key.serialize_pem())
            .unwrap();
        let connect = || {
            let session = ClientConnection::new(Arc::clone(&config), "localhost".try_into().unwrap());
            Client::over(StreamOwned::new(session.unwrap(), site.client().into_stream()))
        };
        let (mut old, mut idle, mut busy) = (site.start(&flags), connect(), connect());
        idle.set("k", "v");
        assert_eq!(busy.line("mn\r\nset half 0 0 4\r\nab"), "MN");
        let _new = site.spawn(&flags);
        // Without the alert that ends a session, this would be an error.
        assert_eq!(idle.into_stream().read_to_end(&mut Vec::new()).unwrap(), 0);
        let mut busy = busy.into_stream();
        busy.write_all(b"\r\n").unwrap();
        let mut reply = String::new();
        busy.read_to_string(&mut reply).unwrap();
        assert_eq!((&reply[..], old.wait().code()), ("STORED\r\n", Some(0)));
        assert_eq!(connect().get("half").unwrap(), b"ab\r\n");
    });
}

#[test]
fn unread_replies_share_their_values_and_are_bounded() {
    let site = Site::new();
    let (old, mut observer) = (site.start(""), site.client());
    fill(&mut observer, 0..30, 1_000_000);
    let ask = |keys: Vec<String>| {
        let mut client = site.client();
        client.send(format!("get {}\r\n", keys.join(" ")));
        client
    };
    let (sharing, mut greedy) = ([(); 8].map(|()| ask(vec![key(0); 30])), ask((0..30).map(key).collect()));
    let is_blocked = |state: &&String| *state == "conn_mwrite";
    eventually(PATIENCE, || observer.stats_of("conns").values().filter(is_blocked).count() == 9);
    let new = site.replace(old, "");
    new.assert_peak_within(32, 2);
    for mut client in sharing {
        assert!(client.read_values() == vec![(key(0), value(0, 1_000_000)); 30]);
    }
    assert!(!greedy.read_until_closed().ends_with(b"END\r\n"));
}
