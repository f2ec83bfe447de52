//! The server that already listens at `--handover`, and the sockets that it offers.
//!
//! Until [`Predecessor::take`] it goes on serving, and is not affected if this process fails.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{process, thread};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{geteuid, getppid};

use crate::config::Config;
use crate::host::clock::Clock;
use crate::runtime::channel;
use crate::transfer::formats::frame::malformed;
use crate::transfer::formats::handover::{
    FROZEN, Frozen, HELLO, Hello, MAGIC, OFFER, Offer, REFUSAL, TAKE, Take, VERSION,
};
use crate::transfer::link::{Link, block_on};

/// The names of the descriptors that are not sockets for clients.
pub const HANDOVER_SOCKET: &str = "handover";
pub const MEMORY_FILE_LOCK: &str = "memory-file-lock";

const QUIET_WAIT: Duration = Duration::from_secs(1);

/// Descriptors by name. Those that nothing claims are closed with it.
#[derive(Default)]
pub struct Inheritance(Vec<(String, OwnedFd)>);

impl Inheritance {
    pub fn claim(&mut self, is_wanted: impl Fn(&str) -> bool) -> Option<OwnedFd> {
        let index = self.0.iter().position(|(name, _)| is_wanted(name))?;
        Some(self.0.remove(index).1)
    }
}

pub struct Predecessor {
    pub offer: Offer,
    /// When the offer's clock was current.
    offered_at: Instant,
    /// It has started this process, and so has the same flags.
    is_parent: bool,
    pub socket: UnixStream,
    pub link: Link,
}

impl Predecessor {
    /// `None` if nobody is there. The process must have the effective user that it will serve as.
    pub fn find(path: &Path) -> io::Result<Option<(Self, Inheritance)>> {
        loop {
            match UnixStream::connect(path).and_then(|socket| Self::greet(socket, path)) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    return Ok(None);
                }
                // It stopped while this process waited for its turn.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => thread::sleep(QUIET_WAIT / 100),
                greeted => return greeted.map(Some),
            }
        }
    }

    fn greet(socket: UnixStream, path: &Path) -> io::Result<(Self, Inheritance)> {
        let (theirs, ours) = (getsockopt(&socket, PeerCredentials)?.uid(), geteuid());
        if theirs != ours.as_raw() {
            return Err(io::Error::other(format!("it runs as user {theirs}, and this one as {ours}")));
        }
        let mut link = channel::link(&socket)?;
        let hello =
            Hello { magic: MAGIC.into(), version: VERSION, release: env!("CARGO_PKG_VERSION").into() };
        link.send_frame(HELLO, &hello.encode())?;
        if !channel::becomes_readable(&socket, QUIET_WAIT) {
            log::info!("waiting for the server at {path:?}, which may be loading or taking over itself");
        }
        let offer = Offer::decode(&expect(&mut link, OFFER)?)?;
        if !(1..=VERSION).contains(&offer.version) {
            return Err(io::Error::other(format!("it speaks version {} of the protocol", offer.version)));
        }
        let named = offer.descriptors.iter().map(|name| Ok((name.clone(), link.descriptor()?)));
        let inheritance = Inheritance(named.collect::<io::Result<_>>()?);
        let is_parent = getppid().as_raw().cast_unsigned() == offer.pid;
        Ok((Self { offer, offered_at: Instant::now(), is_parent, socket, link }, inheritance))
    }

    /// Goes on from its own, so that expiries keep their meaning.
    pub fn clock(&self) -> Clock {
        Clock::continuing(Duration::from_micros(self.offer.clock_micros), self.offered_at)
    }

    /// Tells it to stop serving, and returns once it has. `None` if it has died instead.
    pub fn take(&mut self, config: &Config) -> io::Result<Option<Frozen>> {
        // One that is stopping has left a refusal to read.
        _ = self.link.send_frame(TAKE, &Take { pid: process::id() }.encode());
        match expect(&mut self.link, FROZEN) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
            frozen => {
                // 0.2.0 does not say what its `-m` was.
                let mut frozen = Frozen::decode(&frozen?)?;
                if self.is_parent && frozen.flag_bytes == 0 {
                    frozen.flag_bytes = config.memory_bytes;
                }
                Ok(Some(frozen))
            }
        }
    }
}

fn expect(link: &mut Link, wanted: u8) -> io::Result<Vec<u8>> {
    match block_on(link.frame())? {
        (kind, payload) if kind == wanted => Ok(payload),
        (REFUSAL, reason) => Err(io::Error::other(format!("it refuses: {}", reason.escape_ascii()))),
        _ => Err(malformed("answer")),
    }
}
