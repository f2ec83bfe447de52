//! Items as they leave a store for a file or another server, and as they come back.

use std::sync::Arc;

use super::commands::Transaction;
use super::flash::Locator;
use super::items::{Found, Items};
use super::log::record::{self, CLAIMED, Draft, FETCHED, STALE};
use super::memory::body::Body;
use super::memory::pool::Pool;
use super::policy::Use;
use crate::base::holdings::Queue;
use crate::base::operation::{Item, Key, Now, PAGE_BYTES};

/// An item apart from how it is stored. Its value starts with the pages handed over beside it.
///
/// The value of a stub is its locator, which means something only beside the same flash files.
#[derive(Clone, Copy)]
pub struct Portable<'a> {
    pub key: &'a [u8],
    pub item: Item<'a>,
    /// It has been used since it last reached the end of a queue.
    pub used: bool,
    /// It has left probation.
    pub protected: bool,
}

pub fn view<'a>(items: &'a Items, found: &Found) -> (Portable<'a>, Option<&'a Body>) {
    let (item, body) = items.view(found);
    let (used, protected) = (found.header.mark() != Use::Never, items.queue_of(found) != Queue::Probation);
    let item = if item.on_flash { Item { value_len: item.inline.len() as u32, ..item } } else { item };
    (Portable { key: items.key(found), item, used, protected }, body.map(|body| &**body))
}

/// Removes an item, and shows it to `take` first unless it has expired.
pub fn export_and_remove(
    items: &mut Items,
    now: Now,
    found: &Found,
    take: &mut impl FnMut(Portable, Option<&Body>),
) {
    let found = &items.with_hot_reads(*found);
    if found.header.expiry > now.seconds {
        let (portable, body) = view(items, found);
        take(portable, body);
    }
    items.remove(found);
}

/// Those that would be evicted first go first, so a smaller cache that takes them in keeps the best.
pub fn export_and_remove_oldest(
    items: &mut Items,
    now: Now,
    bytes_max: usize,
    mut take: impl FnMut(Portable, Option<&Body>),
) {
    let queues = [Queue::Cold, Queue::Probation, Queue::SecondChance, Queue::Protected];
    let Some(segment) = queues.into_iter().find_map(|queue| items.log().oldest(queue)) else { return };
    let (mut listed, mut bytes) = (Vec::new(), 0);
    for found in items.addresses_in(segment).map(|address| items.rediscover(address)) {
        listed.push(found);
        bytes += items.size(&found) as usize;
        if bytes >= bytes_max {
            break;
        }
    }
    listed.iter().for_each(|found| export_and_remove(items, now, found, &mut take));
    items.free_bodies();
    while items.pool().release_idle(1 << 20) {}
}

pub fn export<E>(
    mut items: Items,
    now: Now,
    mut take: impl FnMut(Portable, Option<&Body>) -> Result<(), E>,
) -> Result<(), E> {
    // Nothing is looked up any more, and the file's records are a little longer than ours.
    items.drop_index();
    let (pool, mut listed) = (Arc::clone(items.pool()), Vec::new());
    for queue in [Queue::Cold, Queue::Protected, Queue::SecondChance, Queue::Probation] {
        while let Some(segment) = items.log().oldest(queue) {
            listed.extend(items.addresses_in(segment).map(|address| items.at(0, address)));
            for found in listed.drain(..) {
                if found.header.expiry > now.seconds {
                    let (portable, body) = view(&items, &found);
                    take(portable, body)?;
                }
                items.discard(&found);
                items.free_bodies();
                while pool.release_idle(1 << 20) {}
            }
            if items.log().frames().spare_bytes() > 1 << 20 {
                items.trim_segments(0);
            }
        }
    }
    Ok(())
}

pub fn items_that_fit(pool: &Pool, item_bytes: u64) -> u64 {
    /// A header, client flags, and a place in the index.
    const ITEM_OVERHEAD_BYTES: u64 = record::HEADER_BYTES as u64 + 14;
    // Records do not fill a segment to its end.
    let usable = pool.budget.limit().saturating_sub(pool.slack_bytes()) as u64 / 16 * 15;
    usable / (item_bytes + ITEM_OVERHEAD_BYTES)
}

pub fn allocate(mut tx: Transaction, value_len: usize) -> Option<Body> {
    tx.make_room(value_len);
    let mut body = Body::new(tx.items.pool(), value_len);
    body.grow(value_len / PAGE_BYTES).then_some(body)
}

pub fn import(
    mut tx: Transaction,
    hash: u64,
    portable: Portable,
    mut body: Option<Body>,
    overdraws: bool,
) -> bool {
    let Portable { key, item, used, protected } = portable;
    let pages = item.inline.len() / PAGE_BYTES;
    tx.prepare_write();
    // A partition with waste may be waiting for this one, and frees it only afterwards.
    let stub_len =
        item.on_flash.then(|| Locator::decode(item.inline).map_or(u32::MAX, |locator| locator.len));
    if !tx.size_limit().admits(key.len(), item.flags, stub_len.unwrap_or(item.value_len) as usize)
        || !(overdraws || tx.items.pool().budget.has_waste() || tx.can_afford(pages * PAGE_BYTES))
        || tx.find(Key { bytes: key, hash }).is_some()
    {
        return false;
    }
    let mut inline = item.inline;
    if pages > 0 {
        let body = body.get_or_insert_with(|| Body::new(tx.items.pool(), inline.len()));
        let offset = body.len();
        if !body.grow(pages) {
            return false;
        }
        inline = body.fill(offset, inline);
    }
    let states = [
        (item.fetched, FETCHED),
        (item.stale, STALE),
        (item.claimed, CLAIMED),
        (used, record::mark_state(Use::Late)),
    ];
    let state = states.iter().map(|&(is_set, bit)| if is_set { bit } else { 0 }).sum();
    let Item { flags, expiry, last_access, cas, .. } = item;
    let draft = Draft { key, inline, flags, state, expiry, last_access, cas: tx.next_cas(Some(cas)) };
    if item.on_flash {
        let now_micros = tx.now.micros;
        let locator = Locator::decode(inline).and_then(|locator| tx.items.flash()?.translate(locator));
        return locator.is_some_and(|it| {
            tx.items.insert_stub(hash, Draft { inline: &it.encode(), ..draft }, now_micros)
        });
    }
    let queue = if protected { Queue::Protected } else { Queue::Probation };
    let now_micros = tx.now.micros;
    tx.items.insert(hash, queue, &draft, body, now_micros);
    true
}
