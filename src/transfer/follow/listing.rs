//! Follows a memcached: it lists the keys again and again, and fetches what is new or has changed.
//!
//! A listing is always read to its end at full speed, since memcached may hold locks while it waits for
//! its reader. The keys that the queues have no room for are left to the next pass.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;
use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::fast::{FixedState, RandomState};
use percent_encoding::percent_decode;

use super::copier::{Copier, can_spell, ending};
use super::process::SourceProcess;
use crate::base::following::MARK;
use crate::base::operation::{KEY_BYTES_MAX, NEVER};
use crate::store::Pool;
use crate::transfer::formats::item::shift;
use crate::transfer::intake::{Prune, Rule};
use crate::transfer::link::{Link, SECOND_MICROS, number, unexpected, words};
use crate::transfer::warming::FillState;

/// Each queue of keys may take one part in this many of the limit, within these bounds.
const QUEUE_SHARE: usize = 32;
const QUEUE_BYTES: RangeInclusive<usize> = 4 << 20..=256 << 20;
/// What `SourceListing::known` takes for each key, in a table that is between half full and full.
const KNOWN_BYTES: usize = 24;
/// It takes no new key beyond one part in this many of the limit, which evicted copies could fill.
const KNOWN_SHARE: usize = 2;
/// The values of one pipeline. With extstore, memcached makes room for all of them at once, by evicting.
const FETCH_BYTES: usize = 512 << 10;
/// What a value on flash counts for at least, since its size is not listed.
const FLASH_VALUE_BYTES: usize = FETCH_BYTES / 8;
/// An item that is listed as little more than its key may be such a value.
const FLASH_ITEM_BYTES: usize = 96;
/// The pause after a pass is twice as long as its listing, and at least this.
const PAUSE_MICROS: u64 = 250_000;
const SLEEP_MICROS: u64 = 10_000;
/// Copying gives way to the next listing after ten times as long as the last took, or at least this.
const COPY_MICROS: u64 = 2 * SECOND_MICROS;
/// The first copy counts as complete when this many passes have found listed keys missing.
const MISSING_PASSES_MAX: u32 = 3;

/// The present listing has the key.
const LISTED: u32 = 1;

/// How an item was listed when it was copied.
#[derive(Clone, Copy)]
struct Known {
    /// Of its CAS value and expiry. Beside it is the bit `LISTED`.
    digest: u32,
    /// In the source's clock.
    expiry: u32,
}

#[derive(Default)]
struct FetchQueue {
    keys: Vec<u8>,
    /// The length of each key, and that of its item, or `None` if its value may be on flash.
    items: Vec<(u8, Option<u32>, Known)>,
    is_cut: bool,
}

/// What one listing asks for: the changes, the items that have been read, and the others.
type Queues = [FetchQueue; 3];

/// What has been copied from one memcached. It outlives the connection.
pub struct SourceListing {
    pool: Arc<Pool>,
    process: SourceProcess,
    /// How far its clock is ahead of this server's, give or take a second.
    lead_seconds: i64,
    /// By the hash of the key. Charged to `-m`.
    known: HashMap<u64, Known, RandomState>,
    /// The highest CAS value of the last listing. An item with a higher one has been written since.
    last_cas: Option<u64>,
    is_copying: bool,
    /// The last pass left no key out, so any other is new, even if it was written as the listing went by.
    has_all: bool,
    missing_passes: u32,
    /// Those since the last whose changes were all stored.
    listings_begun: u32,
    flash_value_bytes: Option<usize>,
}

impl SourceListing {
    pub fn new(process: SourceProcess, pool: &Arc<Pool>) -> Self {
        Self {
            pool: Arc::clone(pool),
            process,
            lead_seconds: 0,
            known: HashMap::default(),
            last_cas: None,
            is_copying: true,
            has_all: false,
            missing_passes: 0,
            listings_begun: 0,
            flash_value_bytes: None,
        }
    }

    pub fn is_of(&self, process: SourceProcess) -> bool {
        process.pid == self.process.pid && process.uptime >= self.process.uptime
    }

    /// Returns only with the reason why it cannot go on.
    pub async fn follow(&mut self, link: &mut Link, copier: &mut Copier) -> io::Result<()> {
        copier.warming.set_fill_state(if self.is_copying { FillState::Copying } else { FillState::Done });
        loop {
            let (is_last, started) = (copier.stop_at().is_some(), copier.micros());
            let began_hidden = copier.warming.copies.are_hidden(started);
            copier.warming.source_items.store(self.process.items, Relaxed);
            let is_repeated = self.listings_begun > 0;
            self.listings_begun += 1;
            let [changes, read, others] = self.list(link, copier).await?;
            let listing_micros = copier.micros() - started;
            // After the listing, which leaves out what has expired while it ran.
            self.process = SourceProcess::ask(link).await?;
            self.lead_seconds = i64::from(self.process.time) - i64::from(copier.sink.now().seconds);
            self.drop_unlisted(copier).await;
            self.fetch(link, &changes, Rule::Change, u64::MAX, copier).await?;
            copier.store(true).await;
            copier.note_current_at(started);
            self.listings_begun = 0;
            // After a silence, a pass that began before it proves nothing.
            let now = copier.micros();
            let is_sound = began_hidden || is_repeated || !copier.warming.copies.are_hidden(now);
            copier.serve_from(if is_sound { now } else { started });
            if is_last {
                return Err(ending("it was told to stop"));
            }
            let (deadline, mut left) =
                (copier.micros() + COPY_MICROS.max(10 * listing_micros), Left::Nothing);
            for queue in [&read, &others] {
                if left != Left::Keys {
                    left = left.max(self.fetch(link, queue, Rule::Copy, deadline, copier).await?);
                }
            }
            copier.store(true).await;
            self.has_all &= left == Left::Nothing;
            self.missing_passes += u32::from(left == Left::Missing);
            let is_whole =
                left == Left::Nothing || left == Left::Missing && self.missing_passes >= MISSING_PASSES_MAX;
            if self.is_copying && (is_whole || copier.is_full()) {
                self.is_copying = false;
                copier.end_copy(FillState::Done);
            }
            let until =
                copier.micros() + if self.is_copying { 0 } else { PAUSE_MICROS.max(2 * listing_micros) };
            while copier.micros() < until && copier.stop_at().is_none() {
                self.tend(link, copier).await?;
                copier.sink.sleep(SLEEP_MICROS).await;
            }
            self.tend(link, copier).await?;
        }
    }

    async fn list(&mut self, link: &mut Link, copier: &mut Copier) -> io::Result<Queues> {
        let bytes_max =
            (self.pool.budget.limit() / QUEUE_SHARE).clamp(*QUEUE_BYTES.start(), *QUEUE_BYTES.end());
        let (mut queues, mut key, mut last_cas) = (Queues::default(), Vec::new(), self.last_cas.unwrap_or(0));
        self.known.values_mut().for_each(|known| known.digest &= !LISTED);
        let had_all = std::mem::replace(&mut self.has_all, true) && !self.is_copying;
        // A walk of the queues misses the items that move meanwhile, but older releases have no other.
        link.send("lru_crawler metadump hash\r\n")?;
        for count in 0_u64.. {
            let line = link.line().await?;
            match line {
                b"END" => break,
                // Only some releases say this first, even before a line that refuses.
                b"OK" => continue,
                _ if count == 0 && line.starts_with(b"BADCLASS") => {
                    link.send("lru_crawler metadump all\r\n")?;
                    continue;
                }
                _ => {}
            }
            let listed = Listed::parse(line, &mut key).ok_or_else(|| unexpected(line))?;
            last_cas = last_cas.max(listed.cas);
            let digest = FixedState::default().hash_one((listed.cas, listed.expiry)) as u32 | LISTED;
            let has_no_room = self.known.len() * KNOWN_BYTES > self.pool.budget.limit() / KNOWN_SHARE;
            let known = self.known.get_mut(&hash(copier, &key));
            let queue = match &known {
                _ if key == MARK.as_bytes() || !can_spell(&key) => continue,
                // Without CAS values, any item may have changed.
                Some(old) if old.digest | LISTED == digest && listed.cas != 0 => None,
                Some(_) => Some(0),
                None if has_no_room => None,
                None if self.last_cas.is_some_and(|last| listed.cas > last) => Some(0),
                None if copier.is_full() => None,
                None if had_all => Some(0),
                None => Some(if listed.is_fetched { 1 } else { 2 }),
            };
            self.has_all &= queue.is_some() || known.is_some();
            if let Some(FetchQueue { keys, items, is_cut }) = queue.map(|queue| &mut queues[queue]) {
                *is_cut |= keys.len() + size_of_val(&items[..]) > bytes_max;
                if *is_cut {
                    self.has_all = false;
                    // As if it had not been listed, so that its copy goes.
                    continue;
                }
                let is_on_flash =
                    self.process.has_flash && listed.size as usize <= key.len() + FLASH_ITEM_BYTES;
                keys.extend_from_slice(&key);
                items.push((
                    key.len() as u8,
                    (!is_on_flash).then_some(listed.size),
                    Known { digest, expiry: listed.expiry },
                ));
            }
            known.into_iter().for_each(|known| known.digest |= LISTED);
            if count % 4096 == 0 {
                self.note_progress(copier);
            }
        }
        self.last_cas = Some(last_cas);
        Ok(queues)
    }

    /// A pass takes as long as the source is large, so the limit on the lag applies to its silence.
    fn note_progress(&self, copier: &mut Copier) {
        let now = copier.micros();
        // After a pass that has broken off, or once copies are hidden, only a whole pass counts.
        if self.listings_begun <= 1 && !copier.warming.copies.are_hidden(now) {
            copier.serve_from(now);
        }
    }

    async fn tend(&self, link: &mut Link, copier: &mut Copier) -> io::Result<()> {
        self.note_progress(copier);
        copier.check()?;
        copier.update_mark(link, false).await
    }

    fn remember(&mut self, hash: u64, known: Option<Known>) {
        match known {
            Some(known) if self.known.insert(hash, known).is_none() => self.pool.budget.charge(KNOWN_BYTES),
            None if self.known.remove(&hash).is_some() => self.pool.budget.refund(KNOWN_BYTES),
            _ => {}
        }
    }

    async fn drop_unlisted(&mut self, copier: &mut Copier) {
        let (len, second) = (self.known.len(), self.process.time);
        let unlisted = self.known.extract_if(|_, known| known.digest & LISTED == 0);
        // A copy expires by itself, and what a client has written here since is not outdated by that.
        let gone: HashSet<_> =
            unlisted.filter(|(_, known)| known.expiry > second).map(|(hash, _)| hash).collect();
        self.pool.budget.refund((len - self.known.len()) * KNOWN_BYTES);
        if !gone.is_empty() {
            copier.note_changes(gone.len());
            copier.sink.sweep(Prune::Hashes(gone)).await;
        }
    }

    async fn fetch(
        &mut self,
        link: &mut Link,
        queue: &FetchQueue,
        rule: Rule,
        deadline: u64,
        copier: &mut Copier,
    ) -> io::Result<Left> {
        let (mut keys, mut items) = (&queue.keys[..], &queue.items[..]);
        let mut left = if queue.is_cut { Left::Keys } else { Left::Nothing };
        while !items.is_empty() {
            self.tend(link, copier).await?;
            if rule == Rule::Copy
                && (copier.micros() > deadline || copier.stop_at().is_some() || copier.is_full())
            {
                return Ok(Left::Keys);
            }
            let mut room_bytes =
                if rule == Rule::Copy { copier.allowance().min(FETCH_BYTES) } else { FETCH_BYTES };
            let flash_bytes =
                self.flash_value_bytes.map_or(FETCH_BYTES, |bytes| bytes.max(FLASH_VALUE_BYTES));
            let mut batch = Vec::new();
            while let Some(&(key_len, size, _)) = items.get(batch.len()).filter(|_| room_bytes > 0) {
                // The second keeps the requests within what the sockets hold.
                let bytes =
                    size.map_or(flash_bytes, |size| size as usize).max(16 * (usize::from(key_len) + 20));
                if bytes > room_bytes && !batch.is_empty() {
                    break;
                }
                room_bytes = room_bytes.saturating_sub(bytes);
                batch.push((keys.split_off(..key_len.into()).expect("each item has its key"), rule));
            }
            if batch.is_empty() {
                copier.sink.sleep(SLEEP_MICROS).await;
            }
            // A copy must be known even if the connection breaks before the last of them has come.
            let hashes: Vec<_> = batch.iter().map(|(key, _)| hash(copier, key)).collect();
            hashes
                .iter()
                .for_each(|&hash| self.remember(hash, Some(Known { digest: LISTED, expiry: NEVER })));
            for (item, hash) in copier.fetch(link, &batch).await?.into_iter().zip(hashes) {
                let &(_, size, known) = items.split_off_first().expect("it was asked for");
                let Some(item) = item else {
                    self.remember(hash, None);
                    left = left.max(Left::Missing);
                    continue;
                };
                // One that was given a longer life after the listing would not expire by itself.
                if shift(item.expiry, self.lead_seconds) <= known.expiry.saturating_add(2) {
                    self.remember(hash, Some(known));
                }
                if size.is_none() {
                    self.flash_value_bytes = self.flash_value_bytes.max(Some(item.value_len as usize));
                }
            }
            copier.store(false).await;
        }
        Ok(left)
    }
}

impl Drop for SourceListing {
    fn drop(&mut self) {
        self.pool.budget.refund(self.known.len() * KNOWN_BYTES);
    }
}

/// What a pass has not copied.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Left {
    Nothing,
    /// Listed keys had no item when they were fetched.
    Missing,
    Keys,
}

struct Listed {
    cas: u64,
    expiry: u32,
    size: u32,
    is_fetched: bool,
}

impl Listed {
    fn parse(line: &[u8], key: &mut Vec<u8>) -> Option<Self> {
        let mut words = words(line);
        let mut field = |name: &[u8]| words.find_map(|word| word.strip_prefix(name));
        key.clear();
        key.extend(percent_decode(field(b"key=")?));
        let expiry = u32::try_from(number::<i64>(field(b"exp=")?)?).unwrap_or(NEVER);
        let (cas, is_fetched) = (number(field(b"cas=")?)?, field(b"fetch=")? == b"yes");
        let size = number(field(b"size=")?)?;
        (1..=KEY_BYTES_MAX).contains(&key.len()).then_some(Self { cas, expiry, size, is_fetched })
    }
}

fn hash(copier: &mut Copier, key: &[u8]) -> u64 {
    copier.sink.hash(key).expect("the keys of a memcached are those of `default`")
}
