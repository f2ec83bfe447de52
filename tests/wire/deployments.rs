//! The command lines with which distributions, images and charts start memcached.
//!
//! Only ports, addresses, paths and user names are changed, to ones that a test may use.

use std::fs;
use std::net::Ipv6Addr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use crate::support::binary::{Packet, opcode, status};
use crate::support::{Client, PATIENCE, Port, Server, Signal, eventually, program};

/// A working directory that the user of `-u` may write to, with all that the command lines name.
fn furnished() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    fs::set_permissions(path("."), fs::Permissions::from_mode(0o777)).unwrap();
    symlink(program(), path("memcached")).unwrap();
    fs::write(path("passwords"), "web:secret\n").unwrap();
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    fs::write(path("cert.pem"), identity.cert.pem()).unwrap();
    fs::write(path("key.pem"), identity.signing_key.serialize_pem()).unwrap();
    directory
}

/// `_` between a flag and its value stands for a space within one argument.
fn start(directory: &Path, line: &str) -> Server {
    let line = match Port::reserve_on(Ipv6Addr::LOCALHOST.into()) {
        Ok(_) => line.to_owned(),
        Err(_) => line.replace(",::1", "").replace(",[::1]", ""),
    };
    let word =
        |word: &str| if word.get(2..3) == Some("_") { word.replacen('_', " ", 1) } else { word.into() };
    let mut command = Command::new(directory.join("memcached"));
    command.current_dir(directory).env("MEMCACHED_SASL_PWDB", "passwords");
    Server::spawn_with(command.args(line.split_whitespace().map(word)))
}

#[test]
fn each_starts_serves_and_stops() {
    let cases = [
        ("the official image", "", 64),
        ("Debian", "-m 64 -p 11211 -u nobody -l 127.0.0.1 -P memcached.pid", 64),
        ("RHEL", "-p 11211 -u nobody -m 64 -c 1024 -l 127.0.0.1,::1", 64),
        ("Bitnami", "-u nobody -p 11211 -v -m 128 -c 2000 -t 4 -I 2m -ememory_file", 128),
        ("Loki", "-m_8192 --extended=modern,track_sizes -I_5m -c_16384 -v -u_11211", 8192),
        ("Mimir", "-m_8192 --extended=modern -I_5m -c_16384 -v -u_11211", 8192),
        ("Kolla", "-v -l 127.0.0.1 -p 11211 -c 5000 -U 0", 64),
        ("OpenStack by hand", "-l 127.0.0.1,::1,localhost", 64),
        ("a tuned host", "-m88064 -c9216 -n 5 -f 1.05 -o modern,slab_chunk_max=16 -L --memory-file m", 88064),
    ];
    for (deployment, line, mebibytes) in cases {
        println!("as {deployment}");
        let directory = furnished();
        let mut server = start(directory.path(), line);
        server.wait_until_serving();
        let mut client = server.client();
        client.set("k", deployment);
        assert_eq!(client.get("k").unwrap(), deployment.as_bytes());
        assert_eq!(client.stat("limit_maxbytes"), mebibytes << 20);
        assert!(server.resident_bytes() < 256 << 20, "memory is taken on demand");
        assert_eq!(server.stop(Signal::SIGUSR1).code(), Some(0));
    }
}

#[test]
fn bitnami_with_a_password() {
    let directory = furnished();
    let mut server = start(directory.path(), "-u nobody -p 11211 -v -S");
    server.wait_until_serving();
    let mut client = server.client();
    for request in
        [Packet::new(opcode::SASL_AUTH, "PLAIN").with_value("\0web\0secret"), Packet::set("k", "v")]
    {
        assert_eq!(client.call(&request).status, status::OK);
    }
}

#[test]
fn openstack_on_kubernetes_has_a_plain_listener_beside_tls() {
    let (directory, plain) = (furnished(), Port::reserve());
    let line = format!(
        "-vv -l 127.0.0.1,[::1],notls:127.0.0.1:{plain} -Z -o ssl_chain_cert=cert.pem -o ssl_key=key.pem \
         -o ssl_ca_cert=cert.pem,ssl_verify_mode=2"
    );
    let mut server = start(directory.path(), &line);
    server.wait_until_serving();
    assert_eq!(Client::connect(plain.address()).stats_of("settings").text("ssl_verify_mode"), "2");
}

#[test]
fn puppet_on_a_unix_socket() {
    let directory = furnished();
    let line = "-t 8 -U 0 -s socket -a 0755 -I 2m -n 48 -f 1.25 -k -R20 -X --disable-flush-all \
                --disable-watch --memory-file=m";
    let _server = start(directory.path(), line);
    let connect = || UnixStream::connect(directory.path().join("socket"));
    eventually(PATIENCE, || connect().is_ok());
    let mut client = Client::over(connect().unwrap());
    client.set("k", "v");
    assert_eq!(client.line("flush_all"), "CLIENT_ERROR flush_all not allowed");
}

#[test]
fn loki_with_external_storage() {
    let directory = furnished();
    let line = "-m_256 -I_5m --extended=modern,track_sizes,ext_path=file:256M,ext_wbuf_size=16";
    let mut server = start(directory.path(), line);
    server.wait_until_serving();
    assert!(server.client().stat("extstore_limit_maxbytes") > 255 << 20);
}
