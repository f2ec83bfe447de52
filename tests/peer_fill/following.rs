//! Following a shardcached's changes.

use crate::proxy::Proxy;
use crate::support::{Client, PATIENCE, Port, Server, Signal, eventually, in_parallel, program};
use crate::{await_current, await_state, count_held, fill, key, start, start_from, value};

/// What a client can see of a key, but for its CAS value and the seconds of its TTL.
fn look(client: &mut Client, key: &str) -> Option<(String, bool, Vec<u8>)> {
    let line = client.line(&format!("mg {key} v f t"));
    let words: Vec<_> = line.strip_prefix("VA ")?.split(' ').collect();
    Some((words[1].into(), words[2] == "t-1", client.read_block(words[0].parse().unwrap())))
}

#[test]
fn after_random_changes_during_the_copy_both_hold_the_same() {
    const KEYS: usize = 6000;
    let source = start("-t 3");
    fill(&mut source.client(), 0..KEYS, 500);
    let node = start_from(source.address(), "--warm-rate 3");
    let second_node = start_from(node.address(), "");
    in_parallel(2, |seed| {
        let (mut random, mut client, mut observer) =
            (fastrand::Rng::with_seed(seed as u64), source.client(), node.client());
        while observer.stats().text("warm_state") == "copying" {
            for _ in 0..50 {
                let (key, number) = (key(random.usize(..KEYS)), random.u32(..));
                let large = "v".repeat(20_000);
                client.line(&match random.u8(..8) {
                    0 => format!("set {key} {number} 0 {}\r\n{number}", number.to_string().len()),
                    1 => format!("set {key} 0 900 20000\r\n{large}"),
                    2 => format!("append {key} 0 0 1\r\n7"),
                    3 => format!("ma {key} N0 J5"),
                    4 => format!("touch {key} {}", random.choice([0, 900, -1]).unwrap()),
                    5 => format!("mg {key} T900"),
                    6 => format!("md {key} x"),
                    _ => format!("delete {key}"),
                });
            }
        }
    });
    let (mut client, mut source) = (node.client(), source.client());
    await_current(&mut client);
    let mut second = second_node.client();
    await_current(&mut second);
    for key in (0..KEYS).map(key) {
        let expected = look(&mut source, &key);
        assert!(look(&mut client, &key) == expected && look(&mut second, &key) == expected, "{key}");
    }
    assert!(client.stat("warm_changes") > 0);
    assert_eq!((client.stat("warm_restarts"), source.stat("followers")), (0, 1));
}

#[test]
fn flushes_and_deleted_prefixes_are_followed_also_for_what_clients_wrote() {
    let source = start("");
    let mut writer = source.client();
    fill(&mut writer, 0..1000, 10);
    let node = start_from(source.address(), "");
    let mut client = node.client();
    await_current(&mut client);
    client.set("key:10", "mine");
    assert_eq!(client.line("delete key:20"), "DELETED");
    assert_eq!(client.line("ms key:40 1 MA C0\r\n!"), "HD");
    assert_eq!(client.store("add", "key:30", 0, "refused"), "NOT_STORED");

    writer.set_all(["key:10", "key:20", "key:30"].map(|key| (key.into(), "theirs")));
    assert_eq!(writer.line("delete_prefix key:1"), "OK");
    await_current(&mut client);
    let found = ["key:10", "key:20", "key:30"].map(|key| client.get(key));
    assert_eq!(found, [None, None, Some("theirs".into())]);
    assert!(client.get("key:40").unwrap().ends_with(b"!"));
    assert_eq!(count_held(&mut client, 100..1000, 10), 800);

    assert_eq!(writer.line("flush_all"), "OK");
    writer.set("after", "v");
    await_current(&mut client);
    assert_eq!((client.get("after"), client.stat("curr_items")), (Some("v".into()), 1));
}

#[test]
fn a_change_that_is_too_large_here_removes_the_copy() {
    let source = start("");
    let mut writer = source.client();
    writer.set_all(["a", "b"].map(|key| (key.into(), "small")));
    let node = start_from(source.address(), "-I 2k");
    let mut client = node.client();
    await_current(&mut client);
    writer.set_all([("a".into(), value(1, 3000)), ("b".into(), value(1, 30_000))]);
    await_current(&mut client);
    assert_eq!(client.stat("curr_items"), 0);
}

#[test]
fn a_follower_that_falls_behind_costs_little_and_starts_over() {
    let source = start("-m 16");
    let (mut writer, proxy) = (source.client(), Proxy::start(source.address(), true));
    fill(&mut writer, 0..1000, 10);
    proxy.hold(false);
    let node = start_from(proxy.address, "");
    let mut client = node.client();
    await_current(&mut client);

    proxy.hold(true);
    let before = source.resident_bytes();
    let long = "k".repeat(200);
    writer.send((0..100_000).map(|number| format!("delete {long}{number} noreply\r\n")).collect::<String>());
    writer.send((0..500).map(|number| format!("delete {} noreply\r\n", key(number))).collect::<String>());
    assert_eq!(writer.line("mn"), "MN");
    assert!(source.peak_resident_bytes() < before + (12 << 20), "the keys alone have 20 MB");
    proxy.hold(false);
    await_current(&mut client);
    assert_eq!((count_held(&mut client, 0..500, 10), count_held(&mut client, 500..1000, 10)), (0, 500));
    assert_eq!(client.stat("warm_restarts"), 1);
    eventually(PATIENCE, || node.log().contains("fallen too far behind"));
}

#[test]
fn following_ends_when_it_is_told_to_or_the_source_goes() {
    let mut source = start("");
    let mut writer = source.client();
    writer.set("k", "copied");
    let nodes = [(); 2].map(|()| start_from(source.address(), ""));
    let [mut stopped, mut left] = nodes.each_ref().map(Server::client);
    await_current(&mut stopped);
    assert_eq!([stopped.line("warm_stop"), stopped.line("warm_stop")], ["OK", "NOT_FOUND"]);
    writer.set("k", "changed");
    await_current(&mut left);
    eventually(PATIENCE, || writer.stat("followers") == 1);
    source.stop(Signal::SIGKILL);
    await_state(&mut left, "source_gone");
    assert_eq!((stopped.get("k"), left.get("k")), (Some("copied".into()), Some("changed".into())));
    assert_eq!(stopped.stats().text("warm_state"), "stopped");
}

#[test]
fn a_follower_goes_on_with_the_successor_of_its_source() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("handover").display().to_string();
    let mut source = start(&format!("--handover {socket}"));
    let mut writer = source.client();
    fill(&mut writer, 0..1000, 10);
    let node = start_from(source.address(), "");
    let mut client = node.client();
    await_current(&mut client);
    let mut command = std::process::Command::new(program());
    command.args(["-l", &source.address().to_string(), "--handover", &socket]);
    let _successor = Server::spawn_exactly(&mut command, Port::reserve());
    assert!(source.wait().success());
    assert_eq!(writer.line("delete key:0"), "DELETED");
    await_current(&mut client);
    assert_eq!(count_held(&mut client, 0..1000, 10), 999);
}

#[test]
fn a_source_takes_four_followers() {
    let source = start("");
    let mut followers = [(); 5].map(|()| source.client());
    let answers = followers.each_mut().map(|follower| follower.line("replicate start 1"));
    assert_eq!(answers, ["OK 1", "OK 1", "OK 1", "OK 1", "SERVER_ERROR too many followers"]);
    assert_eq!(followers[4].line("replicate next 0"), "RESET the source knows no such follower");
    assert!(followers[4].line("replicate start 900").starts_with("OK 2 "));
    assert_eq!(followers[4].line("replicate next"), "CLIENT_ERROR bad command line format");
}

#[test]
fn a_flush_or_too_many_writes_end_the_fill_while_the_source_is_idle() {
    let deletes = (0..40_000).map(|number| format!("delete {} noreply\r\n", key(number))).collect();
    for requests in ["flush_all noreply\r\n".to_owned(), deletes] {
        let source = start("");
        let node = start_from(source.address(), "-m 2");
        let mut client = node.client();
        await_current(&mut client);
        client.send(requests);
        await_state(&mut client, "stopped");
        eventually(PATIENCE, || source.client().stat("followers") == 0);
    }
}

#[test]
fn many_deleted_prefixes_here_leave_the_rest_followed() {
    let source = start("");
    let node = start_from(source.address(), "");
    let mut client = node.client();
    await_current(&mut client);
    client.send((0..5000).map(|number| format!("delete_prefix {number}:\r\n")).collect::<String>());
    (0..5000).for_each(|_| assert_eq!(client.read_line(), "OK"));
    source.client().set_all(["k", "4999:k"].map(|key| (key.into(), "v")));
    await_current(&mut client);
    assert_eq!((client.get("k"), client.get("4999:k")), (Some("v".into()), None));
}

#[test]
fn a_key_that_is_set_after_its_prefix_was_deleted_arrives() {
    let source = start("");
    let node = start_from(source.address(), "");
    let (mut client, mut writer) = (node.client(), source.client());
    await_current(&mut client);
    for number in 0..1000 {
        assert_eq!(writer.line(&format!("delete_prefix {number}:")), "OK");
        writer.set(&format!("{number}:k"), "v");
    }
    await_current(&mut client);
    assert_eq!(client.stat("curr_items"), 1000);
}

#[test]
fn too_many_writes_here_leave_no_old_copy_while_the_source_is_in_use() {
    let source = start("");
    let node = start_from(source.address(), "-m 2");
    let (mut client, mut writer) = (node.client(), source.client());
    await_current(&mut client);
    writer.set("k", "old");
    await_current(&mut client);
    client.send((0..40_000).map(|number| format!("delete {} noreply\r\n", key(number))).collect::<String>());
    await_state(&mut client, "failed");
    writer.set("k", "new");
    eventually(PATIENCE, || client.get("k") != Some("old".into()));
}
