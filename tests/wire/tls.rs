//! TLS listeners, with certificates made for each test.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, CertifiedKey, DnType, IsCa, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::sign::{self, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{
    ClientConfig, ClientConnection, HandshakeKind, RootCertStore, StreamOwned, SupportedProtocolVersion,
};
use tempfile::TempDir;

use crate::metrics::scrape;
use crate::sandbox::refusing;
use crate::support::binary::{Packet, opcode};
use crate::support::{Client, PATIENCE, Port, Server, Signal, eventually, in_parallel, on_each_driver};
use crate::{noise, numbered};

pub type TlsStream = StreamOwned<ClientConnection, TcpStream>;

/// A certificate authority, and the files of a server that it has certified.
pub struct Authority {
    pub issuer: CertifiedIssuer<'static, KeyPair>,
    directory: TempDir,
}

impl Authority {
    pub fn new() -> Self {
        Self::with(|_| ())
    }

    pub fn with(adjust: impl FnOnce(&mut CertificateParams)) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, format!("test authority {}", fastrand::u64(..)));
        adjust(&mut params);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, directory: tempfile::tempdir().unwrap() };
        fs::write(authority.path("ca.pem"), authority.issuer.pem()).unwrap();
        authority.renew_server();
        authority
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn issue(&self) -> CertifiedKey<KeyPair> {
        let signing_key = KeyPair::generate().unwrap();
        let params = CertificateParams::new(["localhost".to_owned()]).unwrap();
        CertifiedKey { cert: params.signed_by(&signing_key, &self.issuer).unwrap(), signing_key }
    }

    /// Writes a new certificate and key for the server, and returns the certificate.
    pub fn renew_server(&self) -> Vec<u8> {
        let identity = self.issue();
        fs::write(self.path("cert.pem"), identity.cert.pem()).unwrap();
        fs::write(self.path("key.pem"), identity.signing_key.serialize_pem()).unwrap();
        identity.cert.der().to_vec()
    }

    pub fn file_options(&self) -> String {
        let [cert, key, ca] = ["cert.pem", "key.pem", "ca.pem"].map(|name| self.path(name));
        format!("ssl_chain_cert={},ssl_key={},ssl_ca_cert={}", cert.display(), key.display(), ca.display())
    }

    pub fn connect_as(
        &self,
        address: SocketAddr,
        version: &'static SupportedProtocolVersion,
        identity: Option<CertifiedKey<KeyPair>>,
    ) -> TlsStream {
        connect(address, self.client_config(version, identity))
    }

    fn client_config(
        &self,
        version: &'static SupportedProtocolVersion,
        identity: Option<CertifiedKey<KeyPair>>,
    ) -> Arc<ClientConfig> {
        self.config_with_chain(
            version,
            identity.map(|identity| (vec![identity.cert.into()], identity.signing_key)),
        )
    }

    pub fn config_with_chain(
        &self,
        version: &'static SupportedProtocolVersion,
        identity: Option<(Vec<CertificateDer<'static>>, KeyPair)>,
    ) -> Arc<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add(self.issuer.der().clone()).unwrap();
        #[allow(deprecated, reason = "rustls deprecates ring for lacking post-quantum key exchange")]
        let builder = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_protocol_versions(&[version]).unwrap().with_root_certificates(roots);
        let config = match identity {
            // Not `with_client_auth_cert`, which checks what the tests want to get wrong.
            Some((chain, key)) => {
                let key = builder.crypto_provider().key_provider.load_private_key(key.into()).unwrap();
                builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(sign::CertifiedKey::new(
                    chain, key,
                ))))
            }
            None => builder.with_no_client_auth(),
        };
        Arc::new(config)
    }

    fn client(&self, server: &Server) -> Client<TlsStream> {
        Client::over(self.connect_as(server.address(), &TLS13, None))
    }

    pub fn served_certificate(&self, server: &Server) -> Vec<u8> {
        let mut client = self.client(server);
        assert_eq!(client.line("mn"), "MN");
        client.stream().conn.peer_certificates().unwrap()[0].to_vec()
    }
}

pub fn connect(address: SocketAddr, config: Arc<ClientConfig>) -> TlsStream {
    let connection = ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap();
    StreamOwned::new(connection, Client::connect(address).into_stream())
}

fn with_tls(args: &[&str], test: impl Fn(&Authority, &Server)) {
    on_each_driver(|io| {
        let authority = Authority::new();
        let options = authority.file_options();
        test(&authority, &Server::start(&[&["--io", io, "-t", "3", "-Z", "-o", &options], args].concat()));
    });
}

pub fn is_served(mut stream: impl Read + Write) -> bool {
    let mut reply = [0; 4];
    stream.write_all(b"mn\r\n").and_then(|()| stream.read_exact(&mut reply)).is_ok() && reply == *b"MN\r\n"
}

#[test]
fn values_of_every_size_cross_intact_in_both_versions() {
    with_tls(&[], |authority, server| {
        in_parallel(4, |index| {
            let mut client =
                Client::over(authority.connect_as(server.address(), [&TLS12, &TLS13][index % 2], None));
            // A TLS record holds 16,384 bytes.
            for length in [0, 1, 16_360, 16_384, 16_385, 100_000, 1_000_000] {
                let key = format!("k{index}:{length}");
                client.set(&key, noise(length));
                assert!(client.get(&key) == Some(noise(length)), "{key}");
            }
        });
    });
}

#[test]
fn a_pipeline_whose_replies_outgrow_the_socket_stays_in_order() {
    with_tls(&[], |authority, server| {
        let mut client = authority.client(server);
        let items: Vec<_> =
            numbered("k", 1000).into_iter().zip((0..).map(|index| noise(index * 30))).collect();
        client.set_all(items.iter().map(|(key, value)| (key.clone(), value)));
        client.send(items.iter().map(|(key, _)| format!("get {key}\r\n")).collect::<String>());
        for item in items {
            assert!(client.read_values() == [item]);
        }
    });
}

#[test]
fn small_replies_that_fill_the_socket_all_arrive() {
    // With -R, each send is one record of four replies, until the socket takes only a part of one.
    with_tls(&["-R", "4"], |authority, server| {
        let (mut client, mut watcher, value) =
            (authority.client(server), authority.client(server), noise(3_999));
        client.set("k", &value);
        client.send("get k\r\n".repeat(3_000));
        eventually(PATIENCE, || {
            watcher.lines("stats conns").iter().any(|line| line.ends_with("conn_mwrite"))
        });
        for _ in 0..3_000 {
            assert!(client.read_values() == [("k".to_owned(), value.clone())]);
        }
    });
}

#[test]
fn a_crowd_that_sends_more_than_a_turn_can_decrypt_loses_nothing() {
    with_tls(&["-t", "1"], |authority, server| {
        let mut clients: Vec<_> = (0..48).map(|_| authority.client(server)).collect();
        clients.iter_mut().for_each(|client| assert_eq!(client.line("mn"), "MN"));
        server.signal(Signal::SIGSTOP);
        for (index, client) in clients.iter_mut().enumerate() {
            let line = format!("set k{index} 0 0 {}\r\n", 40_000 + index);
            client.send([line.as_bytes(), &noise(40_000 + index), b"\r\n"].concat());
        }
        server.signal(Signal::SIGCONT);
        for (index, client) in clients.iter_mut().enumerate() {
            assert_eq!(client.read_line(), "STORED");
            assert!(client.get(&format!("k{index}")) == Some(noise(40_000 + index)));
        }
    });
}

#[test]
fn binary_is_detected_inside_tls() {
    with_tls(&[], |authority, server| {
        authority.client(server).set("k", "v");
        assert_eq!(authority.client(server).call(&Packet::new(opcode::GET, "k")).value, b"v");
    });
}

#[test]
fn plain_text_is_served_only_on_a_notls_listener() {
    let port = Port::reserve();
    with_tls(&["-l", &format!("notls:127.0.0.1:{port}")], |authority, server| {
        Client::connect(port.address()).set("k", "plain");
        let mut misdirected = server.client();
        misdirected.send("set k 0 0 5\r\nwrong\r\n");
        assert!(!misdirected.read_until_closed().starts_with(b"STORED"));
        assert_eq!(authority.client(server).get("k"), Some(b"plain".into()));
    });
}

#[test]
fn the_verify_mode_decides_which_clients_are_served() {
    // Served with: no certificate, the authority's, a stranger's.
    for (mode, expected) in [(0, [true, true, true]), (1, [true, true, false]), (2, [false, true, false])] {
        with_tls(&["-o", &format!("ssl_verify_mode={mode}")], |authority, server| {
            for version in [&TLS12, &TLS13] {
                let identities = [None, Some(authority.issue()), Some(Authority::new().issue())];
                let served = identities
                    .map(|identity| is_served(authority.connect_as(server.address(), version, identity)));
                assert_eq!(served, expected, "mode {mode}, {version:?}");
            }
        });
    }
}

#[test]
fn a_minimum_version_turns_older_clients_away() {
    with_tls(&["-o", "ssl_min_version=3"], |authority, server| {
        let served =
            [&TLS12, &TLS13].map(|version| is_served(authority.connect_as(server.address(), version, None)));
        assert_eq!(served, [false, true]);
    });
}

#[test]
fn refresh_certs_takes_a_good_certificate_and_keeps_it_over_a_bad_one() {
    with_tls(&[], |authority, server| {
        let mut operator = authority.client(server);
        let assert_every_shard_serves = |certificate: &[u8]| {
            let served = in_parallel(6, |_| authority.served_certificate(server));
            assert!(served.iter().all(|served| served == certificate));
        };
        let renewed = authority.renew_server();
        assert_eq!(operator.line("refresh_certs"), "OK");
        assert_every_shard_serves(&renewed);

        let for_another_key = authority.issue().cert.pem();
        for bad in ["not a certificate", &for_another_key] {
            fs::write(authority.path("cert.pem"), bad).unwrap();
            assert_ne!(authority.client(server).line("refresh_certs"), "OK");
            assert_every_shard_serves(&renewed);
        }
        assert_eq!(operator.line("mn"), "MN");
    });
}

#[test]
fn a_missing_certificate_stops_the_start() {
    let authority = Authority::new();
    fs::remove_file(authority.path("cert.pem")).unwrap();
    let mut server = Server::spawn(&["-Z", "-o", &authority.file_options()]);
    assert!(server.wait().code().is_some_and(|code| code != 0));
    assert!(server.log().contains("cert.pem"));
}

#[test]
fn a_hangup_takes_a_good_certificate_and_keeps_it_over_a_bad_one() {
    with_tls(&[], |authority, server| {
        let renewed = authority.renew_server();
        server.signal(Signal::SIGHUP);
        eventually(PATIENCE, || server.log().contains("reloaded the certificates"));
        assert_eq!(authority.served_certificate(server), renewed);

        fs::write(authority.path("cert.pem"), authority.issue().cert.pem()).unwrap();
        server.signal(Signal::SIGHUP);
        eventually(PATIENCE, || server.log().contains("keeping the old certificates"));
        assert_eq!(authority.served_certificate(server), renewed);
    });
}

#[test]
fn an_expired_certificate_gets_a_warning_and_shows_in_the_metrics_until_it_is_renewed() {
    let (authority, key) = (Authority::new(), KeyPair::generate().unwrap());
    let mut params = CertificateParams::default();
    params.not_after = rcgen::date_time_ymd(2020, 2, 3);
    fs::write(authority.path("cert.pem"), params.self_signed(&key).unwrap().pem()).unwrap();
    fs::write(authority.path("key.pem"), key.serialize_pem()).unwrap();
    let port = Port::reserve();
    let server = Server::start(&[
        "-t",
        "2",
        "-Z",
        "-o",
        &authority.file_options(),
        "--metrics",
        &port.address().to_string(),
    ]);
    let expiry = || scrape(&port)["shardcached_tls_certificate_expiry_timestamp_seconds"];
    assert_eq!(expiry(), 1_580_688_000.0);
    let warnings = || server.log().matches("expired at 2020-02-03").count();
    assert_eq!(warnings(), 1);
    server.signal(Signal::SIGHUP);
    eventually(PATIENCE, || warnings() == 2);
    authority.renew_server();
    server.signal(Signal::SIGHUP);
    eventually(PATIENCE, || expiry() > 2e9);
}

#[test]
fn a_session_is_resumed_however_many_have_begun_since() {
    let authority = Authority::new();
    let server = Server::start(&["-t", "2", "-Z", "-o", &authority.file_options()]);
    let handshake = |config: &Arc<ClientConfig>| {
        let mut stream = connect(server.address(), Arc::clone(config));
        assert!(is_served(&mut stream));
        stream.conn.handshake_kind().unwrap()
    };
    let early = [&TLS12, &TLS13].map(|version| authority.client_config(version, None));
    assert_eq!(early.each_ref().map(handshake), [HandshakeKind::Full; 2]);
    // More than rustls's cache of sessions holds.
    (0..300).for_each(|_| _ = handshake(&authority.client_config(&TLS13, None)));
    assert_eq!(early.each_ref().map(handshake), [HandshakeKind::Resumed; 2]);
}

#[test]
fn a_failed_send_closes_the_connection_even_in_the_handshake() {
    on_each_driver(|io| {
        let authority = Authority::new();
        let args = ["--io", io, "-t", "2", "-Z", "-o", &authority.file_options()];
        let server = refusing(libc::SYS_sendmsg, libc::ENOBUFS, || Server::start(&args));
        let error = authority.client(&server).into_stream().read_exact(&mut [0]).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::UnexpectedEof);
    });
}
