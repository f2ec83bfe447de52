//! `stats` and its groups, held to the rules of the monitors that read them.

use std::collections::BTreeSet;

use crate::support::binary::{Packet, opcode, status};
use crate::support::{PATIENCE, Server, Stats, eventually};
use crate::{noise, numbered, on_each_server};

const MONITORED: &str = "pid uptime time pointer_size threads curr_connections total_connections \
    rejected_connections connection_structures accepting_conns listen_disabled_num conn_yields bytes_read \
    bytes_written cmd_get cmd_set cmd_flush cas_badval get_hits get_misses delete_hits delete_misses \
    incr_hits incr_misses decr_hits decr_misses cas_hits cas_misses touch_hits touch_misses bytes \
    limit_maxbytes curr_items total_items evictions reclaimed direct_reclaims store_too_large store_no_memory";
const MONITORED_PER_SLAB_CLASS: &str = "chunk_size chunks_per_page total_pages total_chunks used_chunks \
    free_chunks get_hits cmd_set delete_hits incr_hits decr_hits cas_hits cas_badval touch_hits";
const MONITORED_PER_ITEM_CLASS: &str = "number age evicted evicted_time evicted_unfetched expired_unfetched \
    outofmemory reclaimed mem_requested";

const ITEMS: u64 = 90;
const VALUE_LENGTHS: [usize; 3] = [10, 900, 30_000];

/// Checks a group as read over each protocol, from a server that holds `ITEMS` items of three sizes.
fn check_group(args: &[&str], group: &str, check: impl Fn(&Stats, &Server)) {
    on_each_server(args, |server| {
        let mut client = server.client();
        client.set_all(
            numbered("key", ITEMS as usize).into_iter().zip(VALUE_LENGTHS.map(noise).iter().cycle()),
        );
        check(&client.stats_of(group), server);
        check(&server.client().binary_stats(group), server);
    });
}

/// The `N` of every name of the form `{prefix}N:name`. No other name may have a colon.
fn classes(stats: &Stats, prefix: &str) -> BTreeSet<u32> {
    let class_of = |name: &String| {
        let (class, field) = name.strip_prefix(prefix)?.split_once(':')?;
        class.parse().ok().filter(|_| !field.contains(':'))
    };
    let names = stats.keys().filter(|name| name.contains(':'));
    names.map(|name| class_of(name).unwrap_or_else(|| panic!("monitors cannot parse {name}"))).collect()
}

#[test]
fn general_stats_have_what_monitors_read() {
    check_group(&["-m", "32"], "", |stats, server| {
        for name in MONITORED.split_whitespace() {
            stats.number(name);
        }
        for (name, value) in stats.iter() {
            assert!(!name.contains(':') && !value.is_empty() && !value.contains(' '), "{name} {value}");
        }
        for name in ["rusage_user", "rusage_system"] {
            let (seconds, micros) = stats.text(name).split_once('.').unwrap();
            assert!(seconds.parse::<u64>().is_ok() && micros.parse::<u32>().is_ok() && micros.len() == 6);
        }
        assert_eq!(stats.text("version"), "1.6.45");
        let exact = [
            ("pid", server.pid().into()),
            ("threads", 3),
            ("limit_maxbytes", 32 << 20),
            ("curr_items", ITEMS),
            ("total_items", ITEMS),
            ("cmd_set", ITEMS),
            ("evictions", 0),
            ("accepting_conns", 1),
        ];
        for (name, expected) in exact {
            assert_eq!(stats.number(name), expected, "{name}");
        }
        let value_bytes = VALUE_LENGTHS.iter().sum::<usize>() as u64 * ITEMS / 3;
        assert!((value_bytes..2 * value_bytes).contains(&stats.number("bytes")));
        assert!(stats.number("bytes_read") > value_bytes);
    });
}

#[test]
fn settings_reflect_the_command_line() {
    check_group(&["-m", "32", "-c", "500", "-I", "2m", "-M", "-b", "99"], "settings", |stats, server| {
        let expected = [
            ("maxbytes", "33554432"),
            ("maxconns", "500"),
            ("item_size_max", "2097152"),
            ("evictions", "off"),
            ("tcp_backlog", "99"),
            ("num_threads", "3"),
            ("cas_enabled", "yes"),
            ("tcpport", &server.address().port().to_string()),
        ];
        for (name, value) in expected {
            assert_eq!(stats.text(name), value, "{name}");
        }
    });
}

/// The exporter makes one metric of this and of the key in `stats items`, and fails if both are there.
#[test]
fn for_memcached_exporter_slab_classes_have_no_mem_requested() {
    for args in [&[][..], &["-o", "exporter_stats"]] {
        let server = Server::start(args);
        server.client().set("k", "v");
        let stats = server.client().stats_of("slabs");
        assert!(
            stats.number("active_slabs") > 0 && !stats.keys().any(|name| name.ends_with("mem_requested"))
        );
    }
}

#[test]
fn slab_classes_are_complete_and_add_up() {
    check_group(&[], "slabs", |stats, _| {
        let classes = classes(stats, "");
        assert_eq!(stats.number("active_slabs"), classes.len() as u64);
        assert!(stats.number("total_malloced") > 0);
        for class in &classes {
            for field in MONITORED_PER_SLAB_CLASS.split_whitespace() {
                stats.number(&format!("{class}:{field}"));
            }
        }
        let total =
            |field| classes.iter().map(|class| stats.number(&format!("{class}:{field}"))).sum::<u64>();
        assert_eq!((total("used_chunks"), total("cmd_set")), (ITEMS, ITEMS));
    });
}

#[test]
fn item_classes_are_complete_and_add_up() {
    check_group(&[], "items", |stats, _| {
        let classes = classes(stats, "items:");
        assert_eq!(classes.len(), VALUE_LENGTHS.len());
        for class in classes {
            for field in MONITORED_PER_ITEM_CLASS.split_whitespace() {
                stats.number(&format!("items:{class}:{field}"));
            }
            assert_eq!(stats.number(&format!("items:{class}:number")), ITEMS / 3);
        }
    });
}

#[test]
fn tracked_sizes_count_every_item() {
    check_group(&["-o", "track_sizes"], "sizes", |stats, _| {
        let sizes = stats.keys().filter(|name| name.parse::<u32>().is_ok());
        assert_eq!(sizes.map(|size| stats.number(size)).sum::<u64>(), ITEMS);
    });
}

#[test]
fn conns_lists_the_clients_of_every_shard() {
    on_each_server(&[], |server| {
        let mut clients = [(); 6].map(|()| server.client());
        for client in &mut clients {
            assert_eq!(client.line("mn"), "MN");
        }
        for stats in [server.client().stats_of("conns"), server.client().binary_stats("conns")] {
            for client in &clients {
                let address = format!("tcp:{}", client.stream().local_addr().unwrap());
                let entry = stats.iter().find(|(_, value)| **value == address);
                let (name, _) = entry.unwrap_or_else(|| panic!("no {address} in {stats:?}"));
                assert!(stats.contains_key(&name.replace(":addr", ":state")));
            }
        }
    });
}

#[test]
fn connection_counts_follow_opens_and_closes() {
    on_each_server(&[], |server| {
        let mut watcher = server.client();
        eventually(PATIENCE, || watcher.stat("curr_connections") == 1);
        let total = watcher.stat("total_connections");
        let clients = [(); 20].map(|()| server.client());
        eventually(PATIENCE, || watcher.stat("curr_connections") == 21);
        drop(clients);
        eventually(PATIENCE, || watcher.stat("curr_connections") == 1);
        assert_eq!(watcher.stat("total_connections"), total + 20);
    });
}

#[test]
fn reset_clears_counters_and_keeps_gauges() {
    on_each_server(&[], |server| {
        let (mut client, keys) = (server.client(), numbered("k", 30));
        client.set_all(keys.iter().map(|key| (key.clone(), "v")));
        client.get_many(&keys);
        assert_eq!(client.stat("get_hits"), 30);
        assert!(server.client().binary_stats("reset").is_empty());
        let stats = client.stats();
        assert_eq!(["get_hits", "cmd_set", "curr_items"].map(|name| stats.number(name)), [0, 0, 30]);
    });
}

#[test]
fn detail_counts_by_prefix_while_it_is_on() {
    on_each_server(&["-D", "/"], |server| {
        let (mut client, keys) = (server.client(), numbered("user/", 20));
        client.set_all(keys[..12].iter().map(|key| (key.clone(), "v")));
        client.get_many(&keys);
        assert_eq!(client.line("delete user/0"), "DELETED");
        assert_eq!(client.line("stats detail off"), "OK");
        client.get_many(&keys);
        assert_eq!(client.lines("stats detail dump"), ["PREFIX user get 20 hit 12 set 12 del 1"]);
        assert_eq!(client.line("stats detail on"), "OK");
        client.get("user/1");
        assert_eq!(client.lines("stats detail dump"), ["PREFIX user get 21 hit 13 set 12 del 1"]);
    });
}

#[test]
fn a_monitor_that_tries_sasl_or_an_unknown_group_can_carry_on() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        assert_eq!(client.call(&Packet::new(opcode::SASL_LIST, "")).status, status::UNKNOWN_COMMAND);
        assert_eq!(client.call(&Packet::new(opcode::STAT, "nonsense")).status, status::NOT_FOUND);
        assert_eq!(client.call(&Packet::new(opcode::VERSION, "")).value, b"1.6.45");
    });
}

#[test]
fn a_write_refused_for_memory_counts_in_its_size_class() {
    // One that arrives with its command, and one that is uploaded into pages.
    for (value_len, class) in [(3000, 7), (100_000, 12)] {
        on_each_server(&["-M", "-m", "4", "--no-compression"], |server| {
            let (mut client, value) = (server.client(), noise(value_len));
            let refused =
                numbered("k", 2000).iter().any(|key| client.store("set", key, 0, &value) != "STORED");
            assert!(refused && client.stat("store_no_memory") == 1);
            assert_eq!(client.stats_of("items").number(&format!("items:{class}:outofmemory")), 1);
        });
    }
}

#[test]
fn total_items_counts_every_command_that_makes_an_item() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        for (request, total) in
            [("mg a N60", 1), ("mg a N60", 1), ("ma b N60", 2), ("ma b", 2), ("md b x", 3)]
        {
            assert!(client.line(request).starts_with("HD"));
            assert_eq!(client.stat("total_items"), total, "{request}");
        }
    });
}
