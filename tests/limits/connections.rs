//! Very many connections, too many, and no descriptors left for them.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use socket2::{Domain, Socket, Type};

use crate::support::{PATIENCE, Server, eventually, skip};
use crate::with_server;

#[test]
fn ten_thousand_idle_connections_cost_two_kib_each() {
    const COUNT: u64 = 10_000;
    let (_, files_max) = getrlimit(Resource::RLIMIT_NOFILE).expect("the open-file limit");
    if files_max <= COUNT + 2_000 {
        return skip("the connections, which need `ulimit -Hn` above 12000");
    }

    with_server("-t 2 -m 64 -c 10100", |server| {
        let mut client = server.client();
        client.set("key", "value");
        let before = server.resident_bytes();
        let use_once = |_| {
            let mut idle = server.client();
            assert_eq!(idle.get("key"), Some("value".into()));
            idle.into_stream()
        };
        let idle: Vec<_> = (0..COUNT).map(use_once).collect();
        assert_eq!(client.stat("curr_connections"), COUNT + 1);
        let bytes_each = server.resident_bytes().saturating_sub(before) / COUNT;
        assert!(bytes_each <= 2_048, "{bytes_each} bytes for each connection");

        drop(idle);
        eventually(PATIENCE, || client.stat("curr_connections") == 1);
    });
}

#[test]
fn clients_beyond_the_limit_are_refused_until_others_leave() {
    with_server("-t 2 -c 50", |server| {
        let mut client = server.client();
        let crowd: Vec<_> = (0..60).map(|_| server.client()).collect();
        eventually(PATIENCE, || client.stat("rejected_connections") > 10);
        assert_eq!(server.client().read_until_closed(), b"ERROR Too many open connections\r\n");

        drop(crowd);
        eventually(PATIENCE, || client.stat("curr_connections") == 1);
        server.client().set("key", "value");
    });
}

fn cpu_time(server: &Server) -> Duration {
    let clock = clock_getcpuclockid(Pid::from_raw(server.pid().cast_signed())).expect("a CPU clock");
    clock.now().expect("the CPU time").into()
}

/// Does not wait, since a server that cannot accept may leave the handshake unanswered.
fn start_connecting(server: &Server) -> Socket {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None).expect("a socket");
    if let Err(error) = socket.connect(&server.address().into()) {
        assert_eq!(error.raw_os_error(), Some(libc::EINPROGRESS), "{error}");
    }
    socket
}

#[test]
fn out_of_descriptors_the_server_neither_spins_nor_dies() {
    const FILES_MAX: u64 = 100;
    crate::support::on_each_driver(|io| {
        // The server raises its limit to fit -c, so the limit is lowered once it runs.
        let server = Server::start(&["-t", "2", "--io", io]);
        let mut client = server.client();
        client.set("key", "first");
        let lowered = std::process::Command::new("prlimit")
            .args([format!("--pid={}", server.pid()), format!("--nofile={FILES_MAX}")])
            .status();
        assert!(lowered.expect("prlimit, from util-linux").success());

        let crowd: Vec<_> = (0..2 * FILES_MAX).map(|_| start_connecting(&server)).collect();
        // CPU time, which a busy host cannot inflate: spinning would use the whole second.
        let before = cpu_time(&server);
        sleep(Duration::from_secs(1));
        let used = cpu_time(&server) - before;
        assert!(used < Duration::from_millis(300), "{used:?} of CPU with nothing to do");
        client.set("key", "value");

        drop(crowd);
        eventually(PATIENCE, || client.stat("curr_connections") == 1);
        assert_eq!(server.client().get("key"), Some("value".into()));
    });
}
