//! The rules for deleting an item, emptying it, or marking it as stale.

use super::transaction::Transaction;
use crate::base::counters::Event;
use crate::base::operation::{Delete, Key, NEVER, Outcome, Refusal};
use crate::store::log::record::{CLAIMED, Draft, STALE};
use crate::store::mrc::SampledAccess;

pub fn delete(mut tx: Transaction, delete: &Delete, key: Key) -> Outcome<'static> {
    if delete.empty.is_some() {
        tx.prepare_write();
    }
    let Some(found) = tx.find(key) else {
        tx.forget(key);
        return tx.miss(Event::DeleteMiss);
    };
    if delete.compare.is_some_and(|cas| cas != found.header.cas) {
        tx.counters.count(Event::DeleteMiss);
        return Outcome::Exists;
    }
    let size = tx.items.plain_size(&found);
    let expiry = delete.ttl.map(|ttl| ttl.expiry(tx.now));
    if let Some(flags) = delete.empty {
        let cas = delete.new_cas.or(Some(found.header.cas).filter(|_| !delete.invalidate));
        let state = if delete.invalidate { STALE } else { 0 };
        let draft = Draft { flags, state, expiry: expiry.unwrap_or(NEVER), ..tx.draft(key, &[], cas) };
        if !tx.put(key, Some(&found), draft, None) {
            return Outcome::Refused(Refusal::NoMemory);
        }
        tx.counters.count(Event::ItemStored);
    } else if delete.invalidate {
        let mut header = found.header;
        header.set(STALE);
        header.clear(CLAIMED);
        header.expiry = expiry.unwrap_or(header.expiry);
        header.cas = tx.next_cas(delete.new_cas);
        tx.items.amend(&found, header);
    } else {
        tx.items.remove(&found);
        tx.sample(key.hash, |_| SampledAccess::Delete);
    }
    if !delete.invalidate {
        tx.counters.count_item(Event::DeleteHit, size);
    }
    Outcome::Deleted
}
