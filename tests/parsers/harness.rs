//! Feeds arbitrary bytes to real shards, and checks what must hold whatever they are.
//!
//! ```text
//! | options 1 | pace 1 | stream | 0xfe '|' | stream | ...
//! ```
//!
//! Each stream is one connection or datagram. Within it, `0xfe '*' len count` repeats the last `len`
//! bytes `count` times, so that a short input reaches large values, long lines and a full cache.

#[path = "../support/cluster.rs"]
mod cluster;

use std::sync::Arc;

use shardcached::access::{Accounts, password_file};
use shardcached::config::{Config, Protocol};
use shardcached::protocol::udp;
use shardcached::store::PARTITION_BYTES_MIN;

use self::cluster::{Client, Cluster, SECOND_MICROS};

const ESCAPE: u8 = 0xfe;
const STREAMS_MAX: usize = 6;
const INPUT_BYTES_MAX: usize = 160 << 10;
const ITEM_BYTES_MAX: usize = 32 << 10;
/// Long streams are not cut finer than this many reads.
const READS_MAX: usize = 128;

const TURN_MICROS: u64 = 50;
/// Turns in which no byte moves before the shards count as stuck.
const STILL_TURNS_MAX: usize = 100_000;

const BYSTANDER_ASKS: &[u8] = b"set bystander 7 0 5\r\nhello\r\nget bystander\r\n";
const BYSTANDER_HEARS: &[u8] = b"STORED\r\nVALUE bystander 7 5\r\nhello\r\nEND\r\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Text,
    Meta,
    Binary,
    Udp,
}

#[derive(Clone, Copy)]
struct Options {
    shards: usize,
    /// Little memory, and all streams at once. Otherwise they run one by one, a second apart.
    is_crowded: bool,
    needs_login: bool,
    evictions: bool,
    cas: bool,
    is_rationed: bool,
    always_forward: bool,
}

impl Options {
    fn new(byte: u8) -> Self {
        let bit = |number: u8| byte >> number & 1 == 1;
        Self {
            shards: 1 + usize::from(bit(0)),
            is_crowded: bit(1),
            needs_login: bit(2) && bit(3),
            evictions: !bit(4),
            cas: !bit(5),
            is_rationed: bit(6),
            always_forward: bit(7),
        }
    }

    fn start(self) -> Cluster {
        let config = Config {
            memory_bytes: if self.is_crowded { self.shards * PARTITION_BYTES_MIN } else { 64 << 20 },
            item_bytes_max: ITEM_BYTES_MAX,
            evictions: self.evictions,
            cas: self.cas,
            requests_per_round: self.is_rationed.then_some(2),
            always_forward: self.always_forward,
            track_sizes: true,
            shutdown_enabled: true,
            sasl: self.needs_login,
            ..Config::default()
        };
        let accounts =
            self.needs_login.then(|| Accounts::new(password_file::parse(b"u:p").expect("one account")));
        Cluster::with_accounts(config, self.shards, 1, accounts)
    }
}

/// The most that a socket delivers, and takes, in one turn.
#[derive(Clone, Copy)]
struct Pace {
    read_bytes: usize,
    write_bytes: usize,
}

impl Pace {
    const WHOLE: Self = Self { read_bytes: usize::MAX, write_bytes: usize::MAX };
}

/// Lets each client send its stream and end it, and returns the replies once all have been closed.
fn serve(cluster: &mut Cluster, mut clients: Vec<(Client, &[u8])>, pace: Pace) -> Vec<Vec<u8>> {
    let (mut replies, mut still_turns) = (vec![Vec::new(); clients.len()], 0);
    while clients.iter().any(|&(client, _)| !cluster.is_closed(client)) {
        still_turns += 1;
        for ((client, unsent), replies) in clients.iter_mut().zip(&replies) {
            // The socket's buffer grows with use, so that long replies do not take a turn a byte.
            cluster.narrow(*client, pace.write_bytes.max(replies.len() / 8), usize::MAX);
            if let piece @ [_, ..] = unsent.split_off(..unsent.len().min(pace.read_bytes)).unwrap_or_default()
            {
                cluster.send(*client, piece);
                still_turns = 0;
            }
            if unsent.is_empty() {
                cluster.shut(*client);
            }
        }
        (0..cluster.shards()).for_each(|shard| _ = cluster.turn(shard));
        for (&(client, _), replies) in clients.iter().zip(&mut replies) {
            still_turns *= usize::from(cluster.replies(client).is_empty());
            replies.extend(cluster.take_replies(client));
        }
        assert!(still_turns < STILL_TURNS_MAX, "a connection is neither served nor closed");
        // A clock that stands still while bytes move keeps the pace from showing in expiries.
        cluster.advance(if still_turns > 16 { TURN_MICROS } else { 0 });
    }
    replies
}

/// Panics if the shards do wrong by `input`. Returns the replies to each of its streams.
pub fn check(target: Target, input: &[u8]) -> Vec<Vec<u8>> {
    let &[options, pace, ref script @ ..] = input else { return Vec::new() };
    let (options, mut streams) = (Options::new(options), expand(script));
    if target == Target::Meta {
        streams.iter_mut().for_each(|stream| keep_to_meta(stream));
    }
    let read_bytes = (1 << (pace & 7)) + streams.iter().map(Vec::len).sum::<usize>() / READS_MAX;
    let pace = Pace { read_bytes, write_bytes: 1 << (pace >> 4) };
    let replies = run(target, options, &streams, pace);
    if target != Target::Udp && !options.is_crowded && !streams.iter().any(|stream| asks_how(target, stream))
    {
        for (cut, whole) in replies.iter().zip(run(target, options, &streams, Pace::WHOLE)) {
            let (shown_cut, shown_whole) = (cut.escape_ascii(), whole.escape_ascii());
            assert!(*cut == whole, "replies depend on where reads end:\n{shown_cut}\n{shown_whole}");
        }
    }
    replies
}

fn run(target: Target, options: Options, streams: &[Vec<u8>], pace: Pace) -> Vec<Vec<u8>> {
    let (mut cluster, mut replies) = (options.start(), Vec::new());
    let protocol = if target == Target::Binary { Protocol::Binary } else { Protocol::Text };
    for group in streams.chunks(if options.is_crowded { STREAMS_MAX } else { 1 }) {
        let open = |(stream, number): (_, usize)| match (target, number % options.shards) {
            (Target::Udp, shard) => {
                udp::open(stream).map(|(_, payload)| (cluster.send_datagram(shard, payload), &[][..]))
            }
            (_, shard) => Some((cluster.open_with(shard, protocol), stream)),
        };
        let clients = group.iter().map(Vec::as_slice).zip(replies.len()..).filter_map(open).collect();
        replies.extend(serve(&mut cluster, clients, if target == Target::Udp { Pace::WHOLE } else { pace }));
        cluster.advance(SECOND_MICROS);
    }
    for reply in &replies {
        match target {
            Target::Binary => check_binary_frames(reply),
            Target::Udp => check_datagrams(reply),
            // The lines of `watch` end in a bare line feed.
            _ if streams.iter().any(|stream| contains(stream, b"watch")) => {
                assert!(reply.is_empty() || reply.ends_with(b"\n"), "a line is cut short");
            }
            _ => assert!(reply.is_empty() || reply.ends_with(b"\r\n"), "a reply ends within a line"),
        }
    }
    check_afterwards(cluster, options);
    replies
}

/// Another client is served as if nothing had happened, and all memory is accounted for.
fn check_afterwards(mut cluster: Cluster, options: Options) {
    let pool = Arc::clone(&cluster.shared.pool);
    if !options.needs_login && (options.evictions || !options.is_crowded) {
        // The flush replaces a delayed one, which could be due just now.
        let asks = [b"flush_all noreply\r\n", BYSTANDER_ASKS].concat();
        let bystander = cluster.open_with(0, Protocol::Auto);
        let replies = serve(&mut cluster, vec![(bystander, &asks)], Pace::WHOLE).concat();
        assert!(replies == BYSTANDER_HEARS, "{}", replies.escape_ascii());
    }
    drop(cluster);
    assert_eq!(pool.transit.all_bytes() + pool.long_lines.bytes(), 0, "a transfer is still charged");
}

fn check_binary_frames(mut replies: &[u8]) {
    while !replies.is_empty() {
        let (header, rest) = replies.split_first_chunk::<24>().expect("a whole header");
        let body_len = u32::from_be_bytes([header[8], header[9], header[10], header[11]]) as usize;
        let key_len = usize::from(u16::from_be_bytes([header[2], header[3]]));
        assert!(header[0] == 0x81 && key_len + usize::from(header[4]) <= body_len, "{header:?}");
        replies = rest.get(body_len..).expect("a whole body");
    }
}

fn check_datagrams(reply: &[u8]) {
    let reply = &reply[..reply.len().min(udp::REPLY_BYTES_MAX)];
    let (datagrams, mut rest) = (udp::split([1, 2], reply), reply);
    let count = (datagrams.len() as u16).to_be_bytes();
    for ((frame, payload), sequence) in datagrams.zip((0..=u16::MAX).map(u16::to_be_bytes)) {
        assert_eq!(frame, [[1, 2], sequence, count, [0, 0]].as_flattened());
        rest = rest.strip_prefix(payload).expect("the next part of the reply");
    }
    assert!(rest.is_empty(), "the datagrams leave out the end of the reply");
}

/// Whether the stream may ask for stats, which rightly depend on how it arrived.
fn asks_how(target: Target, stream: &[u8]) -> bool {
    let request: &[u8] = if target == Target::Binary { b"\x80\x10" } else { b"stats" };
    contains(stream, request) || contains(stream, b"watch")
}

fn contains(stream: &[u8], word: &[u8]) -> bool {
    stream.windows(word.len()).any(|window| window == word)
}

/// Spends the fuzzer's time on meta commands: any line that starts like a command starts with `m`.
fn keep_to_meta(stream: &mut [u8]) {
    for line in stream.split_mut(|&byte| byte == b'\n') {
        if let Some(first @ b'a'..=b'z') = line.iter_mut().find(|byte| **byte != b' ') {
            *first = b'm';
        }
    }
}

fn expand(mut script: &[u8]) -> Vec<Vec<u8>> {
    let (mut streams, mut stream, mut room) = (Vec::new(), Vec::new(), INPUT_BYTES_MAX);
    loop {
        script = match *script {
            [] => break,
            [ESCAPE, b'|', ref rest @ ..] if streams.len() + 1 < STREAMS_MAX => {
                streams.push(std::mem::take(&mut stream));
                rest
            }
            [ESCAPE, b'*', len, count, ref rest @ ..] => {
                let last = stream.len().saturating_sub(len.into())..stream.len();
                for _ in 0..usize::from(count).min(room / last.len().max(1)) {
                    stream.extend_from_within(last.clone());
                    room -= last.len();
                }
                rest
            }
            [byte, ref rest @ ..] => {
                stream.push(byte);
                rest
            }
        };
    }
    streams.push(stream);
    streams
}
