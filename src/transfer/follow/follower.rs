//! Connects to the source for as long as the fill lasts, and decides what each outcome means for the copies.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::copier::{Copier, ending};
use super::feed::Feed;
use super::listing::{SourceListing, SourceProcess};
use crate::base::following::MARK;
use crate::config::WarmFrom;
use crate::transfer::feed::Followers;
use crate::transfer::formats::feed::{Greeting, VERSION};
use crate::transfer::formats::handover::Following;
use crate::transfer::intake::Delivery;
use crate::transfer::link::{Link, SECOND_MICROS, unexpected};
use crate::transfer::sink::Sink;
use crate::transfer::warming::{FillState, Warming};

/// A connection on which nothing comes for this long is made anew.
const SILENCE_MICROS: u64 = 10 * SECOND_MICROS;
/// `warm_stop` waits this long for a source that is silent, and this long for one that is busy.
const STOP_SILENCE_MICROS: u64 = 2 * SECOND_MICROS;
const STOP_BUSY_MICROS: u64 = 30 * SECOND_MICROS;
/// Short, because a source that has restarted lists only so many changes for a follower that returns.
const RETRY_MICROS: u64 = 50_000;
const REFUSED_RETRY_MICROS: u64 = SECOND_MICROS;

/// What the cache holds when the fill begins.
#[derive(Clone, Copy)]
pub enum Restored {
    Nothing,
    /// The items of a saved cache or a predecessor.
    Items(Following),
}

pub struct Follower {
    name: String,
    /// A user, a space and a password.
    login: Option<Vec<u8>>,
    copier: Copier,
    feed: Feed,
    listing: Option<SourceListing>,
    /// A source has been found not to be superseded.
    has_had_source: bool,
    /// Clients had written on the server that saved the items, so a mark may be that server's.
    is_written_before: bool,
    /// Nothing has answered at the address since it was found empty.
    is_gone: bool,
    /// The present connection has come as far as following.
    is_open: bool,
    last_complaint: String,
}

impl Follower {
    /// Call it before any client is served, and then have every partition track its copies. `None` if a
    /// predecessor has ended the fill.
    pub fn begin(
        settings: &WarmFrom,
        login: Option<Vec<u8>>,
        restored: Restored,
        sink: Sink,
        (warming, followers): (&Arc<Warming>, &Arc<Followers>),
    ) -> Option<Self> {
        let mut follower = Self {
            name: settings.to_string(),
            login,
            copier: Copier::new(sink, Arc::clone(warming), Arc::clone(followers), settings.bytes_per_second),
            feed: Feed::default(),
            listing: None,
            has_had_source: false,
            is_written_before: false,
            is_gone: false,
            is_open: false,
            last_complaint: String::new(),
        };
        let (now, copier) = (follower.copier.micros(), &mut follower.copier);
        let lag_micros_max = settings.lag_max.as_micros() as u64;
        warming.lag_micros_max.store(lag_micros_max, Relaxed);
        if let Restored::Items(following) = restored {
            copier.set_following(following);
            copier.has_copies = true;
        }
        match restored {
            Restored::Items(Following::Ended) => {
                log::warn!(
                    "--warm-from has no effect: clients may have moved to the server that left these items"
                );
                return None;
            }
            Restored::Items(Following::At { source, ticket, replies, visible_micros, is_written }) => {
                (follower.feed, follower.has_had_source) = (Feed::inherited(source, ticket, replies), true);
                warming.source.store(source, Relaxed);
                warming.copies.set_visible_until(now.saturating_add(visible_micros));
                if is_written {
                    copier.service.has_unknown_writes = true;
                    warming.is_written.store(true, Relaxed);
                    copier.service.note_write(now);
                }
                follower.is_gone = visible_micros == u64::MAX;
            }
            _ => {
                follower.is_written_before = matches!(restored, Restored::Items(Following::Written));
                warming.is_written.store(follower.is_written_before, Relaxed);
                if follower.is_written_before {
                    copier.service.note_write(now.max(1));
                }
                warming.is_incomplete.store(true, Relaxed);
                warming.is_undecided.store(copier.has_copies, Relaxed);
                warming.copies.set_visible_until(if copier.has_copies { 0 } else { now + lag_micros_max });
            }
        }
        warming.set_fill_state(FillState::Copying);
        if follower.is_gone {
            follower.note_gone();
        }
        Some(follower)
    }

    /// `connect` fails with `ConnectionRefused` if nothing listens at the address, and with
    /// `HostUnreachable` if no host is found there.
    pub async fn run(mut self, mut connect: impl FnMut() -> io::Result<Link>) {
        let (state, reason) = loop {
            self.is_open = false;
            let outcome = match connect() {
                Ok(link) => self.attend(link).await,
                Err(error) => Err(error),
            };
            self.copier.store(true).await;
            self.copier.warming.is_undecided.store(false, Relaxed);
            let is_busy = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ResourceBusy);
            let pause_micros = match outcome {
                Ok(()) => {
                    log::info!("peer fill: {} has stopped, and every change of its has come", self.name);
                    self.last_complaint = GONE.into();
                    self.note_gone();
                    RETRY_MICROS
                }
                Err(reason) if reason.kind() == ErrorKind::Interrupted => break (FillState::Stopped, reason),
                Err(reason) if reason.kind() == ErrorKind::AlreadyExists => break (FillState::Off, reason),
                Err(error) => self.note_failure(&error),
            };
            if let Err(reason) = self.pause(pause_micros, is_busy).await {
                break (FillState::Stopped, reason);
            }
        };
        match state {
            FillState::Off => log::warn!("--warm-from {} has no effect: {reason}", self.name),
            _ => log::info!("peer fill from {} has ended: {reason}", self.name),
        }
        let Copier { warming, .. } = &self.copier;
        warming.copies.set_visible_until(u64::MAX);
        warming.current_micros.store(0, Relaxed);
        warming.is_incomplete.store(false, Relaxed);
        warming.set_fill_state(state);
        self.copier.set_following(Following::Ended);
        self.listing = None;
        self.copier.sink.tell_all(|| Delivery::EndOfFill);
    }

    async fn pause(&mut self, micros: u64, is_busy: bool) -> io::Result<()> {
        // Unequal, so that two servers which start together and name each other do not stay in step.
        let until = self.copier.micros() + micros / 2 + self.copier.followers.id() % (micros / 2);
        loop {
            self.copier.check()?;
            let now = self.copier.micros();
            if self.copier.stop_at().is_some_and(|at| !is_busy || now > at + STOP_BUSY_MICROS) {
                return Err(ending("it was told to stop, and could not take the last changes"));
            } else if now >= until {
                return Ok(());
            }
            self.copier.sink.sleep(RETRY_MICROS.min(until - now)).await;
        }
    }

    /// Returns how long to wait before the next attempt.
    fn note_failure(&mut self, error: &io::Error) -> u64 {
        let is_nobody = error.kind() == ErrorKind::ConnectionRefused
            || error.kind() == ErrorKind::HostUnreachable && !self.has_had_source;
        let is_refusal = matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::Other);
        let complaint = if is_nobody { GONE.into() } else { error.to_string() };
        if complaint != self.last_complaint {
            log::warn!("peer fill: cannot follow {}, and will keep trying: {complaint}", self.name);
            self.last_complaint = complaint;
        }
        if is_nobody {
            // Another process has been there since the one that sent all.
            self.feed.has_all &= self.is_gone;
            self.note_gone();
        } else if is_refusal {
            self.note_present();
            if !self.copier.has_copies {
                self.copier.note_incomplete();
            }
            if self.is_open && error.kind() == ErrorKind::InvalidData && self.copier.may_start_over().is_ok()
            {
                (self.feed, self.listing) = Default::default();
                self.copier.drop_copies("the source has sent nonsense");
            }
        }
        if is_refusal || !(self.is_gone || self.is_open || error.kind() == ErrorKind::ResourceBusy) {
            self.copier.warming.set_fill_state(FillState::Failed);
        }
        if is_refusal { REFUSED_RETRY_MICROS } else { RETRY_MICROS }
    }

    /// The copies are all that is left, so they are served.
    fn note_gone(&mut self) {
        let warming = &self.copier.warming;
        // A source that died in the middle of the first copy has left no warm server.
        let is_incomplete =
            warming.is_incomplete.fetch_and(self.has_had_source, Relaxed) && self.has_had_source;
        warming.set_fill_state(if is_incomplete { FillState::Failed } else { FillState::SourceGone });
        warming.current_micros.store(0, Relaxed);
        warming.copies.set_visible_until(u64::MAX);
        self.copier.service.note_gone();
        self.is_gone = true;
    }

    fn note_present(&mut self) {
        if std::mem::take(&mut self.is_gone) && self.copier.has_copies {
            let now = self.copier.micros();
            self.copier.serve_from(now);
        }
    }

    /// Follows over one connection. `Ok` if the source has stopped and sent all.
    async fn attend(&mut self, mut link: Link) -> io::Result<()> {
        let warming = Arc::clone(&self.copier.warming);
        link.limit_silence(move || {
            if warming.is_told_to_stop.load(Relaxed) { STOP_SILENCE_MICROS } else { SILENCE_MICROS }
        });
        self.log_in(&mut link).await?;
        if !self.has_had_source && link.ask(format!("mg {MARK} f\r\n")).await.and_then(is_hit)? {
            let reason =
                format!("clients have left it for another server. To copy it anyway, delete its key {MARK}");
            // Without items of its own, this server must not pass for a warm one.
            let kind = if self.is_written_before { ErrorKind::AlreadyExists } else { ErrorKind::Other };
            return Err(io::Error::new(kind, reason));
        }
        let outcome = self.follow(&mut link).await;
        if outcome.as_ref().is_err_and(|reason| reason.kind() == ErrorKind::Interrupted)
            && let Err(error) = self.copier.update_mark(&mut link, true).await
        {
            log::warn!("peer fill: cannot leave the key {MARK} on {}: {error}", self.name);
        }
        outcome
    }

    /// A server without logins would store the password as an item, so it is first seen to want one.
    async fn log_in(&mut self, link: &mut Link) -> io::Result<()> {
        let Some(token) = &self.login else { return Ok(()) };
        // memcached closes on a first line that is much shorter.
        match link.ask(format!("mg {MARK} f\r\n")).await? {
            b"CLIENT_ERROR unauthenticated" => {}
            line => return is_hit(line).map(drop),
        }
        match link
            .ask([format!("set login 0 0 {}\r\n", token.len()).as_bytes(), token, b"\r\n"].concat())
            .await?
        {
            b"STORED" => Ok(()),
            line => Err(unexpected(line)),
        }
    }

    async fn follow(&mut self, link: &mut Link) -> io::Result<()> {
        let line = link.ask(format!("replicate start {VERSION}\r\n")).await?;
        let (greeting, is_memcached) = (Greeting::decode(line), line == b"ERROR");
        let refusal = (greeting.is_none() && !is_memcached && line != b"OK 1").then(|| unexpected(line));
        self.copier.check()?;
        self.note_present();
        refusal.map_or(Ok(()), Err)?;
        let source = greeting.map_or(0, |greeting| greeting.id);
        if source == self.copier.followers.id() {
            return Err(io::Error::new(ErrorKind::AlreadyExists, "that is this server"));
        }
        let is_new = self.copier.warming.source.swap(source, Relaxed) != source;
        self.copier.service.is_mutual &= !is_new || self.copier.service.has_taken_over();
        if is_new && greeting.is_some_and(|greeting| greeting.is_follower) {
            self.copier.service.unmarked_until = self.copier.micros() + 2 * SILENCE_MICROS;
        }
        if is_memcached {
            let process = SourceProcess::ask(link).await?;
            if !self.listing.as_ref().is_some_and(|listing| listing.is_of(process)) {
                self.copier.may_start_over()?;
                self.copier.drop_copies("the source cannot say what it has changed");
                (self.feed, self.listing) =
                    (Feed::default(), Some(SourceListing::new(process, &self.copier.sink.pool)));
                self.copier.begin_copy();
            }
        } else {
            self.feed.open(link, greeting, &mut self.copier).await?;
            self.listing = None;
        }
        if !std::mem::replace(&mut self.has_had_source, true) || self.last_complaint == GONE {
            log::info!("peer fill: copying from {}, and following its changes", self.name);
            self.last_complaint.clear();
        }
        self.is_open = true;
        self.copier.warming.is_undecided.store(false, Relaxed);
        match &mut self.listing {
            Some(listing) => listing.follow(link, &mut self.copier).await,
            None => self.feed.follow(link, &mut self.copier).await,
        }
    }
}

const GONE: &str = "nothing listens there, so this server serves what it has";

fn is_hit(line: &[u8]) -> io::Result<bool> {
    match line.get(..2) {
        Some(b"EN") => Ok(false),
        // The second is that of memcached before 1.6.10.
        Some(b"HD" | b"OK") if line.ends_with(b" f0") => Ok(true),
        _ => Err(unexpected(line)),
    }
}
