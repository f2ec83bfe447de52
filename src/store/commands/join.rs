//! The rules for appending and prepending.

use std::sync::Arc;

use super::transaction::Transaction;
use crate::base::counters::Event;
use crate::base::holdings::Queue;
use crate::base::operation::{Key, Mode, Outcome, PAGE_BYTES, Write};
use crate::store::items::Found;
use crate::store::log::record::{Draft, HEADER_BYTES};
use crate::store::memory::body::Body;
use crate::store::memory::pool::Pool;
use crate::store::mrc::SampledAccess;

/// Appends or prepends. The parts give their pages to the result, unless a reply still refers to them.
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
    let reused_len = old_body.filter(|body| Arc::strong_count(body) == 1).map_or(0, |body| body.len())
        + body.as_ref().map_or(0, Body::len);
    let new_bytes = value_len.saturating_sub(reused_len) / PAGE_BYTES * PAGE_BYTES;
    let refuse = |tx: &mut Transaction| {
        tx.counters.count_item(Event::NoMemory, (HEADER_BYTES + key.bytes.len() + value_len) as u32);
        Outcome::NotStored
    };
    // A value that is not plain comes here only if there was no room to make it so.
    if !item.is_plain()
        || !tx.is_within_quota(key, value_len - item.value_len as usize)
        || !tx.can_grow(new_bytes)
    {
        return refuse(&mut tx);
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

    let mut old_inline = [0; PAGE_BYTES];
    let old_inline = &mut old_inline[..tx.items.view(&old).0.inline.len()];
    old_inline.copy_from_slice(tx.items.view(&old).0.inline);
    let (queue, state) = (tx.items.queue_of(&old), tx.state_when_moved(&old));
    let slice = tx.items.index().slice_of(old.hash, old.address);
    let old_body = tx.items.take(&old);
    if new_bytes > tx.items.pool().budget.reserve() {
        // Only now, when the item itself cannot be the one to go.
        tx.make_room(new_bytes);
    }
    let (mut joined, pool) = (Joined { body: None, inline: [0; PAGE_BYTES], inline_len: 0 }, tx.items.pool());
    let is_whole = match write.mode {
        Mode::Prepend => joined.push(pool, body, inline) & joined.push_stored(pool, old_body, old_inline),
        _ => joined.push_stored(pool, old_body, old_inline) & joined.push(pool, body, inline),
    };
    if !is_whole {
        return refuse(&mut tx);
    }

    let draft =
        Draft { flags, state, expiry, ..tx.draft(key, &joined.inline[..joined.inline_len], write.new_cas) };
    let address = tx.items.insert(key.hash, queue, &draft, joined.body, now_micros);
    tx.items.index_mut().note_return(slice, key.hash, address);
    let size = (HEADER_BYTES + key.bytes.len() + value_len) as u32;
    tx.sample(key.hash, |_| SampledAccess::Store { size, expiry: None });
    tx.counters.count(Event::ItemStored);
    Outcome::Stored { cas: draft.cas, value_len: value_len as u32 }
}

/// A value being put together: whole pages first, and the rest inline.
///
/// Its methods return false if the system refuses a page.
struct Joined {
    body: Option<Body>,
    inline: [u8; PAGE_BYTES],
    inline_len: usize,
}

impl Joined {
    fn push_stored(&mut self, pool: &Arc<Pool>, body: Option<Arc<Body>>, inline: &[u8]) -> bool {
        match body.map(Arc::try_unwrap).transpose() {
            Ok(body) => self.push(pool, body, inline),
            Err(shared) => {
                let is_copied = shared.chunks(0).chain([inline]).all(|bytes| self.copy(pool, bytes));
                shared.disown();
                is_copied
            }
        }
    }

    fn push(&mut self, pool: &Arc<Pool>, body: Option<Body>, inline: &[u8]) -> bool {
        if let Some(mut pages) = body {
            pages.shift_in(&mut self.inline[..self.inline_len]);
            match &mut self.body {
                Some(body) => body.append(pages),
                None => self.body = Some(pages),
            }
        }
        self.copy(pool, inline)
    }

    fn copy(&mut self, pool: &Arc<Pool>, mut bytes: &[u8]) -> bool {
        while self.inline_len + bytes.len() >= PAGE_BYTES {
            let body = self.body.get_or_insert_with(|| Body::new(pool, PAGE_BYTES));
            let offset = body.len();
            if !body.grow(1) {
                return false;
            }
            body.fill(offset, &self.inline[..self.inline_len]);
            bytes = body.fill(offset + self.inline_len, bytes);
            self.inline_len = 0;
        }
        self.inline[self.inline_len..][..bytes.len()].copy_from_slice(bytes);
        self.inline_len += bytes.len();
        true
    }
}
