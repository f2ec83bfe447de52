//! The stats groups that memcached does not have: `latency`, `shards` and `hotkeys`.

use crate::support::binary::{Packet, status};
use crate::support::{PATIENCE, Server, eventually};
use crate::{numbered, on_each_server};

#[test]
fn latency_has_percentiles_for_each_kind_of_command() {
    let kinds = [
        ("set", "set k 0 0 1\r\n1", "STORED"),
        ("get", "get absent", "END"),
        ("arithmetic", "incr absent 1", "NOT_FOUND"),
        ("touch", "touch k 0", "TOUCHED"),
        ("delete", "delete absent", "NOT_FOUND"),
        ("other", "mn", "MN"),
    ];
    on_each_server(&[], |server| {
        let mut client = server.client();
        for (kind, request, reply) in kinds {
            // Latency may be sampled, so one request is not enough.
            eventually(PATIENCE, || {
                (0..100).for_each(|_| assert_eq!(client.line(request), reply));
                client.stats_of("latency").get(&format!("{kind}_count")).is_some_and(|count| count != "0")
            });
            let stats = client.stats_of("latency");
            let percentile = |name| stats.text(&format!("{kind}_{name}_us")).parse::<f64>().unwrap();
            assert!(percentile("p50") <= percentile("p99"), "{stats:?}");
        }
    });
}

#[test]
fn shards_share_out_the_items_and_connections() {
    on_each_server(&[], |server| {
        let mut clients = [(); 6].map(|()| server.client());
        for (index, client) in clients.iter_mut().enumerate() {
            client.set_all(numbered(&format!("k{index}:"), 500).into_iter().map(|key| (key, "v")));
        }
        let stats = clients[0].stats_of("shards");
        let each = |field| [0, 1, 2].map(|shard| stats.number(&format!("{shard}:{field}")));
        assert!(!stats.contains_key("3:items"));
        assert_eq!(each("items").iter().sum::<u64>(), 3000);
        assert_eq!(each("connections").iter().sum::<u64>(), 6);
        assert!(each("requests").iter().sum::<u64>() >= 3000);
        assert!(each("items").iter().all(|&items| items > 700), "{stats:?}");
        assert!(!each("connections").contains(&0) && !each("requests").contains(&0), "{stats:?}");
    });
}

#[test]
fn hotkeys_ranks_the_most_requested_key_first_and_escapes_it() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        let mut random = fastrand::Rng::with_seed(1);
        client.set("hot%\u{1b}", "v");
        eventually(PATIENCE, || {
            let key = |_| if random.bool() { "hot%\u{1b}".into() } else { format!("cold{}", random.u16(..)) };
            client.get_many(&(0..2000).map(key).collect::<Vec<_>>());
            let stats = client.stats_of("hotkeys");
            // Ranks may count from 0 or from 1.
            let first = if stats.contains_key("0:key") { 0 } else { 1 };
            stats.get(&format!("{first}:key")).is_some_and(|key| key.eq_ignore_ascii_case("hot%25%1B"))
                && stats.text(&format!("{first}:rate")).parse::<f64>().unwrap() > 0.0
        });
    });
}

#[test]
fn hotkeys_is_refused_where_dumps_are() {
    on_each_server(&["-X"], |server| {
        let mut client = server.client();
        assert!(client.line("stats hotkeys").contains("ERROR"));
        assert_eq!(client.line("mn"), "MN");
    });
}

#[test]
fn keys_made_to_cancel_the_hashs_public_constants_spread_like_any_others() {
    let server = Server::start(&["-t", "4"]);
    let mut client = server.client();
    for number in 0..400 {
        let key = [format!("{number:08}").as_bytes(), &0x3f84_d5b5_b547_0917_u64.to_le_bytes()].concat();
        assert_eq!(client.call(&Packet { key, ..Packet::set("", "v") }).status, status::OK);
    }
    let shards = server.client().stats_of("shards");
    assert!((0..4).all(|shard| shards.number(&format!("{shard}:items")) > 40), "{shards:?}");
}
