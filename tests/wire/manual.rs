//! The pages under `docs/`, held against the server.

use crate::support::Server;

#[test]
fn the_protocol_pages_examples_get_the_replies_shown() {
    let examples: Vec<_> = include_str!("../../docs/protocol.md").split("```memcached\n").skip(1).collect();
    assert!(!examples.is_empty());
    let server = Server::start(&["-t", "3"]);
    let mut client = server.client();
    for line in examples.iter().flat_map(|example| example.lines().take_while(|line| *line != "```")) {
        match line.strip_prefix("> ") {
            Some(request) => client.send(format!("{request}\r\n")),
            None => assert_eq!(client.read_line(), line),
        }
    }
    assert_eq!(client.line("mn"), "MN");
}

#[test]
fn every_stat_is_documented() {
    let pages =
        concat!(include_str!("../../docs/compatibility.md"), include_str!("../../docs/monitoring.md"));
    let server = Server::start(&["-t", "2"]);
    let mut client = server.client();
    client.set("k", "v");
    for group in ["", "settings", "items", "slabs", "shards"] {
        for key in client.stats_of(group).keys() {
            let name = key.rsplit(':').next().unwrap();
            let is_listed = ["`", "`N:"].iter().any(|before| pages.contains(&format!("{before}{name}`")));
            assert!(is_listed, "{key} of `stats {group}`");
        }
    }
}
