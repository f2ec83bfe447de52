//! What one tenant's traffic may do to another's items, in memory, on flash and in compression.

use std::ops::Range;
use std::time::Duration;

use crate::support::records::RecordKind;
use crate::support::{Client, PATIENCE, eventually};
use crate::{Files, Host, TENANTS, log_in};

const RESERVED: &str = r#"
admins = ["ops"]
tenants.shop = { users = ["shop"], reserved_mb = 32 }
tenants.batch = { users = ["batch"] }
"#;

fn key(number: usize) -> String {
    format!("key:{number}")
}

/// It does not compress.
fn value(number: usize, len: usize) -> Vec<u8> {
    let mut value = vec![0; len];
    fastrand::Rng::with_seed(number as u64).fill(&mut value);
    value
}

fn fill(client: &mut Client, numbers: Range<usize>, value: impl Fn(usize) -> Vec<u8>) {
    client.set_all(numbers.map(|number| (key(number), value(number))));
}

fn count_held(client: &mut Client, numbers: Range<usize>, value: impl Fn(usize) -> Vec<u8>) -> usize {
    let keys: Vec<_> = numbers.map(key).collect();
    let found = keys.chunks(200).flat_map(|keys| client.get_many(keys));
    found.inspect(|(key, found)| assert!(*found == value(key[4..].parse().unwrap()), "{key}")).count()
}

#[test]
fn a_reservation_keeps_unread_items_while_another_tenant_writes_and_reads_a_gigabyte() {
    let host = Host::start(RESERVED, &["-t", "2", "-m", "64"]);
    let (mut shop, mut batch) = (log_in(&host, "shop"), log_in(&host, "batch"));
    let (own, other) = ((24 << 20) / 1_000, value(0, 50_000));
    fill(&mut shop, 0..own, |number| value(number, 1_000));
    for first in (0..20_000).step_by(200) {
        fill(&mut batch, first..first + 200, |_| other.clone());
        assert!(count_held(&mut batch, first..first + 200, |_| other.clone()) > 0);
    }
    assert_eq!(count_held(&mut shop, 0..own, |number| value(number, 1_000)), own);
    assert!(log_in(&host, "ops").stat("memory_used_bytes") <= 65 << 20);
}

#[test]
fn a_reload_changes_a_maximum_and_frees_a_removed_tenants_items() {
    let host = Host::start(TENANTS, &["-t", "2", "-m", "64"]);
    for user in ["shop", "batch"] {
        fill(&mut log_in(&host, user), 0..2_000, |number| value(number, 5_000));
    }
    host.edit("admins = [\"ops\"]\ntenants.shop = { users = [\"shop\"], max_mb = 4 }");
    let mut admin = log_in(&host, "ops");
    eventually(PATIENCE, || {
        host.clock().advance(Duration::from_millis(200));
        admin.stat("bytes") <= 4 << 20
    });
    let held = count_held(&mut log_in(&host, "shop"), 0..2_000, |number| value(number, 5_000));
    assert!((750..840).contains(&held), "{held}");
}

#[test]
fn a_flood_leaves_another_tenants_values_on_flash() {
    let files = Files::new(TENANTS);
    let server =
        files.start(&["-t", "2", "-m", "16", "-o", &format!("ext_path={}:64m", files.path("flash"))]);
    let (mut shop, mut batch) = (log_in(&server, "shop"), log_in(&server, "batch"));
    fill(&mut shop, 0..500, |number| value(number, 20_000));
    fill(&mut batch, 0..10_000, |_| vec![0; 20_000]);
    assert!(log_in(&server, "ops").stat("extstore_objects_evicted") > 5_000);
    assert_eq!(count_held(&mut shop, 0..500, |number| value(number, 20_000)), 500);
}

#[test]
fn beside_flash_a_maximum_bounds_stubs_and_lets_appends_end() {
    let files = Files::new("tenants.shop = { users = [\"shop\"], max_mb = 1 }");
    let flash = format!("ext_path={}:256m", files.path("flash"));
    let server = files.start(&["-t", "2", "-m", "64", "-I", "4m", "-o", &flash]);
    let mut shop = log_in(&server, "shop");
    shop.set_all((0..20_000).map(|number| (format!("{number:0>200}"), value(number, 1_000))));
    let items = shop.stat("curr_items");
    assert!((2_000..5_000).contains(&items), "{items}");
    shop.set("large", value(0, 2 << 20));
    shop.set("next", "v");
    assert!(["STORED", "NOT_STORED"].contains(&&*shop.store("append", "large", 0, "end")));
}

#[test]
fn each_tenant_has_dictionaries_of_its_own_which_its_flush_drops() {
    let host = Host::start(TENANTS, &["-t", "2", "-m", "16"]);
    let [mut shop, mut batch, mut admin] = ["shop", "batch", "ops"].map(|user| log_in(&host, user));
    let record = |number| RecordKind::Profile.value(number);
    let mut written = 0;
    let mut fill_until_compressed = |client: &mut Client| {
        eventually(PATIENCE, || {
            fill(client, written..written + 2_000, record);
            written += 2_000;
            client.stat("compressed_items") > 10_000
        });
    };
    fill_until_compressed(&mut shop);
    // Too few to learn from, and just like those that have been learnt.
    fill(&mut batch, 0..100, record);
    assert_eq!(count_held(&mut batch, 0..100, record), 100);
    fill(&mut shop, 1_000_000..1_020_000, record);
    assert_eq!(batch.stat("compressed_items"), 0);

    fill_until_compressed(&mut batch);
    let both = admin.stat("compression_overhead_bytes");
    assert_eq!(shop.line("flush_all"), "OK");
    eventually(PATIENCE, || {
        host.clock().advance(Duration::from_millis(200));
        admin.stat("compression_overhead_bytes") < both
    });
    assert!(count_held(&mut batch, 0..written, record) > 10_000);
}

#[test]
fn a_tenants_curve_shows_the_memory_that_its_own_reads_need() {
    let tenants = "tenants.shop = { users = [\"shop\"], max_mb = 4 }\ntenants.batch.users = [\"batch\"]";
    let host = Host::start(tenants, &["-t", "2", "-m", "64"]);
    let (mut shop, mut random) = (log_in(&host, "shop"), fastrand::Rng::with_seed(1));
    // Twice what it may hold, read evenly.
    for round in 0..1_000 {
        let keys: Vec<_> = (0..200).map(|_| key(random.usize(..8_000))).collect();
        let found = shop.get_many(&keys);
        let missed = keys.into_iter().filter(|key| !found.iter().any(|(hit, _)| hit == key));
        shop.set_all(missed.map(|key| (key, [0; 1_000])));
        if round % 100 == 1 {
            host.clock().advance(Duration::from_secs(1));
        }
    }
    let curve = shop.stats_of("mrc");
    for (mebibytes, expected) in [(2, 0.75), (4, 0.5), (16, 0.0)] {
        let ratio: f64 = curve.text(&format!("{mebibytes}:miss_ratio")).parse().unwrap();
        assert!((ratio - expected).abs() < 0.12, "{ratio} at {mebibytes} MiB");
    }
    assert_eq!(log_in(&host, "batch").stats_of("mrc").text("status"), "too_few_samples");
}
