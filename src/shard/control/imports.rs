//! Stores the items that another server sends, in one partition.
//!
//! Whatever a client has done here wins over them. So a flush ends the intake, and a `delete_prefix`
//! also holds for what arrives after it.

use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Sender;

use crate::base::counters::{Counters, Event};
use crate::base::operation::Key;
use crate::base::prefix_set::PrefixSet;
use crate::formats::item::{self, RECORD_HEAD_BYTES};
use crate::observe::warming::FillState;
use crate::shard::message::{Entry, Import, Imported, WhenFull};
use crate::shard::shared::Shared;
use crate::store::Store;

/// With more, the partition takes no further item.
const PREFIXES_MAX: usize = 4096;
/// How many records have their place in the index loaded at once.
const PREFETCH_RECORDS: usize = 16;

/// A walk that removes copies.
struct Sweep {
    prefixes: Arc<PrefixSet>,
    cursor: u64,
    done: Sender<Imported>,
}

pub struct Imports {
    /// That of the flushes when the intake began.
    generation: u32,
    deleted: PrefixSet,
    waiting: Vec<Import>,
    sweep: Option<Sweep>,
    has_ended: bool,
    /// The evictions of this thread as of the last batch.
    evictions: u64,
}

impl Imports {
    pub fn new(generation: u32) -> Self {
        Self {
            generation,
            deleted: PrefixSet::default(),
            waiting: Vec::new(),
            sweep: None,
            has_ended: false,
            evictions: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.sweep.is_none() && !self.has_ended
    }

    pub fn add(&mut self, import: Import) {
        self.waiting.push(import);
    }

    /// The sender sends nothing else until it has heard on `done`.
    pub fn drop_filled_items(&mut self, prefixes: Arc<PrefixSet>, done: Sender<Imported>) {
        self.sweep = Some(Sweep { prefixes, cursor: 0, done });
    }

    pub fn end(&mut self) {
        self.has_ended = true;
    }

    pub fn note_deleted(&mut self, prefix: &Arc<[u8]>) {
        let is_full = self.deleted.count() == PREFIXES_MAX;
        self.deleted.add(if is_full { Arc::default() } else { Arc::clone(prefix) });
    }

    /// False once it has ended.
    pub fn run(&mut self, store: &mut Store, shared: &Shared, counters: &mut Counters) -> bool {
        for Import { mut entries, bytes, done } in mem::take(&mut self.waiting) {
            let (was_flushed, has_lost_track) =
                (store.generation() != self.generation, store.has_lost_track());
            // Beside flash, only an eviction shows that nothing more can move out of RAM.
            let evictions = counters.total(Event::Evicted) + counters.total(Event::FlashEvicted);
            let was_full =
                mem::replace(&mut self.evictions, evictions) < evictions && shared.pool.flash().is_some();
            let mut outcome = Imported { was_flushed, was_full, has_lost_track, ..Imported::default() };
            if !was_flushed && shared.warming.fill_state() != FillState::Stopped {
                let mut rest = &bytes[..];
                for group in entries.chunks_mut(PREFETCH_RECORDS) {
                    group.iter().for_each(|entry| store.prefetch_index(entry.hash));
                    for entry in group {
                        let record = rest.split_off(..entry.len).expect("each entry has its record");
                        self.store(entry, record, (store, counters), shared, &mut outcome);
                    }
                }
            }
            // A sender that has given up is no fault of ours.
            _ = done.send(outcome);
        }
        if let Some(sweep) = self.sweep.take() {
            match store.drop_filled_items(sweep.cursor, &sweep.prefixes) {
                Some(cursor) => self.sweep = Some(Sweep { cursor, ..sweep }),
                None => _ = sweep.done.send(Imported::default()),
            }
        }
        if self.has_ended {
            store.track_writes(false);
        }
        !self.has_ended
    }

    #[inline]
    fn store(
        &self,
        Entry { hash, body, when_full, .. }: &mut Entry,
        bytes: &[u8],
        (store, counters): (&mut Store, &mut Counters),
        shared: &Shared,
        outcome: &mut Imported,
    ) {
        let mut record = item::decode_record_start(bytes).expect("the sender has read it");
        record.item.inline = &bytes[RECORD_HEAD_BYTES + record.key.len()..];
        if *when_full == WhenFull::Skip && !shared.pool.has_free_room(bytes.len()) {
            outcome.was_full = true;
        } else if store.clear_for_fill(Key { bytes: record.key, hash: *hash })
            && record.item.expiry > store.now().seconds
            && !self.deleted.covers(record.key)
        {
            outcome.stored += u64::from(store.import_while_serving(
                counters,
                *hash,
                record,
                body.take(),
                *when_full == WhenFull::Overdraw,
            ));
        }
    }
}
