//! `stats clients`, `close_client`, and the time spent waiting for a client.

use crate::support::{Client, PATIENCE, Server, eventually};
use crate::{noise, numbered, on_each_server};

const VALUE_BYTES: usize = 1_000_000;
const REPLIES: usize = 40;

fn address(client: &Client) -> String {
    client.stream().local_addr().unwrap().to_string()
}

/// A client that has asked for more than its socket holds, and that `stats clients` shows first.
fn backed_up(server: &Server, operator: &mut Client) -> Client {
    let mut slow = server.client();
    slow.set("large", noise(VALUE_BYTES));
    slow.send(format!("get {}\r\n", ["large"; REPLIES].join(" ")));
    eventually(PATIENCE, || {
        let stats = operator.stats_of("clients");
        stats.text("1:addr") == address(&slow) && stats.number("1:unsent_bytes") > 0
    });
    slow
}

#[test]
fn the_backed_up_come_first_and_then_the_busiest() {
    on_each_server(&[], |server| {
        let (mut operator, mut busy) = (server.client(), server.client());
        let _idle = [(); 30].map(|()| server.client());
        let _slow = backed_up(server, &mut operator);
        let keys = numbered("k", 20_000);
        assert_eq!(busy.get_many(&keys), []);
        eventually(PATIENCE, || operator.stats_of("clients").number("2:bytes_out") == "END\r\n".len() as u64);
        let stats = operator.stats_of("clients");
        assert_eq!(stats.text("2:addr"), address(&busy));
        let sent = format!("get {}\r\n", keys.join(" ")).len() as u64;
        assert_eq!(
            ["requests", "bytes_in", "unsent_bytes"].map(|name| stats.number(&format!("2:{name}"))),
            [20_000, sent, 0]
        );
        assert!(stats.number("2:age") < 60 && stats.text("2:rate").parse::<f64>().unwrap() > 0.0);
        assert!(stats.contains_key("21:addr") && !stats.contains_key("22:addr"), "{stats:?}");
    });
}

#[test]
fn a_get_is_timed_while_its_client_still_has_to_read_it() {
    on_each_server(&[], |server| {
        let mut operator = server.client();
        let mut slow = backed_up(server, &mut operator);
        assert_eq!(operator.stats_of("latency").number("get_count"), 1);
        assert_eq!(operator.line("stats reset"), "RESET");
        assert_eq!(slow.read_values().len(), REPLIES);
        assert_eq!(slow.line("mn"), "MN");
        let stats = operator.stats_of("latency");
        assert_eq!([stats.number("get_count"), stats.number("client_wait_count")], [0, 1]);
    });
}

#[test]
fn close_client_closes_one_connection_whatever_it_is_doing() {
    on_each_server(&[], |server| {
        let (mut operator, mut bystander) = (server.client(), server.client());
        let mut slow = backed_up(server, &mut operator);
        let descriptor = operator.stats_of("clients").number("1:cfd");
        assert_eq!(operator.line(&format!("close_client {descriptor}")), "OK");
        assert!(slow.read_until_closed().len() < REPLIES * VALUE_BYTES);

        for (request, reply, then) in
            [("mn", "MN", ""), ("watch", "OK", ""), ("mn", "MN", "set k 0 0 90000\r\nabc")]
        {
            let mut client = server.client();
            assert_eq!(client.line(request), reply);
            client.send(then);
            let command = format!("close_client {}", address(&client));
            assert_eq!([operator.line(&command), operator.line(&command)], ["OK", "NOT_FOUND"]);
            assert_eq!(client.read_until_closed(), b"");
        }
        assert_eq!(operator.line("close_client somebody"), "CLIENT_ERROR bad command line format");
        assert_eq!(operator.line(&format!("close_client {}", address(&operator))), "OK");
        assert_eq!(operator.read_until_closed(), b"");
        let stats = bystander.stats();
        assert_eq!(
            ["curr_connections", "log_watchers", "transit_bytes"].map(|name| stats.number(name)),
            [1, 0, 0]
        );
    });
}

#[test]
fn close_client_is_refused_where_flush_all_is() {
    assert_eq!(
        Server::start(&["-t", "1", "-F"]).client().line("close_client 9"),
        "CLIENT_ERROR close_client not allowed"
    );
}

#[test]
fn a_client_that_connects_for_each_page_and_stores_nothing_is_found() {
    let server = Server::start(&["-t", "2"]);
    let mut operator = server.client();
    operator.set_all((0..30).map(|number| (format!("stored{number}:k"), "v")));
    for _ in 0..100 {
        let mut visitor = server.client();
        assert_eq!(visitor.get_many(&numbered("page:", 4)), []);
        visitor.send("delete lock:1 noreply\r\n".repeat(40) + "quit\r\n");
        assert_eq!(visitor.read_until_closed(), b"");
    }
    let clients = operator.stats_of("clients");
    assert_eq!(clients.text("1:addr"), "127.0.0.1");
    assert_eq!(["1:closed_connections", "1:requests"].map(|name| clients.number(name)), [100, 4500]);
    let prefixes = operator.stats_of("prefixes");
    assert_eq!(["21:prefix", "22:prefix"].map(|name| prefixes.text(name)), ["lock", "page"]);
    assert_eq!(["22:reads", "22:bytes"].map(|name| prefixes.number(name)), [400, 0]);
    assert!((2000..8000).contains(&prefixes.number("21:writes")), "{prefixes:?}");
}
