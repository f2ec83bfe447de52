//! Connects to the source for as long as the fill lasts, and decides what each outcome means for the copies.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::copier::{CANNOT_SAY, Copier, ending};
use super::feed::Feed;
use super::listing::SourceListing;
use super::process::SourceProcess;
use crate::base::following::MARK;
use crate::config::WarmFrom;
use crate::transfer::feed::Followers;
use crate::transfer::formats::feed::{Greeting, Origin, VERSION};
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
/// For a source that refuses, or that the clients have left.
const SLOW_RETRY_MICROS: u64 = SECOND_MICROS;

pub struct Follower {
    name: String,
    /// A user, a space and a password.
    login: Option<Vec<u8>>,
    copier: Copier,
    feed: Feed,
    listing: Option<SourceListing>,
    /// A source has been found not to be superseded.
    has_had_source: bool,
    /// Nothing has answered at the address since it was found empty.
    is_gone: bool,
    /// The present connection has come as far as following.
    is_open: bool,
    /// The id of the last source that has been made to start over for its mark.
    sent_back: u64,
    last_complaint: String,
}

impl Follower {
    /// Call it before any client is served, and then have every partition track its copies. `None` if the
    /// server that left the items has ended the fill.
    pub fn begin(
        settings: &WarmFrom,
        login: Option<Vec<u8>>,
        (origin, following): (Origin, Following),
        sink: Sink<'static>,
        (warming, followers): (&Arc<Warming>, &Arc<Followers>),
    ) -> Option<Self> {
        let mut copier =
            Copier::new(sink, Arc::clone(warming), Arc::clone(followers), settings.bytes_per_second);
        let (now, lag_micros_max) = (copier.micros(), settings.lag_max.as_micros() as u64);
        warming.lag_micros_max.store(lag_micros_max, Relaxed);
        copier.set_following(following);
        copier.has_copies = origin != Origin::Empty;
        let place = match following {
            Following::Ended => {
                log::warn!(
                    "--warm-from has no effect: clients may have moved to the server that left these items"
                );
                return None;
            }
            Following::At(place) => {
                warming.source.store(place.source, Relaxed);
                warming.copies.set_visible_until(now.saturating_add(place.visible_micros));
                warming.is_written.store(place.is_written, Relaxed);
                copier.has_unknown_writes = place.is_written;
                place.is_written.then(|| copier.service.note_write(now));
                Some(place)
            }
            Following::Nobody => {
                warming.is_incomplete.store(true, Relaxed);
                warming.is_undecided.store(copier.has_copies, Relaxed);
                warming.copies.set_visible_until(if copier.has_copies { 0 } else { now + lag_micros_max });
                None
            }
        };
        warming.set_fill_state(FillState::Copying);
        let mut follower = Self {
            name: settings.to_string(),
            login,
            copier,
            feed: place.map(Feed::inherited).unwrap_or_default(),
            listing: None,
            has_had_source: place.is_some(),
            is_gone: false,
            is_open: false,
            sent_back: 0,
            last_complaint: String::new(),
        };
        if place.is_some_and(|place| place.visible_micros == u64::MAX) {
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
        // A successor hears of it from the source.
        self.copier.schedule_flush(!self.copier.warming.is_handed_over.load(Relaxed) || self.is_gone);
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
            let is_nonsense = self.is_open && error.kind() == ErrorKind::InvalidData;
            if is_nonsense && self.copier.start_over("the source has sent nonsense").is_ok() {
                (self.feed, self.listing) = Default::default();
            }
        }
        if is_refusal || !(self.is_gone || self.is_open || error.kind() == ErrorKind::ResourceBusy) {
            self.copier.warming.set_fill_state(FillState::Failed);
        }
        if is_refusal || self.is_gone && self.copier.service.has_taken_over() {
            SLOW_RETRY_MICROS
        } else {
            RETRY_MICROS
        }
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
        (self.copier.service.was_gone, self.is_gone) = (true, true);
        self.copier.schedule_flush(true);
    }

    fn note_present(&mut self) {
        if std::mem::take(&mut self.is_gone) && self.copier.has_copies {
            let now = self.copier.micros();
            self.copier.serve_from(now);
            self.copier.schedule_flush(false);
        }
    }

    /// Follows over one connection. `Ok` if the source has stopped and sent all.
    async fn attend(&mut self, mut link: Link) -> io::Result<()> {
        let warming = Arc::clone(&self.copier.warming);
        link.limit_silence(move || {
            if warming.is_told_to_stop.load(Relaxed) { STOP_SILENCE_MICROS } else { SILENCE_MICROS }
        });
        // It keeps trying, since without items of its own this server must not pass for a warm one.
        if self.log_in(&mut link).await? && !self.has_had_source {
            self.renew_marked_source(&mut link).await?;
            return Err(io::Error::other(format!(
                "clients have left it for another server. To copy it anyway, delete its key {MARK}"
            )));
        }
        let outcome = self.follow(&mut link).await;
        if outcome.as_ref().is_err_and(|reason| reason.kind() == ErrorKind::Interrupted)
            && let Err(error) = self.copier.update_mark(&mut link, true).await
        {
            log::warn!("peer fill: cannot leave the key {MARK} on {}: {error}", self.name);
        }
        outcome
    }

    /// A marked source that follows this server may lack the writes of an earlier process here, which died before
    /// it saw that they follow each other. So that source drops its items, the mark among them.
    async fn renew_marked_source(&mut self, link: &mut Link) -> io::Result<()> {
        if self.copier.followers.count() > 0
            && let Some(source) = Greeting::decode(link.ask(format!("replicate start {VERSION}\r\n")).await?)
            // One that had no copies has dropped nothing. Once is enough, since others may mark it again.
            && self.copier.followers.send_back(source.id, source.id != self.sent_back)
            && std::mem::replace(&mut self.sent_back, source.id) != source.id
        {
            log::warn!(
                "peer fill: {} follows this server but has missed writes, so it starts over",
                self.name
            );
        }
        Ok(())
    }

    /// Returns whether the source has the mark.
    async fn log_in(&mut self, link: &mut Link) -> io::Result<bool> {
        // A server without logins would store the password as an item, so it is first seen to want one.
        // memcached closes on a first line that is much shorter than this.
        let request = format!("mg {MARK} f\r\n");
        let token = match (link.ask(&request).await?, &self.login) {
            (b"CLIENT_ERROR unauthenticated", Some(token)) => token,
            (line, _) => return is_hit(line),
        };
        let login = [format!("set login 0 0 {}\r\n", token.len()).as_bytes(), token, b"\r\n"].concat();
        match link.ask(login).await? {
            b"STORED" => is_hit(link.ask(request).await?),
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
        if let Some(greeting) = greeting {
            self.feed.open(link, greeting, &mut self.copier).await?;
            self.listing = None;
        } else {
            self.open_older(link, is_memcached).await?;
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

    /// Neither a memcached nor 0.2.0 can say what it has changed since its start. So the copies of one that
    /// has died stay only if the next is still blank.
    async fn open_older(&mut self, link: &mut Link, is_memcached: bool) -> io::Result<()> {
        let (mut asked, mut process) = (self.copier.micros(), SourceProcess::ask(link).await?);
        if is_memcached && self.listing.as_ref().is_some_and(|listing| listing.is_of(process)) {
            return Ok(());
        }
        let is_orphan = self.has_had_source && self.copier.has_copies && self.copier.service.was_gone;
        if is_orphan && process.is_follower && self.copier.followers.count() > 0 {
            // It would drop its copies with ours, or else send each of them back for ever.
            return Err(io::Error::new(ErrorKind::ResourceBusy, "it follows this server. Send it warm_stop"));
        }
        // The feed of 0.2.0 has every change from now on, but no listing shows the delete of an absent key.
        while is_orphan && process.is_blank && is_memcached {
            self.copier.serve_from(asked);
            self.pause(RETRY_MICROS, false).await?;
            (asked, process) = (self.copier.micros(), SourceProcess::ask(link).await?);
        }
        if !(is_orphan && process.is_blank) {
            self.copier.start_over(CANNOT_SAY)?;
        }
        self.listing = is_memcached.then(|| SourceListing::new(process, &self.copier.sink.pool));
        self.feed.begin(0, None, &mut self.copier);
        Ok(())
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
