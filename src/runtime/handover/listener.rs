//! The socket at which successors call, one at a time. The main thread waits here, for signals too.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};
use std::{process, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;

use crate::host::clock::Clock;
use crate::net::WorkerGroup;
use crate::runtime::channel;
use crate::transfer::formats::frame::malformed;
use crate::transfer::formats::handover::{HELLO, Hello, MAGIC, OFFER, Offer, REFUSAL, TAKE, Take, VERSION};
use crate::transfer::link::{Link, block_on};

/// For the rest of a message that has begun.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);
/// A caller that takes longer to start must make way for the next.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How often to look whether callers may be let in again.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Successor {
    pub pid: u32,
    pub socket: UnixStream,
    pub link: Link,
}

pub enum HandoverEvent {
    Signal(Signal),
    /// It is ready to serve, and the shards are ready to freeze.
    Successor(Successor),
}

/// It has the offer, and is starting.
struct Caller {
    socket: UnixStream,
    link: Link,
    deadline: Instant,
}

pub struct HandoverListener {
    socket: UnixListener,
    signals: SignalFd,
    /// The listeners for clients come first, in their order.
    offered: Vec<(String, OwnedFd)>,
    clock: Clock,
    caller: Option<Caller>,
}

impl HandoverListener {
    /// The signals must be blocked.
    pub fn new(
        socket: UnixListener,
        offered: Vec<(String, OwnedFd)>,
        signals: &SigSet,
        clock: Clock,
    ) -> io::Result<Self> {
        let signals = SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self { socket, signals, offered, clock, caller: None })
    }

    /// Callers are left waiting while `is_busy`.
    pub fn wait(&mut self, context: &WorkerGroup, is_busy: impl Fn() -> bool) -> HandoverEvent {
        loop {
            if let Ok(Some(signal)) = self.signals.read_signal()
                && let Ok(signal) = Signal::try_from(signal.ssi_signo.cast_signed())
            {
                return HandoverEvent::Signal(signal);
            }
            let is_busy = is_busy();
            match self.advance(context, is_busy) {
                Ok(Some(successor)) => return HandoverEvent::Successor(successor),
                Ok(None) => self.sleep(is_busy),
                Err(error) => {
                    log::warn!("a successor did not take over, so this server goes on: {error}");
                    self.refuse(&error.to_string());
                    thread::sleep(PAUSE);
                }
            }
        }
    }

    fn sleep(&self, is_busy: bool) {
        let caller = self.caller.as_ref().map(|caller| caller.socket.as_fd());
        let watched = [Some(self.signals.as_fd()), caller.or((!is_busy).then(|| self.socket.as_fd()))];
        let mut watched: Vec<_> =
            watched.into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout =
            (is_busy || caller.is_some()).then(|| PollTimeout::try_from(PAUSE).expect("it is short"));
        _ = poll(&mut watched, timeout.unwrap_or(PollTimeout::NONE));
    }

    fn advance(&mut self, context: &WorkerGroup, is_busy: bool) -> io::Result<Option<Successor>> {
        let Some(caller) = &mut self.caller else {
            match (!is_busy).then(|| self.socket.accept()) {
                Some(Ok((socket, _))) => self.make_offer(socket, context)?,
                Some(Err(error)) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                _ => {}
            }
            return Ok(None);
        };
        if !block_on(caller.link.has_input()) {
            let is_late = Instant::now() > caller.deadline;
            return if is_late { Err(io::Error::other("it took too long to start")) } else { Ok(None) };
        }
        let (TAKE, payload) = block_on(caller.link.frame())? else { return Err(malformed("request")) };
        let Take { pid } = Take::decode(&payload)?;
        context.prepare_to_freeze();
        // It has nothing to say before it hears from us.
        if block_on(caller.link.has_input()) {
            context.go_on_serving();
            return Err(io::Error::other("it has gone"));
        }
        Ok(self.caller.take().map(|Caller { socket, link, .. }| Successor { pid, socket, link }))
    }

    fn make_offer(&mut self, socket: UnixStream, context: &WorkerGroup) -> io::Result<()> {
        let user = getsockopt(&socket, PeerCredentials)?.uid();
        socket.set_write_timeout(Some(MESSAGE_TIMEOUT))?;
        let mut link = channel::link(&socket)?;
        link.limit_silence(|| MESSAGE_TIMEOUT.as_micros() as u64);
        let caller = self.caller.insert(Caller { socket, link, deadline: Instant::now() + START_TIMEOUT });
        if user != geteuid().as_raw() {
            return Err(io::Error::other(format!("only user {} may take over, not {user}", geteuid())));
        }
        let (HELLO, payload) = block_on(caller.link.frame())? else { return Err(malformed("greeting")) };
        let hello = Hello::decode(&payload)?;
        if hello.magic != MAGIC || hello.version == 0 {
            return Err(malformed("greeting"));
        } else if hello.version == 1 && context.shared().pool.tenants().is_some() {
            return Err(io::Error::other("that release knows no tenants"));
        }
        log::info!("offering the sockets to shardcached {}", hello.release.escape_debug());
        let added = context.added_listeners();
        let mut offered: Vec<_> = self.offered.iter().map(|(name, it)| (name, it.as_fd())).collect();
        added.iter().for_each(|(number, it)| offered.insert(*number, (&it.name, it.socket.as_fd())));
        for (_, descriptor) in &offered {
            caller.link.attach(descriptor.try_clone_to_owned()?);
        }
        let offer = Offer {
            version: hello.version.min(VERSION),
            release: env!("CARGO_PKG_VERSION").into(),
            pid: process::id(),
            clock_micros: self.clock.reading().as_micros() as u64,
            descriptors: offered.iter().map(|&(name, _)| name.clone()).collect(),
        };
        caller.link.send_frame(OFFER, &offer.encode())
    }

    /// A caller takes silence for this server's death, and would start serving beside it.
    fn refuse(&mut self, reason: &str) {
        if let Some(mut caller) = self.caller.take() {
            _ = caller.link.send_frame(REFUSAL, reason.as_bytes());
        }
    }
}

impl Drop for HandoverListener {
    fn drop(&mut self) {
        self.refuse("it is stopping");
    }
}
