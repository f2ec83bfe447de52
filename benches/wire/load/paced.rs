//! An open-loop load: requests fall due at random times, whatever has become of the earlier ones.
//!
//! Each takes the connection that has been free for longest, as from a client's pool, or waits for one.
//! Its time counts from when it was due, so a stall of the server shows in every request that it delays.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::batch::{Batch, Protocol};
use super::connection::{Connection, RECEIVE_BYTES};
use super::meter::{Meter, Sample};
use crate::client::REPLY_TIMEOUT;
use crate::server::Server;

const TIMER: Token = Token(usize::MAX);

/// Poisson arrivals, as times since the start.
pub fn arrivals(per_second: f64, length: Duration, seed: u64) -> impl Iterator<Item = Duration> {
    let (mut rng, mut seconds) = (Rng::with_seed(!seed), 0.0);
    let next = move || {
        seconds -= (1.0 - rng.f64()).ln() / per_second;
        Duration::from_secs_f64(seconds)
    };
    std::iter::repeat_with(next).take_while(move |&due| due < length)
}

pub fn drive(
    server: &Server,
    (protocol, connections): (Protocol, usize),
    arrivals: impl Iterator<Item = Duration>,
    mut compose: impl FnMut(&mut Batch),
) -> Result<Sample> {
    let mut poll = Poll::new()?;
    let mut connections = Connection::open_many(server, protocol, connections, &poll)?;
    let mut free: VecDeque<_> = (0..connections.len()).collect();
    // epoll's own timeout counts whole milliseconds.
    let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK)?;
    poll.registry().register(&mut SourceFd(&timer.as_fd().as_raw_fd()), TIMER, Interest::READABLE)?;

    let (mut buffer, mut events) = (vec![0; RECEIVE_BYTES], Events::with_capacity(1024));
    let mut meter = Meter::start(server)?;
    let started = meter.started();
    let (mut arrivals, mut timer_set_for) = (arrivals.map(|since| started + since).peekable(), started);
    loop {
        let now = Instant::now();
        while !free.is_empty()
            && let Some(due) = arrivals.next_if(|&due| due <= now)
        {
            connections[free.pop_front().expect("checked above")].begin(due, &mut compose)?;
        }
        match arrivals.peek() {
            None if free.len() == connections.len() => return meter.finish(server),
            Some(&due) if !free.is_empty() && due != timer_set_for => {
                // Zero would stop the timer.
                let wait = due.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1));
                timer.set(Expiration::OneShot(TimeSpec::from_duration(wait)), TimerSetTimeFlags::empty())?;
                timer_set_for = due;
            }
            _ => {}
        }
        poll.poll(&mut events, Some(REPLY_TIMEOUT))?;
        ensure!(!events.is_empty(), "{} has stopped answering", server.name);
        for event in events.iter().filter(|event| event.token() != TIMER) {
            let connection = &mut connections[event.token().0];
            connection.send()?;
            if event.is_readable() && connection.receive(&mut buffer).context(server.name)? {
                meter.record(connection, Instant::now());
                free.push_back(event.token().0);
            }
        }
    }
}
