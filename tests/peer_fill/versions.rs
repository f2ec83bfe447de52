//! Every release follows the sources that the samples have recorded. Each sample is a source's answers, end to end.

use std::fs;
use std::time::Duration;

use crate::sources::mock;
use crate::support::{Client, PATIENCE, Server, eventually};
use crate::{start_from, value};

/// The connection breaks before each greeting but the first.
fn follow(mut sample: &[u8], flags: &str) -> Server {
    let mut answers = Vec::new();
    while let Some(end) = memchr::memchr(b'\n', sample) {
        let block_len = match str::from_utf8(&sample[..end - 1]).unwrap().split(' ').collect::<Vec<_>>()[..] {
            ["FEED" | "VA", len, ..] => len.parse::<usize>().unwrap() + 2,
            ["OK", "2", _, _, ..] if !answers.is_empty() => {
                answers.push(Vec::new());
                0
            }
            _ => 0,
        };
        answers.push(sample.split_off(..end + 1 + block_len).unwrap().into());
    }
    start_from(mock(answers), &format!("--warm-max-lag 99 {flags}"))
}

#[track_caller]
fn assert_has_flags_and_ttl(client: &mut Client) {
    assert_eq!(client.line("mg plain f"), "HD f77");
    assert!((4900..=5000).contains(&client.line("mg plain t")[4..].parse::<u32>().unwrap()));
}

fn await_last_change(node: &Server) {
    eventually(PATIENCE, || node.log().contains("every change of its has come"));
}

/// The sample is what 0.2.0 answered to `replicate start 1` and to two `replicate next`, with changes in between.
#[test]
fn a_feed_of_version_1_is_followed() {
    let node = follow(include_bytes!("version-1.feed"), "");
    let mut client = node.client();
    eventually(PATIENCE, || client.stat("warm_changes") == 3 && client.stat("curr_items") == 2);
    eventually(PATIENCE, || client.get("changed") == Some("new".into()));
    assert_eq!(client.line("mg plain s"), "HD s5");
    assert_has_flags_and_ttl(&mut client);
}

/// The source has a `flush_all 1000` due. It sends its copy, deletes a key, and stops.
#[test]
fn a_feed_of_version_2_is_followed() {
    let node = follow(include_bytes!("version-2.feed"), "");
    let mut client = node.client();
    await_last_change(&node);
    assert_eq!(["plain", "gone"].map(|key| client.get(key)), [Some("value".into()), None]);
    assert_has_flags_and_ttl(&mut client);
    node.clock().advance(Duration::from_secs(1005));
    eventually(PATIENCE, || client.get("plain").is_none());
}

/// The sample has every kind of frame. After the copy, `shop` changes keys and deletes a prefix, and `batch` flushes,
/// stores a key and sends `flush_all 1000`. The follower then resumes on a new connection, and the source stops.
#[test]
fn a_feed_of_version_2_with_tenants_is_followed() {
    let directory = tempfile::tempdir().unwrap();
    let [users, tenants] = ["users", "tenants"].map(|name| directory.path().join(name).display().to_string());
    fs::write(&users, "other:secret\nann:secret\nbob:secret\n").unwrap();
    // They have other numbers than in the sample.
    fs::write(&tenants, "tenants.about = {}\ntenants.batch.users = ['bob']\ntenants.shop.users = ['ann']")
        .unwrap();
    let node = follow(include_bytes!("version-2-tenants.feed"), &format!("-Y {users} --tenants {tenants}"));
    let [mut default, mut shop, mut batch] = ["other", "ann", "bob"].map(|user| {
        let mut client = node.client();
        client.set("login", format!("{user} secret"));
        client
    });
    await_last_change(&node);
    assert_eq!(default.get("plain").unwrap(), b"default");
    assert_has_flags_and_ttl(&mut default);
    assert_eq!(
        ["plain", "changed", "large", "grown", "gone", "p:1"].map(|key| shop.get(key)),
        [Some("shop".into()), Some("new".into()), Some(value(7, 16_385)), Some(value(8, 16_385)), None, None]
    );
    assert_eq!(["plain", "later"].map(|key| batch.get(key)), [None, Some("batch".into())]);
    node.clock().advance(Duration::from_secs(1005));
    eventually(PATIENCE, || batch.get("later").is_none());
    assert!(default.get("plain").is_some() && shop.get("plain").is_some());
}
