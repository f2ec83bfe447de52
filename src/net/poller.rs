//! A shard's epoll instance. Its events are edge-triggered.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};

use crate::shard::ConnectionId;

const EVENTS_MAX: usize = 128;

/// Connections have the tokens below these.
const FIRST_LISTENER: usize = 1 << 40;
const FIRST_DATAGRAM_SOCKET: usize = 2 << 40;
const WAKER: usize = usize::MAX;

/// What an event is about.
#[derive(Clone, Copy)]
pub enum EventSource {
    Connection(ConnectionId),
    Listener(usize),
    DatagramSocket(usize),
}

impl EventSource {
    fn token(self) -> Token {
        Token(match self {
            Self::Connection(id) => id,
            Self::Listener(number) => FIRST_LISTENER + number,
            Self::DatagramSocket(number) => FIRST_DATAGRAM_SOCKET + number,
        })
    }

    #[inline]
    fn of(Token(token): Token) -> Option<Self> {
        match token {
            ..FIRST_LISTENER => Some(Self::Connection(token)),
            FIRST_LISTENER..FIRST_DATAGRAM_SOCKET => Some(Self::Listener(token - FIRST_LISTENER)),
            WAKER => None,
            _ => Some(Self::DatagramSocket(token - FIRST_DATAGRAM_SOCKET)),
        }
    }
}

pub struct Poller {
    poll: Poll,
    events: Events,
}

impl Poller {
    /// The waker ends a `wait` from another thread.
    pub fn new() -> io::Result<(Self, mio::Waker)> {
        let poll = Poll::new()?;
        let waker = mio::Waker::new(poll.registry(), Token(WAKER))?;
        Ok((Self { poll, events: Events::with_capacity(EVENTS_MAX) }, waker))
    }

    pub fn register(&self, socket: &impl AsRawFd, source: EventSource, interest: Interest) -> io::Result<()> {
        self.poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), source.token(), interest)
    }

    pub fn reregister(&self, socket: &impl AsRawFd, source: EventSource, interest: Interest) {
        (self.poll.registry().reregister(&mut SourceFd(&socket.as_raw_fd()), source.token(), interest))
            .expect("changing a registration needs no memory");
    }

    pub fn deregister(&self, socket: &impl AsRawFd) {
        _ = self.poll.registry().deregister(&mut SourceFd(&socket.as_raw_fd()));
    }

    pub fn wait(&mut self, micros: u64) {
        if let Err(error) = self.poll.poll(&mut self.events, Some(Duration::from_micros(micros))) {
            assert_eq!(error.kind(), ErrorKind::Interrupted, "epoll_wait: {error}");
        }
    }

    /// What the last `wait` found.
    #[inline]
    pub fn events(&self) -> impl Iterator<Item = (EventSource, &Event)> {
        self.events.iter().filter_map(|event| Some((EventSource::of(event.token())?, event)))
    }
}

impl AsRawFd for Poller {
    fn as_raw_fd(&self) -> RawFd {
        self.poll.as_raw_fd()
    }
}
