//! Where a fill puts its items: it keeps to the rate limit, counts, and knows when to stop.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{mem, thread};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::source::{Connection, number, unexpected};
use crate::base::operation::{Item, KEY_BYTES_MAX, NEVER, Now};
use crate::base::prefix_set::PrefixSet;
use crate::formats::item::record_bytes;
use crate::observe::warming::{FillState, Warming};
use crate::runtime::clock::Clock;
use crate::runtime::importer::Importer;
use crate::runtime::worker::WorkerGroup;
use crate::shard::WhenFull;
use crate::store::Portable;

const BATCH_BYTES: usize = 256 << 10;
/// Requests are sent before any reply is read, so they must fit in the sockets' buffers.
const REQUEST_BYTES_MAX: usize = 32 << 10;
/// The rate limit allows the bytes of this long at once.
const BURST: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// How soon a flush here is noticed while the source is idle.
const REFRESH_INTERVAL: Duration = Duration::from_millis(200);
/// How long a source may go on saying that it is busy.
const BUSY_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a fill that has been stopped goes on reading replies, for the sake of the wins among them.
const ABANDON_TIMEOUT: Duration = Duration::from_secs(2);
const BUSY_PAUSE: Duration = Duration::from_millis(200);

/// Keys to fetch with one pipeline of `mg`.
#[derive(Default)]
pub struct Fetches {
    keys: VecDeque<(Vec<u8>, WhenFull)>,
    requests: Vec<u8>,
    sent_second: u32,
    /// The commands that were sent after them, each answered with a line.
    returns: usize,
}

impl Fetches {
    /// False if the key can be spelt neither as it is nor in base64.
    pub fn add(&mut self, key: &[u8], when_full: WhenFull) -> bool {
        let is_spelt = put_command(&mut self.requests, "mg", key, "v f t c u");
        if is_spelt {
            self.keys.push_back((key.into(), when_full));
        }
        is_spelt
    }

    pub fn is_full(&self) -> bool {
        self.requests.len() >= REQUEST_BYTES_MAX
    }
}

fn put_command(requests: &mut Vec<u8>, name: &str, key: &[u8], flags: &str) -> bool {
    let is_one_word = key.iter().all(|&byte| byte > b' ');
    let encoded = (!is_one_word).then(|| BASE64_STANDARD.encode(key));
    if encoded.as_ref().is_some_and(|encoded| encoded.len() > KEY_BYTES_MAX) {
        return false;
    }
    let (key, gap) = encoded.as_ref().map_or((key, " "), |encoded| (encoded.as_bytes(), " b "));
    let parts = [name.as_bytes(), b" ", key, gap.as_bytes(), flags.as_bytes(), b"\r\n"];
    parts.iter().for_each(|part| requests.extend_from_slice(part));
    true
}

pub struct Sink {
    context: Arc<WorkerGroup>,
    importer: Importer,
    clock: Clock,
    batch_bytes: usize,
    has_changes_away: bool,
    bytes_per_second: Option<f64>,
    /// When the bytes copied so far are paid for.
    paid_at: Instant,
    started: Instant,
    logged: Instant,
    refreshed: Instant,
    /// Commands that give back the rights to refill stale items, which fetching them has won.
    returns: Vec<Vec<u8>>,
}

impl Sink {
    pub fn new(context: &Arc<WorkerGroup>, clock: Clock, bytes_per_second: Option<u64>) -> Self {
        let (importer, now) = (Importer::new(context), Instant::now());
        let (context, bytes_per_second) = (Arc::clone(context), bytes_per_second.map(|rate| rate as f64));
        Self {
            context,
            importer,
            clock,
            batch_bytes: 0,
            has_changes_away: false,
            bytes_per_second,
            paid_at: now,
            started: now,
            logged: now,
            refreshed: now,
            returns: Vec::new(),
        }
    }

    pub fn warming(&self) -> &Warming {
        &self.context.shared().warming
    }

    pub fn now(&mut self) -> Now {
        self.clock.now()
    }

    /// A copy has found no room, so there is no use in more.
    pub fn is_full(&self) -> bool {
        self.importer.total().was_full
    }

    /// How many bytes of copies the rate limit allows now.
    pub fn allowance(&mut self) -> usize {
        let Some(rate) = self.bytes_per_second else { return usize::MAX };
        let now = Instant::now();
        self.paid_at = self.paid_at.max(now.checked_sub(BURST).unwrap_or(now));
        (now.saturating_duration_since(self.paid_at).as_secs_f64() * rate) as usize
    }

    pub fn await_allowance(&mut self) -> io::Result<()> {
        while self.allowance() == 0 {
            self.pause(BURST / 10)?;
        }
        Ok(())
    }

    pub fn pause(&mut self, time: Duration) -> io::Result<()> {
        if self.refreshed.elapsed() >= REFRESH_INTERVAL {
            self.refreshed = Instant::now();
            self.importer.refresh();
        }
        self.flush()?;
        thread::sleep(time);
        Ok(())
    }

    /// Repeats `ask` until the line that it returns does not say that the source is busy.
    pub fn ask_patiently(&mut self, mut ask: impl FnMut() -> io::Result<Vec<u8>>) -> io::Result<Vec<u8>> {
        let (deadline, mut has_logged) = (Instant::now() + BUSY_TIMEOUT, false);
        loop {
            let line = ask()?;
            if !line.starts_with(b"BUSY") && !line.starts_with(b"ERROR locked") {
                return Ok(line);
            } else if Instant::now() > deadline {
                return Err(unexpected(&line));
            } else if !mem::replace(&mut has_logged, true) {
                log::info!("peer fill: waiting for the source, which says: {}", line.escape_ascii());
            }
            self.pause(BUSY_PAUSE)?;
        }
    }

    /// Its times must be in this server's clock. It gets a CAS value of this server's.
    #[inline]
    pub fn add(&mut self, mut record: Portable, when_full: WhenFull) -> io::Result<()> {
        if is_placeholder(&record.item) {
            record.item.expiry = 0;
        }
        (record.item.cas, record.item.claimed) = (0, false);
        self.importer.add(&record, None, when_full);
        self.count(record_bytes(&record), when_full)
    }

    pub fn remove(&mut self, key: &[u8]) -> io::Result<()> {
        self.add(record_of(key, Item::default()), WhenFull::Evict)
    }

    #[inline]
    fn count(&mut self, bytes: usize, when_full: WhenFull) -> io::Result<()> {
        let warming = &self.context.shared().warming;
        warming.fill_bytes.fetch_add(bytes as u64, Relaxed);
        if when_full != WhenFull::Skip {
            self.has_changes_away = true;
            warming.fill_changes.fetch_add(1, Relaxed);
        } else if let Some(rate) = self.bytes_per_second {
            self.paid_at += Duration::from_secs_f64(bytes as f64 / rate);
        }
        self.batch_bytes += bytes;
        if self.batch_bytes >= BATCH_BYTES { self.send() } else { Ok(()) }
    }

    pub fn request(&mut self, fetches: &mut Fetches, connection: &mut Connection) -> io::Result<()> {
        (fetches.sent_second, fetches.returns) = (self.now().seconds, self.returns.len());
        fetches.requests.extend(self.returns.drain(..).flatten());
        connection.send(&fetches.requests)
    }

    /// The same and `receive`, and then nothing is owed to the source.
    pub fn fetch(&mut self, mut fetches: Fetches, connection: &mut Connection) -> io::Result<()> {
        while !fetches.keys.is_empty() || !self.returns.is_empty() {
            self.request(&mut fetches, connection)?;
            self.receive(&mut mem::take(&mut fetches), connection, false)?;
        }
        Ok(())
    }

    /// Reads the replies to `fetches`, which have been sent. With `is_paced` it keeps to the rate limit.
    pub fn receive(
        &mut self,
        fetches: &mut Fetches,
        connection: &mut Connection,
        is_paced: bool,
    ) -> io::Result<()> {
        while !fetches.keys.is_empty() {
            if is_paced {
                self.await_allowance()?;
            }
            let (key, when_full) = fetches.keys.pop_front().expect("checked above");
            let line = connection.line()?;
            let item = match line {
                b"EN" => {
                    if when_full != WhenFull::Skip {
                        self.remove(&key)?;
                    }
                    continue;
                }
                _ => parse_value_line(line, fetches.sent_second).ok_or_else(|| unexpected(line))?,
            };
            self.note_win(&key, &item);
            let expiry = if is_placeholder(&item) { 0 } else { item.expiry };
            let item = Item { expiry, last_access: fetches.sent_second, cas: 0, claimed: false, ..item };
            let record = record_of(&key, item);
            self.importer.add_from(record, when_full, |piece| connection.fill(piece))?;
            connection.end_block()?;
            self.count(record_bytes(&record), when_full)?;
        }
        (0..mem::take(&mut fetches.returns)).try_for_each(|_| connection.line().map(drop))
    }

    /// Without its return, the source's clients would wait for this server to refill a stale item.
    fn note_win(&mut self, key: &[u8], item: &Item) {
        if item.won {
            put_command(self.returns.push_mut(Vec::new()), "md", key, &format!("I C{}", item.cas));
        }
    }

    /// Discards the replies that are left of `unread`, and returns what they and earlier ones have won.
    pub fn abandon(&mut self, unread: VecDeque<Fetches>, connection: &mut Connection) -> io::Result<()> {
        let (deadline, mut value) = (Instant::now() + ABANDON_TIMEOUT, vec![0; 64 << 10]);
        for fetches in unread {
            for (key, _) in fetches.keys {
                if Instant::now() > deadline {
                    return Err(ErrorKind::TimedOut.into());
                }
                let Some(item) = parse_value_line(connection.line()?, 0) else { continue };
                self.note_win(&key, &item);
                let (len, step) = (item.value_len as usize, value.len());
                (0..len)
                    .step_by(step)
                    .try_for_each(|at| connection.fill(&mut value[..step.min(len - at)]))?;
                connection.end_block()?;
            }
            (0..fetches.returns).try_for_each(|_| connection.line().map(drop))?;
        }
        self.fetch(Fetches::default(), connection)
    }

    /// Whether a write or a delete of the source has come that may not be in the cache yet.
    pub fn has_changes_away(&self) -> bool {
        self.has_changes_away
    }

    pub fn send(&mut self) -> io::Result<()> {
        // Like any writer, it slows to the pace of the flash tier.
        while self.context.shared().pool.flash().is_some_and(|flash| flash.is_behind(self.clock.now().micros))
        {
            thread::sleep(Duration::from_micros(500));
        }
        self.importer.send();
        self.batch_bytes = 0;
        self.check()
    }

    /// Returns once all that has been added is in the cache.
    pub fn flush(&mut self) -> io::Result<()> {
        self.send()?;
        self.importer.wait();
        self.has_changes_away = false;
        self.check()
    }

    /// An `Interrupted` is a reason of this server's own to end the fill.
    fn check(&mut self) -> io::Result<()> {
        let (total, warming) = (self.importer.total(), &self.context.shared().warming);
        warming.fill_items.store(total.stored, Relaxed);
        let state = warming.fill_state();
        if state == FillState::Copying && self.logged.elapsed() >= LOG_INTERVAL {
            self.logged = Instant::now();
            log::info!("peer fill: {} of about {} items", total.stored, warming.source_items.load(Relaxed));
        }
        let reason = if state == FillState::Stopped || self.context.is_stopping() {
            "it was told to stop"
        } else if total.was_flushed {
            "a client has flushed this server"
        } else if total.has_lost_track {
            "clients have written more keys here than it can keep apart from the copies"
        } else {
            return Ok(());
        };
        Err(io::Error::new(ErrorKind::Interrupted, reason))
    }

    /// Removes the copies under `prefixes`, and leaves what clients have written.
    pub fn drop_filled_items(&mut self, prefixes: PrefixSet) {
        self.importer.drop_filled_items(prefixes);
    }

    pub fn summary(&self) -> String {
        let (items, bytes) = (self.importer.total().stored, self.warming().fill_bytes.load(Relaxed));
        format!(
            "{items} items ({:.1} MB) in {:.2} s",
            bytes as f64 / 1e6,
            self.started.elapsed().as_secs_f64()
        )
    }

    pub fn end(&mut self) {
        self.importer.end();
    }
}

/// What `mg` with `N` leaves until its winner stores the value. Here it would pass for an empty value.
fn is_placeholder(item: &Item) -> bool {
    item.claimed && item.value_len == 0
}

fn record_of<'a>(key: &'a [u8], item: Item<'a>) -> Portable<'a> {
    Portable { key, item, used: false, protected: false }
}

/// `VA LENGTH fFLAGS tTTL cCAS`, and perhaps the marks of a stale item.
fn parse_value_line(line: &[u8], second: u32) -> Option<Item<'static>> {
    let mut words = line.strip_prefix(b"VA ")?.split(|&byte| byte == b' ');
    let value_len = number(words.next()?).filter(|&len| len <= 1 << 30)?;
    let (mut flags, mut ttl, mut item) = (None, None, Item { value_len, ..Item::default() });
    for word in words {
        match word {
            [b'f', digits @ ..] => flags = number(digits),
            [b't', digits @ ..] => ttl = number::<i64>(digits),
            [b'c', digits @ ..] => item.cas = number(digits)?,
            b"X" => item.stale = true,
            b"W" => item.won = true,
            b"Z" => item.claimed = true,
            _ => {}
        }
    }
    let expiry = match ttl? {
        -1 => NEVER,
        ttl => ttl.saturating_add(second.into()).clamp(0, (NEVER - 1).into()) as u32,
    };
    Some(Item { flags: flags?, expiry, ..item })
}
