//! The TLS files as people save them, whom they let in, and what a change to them does.

use std::fs;
use std::io::Read;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, SigningKey,
};
use rustls::pki_types::CertificateDer;
use rustls::version::{TLS12, TLS13};
use x509_cert::der::asn1::{AnyRef, BitStringRef};
use x509_cert::der::{Decode, Encode};

use crate::mount_secret;
use crate::support::{Client, PATIENCE, Server, Signal, eventually, on_each_driver, program};
use crate::tls::{Authority, connect, is_served};

fn start_strict(own: &Authority, io: &str) -> Server {
    Server::start(&["--io", io, "-t", "2", "-Z", "-o", &own.file_options(), "-o", "ssl_verify_mode=2"])
}

/// What `--check-config` says, if it fails.
fn complaint(options: &str) -> Option<String> {
    let output = Command::new(program()).args(["--check-config", "-Z", "-o", options]).output().unwrap();
    (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

/// With the uses for which it is trusted (0x30) or rejected (0xa0): clients (2) or servers (1).
fn trusted_certificate(authority: &Authority, list: u8, role: u8) -> String {
    let der =
        [authority.issuer.der(), &[0x30, 12, list, 10, 6, 8, 0x2b, 6, 1, 5, 5, 7, 3, role][..]].concat();
    format!(
        "-----BEGIN TRUSTED CERTIFICATE-----\n{}\n-----END TRUSTED CERTIFICATE-----\n",
        STANDARD.encode(der)
    )
}

#[test]
fn a_second_authority_is_trusted_or_its_line_is_named() {
    let (own, second) = (Authority::new(), Authority::new());
    let (first, pem) = (own.issuer.pem(), second.issuer.pem());
    let commented: String = pem.lines().map(|line| format!("# {line}\n")).collect();
    let files = [
        (format!("{first}\u{feff}{pem}"), true),
        (format!("{}{pem}", first.trim_end()), true),
        (format!("{first}subject=CN = second\n\n{}", pem.replace('\n', " \r\n  ")), true),
        (format!("{first}{pem}").replace('\n', " "), true),
        (format!("{first}{}", pem.replace(" CERTIFICATE", " TRUSTED CERTIFICATE")), true),
        (format!("{first}{}", trusted_certificate(&second, 0x30, 2)), true),
        (format!("{first}{commented}"), false),
    ];
    for (file, is_trusted) in files {
        fs::write(own.path("ca.pem"), &file).unwrap();
        let server = start_strict(&own, "auto");
        let served = [&own, &second]
            .map(|issuer| is_served(own.connect_as(server.address(), &TLS13, Some(issuer.issue()))));
        assert_eq!(served, [true, is_trusted], "{file}");
    }
    let unusable = [
        trusted_certificate(&second, 0x30, 1),
        trusted_certificate(&second, 0xa0, 2),
        pem.replace("CERTIFICATE", "PKCS7"),
        pem.replacen("-----BEGIN", "----BEGIN", 1),
        pem.replace("-----", "\u{2014}\u{2014}"),
        pem.chars().flat_map(|letter| [letter, '\0']).collect(),
        pem[..200].to_owned(),
        pem.replacen("MII", "M", 1),
        format!("second: {pem}"),
        format!("# second\n{pem}").replace('\n', " "),
    ];
    for rest in unusable {
        fs::write(own.path("ca.pem"), format!("{first}{rest}")).unwrap();
        let said = complaint(&own.file_options()).expect(&rest);
        assert!(said.contains(&format!("ca.pem\": line {}: ", first.lines().count() + 1)), "{rest}: {said}");
    }
}

#[test]
fn a_key_is_read_however_it_was_pasted_and_is_never_shown() {
    let own = Authority::new();
    let key = fs::read_to_string(own.path("key.pem")).unwrap();
    let der = KeyPair::from_pem(&key).unwrap().serialize_der();
    let pasted = [" ", "\\n", "\\r\\n", "", "\r"]
        .map(|line_end| format!("\"{}\"", key.replace('\n', line_end)).into());
    for file in pasted.into_iter().chain([der]) {
        fs::write(own.path("key.pem"), &file).unwrap();
        assert_eq!(complaint(&own.file_options()), None, "{}", file.escape_ascii());
    }

    let secret = &key.lines().nth(2).unwrap()[..12];
    let shows_key =
        |said: &str| said.contains(secret) || said.contains(&format!("{:?}", secret.as_bytes())[1..30]);
    let server = Server::start(&["-t", "1", "-vv", "-Z", "-o", &own.file_options()]);
    let mut operator = Client::over(own.connect_as(server.address(), &TLS13, None));
    let flat = key.replace('\n', " ");
    for damaged in [
        flat.replacen("KEY-----", "KEY", 1),
        flat.replace("END", "FIN"),
        key.replace('\n', "|"),
        key[..150].into(),
    ] {
        for name in ["key.pem", "cert.pem", "ca.pem"] {
            let good = fs::read(own.path(name)).unwrap();
            fs::write(own.path(name), &damaged).unwrap();
            for said in [complaint(&own.file_options()).expect(&damaged), operator.line("refresh_certs")] {
                assert!(said.contains(name) && !shows_key(&said), "{said}");
            }
            fs::write(own.path(name), good).unwrap();
        }
    }
    assert!(!shows_key(&server.log()));
    assert!(!shows_key(&complaint(&format!("{},ssl_key={key}", own.file_options())).unwrap()));
}

type Identity = (Vec<CertificateDer<'static>>, KeyPair);

fn issue(issuer: &Issuer<KeyPair>, adjust: impl FnOnce(&mut CertificateParams)) -> Identity {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    adjust(&mut params);
    (vec![params.signed_by(&key, issuer).unwrap().into()], key)
}

/// Signs the certificate again without its version and extensions, as `openssl x509 -req` makes it.
fn as_version_1((mut chain, key): Identity, signer: &KeyPair) -> Identity {
    let parts = Vec::<AnyRef>::from_der(&chain[0]).unwrap();
    let body = parts[0].decode_as::<Vec<AnyRef>>().unwrap()[1..7].to_vec().to_der().unwrap();
    let signature = BitStringRef::from_bytes(&signer.sign(&body).unwrap()).unwrap().to_der().unwrap();
    let parts = vec![AnyRef::from_der(&body).unwrap(), parts[1], AnyRef::from_der(&signature).unwrap()];
    chain[0] = parts.to_der().unwrap().into();
    (chain, key)
}

#[test]
fn the_clients_that_memcached_serves_are_served_and_no_others() {
    let expire = |params: &mut CertificateParams| params.not_after = rcgen::date_time_ymd(2020, 2, 3);
    let make_authority =
        |params: &mut CertificateParams| params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (own, stranger, expired) = (Authority::new(), Authority::new(), Authority::with(expire));
    let pinned = Authority::with(|params| params.is_ca = IsCa::ExplicitNoCa);
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "a leaf without constraints");
    let leaf = CertifiedIssuer::signed_by(params, KeyPair::generate().unwrap(), &stranger.issuer).unwrap();
    fs::write(own.path("ca.pem"), [&own, &expired, &pinned].map(|it| it.issuer.pem()).concat() + &leaf.pem())
        .unwrap();
    let server = start_strict(&own, "auto");

    let version_1 = |issuer: &Issuer<KeyPair>| as_version_1(issue(issuer, |_| ()), issuer.key());
    let through = |is_ca| {
        let mut params = CertificateParams::default();
        params.is_ca = is_ca;
        params.distinguished_name.push(DnType::CommonName, "intermediate");
        let intermediate =
            CertifiedIssuer::signed_by(params, KeyPair::generate().unwrap(), &own.issuer).unwrap();
        let (chain, key) = version_1(&intermediate);
        ([chain, vec![intermediate.der().clone()]].concat(), key)
    };
    let itself = |it: &Authority| {
        (vec![it.issuer.der().clone()], KeyPair::from_pem(&it.issuer.key().serialize_pem()).unwrap())
    };
    let for_servers = |params: &mut CertificateParams| {
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth]
    };
    for version in [&TLS12, &TLS13] {
        let cases = [
            ("v1", version_1(&own.issuer), true),
            ("v1 from an intermediate", through(IsCa::Ca(BasicConstraints::Unconstrained)), true),
            ("an authority", issue(&own.issuer, make_authority), true),
            ("the listed authority", itself(&own), true),
            ("a listed client", itself(&pinned), true),
            ("v1 from a stranger", version_1(&stranger.issuer), false),
            (
                "v1 with another's signature",
                as_version_1(issue(&own.issuer, |_| ()), stranger.issuer.key()),
                false,
            ),
            ("v1 without its key", (version_1(&own.issuer).0, KeyPair::generate().unwrap()), false),
            ("v1 that has expired", as_version_1(issue(&own.issuer, expire), own.issuer.key()), false),
            ("v1 from another client", through(IsCa::ExplicitNoCa), false),
            ("an unlisted authority", itself(&stranger), false),
            ("for servers only", issue(&own.issuer, for_servers), false),
            ("from an expired authority", issue(&expired.issuer, |_| ()), false),
            ("from a listed leaf", issue(&leaf, |_| ()), false),
            ("from a listed client", issue(&pinned.issuer, |_| ()), false),
        ];
        for (name, identity, expected) in cases {
            let stream = connect(server.address(), own.config_with_chain(version, Some(identity)));
            assert_eq!(is_served(stream), expected, "{name}, {version:?}");
        }
    }
}

#[test]
fn a_removed_authority_loses_its_connections_its_sessions_and_its_handshakes() {
    on_each_driver(|io| {
        let (own, removed) = (Authority::new(), Authority::new());
        fs::write(own.path("ca.pem"), own.issuer.pem() + &removed.issuer.pem()).unwrap();
        let server = start_strict(&own, io);
        let configs = |issuer: &Authority| {
            [&TLS12, &TLS13]
                .map(|version| own.config_with_chain(version, Some(issue(&issuer.issuer, |_| ()))))
        };
        let open = |config| connect(server.address(), config);
        let (revoked, mut kept) = (configs(&removed), configs(&own).map(open));
        // The second pair resumes the sessions of the first.
        let mut closed =
            [revoked.clone(), revoked.clone()].concat().into_iter().map(open).collect::<Vec<_>>();
        assert!(closed.iter_mut().chain(&mut kept).all(is_served));
        let mut halfway =
            [configs(&own), configs(&removed)].concat().into_iter().map(open).collect::<Vec<_>>();
        for stream in &mut halfway {
            stream.conn.write_tls(&mut stream.sock).unwrap();
            crate::support::uninterrupted(|| stream.sock.peek(&mut [0])).unwrap();
        }

        fs::write(own.path("ca.pem"), own.issuer.pem()).unwrap();
        server.signal(Signal::SIGHUP);
        for mut stream in closed {
            assert_eq!(stream.read_to_end(&mut Vec::new()).unwrap(), 0);
        }
        assert!(kept.iter_mut().all(is_served));
        assert_eq!(halfway.into_iter().map(is_served).collect::<Vec<_>>(), [true, true, false, false]);
        assert_eq!(revoked.map(open).map(is_served), [false; 2]);
    });
}

#[test]
fn a_renewed_authority_keeps_its_connections() {
    let mut params = CertificateParams::default();
    let (own, removed) = (Authority::with(|own| params = own.clone()), Authority::new());
    fs::write(own.path("ca.pem"), own.issuer.pem() + &removed.issuer.pem()).unwrap();
    let server = start_strict(&own, "auto");
    let open = |by: &Authority| own.connect_as(server.address(), &TLS13, Some(by.issue()));
    let [mut kept, mut closed] = [&own, &removed].map(open);
    assert!(is_served(&mut kept) && is_served(&mut closed));

    let seconds = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    let renewed_at = seconds() + 1;
    params.not_before = (UNIX_EPOCH + Duration::from_secs(renewed_at)).into();
    eventually(PATIENCE, || seconds() >= renewed_at);
    fs::write(own.path("ca.pem"), params.self_signed(own.issuer.key()).unwrap().pem()).unwrap();
    server.signal(Signal::SIGHUP);
    assert_eq!(closed.read_to_end(&mut Vec::new()).unwrap(), 0);
    assert!((0..3).all(|_| is_served(&mut kept)));
}

#[test]
fn certificates_follow_a_swapped_link_and_a_failure_shows_until_it_is_mended() {
    let own = Authority::new();
    let mount = |certified: &rcgen::CertifiedKey<KeyPair>, key: &KeyPair| {
        mount_secret(&own.path(""), &[("tls.crt", &certified.cert.pem()), ("tls.key", &key.serialize_pem())]);
    };
    let [first, second] = [(); 2].map(|()| own.issue());
    mount(&first, &first.signing_key);
    let options =
        format!("ssl_chain_cert={},ssl_key={}", own.path("tls.crt").display(), own.path("tls.key").display());
    let server = Server::start(&["-t", "2", "-Z", "-o", &options]);
    let mut operator = Client::over(own.connect_as(server.address(), &TLS13, None));
    assert_eq!(operator.stat("reload_failed"), 0);

    mount(&second, &first.signing_key);
    eventually(PATIENCE, || operator.stat("reload_failed") == 1);
    assert_eq!(own.served_certificate(&server), first.cert.der().to_vec());
    mount(&second, &second.signing_key);
    eventually(PATIENCE, || own.served_certificate(&server) == second.cert.der().to_vec());
    assert_eq!(operator.stat("reload_failed"), 0);
}
