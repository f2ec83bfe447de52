//! What a service manager relies on: its notifications, and a check of the configuration.

use std::fs;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;

use crate::support::{PATIENCE, Server, Signal, program, uninterrupted};

fn await_message(manager: &UnixDatagram, assignment: &str) -> String {
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    loop {
        let mut buffer = [0; 512];
        let length = uninterrupted(|| manager.recv(&mut buffer)).expect(assignment);
        let message = String::from_utf8_lossy(&buffer[..length]).into_owned();
        if message.lines().any(|line| line.starts_with(assignment)) {
            return message;
        }
        assert!(!message.contains("READY"), "ready before {assignment}");
    }
}

#[test]
fn the_manager_hears_of_the_load_the_start_a_reload_and_the_stop() {
    let directory = tempfile::tempdir().unwrap();
    let [socket, cache] = ["notify", "cache"].map(|name| directory.path().join(name).display().to_string());
    let mut first = Server::start(&["-e", &cache]);
    first.client().set("k", "v");
    first.stop(Signal::SIGTERM);

    let in_abstract = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&socket).unwrap()).unwrap();
    let in_directory = UnixDatagram::bind(&socket).unwrap();
    for (name, manager) in [(format!("@{socket}"), in_abstract), (socket, in_directory)] {
        let mut server =
            Server::spawn_with(Command::new(program()).args(["-e", &cache]).env("NOTIFY_SOCKET", name));
        assert!(await_message(&manager, "EXTEND_TIMEOUT_USEC=").contains("loading"));
        await_message(&manager, "READY=1");
        assert!(server.log().contains("loaded 1 items"));
        assert_eq!(server.client().get("k"), Some(b"v".to_vec()));

        server.signal(Signal::SIGHUP);
        assert!(await_message(&manager, "RELOADING=1").contains("MONOTONIC_USEC="));
        await_message(&manager, "READY=1");

        assert!(server.stop(Signal::SIGTERM).success());
        await_message(&manager, "STOPPING=1");
        assert!(await_message(&manager, "EXTEND_TIMEOUT_USEC=").contains("saving"));
    }
}

#[test]
fn a_manager_that_is_gone_does_not_stop_the_server() {
    let directory = tempfile::tempdir().unwrap();
    let mut server =
        Server::start_with(Command::new(program()).env("NOTIFY_SOCKET", directory.path().join("gone")));
    server.client().set("k", "v");
    assert!(server.stop(Signal::SIGTERM).success());
    assert!(server.log().contains("cannot notify the service manager"));
}

#[test]
fn checking_the_configuration_finds_mistakes_and_touches_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let identity = rcgen::generate_simple_self_signed(["localhost".into()]).unwrap();
    let files = [
        ("good", "web:secret\r\n".to_owned()),
        ("bad", "no colon\n".to_owned()),
        ("cert", identity.cert.pem()),
        ("key", identity.signing_key.serialize_pem()),
        ("other-key", rcgen::KeyPair::generate().unwrap().serialize_pem()),
    ];
    files.iter().for_each(|(name, text)| fs::write(directory.path().join(name), text).unwrap());
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    let cases = [
        ("-d -P pid -e cache -Y good", 0, "is valid"),
        ("-s socket --handover handover", 0, "is valid"),
        ("-Z -o ssl_chain_cert=cert,ssl_key=key", 0, "is valid"),
        ("-f 1.1", 0, "-f has no effect"),
        ("-m 4g", 1, "-m"),
        ("-Y bad", 1, "line 1"),
        ("-Y missing", 1, "missing"),
        ("-Z -o ssl_chain_cert=cert,ssl_key=other-key", 64, "key"),
        ("--cpus 1023", 64, "CPU 1023"),
        ("-e missing/cache", 71, "missing"),
        ("-s missing/socket", 71, "missing"),
    ];
    for (flags, code, text) in cases {
        let output = Command::new(program())
            .args(["--check-config", "-l", &busy.local_addr().unwrap().to_string()])
            .args(flags.split(' '))
            .current_dir(directory.path())
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.code() == Some(code) && said.contains(text), "{flags}: {said}");
    }
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), files.len());
}
