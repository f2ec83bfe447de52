//! Tenants on one server, each held against a twin server that it has to itself.
//!
//! All tenants use the same few keys at the same time, so any reply that differs from the twin's is a leak. What
//! a read-only user is refused never reaches the twin, so any change that it has made shows too.

use shardcached::access::{Accounts, Entrance, password_file};
use shardcached::base::tenant::TENANTS_MAX;
use shardcached::config::{Config, Surroundings, TenantsFile};
use shardcached::store::Pool;

use crate::cluster::{Client, Cluster, SECOND_MICROS};

const FILE: &str = "admins = ['ops']
    [tenants.default]
    read_only_users = ['guest']
    [tenants.shop]
    users = ['shop']
    read_only_users = ['reports']
    [tenants.batch]
    listen = ['localhost:1']";
/// Each with the number of its twin, and whether it may write. The one without a name uses the listener.
const USERS: [(&str, usize, bool); 5] =
    [("other", 0, true), ("guest", 0, false), ("shop", 1, true), ("reports", 1, false), ("", 2, true)];
const READ_ONLY: &str = "CLIENT_ERROR permission denied: this user is read-only\r\n";
const ADMINS_ONLY: &str = "CLIENT_ERROR permission denied: only for admins\r\n";

/// `K` is a key, `B` one in base64, and `V` a value's length, with the value after the line.
const READS: [&str; 9] = [
    "get K",
    "get K K K",
    "gets K K",
    "mn",
    "version",
    "me K",
    "mg K v k f s t",
    "mg B b v q O7",
    "mg K v u",
];
#[rustfmt::skip]
const CHANGES: [&str; 38] = [
    "set K 1 0 V", "set K 0 3 V noreply", "add K 2 0 V", "replace K 3 0 V", "append K 0 0 V", "prepend K 0 0 V noreply",
    "cas K 0 0 V 0", "delete K", "delete K noreply", "incr K 5", "decr K 2 noreply", "touch K 2", "gat 2 K K K",
    "gats 0 K", "mg K v T4", "mg K N3 v q", "mg K R9 v", "ms K V", "ms B V b q F7", "ms K V ME T2", "ms K V MA N3",
    "ms K V MP q", "ms K V MR I", "md K", "md K I T9", "md K x q", "md B b", "ma K", "ma K N0 J4 v", "ma K MD q T3",
    "set K 0 0 V", "set K 0 0 V", "ms K V", "md K I", "flush_all", "flush_all 2 noreply", "delete_prefix k1",
    "delete_prefix k2 noreply",
];
#[rustfmt::skip]
const FOR_ADMINS: [&str; 13] = [
    "cache_memlimit 8", "shutdown", "verbosity 1", "refresh_certs", "replicate start 1", "replicate start 2",
    "replicate open 7", "replicate next 9", "replicate tenant 1", "warm_stop", "extstore item_size 9", "stats shards",
    "stats extstore",
];
const BINARY_READS: [u8; 6] = [0x00, 0x09, 0x0a, 0x0b, 0x0c, 0x0d];
#[rustfmt::skip]
const BINARY_CHANGES: [u8; 23] = [
    0x01, 0x02, 0x03, 0x04, 0x05, 0x06, 0x08, 0x0e, 0x0f, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x18, 0x19, 0x1a, 0x1c, 0x1d,
    0x1e, 0x23, 0x24,
];

fn packet(head: [u8; 2], status: u8, [extras, key, value]: [&[u8]; 3]) -> Vec<u8> {
    let body_len = (extras.len() + key.len() + value.len()) as u32;
    let lens = [0, key.len() as u8, extras.len() as u8, 0, 0, status];
    [&head[..], &lens, &body_len.to_be_bytes(), &[0; 12], extras, key, value].concat()
}

fn key(random: &mut fastrand::Rng) -> String {
    // The longest, and one that begins with what could be another tenant's tag.
    [String::from("k1"), "k1".into(), "k2".into(), "k".repeat(250), "\u{1}\0k1".into()][random.usize(..5)]
        .clone()
}

fn value(random: &mut fastrand::Rng) -> String {
    let len =
        if random.u8(..8) == 0 { [5_000, 20_000, 70_000][random.usize(..3)] } else { random.usize(1..4) };
    random.digit(10).to_string().repeat(len)
}

fn text(pattern: &str, random: &mut fastrand::Rng) -> Vec<u8> {
    let (value, mut block) = (value(random), String::new());
    let word = |word| match word {
        "K" => key(random),
        "B" => ["azE=", "AQBrMQ=="][random.usize(..2)].into(),
        "V" => {
            block = format!("{value}\r\n");
            value.len().to_string()
        }
        _ => word.to_owned(),
    };
    (pattern.split(' ').map(word).collect::<Vec<_>>().join(" ") + "\r\n" + &block).into()
}

fn binary(opcode: u8, random: &mut fastrand::Rng) -> Vec<u8> {
    let (key, value) = (key(random), value(random));
    let (key, value, ttl) = (key.as_bytes(), value.as_bytes(), &[0, 0, 0, 3][..]);
    let parts: [&[u8]; 3] = match opcode {
        0x01..=0x03 | 0x11..=0x13 => [&[0; 8], key, value],
        0x0e | 0x0f | 0x19 | 0x1a => [&[], key, value],
        0x05 | 0x06 | 0x15 | 0x16 => {
            [&[0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0], key, &[]]
        }
        0x1c..=0x24 => [ttl, key, &[]],
        0x08 | 0x18 | 0x0a | 0x0b => [&[], &[], &[]],
        _ => [&[], key, &[]],
    };
    packet([0x80, opcode], 0, parts)
}

fn start(config: Config, shards: usize, seed: u64) -> Cluster {
    let passwords = USERS[..4].iter().map(|it| it.0).chain(["ops"]).map(|user| format!("{user}:pw\n"));
    let accounts = Accounts::new(password_file::parse(passwords.collect::<String>().as_bytes()).unwrap());
    let pool = Pool::with_tenants(config.memory_bytes, shards, false, seed, true);
    let cluster = Cluster::with_pool(Config { sasl: true, ..config }, pool, Some(accounts));
    let file = TenantsFile::parse(FILE.as_bytes(), Surroundings::default()).unwrap();
    let sockets = [(Entrance::Stream(1), file.addresses().next().unwrap().entry.clone())];
    cluster.shared.tenancy.as_ref().unwrap().install(&file, &sockets);
    cluster
}

fn connect(cluster: &mut Cluster, shard: usize, user: &str, is_binary: bool) -> Client {
    let client = cluster.open_at(shard, user.is_empty().into());
    if is_binary && !user.is_empty() {
        let login = packet([0x80, 0x21], 0, [&[], b"PLAIN", format!("\0{user}\0pw").as_bytes()]);
        assert!(cluster.ask(client, &login).ends_with(b"Authenticated"));
    } else if !user.is_empty() {
        let login = format!("set a 0 0 {}\r\n{user} pw\r\n", user.len() + 3);
        assert_eq!(cluster.ask(client, login.as_bytes()), b"STORED\r\n");
    }
    client
}

fn lines(cluster: &mut Cluster, client: Client, request: &str) -> Vec<String> {
    let reply = cluster.ask(client, format!("{request}\r\n").as_bytes());
    String::from_utf8(reply).unwrap().lines().map(|line| line.trim_end().to_owned()).collect()
}

/// A request, and the reply that is due if the twin is not to be asked.
fn choose(is_binary: bool, may_write: bool, random: &mut fastrand::Rng) -> (Vec<u8>, Option<Vec<u8>>) {
    match (is_binary, random.u8(..10)) {
        (true, ..5) => (binary(random.choice(BINARY_READS).unwrap(), random), None),
        (true, _) => {
            let opcode = random.choice(BINARY_CHANGES).unwrap();
            let refusal = packet([0x81, opcode], 0x20, [&[], &[], b"Permission denied: read-only user"]);
            (binary(opcode, random), (!may_write).then_some(refusal))
        }
        (false, 0) => (text(random.choice(FOR_ADMINS).unwrap(), random), Some(ADMINS_ONLY.into())),
        (false, ..5) => (text(random.choice(READS).unwrap(), random), None),
        (false, _) => {
            let pattern = random.choice(CHANGES).unwrap();
            let refusal = if pattern.ends_with("noreply") { "" } else { READ_ONLY };
            (text(pattern, random), (!may_write).then(|| refusal.into()))
        }
    }
}

/// `me` shows sizes, which include the tag, and times of use, which the hot table blurs.
fn comparable(reply: &[u8]) -> String {
    let lines = reply.split_inclusive(|&byte| byte == b'\n').map(|line| line.escape_ascii().to_string());
    lines.map(|line| line.split(" la=").next().unwrap().to_owned()).collect()
}

/// Returns how often a read-only user has found a stale item that nobody had claimed.
fn run(seed: u64) -> usize {
    let random = &mut fastrand::Rng::with_seed(seed);
    // Without CAS values, which count the writes of a whole partition, replies can be compared as they are.
    let config = Config { cas: false, item_bytes_max: 64 << 10, shutdown_enabled: true, ..Config::default() };
    let (shards, hands_over) = (random.usize(1..5), seed.is_multiple_of(4));
    let cluster =
        &mut start(Config { always_forward: seed.is_multiple_of(3), ..config.clone() }, shards, seed);
    let mut twins = [(); 3].map(|()| Cluster::new(config.clone(), 1, seed));
    let both = |open: &mut dyn FnMut(bool) -> Client| [open(false), open(true)];
    let clients = USERS.map(|(user, ..)| both(&mut |it| connect(cluster, random.usize(..shards), user, it)));
    let twin_clients = twins.each_mut().map(|twin| both(&mut |_| twin.open(0)));
    let mut spared = 0;
    for _ in 0..150 {
        let mut due = Vec::new();
        for user in [random.usize(0..2), random.usize(2..4), 4] {
            let ((_, twin, may_write), is_binary) = (USERS[user], random.u8(..3) == 0);
            let (client, mut expected) = (clients[user][usize::from(is_binary)], Vec::new());
            let mut ask_twin =
                |request: &[u8]| twins[twin].ask(twin_clients[twin][usize::from(is_binary)], request);
            cluster.narrow(client, usize::MAX, [7, 1000, usize::MAX][random.usize(..3)]);
            for _ in 0..random.usize(1..8) {
                let (request, refusal) = choose(is_binary, may_write, random);
                cluster.send(client, &request);
                expected.extend(match refusal {
                    Some(refusal) => refusal,
                    // The twin's client would win, so its claim is taken back, and left out of the reply.
                    None if !may_write && request.starts_with(b"mg") => {
                        let reply = String::from_utf8(ask_twin(&request)).unwrap();
                        if reply.contains(" W") {
                            let words: Vec<_> = request.trim_ascii().split(|&byte| byte == b' ').collect();
                            let flags: &[u8] = if words[2] == b"b" { b" b I\r\n" } else { b" I\r\n" };
                            ask_twin(&[b"md ", words[1], flags].concat());
                            spared += 1;
                        }
                        reply.replace(" W", "").into()
                    }
                    None => ask_twin(&request),
                });
            }
            if random.u8(..8) == 0 {
                cluster.migrate(client, random.usize(..shards));
            }
            due.push((client, expected));
        }
        cluster.run_until_asleep();
        for (client, expected) in due {
            assert_eq!(comparable(&cluster.take_replies(client)), comparable(&expected), "seed {seed}");
        }
        match random.u8(..30) {
            0 if hands_over => cluster.hand_over(|| random.usize(..shards)),
            1..4 => twins.iter_mut().chain([&mut *cluster]).for_each(|it| it.advance(SECOND_MICROS)),
            4..7 => {
                for (user, (_, twin, _)) in USERS.into_iter().enumerate() {
                    let mut dumps =
                        [(&mut *cluster, clients[user][0]), (&mut twins[twin], twin_clients[twin][0])]
                            .map(|(it, client)| lines(it, client, "lru_crawler mgdump all"));
                    dumps.iter_mut().for_each(|dump| dump.sort());
                    assert_eq!(dumps[0], dumps[1], "seed {seed}");
                }
            }
            _ => {}
        }
    }
    // New shards count anew.
    for (user, twin) in [(0, 0), (2, 1), (4, 2)].into_iter().filter(|_| !hands_over) {
        let (own, expected) = (
            lines(cluster, clients[user][0], "stats"),
            lines(&mut twins[twin], twin_clients[twin][0], "stats"),
        );
        let kinds = ["cmd_", "get_", "delete_", "incr_", "decr_", "cas_", "touch_", "store_", "total_items"];
        let counted =
            own.iter().filter(|line| kinds.iter().any(|kind| line.starts_with(&format!("STAT {kind}"))));
        assert_eq!(counted.clone().count(), 22);
        counted.for_each(|line| assert!(expected.contains(line), "seed {seed}: {line} of {expected:?}"));
    }
    spared
}

#[test]
fn each_tenant_is_answered_as_by_a_server_of_its_own_and_within_its_rights() {
    let spared: usize = crate::seeds::run_each(0..24, run).into_iter().sum();
    assert!(spared > 0, "no read-only user met a stale item");
}

fn upload(len: usize) -> Vec<u8> {
    [format!("set k 0 0 {len}\r\n").as_bytes(), &vec![b'x'; len], b"\r\n"].concat()
}

#[test]
fn a_flood_of_uploads_neither_delays_nor_drops_those_of_another_tenant() {
    let cluster = &mut start(Config { compression: false, ..Config::default() }, 2, 1);
    let (filler, request) = (connect(cluster, 0, "", false), upload(1_000_000));
    for key in 0..100 {
        let set = [format!("set {key}").as_bytes(), &request["set k".len()..]].concat();
        assert_eq!(cluster.ask(filler, &set), b"STORED\r\n");
        cluster.advance(1_000);
    }
    let paused = connect(cluster, 1, "shop", false);
    // All are known to the server, and just fast enough to keep what they hold.
    let flood: Vec<_> = (0..100).map(|number| connect(cluster, number % 2, "", false)).collect();
    flood.iter().for_each(|&client| assert_eq!(cluster.ask(client, b"mn\r\n"), b"MN\r\n"));
    flood.iter().for_each(|&client| cluster.send(client, &request[..300_000]));
    cluster.run_until_asleep();
    cluster.send(paused, &request[..300_000]);
    for step in 0..30 {
        flood.iter().for_each(|&client| cluster.send(client, &request[300_000 + step * 15_000..][..15_000]));
        for _ in 0..10 {
            cluster.run_until_asleep();
            cluster.advance(10_000);
        }
        let newcomer = connect(cluster, step % 2, "other", false);
        cluster.send(newcomer, &request);
        for _ in 0..5 {
            cluster.run_until_asleep();
            cluster.advance(1_000);
        }
        assert_eq!(cluster.take_replies(newcomer), b"STORED\r\n", "step {step}");
    }
    assert_eq!(cluster.ask(paused, &request[300_000..]), b"STORED\r\n");
}

#[test]
fn a_request_does_not_wait_behind_all_the_connections_of_another_tenant() {
    let cluster = &mut start(Config::default(), 1, 1);
    let (quiet, first) = (connect(cluster, 0, "shop", false), connect(cluster, 0, "", false));
    assert_eq!(cluster.ask(first, &upload(1_000)), b"STORED\r\n");
    let flood: Vec<_> = (0..500).map(|_| connect(cluster, 0, "", false)).collect();
    flood.iter().for_each(|&client| cluster.send(client, "get k\r\n".repeat(200).as_bytes()));
    cluster.turn(0);
    cluster.send(quiet, b"get k\r\n");
    for _ in 0..2 {
        cluster.advance(1_000);
        cluster.turn(0);
    }
    assert_eq!(cluster.replies(quiet), b"END\r\n");
    assert!(flood.iter().filter(|&&client| cluster.replies(client).is_empty()).count() > 400);
}

#[test]
fn a_tenant_that_gets_the_number_of_a_removed_one_sees_nothing_of_it() {
    let cluster = &mut start(Config::default(), 1, 1);
    let install = |cluster: &mut Cluster, file: &str| {
        let file = TenantsFile::parse(file.as_bytes(), Surroundings::default()).unwrap();
        cluster.shared.tenancy.as_ref().unwrap().install(&file, &[]);
        cluster.wake(0);
        cluster.run_until_asleep();
    };
    let shop = connect(cluster, 0, "shop", false);
    assert_eq!(cluster.ask(shop, b"get hidden:1\r\n"), b"END\r\n");
    let others: String = (3..TENANTS_MAX).map(|number| format!("[tenants.t{number}]\n")).collect();
    install(cluster, &format!("{others}[tenants.batch]"));
    assert!(cluster.is_closed(shop));
    install(cluster, &format!("{others}[tenants.batch]\n[tenants.heir]\nusers = ['other']"));
    let heir = connect(cluster, 0, "other", false);
    let seen = lines(cluster, heir, "stats\r\nstats hotkeys\r\nstats prefixes\r\nstats clients").concat();
    assert!(seen.contains("STAT cmd_get 0") && !seen.contains("hidden") && !seen.contains("shop"), "{seen}");
}
