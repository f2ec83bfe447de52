//! What a tenant's clients see of the server, and what admins and monitors see of tenants.

use std::io::Read;

use crate::support::{Client, PATIENCE, Port, eventually};
use crate::{Host, TENANTS, log_in, log_in_binary};

fn address(client: &Client) -> String {
    client.stream().local_addr().unwrap().to_string()
}

#[test]
fn no_listing_or_group_of_stats_shows_anything_of_another_tenant() {
    let host = Host::start(TENANTS, &["-t", "3", "-D", ":", "-o", "track_sizes"]);
    let [mut ops, mut shop, mut batch, mut reports] =
        ["ops", "shop", "batch", "reports"].map(|it| log_in(&host, it));
    batch.set_all((0..500).map(|number| (format!("hidden:{number}"), [b'v'; 3000])));
    shop.set("own:1", "v");
    for _ in 0..100 {
        assert!(batch.get("hidden:1").is_some() && shop.get("own:1").is_some());
    }
    let secrets =
        ["hidden", "batch", "ops", "default", &address(&batch), &address(&ops), &host.files.path("")];
    let requests = [
        ("lru_crawler metadump all", "key=own%3A1 "),
        ("stats cachedump 1 0", "ITEM own:1 "),
        ("stats", "STAT curr_items 1;"),
        ("stats", "STAT get_hits 100;"),
        ("stats", "STAT curr_connections 2;"),
        ("stats settings", "STAT item_size_max "),
        ("stats items", "STAT items:1:number 1;STAT items:1:mem_requested 28;$"),
        ("stats slabs", "STAT active_slabs 1;STAT total_malloced 28;"),
        ("stats sizes", "^STAT 32 1;$"),
        ("stats conns", &address(&shop)),
        ("stats clients", "STAT 1:user shop;"),
        ("stats latency", "STAT get_count 100;"),
        ("stats hotkeys", "STAT 1:key own%3A1;"),
        ("stats prefixes", "STAT 1:prefix own;"),
        ("stats detail dump", "^PREFIX own get 100 hit 100 set 1 del 0;$"),
        ("stats mrc", "STAT status "),
        ("stats tenants", "STAT shop:cmd_set 1;"),
    ];
    for (request, expected) in requests {
        reports.send(format!("{request}\r\nmn\r\n"));
        let lines = std::iter::repeat_with(|| reports.read_line()).take_while(|line| line != "MN");
        let reply =
            format!("^{}$", lines.filter(|line| line != "END").map(|it| it + ";").collect::<String>());
        assert!(reply.contains(expected), "{request}: {reply}");
        assert!(!secrets.iter().any(|secret| reply.contains(secret)), "{request}: {reply}");
    }
    assert_eq!(log_in_binary(&host, "batch").binary_stats("").number("curr_items"), 500);
    assert_eq!(ops.stat("curr_items"), 501);
    assert_eq!(ops.lines("stats detail dump"), [""; 0]);
    assert!(ops.stats_of("conns").values().any(|value| value == "batch"));
}

#[test]
fn resets_switches_and_closes_stay_within_the_tenant() {
    let host = Host::start(TENANTS, &["-t", "2"]);
    let [mut ops, mut shop, mut batch, mut reports, mut other] =
        ["ops", "shop", "batch", "reports", "other"].map(|user| log_in(&host, user));
    for request in ["stats reset", "stats detail on", &format!("close_client {}", address(&shop))] {
        assert!(reports.line(request).contains("read-only"));
    }
    assert_eq!(shop.line("stats detail on"), "OK");
    assert_eq!((shop.get("a:1"), batch.get("a:1")), (None, None));
    assert_eq!([&mut shop, &mut batch].map(|it| it.lines("stats detail dump").len()), [1, 0]);
    assert_eq!(shop.line("stats reset"), "RESET");
    assert_eq!([&mut shop, &mut batch, &mut ops].map(|it| it.stat("get_misses")), [0, 1, 2]);
    assert_eq!(batch.stats_of("prefixes").number("1:reads"), 1);
    let table = ops.stats_of("tenants");
    assert_eq!(["shop:get_misses", "shop:refusals", "batch:refusals"].map(|it| table.number(it)), [1, 3, 0]);

    assert_eq!(shop.line(&format!("close_client {}", address(&batch))), "NOT_FOUND");
    assert_eq!(other.line(&format!("close_client {}", address(&ops))), "NOT_FOUND");
    assert_eq!(shop.line(&format!("close_client {}", address(&reports))), "OK");
    assert_eq!(ops.line(&format!("close_client {}", address(&batch))), "OK");
}

#[test]
fn a_watcher_gets_the_lines_of_its_own_tenant() {
    let host = Host::start(TENANTS, &["-t", "2", "-m", "8", "--no-compression"]);
    let [mut shop, mut watcher] = ["shop", "reports"].map(|user| log_in(&host, user));
    assert_eq!(watcher.line("watch fetchers mutations deletions evictions expirations connevents"), "OK");
    let mut batch = log_in(&host, "batch");
    let mut evictions = log_in(&host, "batch");
    assert_eq!(evictions.line("watch evictions"), "OK");
    batch.set_all((0..4000).map(|number| (format!("hidden{number}"), [b'v'; 3000])));
    assert!(evictions.read_log_line().contains("type=eviction key=hidden"));
    assert_eq!(["delete_prefix h", "flush_all"].map(|request| batch.line(request)), ["OK"; 2]);
    drop(batch);

    assert_eq!(shop.get("own"), None);
    assert!(watcher.read_log_line().contains("type=item_get key=own "));
    let second = log_in(&host, "shop");
    assert!(watcher.read_log_line().contains("type=conn_new"));
    drop(second);
    assert!(watcher.read_log_line().contains("type=conn_close"));

    // One tenant cannot take all places.
    let mut crowd = [(); 8].map(|()| log_in(&host, "shop"));
    assert_eq!(crowd.iter_mut().map(|it| it.line("watch")).filter(|reply| reply == "OK").count(), 7);
    let mut others = ["batch", "batch", "other", "other", "ops", "ops"].map(|user| log_in(&host, user));
    assert_eq!(others.each_mut().map(|it| it.line("watch") == "OK"), [true, false, true, false, true, true]);
}

#[test]
fn a_tenant_that_connects_for_each_request_shows_in_stats_and_metrics() {
    let metrics = Port::reserve();
    let limited = format!("{TENANTS}reserved_mb = 16\nmax_mb = 32");
    let host = Host::start(&limited, &["-t", "2", "--metrics", &metrics.address().to_string()]);
    (0..50).for_each(|number| assert_eq!(log_in(&host, "batch").get(&format!("page:{number}")), None));
    let mut ops = log_in(&host, "ops");
    eventually(PATIENCE, || ops.stats_of("tenants").number("batch:curr_connections") == 0);
    let (table, clients) = (ops.stats_of("tenants"), ops.stats_of("clients"));
    let names = ["total_connections", "get_misses", "requests", "limit_maxbytes"];
    assert_eq!(names.map(|name| table.number(&format!("batch:{name}"))), [50, 50, 100, 32 << 20]);
    assert!(table.number("batch:get_p99_us") > 0 && table.number("shop:requests") == 0);
    assert!(clients.values().any(|value| value == "batch"), "{clients:?}");
    assert!(ops.line("cache_memlimit 15").starts_with("MEMLIMIT_ADJUST_FAILED"));

    let (mut scraper, mut page) = (Client::connect(metrics.address()), String::new());
    scraper.send("GET /metrics HTTP/1.0\r\n\r\n");
    scraper.into_stream().read_to_string(&mut page).unwrap();
    for line in [
        "connections_total{tenant=\"batch\"} 50",
        "commands_total{tenant=\"batch\",command=\"get\",status=\"miss\"} 50",
        "command_duration_seconds_count{tenant=\"batch\",kind=\"get\"} 50",
        "reserved_bytes{tenant=\"batch\"} 16777216",
        "requests_total{tenant=\"shop\"} 0",
    ] {
        assert!(page.contains(&format!("\nshardcached_tenant_{line}\n")), "{line}");
    }
    let manual = [include_str!("../../docs/stats.md"), include_str!("../../docs/flash.md")].concat();
    for name in log_in(&host, "shop").stats().keys() {
        assert!(manual.contains(&format!("`{name}`")), "{name} is not documented");
    }
}
