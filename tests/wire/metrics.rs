//! `--metrics`: the page for Prometheus, the health check, and monitors that misbehave.

use std::collections::BTreeMap;
use std::fs;
use std::net::{Shutdown, TcpListener};

use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

use crate::support::{Client, PATIENCE, Port, Server, Signal, eventually, in_parallel};
use crate::{numbered, on_each_server};

fn with_metrics(test: impl Fn(&mut Server, &Port)) {
    let port = Port::reserve();
    on_each_server(&["--metrics", &port.address().to_string()], |server| test(server, &port));
}

/// The status and the body of the response that ends a connection.
#[track_caller]
fn response(client: &mut Client) -> (u16, String) {
    let response = String::from_utf8(client.read_until_closed()).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("a whole head");
    assert!(body.is_empty() || head.contains(&format!("Content-Length: {}\r\n", body.len())), "{head}");
    (head["HTTP/1.1 ".len()..][..3].parse().unwrap(), body.to_owned())
}

#[track_caller]
fn exchange(port: &Port, request: impl AsRef<[u8]>) -> (u16, String) {
    let mut client = Client::connect(port.address());
    client.send(request);
    response(&mut client)
}

#[track_caller]
fn get(port: &Port, path: &str) -> (u16, String) {
    exchange(port, format!("GET {path} HTTP/1.1\r\nHost: cache\r\n\r\n"))
}

/// Samples by their name and labels.
pub fn scrape(port: &Port) -> BTreeMap<String, f64> {
    let (status, page) = get(port, "/metrics");
    assert_eq!(status, 200, "{page}");
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    let samples = samples.map(|line| line.rsplit_once(' ').expect("a name and a value"));
    samples.map(|(name, value)| (name.to_owned(), value.parse().unwrap())).collect()
}

#[test]
fn no_counter_falls_at_a_stats_reset() {
    with_metrics(|server, port| {
        let mut client = server.client();
        for round in 1..=2 {
            client.set_all(numbered("k", 30).into_iter().map(|key| (key, "1")));
            assert_eq!(client.get_many(&numbered("k", 37)).len(), 30);
            let before = scrape(port);
            assert_eq!(client.line("stats reset"), "RESET");
            let after = scrape(port);
            let is_counter = |name: &str| {
                ["_total", "_count", "_sum", "_bucket"]
                    .iter()
                    .any(|end| name.split('{').next().unwrap().ends_with(end))
            };
            for (name, count) in before.iter().filter(|(name, _)| is_counter(name)) {
                assert!(after[name] >= *count, "{name}");
            }
            assert_eq!(after["memcached_items_total"], f64::from(30 * round));
            assert_eq!(client.stat("total_items"), 0);
        }
    });
}

#[test]
fn the_exporters_names_count_what_clients_did() {
    with_metrics(|server, port| {
        let mut client = server.client();
        client.set_all(numbered("k", 30).into_iter().map(|key| (key, "1")));
        client.set("large", [b'x'; 3000]);
        assert_eq!(client.get_many(&numbered("k", 37)).len(), 30);
        let script = [
            ("cas k0 0 0 1 0\r\n1", "EXISTS"),
            ("cas absent 0 0 1 1\r\n1", "NOT_FOUND"),
            ("incr k1 1", "2"),
            ("decr absent 1", "NOT_FOUND"),
            ("touch k2 0", "TOUCHED"),
            ("delete k3", "DELETED"),
        ];
        script.iter().for_each(|(request, reply)| assert_eq!(client.line(request), *reply));

        let (samples, bytes) = (scrape(port), client.stat("bytes"));
        let expected = [
            ("memcached_up", 1),
            (r#"memcached_version{version="1.6.45"}"#, 1),
            ("memcached_current_items", 30),
            ("memcached_current_bytes", bytes),
            ("memcached_limit_bytes", 64 << 20),
            ("memcached_current_connections", 1),
            ("memcached_max_connections", 1024),
            (r#"memcached_commands_total{command="set",status="hit"}"#, 31),
            (r#"memcached_commands_total{command="get",status="hit"}"#, 30),
            (r#"memcached_commands_total{command="get",status="miss"}"#, 7),
            (r#"memcached_commands_total{command="cas",status="hit"}"#, 0),
            (r#"memcached_commands_total{command="cas",status="badval"}"#, 1),
            (r#"memcached_commands_total{command="cas",status="miss"}"#, 1),
            (r#"memcached_commands_total{command="incr",status="hit"}"#, 1),
            (r#"memcached_commands_total{command="decr",status="miss"}"#, 1),
            (r#"memcached_commands_total{command="touch",status="hit"}"#, 1),
            (r#"memcached_commands_total{command="delete",status="hit"}"#, 1),
            (r#"memcached_slab_current_items{slab="1"}"#, 29),
            (r#"memcached_slab_chunk_size_bytes{slab="7"}"#, 4096),
            (r#"memcached_slab_commands_total{slab="7",command="set",status="hit"}"#, 1),
        ];
        for (name, value) in expected {
            assert_eq!(samples.get(name), Some(&(value as f64)), "{name}");
        }
    });
}

#[test]
fn metrics_tell_the_resident_memory_and_whether_the_start_was_warm() {
    let (port, home) = (Port::reserve(), tempfile::tempdir().unwrap());
    let (address, file) = (port.address().to_string(), home.path().join("cache"));
    for (is_warm, items) in [(0.0, 0.0), (1.0, 3000.0)] {
        let mut server = Server::start(&["-t", "2", "--metrics", &address, "-e", file.to_str().unwrap()]);
        server.client().set_all(numbered("k", 3000).into_iter().map(|key| (key, [b'v'; 10_000])));
        let samples = scrape(&port);
        assert_eq!(
            [samples["shardcached_warm_start"], samples["shardcached_restored_items"]],
            [is_warm, items]
        );
        let resident = samples["shardcached_resident_memory_bytes"];
        assert!(resident > 3e7 && resident < 1.1 * server.peak_resident_bytes() as f64, "{resident}");
        assert!(!samples.contains_key("shardcached_tls_certificate_expiry_timestamp_seconds"));
        assert!(server.stop(Signal::SIGTERM).success());
    }
}

#[test]
fn metrics_have_the_exporters_types() {
    with_metrics(|server, port| {
        server.client().set("k", "v");
        let page = get(port, "/metrics").1;
        let types = [
            "uptime_seconds counter",
            "slab_items_evicted_time_seconds counter",
            "slab_mem_requested_bytes counter",
            "time_seconds gauge",
        ];
        for name_and_type in types {
            assert!(page.contains(&format!("# TYPE memcached_{name_and_type}\n")), "{name_and_type}");
        }
    });
}

#[test]
fn shards_and_latencies_add_up() {
    with_metrics(|server, port| {
        let mut client = server.client();
        numbered("k", 300).iter().for_each(|key| client.set(key, "v"));
        // A command is timed once its reply has gone, which the next reply proves.
        assert_eq!(client.line("mn"), "MN");
        let samples = scrape(port);
        let total = |name: &str| -> f64 {
            (0..3).map(|shard| samples[&format!("shardcached_shard_{name}{{shard=\"{shard}\"}}")]).sum()
        };
        assert_eq!([total("items"), total("operations_total"), total("connections")], [300.0, 300.0, 1.0]);
        let share = total("forwarded_requests_total") / total("requests_total");
        assert!(share == samples["shardcached_forwarded_ratio"] && (0.4..0.9).contains(&share), "{share}");

        let of_sets = |part: &str| format!("shardcached_command_duration_seconds_{part}{{kind=\"set\"");
        let mut buckets: Vec<(f64, f64)> = (samples.iter())
            .filter_map(|(name, &count)| Some((name.strip_prefix(&of_sets("bucket"))?, count)))
            .map(|(bound, count)| (bound.split('"').nth(1).unwrap().parse().unwrap(), count))
            .collect();
        buckets.sort_by(|first, second| first.0.total_cmp(&second.0));
        assert!(buckets.len() > 10 && buckets.is_sorted_by_key(|(_, count)| *count), "{buckets:?}");
        assert_eq!(buckets.last(), Some(&(f64::INFINITY, 300.0)));
        assert_eq!(samples[&(of_sets("count") + "}")], 300.0);
        assert!(samples[&(of_sets("sum") + "}")] > 0.0);
    });
}

#[test]
fn each_request_gets_the_status_that_fits() {
    let endless = format!("GET /metrics HTTP/1.1\r\nCookie: {}", "x".repeat(20_000));
    let cases = [
        ("GET /healthz HTTP/1.0\n\n", 200, "ok"),
        ("GET /metrics?format=text HTTP/1.1\r\n\r\n", 200, "memcached_up 1"),
        ("GET / HTTP/1.1\r\n\r\n", 404, "/metrics"),
        ("POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}", 405, "GET"),
        ("stats\r\n", 400, "HTTP"),
        (&endless, 431, "too large"),
    ];
    with_metrics(|_, port| {
        for (request, status, text) in cases {
            let answer = exchange(port, request);
            assert!(answer.0 == status && answer.1.contains(text), "{request:.40}: {answer:?}");
        }
        assert_eq!(exchange(port, "HEAD /metrics HTTP/1.1\r\n\r\n"), (200, String::new()));

        let mut client = Client::connect(port.address());
        b"GET /healthz HTTP/1.1\r\n\r\n".iter().for_each(|&byte| client.send([byte]));
        client.stream().shutdown(Shutdown::Write).unwrap();
        assert_eq!(response(&mut client).0, 200);
    });
}

#[test]
fn stalled_monitors_hold_up_neither_clients_nor_other_monitors_nor_a_stop() {
    with_metrics(|server, port| {
        let stall = |request: &str| {
            let mut monitor = Client::connect(port.address());
            monitor.send(request);
            monitor
        };
        let requests = ["", "GET /met", "GET /metrics HTTP/1.1\r\n\r\n"];
        let mut stalled: Vec<_> = requests.into_iter().cycle().take(120).map(stall).collect();
        server.client().set("k", "v");
        assert_eq!(in_parallel(8, |_| scrape(port)["memcached_current_items"]), [1.0; 8]);
        assert_eq!(stalled[0].read_until_closed(), b"");
        let descriptors = fs::read_dir(format!("/proc/{}/fd", server.pid())).unwrap().count();
        assert!(descriptors < stalled.len(), "{descriptors}");
        assert_eq!(server.stop(Signal::SIGTERM).code(), Some(0));
    });
}

fn thread_named(server: &Server, name: &str) -> Pid {
    let mut threads = fs::read_dir(format!("/proc/{}/task", server.pid())).unwrap().flatten();
    let thread =
        threads.find(|thread| fs::read_to_string(thread.path().join("comm")).unwrap().trim() == name);
    Pid::from_raw(thread.expect("such a thread").file_name().to_str().unwrap().parse().unwrap())
}

#[test]
fn health_needs_every_shard() {
    with_metrics(|server, port| {
        assert_eq!(get(port, "/healthz").0, 200);
        // Once every shard has answered this, none is still inside the lock of the monitor's channel.
        server.client().stats();
        // Only a tracer can stop one thread and leave the others running.
        let shard = thread_named(server, "shard-2");
        ptrace::seize(shard, ptrace::Options::empty()).and_then(|()| ptrace::interrupt(shard)).unwrap();
        waitpid(shard, Some(WaitPidFlag::__WALL)).unwrap();
        let while_stuck = std::panic::catch_unwind(|| get(port, "/healthz"));
        ptrace::detach(shard, None).unwrap();
        assert_eq!(while_stuck.unwrap(), (503, "1 of 3 shards do not answer\n".to_owned()));

        eventually(PATIENCE, || get(port, "/healthz").0 == 200);
        assert!(scrape(port).contains_key(r#"shardcached_shard_items{shard="2"}"#));
    });
}

#[test]
fn a_busy_metrics_port_stops_the_start() {
    let occupant = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = occupant.local_addr().unwrap().to_string();
    let mut server = Server::spawn(&["--metrics", &taken]);
    assert_eq!(server.wait().code(), Some(71));
    assert!(server.log().contains(&taken));
}

#[test]
fn the_miss_ratio_curve_is_in_stats_and_metrics_once_it_has_samples() {
    let port = Port::reserve();
    let server =
        Server::start(&["-t", "2", "-m", "4", "--no-compression", "--metrics", &port.address().to_string()]);
    let mut client = server.client();
    assert_eq!(client.lines("stats mrc"), ["STAT samples 0", "STAT status too_few_samples"]);
    assert!(!get(&port, "/metrics").1.contains("mrc"));

    // A loop over 6 MB that starts with a write of each key, and of which -m 4 keeps only a part.
    let keys = numbered("k", 6_000);
    client.set_all(keys.iter().map(|key| (key.clone(), [0; 1_000])));
    (0..4).flat_map(|_| keys.chunks(100)).for_each(|keys| _ = client.get_many(keys));
    let real = client.stat("get_misses") as f64 / client.stat("cmd_get") as f64;
    eventually(PATIENCE, || {
        let stats = client.stats_of("mrc");
        let ratio = |mib: u32| stats.text(&format!("{mib}:miss_ratio")).parse::<f64>().unwrap();
        stats.text("status") == "ok"
            && (ratio(4) - real).abs() < 0.01
            && ratio(1) > real
            && ratio(32) < real / 2.0
    });
    assert!(get(&port, "/metrics").1.contains("\nshardcached_mrc_miss_ratio{limit_mib=\"32\"} 0"));
}
