//! The rules for reads, and for the herd protection of the meta protocol.

use super::transaction::{Applied, Transaction};
use crate::base::counters::Event;
use crate::base::operation::{Fetch, Item, Key, NEVER, Outcome, Ttl};
use crate::store::access::StoreAccess;
use crate::store::forms;
use crate::store::items::{Found, Items};
use crate::store::log::Address;
use crate::store::log::record::{CLAIMED, Draft, FETCHED, Header, STALE};
use crate::store::mrc::SampledAccess;
use crate::store::policy::Use;

#[inline(always)]
fn show<'a>(tx: Transaction<'a>, found: &Found) -> Applied<'a> {
    let (item, body) = tx.into_context().items.view(found);
    (Outcome::Found(item), body)
}

/// Reads the header again, so that the caller's can stay in registers.
#[cold]
fn describe_hit(items: &Items, address: Address) -> SampledAccess {
    let found = items.at(0, address);
    let size = forms::sampled_size(&items.view(&found).0);
    SampledAccess::Hit { size, expiry: found.header.expiry }
}

#[inline(always)]
fn note_miss(tx: &mut Transaction, key: Key) {
    tx.note_miss(key);
    tx.sample(key.hash, |_| SampledAccess::Miss);
}

#[inline(always)]
fn after_use(tx: &mut Transaction, found: &Found) -> Header {
    let (mut header, address) = (found.header, found.address);
    tx.sample(found.hash, |items| describe_hit(items, address));
    if header.mark() == Use::Never && !header.is(FETCHED) {
        tx.note_first_read(found);
    }
    header.set_mark(tx.note_use(found));
    header.set(FETCHED);
    header.last_access = tx.now.seconds;
    header
}

#[inline(always)]
fn miss<'a>(mut tx: Transaction<'a>, key: Key, event: Event) -> Applied<'a> {
    note_miss(&mut tx, key);
    (tx.miss(event), None)
}

#[inline(always)]
fn hit<'a>(mut tx: Transaction<'a>, found: &Found) -> Applied<'a> {
    let marked = after_use(&mut tx, found);
    let StoreAccess { items, counters, .. } = tx.into_context();
    let (item, body) = items.mark_and_view(found, &marked);
    counters.count_item(Event::GetHit, item.size);
    (Outcome::Found(item), body)
}

pub fn inspect<'a>(mut tx: Transaction<'a>, key: Key) -> Applied<'a> {
    tx.counters.count(Event::Inspect);
    tx.find(key).map_or((Outcome::Missing, None), |found| show(tx, &found))
}

#[inline(always)]
pub fn get<'a>(mut tx: Transaction<'a>, key: Key) -> Applied<'a> {
    match tx.find(key) {
        Some(found) => hit(tx, &found),
        None => miss(tx, key, Event::GetMiss),
    }
}

/// A `fetch` with no options.
#[inline(always)]
pub fn fetch_unchanged<'a>(mut tx: Transaction<'a>, key: Key) -> Applied<'a> {
    match tx.find(key) {
        Some(found) if found.header.is(STALE) => fetch(tx, &Fetch::default(), key),
        Some(found) => hit(tx, &found),
        None => miss(tx, key, Event::GetMiss),
    }
}

pub fn touch<'a>(mut tx: Transaction<'a>, ttl: Ttl, key: Key) -> Applied<'a> {
    let Some(found) = tx.find(key) else { return miss(tx, key, Event::TouchMiss) };
    let mut header = after_use(&mut tx, &found);
    header.expiry = ttl.expiry(tx.now);
    tx.sample(key.hash, |_| SampledAccess::Touch { expiry: header.expiry });
    tx.items.amend(&found, header);
    let size = tx.items.plain_size(&found);
    tx.counters.count_item(Event::TouchHit, size);
    show(tx, &found)
}

#[inline(never)]
pub fn fetch<'a>(mut tx: Transaction<'a>, fetch: &Fetch, key: Key) -> Applied<'a> {
    if fetch.lifetime.create.is_some() {
        tx.prepare_write();
    }
    let Some(found) = tx.find(key) else { return fetch_missing(tx, fetch, key) };
    let old = found.header;
    let mut header = if fetch.leave_no_trace { old } else { after_use(&mut tx, &found) };
    header.expiry = fetch.lifetime.touch.map_or(old.expiry, |ttl| ttl.expiry(tx.now));
    if fetch.lifetime.touch.is_some() {
        tx.sample(key.hash, |_| SampledAccess::Touch { expiry: header.expiry });
    }

    let judged_expiry = if fetch.recache_after_touch { header.expiry } else { old.expiry };
    let deadline = fetch.recache.map(|ttl| ttl.expiry(tx.now)).filter(|&deadline| deadline != NEVER);
    let won = !old.is(CLAIMED)
        && !fetch.never_wins
        && (old.is(STALE) || deadline.is_some_and(|deadline| judged_expiry < deadline));
    if won {
        header.set(CLAIMED);
    }
    if won || header.expiry != old.expiry {
        tx.items.amend(&found, header);
    } else {
        tx.items.mark(found.address, &header);
    }

    let StoreAccess { items, counters, .. } = tx.into_context();
    let (item, body) = items.view(&found);
    let event = if fetch.lifetime.touch.is_some() { Event::TouchHit } else { Event::GetHit };
    counters.count_item(event, item.size);
    (Outcome::Found(Item { won, ..item }), body)
}

fn fetch_missing<'a>(mut tx: Transaction<'a>, fetch: &Fetch, key: Key) -> Applied<'a> {
    note_miss(&mut tx, key);
    let Some(ttl) = fetch.lifetime.on_miss() else { return (tx.miss(Event::GetMiss), None) };
    let state = CLAIMED | if fetch.leave_no_trace { 0 } else { FETCHED };
    let draft = Draft { state, expiry: ttl.expiry(tx.now), ..tx.draft(key, &[], fetch.new_cas) };
    if !tx.put(key, None, draft, None) {
        return (tx.miss(Event::GetMiss), None);
    }
    tx.counters.count(Event::ItemStored);
    tx.counters.count(Event::GetCreated);
    let size = draft.header(false).record_len() as u32;
    // memcached counts the placeholder as a hit, and dashboards are calibrated to that.
    tx.counters.count_item(Event::GetHit, size);
    let (cas, last_access) = (draft.cas, tx.now.seconds);
    let item = Item { cas, expiry: NEVER, last_access, size, won: true, created: true, ..Item::default() };
    (Outcome::Found(item), None)
}
