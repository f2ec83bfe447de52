//! Stores what a source sends: it keeps to the rate limit, counts, and says until when copies may be served.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::service::{Mark, Service};
use crate::base::following::MARK;
use crate::base::operation::{Item, KEY_BYTES_MAX, NEVER};
use crate::base::tenant::Tenant;
use crate::store::Portable;
use crate::transfer::feed::Followers;
use crate::transfer::formats::handover::Following;
use crate::transfer::formats::item::record_bytes;
use crate::transfer::intake::{Delivery, Rule};
use crate::transfer::key_map::KeyMap;
use crate::transfer::link::{Link, SECOND_MICROS, is_error, number, unexpected, words};
use crate::transfer::sink::Sink;
use crate::transfer::warming::{FillState, Warming};

/// The rate limit allows the bytes of this long at once.
const BURST_MICROS: f64 = 100_000.0;
const LOG_INTERVAL_MICROS: u64 = 5 * SECOND_MICROS;
/// How long a brief mark outlasts its follower.
const MARK_SECONDS: u32 = 600;
/// How long to wait when the flash tier is behind.
const FLASH_PAUSE_MICROS: u64 = 500;

pub const CANNOT_SAY: &str = "the source cannot say what it has changed";
const LOST_TRACK: &str = "clients have written more keys here than it can keep apart from the copies";

pub struct Copier {
    pub sink: Sink<'static>,
    pub warming: Arc<Warming>,
    pub followers: Arc<Followers>,
    pub service: Service,
    /// The cache may hold items that the source has changed.
    pub has_copies: bool,
    /// Clients have written on a predecessor, and the keys are not known here.
    pub has_unknown_writes: bool,
    /// What each delayed `flush_all` on the source would empty here, and when, in this server's clock.
    pub source_flushes: Vec<(Option<Tenant>, u32)>,
    /// Otherwise all copies are those of `default`, and the other tenants' items are not the fill's to drop.
    pub may_have_tenants: bool,
    bytes_per_micro: Option<f64>,
    /// When the bytes copied so far are paid for.
    paid_at: f64,
    started_at: u64,
    logged_at: u64,
    stop_at: Option<u64>,
    has_changes: bool,
}

/// A reason of this server's own to end the fill.
pub fn ending(reason: &str) -> io::Error {
    io::Error::new(ErrorKind::Interrupted, reason)
}

impl Copier {
    pub fn new(
        sink: Sink<'static>,
        warming: Arc<Warming>,
        followers: Arc<Followers>,
        bytes_per_second: Option<u64>,
    ) -> Self {
        Self {
            sink,
            warming,
            followers,
            service: Service::default(),
            has_copies: false,
            has_unknown_writes: false,
            source_flushes: Vec::new(),
            may_have_tenants: false,
            bytes_per_micro: bytes_per_second.map(|rate| rate as f64 / 1e6),
            paid_at: 0.0,
            started_at: 0,
            logged_at: 0,
            stop_at: None,
            has_changes: false,
        }
    }

    pub fn micros(&mut self) -> u64 {
        self.sink.now().micros
    }

    /// When it first noticed `warm_stop`. The changes before that are still to be taken.
    pub fn stop_at(&mut self) -> Option<u64> {
        if self.stop_at.is_none() && self.warming.is_told_to_stop.load(Relaxed) {
            self.stop_at = Some(self.micros());
        }
        self.stop_at
    }

    /// A copy has found no room, so there is no use in more.
    pub fn is_full(&self) -> bool {
        self.sink.total.was_full
    }

    /// How many bytes of copies the rate limit allows now.
    pub fn allowance(&mut self) -> usize {
        let Some(rate) = self.bytes_per_micro else { return usize::MAX };
        let now = self.micros() as f64;
        self.paid_at = self.paid_at.max(now - BURST_MICROS);
        ((now - self.paid_at) * rate) as usize
    }

    /// Lets the copies be served until the limit on the lag has passed since `micros`.
    pub fn serve_from(&mut self, micros: u64) {
        let until = micros.saturating_add(self.warming.lag_micros_max.load(Relaxed));
        let until = if self.service.has_taken_over() { u64::MAX } else { until };
        let was_certain = self.warming.copies.visible_until() == u64::MAX;
        self.warming.copies.set_visible_until(until);
        if was_certain && until != u64::MAX {
            self.sink.tell_all(|| Delivery::MayHide);
        }
    }

    /// The same, unless they are to be hidden sooner already.
    pub fn serve_no_longer_than_from(&mut self, micros: u64) {
        let until = self.warming.copies.visible_until();
        self.serve_from(micros.min(until.saturating_sub(self.warming.lag_micros_max.load(Relaxed))));
    }

    /// Every change that the source made before `micros` is in the cache.
    pub fn note_current_at(&mut self, micros: u64) {
        self.warming.current_micros.store(micros + 1, Relaxed);
    }

    pub fn set_following(&self, following: Following) {
        if let Ok(mut own) = self.warming.following.lock() {
            *own = if self.service.has_taken_over() { Following::Ended } else { following };
        }
    }

    /// Fails if this server has taken over, since its items are then the better ones.
    pub fn may_start_over(&mut self) -> io::Result<()> {
        self.check()?;
        if self.has_copies && self.service.has_taken_over() {
            return Err(ending("clients have moved here, and the source cannot say what it has changed"));
        } else if self.has_unknown_writes && self.service.is_written() {
            self.drop_copies(CANNOT_SAY);
            return Err(ending("a new copy would undo what clients have written on the predecessor"));
        }
        Ok(())
    }

    pub fn start_over(&mut self, why: &str) -> io::Result<()> {
        self.may_start_over().map(|()| self.drop_copies(why))
    }

    /// What clients have written here goes too, since the source may have changed those keys as well.
    pub fn drop_copies(&mut self, why: &str) {
        self.set_following(Following::Nobody);
        self.source_flushes.clear();
        if std::mem::take(&mut self.has_copies) {
            log::warn!("peer fill: dropping the copies, because {why}");
            self.flush(self.sink.pool.tenants().filter(|_| !self.may_have_tenants).map(|_| Tenant::DEFAULT));
            self.warming.fill_restarts.fetch_add(1, Relaxed);
            self.note_incomplete();
        }
    }

    /// Empties a tenant, or with `None` this server, on behalf of the source.
    pub fn flush(&mut self, tenant: Option<Tenant>) {
        self.followers.spare(self.warming.source(), tenant, || self.sink.flush_cache(tenant));
    }

    /// Makes the source's delayed flushes this server's own while no feed will bring them, or takes that back.
    pub fn schedule_flush(&mut self, is_own: bool) {
        let (second, was_flushed, pool) = (self.sink.now().seconds, self.sink.was_flushed(), &self.sink.pool);
        for &(tenant, at) in self.source_flushes.iter().filter(|_| !was_flushed) {
            let pending = pool.flushes_of(tenant, second).pending();
            if is_own && pending.is_none_or(|own| at < own) || !is_own && pending == Some(at) {
                pool.flush(tenant, if is_own { at } else { NEVER }, second);
            }
        }
    }

    /// A server that clients use stays ready.
    pub fn note_incomplete(&self) {
        self.warming.is_incomplete.fetch_or(!self.service.is_written(), Relaxed);
    }

    pub fn begin_copy(&mut self) {
        let now = self.micros();
        (self.started_at, self.logged_at) = (now, now);
        self.warming.set_fill_state(FillState::Copying);
        self.followers.note_source(self.warming.source());
        // Copies that stay are only as current as they were.
        if !std::mem::replace(&mut self.has_copies, true) {
            self.note_incomplete();
            self.serve_from(now);
            self.warming.current_micros.store(0, Relaxed);
        }
    }

    pub fn end_copy(&mut self, state: FillState) {
        let (items, megabytes) = (self.sink.total.stored, self.warming.fill_bytes.load(Relaxed) as f64 / 1e6);
        let seconds = (self.micros() - self.started_at) as f64 / 1e6;
        let extent = if self.is_full() { "until the cache was full" } else { "in all" };
        log::info!(
            "peer fill: copied {items} items ({megabytes:.1} MB) in {seconds:.2} s {extent}; following the source"
        );
        self.warming.is_incomplete.store(false, Relaxed);
        self.warming.set_fill_state(state);
    }

    /// Its times must be in this server's clock. It gets a CAS value of this server's.
    #[inline]
    pub async fn add(&mut self, record: Portable<'_>, rule: Rule) {
        let (record, rule) = as_copy(record, rule, &self.sink.keys);
        self.sink.add(&record, None, rule);
        self.count(&record, rule).await;
    }

    pub async fn remove(&mut self, key: &[u8]) {
        self.add(Portable { key, item: Item::default(), used: false, protected: false }, Rule::Change).await;
    }

    #[inline]
    async fn count(&mut self, record: &Portable<'_>, rule: Rule) {
        let bytes = record_bytes(record);
        self.warming.fill_bytes.fetch_add(bytes as u64, Relaxed);
        if rule == Rule::Change {
            self.note_changes(1);
        } else if let Some(rate) = self.bytes_per_micro {
            self.paid_at += bytes as f64 / rate;
        }
        if self.sink.has_full_batch() {
            self.await_flash().await;
            self.sink.send().await;
        }
    }

    pub fn note_changes(&mut self, count: usize) {
        self.has_changes = true;
        self.warming.fill_changes.fetch_add(count as u64, Relaxed);
    }

    /// Like any writer, it slows to the pace of the flash tier.
    async fn await_flash(&mut self) {
        while let Some(flash) = self.sink.pool.flash().cloned()
            && flash.is_behind(self.micros())
        {
            self.sink.sleep(FLASH_PAUSE_MICROS).await;
        }
    }

    /// Returns once every change that has been added is in the cache, and with `all` every copy too.
    pub async fn store(&mut self, all: bool) {
        if all || self.has_changes {
            self.await_flash().await;
            self.sink.store_all().await;
        }
        let (now, warming) = (self.micros(), &self.warming);
        if std::mem::take(&mut self.has_changes) {
            self.service.note_change(now);
        }
        let stored = self.sink.total.stored;
        warming.fill_items.store(stored, Relaxed);
        if warming.fill_state() == FillState::Copying
            && stored > 0
            && now >= self.logged_at + LOG_INTERVAL_MICROS
        {
            self.logged_at = now;
            log::info!("peer fill: {stored} of about {} items", warming.source_items.load(Relaxed));
        }
    }

    /// Takes note of what clients have done here, and fails if that ends the fill.
    pub fn check(&mut self) -> io::Result<()> {
        let has_writes = self.warming.copies.has_writes();
        self.warming.is_written.store(has_writes || self.service.is_written(), Relaxed);
        if has_writes {
            self.warming.copies.clear_writes();
            let now = self.micros();
            self.service.note_write(now);
        }
        self.service.is_mutual |= self.followers.includes(self.warming.source());
        if self.has_copies && self.service.has_taken_over() {
            self.serve_from(u64::MAX);
            self.set_following(Following::Ended);
        }
        if self.warming.is_handed_over.load(Relaxed) {
            Err(ending("it is the successor's now"))
        } else if self.sink.was_flushed() {
            Err(ending("a client has flushed this server"))
        } else if !self.warming.copies.has_lost_track() {
            Ok(())
        } else if self.service.is_source_in_use(self.sink.now().micros) {
            if self.warming.fill_state() != FillState::Failed {
                log::warn!("peer fill: {LOST_TRACK}, so the source's changes now only remove copies");
                self.warming.set_fill_state(FillState::Failed);
            }
            Ok(())
        } else {
            Err(ending(LOST_TRACK))
        }
    }

    /// Leaves the mark on the source, or takes it back. No reply may be awaited.
    pub async fn update_mark(&mut self, link: &mut Link, is_ending: bool) -> io::Result<()> {
        let (now, is_flushed) = (self.micros(), self.sink.was_flushed());
        // A fill may also end over strays, beside a source that is in use.
        let is_left =
            self.stop_at.is_some() || self.service.has_taken_over() || !self.service.is_source_in_use(now);
        let due = self.service.due_mark(is_ending && is_left && !is_flushed, now);
        if let Some(mark) = due.filter(|_| !self.warming.is_handed_over.load(Relaxed)) {
            let request = match mark {
                Mark::Absent => format!("delete {MARK}\r\n"),
                Mark::Brief => format!("set {MARK} 0 {MARK_SECONDS} 1\r\n1\r\n"),
                Mark::Lasting => format!("set {MARK} 0 0 1\r\n1\r\n"),
            };
            let line = link.ask(request).await?;
            if is_error(line) {
                log::warn!("peer fill: cannot change the key {MARK} on the source: {}", unexpected(line));
            }
            self.service.marked = (mark, now);
        }
        Ok(())
    }

    /// Copies items with one pipeline of `mg`, whose requests must fit in the sockets' buffers. On a source
    /// with tenants, the connection must be that of the keys' tenant.
    ///
    /// Returns each item that has come, without its value.
    pub async fn fetch(
        &mut self,
        link: &mut Link,
        keys: &[(&[u8], Rule)],
    ) -> io::Result<Vec<Option<Item<'static>>>> {
        let are_spelt: Vec<_> = keys
            .iter()
            .map(|(key, _)| put_command(&mut link.output, "mg", self.sink.keys.split(key).1, "v f t c u"))
            .collect();
        let (second, mut items, mut returns, mut wins) = (self.sink.now().seconds, Vec::new(), Vec::new(), 0);
        link.flush()?;
        for (&(key, rule), is_spelt) in keys.iter().zip(are_spelt) {
            let item = match if is_spelt { link.line().await? } else { b"EN" } {
                // An old memcached refuses a key in base64, and one with extstore may be short of memory.
                line if line == b"EN" || is_error(line) => None,
                line => Some(parse_value_line(line, second).ok_or_else(|| unexpected(line))?),
            };
            items.push(item);
            if let Some(item) = item {
                // Without its return, the source's clients would wait for this server to refill a stale item.
                wins += usize::from(
                    item.won
                        && put_command(
                            &mut returns,
                            "md",
                            self.sink.keys.split(key).1,
                            &format!("I C{}", item.cas),
                        ),
                );
                let (record, rule) =
                    as_copy(Portable { key, item, used: false, protected: false }, rule, &self.sink.keys);
                self.sink.add_from(link, record, rule).await?;
                link.end_block().await?;
                self.count(&record, rule).await;
            } else if rule == Rule::Change {
                self.remove(key).await;
            }
        }
        link.send(returns)?;
        for _ in 0..wins {
            link.line().await?;
        }
        Ok(items)
    }
}

#[inline]
fn as_copy<'a>(mut record: Portable<'a>, rule: Rule, keys: &KeyMap) -> (Portable<'a>, Rule) {
    // The source's mark is neither stored here, nor does it remove that of this server.
    let is_mark = keys.split(record.key).1 == MARK.as_bytes();
    // What `mg` with `N` leaves until its winner stores the value would pass for an empty value here.
    if record.item.claimed && record.item.value_len == 0 || is_mark {
        record.item.expiry = 0;
    }
    (record.item.cas, record.item.claimed) = (0, false);
    (record, if is_mark { Rule::Copy } else { rule })
}

fn is_one_word(key: &[u8]) -> bool {
    key.iter().all(|&byte| byte > b' ')
}

/// Whether a command can name the key, as it is or in base64.
pub fn can_spell(key: &[u8]) -> bool {
    is_one_word(key) || key.len().div_ceil(3) * 4 <= KEY_BYTES_MAX
}

/// False if the key cannot be spelt.
fn put_command(requests: &mut Vec<u8>, name: &str, key: &[u8], flags: &str) -> bool {
    if !can_spell(key) {
        return false;
    }
    let encoded = (!is_one_word(key)).then(|| BASE64_STANDARD.encode(key));
    let (key, gap) = encoded.as_ref().map_or((key, " "), |encoded| (encoded.as_bytes(), " b "));
    let parts = [name.as_bytes(), b" ", key, gap.as_bytes(), flags.as_bytes(), b"\r\n"];
    parts.iter().for_each(|part| requests.extend_from_slice(part));
    true
}

/// `VA LENGTH fFLAGS tTTL cCAS`, and perhaps the marks of a stale item.
fn parse_value_line(line: &[u8], second: u32) -> Option<Item<'static>> {
    let mut words = words(line.strip_prefix(b"VA ")?);
    let value_len = number(words.next()?).filter(|&len| len <= 1 << 30)?;
    let (mut flags, mut ttl, mut item) =
        (None, None, Item { value_len, last_access: second, ..Item::default() });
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
