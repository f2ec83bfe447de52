//! Once a reply has been lost, the client sees a close: it neither waits nor gets later replies.

use std::io::{ErrorKind, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::process::Command;

use crate::sandbox::refusing;
use crate::support::{PATIENCE, Port, Server, eventually, on_each_driver, program};

#[test]
fn a_send_that_finds_no_kernel_memory_closes_the_connection() {
    for errno in [libc::ENOBUFS, libc::ENOMEM] {
        let server = refusing(libc::SYS_sendto, errno, || Server::start(&["--io", "epoll", "-t", "3"]));
        let mut client = server.client();
        client.send("get k\r\n");
        assert_eq!(client.read_until_closed(), b"");
    }
}

/// No filter sees a ring's sends, but a Unix socket fails them once its peer has stopped reading.
#[test]
fn a_failed_send_shuts_both_directions_down_on_each_driver() {
    on_each_driver(|io| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let mut command = Command::new(program());
        let _server =
            Server::spawn_exactly(command.args(["--io", io, "-t", "3", "-s"]).arg(&path), Port::reserve());
        eventually(PATIENCE, || UnixStream::connect(&path).is_ok());
        let mut client = UnixStream::connect(&path).unwrap();
        client.shutdown(Shutdown::Read).unwrap();
        eventually(PATIENCE, || {
            client.write_all(b"get k\r\n").is_err_and(|error| error.kind() == ErrorKind::BrokenPipe)
        });
    });
}
