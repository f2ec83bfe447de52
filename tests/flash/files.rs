//! What the server does with the files that it is given.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::support::{PATIENCE, Server, Signal, eventually};
use crate::{Home, count_held, fill, move_to_disk, value};

#[test]
fn a_file_is_made_private_and_of_its_size_and_is_locked() {
    let home = Home::new();
    fs::write(home.path("old"), "left by another server").unwrap();
    fs::set_permissions(home.path("old"), Permissions::from_mode(0o644)).unwrap();
    let server = home.start("-t 1 -m 8 -o ext_path=new:8m -o ext_path=old:20M");
    for (name, bytes) in [("new", 8 << 20), ("old", 20 << 20)] {
        let found = fs::metadata(home.path(name)).unwrap();
        assert_eq!((found.mode() & 0o777, found.len()), (0o600, bytes));
    }
    fill(&mut server.client(), 0..200, 100_000);
    assert!(home.refusal("-t 1 -o ext_path=old:4m").contains("another server is using it"));
    assert_eq!(count_held(&mut server.client(), 0..200, 100_000), 200);
}

#[test]
fn a_path_or_size_that_cannot_be_used_stops_the_start_with_its_cause() {
    let home = Home::new();
    let cases = [
        ("missing/flash:8m", "No such file"),
        (".:8m", "not a regular file"),
        ("/dev/null:8m", "not a regular file"),
        ("flash:200t", "there is room for"),
    ];
    for (option, cause) in cases {
        for check in ["", "--check-config"] {
            let log = home.refusal(&format!("{check} -o ext_path={option}"));
            assert!(log.contains(cause) && log.contains("ext_path"), "{log}");
        }
    }
    assert!(Server::spawn_with(&mut home.command("--check-config -o ext_path=flash:8m")).wait().success());
    assert!(!home.path("flash").exists());
}

#[test]
fn the_lock_that_memcached_takes_excludes_ours_and_ours_excludes_it() {
    let home = Home::new();
    let lock_as_memcached = || {
        let file = File::options().write(true).open(home.path("flash")).unwrap();
        let whole = libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        fcntl(&file, FcntlArg::F_SETLK(&whole)).map(|_| file)
    };
    fs::write(home.path("flash"), "its values").unwrap();
    let locked = lock_as_memcached().unwrap();
    assert!(home.refusal("-t 1 -o ext_path=flash:8m").contains("another server is using it"));
    assert_eq!(fs::read(home.path("flash")).unwrap(), b"its values");
    drop(locked);

    let _server = home.start("-t 1 -o ext_path=flash:8m");
    assert_eq!(lock_as_memcached().err(), Some(Errno::EAGAIN));
}

/// How many of the values can be found in the file.
fn count_in_file(home: &Home, ids: std::ops::Range<usize>) -> usize {
    let bytes = fs::read(home.path("flash")).unwrap();
    ids.filter(|&id| memchr::memmem::find(&bytes, &value(id, 32)).is_some()).count()
}

#[test]
fn after_a_flush_and_a_stop_the_file_holds_none_of_the_old_values() {
    for (saves, later) in [("", 0), ("-e cache", 0), ("-e cache", 5)] {
        let (home, flags) = (Home::new(), format!("-t 2 {saves} -o ext_path=flash:16m"));
        let mut server = home.start(&flags);
        let mut client = server.client();
        fill(&mut client, 0..50, 50_000);
        move_to_disk(&mut client, 50);
        assert_eq!(count_in_file(&home, 0..50), 50);
        // These stay in the write buffer, and share an extent with any that follow.
        assert_eq!(client.line("extstore item_age 0"), "OK");
        let mut store = |ids: std::ops::Range<usize>, total: usize| {
            fill(&mut client, ids, 5_000);
            eventually(PATIENCE, || client.stat("extstore_objects_used") == total as u64);
        };
        store(50..55, 55);
        assert_eq!(server.client().line("flush_all"), "OK");
        store(100..100 + later, later);
        assert!(server.stop(Signal::SIGTERM).success());
        assert_eq!(count_in_file(&home, 0..55), 0);
        assert_eq!(count_held(&mut home.start(&flags).client(), 100..105, 5_000), later);
    }
}

#[test]
fn a_start_erases_what_a_crash_has_left() {
    let home = Home::new();
    let mut server = home.start("-t 1 -o ext_path=flash:16m");
    fill(&mut server.client(), 0..50, 50_000);
    move_to_disk(&mut server.client(), 50);
    server.stop(Signal::SIGKILL);
    let _server = home.start("-t 1 -o ext_path=flash:16m");
    assert_eq!(count_in_file(&home, 0..50), 0);
}
