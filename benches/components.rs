//! The parser, the store and the router, each without sockets. Throughput is in keys.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use shardcached::base::counters::Counters;
use shardcached::base::operation::{Key, Now, Op, Outcome, SizeLimit, Write};
use shardcached::config::{Config, Protocol};
use shardcached::observe::peer::Peer;
use shardcached::observe::stats::Process;
use shardcached::protocol::{Command, Parser};
use shardcached::shard::{Shard, Shared};
use shardcached::store::{Pool, Rules, Store, WorkLeft};

const KEYS: usize = 200_000;
const KEYS_PER_PIPELINE: usize = 32;
const VALUE: [u8; 100] = [b'v'; 100];

fn key(number: usize) -> String {
    format!("key:{number:012}")
}

fn size_limit() -> SizeLimit {
    SizeLimit::new(Config::default().item_bytes_max, true)
}

/// The requests for a pipeline's worth of keys, from number `first` on.
fn pipeline(first: usize, request: impl Fn(&str) -> Vec<u8>) -> Vec<u8> {
    (first..first + KEYS_PER_PIPELINE).flat_map(|number| request(&key(number))).collect()
}

fn text_get(key: &str) -> Vec<u8> {
    format!("get {key}\r\n").into()
}

fn with_value(line: String) -> Vec<u8> {
    [line.as_bytes(), b"\r\n", &VALUE, b"\r\n"].concat()
}

fn text_set(key: &str) -> Vec<u8> {
    with_value(format!("set {key} 0 0 {}", VALUE.len()))
}

fn packet(opcode: u8, extras: &[u8], key: &str, value: &[u8]) -> Vec<u8> {
    let start = [0x80, opcode, 0, key.len() as u8, extras.len() as u8, 0, 0, 0];
    let body = [extras, key.as_bytes(), value].concat();
    [&start[..], &(body.len() as u32).to_be_bytes(), &[0; 12], &body].concat()
}

fn parser(criterion: &mut Criterion) {
    let inputs = [
        ("text get", pipeline(0, text_get)),
        ("text multi-get", [b"get", &pipeline(0, |key| format!(" {key}").into())[..], b"\r\n"].concat()),
        ("text set", pipeline(0, text_set)),
        ("meta get", pipeline(0, |key| format!("mg {key} v f t\r\n").into())),
        ("meta set", pipeline(0, |key| with_value(format!("ms {key} {} T60", VALUE.len())))),
        ("binary get", pipeline(0, |key| packet(0x00, &[], key, &[]))),
        ("binary set", pipeline(0, |key| packet(0x01, &[0; 8], key, &VALUE))),
    ];
    let mut group = criterion.benchmark_group("parser");
    group.throughput(Throughput::Elements(KEYS_PER_PIPELINE as u64));
    for (name, input) in inputs {
        let mut parser = Parser::new(Protocol::Auto, size_limit(), false);
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let mut rest = black_box(&input[..]);
                while let Some((Command::Keyed(request, options), taken)) = parser.parse(rest) {
                    black_box((request, options));
                    rest = &rest[taken..];
                }
                assert!(rest.is_empty());
            })
        });
    }
}

/// One key at a time, in an order that defeats the CPU's caches, and without a batch's prefetching.
fn store(criterion: &mut Criterion) {
    let mut keys: Vec<_> = (0..KEYS).map(key).collect();
    let set = Op::Write(Write::default());
    // The first holds every key and the second about a third, so that most sets there evict.
    let (roomy, tight) = (64 << 20, 9 << 20);
    let mut group = criterion.benchmark_group("store");
    group.throughput(Throughput::Elements(1));
    for (name, limit, is_filled, op) in [
        ("hit", roomy, true, Op::Get),
        ("miss", roomy, false, Op::Get),
        ("overwrite", roomy, true, set),
        ("set that evicts", tight, true, set),
    ] {
        let pool = Pool::new(limit, 1, false, 1);
        let rules = Rules { size_limit: size_limit(), evictions: true, cas: true, track_sizes: false };
        let (mut store, hasher) = (Store::new(&pool, 0, rules, Now::default()), pool.hasher());
        let counters = &mut Counters::default();
        let mut succeeds = |op: &Op, key: &str| {
            let key = Key { bytes: key.as_bytes(), hash: hasher.hash(key.as_bytes()) };
            let (outcome, _) = store.apply(counters, op, key, &VALUE, None);
            let has_succeeded = matches!(outcome, Outcome::Found(_) | Outcome::Stored { .. });
            while limit == tight && store.housekeeping().run_slice(counters) == WorkLeft::More {}
            has_succeeded
        };
        for key in &keys {
            assert!(if is_filled { succeeds(&set, key) } else { succeeds(&set, &format!("other{key}")) });
        }
        fastrand::Rng::with_seed(1).shuffle(&mut keys);
        let mut next = keys.iter().cycle();
        group.bench_function(name, |bencher| {
            bencher.iter(|| assert_eq!(succeeds(&op, next.next().expect("a cycle")), is_filled))
        });
    }
}

/// Gives `input` to the first shard's only connection, and returns the length of the replies.
fn exchange(shards: &mut [Shard], input: &[u8]) -> usize {
    let mut len = 0;
    shards[0].turn([(0, input)].into_iter());
    loop {
        for number in 0..shards[0].output().transmits().len() {
            let accepted = shards[0].output().transmits()[number].len;
            shards[0].sent(number, Some(accepted));
            len += accepted;
        }
        if shards[0].is_drained() {
            return len;
        }
        for shard in shards[1..].iter_mut().filter(|shard| shard.has_work()) {
            shard.turn(std::iter::empty());
        }
        shards[0].turn(std::iter::empty());
    }
}

/// Whole shards on one thread. One shard routes nothing, so what the others add is the cost of
/// visits, without the contention and cache misses of real threads.
fn router(criterion: &mut Criterion) {
    let pipelines = |request: fn(&str) -> Vec<u8>| -> Vec<_> {
        (0..KEYS / 10).step_by(KEYS_PER_PIPELINE).map(|first| pipeline(first, request)).collect()
    };
    let (sets, gets) = (pipelines(text_set), pipelines(text_get));
    let mut group = criterion.benchmark_group("router");
    group.throughput(Throughput::Elements(KEYS_PER_PIPELINE as u64));
    for count in [1, 2, 8, 64] {
        let config = Config { hot_copies: false, ..Config::default() };
        let pool = Pool::new(256 << 20, count, false, 1);
        let shared = Shared::new(config, pool, None, Box::new(Process::default()));
        let mut shards: Vec<_> =
            (0..count).map(|number| Shard::new(number, &shared, Now::default())).collect();
        shards[0].open(Peer::default(), Protocol::Text);
        sets.iter().for_each(|input| _ = exchange(&mut shards, input));
        for (name, inputs, reply_len_min) in [("get", &gets, VALUE.len()), ("set", &sets, "STORED\r\n".len())]
        {
            let mut next = inputs.iter().cycle();
            group.bench_function(format!("{name} on {count}"), |bencher| {
                bencher.iter(|| {
                    let len = exchange(&mut shards, next.next().expect("a cycle"));
                    assert!(len >= KEYS_PER_PIPELINE * reply_len_min);
                })
            });
        }
    }
}

criterion_group!(components, parser, store, router);
criterion_main!(components);
