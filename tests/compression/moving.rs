//! A compressed cache in a real process: through a restart, a handover and a fill, and beside flash.

use std::ops::Range;
use std::process::Command;
use std::time::Duration;
use std::{fs, mem, thread};

use tempfile::TempDir;

use crate::key;
use crate::support::records::RecordKind::{self, *};
use crate::support::{Client, PATIENCE, Port, Server, Signal, eventually, program};

const LIMIT_MIB: u64 = 32;
const WRITTEN: usize = 360_000;

/// What is written changes when the cache has long been full, and before the first values have left.
fn kind(number: usize) -> RecordKind {
    if number.is_multiple_of(100) {
        Page
    } else if number < 220_000 {
        Profile
    } else {
        Order
    }
}

struct Site {
    directory: TempDir,
    port: Port,
}

impl Site {
    fn new() -> Self {
        Self { directory: tempfile::tempdir().unwrap(), port: Port::reserve() }
    }

    fn start(&self, flags: &str) -> Server {
        let mut command = Command::new(program());
        command
            .current_dir(&self.directory)
            .args(format!("-t 2 -m {LIMIT_MIB} -l {} {flags}", self.port.address()).split_whitespace());
        let server = Server::spawn_exactly(&mut command, Port::reserve());
        eventually(PATIENCE, || server.log().contains("listening on"));
        server
    }

    fn client(&self) -> Client {
        Client::connect(self.port.address())
    }

    /// Writes no faster than the values are compressed, and returns how many are held.
    fn fill(&self) -> u64 {
        let mut client = self.client();
        let mut last = None;
        let plain_bytes = |client: &mut Client| {
            let stats = client.stats();
            stats.number("bytes") + stats.number("compression_saved_bytes")
        };
        // On a busy machine the writes outrun the training of dictionaries, and go on until that has caught up.
        for written in (0..4 * WRITTEN).step_by(1_000) {
            let first = written % WRITTEN;
            if first == 0 && plain_bytes(&mut client) > (3 * LIMIT_MIB / 2) << 20 {
                break;
            }
            client.set_all((first..first + 1_000).map(|number| (key(number), kind(number).value(number))));
            // A cache that is still short of memory after this has nothing left to compress.
            for _ in 0..20 {
                let stats = client.stats();
                if stats.number("memory_used_bytes") < (LIMIT_MIB - 1) << 20
                    || last.replace(stats.number("compressions")) == last
                {
                    break;
                }
                thread::sleep(Duration::from_millis(10));
            }
        }
        let stats = client.stats();
        assert!(
            stats.number("bytes") + stats.number("compression_saved_bytes") > (3 * LIMIT_MIB / 2) << 20,
            "{:?}",
            stats.0
        );
        assert!(stats.number("evictions") + stats.number("store_no_memory") > 0, "it is not full");
        // Dictionaries that are still being trained take their memory from the items.
        let mut held = stats.number("curr_items");
        eventually(PATIENCE, || {
            thread::sleep(Duration::from_millis(300));
            let now = client.stat("curr_items");
            mem::replace(&mut held, now) == now
        });
        held
    }

    /// A wrong value fails the test.
    fn count_held(&self, numbers: Range<usize>) -> u64 {
        let (mut client, keys) = (self.client(), numbers.map(key).collect::<Vec<_>>());
        let check = |(key, found): &(String, Vec<u8>)| {
            let number = key[4..].parse().unwrap();
            assert!(*found == kind(number).value(number), "{key} has a wrong value");
        };
        keys.chunks(500).flat_map(|keys| client.get_many(keys)).inspect(check).count() as u64
    }

    #[track_caller]
    fn assert_has_kept(&self, before: u64) {
        let held = self.count_held(0..WRITTEN);
        println!("{held} of {before}");
        assert!(held >= before * 99 / 100, "{held} of {before}");
        assert!(self.client().stat("memory_used_bytes") <= (LIMIT_MIB << 20) * 33 / 32);
    }
}

#[test]
fn a_restart_keeps_the_items_through_a_file_no_larger_than_the_limit() {
    for flags in ["-e cache", "-e cache -M"] {
        let site = Site::new();
        let (mut server, before) = (site.start(flags), site.fill());
        assert!(server.stop(Signal::SIGTERM).success());
        assert!(fs::metadata(site.directory.path().join("cache")).unwrap().len() <= LIMIT_MIB << 20);
        let mut server = site.start(flags);
        site.assert_has_kept(before);

        assert!(server.stop(Signal::SIGTERM).success());
        let _server = site.start(&format!("{flags} --no-compression"));
        assert!((before / 4..before * 2 / 3).contains(&site.count_held(0..WRITTEN)), "{flags}");
    }
}

#[test]
fn without_evictions_a_load_that_cannot_compress_stays_near_the_limit() {
    let site = Site::new();
    let (mut server, before) = (site.start("-e cache -M"), site.fill());
    assert!(server.stop(Signal::SIGTERM).success());
    let path = |name| site.directory.path().join(name);
    fs::copy(path("cache"), path("copy")).unwrap();
    for (flags, least) in
        [("-e cache -t 33", before / 4), ("-e copy -o ext_path=flash:128m,ext_item_size=100", before)]
    {
        let mut server = site.start(&format!("-M {flags}"));
        let stats = site.client().stats();
        assert!(stats.number("memory_used_bytes") <= (LIMIT_MIB << 20) * 9 / 8, "{flags}: {stats:?}");
        assert!(stats.number("curr_items") >= least, "{flags}: {stats:?}");
        server.stop(Signal::SIGKILL);
    }
}

#[test]
fn a_damaged_block_of_compressed_items_gives_misses_and_a_log_line() {
    let site = Site::new();
    let (mut server, before) = (site.start("-e cache"), site.fill());
    assert!(server.stop(Signal::SIGTERM).success());
    let path = site.directory.path().join("cache");
    let mut bytes = fs::read(&path).unwrap();
    *bytes.iter_mut().nth_back(1_000).unwrap() ^= 1;
    fs::write(&path, bytes).unwrap();
    let server = site.start("-e cache");
    assert!(server.log().contains("is damaged"), "{}", server.log());
    assert!((before - 5_000..before).contains(&site.count_held(0..WRITTEN)));
}

#[test]
fn a_handover_keeps_the_items() {
    let site = Site::new();
    let (mut old, before) = (site.start("--handover socket"), site.fill());
    let new = site.start("--handover socket");
    assert!(old.wait().success());
    eventually(PATIENCE, || new.log().contains("took over"));
    site.assert_has_kept(before);
}

#[test]
fn a_fill_copies_the_items() {
    let (source, site) = (Site::new(), Site::new());
    let _source = source.start("");
    source.fill();
    let stale = key(WRITTEN - 100_001);
    assert_eq!(source.client().line(&format!("md {stale} I")), "HD");
    let _follower = site.start(&format!("--warm-from {}", source.port.address()));
    let mut client = site.client();
    eventually(PATIENCE, || client.stats().text("warm_state") == "following");
    assert_eq!(source.client().stat("get_hits"), 0);
    assert_eq!(client.line(&format!("mg {stale}")), "HD X W");
    site.assert_has_kept(source.client().stat("curr_items"));
}

#[test]
fn beside_flash_small_values_are_compressed_and_large_ones_move() {
    let site = Site::new();
    let _server = site.start("-o ext_path=flash:64m");
    let mut client = site.client();
    client.set_all((0..260_000).map(|number| (key(number), kind(number).value(number))));
    eventually(PATIENCE, || client.stat("compressed_items") > 5_000);
    let stats = client.stats();
    assert!(stats.number("extstore_objects_used") > 0);
    assert!(site.count_held(0..260_000) >= client.stat("curr_items"));
}
