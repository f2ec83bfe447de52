//! Takes items from one tenant: those that its reservation no longer covers, and those beyond its maximum.
//!
//! What eviction may not take from a tenant waits in the queue of reserved items. When the tenant has more than
//! its reservation again, the oldest of those are the first of all to go, so the reservation is a cache of its own.
//!
//! For a maximum, a hand goes round the tenant's items where they lie, as in SIEVE: it clears the mark of one that
//! has been used, and removes one that has none.

use super::spill::{self, SpillTargets};
use super::victims::{self, Judgement};
use crate::base::holdings::Queue;
use crate::base::removals::Cause;
use crate::base::tenant::Tenant;
use crate::store::access::StoreAccess;
use crate::store::items::{Found, Items};
use crate::store::log::Place;
use crate::store::log::record::PUBLISHED;
use crate::store::policy::Use;
use crate::store::tenants::{Account, Hand, HandStep, Ledger, reservable_bytes};

/// How many steps of a hand make a slice.
const SLICE_STEPS: usize = 16;
/// A hand rests after going round twice in vain. Under `-M` a tenant may stay past its maximum for good.
const FRUITLESS_QUEUES_MAX: u8 = 2 * Queue::EVERY.len() as u8;
const REST_SECONDS: u32 = 1;
const REST_SECONDS_WITHOUT_EVICTIONS: u32 = 60;

fn ledger(items: &Items) -> &Ledger {
    items.ledger().expect("there are tenants")
}

fn account(items: &Items, tenant: Tenant) -> &Account {
    ledger(items).account(tenant).expect("the tenant has had items")
}

fn account_mut(items: &mut Items, tenant: Tenant) -> &mut Account {
    items.ledger_mut().expect("there are tenants").open(tenant)
}

/// A tenant whose reserved items are due to go.
pub fn find_surplus(items: &Items) -> Option<Tenant> {
    let ledger = items.ledger().filter(|_| items.log().bytes_in(Queue::Reserved) > 0)?;
    ledger.accounts().find(|(_, account)| account.has_surplus(ledger.tenants())).map(|(tenant, _)| tenant)
}

/// Does a slice of judging such a tenant's oldest reserved items. False if `remove` has returned false to wait.
pub fn release_surplus(
    cx: &mut StoreAccess,
    tenant: Tenant,
    targets: SpillTargets,
    mut remove: impl FnMut(&mut StoreAccess, &Found) -> bool,
) -> bool {
    let judgement = Judgement { terms: Default::default(), targets, spares_used: true };
    let (mut hand, mut is_waiting) = (account(cx.items, tenant).reserved_hand, false);
    for _ in 0..SLICE_STEPS {
        let is_done =
            is_waiting || account(cx.items, tenant).is_within_reservation(ledger(cx.items).tenants());
        let Some(at) = hand.as_mut().filter(|_| !is_done) else { break };
        match at.step(tenant, cx.items.log(), ledger(cx.items).segments()) {
            HandStep::Searching => {}
            // Compaction may have moved some behind the hand.
            HandStep::End => hand = (!at.is_empty_handed()).then(|| Hand::new(Queue::Reserved)),
            HandStep::Item(address) => {
                let found = cx.items.with_hash(address);
                at.removed_bytes += cx.items.size(&found) as usize;
                if found.header.expiry <= cx.now.seconds {
                    cx.expire(&found);
                } else if let Some(to) = judgement.destination(cx.items, &found) {
                    let found = victims::reset_mark(cx.items, found, to);
                    cx.items.relocate(&found, Place::Newest(to), cx.now.micros);
                } else {
                    is_waiting = !remove(cx, &found);
                }
            }
        }
    }
    account_mut(cx.items, tenant).reserved_hand = hand;
    !is_waiting
}

#[inline]
fn is_due(account: &Account, ledger: &Ledger, second: u32) -> bool {
    account.has_max() && account.must_shrink(ledger.tenants()) && !account.is_resting(second)
}

/// A tenant that is past its maximum, and has items here to give.
pub fn find_excess(items: &Items, second: u32) -> Option<Tenant> {
    let ledger = items.ledger()?;
    ledger.accounts().find(|(_, account)| is_due(account, ledger, second)).map(|(tenant, _)| tenant)
}

/// Does a slice of bringing a tenant down to its maximum, but for the key with the hash `spared`. False if there
/// was no need, or it must wait for a spill.
pub fn shrink(cx: &mut StoreAccess, tenant: Tenant, spared: Option<u64>, evicts: bool) -> bool {
    if !is_due(account(cx.items, tenant), ledger(cx.items), cx.now.seconds) {
        return false;
    }
    cx.items.note_slice();
    let (mut hand, mut is_waiting) = (account(cx.items, tenant).hand, false);
    for _ in 0..SLICE_STEPS {
        let (own, ledger) = (account(cx.items, tenant), ledger(cx.items));
        if hand.fruitless_queues > FRUITLESS_QUEUES_MAX || !(evicts || spill::has_tier(cx.items.pool())) {
            let seconds = if evicts { REST_SECONDS } else { REST_SECONDS_WITHOUT_EVICTIONS };
            account_mut(cx.items, tenant).rest_until(cx.now.seconds + seconds);
            hand.fruitless_queues = 0;
            break;
        } else if is_waiting || own.excess(0, ledger.tenants()) == 0 {
            break;
        }
        // Near the end of a queue that keeps growing, the hand would take only the newest items, for ever.
        let has_stayed_long = hand.kept_bytes > own.bytes() / 4 * 3 || hand.removed_bytes > 2 * own.bytes();
        match if has_stayed_long {
            HandStep::End
        } else {
            hand.step(tenant, cx.items.log(), ledger.segments())
        } {
            HandStep::Searching => {}
            HandStep::End => hand.turn(),
            HandStep::Item(address) => match cx.items.with_hash(address) {
                found if Some(found.hash) == spared => hand.pass(found.header.record_len()),
                found => is_waiting = !sieve(cx, (tenant, &mut hand), found, evicts),
            },
        }
    }
    account_mut(cx.items, tenant).hand = hand;
    !is_waiting
}

/// Keeps or removes the item at the hand. False if it must wait for a spill.
fn sieve(cx: &mut StoreAccess, (tenant, hand): (Tenant, &mut Hand), mut found: Found, evicts: bool) -> bool {
    let (own, size) = (account(cx.items, tenant), cx.items.size(&found) as usize);
    let is_far_over = own.is_far_over(ledger(cx.items).tenants());
    let takes_any = is_far_over && usize::from(hand.fruitless_queues) > Queue::EVERY.len();
    // Evicting a stub frees little, and loses much.
    let may_evict = evicts && (!spill::is_stub(&found) || own.is_mostly_stubs() || takes_any);
    let is_unused = (found.header.mark() == Use::Never || takes_any) && !found.header.is(PUBLISHED);
    if found.header.expiry <= cx.now.seconds {
        cx.expire(&found);
    } else {
        match (is_unused && spill::is_movable(cx.items, &found)).then(|| spill::spill(cx, &found)) {
            Some(Ok(())) => {}
            Some(Err(refusal)) if !evicts || refusal.is_brief() && !is_far_over => return false,
            _ if is_unused && may_evict => {
                cx.count_eviction(&found, Cause::TenantFull(hand.queue()));
                cx.items.remove(&found);
            }
            _ => {
                found.header.set_mark(Use::Never);
                cx.items.mark(found.address, &found.header);
                hand.pass(found.header.record_len());
                hand.kept_bytes += if is_unused { 0 } else { size };
                return true;
            }
        }
    }
    hand.removed_bytes += size;
    true
}

/// Under `-M`, whether a tenant may take `bytes` more. Nothing can be taken back, so what the others have reserved
/// is held for them.
pub fn may_grow(items: &Items, tenant: Tenant, bytes: usize, now_micros: u64) -> bool {
    let (tenants, pool) = (ledger(items).tenants(), items.pool());
    let (quota, held) = (tenants.quota(tenant), tenants.bytes(tenant) + bytes);
    let can_spill = spill::can_spill(items, now_micros);
    let excess = ledger(items).account(tenant).map_or(0, |account| account.excess(bytes, tenants));
    let is_below_max =
        quota.max_bytes.is_none_or(|max| held <= max && excess == 0 || can_spill && excess <= max / 8);
    let unfilled = tenants.unfilled_bytes();
    let has_flash_room =
        || can_spill && pool.flash().is_some_and(|flash| flash.spare_bytes() >= unfilled as u64);
    // Garbage and the ends of segments take an eighth more.
    let has_room = || pool.budget.has_room(unfilled + unfilled / 8 + bytes) || has_flash_room();
    // The budget also counts segments that are ready and empty.
    let fits =
        || tenants.numbers().map(|it| tenants.bytes(it)).sum::<usize>() + unfilled <= reservable_bytes(pool);
    is_below_max && (unfilled == 0 || held <= quota.reserved_bytes || has_room() || fits())
}
