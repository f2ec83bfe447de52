//! Which tenant a connection is in, and what edits of the file do to that.

use std::net::UdpSocket;
use std::process::Command;

use crate::support::binary::{Packet, opcode, status};
use crate::support::{Client, PATIENCE, Port, Server, eventually, on_each_driver, program};
use crate::{Files, Host, TENANTS, log_in, log_in_binary};

#[test]
fn a_bad_file_is_refused_with_its_line_and_the_old_one_stays() {
    let bad = "[tenants.shop]\nusers = ['shop']\nreserved_mb = 65\n";
    let files = Files::new(bad);
    for check in [&["--check-config"][..], &[]] {
        let mut server = Server::spawn(&[&["--tenants", &files.path("tenants.toml")], check].concat());
        assert_eq!(server.wait().code(), Some(1));
        assert!(server.log().contains("line 3: with this reserved_mb, 65 MiB"), "{}", server.log());
    }
    let host = Host::start(TENANTS, &[]);
    let (mut ops, mut reports) = (log_in(&host, "ops"), log_in(&host, "reports"));
    assert!(host.edit(bad).contains("keeping the old tenants"));
    assert_eq!(ops.stat("reload_failed"), 1);
    assert!(reports.line("delete k").contains("read-only"));
    assert!(host.edit(TENANTS).contains("reloaded"));
    assert_eq!(ops.stat("reload_failed"), 0);
}

#[test]
fn an_edit_closes_the_connections_whose_tenant_or_role_it_changes() {
    let port = Port::reserve();
    let listen = format!("listen = ['{}']\n", port.address());
    let host = Host::start(&format!("{TENANTS}{listen}"), &["-t", "2"]);
    let mut proxy = Client::connect(port.address());
    assert_eq!(proxy.line("mn"), "MN");
    let [mut ops, shop, reports, batch, mut other, blog] =
        ["ops", "shop", "reports", "batch", "other", "blog"].map(|user| log_in(&host, user));

    // No signal, as the file is followed anyway.
    host.files.write("admins = ['ops']\n[tenants.shop]\nusers = ['reports', 'blog']");
    for mut client in [proxy, shop, reports, batch, blog] {
        assert_eq!(client.read_until_closed(), b"");
    }
    assert_eq!((ops.line("verbosity 0"), other.line("mn")), ("OK".into(), "MN".into()));
    assert_eq!(Client::connect(port.address()).read_until_closed(), b"ERROR No tenant has this address\r\n");

    assert!(host.edit(&format!("[tenants.new]\n{listen}")).contains("reloaded"));
    assert_eq!(Client::connect(port.address()).line("mn"), "MN");
}

#[test]
fn max_connections_holds_for_logins_and_listeners_together() {
    let port = Port::reserve();
    let limited = format!("{TENANTS}max_connections = 2\nlisten = ['{}']", port.address());
    let host = Host::start(&limited, &["-t", "2"]);
    let (_first, mut second) = (log_in_binary(&host, "batch"), Client::connect(port.address()));
    assert_eq!(second.line("mn"), "MN");

    assert_eq!(Client::connect(port.address()).read_until_closed(), b"ERROR Too many open connections\r\n");
    let mut text = host.client();
    assert_eq!(text.store("set", "login", 0, "batch secret"), "ERROR Too many open connections");
    assert_eq!(text.read_until_closed(), b"");
    let login = Packet::new(opcode::SASL_AUTH, "PLAIN").with_value("\0batch\0secret");
    assert_eq!(host.client().call(&login).status, status::AUTH_ERROR);
    log_in(&host, "shop");

    drop(second);
    eventually(PATIENCE, || host.client().store("set", "login", 0, "batch secret") == "STORED");
}

#[test]
fn an_edit_adds_an_address_or_nothing_at_all() {
    on_each_driver(|io| {
        let (host, port) = (Host::start(TENANTS, &["-t", "3", "--io", io]), Port::reserve());
        log_in(&host, "batch").set("k", "batch");
        let line = host.edit(&format!("{TENANTS}listen = ['{}',\n'{}']", port.address(), host.address()));
        assert!(line.contains("line 11: cannot listen on") && line.contains("needs a restart"), "{line}");
        assert!(std::net::TcpStream::connect(port.address()).is_err());

        assert!(host.edit(&format!("{TENANTS}listen = ['{}']", port.address())).contains("reloaded"));
        // Enough for each shard to accept some.
        (0..200).for_each(|_| assert_eq!(Client::connect(port.address()).get("k").unwrap(), b"batch"));
        let name = format!("tcp:{}", port.address());
        assert!(Client::connect(port.address()).stats_of("conns").values().any(|value| *value == name));
    });
}

#[test]
fn a_connection_that_is_handed_over_keeps_its_tenant_and_its_role_or_closes() {
    let (files, [port, own]) = (Files::new(TENANTS), [(); 2].map(|()| Port::reserve()));
    let start = |file: Option<&str>| {
        let mut command = Command::new(program());
        command.args(["-t", "2", "-l", &port.address().to_string(), "--handover", &files.path("handover")]);
        command.args(["-Y", &files.path("passwords")]);
        command.args(file.map(|file| format!("--tenants={}", files.path(file))));
        let server = Server::spawn_exactly(&mut command, Port::reserve());
        eventually(PATIENCE, || server.log().contains("listening on"));
        server
    };
    let connect = |user: &str| {
        let mut client = Client::connect(port.address());
        client.set("login", format!("{user} secret"));
        client
    };
    let mut first = start(Some("tenants.toml"));
    files.write(&format!("{TENANTS}listen = ['{}']", own.address()));
    eventually(PATIENCE, || first.log().contains("reloaded"));
    let [mut shop, mut reports, mut blog, mut other] = ["shop", "reports", "blog", "other"].map(connect);
    let mut proxy = Client::connect(own.address());
    shop.set("k", "shop");
    proxy.set("k", "batch");
    other.set("k", "default");

    // The tenants get other numbers, and one user moves.
    let moved = TENANTS.replace("[tenants.shop]", "[tenants.blog]\nusers = ['blog']\n[tenants.shop]");
    std::fs::write(files.path("next.toml"), format!("{moved}listen = ['{}']", own.address())).unwrap();
    let mut second = start(Some("next.toml"));
    assert!(first.wait().success());
    assert_eq!(blog.read_until_closed(), b"");
    assert_eq!(
        [&mut shop, &mut reports, &mut proxy].map(|it| it.get("k").unwrap()),
        [&b"shop"[..], b"shop", b"batch"]
    );
    assert!(reports.line("delete k").contains("read-only"));
    assert_eq!(proxy.stat("curr_connections"), 1);

    let _third = start(None);
    assert!(second.wait().success());
    [shop, reports, proxy].iter_mut().for_each(|client| assert_eq!(client.read_until_closed(), b""));
    assert_eq!(other.get("k").unwrap(), b"default");
}

#[test]
fn a_datagram_belongs_to_the_tenant_of_its_address() {
    let (own, common) = (Port::reserve(), Port::reserve());
    let files = Files::new(&format!("[tenants.batch]\nlisten = ['{}']", own.address()));
    let _server = Server::start(&["--tenants", &files.path("tenants.toml"), "-U", &common.to_string()]);
    Client::connect(own.address()).set("k", "batch");
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    for (port, expected) in [(own, "VALUE k 0 5\r\nbatch\r\nEND\r\n"), (common, "END\r\n")] {
        let mut reply = [0; 100];
        socket.send_to(b"\0\0\0\0\0\x01\0\0get k\r\n", port.address()).unwrap();
        let len = crate::support::uninterrupted(|| socket.recv(&mut reply)).unwrap();
        assert_eq!(&reply[8..len], expected.as_bytes());
    }
}

#[test]
fn a_new_account_waits_for_a_usable_tenants_file_and_a_removed_one_does_not() {
    let host = Host::start(TENANTS, &[]);
    let mut batch = log_in(&host, "batch");
    let named = format!("{TENANTS}read_only_users = ['new']");
    assert!(host.edit(&format!("{named}\nmistake")).contains("keeping the old tenants"));
    std::fs::write(host.files.path("passwords"), "new:secret\nshop:secret").unwrap();
    assert_eq!(batch.read_until_closed(), b"");
    let is_let_in = || host.client().store("set", "login", 0, "new secret") == "STORED";
    assert!(!is_let_in());
    log_in(&host, "shop");
    host.edit(&named);
    eventually(PATIENCE, is_let_in);
    assert!(log_in(&host, "new").line("delete k").contains("read-only"));
}

#[test]
fn a_login_where_none_is_needed_is_not_stored_and_a_write_is_not_lost() {
    let port = Port::reserve();
    let _host = Host::start(&format!("{TENANTS}listen = ['{}']", port.address()), &[]);
    let connect = || Client::connect(port.address());
    connect().set("login", "batch secret");
    connect().set("plain", "two words");
    let mut client = connect();
    client.send("set silent 0 0 9 noreply\r\nshop item\r\n");
    assert_eq!(["silent", "plain", "login"].map(|key| client.get(key).is_some()), [true, true, false]);
}
