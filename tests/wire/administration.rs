//! Commands that act on the whole server, and the flags that allow or forbid them.

use crate::support::binary::{Packet, opcode, status};
use crate::support::{Client, PATIENCE, Server, eventually};
use crate::{noise, numbered, on_each_server};

const MIB: u64 = 1 << 20;

fn write_mebibytes(client: &mut Client, prefix: &str, mebibytes: usize) {
    let value = noise(4096);
    client.set_all(numbered(prefix, mebibytes * 256).into_iter().map(|key| (key, &value)));
}

#[test]
fn cache_memlimit_grows_the_cache() {
    on_each_server(&["-m", "16"], |server| {
        let mut client = server.client();
        assert_eq!(client.line("cache_memlimit 128"), "OK");
        write_mebibytes(&mut client, "k", 48);
        let stats = client.stats();
        assert_eq!(["limit_maxbytes", "evictions"].map(|name| stats.number(name)), [128 * MIB, 0]);
        assert_eq!(client.get("k0"), Some(noise(4096)));
    });
}

#[test]
fn cache_memlimit_only_rises_where_flushing_is_refused() {
    let server = Server::start(&["-t", "2", "-m", "32", "-F"]);
    let mut client = server.client();
    write_mebibytes(&mut client, "k", 12);
    let refused = "MEMLIMIT_ADJUST_FAILED lowering the limit is not allowed";
    for (limit, reply) in [(8, refused), (32, "OK"), (48, "OK"), (47, refused)] {
        assert_eq!(client.line(&format!("cache_memlimit {limit}")), reply);
    }
    let stats = client.stats();
    assert_eq!(["limit_maxbytes", "evictions"].map(|name| stats.number(name)), [48 * MIB, 0]);
}

#[test]
fn cache_memlimit_shrinks_the_cache() {
    on_each_server(&["-m", "128"], |server| {
        let mut client = server.client();
        write_mebibytes(&mut client, "k", 48);
        assert_eq!(client.line("cache_memlimit 16"), "OK");
        assert_eq!(client.stat("limit_maxbytes"), 16 * MIB);
        eventually(PATIENCE, || client.stat("bytes") <= 16 * MIB);
        client.set("after", noise(100_000));
        assert_eq!(client.get("after"), Some(noise(100_000)));
    });
}

#[test]
fn cache_memlimit_refuses_nonsense() {
    on_each_server(&["-m", "32"], |server| {
        let mut client = server.client();
        assert!(client.line("cache_memlimit 0").starts_with("MEMLIMIT_TOO_SMALL"));
        assert!(client.line("cache_memlimit plenty").contains("ERROR"));
        assert_eq!(client.stat("limit_maxbytes"), 32 * MIB);
    });
}

#[test]
fn shutdown_is_refused_by_default() {
    on_each_server(&[], |server| {
        assert_eq!(server.client().line("shutdown"), "SERVER_ERROR: shutdown not enabled");
        assert_eq!(server.client().line("mn"), "MN");
    });
}

#[test]
fn shutdown_stops_the_server_when_enabled() {
    for request in ["shutdown\r\n", "shutdown graceful\r\n"] {
        on_each_server(&["-A"], |server| {
            let mut client = server.client();
            client.send(request);
            assert_eq!(server.wait().code(), Some(0));
            assert_eq!(client.read_until_closed(), b"");
        });
    }
}

#[test]
fn disabled_flush_holds_in_binary_too() {
    on_each_server(&["-F"], |server| {
        server.client().set("k", "kept");
        assert_ne!(server.client().call(&Packet::new(opcode::FLUSH, "")).status, status::OK);
        assert_eq!(server.client().get("k"), Some(b"kept".into()));
    });
}

#[test]
fn without_cas_every_token_is_zero_and_none_matches() {
    on_each_server(&["-C"], |server| {
        let mut client = server.client();
        client.set("k", "old");
        assert_eq!(client.line("cas k 0 0 3 1\r\nnew"), "EXISTS");
        assert_eq!(client.lines("gets k"), ["VALUE k 0 3 0", "old"]);
        assert_eq!(client.stats_of("settings").text("cas_enabled"), "no");
    });
}

#[test]
fn slab_and_lru_tuning_is_accepted() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        for request in
            ["slabs automove 0", "lru_crawler sleep 100", "lru_crawler tocrawl 0", "lru mode segmented"]
        {
            assert_eq!(client.line(request), "OK", "{request}");
        }
    });
}
