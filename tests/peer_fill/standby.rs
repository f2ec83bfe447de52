//! A follower that stays: stalls, lost connections, crashes and upgrades on either side.

use shardcached::base::following::MARK;

use crate::proxy::{AS_MEMCACHED, AS_VERSION_1, Proxy};
use crate::support::{PATIENCE, Port, Server, Signal, eventually};
use crate::{Site, await_current, await_state, count_held, fill, key, readiness, start, start_from};

#[test]
fn copies_are_hidden_while_the_source_is_silent_and_served_once_it_is_dead() {
    let (mut source, metrics) = (start(""), Port::reserve());
    fill(&mut source.client(), 0..100, 10);
    let node = start_from(source.address(), &format!("--warm-max-lag 1 --metrics 127.0.0.1:{metrics}"));
    let mut client = node.client();
    await_current(&mut client);
    source.signal(Signal::SIGSTOP);
    eventually(PATIENCE, || client.stat("warm_hidden") == 1);
    assert_eq!((count_held(&mut client, 0..100, 10), readiness(&metrics)), (0, "503".into()));
    assert_eq!(client.line("touch key:1 0"), "NOT_FOUND");
    assert_eq!(client.store("append", &key(0), 0, "!"), "NOT_STORED");
    client.set("own", "v");
    assert_eq!(client.get("own").unwrap(), b"v");

    source.stop(Signal::SIGKILL);
    await_state(&mut client, "source_gone");
    assert_eq!((count_held(&mut client, 0..100, 10), readiness(&metrics)), (99, "200".into()));
}

#[test]
fn a_follower_that_loses_its_connection_resumes() {
    let source = start("");
    let (mut writer, proxy) = (source.client(), Proxy::start(source.address(), true));
    fill(&mut writer, 0..1000, 10);
    proxy.hold(false);
    let node = start_from(proxy.address, "");
    let mut client = node.client();
    for number in 0..10 {
        await_current(&mut client);
        proxy.cut();
        assert_eq!(writer.line(&format!("delete {}", key(number))), "DELETED");
    }
    await_current(&mut client);
    assert_eq!(["curr_items", "warm_items", "warm_restarts"].map(|name| client.stat(name)), [990, 1000, 0]);
}

#[test]
fn a_follower_that_is_upgraded_goes_on_with_its_copies() {
    let (source, site) = (start(""), Site::new());
    let mut writer = source.client();
    fill(&mut writer, 0..1000, 10);
    let flags = format!("--handover handover --warm-from {}", source.address());
    let (mut old, mut client) = (site.start(&flags), site.client());
    await_current(&mut client);
    client.set("own", "v");
    let _new = site.start(&flags);
    assert!(old.wait().success());
    assert_eq!(writer.line("delete key:0"), "DELETED");
    await_current(&mut client);
    assert_eq!((count_held(&mut client, 0..1000, 10), client.get("own")), (999, Some("v".into())));
    assert_eq!(["warm_items", "warm_restarts"].map(|name| client.stat(name)), [0, 0]);
}

#[test]
fn a_source_that_restarts_empty_does_not_wipe_its_standby_and_can_fill_from_it() {
    let site = Site::new();
    let mut source = site.start("");
    fill(&mut site.client(), 0..1000, 10);
    let node = start_from(site.address(), "");
    let mut client = node.client();
    for (deleted, flags) in [String::new(), format!("--warm-from {}", node.address())].iter().enumerate() {
        await_current(&mut client);
        source.stop(Signal::SIGKILL);
        await_state(&mut client, "source_gone");
        // It must also hear of what happens before it is back.
        node.signal(Signal::SIGSTOP);
        source = site.start(flags);
        assert_eq!(site.client().line(&format!("delete {}", key(deleted))), "NOT_FOUND");
        node.signal(Signal::SIGCONT);
        await_current(&mut client);
        assert_eq!(count_held(&mut client, 0..1000, 10), 999 - deleted);
    }
    let mut writer = site.client();
    await_current(&mut writer);
    writer.set("k", "v");
    await_current(&mut client);
    await_current(&mut writer);
    assert_eq!(count_held(&mut writer, 0..1000, 10), 998);
    assert!([writer.get("k"), client.get("k")].iter().all(Option::is_some), "a change does not come back");
}

#[test]
fn a_standby_that_has_missed_a_whole_run_of_its_source_starts_over_and_is_followed_again() {
    // In the second case it has never reached its source, and its items come from clients.
    for has_followed in [true, false] {
        let site = Site::new();
        let (mut source, proxy) = (site.start(""), Proxy::start(site.address(), true));
        let node = start_from(proxy.address, "");
        let (mut client, flags) = (node.client(), format!("--warm-from {}", node.address()));
        if has_followed {
            proxy.hold(false);
            site.client().set("k", "old");
            await_current(&mut client);
            proxy.hold(true);
        } else {
            client.set("k", "old");
        }
        source.stop(Signal::SIGKILL);
        source = site.start(&flags);
        eventually(PATIENCE, || site.client().get("k").is_some());
        site.client().set("k", "new");
        eventually(PATIENCE, || client.get(MARK).is_some());
        source.stop(Signal::SIGKILL);

        let (_source, mut writer) = (site.start(&flags), site.client());
        await_state(&mut writer, "failed");
        writer.set("own", "v");
        proxy.cut();
        proxy.hold(false);
        await_current(&mut writer);
        await_current(&mut client);
        for client in [&mut writer, &mut client] {
            assert_eq!(["k", "own"].map(|key| client.get(key)), [None, Some("v".into())], "{has_followed}");
        }
    }
}

#[test]
fn a_standby_that_clients_have_moved_to_keeps_its_items_when_the_old_source_returns() {
    let site = Site::new();
    let (mut source, _node, mut client) = site.start_followed("-e cache", 100);
    assert!(source.stop(Signal::SIGTERM).success());
    await_state(&mut client, "source_gone");
    client.set("own", "v");
    let _source = site.start("-e cache");
    assert_eq!(site.client().line("flush_all"), "OK");
    await_state(&mut client, "stopped");
    assert_eq!(client.stat("curr_items"), 101);
}

#[test]
fn a_node_whose_source_dies_in_the_middle_of_the_copy_is_not_ready() {
    let (mut source, metrics) = (start(""), Port::reserve());
    fill(&mut source.client(), 0..10_000, 3000);
    let node = start_from(source.address(), &format!("--warm-rate 1 --metrics 127.0.0.1:{metrics}"));
    let mut client = node.client();
    eventually(PATIENCE, || client.stat("curr_items") > 0);
    source.stop(Signal::SIGKILL);
    eventually(PATIENCE, || node.log().contains("nothing listens there"));
    await_state(&mut client, "failed");
    assert!(readiness(&metrics) == "503" && count_held(&mut client, 0..10_000, 3000) > 0);
}

#[test]
fn a_node_that_starts_over_is_not_ready_until_it_has_the_items_again() {
    let (site, metrics) = (Site::new(), Port::reserve());
    let mut source = site.start("--handover handover");
    let node = start_from(site.address(), &format!("--warm-rate 1 --metrics 127.0.0.1:{metrics}"));
    let mut client = node.client();
    await_current(&mut client);
    fill(&mut site.client(), 0..10_000, 4000);
    let _successor = site.start("--handover handover");
    assert!(source.wait().success());
    eventually(PATIENCE, || client.stat("warm_restarts") > 0 && readiness(&metrics) == "503");
}

#[test]
fn two_servers_that_follow_each_other_recover_when_both_have_hidden_their_copies() {
    let sites = [Site::new(), Site::new()];
    let _first = sites[0].start(&format!("--warm-max-lag 1 --warm-from {}", sites[1].address()));
    let mut client = sites[0].client();
    await_state(&mut client, "source_gone");
    let second = sites[1].start(&format!("--warm-max-lag 1 --warm-from {}", sites[0].address()));
    sites.iter().for_each(|site| await_current(&mut site.client()));
    second.signal(Signal::SIGSTOP);
    eventually(PATIENCE, || client.stat("warm_hidden") == 1);
    second.signal(Signal::SIGCONT);
    sites.iter().for_each(|site| await_current(&mut site.client()));
}

#[test]
fn a_source_that_restarts_under_many_writes_does_not_wipe_its_standby() {
    let site = Site::new();
    let (mut source, node, mut client) = site.start_followed("-m 1024", 1000);
    source.stop(Signal::SIGKILL);
    await_state(&mut client, "source_gone");
    node.signal(Signal::SIGSTOP);
    let _source = site.start("-m 1024");
    // Their keys have 4 MB.
    site.client().set_all((0..20_000).map(|number| (format!("{number:0200}"), "v")));
    node.signal(Signal::SIGCONT);
    await_current(&mut client);
    assert_eq!(["curr_items", "warm_restarts"].map(|name| client.stat(name)), [21_000, 0]);
}

#[test]
fn an_older_source_that_restarts_empty_wipes_nothing_until_it_is_used() {
    struct Older {
        proxy: Proxy,
        _server: Server,
    }
    impl Drop for Older {
        fn drop(&mut self) {
            self.proxy.stop_listening();
            self.proxy.cut();
        }
    }
    for greeting in [AS_MEMCACHED, AS_VERSION_1] {
        check_a_blank_source_wipes_nothing(|site| {
            let server = start("");
            let proxy = Proxy::start_at(site.address(), server.address(), Some(greeting));
            proxy.hold(false);
            Older { proxy, _server: server }
        });
    }
}

/// `launch` starts a source at the site, which dies with what it returns.
pub fn check_a_blank_source_wipes_nothing<T>(launch: impl Fn(&Site) -> T) {
    for has_failed_over in [false, true] {
        let site = Site::new();
        let source = launch(&site);
        fill(&mut site.client(), 0..1000, 10);
        let node = start_from(site.address(), "");
        let mut client = node.client();
        await_current(&mut client);
        drop(source);
        await_state(&mut client, "source_gone");
        let (_source, mut writer) = (launch(&site), site.client());
        // What is not this test's own asking comes from the standby.
        let mut own_bytes = 0;
        eventually(PATIENCE, || {
            own_bytes += "stats\r\n".len() as u64;
            writer.stat("bytes_read") > own_bytes + 200
        });
        assert_eq!(count_held(&mut client, 0..1000, 10), 1000);

        has_failed_over.then(|| client.set("own", "v"));
        assert_eq!(writer.line("delete key:0"), "NOT_FOUND");
        eventually(PATIENCE, || client.get("key:0").is_none() || client.stat("warm_active") == 0);
        assert!(!has_failed_over || count_held(&mut client, 1..1000, 10) == 999);
    }
}
