//! Which tenant a connection is in, and what edits of the file do to that.

use crate::support::binary::{Packet, opcode, status};
use crate::support::{Client, PATIENCE, Port, Server, eventually};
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
