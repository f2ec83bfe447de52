//! Frees the room that overwritten and deleted items have left in segments.

use crate::base::counters::Event;
use crate::store::access::StoreAccess;
use crate::store::items::Found;
use crate::store::log::Place;

#[derive(Default)]
pub struct Compactor {
    /// The segment at which the search for garbage goes on.
    hand: usize,
}

impl Compactor {
    /// Moves the live items out of a segment that is at least `percent` garbage, if one is near.
    pub fn compact(&mut self, cx: &mut StoreAccess, live: &mut Vec<Found>, percent: usize) {
        const SAMPLE: usize = 32;
        const SAMPLES_MAX: usize = 128;
        let segments = cx.items.log().segments();
        let garbage = |&number: &usize| (segments[number].end - segments[number].live_bytes) as usize;
        let enough = cx.items.log().frames().frame_bytes() * percent / 100;
        let hand = &mut self.hand;
        let mut worst_of_samples = (0..SAMPLES_MAX.min(segments.len().div_ceil(SAMPLE))).filter_map(|_| {
            let start = if *hand < segments.len() { *hand } else { 0 };
            *hand = (start + SAMPLE).min(segments.len());
            (start..*hand).max_by_key(garbage)
        });
        let Some(victim) = worst_of_samples.find(|number| garbage(number) >= enough) else { return };

        let victim = victim as u32;
        cx.items.log_mut().close(victim);
        live.extend(cx.items.addresses_in(victim).map(|address| cx.items.rediscover(address)));
        cx.counters.add(Event::Compacted, live.len());
        for found in live.drain(..) {
            cx.items.relocate(&found, Place::Beside(victim), cx.now.micros);
        }
    }
}
