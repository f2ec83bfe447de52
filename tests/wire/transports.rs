//! UDP, Unix sockets, IPv6 and several listeners all reach the same cache.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use bytes::Buf;

use crate::support::{
    Client, PATIENCE, Port, Server, Signal, eventually, on_each_driver, program, uninterrupted,
};
use crate::{noise, numbered, on_each_server};

const DATAGRAM_BYTES_MAX: usize = 1400;

struct Udp(UdpSocket);

impl Udp {
    fn connect(address: SocketAddr) -> Self {
        let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
        socket.connect(address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(socket)
    }

    /// Sends one framed request, and puts the datagrams of its reply together.
    fn call(&self, id: u16, request: impl AsRef<[u8]>) -> Vec<u8> {
        self.0.send(&[&id.to_be_bytes()[..], &[0, 0, 0, 1, 0, 0], request.as_ref()].concat()).unwrap();
        let mut pieces = BTreeMap::new();
        loop {
            let mut buffer = [0; 1 << 16];
            let length = uninterrupted(|| self.0.recv(&mut buffer)).expect("a datagram");
            assert!(length <= DATAGRAM_BYTES_MAX, "a datagram of {length} bytes");
            let mut datagram = &buffer[..length];
            let [reply_id, sequence, total, reserved] = [(); 4].map(|()| datagram.get_u16());
            assert_eq!((reply_id, reserved), (id, 0));
            assert!(sequence < total && pieces.insert(sequence, datagram.to_vec()).is_none());
            if pieces.len() == usize::from(total) {
                return pieces.into_values().flatten().collect();
            }
        }
    }
}

fn over_udp(test: impl Fn(&Udp, &mut Client)) {
    on_each_driver(|io| {
        let port = Port::reserve();
        let server = Server::start(&["--io", io, "-t", "3", "-U", &port.to_string()]);
        test(&Udp::connect(port.address()), &mut server.client());
    });
}

#[test]
fn udp_reads_and_writes_the_same_cache() {
    over_udp(|udp, tcp| {
        for (id, key) in (0xff00..).zip(numbered("k", 20)) {
            assert_eq!(udp.call(id, format!("set {key} 5 0 1\r\n7\r\n")), b"STORED\r\n");
            assert_eq!(tcp.line(&format!("incr {key} 1")), "8");
            assert_eq!(
                udp.call(id, format!("get {key}\r\n")),
                format!("VALUE {key} 5 1\r\n8\r\nEND\r\n").as_bytes()
            );
            assert_eq!(udp.call(id, format!("delete {key}\r\n")), b"DELETED\r\n");
            assert_eq!(tcp.get(&key), None);
        }
    });
}

#[test]
fn a_long_udp_reply_comes_in_numbered_datagrams() {
    over_udp(|udp, tcp| {
        tcp.set("k", noise(30_000));
        assert!(
            udp.call(1, "get k\r\n") == [b"VALUE k 0 30000\r\n", &noise(30_000)[..], b"\r\nEND\r\n"].concat()
        );
    });
}

#[test]
fn a_udp_get_of_many_keys_is_one_reply_in_request_order() {
    over_udp(|udp, tcp| {
        let keys = numbered("k", 200);
        tcp.set_all(keys.iter().map(|key| (key.clone(), "value")));
        let values: String = keys.iter().map(|key| format!("VALUE {key} 0 5\r\nvalue\r\n")).collect();
        assert!(udp.call(1, format!("get {}\r\n", keys.join(" "))) == (values + "END\r\n").as_bytes());
    });
}

#[test]
fn a_datagram_shorter_than_its_frame_is_dropped() {
    over_udp(|udp, _| {
        udp.0.send(b"").unwrap();
        udp.0.send(b"get").unwrap();
        assert_eq!(udp.call(2, "get k\r\n"), b"END\r\n");
    });
}

#[test]
fn udp_is_off_unless_asked_for() {
    on_each_server(&[], |server| {
        assert_eq!(server.client().stats_of("settings").number("udpport"), 0);
        UdpSocket::bind(server.address()).expect("the server has left the UDP port free");
    });
}

#[test]
fn a_unix_socket_has_the_given_mode_and_replaces_a_stale_one() {
    on_each_driver(|io| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("cache.sock");
        for (mask_args, mode) in [(&[][..], 0o700), (&["-a", "0766"], 0o766)] {
            let mut command = Command::new(program());
            command.args(["--io", io, "-t", "3"]).args(mask_args).arg("-s").arg(&path);
            let mut server = Server::spawn_exactly(&mut command, Port::reserve());
            eventually(PATIENCE, || UnixStream::connect(&path).is_ok());
            let stream = UnixStream::connect(&path).unwrap();
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            let mut client = Client::over(stream);
            for key in numbered("k", 10) {
                client.set(&key, noise(500_000));
                assert!(client.get(&key) == Some(noise(500_000)));
            }
            assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, mode);
            server.stop(Signal::SIGKILL);
            // A ring can keep its listener open for a moment after the process has gone.
            eventually(PATIENCE, || UnixStream::connect(&path).is_err());
        }
    });
}

#[test]
fn listeners_by_address_and_by_name_share_one_cache() {
    on_each_driver(|io| {
        let ports = [(); 3].map(|()| Port::reserve());
        let list = format!("127.0.0.1:{},127.0.0.1:{}", ports[0], ports[1]);
        let server =
            Server::start(&["--io", io, "-t", "3", "-l", &list, "-l", &format!("localhost:{}", ports[2])]);
        server.client().set("visits", "0");
        for (visit, port) in (1..).zip(&ports) {
            assert_eq!(Client::connect(port.address()).line("incr visits 1"), format!("{visit}"));
        }
    });
}

#[test]
fn ipv6_is_served_beside_ipv4() {
    on_each_driver(|io| {
        let port = match Port::reserve_on(Ipv6Addr::LOCALHOST.into()) {
            Ok(port) => port,
            Err(error) => {
                return crate::support::skip(&format!("IPv6, since this host has no such loopback: {error}"));
            }
        };
        let server = Server::start(&["--io", io, "-t", "3", "-l", &format!("[::1]:{port}")]);
        Client::connect(port.address()).set("k", "over six");
        assert_eq!(server.client().get("k"), Some(b"over six".into()));
    });
}
