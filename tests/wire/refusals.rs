//! A storage command leaves the old value only where memcached does. Each row is what 1.6.45 does.

use crate::on_each_server;
use crate::support::binary::{Packet, status};

#[test]
fn numbers_that_memcached_cuts_to_32_bits_still_replace_the_value() {
    let cases = [
        ("set k 0 86307647862 3", None),
        ("replace k 0 86307647862 3", None),
        ("set k 0 4294967396 3", Some("new")),
        ("set k 4294967296 0 3", Some("new")),
        ("set k +1 +100 3", Some("new")),
        ("set k -0 100\t 3", Some("new")),
        ("append k 4294967296 86307647862 3", Some("oldnew")),
        ("set k -1 0 3", Some("old")),
        ("set k 0 1.5 3", Some("old")),
        ("set k 0 99999999999999999999 3", Some("old")),
    ];
    on_each_server(&[], |server| {
        let mut client = server.client();
        for (command, expected) in cases {
            client.set("k", "old");
            client.send(format!("{command} noreply\r\nnew\r\n"));
            assert_eq!(client.get("k"), expected.map(Vec::from), "{command}");
        }
    });
}

#[test]
fn a_value_that_is_too_large_takes_the_old_one_with_it() {
    let cases = [("ms k 2000", true), ("ms k 2000 MR", true), ("ms k 2000 MA", true), ("ms k 2000 C1", true)];
    let classic = [("set k 0 0 2000", true), ("replace k 0 0 2000", false), ("cas k 0 0 2000 1", false)];
    on_each_server(&["-I", "1k"], |server| {
        let (mut client, value) = (server.client(), "x".repeat(2_000));
        for (command, removes) in cases.into_iter().chain(classic) {
            client.set("k", "old");
            assert_eq!(
                client.line(&format!("{command}\r\n{value}")),
                "SERVER_ERROR object too large for cache"
            );
            assert_eq!(client.get("k").is_none(), removes, "{command}");
        }
        client.set("k", "old");
        assert_eq!(
            server.client().call(&Packet { cas: 1, ..Packet::set("k", &*value) }).status,
            status::TOO_LARGE
        );
        assert_eq!(client.get("k"), None, "a binary set with a CAS");
    });
}
