//! The log says who did what.

use std::fs;
use std::time::Duration;

use crate::numbered;
use crate::support::{PATIENCE, Server, eventually};

#[test]
fn what_concerns_all_clients_is_logged_with_its_peer() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "alice:secret\n").unwrap();
    let server = Server::start(&["-t", "3", "-Y", file.path().to_str().unwrap()]);
    let mut client = server.client();
    let peer = client.stream().local_addr().unwrap();
    let assert_logged = |action: &str, end: &str| {
        let (start, end) = (format!("{action} by connection "), format!(" from {peer}{end}"));
        assert!(server.log().lines().any(|line| line.contains(&start) && line.ends_with(&end)), "{action}");
    };
    assert_eq!(client.store("set", "login", 0, "secret alice"), "CLIENT_ERROR authentication failure");
    assert_logged("failed login", ": wrong user or password");
    client.set("login", "alice secret");
    client.set_all(numbered("a\u{1b}:", 70).into_iter().chain(numbered("b:", 9)).map(|key| (key, "v")));
    let commands = [
        ("delete_prefix a\u{1b}:", "removed 70 items under a%1B%3A"),
        ("flush_all 30", "all items go in 30 s"),
        ("cache_memlimit 32", "the limit is 32 MiB"),
        ("refresh_certs", "keeping the old certificates: TLS not enabled"),
    ];
    for (command, outcome) in commands {
        client.line(command);
        assert_logged(command.split(' ').next().unwrap(), &format!(" (user alice): {outcome}"));
    }
    assert!(!server.log().contains("secret"));
}

#[test]
fn a_flood_of_commands_is_counted_rather_than_logged() {
    let server = Server::start(&["-t", "2"]);
    let mut client = server.client();
    client.send("flush_all noreply\r\n".repeat(1000));
    assert_eq!(client.line("cache_memlimit 32"), "OK");
    let logged = || server.log().matches("flush_all by").count();
    assert!(logged() < 100 && server.log().contains("cache_memlimit by"));
    server.clock().advance(Duration::from_secs(10));
    let left_out = |line: &str| line.split_once("flush_all: ")?.1.split(' ').next()?.parse::<usize>().ok();
    eventually(PATIENCE, || logged() + server.log().lines().filter_map(left_out).sum::<usize>() == 1000);
}

#[test]
fn a_connection_opens_and_closes_under_its_peers_name() {
    let server = Server::start(&["-t", "2", "-vv"]);
    let peer = server.client().stream().local_addr().unwrap();
    for event in ["opened", "closed: normal"] {
        eventually(PATIENCE, || server.log().contains(&format!(" from {peer} {event}")));
    }
}
