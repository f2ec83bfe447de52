//! Memory at its edges: large values that grow, a limit that falls, and a system that gives less than `-m`.

use std::process::Command;

use crate::support::{Client, Server, on_each_driver, program};
use crate::{noise, numbered};

fn fill(client: &mut Client, prefix: &str, mebibytes: usize, value_bytes: usize) -> Vec<String> {
    let (keys, value) = (numbered(prefix, (mebibytes << 20) / value_bytes), noise(value_bytes));
    client.set_all(keys.iter().map(|key| (key.clone(), &value)));
    keys
}

#[test]
fn joined_values_are_right_at_every_page_boundary_even_while_a_reply_holds_them() {
    let server = Server::start(&["-t", "2"]);
    let mut client = server.client();
    let lengths = [0, 1, 4095, 4096, 4097, 12_287, 70_000];
    for (old, new) in lengths.into_iter().flat_map(|old| lengths.map(|new| (noise(old), noise(new)))) {
        for (verb, is_read) in [("append", false), ("append", true), ("prepend", false), ("prepend", true)] {
            client.set("k", &old);
            let line = format!("{}{verb} k 0 0 {}\r\n", if is_read { "get k\r\n" } else { "" }, new.len());
            client.send([line.as_bytes(), &new, b"\r\n"].concat());
            assert!(!is_read || client.read_values()[0].1 == old);
            assert_eq!(client.read_line(), "STORED");
            let joined = if verb == "append" { [&old[..], &new] } else { [&new[..], &old] };
            assert!(client.get("k") == Some(joined.concat()), "{verb} {} to {}", new.len(), old.len());
        }
    }
}

#[test]
fn growing_a_large_value_in_a_full_cache_does_not_hold_it_twice() {
    let server = Server::start(&["-t", "2", "-m", "96", "-I", "48m"]);
    let mut client = server.client();
    fill(&mut client, "filler", 110, 3000);
    let half = noise(20 << 20);
    client.set("k", &half);
    assert_eq!(client.store("append", "k", 0, &half), "STORED");
    fill(&mut client, "refill", 10, 3000);
    assert_eq!(client.store("prepend", "k", 0, "x"), "STORED");
    server.assert_peak_within(96, 2);
    assert!(client.get("k") == Some([b"x", &half[..], &half].concat()));
}

#[test]
fn an_append_past_a_page_is_stored_while_a_lowered_limit_is_being_reached() {
    let server = Server::start(&["-t", "2", "-m", "64"]);
    let mut client = server.client();
    fill(&mut client, "filler", 70, 3000);
    let (keys, more) = (numbered("k", 20), "m".repeat(200));
    client.set_all(keys.iter().map(|key| (key.clone(), noise(4000))));
    let appends: String = keys.iter().map(|key| format!("append {key} 0 0 200\r\n{more}\r\n")).collect();
    client.send(format!("cache_memlimit 8\r\n{appends}"));
    assert_eq!(client.read_line(), "OK");
    keys.iter().for_each(|key| assert_eq!(client.read_line(), "STORED", "{key}"));
}

#[test]
fn a_limit_on_writable_memory_is_a_shortage_like_any_other() {
    // Whether it leaves room for -m, and the sizes of the values in turn.
    let cases = [(true, [200, 50_000]), (false, [50_000, 1000]), (false, [1000, 50_000])];
    on_each_driver(|io| {
        for (is_enough, sizes) in cases {
            let mut command = Command::new("sh");
            command.args(["-c", r#"ulimit -d 81920 && exec "$0" "$@""#]).arg(program());
            let limit = if is_enough { 16 } else { 256 };
            command.arg("--no-compression");
            let server = Server::start_with(command.args(["--io", io, "-t", "2", "-m", &limit.to_string()]));
            let mut client = server.client();
            for size in sizes {
                let keys = fill(&mut client, &format!("{size}:"), limit.min(70) + 10, size);
                assert!(client.get(keys.last().unwrap()) == Some(noise(size)), "{sizes:?}");
            }
            assert!(client.stat("evictions") > 0);
            assert_eq!(server.log().contains("refuses more memory"), !is_enough, "{sizes:?}");
        }
    });
}

#[test]
fn so_is_a_limit_on_address_space_even_across_a_flush() {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -v 307200 && exec "$0" "$@""#]).arg(program());
    let server = Server::start_with(command.args(["-t", "2", "-m", "1024"]));
    let mut client = server.client();
    for size in [3000, 50_000, 3000] {
        let keys = fill(&mut client, "k", 150, size);
        assert!(client.get(keys.last().unwrap()) == Some(noise(size)), "{size}");
        assert_eq!(client.line("flush_all"), "OK");
    }
    assert!(server.log().contains("refuses more memory"));
}

#[test]
fn the_index_takes_its_room_from_items_when_the_system_has_no_more() {
    let mut command = Command::new("sh");
    command.args(["-c", r#"ulimit -d 122880 && exec "$0" "$@""#]).arg(program());
    let server = Server::start_with(command.args(["-t", "1", "-m", "1024"]));
    let mut client = server.client();
    fill(&mut client, "large", 120, 3000);
    for thousand in 0..2_500 {
        client.send((0..1000).map(|id| format!("ms {thousand}.{id} 0 q\r\n\r\n")).collect::<String>());
    }
    assert_eq!(client.get("2499.999"), Some(Vec::new()));
    assert!(client.stat("index_bytes") > 10 << 20);
}

#[test]
fn a_limit_that_leaves_the_shards_nothing_stops_the_start() {
    for limit in ["ulimit -v", "ulimit -d"] {
        let script = format!(r#"{limit} 102400 && exec "$0" -l 127.0.0.1 -p -1 -t 16"#);
        let output = Command::new("sh").args(["-c", &script]).arg(program()).output().unwrap();
        assert_eq!(output.status.code(), Some(71));
        assert!(String::from_utf8_lossy(&output.stderr).contains(&format!("MiB more than `{limit}` allows")));
    }
}
