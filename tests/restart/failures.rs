//! Paths that cannot be used, disks that fill, and starts that fail.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use nix::unistd::Uid;

use crate::support::{Server, Signal, program};
use crate::{Home, assert_holds, assert_logged, fill, stop};

#[test]
fn a_path_that_cannot_be_written_stops_the_start() {
    let home = Home::new();
    fs::set_permissions(home.path(""), Permissions::from_mode(0o755)).unwrap();
    fs::write(home.path("file"), "precious").unwrap();
    symlink(home.path("file"), home.path("link")).unwrap();
    fs::create_dir(home.path("read-only")).unwrap();
    fs::set_permissions(home.path("read-only"), Permissions::from_mode(0o555)).unwrap();
    let cases = [
        ("missing/cache", "No such file or directory"),
        ("file/cache", "Not a directory"),
        ("read-only/cache", "Permission denied"),
        ("read-only", "not a regular file"),
        ("missing/", "not a regular file"),
        ("link", "not a regular file"),
        (&"n".repeat(250), "File name too long"),
    ];
    for (name, cause) in cases {
        let path = home.path(name);
        for mode in ["-v", "-d"] {
            let mut command = Command::new(program());
            command.args(["-t", "1", mode, "-e"]).arg(&path);
            // Root may write anywhere.
            if Uid::effective().is_root() && name.starts_with("read-only") {
                command.args(["-u", "nobody"]);
            }
            let mut server = Server::spawn_with(&mut command);
            assert_eq!(server.wait().code(), Some(71), "{name} {mode}");
            assert_logged(&server, &format!("cannot use {path:?} as the memory file"));
            assert_logged(&server, cause);
        }
    }
    assert_eq!(fs::read(home.path("file")).unwrap(), b"precious");
}

#[test]
fn a_relative_path_is_in_the_working_directory() {
    let home = Home::new().holding(0..10, 10);
    let server = Server::start_with(
        Command::new(program()).args(["-t", "1", "-e", "cache"]).current_dir(home.path("")),
    );
    assert_holds(&server, 0..10, 10);
    stop(server);
    assert_eq!(home.files(), ["cache"]);
}

#[test]
fn a_second_server_is_refused_the_file() {
    let home = Home::new().holding(0..10, 10);
    let first = home.start("-t 2");
    let mut second = home.spawn("-t 2");
    assert_eq!(second.wait().code(), Some(71));
    assert_logged(&second, "another server is using it");
    assert_holds(&home.restart(first, "-t 2"), 0..10, 10);
}

#[test]
fn a_start_that_fails_leaves_the_file_for_the_next() {
    let home = Home::new().holding(0..10, 10);
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    assert_eq!(home.spawn(&format!("-l {}", busy.local_addr().unwrap())).wait().code(), Some(71));
    // A Unix socket is bound after the file has been claimed.
    let mut command = home.command("-t 1 -s");
    let output = command.arg(home.path("missing/socket")).output().unwrap();
    assert_eq!(output.status.code(), Some(71));
    assert_holds(&home.start("-t 2"), 0..10, 10);
}

#[test]
fn a_hard_link_to_the_file_stays_whole() {
    let home = Home::new().holding(0..3000, 1000);
    fs::hard_link(home.path("cache"), home.path("backup")).unwrap();
    let saved = fs::read(home.path("backup")).unwrap();
    assert_holds(&home.start("-t 2"), 0..3000, 1000);
    assert!(fs::read(home.path("backup")).unwrap() == saved);
}

/// `start` must give a server whose file cannot reach 4 MB.
fn assert_a_save_fails_cleanly(home: &Home, cause: &str, start: impl Fn() -> Server) {
    let server = start();
    fill(&mut server.client(), 0..100, 1000);
    stop(server);

    let mut server = start();
    assert_holds(&server, 0..100, 1000);
    fill(&mut server.client(), 0..8000, 999);
    assert_eq!(server.stop(Signal::SIGTERM).code(), Some(71));
    assert_logged(&server, &format!("cannot save the cache to {:?}: {cause}", home.path("cache")));
    assert!(home.files().is_empty(), "{:?}", home.files());
    assert_holds(&start(), 0..0, 0);
}

#[test]
fn a_limit_on_file_size_fails_the_save_and_leaves_nothing() {
    let home = Home::new();
    assert_a_save_fails_cleanly(&home, "File too large", || {
        let mut command = Command::new("prlimit");
        command.arg("--fsize=3000000").arg(program()).args(["-t", "3", "-e"]).arg(home.path("cache"));
        Server::start_with(&mut command)
    });
}

#[test]
fn a_full_disk_is_warned_of_and_fails_the_save_and_leaves_nothing() {
    // The mount lives in a namespace of its own, until the holder's input is closed.
    let mount_point = tempfile::tempdir().unwrap();
    let mut holder = Command::new("unshare")
        .args(["--map-root-user", "--mount", "sh", "-c"])
        .arg(r#"mount -t tmpfs -o size=3m tmpfs "$0" && echo mounted && exec cat"#)
        .arg(mount_point.path())
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    if BufReader::new(holder.stdout.take().unwrap()).lines().next().is_some() {
        let home =
            Home::under(format!("/proc/{}/root{}", holder.id(), mount_point.path().display()).as_ref());
        assert_a_save_fails_cleanly(&home, "No space left on device", || {
            let server = home.start("-t 3");
            assert_logged(&server, "too little to save a cache that fills -m 64");
            server
        });
    } else {
        crate::support::skip("the full disk, since this host lets no user mount a tmpfs");
    }
    holder.wait().unwrap();
}
