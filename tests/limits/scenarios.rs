//! Clients that misbehave, and one that behaves. The `wire` benchmark times the same scenarios.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use socket2::SockRef;

use crate::support::{Client, Server};

pub const FLAGS: [&str; 4] = ["-t", "2", "-m", "64"];
const CROWD: usize = 300;
const LARGE_BYTES: usize = 1_000_000;
const BAIT_KEYS: usize = 4;
/// Keys of 100 bytes, which make a line of 300 kB.
const MULTI_GET_KEYS: usize = 3_000;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Scenario {
    NeverRead,
    NeverReadSmallValues,
    StopMidSet,
    EndlessLine,
    EndlessGetLine,
    ResetMidReply,
    Flood,
}

/// The slowest answers that the well-behaved client got.
#[derive(Default)]
pub struct Worst {
    pub small: Duration,
    /// From connecting to the answer.
    pub newcomer: Duration,
    pub large_set: Duration,
    pub multi_get: Duration,
    /// What the server's sockets held at the end.
    pub unsent_bytes: u64,
}

/// Fills the cache, and stores what the scenarios ask for.
pub fn prepare(client: &mut Client) {
    let noise = || std::array::from_fn::<u8, 1_000, _>(|_| fastrand::u8(..));
    client.set_all((0..80_000).map(|id| (format!("filler:{id}"), noise())));
    client.set_all((0..BAIT_KEYS).map(|id| (format!("bait:{id}"), vec![b'b'; LARGE_BYTES])));
    client.set("small", [b's'; 2_000]);
}

/// What the kernel holds of the server's replies.
fn unsent_bytes(server: &Server) -> u64 {
    let (sockets, port) =
        (fs::read_to_string("/proc/net/tcp").expect("a list of sockets"), server.address().port());
    let unsent = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let (sending, _) =
            fields[4].split_once(':').filter(|_| fields[1].ends_with(&format!(":{port:04X}")))?;
        Some((fields[2].to_owned(), u64::from_str_radix(sending, 16).ok()?))
    };
    // The kernel makes the list a page at a time, and repeats sockets if others come or go meanwhile.
    sockets.lines().filter_map(unsent).collect::<HashMap<_, _>>().values().sum()
}

impl Scenario {
    pub fn description(self) -> &'static str {
        match self {
            Self::NeverRead => "300 ask for gigabytes of large values and never read",
            Self::NeverReadSmallValues => "300 ask for gigabytes of small values and never read",
            Self::StopMidSet => "300 stop in the middle of a 1 MB set",
            Self::EndlessLine => "300 send an endless line",
            Self::EndlessGetLine => "300 send an endless get line",
            Self::ResetMidReply => "Resets in the middle of replies",
            Self::Flood => "One client pipelines flat out",
        }
    }

    /// Misbehaves for `length` or a little more, while a well-behaved client checks its answers.
    pub fn play(self, server: &Server, length: Duration) -> Worst {
        let (address, stop) = (server.address(), AtomicBool::new(false));
        let mut client = server.client();
        thread::scope(|scope| {
            scope.spawn(|| self.misbehave(address, &stop));
            let visitor = scope.spawn(move || behave(&mut client, address, length)).join();
            let unsent_bytes = unsent_bytes(server);
            stop.store(true, Relaxed);
            Worst { unsent_bytes, ..visitor.expect("the well-behaved client is answered") }
        })
    }

    fn misbehave(self, address: SocketAddr, stop: &AtomicBool) {
        let baits: String = (0..BAIT_KEYS).map(|id| format!("get bait:{id}\r\n")).collect();
        let (opening, repeated) = match self {
            Self::NeverRead => (baits.repeat(1_000), String::new()),
            Self::NeverReadSmallValues => {
                (String::new(), format!("get{}\r\n", " small".repeat(100)).repeat(100))
            }
            Self::StopMidSet => {
                (format!("set stalled 0 0 {LARGE_BYTES}\r\n{}", "x".repeat(900_000)), String::new())
            }
            Self::EndlessLine => (String::new(), "x".repeat(60_000)),
            Self::EndlessGetLine => ("get".into(), format!(" {}", "k".repeat(99)).repeat(600)),
            Self::ResetMidReply => return reset_mid_reply(address, baits.repeat(4).as_bytes(), stop),
            Self::Flood => return flood(address, stop),
        };
        send_without_reading(address, opening.as_bytes(), repeated.as_bytes(), stop);
    }
}

fn behave(client: &mut Client, address: SocketAddr, length: Duration) -> Worst {
    fn timed(worst: &mut Duration, request: impl FnOnce()) {
        let started = Instant::now();
        request();
        *worst = started.elapsed().max(*worst);
    }
    let keys: Vec<_> = (0..MULTI_GET_KEYS).map(|id| format!("{id:0100}")).collect();
    let (mut worst, started) = (Worst::default(), Instant::now());
    for round in 0.. {
        timed(&mut worst.newcomer, || assert_eq!(Client::connect(address).get("missing"), None));
        for key in &keys[..20] {
            let value = round.to_string();
            timed(&mut worst.small, || client.set(key, &value));
            timed(&mut worst.small, || assert_eq!(client.get(key), Some(value.into())));
        }
        timed(&mut worst.multi_get, || assert_eq!(client.get_many(&keys).len(), 20));
        // Replacing a value leaves the old one held by any reply that is not being read.
        let (key, value) = (format!("bait:{}", round % BAIT_KEYS), vec![round as u8; LARGE_BYTES]);
        timed(&mut worst.large_set, || client.set(&key, &value));
        assert!(client.get(&key) == Some(value), "a large value does not read back");
        if round >= BAIT_KEYS && started.elapsed() >= length {
            break;
        }
        thread::sleep(Duration::from_millis(20));
    }
    worst
}

/// A crowd sends `opening` and then `repeated` over and over, as far as the server takes them.
fn send_without_reading(address: SocketAddr, opening: &[u8], repeated: &[u8], stop: &AtomicBool) {
    let connect = |_| {
        let stream = TcpStream::connect(address).expect("a connection");
        stream.set_nonblocking(true).expect("a non-blocking socket");
        // Keeps the crowd from using up the kernel's memory for sockets.
        SockRef::from(&stream).set_send_buffer_size(64 << 10).expect("a send buffer");
        (stream, opening)
    };
    let mut crowd: Vec<_> = (0..CROWD).map(connect).collect();
    while !stop.load(Relaxed) {
        crowd.retain_mut(|(stream, unsent)| {
            if unsent.is_empty() {
                *unsent = repeated;
            }
            // The server may close any of these connections.
            let sent = stream.write(unsent).map(|count| *unsent = &unsent[count..]);
            sent.err().is_none_or(|error| error.kind() == ErrorKind::WouldBlock)
        });
        thread::sleep(Duration::from_millis(5));
    }
    // An orderly close would queue behind the bytes that the server has not taken.
    crowd.into_iter().for_each(|(stream, _)| reset(stream));
}

fn reset(stream: TcpStream) {
    SockRef::from(&stream).set_linger(Some(Duration::ZERO)).expect("SO_LINGER");
}

fn reset_mid_reply(address: SocketAddr, request: &[u8], stop: &AtomicBool) {
    let mut rng = fastrand::Rng::with_seed(1);
    while !stop.load(Relaxed) {
        let mut stream = Client::connect(address).into_stream();
        stream.write_all(request).expect("the server takes a request");
        // Sooner still, if the server has dropped this reader.
        let _ = stream.read(&mut vec![0; rng.usize(1..200_000)]);
        reset(stream);
        thread::sleep(Duration::from_millis(1));
    }
}

fn flood(address: SocketAddr, stop: &AtomicBool) {
    let pipeline: String =
        (0..2_000).map(|id| format!("set flood:{id} 0 0 1 noreply\r\nx\r\nget flood:{id}\r\n")).collect();
    let mut replies = Client::connect(address).into_stream();
    let mut requests = replies.try_clone().expect("a second handle");
    thread::scope(|scope| {
        scope.spawn(move || std::io::copy(&mut replies, &mut std::io::sink()).expect("replies"));
        while !stop.load(Relaxed) {
            requests.write_all(pipeline.as_bytes()).expect("the server takes a pipeline");
        }
        requests.write_all(b"quit\r\n").expect("the server takes a request");
    });
}
