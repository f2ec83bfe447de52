//! The rules for appending and prepending.

use std::sync::Arc;

use super::transaction::Transaction;
use crate::base::counters::Event;
use crate::base::operation::{Key, Mode, Outcome, PAGE_BYTES, Write};
use crate::store::items::Found;
use crate::store::log::Queue;
use crate::store::log::record::{Draft, HEADER_BYTES, USES};
use crate::store::memory::body::Body;

/// Appends or prepends. An append to a body that no reply refers to copies only what is new.
#[inline(never)]
pub fn join(
    mut tx: Transaction,
    write: &Write,
    key: Key,
    mut old: Found,
    inline: &[u8],
    body: Option<Body>,
) -> Outcome<'static> {
    if write.compare.is_some_and(|cas| cas != 0 && cas != old.header.cas) {
        return Outcome::Exists;
    }
    let now_micros = tx.now.micros;
    let (item, old_body) = tx.items.view(&old);
    let (flags, expiry) = (item.flags, item.expiry);
    let value_len = item.value_len as usize + body.as_ref().map_or(0, Body::len) + inline.len();
    if !tx.size_limit().admits(key.bytes.len(), flags, value_len) {
        return Outcome::NotStored;
    }
    let kept_len = old_body.filter(|body| write.mode == Mode::Append && Arc::strong_count(body) == 1);
    let kept_len = kept_len.map_or(0, |body| body.len());
    let new_pages = (value_len - kept_len) / PAGE_BYTES;
    if !tx.can_afford(new_pages * PAGE_BYTES) {
        tx.counters.count_item(Event::NoMemory, (HEADER_BYTES + key.bytes.len() + value_len) as u32);
        return Outcome::NotStored;
    }
    // Making room may have moved the item, or evicted it.
    match tx.find(key) {
        Some(moved) => old = moved,
        None if write.create => {
            let (flags, expiry) = (write.flags, write.ttl.expiry(tx.now));
            let value_len = (body.as_ref().map_or(0, Body::len) + inline.len()) as u32;
            let draft = Draft { flags, expiry, ..tx.draft(key, inline, write.new_cas) };
            tx.items.insert(key.hash, Queue::Probation, &draft, body, now_micros);
            tx.counters.count(Event::ItemStored);
            return Outcome::Stored { cas: draft.cas, value_len };
        }
        None => return Outcome::NotStored,
    }

    // Each is shorter than a page.
    let (mut old_inline, mut new_inline) = ([0; PAGE_BYTES], [0; PAGE_BYTES]);
    let old_inline = &mut old_inline[..tx.items.view(&old).0.inline.len()];
    old_inline.copy_from_slice(tx.items.view(&old).0.inline);
    let mut joined = Joined { body: None, filled: kept_len, inline: &mut new_inline, inline_len: 0 };
    let queue = tx.items.queue_of(&old);
    let mut old_body = tx.items.take(&old);
    if kept_len > 0 {
        joined.body = old_body.take().map(|body| Arc::into_inner(body).expect("no reply refers to it"));
    }
    if new_pages > 0 {
        joined.body.get_or_insert_with(|| Body::new(tx.items.pool(), value_len)).grow(new_pages);
    }
    let mut parts = [(old_body.as_deref(), &old_inline[..]), (body.as_ref(), inline)];
    if write.mode == Mode::Prepend {
        parts.reverse();
    }
    for (body, inline) in parts {
        body.into_iter().flat_map(|body| body.chunks(0)).chain([inline]).for_each(|bytes| joined.push(bytes));
    }
    if let Some(body) = old_body {
        body.disown();
    }

    let state = old.header.state(USES);
    let draft =
        Draft { flags, state, expiry, ..tx.draft(key, &joined.inline[..joined.inline_len], write.new_cas) };
    tx.items.insert(key.hash, queue, &draft, joined.body, now_micros);
    tx.counters.count(Event::ItemStored);
    Outcome::Stored { cas: draft.cas, value_len: value_len as u32 }
}

/// A value being put together: pages first, and inline what they have no room for.
struct Joined<'a> {
    body: Option<Body>,
    filled: usize,
    inline: &'a mut [u8; PAGE_BYTES],
    inline_len: usize,
}

impl Joined<'_> {
    fn push(&mut self, bytes: &[u8]) {
        let rest = self.body.as_mut().map_or(bytes, |body| body.fill(self.filled, bytes));
        self.filled += bytes.len() - rest.len();
        self.inline[self.inline_len..][..rest.len()].copy_from_slice(rest);
        self.inline_len += rest.len();
    }
}
