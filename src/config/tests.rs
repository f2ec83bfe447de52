use std::time::Duration;

use super::failure::Failure;
use super::flags::parse;
use super::settings::*;

/// Splits at spaces, except inside double quotes.
fn parsed(line: &str) -> Result<Config, Failure> {
    let words = line.split('"').enumerate().flat_map(|(index, part)| match index % 2 {
        0 => part.split_whitespace().collect(),
        _ => vec![part],
    });
    parse(["memcached"].into_iter().chain(words).map(Into::into))
}

/// How a command line differs from the defaults.
type ConfigChange = fn(&mut Config);

/// Compares every field but the notes, so that a flag that sets too much fails too.
fn assert_changes(cases: &[(&str, ConfigChange)]) {
    for (line, change) in cases {
        let config = parsed(line).unwrap_or_else(|failure| panic!("{line}: {failure}"));
        let mut expected = Config { notes: config.notes.clone(), ..Config::default() };
        change(&mut expected);
        assert_eq!(format!("{config:?}"), format!("{expected:?}"), "{line}");
    }
}

fn at(host: &str, port: Option<u16>) -> Listen {
    Listen { host: Some(host.into()), port, protocol: None, security: None }
}

fn hosts(hosts: &[&str]) -> Vec<Listen> {
    hosts.iter().map(|host| at(host, None)).collect()
}

fn tls(key: &str, ca_cert: Option<&str>, verify_mode: u8, tls13_only: bool) -> Option<Tls> {
    let ca_cert = ca_cert.map(Into::into);
    Some(Tls { chain_cert: "c.pem".into(), key: key.into(), ca_cert, verify_mode, tls13_only })
}

#[test]
fn each_flag_sets_its_field_under_both_names() {
    let cases: &[(&str, &str, ConfigChange)] = &[
        ("-p 1", "--port=1", |c| c.tcp_port = Some(1)),
        ("-U 2", "--udp-port=2", |c| (c.udp_port, c.tcp_port) = (Some(2), Some(2))),
        ("-s /s", "--unix-socket=/s", |c| c.unix_socket = Some("/s".into())),
        ("-a 0770", "--unix-mask=770", |c| c.unix_mask = 0o770),
        ("-l h", "--listen=h", |c| c.listen = hosts(&["h"])),
        ("-c 3", "--conn-limit=3", |c| c.connections_max = 3),
        ("-b 4", "--listen-backlog=4", |c| c.backlog = 4),
        ("-B ascii", "--protocol=ascii", |c| c.protocol = Protocol::Text),
        ("-R 5", "--max-reqs-per-event=5", |c| c.requests_per_round = Some(5)),
        ("-m 6", "--memory-limit=6m", |c| c.memory_bytes = 6 << 20),
        ("-I 1024", "--max-item-size=1K", |c| c.item_bytes_max = 1024),
        ("-M", "--disable-evictions", |c| c.evictions = false),
        ("-C", "--disable-cas", |c| c.cas = false),
        ("-e f", "--memory-file=f", |c| c.memory_file = Some("f".into())),
        ("-k", "--lock-memory", |c| c.lock_memory = true),
        ("-L", "--enable-largepages", |c| c.large_pages = true),
        ("-t 7", "--threads=7", |c| c.shards = Some(7)),
        ("-Y f", "--auth-file=f", |c| (c.auth_file, c.protocol) = (Some("f".into()), Protocol::Text)),
        ("-S", "--enable-sasl", |c| (c.sasl, c.protocol) = (true, Protocol::Binary)),
        ("-F", "--disable-flush-all", |c| c.flush_enabled = false),
        ("-X", "--disable-dumping", |c| c.dump_enabled = false),
        ("-A", "--enable-shutdown", |c| c.shutdown_enabled = true),
        ("-u me", "--user=me", |c| c.user = Some("me".into())),
        ("-d", "--daemon", |c| c.daemon = true),
        ("-P f", "--pidfile=f", |c| c.pid_file = Some("f".into())),
        ("-r", "--enable-coredumps", |c| c.core_dumps = true),
        ("-v", "--verbose", |c| c.verbosity = 1),
        ("-o track_sizes", "--extended=track_sizes", |c| c.track_sizes = true),
    ];
    for &(short, long, change) in cases {
        assert_changes(&[(short, change), (long, change)]);
    }
}

#[test]
fn options_and_our_own_flags_set_their_fields() {
    assert_changes(&[
        ("--cpus 4,0-2", |c| c.pinning = Pinning::Cpus(vec![4, 0, 1, 2])),
        ("--cpus 1 --no-pin", |c| c.pinning = Pinning::Off),
        ("--no-pin --cpus 1", |c| c.pinning = Pinning::Cpus(vec![1])),
        ("--io epoll --spin 20", |c| (c.io, c.spin) = (Io::Epoll, Duration::from_micros(20))),
        ("--no-compression", |c| c.compression = false),
        ("--always-forward", |c| c.always_forward = true),
        ("--io=uring --no-hot-copies", |c| (c.io, c.hot_copies) = (Io::Uring, false)),
        ("--metrics [::1]:9150", |c| c.metrics = Some(at("::1", Some(9150)))),
        ("--metrics :9150", |c| c.metrics = Some(Listen { host: None, ..at("", Some(9150)) })),
        ("-o idle_timeout=3", |c| c.idle_timeout = Some(Duration::from_secs(3))),
        ("-o idle_timeout=3,idle_timeout=0", |_| {}),
        ("-o no_maxconns_fast", |c| c.refuse_when_full = false),
        ("-o no_modern", |c| c.refuse_when_full = false),
        ("-o no_modern -o maxconns_fast", |_| {}),
        ("-Z -o ssl_chain_cert=c.pem,ssl_keyformat=1", |c| c.tls = tls("c.pem", None, 0, false)),
        ("--enable-ssl -o ssl_chain_cert=c.pem,ssl_min_version=3", |c| c.tls = tls("c.pem", None, 0, true)),
        ("-U 2 -p 0", |c| (c.udp_port, c.tcp_port) = (Some(2), None)),
        ("-p -1 -U -1", |c| (c.udp_port, c.tcp_port) = (Some(0), Some(0))),
        ("-S -Y f", |c| (c.sasl, c.auth_file) = (true, Some("f".into()))),
        ("-m 2048 -I 1024m", |c| (c.memory_bytes, c.item_bytes_max) = (2 << 30, 1 << 30)),
    ]);
}

#[test]
fn every_form_of_getopt_is_taken() {
    assert_changes(&[
        ("-vm16", |c| (c.verbosity, c.memory_bytes) = (1, 16 << 20)),
        ("-vvv", |c| c.verbosity = 3),
        ("-dv -v", |c| (c.daemon, c.verbosity) = (true, 2)),
        ("--verbose=2", |c| c.verbosity = 2),
        ("--verbose 2", |c| c.verbosity = 1),
        ("--memory-l 16 --thr=2", |c| (c.memory_bytes, c.shards) = (16 << 20, Some(2))),
        ("-m 16 -M -m 32 -M", |c| (c.memory_bytes, c.evictions) = (32 << 20, false)),
        ("stray -p 1 words -- -p 2", |c| c.tcp_port = Some(1)),
        ("\"-P /run/a b\" \"-B binary\"", |c| {
            (c.pid_file, c.protocol) = (Some("/run/a b".into()), Protocol::Binary);
        }),
        ("-D -", |c| c.prefix_delimiter = Some(b'-')),
        ("-u -d", |c| c.user = Some("-d".into())),
        ("-l a -l b;c, -l a", |c| c.listen = hosts(&["a", "b", "c"])),
    ]);
}

#[test]
fn listeners_take_ports_and_prefixes() {
    assert_changes(&[
        ("-l h:1,[::1]:2,fe80::1", |c| {
            c.listen = vec![at("h", Some(1)), at("::1", Some(2)), at("fe80::1", None)]
        }),
        ("-l *:1", |c| c.listen = vec![Listen { host: None, ..at("", Some(1)) }]),
        ("-l tagged,protos,mtls1", |c| c.listen = hosts(&["tagged", "protos", "mtls1"])),
        ("-l proto[binary]:tag[a]:h:1,tag_b_:i", |c| {
            c.listen = vec![Listen { protocol: Some(Protocol::Binary), ..at("h", Some(1)) }, at("i", None)];
        }),
        ("-Y f -l proto[negotiating]:h", |c| {
            (c.auth_file, c.protocol) = (Some("f".into()), Protocol::Text);
            c.listen = vec![Listen { protocol: Some(Protocol::Text), ..at("h", None) }];
        }),
        ("-Z -o ssl_chain_cert=c.pem,ssl_ca_cert=a -l btls:h,mtls:i", |c| {
            c.tls = tls("c.pem", Some("a"), 0, false);
            c.listen = hosts(&["h", "i"]);
            c.listen[0].security = Some(Security::BasicTls);
            c.listen[1].security = Some(Security::MutualTls);
        }),
    ]);
}

#[test]
fn command_lines_of_real_deployments_are_understood() {
    fn grafana(c: &mut Config) {
        (c.memory_bytes, c.item_bytes_max, c.connections_max) = (8192 << 20, 5 << 20, 16384);
        (c.verbosity, c.user) = (1, Some("11211".into()));
    }
    assert_changes(&[
        // The official container image, Debian, RHEL
        ("", |_| {}),
        ("-m 64 -p 11211 -u memcache -l 127.0.0.1 -P /var/run/memcached/memcached.pid", |c| {
            (c.user, c.listen) = (Some("memcache".into()), hosts(&["127.0.0.1"]));
            c.pid_file = Some("/var/run/memcached/memcached.pid".into());
        }),
        ("-p 11211 -u memcached -m 64 -c 1024 -l 127.0.0.1,::1", |c| {
            (c.user, c.listen) = (Some("memcached".into()), hosts(&["127.0.0.1", "::1"]));
        }),
        // Bitnami
        (
            "-u memcached -p 11211 -v -l 0.0.0.0 -m 128 -c 2000 -t 4 -I 2m -S -e/cache-state/memory_file",
            |c| {
                (c.user, c.verbosity, c.listen) = (Some("memcached".into()), 1, hosts(&["0.0.0.0"]));
                (c.memory_bytes, c.connections_max, c.shards) = (128 << 20, 2000, Some(4));
                (c.item_bytes_max, c.sasl, c.protocol) = (2 << 20, true, Protocol::Binary);
                c.memory_file = Some("/cache-state/memory_file".into());
            },
        ),
        // Grafana's Mimir and Loki
        (r#""-m 8192" --extended=modern "-I 5m" "-c 16384" -v "-u 11211""#, grafana),
        (r#""-m 8192" --extended=modern,track_sizes "-I 5m" "-c 16384" -v "-u 11211""#, |c| {
            grafana(c);
            c.track_sizes = true;
        }),
        // OpenStack: Kolla, the manual install, Kubernetes
        ("-v -l 10.0.0.1 -p 11211 -c 5000 -U 0", |c| {
            (c.verbosity, c.listen, c.connections_max) = (1, hosts(&["10.0.0.1"]), 5000);
        }),
        ("-l 127.0.0.1,::1,controller", |c| c.listen = hosts(&["127.0.0.1", "::1", "controller"])),
        (
            "-vv -l 127.0.0.1,[::1],notls:10.0.0.1:11211 -Z -o ssl_chain_cert=c.pem -o ssl_key=k.pem \
             -o ssl_ca_cert=ca.pem,ssl_verify_mode=2",
            |c| {
                (c.verbosity, c.tls) = (2, tls("k.pem", Some("ca.pem"), 2, false));
                c.listen = hosts(&["127.0.0.1", "::1"]);
                c.listen.push(Listen { security: Some(Security::Plain), ..at("10.0.0.1", Some(11211)) });
            },
        ),
        // Puppet
        (
            "-t 8 -U 0 -s /s -a 0755 -I 2m -n 48 -f 1.25 -k -R20 -X --disable-flush-all --disable-watch \
             --memory-file=/m",
            |c| {
                (c.shards, c.unix_socket, c.unix_mask) = (Some(8), Some("/s".into()), 0o755);
                c.watch_enabled = false;
                (c.item_bytes_max, c.lock_memory, c.requests_per_round) = (2 << 20, true, Some(20));
                (c.dump_enabled, c.flush_enabled, c.memory_file) = (false, false, Some("/m".into()));
            },
        ),
        // Tuned large hosts
        ("-m88064 -c9216 -n 5 -f 1.05 -o modern,slab_chunk_max=16 -L --memory-file /m", |c| {
            (c.memory_bytes, c.connections_max, c.large_pages) = (88064 << 20, 9216, true);
            c.memory_file = Some("/m".into());
        }),
    ]);
}

#[test]
fn what_has_no_effect_gets_one_note() {
    let cases = [
        ("-f 1.05", "-f has no effect"),
        ("-n 5", "-n has no effect"),
        ("--napi-ids 3 -t 2", "-N 3 is more than the 2 shards"),
        ("-o hashpower=20 -o hashpower=22", "hashpower has no effect"),
        ("-o slab_automove", "slab_automove has no effect"),
        ("-o slab_automove=0", "slab_automove has no effect"),
        ("-o ext_wbuf_size=16", "sizes its own extents"),
        ("-o ext_item_size=900", "without ext_path"),
        ("-o ext_path=/data/file:9G:compact", "bucket \"compact\" has no effect"),
        ("-o relaxed_privileges", "relaxed_privileges has no effect"),
        ("-o ssl_chain_cert=c.pem", "not encrypted"),
        ("-Z -o ssl_chain_cert=c.pem,ssl_min_version=0", "TLS 1.2"),
        ("-Z -o ssl_chain_cert=c.pem -U 1", "unencrypted"),
        ("-s /s -l h", "-s turns the network off"),
        ("-l tag[a]:h", "tag"),
        ("stray", "ignoring \"stray\""),
    ];
    for (line, expected) in cases {
        let notes = parsed(line).unwrap().notes;
        assert!(matches!(&notes[..], [note] if note.contains(expected)), "{line}: {notes:?}");
    }
    assert_eq!(parsed("-m 64 -o track_sizes").unwrap().notes, [""; 0]);
}

#[test]
fn mistakes_get_memcacheds_exit_code_and_their_cause() {
    let cases = [
        ("--bogus", 1, "--bogus"),
        ("--memory 1", 1, "--memory"),
        ("-m", 1, "--memory-limit"),
        ("-m 4g", 1, "megabytes"),
        ("-m 1", 64, "half"),
        ("-I 33m", 64, "half"),
        ("-I 1023", 64, "1k"),
        ("-m 4096 -I 1025m", 64, "1024m"),
        ("-I 99999999999999999m", 64, "1024m"),
        ("-c 0", 1, "-c takes"),
        ("-c -1", 1, "-c takes"),
        ("-t 0", 1, "-t takes"),
        ("-t 1025", 1, "1024"),
        ("-R 0", 1, "-R takes"),
        ("-p 65536", 64, "65535"),
        ("-p 0", 64, "nothing to listen on"),
        ("-a 8", 1, "octal"),
        ("-B http", 64, "http"),
        ("-D \"\"", 1, "-D takes"),
        ("-Y \"\"", 1, "empty"),
        ("--io kqueue", 1, "kqueue"),
        ("--cpus 3-1", 1, "3-1"),
        ("--cpus 0-2,1", 1, "twice"),
        ("--metrics 9150", 1, "ADDR:PORT"),
        ("-o bogus", 1, "bogus"),
        ("-o hashpower", 1, "needs a value"),
        ("-o ext_path=/data/file", 1, "ext_path takes FILE:SIZE"),
        ("-o ext_path=/data/file:64", 1, "ext_path takes FILE:SIZE"),
        ("-o ext_path=/data/file:1m", 1, "of 4M or more"),
        ("-o ext_path=/data/file:99999999p", 1, "ext_path takes FILE:SIZE"),
        ("-o ext_path=a:8m,ext_path=a:9m", 1, "twice"),
        ("-o ext_item_size=big", 1, "takes a number"),
        ("-o proxy_config=routes.lua", 1, "no built-in proxy"),
        ("-o drop_privileges", 1, "not supported"),
        ("-o sock_cookie_id=1", 1, "firewall"),
        ("-o ssl_ciphers=HIGH", 1, "cipher suites are fixed"),
        ("-o ssl_keyformat=3", 1, "2 for DER"),
        ("--warm-from web:secret@cache:11211", 1, "in the file of --warm-login"),
        ("-o ssl_verify_mode=4", 1, "0 to 3"),
        ("-Z", 64, "ssl_chain_cert"),
        ("-Z -o ssl_chain_cert=c -p 0 -U 1", 64, "TCP port"),
        ("-Z -o ssl_chain_cert=c,ssl_verify_mode=2", 64, "ssl_ca_cert"),
        ("-Z -o ssl_chain_cert=c -l mtls:h", 64, "ssl_ca_cert"),
        ("-l notls:h", 71, "need -Z"),
        ("-l \"\"", 71, "no address"),
        ("-l [::1", 71, "bracket"),
        ("-l h:x", 71, "port"),
        ("-l proto[bogus]:h", 71, "protocol"),
        ("-S -U 1", 64, "UDP"),
        ("-Y f -U 1", 64, "UDP"),
        ("-S -B auto", 64, "only the binary"),
        ("-Y f -B binary", 64, "only the ascii"),
        ("-S -l proto[ascii]:h", 71, "only the binary"),
        ("-Y f -l proto[binary]:h", 71, "only the ascii"),
    ];
    for (line, code, cause) in cases {
        let failure = parsed(line).expect_err(line);
        assert!(failure.code == code && failure.message.contains(cause), "{line}: {failure:?}");
    }
}

#[test]
fn the_manual_page_and_the_completions_have_the_flags() {
    for kind in ["man", "bash", "zsh", "fish"] {
        let answer = parsed(&format!("--generate {kind}")).unwrap_err();
        let text = answer.message.replace("\\-", "-");
        assert!(answer.code == 0 && text.contains("memory-limit") && text.contains("check-config"), "{kind}");
    }
    assert!(parsed("--generate man").unwrap_err().message.contains(".B idle_timeout=SECONDS\nClose"));
    assert_eq!(parsed("--generate csh").unwrap_err().code, 1);
}

#[test]
fn help_names_what_is_supported_and_nothing_refused() {
    let [help, version, license] = ["-h", "-V", "-i"].map(|flag| parsed(flag).unwrap_err());
    assert_eq!([help.code, version.code, license.code], [0; 3]);
    assert!(version.message.contains(env!("CARGO_PKG_VERSION")));
    for feature in ["sasl", "enable-ssl", "unix-socket", "idle_timeout"] {
        assert!(help.message.contains(feature), "{feature}");
    }
    for refused in ["proxy_config", "drop_privileges", "ssl_ciphers"] {
        assert!(!help.message.contains(refused), "{refused}");
    }
}
