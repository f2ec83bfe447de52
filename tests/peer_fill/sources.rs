//! Logins, TLS, and sources that are down, refuse or make no sense.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::{fs, thread};

use shardcached::base::following::MARK;
use shardcached::base::operation::{Item, NEVER};
use shardcached::store::Portable;
use shardcached::transfer::formats::{feed, frame};

use crate::support::{PATIENCE, Port, Server, eventually};
use crate::{await_state, readiness, start, start_from};

#[track_caller]
fn assert_working_and_not_ready(source: SocketAddr, flags: &str, cause: &str) {
    let metrics = Port::reserve();
    let node = start_from(source, &format!("--metrics 127.0.0.1:{metrics} {flags}"));
    let mut client = node.client();
    eventually(PATIENCE, || node.log().contains(cause));
    await_state(&mut client, "failed");
    client.set("own", "v");
    assert_eq!((client.stat("curr_items"), readiness(&metrics)), (1, "503".into()));
    assert_eq!((client.line("warm_stop"), readiness(&metrics)), ("OK".into(), "200".into()));
    assert!(!node.log().contains("secret"));
}

/// It has no mark. It gives each further request the next answer, and closes at an empty one or after the last.
/// It goes on listening.
pub fn mock(answers: Vec<Vec<u8>>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let mut answers = answers.into_iter().peekable();
        for socket in listener.incoming().map(Result::unwrap) {
            for request in BufReader::new(&socket).lines().map_while(Result::ok) {
                let answer = match &request[..] {
                    "stats" => b"END\r\n".into(),
                    _ if request.contains(MARK) => b"EN\r\n".into(),
                    _ => answers.next().unwrap_or_default(),
                };
                if answer.is_empty() || (&socket).write_all(&answer).is_err() || answers.peek().is_none() {
                    break;
                }
            }
        }
    });
    address
}

fn feed_of(frames: &[u8]) -> Vec<u8> {
    let mut all = Vec::new();
    frame::put(&mut all, feed::STATUS, &feed::FeedStatus { is_copying: true, ..Default::default() }.encode());
    [format!("FEED {}\r\n", all.len() + frames.len()).as_bytes(), &all, frames, b"\r\n"].concat()
}

#[test]
fn only_an_empty_address_leaves_a_cold_node_ready() {
    let (nobody, metrics) = (Port::reserve(), Port::reserve());
    let node = start_from(nobody.address(), &format!("--metrics 127.0.0.1:{metrics}"));
    await_state(&mut node.client(), "source_gone");
    assert_eq!(readiness(&metrics), "200");
    assert_working_and_not_ready(start("-X").address(), "", "it refuses: CLIENT_ERROR replicate not allowed");
    assert_working_and_not_ready(
        mock(vec![b"OK 1\r\n".into(), b"FEED 100\r\nabc".into()]),
        "",
        "closed the connection",
    );
}

#[test]
fn a_source_that_makes_no_sense_leaves_a_cold_node() {
    let item = Item { inline: b"v", value_len: 1, expiry: NEVER, ..Item::default() };
    let mut good = Vec::new();
    feed::put_item(&mut good, false, &Portable { key: b"k", item, used: false, protected: false }, None);
    let mut stub = good.clone();
    stub[frame::HEAD_BYTES + 1] |= 1 << 5;
    let after_an_item = |answer: Vec<u8>| vec![b"OK 1\r\n".into(), feed_of(&good), answer];
    let listing = |line: &str| ["ERROR\r\n", line].map(Vec::from).into();
    let cases = [
        vec![b"HTTP/1.1 400 Bad Request\r\n".into()],
        vec![vec![0xff; 5000]],
        vec![b"OK 900\r\n".into()],
        after_an_item(b"FEED 99999999999\r\n".into()),
        after_an_item(b"FEED 3\r\nabc\r\n".into()),
        after_an_item(feed_of(&good[..good.len() - 1])),
        after_an_item(feed_of(&[&frame::head(feed::COPY, 30)[..], &[0; 30]].concat())),
        after_an_item(feed_of(&frame::head(feed::REMOVAL, 0))),
        after_an_item(feed_of(&frame::head(99, 0))),
        after_an_item(feed_of(&stub)),
        listing("key=k\n"),
        listing(&format!("key={} exp=-1 cas=1 fetch=yes size=1\n", "k".repeat(251))),
    ];
    for answers in cases {
        assert_working_and_not_ready(mock(answers), "", "cannot follow");
    }
}

#[test]
fn the_login_comes_from_a_file_and_goes_only_to_a_source_that_wants_one() {
    let directory = tempfile::tempdir().unwrap();
    let file = |name: &str, text: &str| {
        fs::write(directory.path().join(name), text).unwrap();
        directory.path().join(name).display().to_string()
    };
    let source = start(&format!("-Y {}", file("users", "bob:other\nann:secret word\n")));
    let mut writer = source.client();
    writer.set("login", "bob other");
    writer.set("k", "v");
    assert_working_and_not_ready(source.address(), "", "it refuses: CLIENT_ERROR unauthenticated");
    let wrong = format!("--warm-login {}", file("wrong", "ann:secret"));
    assert_working_and_not_ready(source.address(), &wrong, "it refuses: CLIENT_ERROR authentication failure");

    let (login, open_source) =
        (format!("--warm-login {}", file("login", "\r\nann:secret word\r\n")), start(""));
    for (source, items) in [(&source, 1), (&open_source, 0)] {
        let node = start_from(source.address(), &login);
        await_state(&mut node.client(), "following");
        assert_eq!(node.client().stat("curr_items"), items);
    }
    let mut node = Server::spawn(&[
        "--warm-from",
        &source.address().to_string(),
        "--warm-login",
        &file("bad", "secret"),
    ]);
    assert!(
        !node.wait().success()
            && node.log().contains("expected user:password")
            && !node.log().contains("secret")
    );
}

#[test]
fn tls_checks_the_source_and_shows_a_certificate() {
    let directory = tempfile::tempdir().unwrap();
    let [server, client, stranger] = ["server", "client", "stranger"].map(|name| {
        // An authority's own certificate, as `openssl req -x509` makes one.
        let mut parameters = rcgen::CertificateParams::new(["127.0.0.1".into()]).unwrap();
        parameters.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let (key, path) = (rcgen::KeyPair::generate().unwrap(), directory.path().join(name));
        fs::write(&path, parameters.self_signed(&key).unwrap().pem() + &key.serialize_pem()).unwrap();
        path.display().to_string()
    });
    let plain = Port::reserve();
    let source = start(&format!(
        "-Z -o ssl_chain_cert={server},ssl_ca_cert={client},ssl_verify_mode=2 -l notls:127.0.0.1:{plain}"
    ));
    crate::support::Client::connect(plain.address()).set("k", vec![7; 100_000]);

    let node = start_from(source.address(), &format!("--warm-tls-ca {server} --warm-tls-cert {client}"));
    await_state(&mut node.client(), "following");
    assert_eq!(node.client().get("k"), Some(vec![7; 100_000]));
    assert_working_and_not_ready(
        source.address(),
        &format!("--warm-tls-ca {stranger} --warm-tls-cert {client}"),
        "certificate",
    );
    assert_working_and_not_ready(source.address(), &format!("--warm-tls-ca {server}"), "");
    assert_working_and_not_ready(source.address(), "", "");
}

#[test]
fn a_memcached_that_is_busy_is_asked_again() {
    let lists = [
        "BUSY currently processing crawler request\r\n",
        "OK\r\nERROR locked try again later\r\n",
        "OK\r\nEND\r\n",
    ];
    let answers = lists.into_iter().flat_map(|list| ["ERROR\r\n", list]).map(Vec::from);
    let node = start_from(mock(answers.chain([b"END\r\n".into()]).collect()), "");
    eventually(PATIENCE, || node.log().contains("copied 0 items"));
    eventually(PATIENCE, || node.log().contains("it says: BUSY"));
}

#[test]
fn a_key_that_an_old_memcached_cannot_be_asked_for_is_left_out() {
    let listing = "key=a%20b exp=-1 cas=1 fetch=no size=70\nkey=k exp=-1 cas=2 fetch=no size=70\nEND\r\n";
    let refusal = "CLIENT_ERROR invalid flag\r\n";
    let answers = [
        "ERROR\r\n",
        listing,
        refusal,
        "VA 1 f0 t-1 c2\r\nv\r\n",
        listing,
        refusal,
        listing,
        refusal,
        listing,
    ];
    let node = start_from(mock(answers.map(Vec::from).into()), "--warm-max-lag 99");
    eventually(PATIENCE, || node.log().contains("copied 1 items"));
    assert_eq!(node.client().get("k").unwrap(), b"v");
}

#[test]
fn a_copy_that_outlives_its_listed_expiry_still_goes_with_its_item() {
    let listing = "key=k exp=0 cas=1 fetch=no size=70\nEND\r\n";
    let answers = ["ERROR\r\n", listing, "VA 1 f0 t-1 c2\r\nv\r\n", "END\r\n", "END\r\n"];
    let node = start_from(mock(answers.map(Vec::from).into()), "--warm-max-lag 99");
    let mut client = node.client();
    eventually(PATIENCE, || client.stat("warm_changes") == 1 && client.stat("curr_items") == 0);
}

#[test]
fn copies_are_hidden_while_a_memcached_cannot_be_listed() {
    let copy = ["ERROR\r\n", "key=k exp=-1 cas=1 fetch=no size=70\nEND\r\n", "VA 1 f0 t-1 c1\r\nv\r\n"];
    // Each listing gets as far as its first line.
    let broken =
        ["key=k exp=-1 cas=1 fetch=no size=70\nBUSY\r\n", "ERROR\r\n"].into_iter().cycle().take(20_000);
    let node = start_from(mock(copy.into_iter().chain(broken).map(Vec::from).collect()), "--warm-max-lag 1");
    let mut client = node.client();
    eventually(PATIENCE, || client.stat("warm_hidden") == 1);
    assert_eq!((client.stat("curr_items"), client.get("k")), (1, None));
}
