//! Every command treats an item on flash as it would one in RAM.

use std::io::Write;
use std::net::UdpSocket;

use crate::support::binary::{Packet, opcode};
use crate::support::{Client, PATIENCE, Port, Server, eventually, on_each_driver, uninterrupted};
use crate::{Home, count_held, fill, key, move_to_disk, value};

/// Each request has a key of its own, `K`, and a `get` of that key follows it.
const REQUESTS: &[&str] = &[
    "get K missing K",
    "gets K",
    "gat 100 K",
    "gats 100 K",
    "gat -1 K",
    "touch K 100",
    "delete K",
    "add K 0 0 1\r\nx",
    "set K 0 0 1\r\nx",
    "replace K 3 0 1\r\nx",
    "cas K 0 0 1 77\r\nx",
    "cas K 0 0 1 78\r\nx",
    "append K 0 0 2\r\nxy",
    "prepend K 0 0 2 noreply\r\nxy",
    "incr K 5",
    "decr K 5",
    "mg K v s f c h k Oabc",
    "mg K s f c",
    "mg K v q T30 u",
    "mg K v C77",
    "ms K 2 MA E5 c\r\nxy",
    "ms K 2 MP C1\r\nxy",
    "md K I\r\nmg K v",
    "md K x",
    "ma K v D3",
];
const LENGTHS: [usize; 8] = [512, 2000, 4095, 4096, 4097, 8192, 50_001, 300_000];

fn binary_requests(key: &str) -> [Packet; 6] {
    let increment = [&1u64.to_be_bytes()[..], &[0; 12]].concat();
    [
        Packet::new(opcode::GET, key),
        Packet::new(opcode::GETKQ, key),
        Packet::new(opcode::GAT, key).with_extras([0; 4]),
        Packet::new(opcode::TOUCH, key).with_extras([0; 4]),
        Packet::new(opcode::APPEND, key).with_value("xy"),
        Packet::new(opcode::INCREMENT, key).with_extras(increment),
    ]
}

/// All that the server answers, once `prepare` has had its way with the items.
fn transcript(server: &Server, prepare: impl FnOnce(&mut Client, u64)) -> (Vec<u8>, Vec<Packet>) {
    let (mut client, cases) = (server.client(), REQUESTS.len() + binary_requests("").len());
    for id in 0..cases * LENGTHS.len() {
        let bytes = [b"41 ", &value(id, LENGTHS[id / cases] - 3)[..]].concat();
        client.send(
            [format!("ms {} {} F7 E77\r\n", key(id), bytes.len()).as_bytes(), &bytes, b"\r\n"].concat(),
        );
        assert_eq!(client.read_line(), "HD");
    }
    prepare(&mut client, (cases * LENGTHS.len()) as u64);

    let (mut text, mut packets, mut binary) = (String::new(), Vec::new(), server.client());
    for id in 0..cases * LENGTHS.len() {
        let key = key(id);
        if let Some(request) = REQUESTS.get(id % cases) {
            text += &format!("{request}\r\nget K\r\n").replace('K', &key);
            continue;
        }
        let request = binary_requests(&key)[id % cases - REQUESTS.len()].clone();
        binary.send([request, Packet::new(opcode::GET, &key)].map(|packet| packet.encode()).concat());
        packets.extend([(); 2].map(|()| Packet { cas: 0, ..binary.read_packet() }));
    }
    client.send(text + "quit\r\n");
    (client.read_until_closed(), packets)
}

#[test]
fn replies_are_those_of_a_server_without_flash() {
    let expected = transcript(&Server::start(&["-t", "3"]), |_, _| {});
    on_each_driver(|io| {
        for routing in ["", "--always-forward"] {
            let home = Home::new();
            let server = home.start(&format!("-t 3 --io {io} {routing} -o ext_path=flash:64m"));
            assert!(transcript(&server, move_to_disk) == expected, "{routing}");
            assert!(server.client().stat("extstore_objects_read") > 200);
        }
    });
}

#[test]
fn only_a_request_that_needs_the_value_reads_the_disk() {
    let home = Home::new();
    let server = home.start("-t 2 -o ext_path=flash:16m");
    let mut client = server.client();
    fill(&mut client, 0..3, 9000);
    move_to_disk(&mut client, 3);
    let cases = [
        ("get missing", "END"),
        ("touch key:0 100", "TOUCHED"),
        ("mg key:0 s", "HD s9000"),
        ("add key:0 0 0 1\r\nx", "NOT_STORED"),
        ("delete key:1", "DELETED"),
        ("set key:2 0 0 1\r\nx", "STORED"),
    ];
    cases.into_iter().for_each(|(request, reply)| assert_eq!(client.line(request), reply));
    let stats = client.stats();
    let numbers = ["extstore_objects_read", "extstore_objects_used", "extstore_bytes_used"]
        .map(|name| stats.number(name));
    assert_eq!(numbers, [0, 1, 9000]);
    assert_eq!(client.get("key:0"), Some(value(0, 9000)));
    assert_eq!((client.stat("extstore_objects_read"), client.stat("get_extstore")), (1, 1));
}

#[test]
fn a_value_that_is_read_often_comes_back_unchanged() {
    let home = Home::new();
    let server = home.start("-t 2 -o ext_path=flash:16m");
    let mut client = server.client();
    assert_eq!(client.store("set", "key:0", 1000, value(0, 9000)), "STORED");
    fill(&mut client, 1..2, 9000);
    move_to_disk(&mut client, 2);
    let before = client.line("mg key:0 c s");
    (0..10).for_each(|_| assert_eq!(count_held(&mut client, 0..1, 9000), 1));
    assert_eq!((client.stat("recache_from_extstore"), client.stat("get_extstore")), (1, 3));
    assert_eq!((client.line("mg key:0 c s"), client.line("mg key:0 t").len()), (before, "HD t999".len()));

    assert_eq!(client.line("extstore recache_rate 0"), "OK");
    (0..10).for_each(|_| assert_eq!(count_held(&mut client, 1..2, 9000), 1));
    assert_eq!(client.stat("get_extstore"), 13);
    assert_eq!(client.line("extstore recache_rate 1"), "OK");
    (0..10).for_each(|_| assert_eq!(count_held(&mut client, 1..2, 9000), 1));
    assert_eq!(client.stat("get_extstore"), 14);
}

#[test]
fn values_of_several_megabytes_and_replies_over_udp_are_whole() {
    on_each_driver(|io| {
        let (home, port) = (Home::new(), Port::reserve());
        let server = home.start(&format!("-t 2 -I 6m -U {port} --io {io} -o ext_path=flash:128m"));
        let mut client = server.client();
        fill(&mut client, 0..3, 5_500_000);
        fill(&mut client, 3..4, 600);
        move_to_disk(&mut client, 4);
        assert_eq!(count_held(&mut client, 0..3, 5_500_000), 3);

        let (socket, mut reply) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 1400]);
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.send_to(b"\0\x01\0\0\0\x01\0\0get key:3\r\n", port.address()).unwrap();
        let len = uninterrupted(|| socket.recv(&mut reply)).unwrap();
        assert_eq!(reply[8..len], [b"VALUE key:3 0 600\r\n", &value(3, 600)[..], b"\r\nEND\r\n"].concat());
    });
}

#[test]
fn a_huge_multi_get_and_clients_that_do_not_read_stay_within_memory() {
    let home = Home::new();
    let server = home.start("-t 2 -m 32 -o ext_path=flash:256m");
    let mut client = server.client();
    fill(&mut client, 0..200, 800_000);
    let request = format!("get {}\r\n", (0..200).map(key).collect::<Vec<_>>().join(" "));
    let idlers = [(); 3].map(|()| server.client().into_stream());
    idlers.iter().for_each(|mut idler| idler.write_all(request.as_bytes()).unwrap());
    assert_eq!(count_held(&mut client, 0..200, 800_000), 200);
    drop(idlers);
    eventually(PATIENCE, || client.stat("transit_bytes") == 0);
    server.assert_peak_within(32 + 10, 2);
}

#[test]
fn watchers_dumps_and_metrics_know_of_the_tier() {
    let (home, port) = (Home::new(), Port::reserve());
    let server = home.start(&format!("-t 2 --metrics 127.0.0.1:{port} -o ext_path=flash:16m"));
    let (mut client, mut watcher) = (server.client(), server.client());
    assert_eq!(watcher.line("watch evictions"), "OK");
    fill(&mut client, 0..1, 9000);
    move_to_disk(&mut client, 1);
    let line = watcher.read_log_line();
    assert!(line.contains("type=extwrite key=key%3A0 ") && line.ends_with("size=9000"), "{line}");
    assert_eq!(client.lines("lru_crawler mgdump all\r\nget missing")[..3], ["OK", "mg key:0", "EN"]);

    assert_eq!(
        (count_held(&mut client, 0..2, 9000), client.stats_of("mrc").text("flash_hit_ratio")),
        (1, "0.333")
    );
    assert_eq!(client.stats_of("extstore").number("0:bytes"), 9000);
    let mut scraper = Client::connect(port.address());
    scraper.send("GET /metrics HTTP/1.0\r\n\r\n");
    let page = String::from_utf8(scraper.read_until_closed()).unwrap();
    assert!(page.contains("\nmemcached_extstore_bytes_used 9000\n"), "{page}");

    let manual = include_str!("../../docs/flash.md");
    let without = Server::start(&["-t", "1"]);
    for group in ["", "settings"] {
        let usual = without.client().stats_of(group);
        for name in client.stats_of(group).keys().filter(|name| !usual.contains_key(*name)) {
            assert!(manual.contains(&format!("`{name}`")), "{name} is not documented");
        }
    }
}

#[test]
fn me_and_metadump_give_the_size_of_the_item_wherever_its_value_is() {
    let home = Home::new();
    let server = home.start("-t 1 -o ext_path=flash:16m");
    let mut client = server.client();
    LENGTHS.iter().enumerate().for_each(|(id, &len)| client.set(&key(id), value(id, len)));
    let sizes = |client: &mut Client| {
        client.send("lru_crawler metadump all\r\n");
        let dump = std::iter::repeat_with(|| client.read_log_line());
        let mut lines: Vec<_> = dump.take_while(|line| !line.starts_with("END")).collect();
        lines.sort();
        lines.extend((0..LENGTHS.len()).map(|id| client.line(&format!("me {}", key(id)))));
        let words = lines.iter().flat_map(|line| line.split_whitespace());
        words.filter_map(|word| word.strip_prefix("size=")?.parse().ok()).collect::<Vec<usize>>()
    };
    let in_ram = sizes(&mut client);
    assert_eq!(in_ram.len(), 2 * LENGTHS.len());
    move_to_disk(&mut client, LENGTHS.len() as u64);
    assert_eq!(sizes(&mut client), in_ram);
}
