//! The rules of the cache for storing a value.

use std::mem;
use std::sync::Arc;

use super::Store;
use super::apply::Key;
use super::body::Body;
use super::contents::Found;
use super::log::Queue;
use super::record::{CLAIMED, Draft, HEADER_BYTES, STALE, USES};
use crate::base::counters::Event;
use crate::base::operation::{Mode, NEVER, Outcome, PAGE_BYTES, Refusal, Ttl, Write};

impl Store {
    /// A new item with no flags, state or expiry.
    #[inline]
    pub(super) fn draft<'a>(&mut self, key: Key<'a>, inline: &'a [u8], cas: Option<u64>) -> Draft<'a> {
        let (cas, last_access) = (self.next_cas(cas), self.now.seconds);
        Draft { key: key.bytes, inline, flags: 0, state: 0, expiry: NEVER, last_access, cas }
    }

    /// False if there is no memory for it, which only happens with evictions turned off.
    #[inline(always)]
    pub(super) fn put(&mut self, key: Key, old: Option<&Found>, draft: Draft, body: Option<Body>) -> bool {
        if body.is_none()
            && old.is_some_and(
                #[inline(always)]
                |old| self.contents.overwrite(old, draft),
            )
        {
            return true;
        }
        if !self.rules.evictions && !self.has_place_for(&draft, body.is_some()) {
            return false;
        }
        if let Some(old) = old {
            self.contents.replace(old, draft, body, self.now.micros);
        } else {
            let queue = if self.contents.ghosts.take(key.hash) { Queue::Protected } else { Queue::Probation };
            self.contents.insert(key.hash, queue, &draft, body, self.now.micros);
        }
        true
    }

    fn has_place_for(&self, draft: &Draft, has_body: bool) -> bool {
        let log = &self.contents.log;
        log.frames.spare_bytes() >= log.frames.frame_bytes()
            || log.has_room(Queue::Probation, draft.header(has_body).record_len())
    }

    /// The usual write, compiled on its own.
    #[inline(never)]
    pub(super) fn set(&mut self, flags: u32, ttl: Ttl, key: Key, inline: &[u8]) -> Outcome<'static> {
        self.write_inlined(&Write { flags, ttl, ..Write::default() }, key, inline, None)
    }

    #[inline(never)]
    pub(super) fn write(
        &mut self,
        write: &Write,
        key: Key,
        inline: &[u8],
        body: Option<Body>,
    ) -> Outcome<'static> {
        self.write_inlined(write, key, inline, body)
    }

    #[inline(always)]
    fn write_inlined(
        &mut self,
        write: &Write,
        key: Key,
        inline: &[u8],
        body: Option<Body>,
    ) -> Outcome<'static> {
        let value_len = body.as_ref().map_or(0, Body::len) + inline.len();
        let size = (HEADER_BYTES + key.bytes.len() + value_len) as u32;
        self.counters.count_item(Event::Set, size);
        self.keep_spare_segments();

        let old = self.find(key);
        let (mut state, mut expiry) = (0, write.ttl.expiry(self.now));
        match (write.mode, &old, write.compare) {
            (Mode::Set | Mode::Replace, None, Some(_)) => {
                self.counters.count(Event::CasMiss);
                return Outcome::Missing;
            }
            (Mode::Set | Mode::Replace, Some(old), Some(cas)) => {
                let is_late = write.accept_stale && cas < old.header.cas;
                if cas == 0 || (cas != old.header.cas && !is_late) {
                    self.counters.count_item(Event::CasBadValue, size);
                    return Outcome::Exists;
                }
                self.counters.count_item(Event::CasHit, size);
                if is_late {
                    (state, expiry) = (STALE | old.header.state(CLAIMED), old.header.expiry);
                }
            }
            (Mode::Set, ..) | (Mode::Replace, Some(_), _) | (Mode::Add, None, _) => {}
            (Mode::Replace, None, _) => return Outcome::NotStored,
            (Mode::Add, Some(old), _) => {
                let mut header = old.header;
                header.add_use();
                self.contents.mark(old.address, &header);
                return Outcome::NotStored;
            }
            (Mode::Append | Mode::Prepend, None, _) if write.create => {}
            (Mode::Append | Mode::Prepend, None, _) => return Outcome::NotStored,
            (Mode::Append | Mode::Prepend, Some(old), _) => return self.join(write, key, *old, inline, body),
        }

        let draft = Draft { flags: write.flags, state, expiry, ..self.draft(key, inline, write.new_cas) };
        if !self.put(key, old.as_ref(), draft, body) {
            let removes = write.mode == Mode::Set && write.compare.is_none();
            return self.refuse(Refusal::NoMemory, removes, key, value_len);
        }
        self.counters.count(Event::ItemStored);
        Outcome::Stored { cas: draft.cas, value_len: value_len as u32 }
    }

    /// Appends or prepends. An append to a body that no reply refers to copies only what is new.
    #[inline(never)]
    fn join(
        &mut self,
        write: &Write,
        key: Key,
        mut old: Found,
        inline: &[u8],
        body: Option<Body>,
    ) -> Outcome<'static> {
        if write.compare.is_some_and(|cas| cas != 0 && cas != old.header.cas) {
            return Outcome::Exists;
        }
        let (item, old_body) = self.contents.view(&old);
        let (flags, expiry) = (item.flags, item.expiry);
        let value_len = item.value_len as usize + body.as_ref().map_or(0, Body::len) + inline.len();
        if !self.rules.size_limit.admits(key.bytes.len(), flags, value_len) {
            return Outcome::NotStored;
        }
        let kept_len = old_body.filter(|body| write.mode == Mode::Append && Arc::strong_count(body) == 1);
        let kept_len = kept_len.map_or(0, |body| body.len());
        let new_pages = (value_len - kept_len) / PAGE_BYTES;
        if !self.can_afford(new_pages * PAGE_BYTES) {
            self.counters.count_item(Event::NoMemory, (HEADER_BYTES + key.bytes.len() + value_len) as u32);
            return Outcome::NotStored;
        }
        // Making room may have moved the item, or evicted it.
        match self.find(key) {
            Some(moved) => old = moved,
            None if write.create => {
                let (flags, expiry) = (write.flags, write.ttl.expiry(self.now));
                let value_len = (body.as_ref().map_or(0, Body::len) + inline.len()) as u32;
                let draft = Draft { flags, expiry, ..self.draft(key, inline, write.new_cas) };
                self.contents.insert(key.hash, Queue::Probation, &draft, body, self.now.micros);
                self.counters.count(Event::ItemStored);
                return Outcome::Stored { cas: draft.cas, value_len };
            }
            None => return Outcome::NotStored,
        }

        let mut joined = Joined { body: None, filled: kept_len, inline: mem::take(&mut self.joined_inline) };
        let mut old_inline = mem::take(&mut self.contents.scratch);
        old_inline.clear();
        old_inline.extend_from_slice(self.contents.view(&old).0.inline);
        let queue = self.contents.queue_of(&old);
        let mut old_body = self.contents.take(&old);
        if kept_len > 0 {
            joined.body = old_body.take().map(|body| Arc::into_inner(body).expect("no reply refers to it"));
        }
        if new_pages > 0 {
            joined.body.get_or_insert_with(|| Body::new(&self.pool, value_len)).grow(new_pages);
        }
        let mut parts = [(old_body.as_deref(), &old_inline[..]), (body.as_ref(), inline)];
        if write.mode == Mode::Prepend {
            parts.reverse();
        }
        for (body, inline) in parts {
            body.into_iter()
                .flat_map(|body| body.chunks(0))
                .chain([inline])
                .for_each(|bytes| joined.push(bytes));
        }
        if let Some(body) = old_body {
            body.disown();
        }
        self.contents.scratch = old_inline;

        let state = old.header.state(USES);
        let draft = Draft { flags, state, expiry, ..self.draft(key, &joined.inline, write.new_cas) };
        self.contents.insert(key.hash, queue, &draft, joined.body, self.now.micros);
        self.counters.count(Event::ItemStored);
        let outcome = Outcome::Stored { cas: draft.cas, value_len: value_len as u32 };
        joined.inline.clear();
        self.joined_inline = joined.inline;
        outcome
    }
}

/// A value being put together: pages first, and inline what they have no room for.
struct Joined {
    body: Option<Body>,
    filled: usize,
    inline: Vec<u8>,
}

impl Joined {
    fn push(&mut self, bytes: &[u8]) {
        let rest = self.body.as_mut().map_or(bytes, |body| body.fill(self.filled, bytes));
        self.filled += bytes.len() - rest.len();
        self.inline.extend_from_slice(rest);
    }
}
