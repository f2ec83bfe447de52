//! Items as they leave a store for a file or another server, and as they come back.

use std::sync::Arc;

use crate::base::counters::Counters;
use crate::base::holdings::Queue;
use crate::base::operation::{Item, Key, Now, PAGE_BYTES, ValueForm};
use crate::base::tenant::Tenant;
use crate::store::compression::{CompressedValue, Expander};
use crate::store::forms;
use crate::store::index::Index;
use crate::store::items::{Found, Items};
use crate::store::journal::Lease;
use crate::store::log::record::{self, CLAIMED, Draft, FETCHED, STALE};
use crate::store::memory::body::Body;
use crate::store::policy::Use;
use crate::store::scan::{Verdict, Walk};
use crate::store::state::{Parts, Store};
use crate::store::tracking::{CopyState, Written};

/// An item apart from how it is stored. Its value starts with the pages handed over beside it.
///
/// The value of a stub is its locator, which means something only beside the same files. A compressed value
/// is expanded when it is exported, and is left out of a walk or a journal, which run under the latch.
#[derive(Clone, Copy)]
pub struct Portable<'a> {
    pub key: &'a [u8],
    pub item: Item<'a>,
    /// It has been used since it last reached the end of a queue.
    pub used: bool,
    /// It has left probation.
    pub protected: bool,
}

pub struct TransferView<'a>(pub(super) &'a mut Store);

impl TransferView<'_> {
    /// The generation of a tenant's flushes that its items here belong to. `None` without tenants.
    #[inline]
    pub fn tenant_generation(&mut self, stored_key: &[u8]) -> Option<(Tenant, u32)> {
        let (ledger, tenant) = (self.0.parts.items.ledger_mut()?, Tenant::split(stored_key).0);
        Some((tenant, ledger.open(tenant).generation()))
    }

    /// Lists the first keys that change, for a journal that is opened `from_start`.
    pub fn list_first_changes(&mut self) {
        let Parts { items, tracking, .. } = &mut *self.0.parts;
        tracking.list_first_changes(items.pool());
    }

    /// Lists the keys that change, in a part of the limit, for as long as `lease` holds.
    pub fn open_journal(&mut self, lease: Lease, from_start: bool) {
        let Parts { items, tracking, .. } = &mut *self.0.parts;
        tracking.open_journal(lease, from_start, items.pool());
    }

    pub fn pending_flush(&self) -> Option<u32> {
        self.0.flushes.pending()
    }

    pub fn last_cas(&self) -> u64 {
        self.0.cas.last()
    }

    /// Generates only values above `floor` from now on.
    pub fn raise_cas(&mut self, floor: u64) {
        self.0.cas.raise(floor);
    }

    /// Starts loading the key's place in the index.
    #[inline]
    pub fn prefetch_index(&self, hash: u64) {
        self.0.parts.items.index().prefetch(hash);
    }

    pub fn withdraw_hot_items(&mut self) {
        self.0.parts.items.withdraw_all();
    }

    /// Shows `take` changed keys, with what they hold, for as long as it wants more. Returns when the oldest
    /// change that is left was made, or `MAX`. `None` if some changes have gone unlisted.
    pub fn take_changes(
        &mut self,
        lease: &Lease,
        mut take: impl FnMut(&[u8], Option<(Portable, Option<&Body>)>) -> bool,
    ) -> Option<u64> {
        let Parts { items, tracking, .. } = &mut *self.0.parts;
        let take = |key: Key| take(key.bytes, items.find(key).map(|found| view(items, &found)));
        tracking.journal(lease).map(|journal| journal.take(take))
    }

    /// With a `state`, the keys that clients write are kept apart from those of copies from a source.
    pub fn track_copies(&mut self, state: Option<Arc<CopyState>>) {
        self.0.parts.tracking.written = state.map(|state| Box::new(Written::new(self.0.pool(), state)));
    }

    #[inline]
    pub fn may_be_written(&self, hash: u64) -> bool {
        self.0.parts.tracking.written.as_ref().is_some_and(|written| written.may_have(hash))
    }

    /// Removes what a key holds, on behalf of the server with the id `source`.
    #[inline]
    pub fn remove_for(&mut self, source: u64, key: Key) {
        let (now, Parts { items, tracking, .. }) = (self.0.now(), &mut *self.0.parts);
        tracking.note_copy(source, key, now);
        items.find(key).inspect(|found| items.remove(found));
    }

    /// A slice of a walk that shows all that there is to an item. `visit` may remove none.
    pub fn walk(&mut self, walk: &mut Walk, mut visit: impl FnMut(Portable, Option<&Body>) -> Verdict) {
        let visit = |items: &Items, found: &_| {
            let (portable, body) = view(items, found);
            visit(portable, body)
        };
        let (now, items) = (self.0.now(), &mut self.0.parts.items);
        walk.run_slice(items, now, visit, |_| unreachable!("it only looks"));
    }

    /// Removes a key's item, and shows it to `take` first unless it has expired.
    pub fn export_and_remove(&mut self, key: Key, mut take: impl FnMut(Portable, Option<&Body>)) {
        let (now, Parts { items, expander, .. }) = (self.0.now(), &mut *self.0.parts);
        items.find(key).inspect(|found| hand_over((items, expander), now, found, &mut take));
    }

    /// The same for about `bytes_max` of the items that would be evicted first, so that a smaller cache that
    /// takes them in keeps the best.
    pub fn export_and_remove_oldest(
        &mut self,
        bytes_max: usize,
        mut take: impl FnMut(Portable, Option<&Body>),
    ) {
        let (now, Parts { items, expander, .. }) = (self.0.now(), &mut *self.0.parts);
        let queues = [Queue::Reserved, Queue::Cold, Queue::Probation, Queue::SecondChance, Queue::Protected];
        let Some(segment) = queues.into_iter().find_map(|queue| items.log().oldest(queue)) else { return };
        let (mut listed, mut bytes) = (Vec::new(), 0);
        for found in items.addresses_in(segment).map(|address| items.with_hash(address)) {
            listed.push(found);
            bytes += items.plain_size(&found) as usize;
            if bytes >= bytes_max {
                break;
            }
        }
        listed.iter().for_each(|found| hand_over((items, expander), now, found, &mut take));
        items.free_bodies();
        while items.pool().release_idle(1 << 20) {}
    }

    /// Hands over every item, each queue oldest first, giving memory back along the way.
    pub fn export<E>(
        &mut self,
        mut take: impl FnMut(Portable, Option<&Body>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (now, mut items) = (self.0.now(), self.0.parts.items.take_all());
        // Nothing is looked up any more, and the file's records are a little longer than ours.
        *items.index_mut() = Index::new(items.pool(), Arc::default());
        let (pool, mut listed) = (Arc::clone(items.pool()), Vec::new());
        for queue in [Queue::Reserved, Queue::Cold, Queue::Protected, Queue::SecondChance, Queue::Probation] {
            while let Some(segment) = items.log().oldest(queue) {
                listed.extend(items.addresses_in(segment).map(|address| items.at(0, address)));
                for found in listed.drain(..) {
                    show((&items, &mut self.0.parts.expander), now, &found, &mut take).transpose()?;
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

    /// A low estimate of how many items all stores hold together, at `item_bytes` of key and value.
    pub fn items_that_fit(&self, item_bytes: u64) -> u64 {
        /// A header, client flags, and a place in the index.
        const ITEM_OVERHEAD_BYTES: u64 = record::HEADER_BYTES as u64 + 14;
        let pool = self.0.pool();
        // Records do not fill a segment to its end.
        let usable = pool.budget.limit().saturating_sub(pool.slack_bytes()) as u64 / 16 * 15;
        usable / (item_bytes + ITEM_OVERHEAD_BYTES)
    }

    /// Stores an exported item, whose value is `body` and then `item.inline`. False if it found no room,
    /// which it does not need if it `overdraws`.
    pub fn import(
        &mut self,
        counters: &mut Counters,
        hash: u64,
        portable: Portable,
        mut body: Option<Body>,
        overdraws: bool,
    ) -> bool {
        let mut tx = self.0.begin(counters);
        let Portable { key, item, used, protected } = portable;
        let pages = item.inline.len() / PAGE_BYTES;
        tx.items.remove_flushed(Key { bytes: key, hash });
        tx.prepare_write();
        // A partition with waste may be waiting for this one, and frees it only afterwards.
        if !tx.size_limit().admits(key.len(), item.flags, forms::imported_len(&item) as usize)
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
        let now_micros = tx.now.micros;
        if !item.is_plain() {
            let Some((form, inline)) = tx.items.forms().inherit(inline) else { return false };
            tx.items.insert(
                hash,
                Queue::Cold,
                &Draft { inline: &inline, state: state | form, ..draft },
                None,
                now_micros,
            );
            return true;
        }
        let queue = if protected { Queue::Protected } else { Queue::Probation };
        tx.items.insert(hash, queue, &draft, body, now_micros);
        true
    }
}

fn view<'a>(items: &'a Items, found: &Found) -> (Portable<'a>, Option<&'a Body>) {
    let (item, body) = items.view(found);
    let (used, protected) = (found.header.mark() != Use::Never, items.queue_of(found) != Queue::Probation);
    let item = match item.form {
        ValueForm::Plain => item,
        ValueForm::OnFlash => Item { value_len: item.inline.len() as u32, ..item },
        ValueForm::Compressed => Item { inline: &[], size: items.size(found), ..item },
    };
    let body = body.filter(|_| item.is_plain());
    (Portable { key: items.key(found), item, used, protected }, body.map(|body| &**body))
}

/// Shows `take` an item with its value expanded, unless it has expired.
fn show<T>(
    (items, expander): (&Items, &mut Expander),
    now: Now,
    found: &Found,
    take: &mut impl FnMut(Portable, Option<&Body>) -> T,
) -> Option<T> {
    let (portable, body) = Some(view(items, found)).filter(|_| found.header.expiry > now.seconds)?;
    if portable.item.form != ValueForm::Compressed {
        return Some(take(portable, body));
    }
    let ((item, body), mut copy) = (items.view(found), CompressedValue::default());
    items.forms().table(portable.key).copy_out((body.map(|body| &**body), item.inline), &mut copy);
    expander.expand(&mut copy);
    Some(take(
        Portable {
            item: Item { inline: copy.plain()?, form: ValueForm::Plain, ..portable.item },
            ..portable
        },
        None,
    ))
}

fn hand_over(
    (items, expander): (&mut Items, &mut Expander),
    now: Now,
    found: &Found,
    take: &mut impl FnMut(Portable, Option<&Body>),
) {
    let found = &items.with_hot_reads(*found);
    show((items, expander), now, found, take);
    items.remove(found);
}
