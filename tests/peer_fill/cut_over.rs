//! Clients move to the follower, and the source stops or is left behind.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::time::Duration;

use shardcached::base::following::MARK;

use crate::support::{PATIENCE, Signal, drivers, eventually};
use crate::{Site, await_current, await_state, count_held, fill, key, start, start_from};

#[test]
fn every_delete_that_a_stopping_source_has_answered_reaches_its_follower() {
    const KEYS: usize = 50_000;
    for driver in drivers() {
        let mut source = start(&format!("--io {driver}"));
        fill(&mut source.client(), 0..KEYS, 10);
        let node = start_from(source.address(), "");
        let mut client = node.client();
        await_current(&mut client);
        let socket = TcpStream::connect(source.address()).unwrap();
        let mut replies = BufReader::new(&socket).lines();
        let is_answered = |&number: &usize| {
            if number == 100 {
                source.signal(Signal::SIGTERM);
            }
            (&socket).write_all(format!("delete {}\r\n", key(number)).as_bytes()).is_ok()
                && replies.next().is_some_and(|reply| reply.is_ok())
        };
        let deleted = (0..KEYS).take_while(is_answered).count();
        assert!(source.wait().success());
        assert_eq!(count_held(&mut client, 0..deleted, 10), 0);
        assert_eq!(count_held(&mut client, deleted + 1..KEYS, 10), KEYS.saturating_sub(deleted + 1));
        await_state(&mut client, "source_gone");
        eventually(PATIENCE, || node.log().contains("every change of its has come"));
    }
}

#[test]
fn a_source_that_restarts_with_its_saved_cache_is_followed_on() {
    let site = Site::new();
    let (mut source, _node, mut client) = site.start_followed("-e cache", 100);
    assert!(source.stop(Signal::SIGTERM).success());
    let _source = site.start("-e cache");
    assert_eq!(site.client().line("delete key:0"), "DELETED");
    await_current(&mut client);
    assert_eq!((count_held(&mut client, 0..100, 10), client.stat("warm_restarts")), (99, 0));
}

#[test]
fn a_live_source_wins_over_a_saved_cache_and_an_absent_one_does_not() {
    let (mut source, site) = (start(""), Site::new());
    let (mut writer, flags) = (source.client(), format!("-e cache --warm-from {}", source.address()));
    fill(&mut writer, 0..10, 10);
    let mut node = site.start(&flags);
    await_current(&mut site.client());
    assert!(node.stop(Signal::SIGTERM).success());
    assert_eq!(writer.line("delete key:0"), "DELETED");

    let (mut node, mut client) = (site.start(&flags), site.client());
    assert_eq!(client.get("key:0"), None);
    await_current(&mut client);
    assert_eq!(count_held(&mut client, 0..10, 10), 9);
    assert!(node.stop(Signal::SIGTERM).success());

    source.stop(Signal::SIGKILL);
    let (_node, mut client) = (site.start(&flags), site.client());
    await_state(&mut client, "source_gone");
    assert_eq!(count_held(&mut client, 0..10, 10), 9);
}

#[test]
fn a_restart_after_the_cut_over_brings_no_deleted_key_back() {
    for (saves, stops_fill) in [(false, false), (false, true), (true, false), (true, true)] {
        let (source, site) = (start(""), Site::new());
        let flags = format!("--warm-from {} {}", source.address(), if saves { "-e cache" } else { "" });
        let mut old = source.client();
        fill(&mut old, 0..10, 10);
        let (mut node, mut client) = (site.start(&flags), site.client());
        await_current(&mut client);
        if stops_fill {
            assert_eq!(client.line("warm_stop"), "OK");
        }
        assert_eq!(client.line("delete key:0"), "DELETED");
        eventually(PATIENCE, || old.get(MARK).is_some());
        assert!(node.stop(Signal::SIGTERM).success());

        let (node, mut client) = (site.start(&flags), site.client());
        await_state(&mut client, if saves { "off" } else { "failed" });
        assert_eq!(count_held(&mut client, 0..10, 10), if saves { 9 } else { 0 });
        eventually(PATIENCE, || node.log().contains(if saves { "has no effect" } else { "delete its key" }));

        assert_eq!(old.line(&format!("delete {MARK}")), "DELETED");
        await_state(&mut start_from(source.address(), "").client(), "following");
    }
}

#[test]
fn a_cache_that_was_saved_after_the_cut_over_stays_when_the_mark_is_lost_or_the_source_is_silent() {
    for (request, is_silent) in [("warm_stop", false), ("delete own", false), ("delete own", true)] {
        let (source, site) = (start(""), Site::new());
        let (mut old, flags) = (source.client(), format!("-e cache --warm-from {}", source.address()));
        fill(&mut old, 0..10, 10);
        let mut node = site.start(&flags);
        await_current(&mut site.client());
        site.client().line(request);
        eventually(PATIENCE, || old.get(MARK).is_some());
        assert!(node.stop(Signal::SIGTERM).success());
        assert_eq!(old.line("flush_all"), "OK");
        is_silent.then(|| source.signal(Signal::SIGSTOP));
        let (_node, mut client) = (site.start(&flags), site.client());
        assert_eq!((client.stats().text("warm_state"), count_held(&mut client, 0..10, 10)), ("off", 10));
    }
}

#[test]
fn only_a_cut_over_leaves_a_mark_that_never_expires() {
    let source = start("");
    let node = start_from(source.address(), "");
    let (mut client, mut old) = (node.client(), source.client());
    await_current(&mut client);
    client.set("stray", "v");
    eventually(PATIENCE, || old.get(MARK).is_some());
    assert!((1..=600).contains(&old.line(&format!("mg {MARK} t"))[4..].parse::<i32>().unwrap()));
    assert_eq!([client.line("warm_stop"), old.line(&format!("mg {MARK} t"))], ["OK", "HD t-1"]);
}

#[test]
fn a_delayed_flush_of_the_source_still_happens_after_the_fill_or_the_source_has_ended() {
    for stops_fill in [true, false] {
        let mut source = start("");
        fill(&mut source.client(), 0..10, 10);
        assert_eq!(source.client().line("flush_all 1000"), "OK");
        let node = start_from(source.address(), "");
        let mut client = node.client();
        await_current(&mut client);
        if stops_fill {
            assert_eq!(client.line("warm_stop"), "OK");
        } else {
            source.stop(Signal::SIGKILL);
            await_state(&mut client, "source_gone");
        }
        assert_eq!(count_held(&mut client, 0..10, 10), 10);
        node.clock().advance(Duration::from_secs(1005));
        eventually(PATIENCE, || count_held(&mut client, 0..10, 10) == 0);
    }
}
