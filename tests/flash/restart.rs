//! The items on flash outlive their server, and nothing old ever comes back.

use std::fs;
use std::path::Path;

use crate::support::{PATIENCE, Server, Signal, eventually, in_parallel};
use crate::{Home, count_held, fill, key, move_to_disk, value};

const FLAGS: &str = "-e cache -o ext_path=flash:64m";

fn stop(mut server: Server) {
    assert!(server.stop(Signal::SIGTERM).success(), "{}", server.log());
}

/// With 300 values on flash, and one small item.
fn saved_home() -> Home {
    let home = Home::new();
    let server = home.start(&format!("-t 2 {FLAGS}"));
    fill(&mut server.client(), 0..300, 3000);
    move_to_disk(&mut server.client(), 300);
    server.client().set("small", "x");
    stop(server);
    home
}

#[test]
fn all_items_survive_without_being_copied_under_any_size() {
    let home = Home::new();
    let mut server = home.start(&format!("-t 2 -m 16 {FLAGS}"));
    fill(&mut server.client(), 0..8000, 5000);
    let facts = server.client().line("mg key:0 c f s");
    for flags in ["-t 2 -m 16", "-t 3 -m 8 -I 2m", "-t 1 -m 64"] {
        let on_flash = server.client().stat("extstore_objects_used");
        stop(server);
        assert!(fs::metadata(home.path("cache")).unwrap().len() < 17 << 20);
        server = home.start(&format!("{flags} {FLAGS}"));
        let mut client = server.client();
        assert!(client.stat("extstore_objects_used") >= on_flash, "{flags}");
        assert_eq!(
            (count_held(&mut client, 0..8000, 5000), client.line("mg key:0 c f s")),
            (8000, facts.clone())
        );
    }
    let mut client = server.client();
    fill(&mut client, 8000..44_000, 5000);
    assert!(count_held(&mut client, 0..4000, 5000) < 1000, "their extents are reclaimed like any other");
    assert_eq!(count_held(&mut client, 28_000..44_000, 5000), 16_000);
}

#[test]
fn after_a_crash_nothing_comes_back() {
    let home = saved_home();
    home.start(FLAGS).stop(Signal::SIGKILL);
    let server = home.start(FLAGS);
    assert_eq!((server.client().stat("curr_items"), server.client().stat("extstore_pages_used")), (0, 0));
}

#[test]
fn a_flash_file_that_does_not_belong_to_the_saved_cache_is_not_believed() {
    let other = saved_home();
    type Change<'a> = &'a (dyn Fn(&Home) + Sync);
    let changes: [(Change, &str); 5] = [
        (&|home| _ = fs::copy(other.path("flash"), home.path("flash")).unwrap(), FLAGS),
        (&|home| fs::remove_file(home.path("flash")).unwrap(), FLAGS),
        (&|home| stop(home.start("-o ext_path=flash:64m")), FLAGS),
        (&|_| {}, "-e cache -o ext_path=flash:32m"),
        (&|_| {}, "-e cache"),
    ];
    in_parallel(changes.len(), |number| {
        let (home, (change, flags)) = (saved_home(), changes[number]);
        change(&home);
        let server = home.start(flags);
        let mut client = server.client();
        assert_eq!((client.stat("curr_items"), client.get("small")), (1, Some(b"x".into())), "case {number}");
        assert!(server.log().contains("on flash are lost"), "{}", server.log());
    });
}

#[test]
fn a_successor_takes_over_the_items_on_flash() {
    let home = Home::new();
    let flags = "--handover socket -o ext_path=flash:64m";
    let mut old = home.start(&format!("-t 2 -m 16 {flags}"));
    let mut client = old.client();
    fill(&mut client, 0..8000, 5000);
    let mut command = home.command(&format!("-t 3 -m 8 {flags} -l 127.0.0.1 -p {}", old.address().port()));
    let new = Server::spawn_exactly(&mut command, crate::support::Port::reserve());
    eventually(PATIENCE, || {
        assert_eq!(count_held(&mut client, 0..8000, 5000), 8000);
        !old.is_running()
    });
    assert!(old.wait().success());
    fill(&mut client, 8000..10_000, 5000);
    assert_eq!((count_held(&mut client, 0..10_000, 5000), client.stat("pid")), (10_000, new.pid().into()));
    assert!(home.refusal("-o ext_path=flash:64m").contains("another server is using it"));
}

#[test]
fn a_client_that_has_stopped_in_a_reply_from_flash_is_handed_over() {
    let home = Home::new();
    let flags = "-t 2 -m 16 --handover socket -o ext_path=flash:64m";
    let mut old = home.start(flags);
    fill(&mut old.client(), 0..80, 500_000);
    let mut reader = old.client();
    socket2::SockRef::from(reader.stream()).set_recv_buffer_size(64 << 10).unwrap();
    reader.send(format!("get {}\r\n", (0..14).map(key).collect::<Vec<_>>().join(" ")));
    eventually(PATIENCE, || {
        old.client().lines("stats conns").iter().any(|line| line.ends_with("conn_mwrite"))
    });
    let mut command = home.command(&format!("{flags} -l 127.0.0.1 -p {}", old.address().port()));
    let _new = Server::spawn_exactly(&mut command, crate::support::Port::reserve());
    assert!(old.wait().success());
    assert!(reader.read_values().into_iter().eq((0..14).map(|id| (key(id), value(id, 500_000)))));
}

#[test]
fn the_items_on_flash_stay_when_files_are_enlarged_or_added() {
    let home = Home::new();
    let flags = |files: &str| {
        format!("-t 2 -m 8 -e cache --handover socket -o ext_path={}", files.replace(' ', ",ext_path="))
    };
    let mut server = home.start(&flags("a:32m"));
    let (mut client, port, mut count) = (server.client(), server.address().port(), 4000);
    fill(&mut client, 0..count, 5000);
    for files in ["a:64m", "b:32m a:64m", "b:48m a:96m"] {
        let mut command = home.command(&format!("{} -l 127.0.0.1 -p {port}", flags(files)));
        let new = Server::spawn_exactly(&mut command, crate::support::Port::reserve());
        assert!(std::mem::replace(&mut server, new).wait().success());
        fill(&mut client, count..count + 4000, 5000);
        count += 4000;
        assert_eq!(count_held(&mut client, 0..count, 5000), count, "{files}");
    }
    stop(server);
    let server = home.start(&flags("a:128m c:32m b:48m"));
    assert_eq!(count_held(&mut server.client(), 0..count, 5000), count);
}

/// Each sample is the start of a flash file, whose rest was zeros, and the cache that was saved with it. The second
/// file had been enlarged from 4 MiB.
#[test]
fn the_samples_of_saved_cache_version_2_and_of_both_versions_of_the_flash_file_open() {
    let samples = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/flash");
    for (file, cache, mib) in
        [("flash-file-v1", "saved-cache-v2", 4), ("flash-file-v2", "saved-cache-v2-enlarged", 8)]
    {
        let (home, mut flash) = (Home::new(), fs::read(samples.join(file)).unwrap());
        flash.resize(mib << 20, 0);
        fs::write(home.path("flash"), flash).unwrap();
        fs::copy(samples.join(cache), home.path("cache")).unwrap();
        let server =
            home.start(&format!("-t 2 -e cache --max-saved-age 4294967295 -o ext_path=flash:{mib}m"));
        let mut client = server.client();
        assert_eq!((client.stat("curr_items"), client.stat("extstore_objects_used")), (3, 2), "{file}");
        assert_eq!(client.line("mg long c f t"), "HD c77 f7 t-1");
        let values = ["small", "short", "long"].map(|key| client.get(key).unwrap());
        assert_eq!(values, [b"x".into(), b"ab".repeat(300), b"cde".repeat(2000)]);
    }
}
