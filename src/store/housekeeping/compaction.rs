//! Frees the room that overwritten and deleted items have left in segments.

use crate::base::counters::Event;
use crate::store::access::StoreAccess;
use crate::store::items::Found;
use crate::store::log::{Cursor, Log, Place};

#[derive(Default)]
pub struct Compactor {
    /// The segment at which the search for garbage goes on.
    hand: usize,
    /// In the segment that is being emptied.
    cursor: Option<Cursor>,
}

impl Compactor {
    pub fn is_busy(&self) -> bool {
        self.cursor.is_some()
    }

    /// Does a slice of moving the live items out of a segment that is at least `percent` garbage.
    pub fn compact(&mut self, cx: &mut StoreAccess, live: &mut Vec<Found>, percent: usize) {
        let Some(mut cursor) = self.cursor else {
            self.cursor =
                self.find_victim(cx.items.log(), percent).map(|victim| cx.items.log().cursor(victim));
            self.cursor.inspect(|cursor| cx.items.log_mut().close(cursor.segment));
            return;
        };
        cx.items.list_slice(&mut cursor, u32::MAX, live);
        cx.counters.add(Event::Compacted, live.len());
        for found in live.drain(..) {
            cx.items.relocate(&found, Place::Beside(cursor.segment), cx.now.micros);
        }
        self.cursor = Some(cursor).filter(|&cursor| !cx.items.log().is_at_end(cursor));
    }

    /// `None` if there is none near.
    fn find_victim(&mut self, log: &Log, percent: usize) -> Option<u32> {
        const SAMPLE: usize = 32;
        const SAMPLES_MAX: usize = 32;
        let segments = log.segments();
        let garbage = |&number: &usize| (segments[number].end - segments[number].live_bytes) as usize;
        let enough = log.frames().frame_bytes() * percent / 100;
        let hand = &mut self.hand;
        let mut worst_of_samples = (0..SAMPLES_MAX.min(segments.len().div_ceil(SAMPLE))).filter_map(|_| {
            let start = if *hand < segments.len() { *hand } else { 0 };
            *hand = (start + SAMPLE).min(segments.len());
            (start..*hand).max_by_key(garbage)
        });
        worst_of_samples.find(|number| garbage(number) >= enough).map(|victim| victim as u32)
    }
}
