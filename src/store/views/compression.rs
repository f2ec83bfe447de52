//! The two stays around the compression of a batch: copying cold values out, and putting them back.

use std::sync::Arc;

use crate::base::counters::{Counters, Event};
use crate::base::operation::PAGE_BYTES;
use crate::store::commands::is_number;
use crate::store::compression::{
    self, Batch, Compressor, Dictionaries, PREFIX_BYTES, Scan, ScanStep, VALUE_BYTES_MIN, kind_of,
};
use crate::store::housekeeping::is_movable;
use crate::store::items::{Found, Items};
use crate::store::log::record::{COMPRESSED, DEAD, FETCHED, NOT_PLAIN, PUBLISHED, STAYS_PLAIN, mark_state};
use crate::store::log::{Cursor, Place};
use crate::store::memory::body::Body;
use crate::store::state::{Parts, Store};

/// How many headers a slice reads.
const SLICE_HEADERS: usize = 256;
/// A value that was read often is cold again after this long without a read.
const COOLING_SECONDS: u32 = 10;

/// How much of its time the caller has for compression.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// It has requests to serve.
    Busy,
    Idle,
    /// A transfer waits for the memory.
    Urgent,
}

pub struct CompressionView<'a>(pub(super) &'a mut Store);

impl CompressionView<'_> {
    /// Call it before serving.
    pub fn enable(&mut self, dictionaries: &Arc<Dictionaries>) {
        self.0.parts.dictionaries = Some(Arc::clone(dictionaries));
    }

    /// `None` if compression is off.
    pub fn dictionaries(&self) -> Option<&Arc<Dictionaries>> {
        self.0.parts.dictionaries.as_ref()
    }

    /// Does a slice of the scan, which may copy values into the batch. Returns until when the caller is to
    /// look for more work by itself, or `None` if there was none.
    pub fn copy_out(&mut self, batch: &mut Batch, effort: Effort) -> Option<u64> {
        let (now, is_current) = (self.0.now(), batch.generation() == self.0.generation());
        let (pool, Parts { items, scan, housekeeper, .. }) = (&self.0.pool, &mut *self.0.parts);
        scan.follow_dictionaries(items.log_mut(), batch.readied());
        match scan.next(items.log_mut(), pool, effort == Effort::Urgent) {
            ScanStep::Copy(mut cursor) if is_current => {
                let is_promising = copy_slice(items, &mut cursor, batch, now.seconds, housekeeper.evicts());
                scan.advance(cursor, is_promising);
            }
            ScanStep::Move(mut cursor) => {
                let mut listed = Vec::new();
                items.list_slice(&mut cursor, u32::MAX, &mut listed);
                listed
                    .iter()
                    .for_each(|found| items.relocate(found, Place::Scanned(cursor.segment), now.micros));
                scan.advance(cursor, true);
            }
            ScanStep::Copy(_) => {}
            ScanStep::Skipped(bytes) => batch.note_scanned(bytes),
            ScanStep::Done => {
                let may_restart = effort != Effort::Busy && batch.has_dictionaries();
                (may_restart && scan.make_up(items.log_mut(), pool, now.seconds)).then_some(())?;
            }
        }
        Some(scan.keep_polling(now.micros))
    }

    /// Replaces the values of the last `copy_out` that are still the same. A CAS could not tell: a client may
    /// choose it, or have turned it off.
    pub fn put_back(&mut self, batch: &Batch, counters: &mut Counters) {
        let (now, Parts { items, scan, .. }) = (self.0.now(), &mut *self.0.parts);
        let Some(cursor) = scan.cursor() else { return };
        batch.replacements().for_each(|replacement| items.index().prefetch(replacement.hash));
        for replacement in batch.replacements() {
            // While its segment lives, an address holds a record of the same key. A flush ends every segment.
            if items.log().segment_at(cursor).is_none() {
                break;
            }
            let mut found = items.at(replacement.hash, replacement.address);
            if found.header.is(DEAD | NOT_PLAIN | PUBLISHED)
                || value_of(items, &found).try_fold(replacement.plain, <[u8]>::strip_prefix) != Some(&[])
            {
                continue;
            }
            let inline = &mut [0; PAGE_BYTES];
            let stored = replacement.compressed.and_then(|(dictionary, content)| {
                let inline = inline
                    .get_mut(..PREFIX_BYTES + content.len() % PAGE_BYTES)
                    .filter(|it| it.len() < PAGE_BYTES)?;
                let (body, rest) = Body::split(items.pool(), content)?;
                inline[..PREFIX_BYTES].copy_from_slice(
                    &items.dictionaries_mut(&found).prefix(dictionary, replacement.plain.len())?,
                );
                inline[PREFIX_BYTES..].copy_from_slice(rest);
                Some((body, &*inline))
            });
            if let Some(value) = stored {
                let state = COMPRESSED | mark_state(found.header.mark());
                items.change_form(&found, (Place::Scanned(cursor.segment), state), value, now.micros);
                scan.note_compressed();
                counters.count(Event::Compressed);
            } else {
                found.header.set(STAYS_PLAIN);
                items.mark(found.address, &found.header);
            }
        }
    }

    /// Compresses for as long as memory is short and there is anything to compress. For use while not serving.
    ///
    /// False if it must be called again, once the trainer has had time.
    pub fn run_alone(&mut self, compressor: &mut Compressor, counters: &mut Counters) -> bool {
        while compression::is_needed(self.0.pool()) {
            let was_training = self.0.pool().backlog.is_training();
            let Some(batch) = compressor.start_batch(self.0.generation()) else { return false };
            if self.copy_out(batch, Effort::Urgent).is_none() {
                return !(was_training || compressor.hurry()) || self.0.pool().has_room_for_transfers();
            }
            if compressor.compress(counters) > 0 {
                self.put_back(compressor.batch(), counters);
            }
            self.0.parts.items.free_bodies();
        }
        true
    }
}

fn value_of<'a>(items: &'a Items, found: &Found) -> impl Iterator<Item = &'a [u8]> {
    let (item, body) = items.view(found);
    body.into_iter().flat_map(|body| body.slices(0)).chain([item.inline])
}

/// False if all that it could have copied is of kinds that are passed over.
fn copy_slice(items: &Items, cursor: &mut Cursor, batch: &mut Batch, second: u32, evicts: bool) -> bool {
    let (lens, mut has_skipped) = (VALUE_BYTES_MIN..=Scan::value_bytes_max(items.pool()), false);
    for (address, _) in items.log().live_from(cursor).take(SLICE_HEADERS) {
        let found @ Found { header, .. } = items.at(0, address);
        batch.note_scanned(items.size(&found) as usize);
        let has_cooled = header.is(FETCHED) && header.last_access + COOLING_SECONDS <= second;
        if header.is(NOT_PLAIN | PUBLISHED)
            || header.is(STAYS_PLAIN) && !has_cooled
            || header.expiry <= second
        {
            continue;
        }
        let (item, start) = (items.view(&found).0, value_of(items, &found).next().unwrap_or_default());
        // A value that can spill frees all of its memory that way.
        if !lens.contains(&(item.value_len as usize)) || is_movable(items, &found) {
            continue;
        }
        // Under `-M`, `incr` must find room for the result where the number lies.
        if !evicts && start.len() == item.value_len as usize && is_number(start) {
            continue;
        }
        let Some(kinds) = batch.kinds(items.ledger().map(|ledger| ledger.generation_of(items.key(&found))))
        else {
            continue;
        };
        let key = items.pool().client_key(items.key(&found));
        let kind = kinds.start + kind_of(key, item.flags, (start, item.value_len as usize), kinds.len());
        if !batch.wants(kind) {
            has_skipped = true;
            continue;
        }
        batch.push((address, items.with_hash(address).hash), kind, value_of(items, &found));
        if batch.is_full() {
            break;
        }
    }
    !(has_skipped && batch.is_empty())
}
