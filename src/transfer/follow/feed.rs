//! Copies from a shardcached, and follows it: each `replicate next` brings changes and a slice of a scan.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::copier::{CANNOT_SAY, Copier, ending};
use crate::base::operation::Now;
use crate::base::tenant::{STORED_KEY_BYTES_MAX, TAG_BYTES, Tenant};
use crate::transfer::formats::feed::{self, FeedStatus, Greeting, Origin};
use crate::transfer::formats::frame::{self, malformed};
use crate::transfer::formats::handover::{FeedPlace, Following};
use crate::transfer::formats::item;
use crate::transfer::formats::tenants::TenantEntry;
use crate::transfer::intake::{Prune, Rule};
use crate::transfer::key_map::KeyMap;
use crate::transfer::link::{Link, number, unexpected, words};
use crate::transfer::warming::FillState;

/// Between two requests, unless the last left something to ask for.
const INTERVAL_MICROS: u64 = 10_000;
/// A reply that takes longer says little about the source's clock.
const PROMPT_MICROS: u64 = 500_000;
/// Far above what a source with the most shards sends.
const FRAMES_BYTES_MAX: usize = 128 << 20;
const SCAN_BYTES_MAX: usize = 2 << 20;
const FETCH_KEYS_MAX: usize = 100;

/// How far a source has been followed. It outlives the connection.
#[derive(Default)]
pub struct Feed {
    /// Zero for none, and for one of version 1.
    source: u64,
    /// `None` unless the source may still know this follower.
    ticket: Option<u64>,
    /// Those that have been stored.
    replies: u64,
    is_copying: bool,
    /// The copies are those of a predecessor.
    is_inherited: bool,
    /// The source has stopped, and sent all its changes first.
    pub has_all: bool,
    /// How far this server's clock is ahead of the source's.
    lead_seconds: Option<i64>,
    /// The next reply was made for an earlier request.
    is_repeated: bool,
    /// The keys of the last reply that `mg` did not find. A source that follows another may have hidden
    /// them for a moment, so they are asked for once more.
    missed: Vec<(Vec<u8>, Rule)>,
    frames: Vec<u8>,
}

#[derive(Clone, Copy)]
struct PendingPoll {
    asked: Now,
    scan_bytes: usize,
    /// When `warm_stop` was first noticed, if that was before it.
    stop_at: Option<u64>,
}

impl Feed {
    pub fn inherited(FeedPlace { source, ticket, replies, .. }: FeedPlace) -> Self {
        Self { source, ticket: Some(ticket), replies, is_inherited: true, ..Self::default() }
    }

    /// Goes on with the copies at hand if the source can list all that it has changed since.
    pub async fn open(&mut self, link: &mut Link, greeting: Greeting, copier: &mut Copier) -> io::Result<()> {
        let (Greeting { id, second, origin, has_tenants }, own) = (greeting, copier.followers.id());
        copier.may_have_tenants |= has_tenants;
        self.lead_seconds = Some(i64::from(copier.sink.now().seconds) - i64::from(second));
        if let Some(ticket) = self.ticket.filter(|_| id == self.source)
            && let Some((_, sent)) =
                subscribe(link, format!("resume {own} {ticket} {}", self.replies)).await?
        {
            self.is_repeated = sent > self.replies;
            let state = if self.is_copying { FillState::Copying } else { FillState::Following };
            copier.warming.set_fill_state(state);
            return Ok(());
        }
        // A new process at the address has started with no items, or with these.
        let had_all = origin == Origin::Empty || origin == Origin::Saved && self.has_all;
        let may_rejoin =
            id != self.source && (self.source != 0 && had_all || copier.followers.has_copied(id));
        // Only a saved cache keeps a delayed flush, which must not be forgotten for the copies.
        let forgets_flush = !copier.source_flushes.is_empty() && origin != Origin::Saved;
        let rejoined = match may_rejoin && copier.has_copies && !forgets_flush {
            true => subscribe(link, format!("rejoin {own}")).await?,
            false => None,
        };
        let (ticket, _) = match rejoined {
            Some(accepted) => accepted,
            None => {
                copier.may_start_over()?;
                let opened =
                    subscribe(link, format!("open {own}")).await?.ok_or_else(|| malformed("answer"))?;
                copier.drop_copies(CANNOT_SAY);
                opened
            }
        };
        self.begin(id, Some(ticket), copier);
        Ok(())
    }

    /// A source of version 1 has no id and gives no ticket. Its greeting has opened the feed.
    pub fn begin(&mut self, source: u64, ticket: Option<u64>, copier: &mut Copier) {
        *self = Self {
            source,
            ticket,
            is_copying: true,
            lead_seconds: ticket.and(self.lead_seconds),
            ..Self::default()
        };
        copier.sink.keys = KeyMap::new(&[], &copier.sink.pool);
        copier.set_following(Following::Nobody);
        copier.warming.is_takeover_broken.store(false, Relaxed);
        copier.begin_copy();
    }

    /// Returns once the source has stopped and sent all. A `ResourceBusy` says to open the feed again.
    pub async fn follow(&mut self, link: &mut Link, copier: &mut Copier) -> io::Result<()> {
        let mut ahead = None;
        // The items of a predecessor would be stored over what the source has changed.
        while copier.warming.is_taking_over.load(Acquire) {
            copier.sink.sleep(INTERVAL_MICROS).await;
        }
        if copier.warming.is_takeover_broken.load(Relaxed) && self.is_inherited {
            return Err(self.give_up_place("some copies have not come from the predecessor", copier));
        }
        loop {
            let request = match ahead.take() {
                Some(request) => request,
                None => {
                    copier.check()?;
                    copier.update_mark(link, false).await?;
                    self.ask(link, copier)?
                }
            };
            match self.receive(link, copier).await {
                // The source is behind its own.
                Err(error)
                    if error.kind() == ErrorKind::ResourceBusy
                        && self.ticket.is_some()
                        && request.stop_at.is_none() =>
                {
                    copier.sink.sleep(INTERVAL_MICROS).await;
                    continue;
                }
                received => received?,
            }
            // The source then makes the next slice meanwhile. Its reply would come before any other.
            if copier.service.due_mark(false, request.asked.micros).is_none()
                && request.scan_bytes == SCAN_BYTES_MAX
                && self.is_copying
                && copier.check().is_ok()
                && copier.allowance() >= 2 * SCAN_BYTES_MAX
                && self.missed.is_empty()
                && frame::all(&self.frames)
                    .all(|(kind, _)| kind != feed::COPY_BY_KEY && kind != feed::CHANGE_BY_KEY)
            {
                ahead = Some(self.ask(link, copier)?);
            }
            let status = self.apply(link, request, copier).await?;
            let is_copying = self.is_copying && status.is_copying && !copier.is_full();
            copier.store(!is_copying || ahead.is_none()).await;
            if std::mem::replace(&mut self.is_copying, is_copying) && !is_copying {
                copier.end_copy(FillState::Following);
            }
            let is_fresh = self.note_stored(request, &status, copier);
            if ahead.is_some() || !is_fresh {
                continue;
            } else if request.stop_at.is_some_and(|at| at + status.lag_micros <= request.asked.micros) {
                return Err(ending("it was told to stop"));
            } else if status.is_last && !is_copying {
                self.has_all = true;
                return Ok(());
            } else if status.lag_micros == 0 && request.scan_bytes < SCAN_BYTES_MAX {
                copier.sink.sleep(INTERVAL_MICROS).await;
            }
        }
    }

    fn give_up_place(&mut self, why: &str, copier: &Copier) -> io::Error {
        self.ticket = None;
        copier.set_following(Following::Nobody);
        io::Error::new(ErrorKind::ResourceBusy, why)
    }

    fn ask(&mut self, link: &mut Link, copier: &mut Copier) -> io::Result<PendingPoll> {
        let stop_at = copier.stop_at();
        let scan_bytes =
            if self.is_copying && stop_at.is_none() { copier.allowance().min(SCAN_BYTES_MAX) } else { 0 };
        let asked = copier.sink.now();
        link.send(format!("replicate next {scan_bytes}\r\n"))?;
        Ok(PendingPoll { asked, scan_bytes, stop_at })
    }

    async fn receive(&mut self, link: &mut Link, copier: &mut Copier) -> io::Result<()> {
        let line = link.line().await?;
        if let Some(reason) = line.strip_prefix(b"RESET ") {
            let error = self.give_up_place(&reason.escape_ascii().to_string(), copier);
            if line == feed::FLUSHED.as_bytes() {
                copier.start_over("the source has been flushed")?;
            }
            return Err(error);
        }
        let len = line.strip_prefix(b"FEED ").and_then(number).filter(|&len| len <= FRAMES_BYTES_MAX);
        self.frames.resize(len.ok_or_else(|| unexpected(line))?, 0);
        link.fill(&mut self.frames).await?;
        link.end_block().await
    }

    async fn apply(
        &mut self,
        link: &mut Link,
        PendingPoll { asked, .. }: PendingPoll,
        copier: &mut Copier,
    ) -> io::Result<FeedStatus> {
        let mut frames = &self.frames[..];
        let (feed::STATUS, status) = frame::take(&mut frames)? else { return Err(malformed("feed")) };
        let status = FeedStatus::decode(status)?;
        copier.serve_no_longer_than_from(asked.micros.saturating_sub(status.own_lag_micros));
        if !copier.sink.keys.they_have_tenants() && has_unknown_flush(frames, &status.tenants) {
            return Err(self.give_up_place("the source has removed a tenant meanwhile", copier));
        }
        follow_tenants(&status.tenants, copier).await;
        remove_prefixes(&mut frames, self.source, copier).await?;
        let (now, measured) = (copier.sink.now(), i64::from(asked.seconds) - i64::from(status.second));
        let is_prompt = !self.is_repeated && now.micros < asked.micros + PROMPT_MICROS;
        let lead = *self.lead_seconds.insert(self.lead_seconds.filter(|_| !is_prompt).unwrap_or(measured));
        copier.source_flushes = copier.sink.keys.flushes(&status.tenants, status.flush_at);
        copier.source_flushes.iter_mut().for_each(|(_, at)| *at = item::shift(*at, lead));
        let mut wanted = Vec::new();
        while !frames.is_empty() {
            let (kind, payload) = frame::take(&mut frames)?;
            let rule = if matches!(kind, feed::COPY | feed::COPY_BY_KEY) { Rule::Copy } else { Rule::Change };
            let is_key = copier.sink.keys.is_key(payload);
            match kind {
                feed::COPY | feed::CHANGE => {
                    let record = item::decode_record(payload)
                        .filter(|it| !it.item.is_on_flash() && copier.sink.keys.is_key(it.key));
                    let mut record = record.ok_or_else(|| malformed("item"))?;
                    item::shift_times(&mut record.item, lead, now.seconds);
                    copier.add(record, rule).await;
                }
                feed::COPY_BY_KEY | feed::CHANGE_BY_KEY if is_key => wanted.push((payload, rule)),
                feed::REMOVAL if is_key => copier.remove(payload).await,
                _ => return Err(malformed("feed")),
            }
        }
        let mut wanted: Vec<_> = wanted.into_iter().map(|it| (it, true)).collect();
        wanted.extend(self.missed.iter().map(|(key, rule)| ((&key[..], *rule), false)));
        self.missed = fetch(link, wanted, copier).await?;
        Ok(status)
    }

    /// False if the reply was a repeated one, which says nothing about the lag.
    fn note_stored(&mut self, request: PendingPoll, status: &FeedStatus, copier: &mut Copier) -> bool {
        self.replies += 1;
        if let Some(ticket) = self.ticket.filter(|_| !self.is_copying && self.missed.is_empty()) {
            let (source, replies) = (self.source, self.replies);
            copier.set_following(Following::At(FeedPlace {
                source,
                ticket,
                replies,
                ..FeedPlace::default()
            }));
        }
        if std::mem::take(&mut self.is_repeated) {
            return false;
        }
        let current_micros = request.asked.micros.saturating_sub(status.lag_micros + status.own_lag_micros);
        copier.note_current_at(current_micros);
        copier.serve_from(current_micros);
        copier.warming.source_items.store(status.items, Relaxed);
        true
    }
}

/// Whether a tenant that is not in the table has been flushed. Only an earlier table could give its name.
fn has_unknown_flush(frames: &[u8], table: &[TenantEntry]) -> bool {
    let mut prefixes = frame::all(frames).take_while(|(kind, _)| *kind == feed::DELETED_PREFIX);
    let is_unknown =
        |tag: &[u8]| tag.len() == TAG_BYTES && table.iter().all(|entry| entry.number.tag() != tag);
    !table.is_empty() && prefixes.any(|(_, prefix)| is_unknown(prefix))
}

/// Adopts the source's table. The copies of a tenant that it has removed go, since no change of them will come.
async fn follow_tenants(table: &[TenantEntry], copier: &mut Copier) {
    let (old, new) = (&copier.sink.keys, KeyMap::new(table, &copier.sink.pool));
    let removed: Vec<_> = old.common().filter(|&tenant| old.theirs(tenant) != new.theirs(tenant)).collect();
    for tenant in removed {
        copier.store(true).await;
        copier.flush(Some(tenant));
    }
    copier.sink.keys = new;
}

/// Carries out the `DELETED_PREFIX` frames at the start of `frames`. A tag alone is a tenant's `flush_all`.
async fn remove_prefixes(frames: &mut &[u8], source: u64, copier: &mut Copier) -> io::Result<()> {
    let (mut deleted, buffer) = (Vec::<Arc<[u8]>>::new(), &mut [0; STORED_KEY_BYTES_MAX]);
    while frames.first() == Some(&feed::DELETED_PREFIX) {
        let (prefix, keys) = (frame::take(frames)?.1, &copier.sink.keys);
        let prefix =
            Some(prefix).filter(|prefix| keys.is_prefix(prefix)).ok_or_else(|| malformed("prefix"))?;
        match keys.inward(prefix, buffer) {
            Some(tag) if tag.len() == copier.sink.pool.tag_len() => {
                copier.store(true).await;
                copier.flush(copier.sink.pool.tenants().map(|_| Tenant::split(tag).0));
                copier.note_changes(1);
            }
            prefix => deleted.extend(prefix.map(Arc::from)),
        }
    }
    if !deleted.is_empty() {
        copier.sink.sweep(Prune::Prefixes(deleted.iter().cloned().collect())).await;
        deleted.iter().for_each(|prefix| copier.followers.note_deleted(prefix, source));
        copier.note_changes(deleted.len());
    }
    Ok(())
}

/// Copies items by key, a tenant at a time. Returns those that were missing, of the ones marked as new.
async fn fetch(
    link: &mut Link,
    mut wanted: Vec<((&[u8], Rule), bool)>,
    copier: &mut Copier,
) -> io::Result<Vec<(Vec<u8>, Rule)>> {
    let (keys, mut missed) = (copier.sink.keys.clone(), Vec::new());
    let tenant_of = |((key, _), _): &((&[u8], Rule), bool)| keys.split(key).0;
    wanted.retain(|it| keys.ours(tenant_of(it)).is_some());
    wanted.sort_by_key(tenant_of);
    for group in wanted.chunk_by(|a, b| tenant_of(a) == tenant_of(b)) {
        if keys.they_have_tenants() {
            switch_tenant(link, &format!(" {}", tenant_of(&group[0]).0)).await?;
        }
        for chunk in group.chunks(FETCH_KEYS_MAX) {
            let found = copier.fetch(link, &chunk.iter().map(|it| it.0).collect::<Vec<_>>()).await?;
            let new = chunk.iter().zip(found).filter(|((_, is_new), item)| *is_new && item.is_none());
            missed.extend(new.map(|(&((key, rule), _), _)| (key.into(), rule)));
        }
    }
    if keys.they_have_tenants() && !wanted.is_empty() {
        switch_tenant(link, "").await?;
    }
    Ok(missed)
}

async fn switch_tenant(link: &mut Link, argument: &str) -> io::Result<()> {
    match link.ask(format!("replicate tenant{argument}\r\n")).await? {
        b"OK" => Ok(()),
        line => Err(unexpected(line)),
    }
}

/// The ticket and the number of replies that the source has sent. `None` if it says to start over.
async fn subscribe(link: &mut Link, arguments: String) -> io::Result<Option<(u64, u64)>> {
    let line = link.ask(format!("replicate {arguments}\r\n")).await?;
    match words(line).collect::<Vec<_>>()[..] {
        [b"RESET", ..] => Ok(None),
        [b"OK", ticket, sent] => number(ticket).zip(number(sent)).map(Some).ok_or_else(|| unexpected(line)),
        _ => Err(unexpected(line)),
    }
}
