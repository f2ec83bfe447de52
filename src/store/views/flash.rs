//! What becomes of a stub when its value has been read, or when its extent is wanted back.

use crate::base::counters::{Counters, Event};
use crate::base::flash::Setting;
use crate::base::holdings::Queue;
use crate::base::operation::{Key, PAGE_BYTES};
use crate::base::removals::Cause;
use crate::store::access::list_removal;
use crate::store::commands::Transaction;
use crate::store::flash::{Flash, FlashRefusal, Locator, Pinned, Purpose, Victim};
use crate::store::flash_read::{Read, ReadFailure};
use crate::store::housekeeping::locator_of;
use crate::store::items::{Found, Items};
use crate::store::log::Place;
use crate::store::memory::body::Body;
use crate::store::policy::Use;
use crate::store::state::Store;

pub struct FlashView<'a>(pub(super) &'a mut Store);

impl FlashView<'_> {
    /// Counts a read, and says whether its value is read often enough to come back to RAM.
    pub(super) fn note_read(&mut self, read: &Read) -> bool {
        let pool = self.0.pool();
        let room = pool.budget.limit() / pool.budget.partitions() / read.locator().len as usize;
        match pool.flash().map(|flash| flash.tuning.get(Setting::RecacheRate)) {
            Some(rate @ ..=1) => rate == 1,
            _ => self.0.parts.items.forms_mut().note_stub_read(read.key().hash, room),
        }
    }

    pub fn has_stubs_in(&mut self, extent: u32) -> bool {
        self.0.parts.items.forms_mut().stubs_mut().has_any_in(extent)
    }

    /// Copies the value of a finished read to RAM if there is room, or removes its item if the read failed.
    /// Neither happens to an item that has changed since.
    pub fn recache(&mut self, counters: &mut Counters, read: &Read) {
        let mut tx = self.0.begin(counters);
        let len = read.locator().len as usize;
        if !check_read(&mut tx, read) {
            return;
        }
        tx.prepare_write();
        if !tx.can_afford(len / PAGE_BYTES * PAGE_BYTES) || tx.items.pool().budget.is_overdrawn() {
            return;
        }
        let Some(stub) = find_stub(&tx, read) else { return };
        let mut body = (len >= PAGE_BYTES).then(|| Body::new(tx.items.pool(), len));
        if body.as_mut().is_some_and(|body| !body.grow(len / PAGE_BYTES)) {
            return;
        }
        let (mut inline, mut offset) = (Vec::with_capacity(len % PAGE_BYTES), 0);
        for part in read.value() {
            inline.extend_from_slice(body.as_mut().map_or(part, |body| body.fill(offset, part)));
            offset += part.len();
        }
        replace_stub(&mut tx, &stub, Queue::Protected, (body, &inline));
    }

    /// Gives the item the pages of its read, for a change to its value. False if no memory can be had.
    pub(super) fn restore(&mut self, counters: &mut Counters, read: &mut Read) -> bool {
        let mut tx = self.0.begin(counters);
        if !check_read(&mut tx, read) {
            return find_stub(&tx, read).is_none();
        }
        tx.prepare_write();
        // The pages are charged already, so the question is only whether they may stay.
        let evicts = tx.items.pool().flash().is_some_and(|flash| flash.evicts());
        if !tx.can_grow(usize::from(!evicts)) {
            return find_stub(&tx, read).is_none();
        }
        if let Some(stub) = find_stub(&tx, read) {
            let rest = &mut [0; PAGE_BYTES];
            let value = read.take_value(rest);
            replace_stub(&mut tx, &stub, Queue::Probation, value);
        }
        true
    }

    /// Empties the next segment from `start` on of its stubs in the victim: they are evicted, or added to
    /// `rescues` to be read and rewritten. Returns where to go on, or `None` at the end of a pass.
    pub fn reclaim(
        &mut self,
        counters: &mut Counters,
        victim: Victim,
        start: u32,
        rescues: &mut Vec<Read>,
    ) -> Option<u32> {
        let mut tx = self.0.begin(counters);
        let segment = tx.items.forms_mut().stubs_mut().take_segment(victim.extent, start)?;
        let flash = tx.items.pool().flash().expect("it has stubs").clone();
        for address in tx.items.addresses_in(segment).collect::<Vec<_>>() {
            let Some(locator) = locator_of(tx.items, &tx.items.at(0, address)) else { continue };
            tx.items.forms_mut().stubs_mut().note_place(locator, segment);
            if flash.layout().extent_of(locator.address) != victim.extent {
                continue;
            }
            let mut stub = tx.items.with_hash(address);
            if stub.header.expiry <= tx.now.seconds {
                tx.expire(&stub);
            } else if !victim.evicts || is_within_share(tx.items, &stub, &flash) {
                rescues.extend(start_read(tx.items, &stub));
            } else if stub.header.mark() == Use::Late && flash.may_rescue(locator.len as usize) {
                stub.header.set_mark(Use::Never);
                tx.items.mark(address, &stub.header);
                rescues.extend(start_read(tx.items, &stub));
            } else {
                evict(&mut tx, &stub, locator);
            }
        }
        Some(segment + 1)
    }

    /// Moves a value that `reclaim` wanted to keep to an open extent. False if it must be offered again.
    pub fn rewrite(&mut self, counters: &mut Counters, read: &Read) -> bool {
        let mut tx = self.0.begin(counters);
        let (Some(stub), old) = (find_stub(&tx, read), read.locator()) else {
            tx.counters.count(Event::FlashRewriteSkipped);
            return true;
        };
        let flash = tx.items.pool().flash().expect("it has stubs");
        let append = || flash.append((old.len as usize, read.value()), Purpose::Rewrite, tx.now.micros);
        match (read.outcome() == Some(Ok(()))).then(append) {
            Some(Err(refusal))
                if refusal == FlashRefusal::Busy || !flash.must_evict_for_room(tx.now.micros) =>
            {
                return false;
            }
            // The next pass reads it again.
            None if !flash.evicts() && read.outcome() == Some(Err(ReadFailure::NoMemory)) => {}
            Some(Ok(address)) => {
                tx.items.amend_form(&stub, &Locator { address, ..old }.encode());
                tx.counters.count(Event::FlashRewritten);
                tx.counters.add(Event::FlashBytesWritten, old.len as usize);
            }
            _ => {
                tx.counters.count(Event::FlashRewriteLost);
                evict(&mut tx, &stub, old);
            }
        }
        true
    }
}

/// `None` unless the item is a stub.
pub(super) fn start_read(items: &Items, found: &Found) -> Option<Read> {
    let key = Key { bytes: items.key(found), hash: found.hash };
    Some(Read::new(Pinned::new(
        items.pool().flash()?,
        (key, items.pool().tag_len()),
        locator_of(items, found)?,
    )))
}

/// The stub that `read` was made for, unless the item has changed or gone since.
fn find_stub(tx: &Transaction, read: &Read) -> Option<Found> {
    tx.items.find(read.key()).filter(|found| locator_of(tx.items, found) == Some(read.locator()))
}

/// False if the read has no value. The item is then removed, unless only memory was lacking.
fn check_read(tx: &mut Transaction, read: &Read) -> bool {
    if let Some(Err(ReadFailure::Unreadable | ReadFailure::Damaged)) = read.outcome() {
        find_stub(tx, read).inspect(|stub| tx.items.remove(stub));
    }
    read.outcome() == Some(Ok(()))
}

/// Whether a value stays because its tenant has little on flash. Half of that is shared out evenly, so a flood
/// cannot take it all, and evicting still makes room.
fn is_within_share(items: &Items, stub: &Found, flash: &Flash) -> bool {
    items.ledger().is_some_and(|ledger| {
        let (tenants, tenant) = (ledger.tenants(), items.tenant_at(stub.address));
        let half = flash.layout().extents() * flash.layout().extent_bytes() / 2;
        let users = || tenants.numbers().filter(|&other| tenants.flash_bytes(other) > 0).count();
        let bytes = tenants.flash_bytes(tenant);
        bytes <= half / 2 && bytes <= half / users().max(1)
    })
}

fn evict(tx: &mut Transaction, stub: &Found, locator: Locator) {
    tx.count_for_tenant(stub, |removed| removed.flash_evicted += 1);
    tx.counters.count(Event::FlashEvicted);
    tx.counters.add(Event::FlashBytesEvicted, locator.len as usize);
    if tx.counters.removals.wants_eviction() {
        let context = &mut **tx;
        list_removal(context.counters, context.items, stub, Cause::FlashFull);
    }
    tx.items.remove(stub);
}

fn replace_stub(tx: &mut Transaction, stub: &Found, queue: Queue, value: (Option<Body>, &[u8])) {
    let now_micros = tx.now.micros;
    tx.items.change_form(stub, (Place::Newest(queue), 0), value, now_micros);
    tx.counters.count(Event::FlashRecached);
}
