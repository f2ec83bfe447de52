//! Where a fill puts its items: it keeps to the rate limit, counts, and knows when to stop.

use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::source::{Connection, number, unexpected};
use crate::base::operation::{Item, KEY_BYTES_MAX, NEVER, Now};
use crate::base::prefix_set::PrefixSet;
use crate::observe::warming::{FillState, Warming};
use crate::runtime::clock::Clock;
use crate::runtime::importer::Importer;
use crate::runtime::worker::Context;
use crate::shard::Room;
use crate::store::Portable;
use crate::transfer::item::record_bytes;

const BATCH_BYTES: usize = 256 << 10;
/// Requests are sent before any reply is read, so they must fit in the sockets' buffers.
const REQUEST_BYTES_MAX: usize = 32 << 10;
/// The rate limit allows the bytes of this long at once.
const BURST: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// How long a source may go on saying that it is busy.
const BUSY_TIMEOUT: Duration = Duration::from_secs(120);
const BUSY_PAUSE: Duration = Duration::from_millis(200);

/// Keys to fetch with one pipeline of `mg`.
#[derive(Default)]
pub struct Fetches {
    keys: Vec<(Vec<u8>, Room)>,
    requests: Vec<u8>,
    sent_second: u32,
}

impl Fetches {
    /// False if the key can be spelt neither as it is nor in base64.
    pub fn add(&mut self, key: &[u8], room: Room) -> bool {
        if key.iter().all(|&byte| byte > b' ') {
            [b"mg ", key].iter().for_each(|part| self.requests.extend_from_slice(part));
        } else if key.len().div_ceil(3) * 4 <= KEY_BYTES_MAX {
            _ = write!(self.requests, "mg {} b", BASE64_STANDARD.encode(key));
        } else {
            return false;
        }
        self.requests.extend_from_slice(b" v f t u\r\n");
        self.keys.push((key.into(), room));
        true
    }

    pub fn is_full(&self) -> bool {
        self.requests.len() >= REQUEST_BYTES_MAX
    }

    pub fn send(&mut self, connection: &mut Connection, now: Now) -> io::Result<()> {
        self.sent_second = now.seconds;
        connection.send(&self.requests)
    }
}

pub struct Sink {
    context: Arc<Context>,
    importer: Importer,
    clock: Clock,
    batch_bytes: usize,
    has_changes_away: bool,
    bytes_per_second: Option<f64>,
    /// When the bytes copied so far are paid for.
    paid_at: Instant,
    started: Instant,
    logged: Instant,
}

impl Sink {
    pub fn new(context: &Arc<Context>, clock: Clock, bytes_per_second: Option<u64>) -> Self {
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
            } else if !std::mem::replace(&mut has_logged, true) {
                log::info!("peer fill: waiting for the source, which says: {}", line.escape_ascii());
            }
            self.pause(BUSY_PAUSE)?;
        }
    }

    /// Its times must be in this server's clock. It gets a CAS value of this server's.
    #[inline]
    pub fn add(&mut self, mut record: Portable, room: Room) -> io::Result<()> {
        (record.item.cas, record.item.claimed) = (0, false);
        self.importer.add(&record, None, room);
        self.count(record_bytes(&record), room)
    }

    pub fn remove(&mut self, key: &[u8]) -> io::Result<()> {
        self.add(record_of(key, Item::default()), Room::Evict)
    }

    #[inline]
    fn count(&mut self, bytes: usize, room: Room) -> io::Result<()> {
        let warming = &self.context.shared().warming;
        warming.fill_bytes.fetch_add(bytes as u64, Relaxed);
        if room != Room::IfFree {
            self.has_changes_away = true;
            warming.fill_changes.fetch_add(1, Relaxed);
        } else if let Some(rate) = self.bytes_per_second {
            self.paid_at += Duration::from_secs_f64(bytes as f64 / rate);
        }
        self.batch_bytes += bytes;
        if self.batch_bytes >= BATCH_BYTES { self.send() } else { Ok(()) }
    }

    /// Reads the replies to `fetches`, which have been sent. With `is_paced` it keeps to the rate limit.
    pub fn receive(
        &mut self,
        fetches: Fetches,
        connection: &mut Connection,
        is_paced: bool,
    ) -> io::Result<()> {
        for (key, room) in fetches.keys {
            if is_paced {
                self.await_allowance()?;
            }
            let line = connection.line()?;
            let mut item = match line {
                b"EN" => {
                    if room != Room::IfFree {
                        self.remove(&key)?;
                    }
                    continue;
                }
                _ => parse_value_line(line, fetches.sent_second).ok_or_else(|| unexpected(line))?,
            };
            item.last_access = fetches.sent_second;
            let record = record_of(&key, item);
            self.importer.add_from(record, room, |piece| connection.fill(piece))?;
            connection.end_block()?;
            self.count(record_bytes(&record), room)?;
        }
        Ok(())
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
    pub fn drop_copies(&mut self, prefixes: PrefixSet) {
        self.importer.drop_copies(prefixes);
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

fn record_of<'a>(key: &'a [u8], item: Item<'a>) -> Portable<'a> {
    Portable { key, item, used: false, protected: false }
}

/// `VA LENGTH fFLAGS tTTL`, and perhaps the marks of a stale item.
fn parse_value_line(line: &[u8], second: u32) -> Option<Item<'static>> {
    let mut words = line.strip_prefix(b"VA ")?.split(|&byte| byte == b' ');
    let value_len = number(words.next()?).filter(|&len| len <= 1 << 30)?;
    let (mut flags, mut ttl, mut stale) = (None, None, false);
    for word in words {
        match word {
            [b'f', digits @ ..] => flags = number(digits),
            [b't', digits @ ..] => ttl = number::<i64>(digits),
            _ => stale |= word == b"X",
        }
    }
    let expiry = match ttl? {
        -1 => NEVER,
        ttl => ttl.saturating_add(second.into()).clamp(0, (NEVER - 1).into()) as u32,
    };
    Some(Item { value_len, flags: flags?, expiry, stale, ..Item::default() })
}
