//! What the server does with the files that it is given.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use crate::support::Server;
use crate::{Home, count_held, fill};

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
