//! What the black-box tests share: the real binary as a child process, and clients to talk to it.

// Each test target uses its own part of this module.
#![allow(dead_code, unused_imports)]

pub mod binary;
mod client;
mod clock;
pub mod items;
pub mod records;
mod server;
mod skip;

use std::io::{self, ErrorKind};
use std::thread;
use std::time::{Duration, Instant};

pub use client::{Client, Stats};
pub use clock::Clock;
pub use nix::sys::signal::Signal;
pub use server::{Port, Server, program};
pub use skip::skip;

/// How long anything may take before a test calls it hung. Generous, for busy hosts.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Runs `test` with each value of `--io` that this host allows.
pub fn on_each_driver(mut test: impl FnMut(&'static str)) {
    for io in drivers() {
        println!("with --io {io}");
        test(io);
    }
}

/// Gives each case one driver, in turn: for costly cases whose subject is the store.
pub fn with_drivers_in_turn<T>(
    cases: impl IntoIterator<Item = T>,
) -> impl Iterator<Item = (T, &'static str)> {
    cases.into_iter().zip(drivers().into_iter().cycle())
}

pub fn drivers() -> Vec<&'static str> {
    match io_uring::IoUring::new(2) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)) => {
            skip(&format!("--io uring, since this host refuses io_uring_setup: {error}"));
            vec!["epoll"]
        }
        _ => vec!["uring", "epoll"],
    }
}

/// Repeats a socket call that was interrupted. On a socket with a timeout the kernel does not, and a child's
/// exit or the end of a ring is enough to interrupt one. `read_exact` and its like do this themselves.
pub fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

/// Polls `condition` until it holds, and fails the test if `timeout` passes first.
#[track_caller]
pub fn eventually(timeout: Duration, mut condition: impl FnMut() -> bool) {
    let (deadline, mut pause) = (Instant::now() + timeout, Duration::from_millis(1));
    while !condition() {
        assert!(Instant::now() < deadline, "the condition did not hold within {timeout:?}");
        thread::sleep(pause);
        pause = (pause * 3 / 2).min(Duration::from_millis(20));
    }
}

/// Runs `work` on `count` threads at once and returns their results in order.
pub fn in_parallel<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a test thread failed")).collect()
    })
}
