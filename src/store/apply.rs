//! The rules of the cache for reads, deletes and arithmetic. `write` has those for storing.

use std::sync::Arc;

use super::Store;
use super::body::Body;
use super::contents::Found;
use super::log::Address;
use super::record::{CLAIMED, Draft, FETCHED, HEADER_BYTES, Header, STALE};
use crate::base::counters::Event;
use crate::base::operation::{Count, Delete, Fetch, Item, NEVER, Op, Outcome, Refusal, Ttl};

#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub bytes: &'a [u8],
    pub hash: u64,
}

/// An outcome, and the start of its item's value if that is large.
pub type Applied<'a> = (Outcome<'a>, Option<&'a Arc<Body>>);

const NO_MEMORY: Outcome = Outcome::Refused(Refusal::NoMemory);

impl Store {
    /// `body` and then `inline` are the value of a write.
    #[inline(always)]
    pub fn apply(&mut self, op: &Op, key: Key, inline: &[u8], body: Option<Body>) -> Applied<'_> {
        match op {
            Op::Get => self.get(key),
            Op::Fetch(_) if op.is_plain_read() => self.fetch_plainly(key),
            Op::Write(write) if write.is_plain_set() && body.is_none() => {
                (self.set(write.flags, write.ttl, key, inline), None)
            }
            Op::Write(write) => (self.write(write, key, inline, body), None),
            _ => self.apply_rarer(op, key),
        }
    }

    #[inline(never)]
    fn apply_rarer(&mut self, op: &Op, key: Key) -> Applied<'_> {
        match op {
            Op::Touch(ttl) => self.touch(*ttl, key),
            Op::Fetch(fetch) => self.fetch(fetch, key),
            Op::Delete(delete) => (self.delete(delete, key), None),
            Op::Count(count) => (self.count(count, key), None),
            Op::Inspect => {
                self.counters.count(Event::Inspect);
                self.find(key).map_or((Outcome::Missing, None), |found| self.show(&found))
            }
            Op::Refuse { why, removes, value_len } => {
                (self.refuse(*why, *removes, key, *value_len as usize), None)
            }
            Op::Get | Op::Write(_) => unreachable!("`apply` handles these"),
        }
    }

    #[inline(always)]
    fn find_even_expired(&self, key: Key) -> Option<Found> {
        let (address, header) = self.contents.index.find(key.hash, key.bytes, &self.contents.log)?;
        Some(Found { hash: key.hash, address, header })
    }

    #[inline(always)]
    pub(super) fn find(&mut self, key: Key) -> Option<Found> {
        let found = self.find_even_expired(key)?;
        if found.header.expiry <= self.now.seconds {
            self.expire_on_read(found.hash, found.address);
            return None;
        }
        Some(found)
    }

    #[cold]
    fn expire_on_read(&mut self, hash: u64, address: Address) {
        self.counters.count(Event::GetExpired);
        self.expire(&self.contents.at(hash, address));
    }

    #[inline(always)]
    fn show(&self, found: &Found) -> Applied<'_> {
        let (item, body) = self.contents.view(found);
        (Outcome::Found(item), body)
    }

    #[inline(always)]
    fn miss(&mut self, event: Event) -> Applied<'static> {
        self.counters.count(event);
        (Outcome::Missing, None)
    }

    #[inline(always)]
    fn after_use(&self, mut header: Header) -> Header {
        header.add_use();
        header.set(FETCHED);
        header.last_access = self.now.seconds;
        header
    }

    #[inline(always)]
    fn hit(&mut self, found: &Found) -> Applied<'_> {
        let (item, body) = self.contents.mark_and_view(found, &self.after_use(found.header));
        self.counters.count_item(Event::GetHit, item.size);
        (Outcome::Found(item), body)
    }

    #[inline(always)]
    fn get(&mut self, key: Key) -> Applied<'_> {
        match self.find(key) {
            Some(found) => self.hit(&found),
            None => self.miss(Event::GetMiss),
        }
    }

    #[inline(always)]
    fn fetch_plainly(&mut self, key: Key) -> Applied<'_> {
        match self.find(key) {
            Some(found) if found.header.is(STALE) => self.fetch(&Fetch::default(), key),
            Some(found) => self.hit(&found),
            None => self.miss(Event::GetMiss),
        }
    }

    fn touch(&mut self, ttl: Ttl, key: Key) -> Applied<'_> {
        let Some(found) = self.find(key) else { return self.miss(Event::TouchMiss) };
        let mut header = self.after_use(found.header);
        header.expiry = ttl.expiry(self.now);
        self.contents.amend(&found, header);
        self.counters.count_item(Event::TouchHit, self.contents.size(&found));
        self.show(&found)
    }

    #[inline(never)]
    fn fetch(&mut self, fetch: &Fetch, key: Key) -> Applied<'_> {
        if fetch.lifetime.create.is_some() {
            self.keep_spare_segments();
        }
        let Some(found) = self.find(key) else { return self.fetch_missing(fetch, key) };
        let old = found.header;
        let mut header = if fetch.leave_no_trace { old } else { self.after_use(old) };
        header.expiry = fetch.lifetime.touch.map_or(old.expiry, |ttl| ttl.expiry(self.now));

        let judged_expiry = if fetch.recache_after_touch { header.expiry } else { old.expiry };
        let deadline = fetch.recache.map(|ttl| ttl.expiry(self.now)).filter(|&deadline| deadline != NEVER);
        let won =
            !old.is(CLAIMED) && (old.is(STALE) || deadline.is_some_and(|deadline| judged_expiry < deadline));
        if won {
            header.set(CLAIMED);
        }
        if won || header.expiry != old.expiry {
            self.contents.amend(&found, header);
        } else {
            self.contents.mark(found.address, &header);
        }

        let (item, body) = self.contents.view(&found);
        let event = if fetch.lifetime.touch.is_some() { Event::TouchHit } else { Event::GetHit };
        self.counters.count_item(event, item.size);
        (Outcome::Found(Item { won, ..item }), body)
    }

    fn fetch_missing(&mut self, fetch: &Fetch, key: Key) -> Applied<'_> {
        let Some(ttl) = fetch.lifetime.on_miss() else { return self.miss(Event::GetMiss) };
        let state = CLAIMED | if fetch.leave_no_trace { 0 } else { FETCHED };
        let draft = Draft { state, expiry: ttl.expiry(self.now), ..self.draft(key, &[], fetch.new_cas) };
        if !self.put(key, None, draft, None) {
            return self.miss(Event::GetMiss);
        }
        self.counters.count(Event::ItemStored);
        let size = draft.header(false).record_len() as u32;
        // memcached counts the placeholder as a hit, and dashboards are calibrated to that.
        self.counters.count_item(Event::GetHit, size);
        let (cas, last_access) = (draft.cas, self.now.seconds);
        let item =
            Item { cas, expiry: NEVER, last_access, size, won: true, created: true, ..Item::default() };
        (Outcome::Found(item), None)
    }

    fn delete(&mut self, delete: &Delete, key: Key) -> Outcome<'static> {
        if delete.empty.is_some() {
            self.keep_spare_segments();
        }
        let Some(found) = self.find(key) else { return self.miss(Event::DeleteMiss).0 };
        if delete.compare.is_some_and(|cas| cas != found.header.cas) {
            self.counters.count(Event::DeleteMiss);
            return Outcome::Exists;
        }
        let size = self.contents.size(&found);
        let expiry = delete.ttl.map(|ttl| ttl.expiry(self.now));
        if let Some(flags) = delete.empty {
            let cas = delete.new_cas.or(Some(found.header.cas).filter(|_| !delete.invalidate));
            let state = if delete.invalidate { STALE } else { 0 };
            let draft = Draft { flags, state, expiry: expiry.unwrap_or(NEVER), ..self.draft(key, &[], cas) };
            if !self.put(key, Some(&found), draft, None) {
                return NO_MEMORY;
            }
            self.counters.count(Event::ItemStored);
        } else if delete.invalidate {
            let mut header = found.header;
            header.set(STALE);
            header.clear(CLAIMED);
            header.expiry = expiry.unwrap_or(header.expiry);
            header.cas = self.next_cas(delete.new_cas);
            self.contents.amend(&found, header);
        } else {
            self.contents.remove(&found);
        }
        if !delete.invalidate {
            self.counters.count_item(Event::DeleteHit, size);
        }
        Outcome::Deleted
    }

    fn count(&mut self, count: &Count, key: Key) -> Outcome<'static> {
        const BLANK: [u8; 20] = [b' '; 20];
        self.keep_spare_segments();
        let Some(found) = self.find(key) else { return self.count_missing(count, key) };
        let (item, body) = self.contents.view(&found);
        if item.value_len > 0 && count.compare != 0 && count.compare != item.cas {
            return Outcome::Exists;
        }
        let Some(old) = read_number(item.inline).filter(|_| body.is_none()) else {
            return Outcome::NotANumber;
        };
        let number = if count.down { old.saturating_sub(count.delta) } else { old.wrapping_add(count.delta) };

        // A number that loses digits is padded, as in memcached, so that it stays where it is.
        let (mut digits, mut padded) = (itoa::Buffer::new(), BLANK);
        let digits = digits.format(number).as_bytes();
        padded[..digits.len()].copy_from_slice(digits);
        let inline = &padded[..item.inline.len().clamp(digits.len(), BLANK.len())];

        let (flags, size, old_expiry) = (item.flags, item.size, item.expiry);
        let expiry = count.lifetime.touch.map_or(old_expiry, |ttl| ttl.expiry(self.now));
        let state = found.header.state(FETCHED | STALE | CLAIMED);
        let draft = Draft { flags, state, expiry, ..self.draft(key, inline, Some(count.new_cas)) };
        if !self.put(key, Some(&found), draft, None) {
            return NO_MEMORY;
        }
        self.counters.count_item(if count.down { Event::DecrHit } else { Event::IncrHit }, size);
        Outcome::Counted { number, cas: draft.cas, expiry: old_expiry, created: false }
    }

    fn count_missing(&mut self, count: &Count, key: Key) -> Outcome<'static> {
        let Some(ttl) = count.lifetime.on_miss() else {
            return self.miss(if count.down { Event::DecrMiss } else { Event::IncrMiss }).0;
        };
        let mut digits = itoa::Buffer::new();
        let inline = digits.format(count.initial).as_bytes();
        let draft = Draft { expiry: ttl.expiry(self.now), ..self.draft(key, inline, Some(count.new_cas)) };
        if !self.put(key, None, draft, None) {
            return NO_MEMORY;
        }
        self.counters.count(Event::ItemStored);
        Outcome::Counted { number: count.initial, cas: draft.cas, expiry: NEVER, created: true }
    }

    pub(super) fn refuse(
        &mut self,
        why: Refusal,
        removes: bool,
        key: Key,
        value_len: usize,
    ) -> Outcome<'static> {
        let event = if why == Refusal::TooLarge { Event::TooLarge } else { Event::NoMemory };
        self.counters.count_item(event, (HEADER_BYTES + key.bytes.len() + value_len) as u32);
        if removes && let Some(found) = self.find(key) {
            self.contents.remove(&found);
        }
        Outcome::Refused(why)
    }
}

/// The first word of a value, which is as much as memcached looks at.
fn read_number(value: &[u8]) -> Option<u64> {
    let word = value.trim_ascii_start().split(|&byte| byte.is_ascii_whitespace() || byte == 0).next()?;
    str::from_utf8(word).ok()?.parse().ok()
}
