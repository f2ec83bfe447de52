//! Stores the items that another server sends, in one partition, by the rule that comes with each.
//!
//! A `flush_all` or a `delete_prefix` here also holds for what arrives after it.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Sender;

use super::formats::item::{self, RECORD_HEAD_BYTES};
use super::warming::Warming;
use crate::base::counters::{Counters, Event};
use crate::base::operation::Key;
use crate::base::prefix_set::PrefixSet;
use crate::base::tenant::Tenant;
use crate::store::{Body, Pool, Store, Verdict, Walk};

/// The deleted prefixes may take one part in this many of the limit, at about so many bytes each.
const PREFIX_SHARE: usize = 32;
const PREFIX_BYTES: usize = 64;
const PREFIXES_MIN: usize = 4096;
/// How many records have their place in the index loaded at once.
const PREFETCH_RECORDS: usize = 16;
/// What one stay in the partition stores.
const SLICE_RECORDS: usize = 32;
const SLICE_BYTES: usize = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// From a source's scan. It needs free room, and yields to what a client has done to its key here.
    Copy,
    /// A write or a delete on a source. If a client has changed its key here too, neither value stays.
    Change,
    /// From a predecessor or a saved cache, which has it no more. It is stored like any write, or even
    /// without room while the budget is overdrawn by less than this.
    Move { overdraft_bytes: usize },
}

impl Rule {
    /// Whether an item that comes now needs no room.
    #[inline]
    pub fn overdraws(self, pool: &Pool) -> bool {
        matches!(self, Self::Move { overdraft_bytes } if pool.budget.used().saturating_sub(pool.budget.limit()) < overdraft_bytes)
    }
}

pub enum Delivery {
    Batch(IntakeBatch),
    Sweep(Arc<Prune>, Sender<Receipt>),
    /// The items that this many of the shard's waiting rounds have asked for are in.
    Moved(usize),
    /// The copies have been certain to stay visible, and are so no longer.
    MayHide,
    /// No more will come from the predecessor.
    EndOfHandover,
    EndOfFill,
}

pub struct IntakeBatch {
    pub entries: VecDeque<IntakeEntry>,
    /// The record of each entry, without the part of its value that is in a body.
    pub bytes: Vec<u8>,
    /// That of the flushes. In any other the batch is void.
    pub generation: u32,
    /// The same for each tenant's entries. A tenant that came later began at zero.
    pub tenant_generations: Arc<[u32]>,
    pub done: Sender<Receipt>,
}

pub struct IntakeEntry {
    pub hash: u64,
    pub len: usize,
    pub body: Option<Body>,
    pub rule: Rule,
}

/// The items that a source no longer has.
pub enum Prune {
    Prefixes(PrefixSet),
    Hashes(HashSet<u64>),
}

#[derive(Clone, Copy, Default)]
pub struct Receipt {
    pub stored: u64,
    /// A copy has found no room.
    pub was_full: bool,
}

#[derive(Default)]
pub struct Intake {
    deleted: PrefixSet,
    /// With how many of its bytes are done, and to what effect.
    batches: VecDeque<(IntakeBatch, usize, Receipt)>,
    sweep: Option<(Arc<Prune>, Walk, Sender<Receipt>)>,
    may_hide: bool,
    has_ended: bool,
    /// It remembers as many prefixes as it can, so no `delete_prefix` may end before the handover has.
    holds_purges: bool,
    /// The evictions of this thread as of the last slice.
    evictions: u64,
}

impl Intake {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.batches.is_empty() && self.sweep.is_none() && !self.may_hide && !self.has_ended
    }

    #[inline]
    pub fn holds_purges(&self) -> bool {
        self.holds_purges
    }

    pub fn accept(&mut self, delivery: Delivery) {
        match delivery {
            Delivery::Batch(batch) => self.batches.push_back((batch, 0, Receipt::default())),
            Delivery::Sweep(sweep, done) => {
                assert!(self.sweep.is_none(), "a sender awaits each sweep");
                self.sweep = Some((sweep, Walk::at(0), done));
            }
            Delivery::Moved(_) => {}
            Delivery::MayHide => self.may_hide = true,
            Delivery::EndOfHandover => (self.has_ended, self.holds_purges) = (true, false),
            Delivery::EndOfFill => self.has_ended = true,
        }
    }

    /// Call it as a client's `delete_prefix` begins. After too many, a fill stores no more for that tenant.
    pub fn note_deleted(&mut self, prefix: &Arc<[u8]>, warming: &Warming, pool: &Pool) {
        let partition_bytes = pool.budget.limit() / pool.budget.partitions();
        let is_taking_over = warming.is_taking_over.load(Relaxed);
        if is_taking_over || warming.fill_state().is_active() {
            let has_room =
                self.deleted.count() < PREFIXES_MIN.max(partition_bytes / PREFIX_SHARE / PREFIX_BYTES);
            self.deleted.add(if has_room || is_taking_over {
                Arc::clone(prefix)
            } else {
                prefix[..pool.tag_len()].into()
            });
            self.holds_purges |= !has_room && is_taking_over;
            warming.copies.note_write(has_room || pool.tenants().is_some());
        }
    }

    pub fn run_slice(&mut self, store: &mut Store, counters: &mut Counters, warming: &Warming) {
        let source = warming.source.load(Relaxed);
        if std::mem::take(&mut self.may_hide) {
            store.transfer().withdraw_hot_items();
        } else if let Some((mut batch, mut done_bytes, mut receipt)) = self.batches.pop_front() {
            if batch.generation != store.generation() {
                batch.entries.clear();
            }
            // Beside flash, only an eviction shows that nothing more can move out of RAM.
            let evictions = counters.total(Event::Evicted) + counters.total(Event::FlashEvicted);
            receipt.was_full |= self.evictions < evictions && store.pool().flash().is_some();
            self.evictions = evictions;
            let end_bytes = done_bytes + SLICE_BYTES;
            for count in 0..SLICE_RECORDS {
                if count % PREFETCH_RECORDS == 0 {
                    let next = batch.entries.iter().take(PREFETCH_RECORDS);
                    next.for_each(|entry| store.transfer().prefetch_index(entry.hash));
                }
                let Some(entry) = batch
                    .entries
                    .pop_front_if(|_| done_bytes < end_bytes && !(count > 0 && store.has_done_slice()))
                else {
                    break;
                };
                let record = &batch.bytes[done_bytes..][..entry.len];
                done_bytes += entry.len;
                self.store(
                    (entry, record),
                    (source, &batch.tenant_generations),
                    store,
                    counters,
                    &mut receipt,
                );
            }
            match batch.entries.is_empty() {
                // A sender that has given up is no fault of ours.
                true => _ = batch.done.send(receipt),
                false => self.batches.push_front((batch, done_bytes, receipt)),
            }
        } else if let Some((sweep, mut walk, done)) = self.sweep.take() {
            sweep.run_slice(&mut walk, source, store);
            match walk.cursor() {
                Some(_) => self.sweep = Some((sweep, walk, done)),
                None => _ = done.send(Receipt::default()),
            }
        } else if std::mem::take(&mut self.has_ended) && !warming.fill_state().is_active() {
            store.transfer().track_copies(None);
            if !warming.is_taking_over.load(Relaxed) {
                self.deleted = PrefixSet::default();
            }
        }
    }

    #[inline]
    fn store(
        &self,
        (IntakeEntry { hash, body, rule, .. }, bytes): (IntakeEntry, &[u8]),
        (source, generations): (u64, &[u32]),
        store: &mut Store,
        counters: &mut Counters,
        receipt: &mut Receipt,
    ) {
        let mut record = item::decode_record_start(bytes).expect("the sender has read it");
        record.item.inline = &bytes[RECORD_HEAD_BYTES + record.key.len()..];
        let key = Key { bytes: record.key, hash };
        let is_flushed =
            |(tenant, now): (Tenant, u32)| now != generations.get(tenant.index()).map_or(0, |then| *then);
        let is_deleted = self.deleted.covers(key.bytes)
            || store.transfer().tenant_generation(key.bytes).is_some_and(is_flushed);
        let is_free = match rule {
            Rule::Move { .. } => true,
            Rule::Copy if !store.pool().has_free_room(bytes.len()) => return receipt.was_full = true,
            Rule::Copy | Rule::Change => {
                let is_free = !is_deleted && !store.transfer().may_be_written(hash);
                if is_free || rule == Rule::Change {
                    store.transfer().remove_for(source, key);
                }
                is_free
            }
        };
        if is_free && !is_deleted && record.item.expiry > store.now().seconds {
            let overdraws = rule.overdraws(store.pool());
            receipt.stored += u64::from(store.transfer().import(counters, hash, record, body, overdraws));
        }
    }
}

impl Prune {
    /// Followers of this server hear of prefixes from the sender, and of single keys from their journals.
    fn run_slice(&self, walk: &mut Walk, source: u64, store: &mut Store) {
        let (hasher, mut gone) = (store.pool().hasher(), Vec::new());
        store.walk(walk, |key, _| {
            match self {
                Self::Prefixes(prefixes) if prefixes.covers(key) => return Verdict::Remove,
                Self::Hashes(hashes) if hashes.contains(&hasher.hash(key)) => gone.push(key.to_vec()),
                _ => {}
            }
            Verdict::Keep
        });
        gone.iter()
            .for_each(|bytes| store.transfer().remove_for(source, Key { bytes, hash: hasher.hash(bytes) }));
    }
}
