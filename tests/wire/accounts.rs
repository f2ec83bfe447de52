//! The accounts follow their files, and a user who is removed loses the open connections too.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::authentication::Scheme;
use crate::metrics::scrape;
use crate::support::binary::{Packet, opcode, status};
use crate::support::{Client, PATIENCE, Port, Server, Signal, eventually, on_each_driver, program};
use crate::{mount_secret, noise};

fn session(server: &Server, scheme: Scheme, user: &str) -> Client {
    let mut client = server.client();
    assert!(scheme.log_in(&mut client, user, "secret"), "{user}");
    client
}

fn logs_in(server: &Server, user: &str, password: &str) -> [bool; 2] {
    [Scheme::Text, Scheme::Sasl].map(|scheme| scheme.log_in(&mut server.client(), user, password))
}

fn with_both_schemes(text_file: &Path, sasl_file: &Path) -> Command {
    let mut command = Scheme::Sasl.command(sasl_file);
    command.args(["-t", "3", "-Y"]).arg(text_file);
    command
}

#[test]
fn a_removed_user_is_closed_whatever_it_does_and_a_changed_password_closes_nobody() {
    on_each_driver(|io| {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "ann:secret\nb=b:secret\n").unwrap();
        let server = Server::start_with(with_both_schemes(file.path(), file.path()).args(["--io", io]));
        let [mut ann, mut log] = [(); 2].map(|()| session(&server, Scheme::Text, "ann"));
        let [idle, mut watcher, mut follower, mut uploader, mut stalled, mut flusher] =
            [(); 6].map(|()| session(&server, Scheme::Text, "b=b"));
        let [mut binary_ann, binary] = ["ann", "b=b"].map(|user| session(&server, Scheme::Sasl, user));
        ann.set("large", noise(1_000_000));
        assert_eq!(watcher.line("watch deletions"), "OK");
        assert_eq!(follower.line("replicate start 1"), "OK 1");
        uploader.send([b"set half 0 0 100000\r\n", &noise(50_000)[..]].concat());
        stalled.send("get large\r\n".repeat(64) + "flush_all\r\n");
        eventually(PATIENCE, || ann.lines("stats conns").concat().contains("conn_mwrite"));
        let users = ann.stats_of("conns");
        let count = |user| users.iter().filter(|(key, name)| key.ends_with(":user") && *name == user).count();
        assert_eq!([count("ann"), count("b%3Db")], [3, 7]);
        assert_eq!(log.line("watch connevents"), "OK");

        fs::write(&file, "ann:changed\n").unwrap();
        server.signal(Signal::SIGHUP);
        eventually(PATIENCE, || server.log().contains("reloaded the password file"));
        flusher.send("flush_all\r\n");
        for mut client in [idle, watcher, follower, uploader, flusher, binary] {
            assert_eq!(client.read_until_closed(), b"");
        }
        for _ in 0..7 {
            let line = log.read_log_line();
            assert!(line.contains(" reason=revoked ") && line.ends_with(" user=b%3Db"), "{line}");
        }
        assert!(stalled.read_until_closed().len() < 64_000_000);
        assert_eq!(binary_ann.call(&Packet::new(opcode::GET, "large")).status, status::OK);
        eventually(PATIENCE, || ann.stat("followers") == 0);
        assert_eq!(ann.stat("cmd_flush"), 0);
    });
}

#[test]
fn both_protocols_follow_one_file_however_it_is_replaced() {
    let (directory, port) = (tempfile::tempdir().unwrap(), Port::reserve());
    let (users, mount) =
        (directory.path().join("users"), |content| mount_secret(directory.path(), &[("users", content)]));
    mount("ann:secret\nbob:secret\ncy:secret\n");
    let server = Server::start_with(
        with_both_schemes(&users, &users).args(["--metrics", &port.address().to_string()]),
    );
    let [mut ann, mut bob, mut cy] = ["ann", "bob", "cy"].map(|user| session(&server, Scheme::Text, user));
    let has_failed = || scrape(&port)["shardcached_reload_failed"] == 1.0;

    mount("ann:secret\nbob:secret\ndee:secret\n");
    assert_eq!(cy.read_until_closed(), b"");
    assert_eq!(["cy", "dee"].map(|user| logs_in(&server, user, "secret")), [[false; 2], [true; 2]]);
    assert!(!has_failed());

    fs::write(&users, "ann:secret\nbroken\n").unwrap();
    eventually(PATIENCE, has_failed);
    assert_eq!((bob.stat("reload_failed"), logs_in(&server, "bob", "secret")), (1, [true; 2]));

    fs::write(&users, "ann:secret\n").unwrap();
    assert_eq!(bob.read_until_closed(), b"");
    eventually(PATIENCE, || !has_failed());

    assert_eq!(ann.line("mn"), "MN");
    fs::write(&users, "#ann:secret\n").unwrap();
    assert_eq!(ann.read_until_closed(), b"");
    assert_eq!(logs_in(&server, "ann", "secret"), [false; 2]);
}

#[test]
fn the_accounts_of_all_sources_are_one_set() {
    let directory = tempfile::tempdir().unwrap();
    mount_secret(directory.path(), &[("text", "ann:secret"), ("sasl", "bob:secret")]);
    let [text, sasl] = ["text", "sasl"].map(|name| directory.path().join(name));
    let server = Server::start_with(&mut with_both_schemes(&text, &sasl));
    assert_eq!(["ann", "bob"].map(|user| logs_in(&server, user, "secret")), [[true; 2]; 2]);
    let server = Server::start_with(Scheme::Text.command(&text).args(["-t", "1", "-S"]));
    assert_eq!(["ann", "bob"].map(|user| logs_in(&server, user, "secret")), [[true; 2], [false; 2]]);
}

#[test]
fn accounts_from_a_pipe_outlast_a_reload() {
    let script = r#"exec "$0" -t 1 -Y <(echo ann:secret) "$@""#;
    let server = Server::start_with(Command::new("bash").args(["-c", script]).arg(program()));
    server.signal(Signal::SIGHUP);
    eventually(PATIENCE, || server.log().contains("is no regular file"));
    assert_eq!(session(&server, Scheme::Text, "ann").stat("reload_failed"), 0);
}

#[test]
fn a_lone_password_works_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let command = |name, value: &std::ffi::OsStr| {
        let mut command = Command::new(program());
        command.args(["-t", "1"]).env(name, value);
        command
    };
    let accepts = |server: &Server, password| Scheme::Sasl.log_in(&mut server.client(), "root", password);
    for content in
        ["s3 cret \n", "s3 cret\n  \n", "\ns3 cret", "\u{feff}\r\n\ts3 cret\u{a0}\r\n\r\n", "s3 cret\r"]
    {
        fs::write(&file, content).unwrap();
        let from_file = Server::start_with(&mut command("MEMCACHED_PASSWORD_FILE", file.path().as_ref()));
        assert_eq!(
            ["s3 cret", "s3", ""].map(|word| accepts(&from_file, word)),
            [true, false, false],
            "{content:?}"
        );
    }
    let server = Server::start_with(&mut command("MEMCACHED_PASSWORD", "s3cret\n".as_ref()));
    assert!(accepts(&server, "s3cret") && accepts(&server, "s3cret\n"));

    for (content, cause) in
        [("\ns3cret\nmore\n", "line 3"), ("s\x003\x00cret", "zero byte"), (" \n", "no account")]
    {
        fs::write(&file, content).unwrap();
        let mut server = Server::spawn_with(&mut command("MEMCACHED_PASSWORD_FILE", file.path().as_ref()));
        assert!(!server.wait().success() && server.log().contains(cause) && !server.log().contains("cret"));
    }
}
