//! Tenants keep their items, by name, through a restart, a handover and a fill.

use std::fs;
use std::process::Command;
use std::time::Duration;

use crate::support::{Client, Clock, PATIENCE, Port, Server, Signal, eventually, program};
use crate::{Files, TENANTS, log_in};

/// The tenants of `TENANTS` with other numbers, and one more.
const RENUMBERED: &str = r#"
admins = ["ops"]
tenants.about.users = ["blog"]
tenants.batch.users = ["batch"]
tenants.cms = {}
tenants.shop.users = ["shop"]
"#;
const USERS: [&str; 3] = ["other", "shop", "batch"];
/// The last two are fetched by key in a fill.
const LENS: [usize; 4] = [0, 300, 20_000, 200_000];

fn key(len: usize) -> String {
    format!("{len:0>250}")
}

fn value(user: &str, len: usize) -> Vec<u8> {
    user.bytes().cycle().take(len).collect()
}

fn fill(client: &mut Client, user: &str) {
    client.set_all(LENS.map(|len| (key(len), value(user, len))));
}

/// Each that is there must be the user's own.
#[track_caller]
fn count_held(client: &mut Client, user: &str) -> usize {
    let found = LENS.into_iter().filter_map(|len| Some((len, client.get(&key(len))?)));
    found.inspect(|(len, found)| assert!(*found == value(user, *len), "{user} has a wrong value")).count()
}

fn fill_all(server: &Server) {
    USERS.iter().for_each(|user| fill(&mut log_in(server, user), user));
}

/// Where `blog` is no tenant, it would see the items of `default`.
fn held_by_all(server: &Server) -> [usize; 4] {
    ["other", "shop", "batch", "blog"].map(|user| count_held(&mut log_in(server, user), user))
}

fn stop(mut server: Server) {
    assert_eq!(server.stop(Signal::SIGTERM).code(), Some(0));
}

#[test]
fn a_restart_keeps_each_tenants_items_and_delayed_flush() {
    let files = Files::new(TENANTS);
    let flags = ["-e", &files.path("cache")];
    let server = files.start(&[&flags[..], &["-t", "3"]].concat());
    fill_all(&server);
    assert_eq!(log_in(&server, "batch").line("flush_all 100"), "OK");
    stop(server);

    files.write(RENUMBERED);
    let server = files.start(&flags);
    assert_eq!(held_by_all(&server), [4, 4, 4, 0]);
    server.clock().advance(Duration::from_secs(101));
    assert_eq!(held_by_all(&server), [4, 4, 0, 0]);
}

#[test]
fn a_cache_from_before_becomes_that_of_default_with_its_values_on_flash_and_back() {
    let files = Files::new(RENUMBERED);
    let (cache, flash) =
        (files.path("cache"), format!("ext_path={}:32m,ext_item_age=1", files.path("flash")));
    let flags = ["-t", "2", "-e", &cache, "-o", &flash];
    let move_to_flash = |server: &Server, admin: &mut Client, count| {
        eventually(PATIENCE, || {
            server.clock().advance(Duration::from_secs(1));
            admin.stat("extstore_objects_written") == count
        })
    };
    let server = Server::start(&flags);
    fill(&mut server.client(), "other");
    move_to_flash(&server, &mut server.client(), 3);
    stop(server);

    let server = files.start(&flags);
    assert_eq!(held_by_all(&server), [4, 0, 0, 0]);
    fill(&mut log_in(&server, "shop"), "shop");
    stop(server);

    let server = Server::start(&flags);
    assert_eq!((count_held(&mut server.client(), "other"), server.client().stat("curr_items")), (4, 4));
    assert!(server.log().contains("leaving out the items of \"shop\""));
}

#[test]
fn the_sample_of_version_4_opens_whole() {
    let files = Files::new(RENUMBERED);
    fs::write(files.path("cache"), include_bytes!("version-4.cache")).unwrap();
    let server = files.start(&["-e", &files.path("cache"), "--max-saved-age", "4000000000"]);
    for user in USERS {
        assert_eq!(log_in(&server, user).get("k"), Some(user.into()));
    }
}

#[test]
fn a_handover_keeps_items_and_connections_in_their_tenants() {
    let (files, port, clock) = (Files::new(TENANTS), Port::reserve(), Clock::new());
    let start = || {
        let mut command = Command::new(program());
        clock.give_to(&mut command).current_dir(files.path("")).args([
            "-t",
            "2",
            "-l",
            &port.address().to_string(),
        ]);
        command.args(["--handover", "handover", "--tenants", "tenants.toml", "-Y", "passwords"]);
        let server = Server::spawn_exactly(&mut command, Port::reserve());
        eventually(PATIENCE, || server.log().contains("listening on"));
        server
    };
    let mut old = start();
    let mut clients = USERS.map(|user| {
        let mut client = Client::connect(port.address());
        client.set("login", format!("{user} secret"));
        // Enough that the first requests find their items still in the predecessor.
        client.set_all((0..20_000).map(|number| (format!("filler{number}"), user)));
        fill(&mut client, user);
        client
    });
    assert_eq!(clients[2].line("flush_all 100"), "OK");

    files.write(RENUMBERED);
    let _new = start();
    let mut held = || [0, 1, 2].map(|index| count_held(&mut clients[index], USERS[index]));
    assert_eq!(held(), [4; 3]);
    assert_eq!(old.wait().code(), Some(0));
    clock.advance(Duration::from_secs(101));
    assert_eq!(held(), [4, 4, 0]);
}

fn follow(source: &Server, files: &Files) -> Server {
    fs::write(files.path("login"), "ops:secret\n").unwrap();
    files.start(&[
        "-t",
        "3",
        "--warm-from",
        &source.address().to_string(),
        "--warm-login",
        &files.path("login"),
    ])
}

#[test]
fn a_fill_copies_and_follows_each_tenant() {
    let (files, others) = (Files::new(TENANTS), Files::new(RENUMBERED));
    let source = files.start(&["-t", "2"]);
    fill_all(&source);
    let follower = follow(&source, &others);
    fill(&mut log_in(&follower, "blog"), "blog");
    let await_held = |held| eventually(PATIENCE, || held_by_all(&follower) == held);
    await_held([4; 4]);

    let mut shop = log_in(&source, "shop");
    assert_eq!(shop.line("flush_all"), "OK");
    shop.set(&key(300), value("shop", 300));
    assert_eq!(log_in(&source, "batch").line(&format!("delete_prefix {}", &key(0)[..246])), "OK");
    await_held([4, 1, 2, 4]);

    // Its copies would never change again.
    files.write("admins = [\"ops\"]\ntenants.shop.users = [\"shop\"]");
    source.signal(Signal::SIGHUP);
    fill(&mut shop, "shop");
    await_held([4, 4, 0, 4]);

    // The source's values are older than this flush.
    assert_eq!(log_in(&follower, "shop").line("flush_all"), "OK");
    fill(&mut shop, "shop");
    assert_eq!(log_in(&source, "other").line(&format!("delete {}", key(0))), "DELETED");
    await_held([3, 0, 0, 4]);
}

#[test]
fn more_deleted_prefixes_than_a_source_can_list_cost_only_their_own_tenant_its_copies() {
    let files = Files::new(RENUMBERED);
    let source = files.start(&["-t", "2"]);
    fill_all(&source);
    let follower = follow(&source, &files);
    eventually(PATIENCE, || held_by_all(&follower) == [4, 4, 4, 0]);
    follower.signal(Signal::SIGSTOP);
    let mut batch = log_in(&source, "batch");
    (0..1_100).for_each(|number| assert_eq!(batch.line(&format!("delete_prefix {number}:")), "OK"));
    follower.signal(Signal::SIGCONT);
    eventually(PATIENCE, || held_by_all(&follower) == [4, 4, 0, 0]);
    assert!(!follower.log().contains("dropping the copies"));
}

#[test]
fn a_source_without_tenants_fills_and_flushes_default_alone() {
    let files = Files::new(RENUMBERED);
    let source = Server::start(&["-t", "2", "-Y", &files.path("passwords")]);
    let mut client = log_in(&source, "other");
    fill(&mut client, "other");
    let follower = follow(&source, &files);
    fill(&mut log_in(&follower, "shop"), "shop");
    eventually(PATIENCE, || held_by_all(&follower) == [4, 4, 0, 0]);
    assert_eq!(client.line("flush_all"), "OK");
    eventually(PATIENCE, || held_by_all(&follower) == [0, 4, 0, 0]);
}

#[test]
fn a_follower_that_knows_no_tenants_is_refused() {
    let source = Files::new(TENANTS);
    let source = source.start(&["-t", "1"]);
    let mut admin = log_in(&source, "ops");
    assert!(admin.line("replicate start 1").starts_with("CLIENT_ERROR"));
    assert!(admin.line("replicate tenant 1").starts_with("CLIENT_ERROR"));
}
