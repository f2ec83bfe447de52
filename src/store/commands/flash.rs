//! What becomes of a stub when its value has been read, or when its extent is wanted back.

use super::transaction::Transaction;
use crate::base::counters::Event;
use crate::base::holdings::Queue;
use crate::base::operation::PAGE_BYTES;
use crate::base::removals::Cause;
use crate::store::access::list_removal;
use crate::store::flash::{FlashRefusal, Locator, Purpose, Victim};
use crate::store::flash_read::{Read, ReadFailure};
use crate::store::items::Found;
use crate::store::log::record::{CLAIMED, Draft, FETCHED, STALE};
use crate::store::memory::body::Body;
use crate::store::policy::Use;

/// The stub that `read` was made for, unless the item has changed or gone since.
fn find_stub(tx: &Transaction, read: &Read) -> Option<Found> {
    tx.items.find(read.key()).filter(|found| tx.items.locator(found) == Some(read.locator()))
}

/// Whether a value may grow by `bytes` of pages. While flash takes values it may, since that makes the room
/// and writers wait for it.
pub fn can_grow(tx: &mut Transaction, bytes: usize) -> bool {
    let makes_room = |tx: &Transaction| {
        let readiness = tx.items.flash().map(|flash| flash.readiness(Purpose::Spill, tx.now.micros));
        matches!(readiness, Some(Ok(()) | Err(FlashRefusal::Busy)))
    };
    tx.can_afford(bytes) || makes_room(tx)
}

/// False if the read has no value. The item is then removed, unless only memory was lacking.
fn check_read(tx: &mut Transaction, read: &Read) -> bool {
    if let Some(Err(ReadFailure::Unreadable | ReadFailure::Damaged)) = read.outcome() {
        find_stub(tx, read).inspect(|stub| tx.items.remove(stub));
    }
    read.outcome() == Some(Ok(()))
}

/// Copies a value that is read often to RAM, unless memory is behind as it is.
pub fn recache(mut tx: Transaction, read: &Read) {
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
    replace_stub(&mut tx, (&stub, read), Queue::Protected, (body, &inline));
}

/// Gives the item the pages of its read, for a change to its value. False if no memory can be had.
pub fn restore(mut tx: Transaction, mut read: Read) -> bool {
    if !check_read(&mut tx, &read) {
        return !matches!(read.outcome(), Some(Err(ReadFailure::NoMemory)) | None);
    }
    tx.prepare_write();
    // The pages are charged already, so the question is only whether they may stay.
    let evicts = tx.items.flash().is_some_and(|flash| flash.evicts());
    if !can_grow(&mut tx, usize::from(!evicts)) {
        return false;
    }
    if let Some(stub) = find_stub(&tx, &read) {
        let rest = &mut [0; PAGE_BYTES];
        let value = read.take_value(rest);
        replace_stub(&mut tx, (&stub, &read), Queue::Probation, value);
    }
    true
}

fn replace_stub(
    tx: &mut Transaction,
    (stub, read): (&Found, &Read),
    queue: Queue,
    (body, inline): (Option<Body>, &[u8]),
) {
    let (item, state) = (tx.items.view(stub).0, stub.header.state(FETCHED | STALE | CLAIMED));
    let (flags, expiry, last_access, cas) = (item.flags, item.expiry, item.last_access, item.cas);
    let draft = Draft { key: read.key().bytes, inline, flags, state, expiry, last_access, cas };
    let now_micros = tx.now.micros;
    tx.items.replace_in(queue, stub, &draft, body, now_micros);
    tx.counters.count(Event::FlashRecached);
}

/// Empties the next segment from `start` on of its stubs in the victim: they are evicted, or added to
/// `rescues` to be read and rewritten. Returns where to go on, or `None` at the end of a pass.
pub fn reclaim(mut tx: Transaction, victim: Victim, start: u32, rescues: &mut Vec<Read>) -> Option<u32> {
    let segment = tx.items.stubs_mut().take_segment(victim.extent, start)?;
    let flash = tx.items.flash().expect("it has stubs").clone();
    for address in tx.items.addresses_in(segment).collect::<Vec<_>>() {
        let Some(locator) = tx.items.locator(&tx.items.at(0, address)) else { continue };
        tx.items.stubs_mut().note_place(locator, segment);
        if flash.layout().extent_of(locator.address) != victim.extent {
            continue;
        }
        let mut stub = tx.items.rediscover(address);
        if stub.header.expiry <= tx.now.seconds {
            tx.expire(&stub);
        } else if !victim.evicts {
            rescues.push(tx.items.start_read(&stub));
        } else if stub.header.mark() == Use::Late && flash.may_rescue(locator.len as usize) {
            stub.header.set_mark(Use::Never);
            tx.items.mark(address, &stub.header);
            rescues.push(tx.items.start_read(&stub));
        } else {
            evict(&mut tx, &stub, locator);
        }
    }
    Some(segment + 1)
}

/// Moves a value that `reclaim` wanted to keep to an open extent. False if it must be offered again.
pub fn rewrite(mut tx: Transaction, read: &Read) -> bool {
    let (Some(stub), old) = (find_stub(&tx, read), read.locator()) else {
        tx.counters.count(Event::FlashRewriteSkipped);
        return true;
    };
    let flash = tx.items.flash().expect("it has stubs");
    let append = || flash.append((old.len as usize, read.value()), Purpose::Rewrite, tx.now.micros);
    match (read.outcome() == Some(Ok(()))).then(append) {
        Some(Err(refusal)) if refusal == FlashRefusal::Busy || !flash.must_evict_for_room(tx.now.micros) => {
            return false;
        }
        // The next pass reads it again.
        None if !flash.evicts() && read.outcome() == Some(Err(ReadFailure::NoMemory)) => {}
        Some(Ok(address)) => {
            tx.items.repoint_stub(&stub, Locator { address, ..old });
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

fn evict(tx: &mut Transaction, stub: &Found, locator: Locator) {
    tx.counters.count(Event::FlashEvicted);
    tx.counters.add(Event::FlashBytesEvicted, locator.len as usize);
    if tx.counters.removals.wants_eviction() {
        let context = &mut **tx;
        list_removal(context.counters, context.items, stub, Cause::FlashFull);
    }
    tx.items.remove(stub);
}
