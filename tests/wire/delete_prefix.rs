//! `delete_prefix`, which memcached does not have.

use crate::support::{PATIENCE, eventually};
use crate::{numbered, on_each_server};

#[test]
fn only_keys_under_the_prefix_go_on_every_shard() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        let doomed = [numbered("user:", 15_000), vec!["user:".into()]].concat();
        let spared = [numbered("users:", 500), numbered("a:user:", 500), vec!["user".into()]].concat();
        client.set_all(doomed.iter().chain(&spared).map(|key| (key.clone(), "v")));
        assert_eq!(client.line("delete_prefix user:"), "OK");
        let mut other = server.client();
        for keys in doomed.chunks(1000) {
            assert_eq!(other.get_many(keys), []);
        }
        assert_eq!(other.get_many(&spared).len(), spared.len());
        eventually(PATIENCE, || other.stat("curr_items") == spared.len() as u64);
    });
}

#[test]
fn it_keeps_its_place_in_a_pipeline() {
    on_each_server(&[], |server| {
        let mut client = server.client();
        let (earlier, later) = (numbered("p:earlier", 100), numbered("p:later", 100));
        let sets =
            |keys: &[String]| keys.iter().map(|key| format!("ms {key} 1 q\r\nv\r\n")).collect::<String>();
        client.send(format!("{}delete_prefix p: noreply\r\n{}", sets(&earlier), sets(&later)));
        assert_eq!(client.get_many(&earlier), []);
        assert_eq!(client.get_many(&later).len(), later.len());
    });
}

#[test]
fn a_missing_prefix_or_disabled_flush_deletes_nothing() {
    let too_long = format!("delete_prefix {}", "k".repeat(251));
    let cases =
        [(&[][..], &["delete_prefix", "delete_prefix ", &too_long][..]), (&["-F"], &["delete_prefix k"])];
    for (args, requests) in cases {
        on_each_server(args, |server| {
            let mut client = server.client();
            client.set("key", "kept");
            for request in requests {
                let reply = client.line(request);
                assert!(reply.starts_with("CLIENT_ERROR"), "{request}: {reply}");
            }
            assert_eq!(client.get("key"), Some(b"kept".into()));
        });
    }
}
