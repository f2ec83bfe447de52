//! `watch`: what its lines say, and that a watcher harms nobody.

use std::fs;
use std::net::{Shutdown, UdpSocket};
use std::os::unix::net::UnixStream;
use std::time::SystemTime;

use crate::support::binary::Packet;
use crate::support::{Client, PATIENCE, Port, Server, eventually, on_each_driver, uninterrupted};
use crate::{numbered, on_each_server};

fn watch(server: &Server, arguments: &str) -> Client {
    let mut watcher = server.client();
    assert_eq!(watcher.line(&format!("watch {arguments}")), "OK");
    watcher
}

#[track_caller]
fn field<'a>(line: &'a str, name: &str) -> &'a str {
    let value = line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.unwrap_or_else(|| panic!("no {name} in {line:?}"))
}

/// The next lines in the order of their `gid`, without that, `ts` and `cfd`.
fn facts(watcher: &mut Client, count: usize) -> Vec<String> {
    let mut lines: Vec<_> = (0..count).map(|_| watcher.read_log_line()).collect();
    lines.sort_by_key(|line| field(line, "gid").parse::<u64>().unwrap());
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let shorten = |line: &String| {
        assert!((field(line, "ts").parse::<f64>().unwrap() - now).abs() < 600.0, "{line}");
        line.split(' ').skip(2).filter(|word| !word.starts_with("cfd=")).collect::<Vec<_>>().join(" ")
    };
    lines.iter().map(shorten).collect()
}

fn address(client: &Client) -> String {
    client.stream().local_addr().unwrap().to_string()
}

#[test]
fn each_command_gets_memcacheds_line_with_its_client() {
    // The topic, a request, its reply, and its line.
    let script = [
        (
            "mutations",
            "set a:b 0 0 2\r\n10",
            "STORED",
            "item_store key=a%3Ab status=stored cmd=set ttl=0 clsid=1 size=2",
        ),
        (
            "mutations",
            "add a:b 0 0 1\r\nx",
            "NOT_STORED",
            "item_store key=a%3Ab status=not_stored cmd=add ttl=0 clsid=1 size=1",
        ),
        (
            "mutations",
            "cas c 0 500 1 7\r\nx",
            "NOT_FOUND",
            "item_store key=c status=not_found cmd=cas ttl=500 clsid=1 size=1",
        ),
        (
            "mutations",
            "incr a:b 95",
            "105",
            "item_store key=a%3Ab status=stored cmd=incr ttl=0 clsid=1 size=3",
        ),
        (
            "mutations",
            "ms AAo= 1 b T9000\r\nx",
            "HD",
            "item_store key=%00%0A status=stored cmd=set ttl=9000 clsid=1 size=1",
        ),
        (
            "mutations",
            "append a:b 0 0 2\r\nyz",
            "STORED",
            "item_store key=a%3Ab status=stored cmd=append ttl=0 clsid=1 size=5",
        ),
        ("fetchers", "get c", "END", "item_get key=c status=not_found clsid=0 size=0 cmd=get"),
        ("fetchers", "mg a:b", "HD", "item_get key=a%3Ab status=found clsid=1 size=5 cmd=mg"),
        (
            "deletions",
            "delete c noreply\r\nmd a:b I q\r\ndelete a:b",
            "DELETED",
            "deleted key=a%3Ab cmd=delete clsid=1 size=5",
        ),
        ("deletions", "delete_prefix a:", "OK", "delete_prefix prefix=a%3A"),
        ("deletions", "flush_all", "OK", "flush_all delay=0"),
    ];
    on_each_server(&[], |server| {
        for (topic, request, reply, line) in script {
            let (mut watcher, mut client) = (watch(server, topic), server.client());
            assert_eq!(client.line(request), reply);
            assert_eq!(facts(&mut watcher, 1), [format!("type={line} peer={}", address(&client))]);
        }
    });
}

#[test]
fn reads_appear_whether_a_visit_a_channel_or_a_hot_copy_answered() {
    on_each_server(&[], |server| {
        let (mut client, keys) = (server.client(), numbered("k", 24));
        client.set_all(keys.iter().map(|key| (key.clone(), "v")));
        let (mut watcher, peer) = (watch(server, ""), address(&client));
        let line = |key| format!("type=item_get key={key} status=found clsid=1 size=1 cmd=get peer={peer}");
        for _ in 0..20 {
            assert_eq!(client.get_many(&keys).len(), keys.len());
            assert_eq!(facts(&mut watcher, keys.len()), keys.iter().map(line).collect::<Vec<_>>());
        }
        let stats = client.stats();
        assert!(stats.number("hot_copy_hits") > 0 && stats.number("forwarded_requests") > 0);
    });
}

#[test]
fn a_prefix_and_a_sample_filter_at_the_source() {
    let server = Server::start(&["-t", "3"]);
    let (mut narrow, mut client) = (watch(&server, "mutations deletions prefix=user%3A7:"), server.client());
    client.set_all(numbered("user:8:", 500).into_iter().map(|key| (key, "v")));
    assert_eq!(client.line("delete_prefix user:8"), "OK");
    server.client().call(&Packet::set("user:7:a b", "v"));
    assert_eq!(client.line("delete_prefix user"), "OK");
    let lines = facts(&mut narrow, 2);
    assert_eq!([field(&lines[0], "key"), field(&lines[1], "prefix")], ["user%3A7%3Aa%20b", "user"]);

    let _sampling = watch(&server, "fetchers sample=20");
    assert_eq!(client.get_many(&numbered("k", 10_000)), []);
    let stats = client.stats();
    assert!((350..650).contains(&stats.number("log_watcher_sent")), "{stats:?}");
    assert_eq!([stats.number("log_watcher_skipped"), stats.number("log_watchers")], [0, 2]);
}

#[test]
fn every_eviction_appears_with_its_reason_and_so_does_an_expiry() {
    let server = Server::start(&["-t", "3", "-m", "8", "--no-compression", "-o", "watcher_logbuf_size=4096"]);
    let (mut evictions, mut client) = (watch(&server, "evictions"), server.client());
    client.set_all(numbered("k", 12_000).into_iter().map(|key| (key, [b'v'; 1000])));
    let evicted = client.stat("evictions") as usize;
    assert!(evicted > 1000);
    for line in facts(&mut evictions, evicted) {
        assert!(line.starts_with("type=eviction key=k") && line.contains(" fetch=no ttl=-1 la="), "{line}");
        assert!(line.ends_with(" size=1000 reason=unused queue=probation"), "{line}");
    }
    let mut expirations = watch(&server, "expirations");
    assert_eq!(client.store("set", "brief", 1, "v"), "STORED");
    assert!(facts(&mut expirations, 1)[0].starts_with("type=expired key=brief fetch=no la="));
}

#[test]
fn connections_appear_with_the_reason_for_their_close() {
    on_each_server(&[], |server| {
        let mut watcher = watch(server, "connevents");
        for (last_words, reason) in [("quit\r\n", "normal"), ("GET / HTTP/1.1\r\n", "error")] {
            let mut client = server.client();
            let ends =
                format!("rip=127.0.0.1 rport={} transport=tcp", client.stream().local_addr().unwrap().port());
            assert_eq!(facts(&mut watcher, 1), [format!("type=conn_new {ends}")]);
            client.send(last_words);
            assert_eq!(facts(&mut watcher, 1), [format!("type=conn_close {ends} reason={reason}")]);
        }
    });
}

#[test]
fn a_watcher_outlasts_the_idle_timeout_and_ignores_its_input() {
    let server = Server::start(&["-t", "2", "-o", "idle_timeout=1"]);
    let mut watcher = watch(&server, "connevents\r\nflush_all");
    watcher.send("flush_all\r\n");
    let _idle = server.client();
    assert_eq!(field(&facts(&mut watcher, 2)[1], "reason"), "idle_timeout");
    assert_eq!(server.client().stat("cmd_flush"), 0);
    assert_eq!(field(&facts(&mut watcher, 1)[0], "type"), "conn_new");
}

#[test]
fn a_watcher_that_does_not_read_is_told_exactly_what_it_lost() {
    on_each_server(&["-o", "watcher_logbuf_size=8,worker_logbuf_size=2"], |server| {
        let (mut watcher, mut client) = (watch(server, "fetchers"), server.client());
        let (keys, mut reads) = (numbered(&"#".repeat(240), 8), 0);
        // Until the socket is full too, which shows when the queue no longer takes a line.
        let mut sent = u64::MAX;
        while std::mem::replace(&mut sent, client.stat("log_watcher_sent")) != sent {
            (0..100).for_each(|_| assert_eq!(client.get_many(&keys), []));
            reads += 100 * keys.len();
        }
        let (mut lines, mut skipped) = (0, 0);
        while lines + skipped < reads {
            match watcher.read_log_line().strip_prefix("skipped=") {
                Some(count) => skipped += count.parse::<usize>().unwrap(),
                None => lines += 1,
            }
        }
        assert!(skipped > 0 && lines + skipped == reads, "{lines} and {skipped} of {reads}");
        assert_eq!(client.stat("log_watcher_skipped"), skipped as u64);
        assert_eq!(client.get("last"), None);
        assert_eq!(field(&watcher.read_log_line(), "key"), "last");
    });
}

#[test]
fn a_line_names_the_user_who_logged_in() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "al=ce:secret\n").unwrap();
    let server = Server::start(&["-t", "2", "-Y", file.path().to_str().unwrap()]);
    let [mut watcher, mut client] = [(); 2].map(|()| server.client());
    assert_eq!(watcher.line("watch"), "CLIENT_ERROR unauthenticated");
    [&mut watcher, &mut client].into_iter().for_each(|client| client.set("login", "al=ce secret"));
    assert_eq!(watcher.line("watch"), "OK");
    assert_eq!(client.get("k"), None);
    assert!(watcher.read_log_line().ends_with(&format!(" peer={} user=al%3Dce", address(&client))));
}

#[test]
fn watch_is_refused_where_it_is_not_allowed_or_makes_no_sense() {
    let not_allowed = "CLIENT_ERROR watch commands not allowed";
    let cases = [
        ("-W", "watch connevents", not_allowed),
        ("-X", "watch", not_allowed),
        ("-X", "watch connevents evictions", not_allowed),
        ("-X", "watch connevents", "OK"),
        ("-v", "watch everything", "ERROR"),
        ("-v", "watch sample=0", "CLIENT_ERROR sample must be 1 or more"),
        ("-v", "watch prefix=a prefix=b", "CLIENT_ERROR watch takes one prefix"),
    ];
    for (flag, request, reply) in cases {
        assert_eq!(Server::start(&["-t", "1", flag]).client().line(request), reply, "{flag}, {request}");
    }

    let port = Port::reserve();
    let _server = Server::start(&["-t", "1", "-U", &port.to_string()]);
    let (socket, mut reply) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 100]);
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket.send_to(b"\0\0\0\0\0\x01\0\0watch\r\n", port.address()).unwrap();
    let len = uninterrupted(|| socket.recv(&mut reply)).unwrap();
    assert_eq!(&reply[8..len], b"CLIENT_ERROR watch does not work over UDP\r\n");
}

#[test]
fn a_refused_store_has_the_class_that_its_item_would_have_had() {
    let server = Server::start(&["-t", "1"]);
    let (mut watcher, mut client) = (watch(&server, "mutations"), server.client());
    assert_eq!([(); 2].map(|()| client.store("add", "k", 0, [b'v'; 5000])), ["STORED", "NOT_STORED"]);
    let lines = facts(&mut watcher, 2);
    assert!(field(&lines[0], "clsid") != "1" && field(&lines[0], "clsid") == field(&lines[1], "clsid"));
}

#[test]
fn a_watcher_that_ends_its_input_is_served_until_it_leaves() {
    on_each_server(&[], |server| {
        // The end comes with the command, as from `echo watch | nc -N`, or after the reply.
        let (mut early, late, mut client) = (server.client(), watch(server, "mutations"), server.client());
        early.send("watch mutations\n");
        let mut watchers = [early, late];
        watchers.iter().for_each(|watcher| watcher.stream().shutdown(Shutdown::Write).unwrap());
        assert_eq!(watchers[0].read_line(), "OK");
        for key in numbered("k", 20) {
            client.set(&key, "v");
            watchers.iter_mut().for_each(|watcher| assert_eq!(field(&watcher.read_log_line(), "key"), key));
        }
        drop(watchers);
        eventually(PATIENCE, || {
            client.set("k", "v");
            let stats = client.stats();
            [stats.number("log_watchers"), stats.number("curr_connections")] == [0, 1]
        });
    });
}

#[test]
fn on_a_unix_socket_a_watcher_that_leaves_is_missed_without_a_line() {
    on_each_driver(|io| {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("socket");
        let server = Server::spawn(&["--io", io, "-t", "2", "-s", path.to_str().unwrap()]);
        eventually(PATIENCE, || server.log().contains("listening on"));
        let [mut leaving, mut staying, mut client] =
            [(); 3].map(|()| Client::over(UnixStream::connect(&path).unwrap()));
        assert_eq!([leaving.line("watch"), staying.line("watch")], ["OK"; 2]);
        staying.stream().shutdown(Shutdown::Write).unwrap();
        drop(leaving);
        eventually(PATIENCE, || client.stat("log_watchers") == 1);
        assert_eq!(client.get("k"), None);
        assert_eq!(field(&staying.read_log_line(), "key"), "k");
    });
}

#[test]
fn there_are_twenty_places_and_a_watcher_that_may_have_left_gives_up_its_own() {
    on_each_driver(|io| {
        let server = Server::start(&["--io", io, "-t", "3"]);
        let ([mut first, second, mut third, others @ ..], mut client) =
            ([(); 20].map(|()| watch(&server, "")), server.client());
        assert_eq!(client.line("watch"), "WATCHER_TOO_MANY log watcher limit reached");
        first.stream().shutdown(Shutdown::Write).unwrap();
        eventually(PATIENCE, || client.line("watch") == "OK");
        assert_eq!(first.read_until_closed(), b"");

        // One line shows who has left, and who has only ended its input.
        third.stream().shutdown(Shutdown::Write).unwrap();
        drop((second, others, client));
        let mut client = server.client();
        assert_eq!(client.get("k"), None);
        eventually(PATIENCE, || client.stat("log_watchers") == 1);
        assert_eq!(client.get("later"), None);
        assert_eq!([(); 2].map(|()| field(&third.read_log_line(), "key").to_owned()), ["k", "later"]);
    });
}
