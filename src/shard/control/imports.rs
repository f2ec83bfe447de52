//! A partition's intake, and the commands that wait for it to end.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::base::counters::Counters;
use crate::shard::message::Requester;
use crate::shard::shared::Shared;
use crate::store::Store;
use crate::transfer::intake::{Delivery, Intake};

#[derive(Default)]
pub struct Imports {
    intake: Intake,
    /// It remembers as many prefixes as it can, so no `delete_prefix` may end before the handover has.
    holds_purges: bool,
    /// Each has sent `warm_stop`.
    stopping: Vec<Requester>,
    has_fill_ended: bool,
}

impl Imports {
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.intake.is_idle() && (self.stopping.is_empty() || !self.has_fill_ended)
    }

    #[inline]
    pub fn holds_purges(&self) -> bool {
        self.holds_purges
    }

    pub fn accept(&mut self, delivery: Delivery) {
        self.holds_purges &= !matches!(delivery, Delivery::EndOfHandover);
        self.has_fill_ended |= matches!(delivery, Delivery::EndOfFill);
        self.intake.accept(delivery);
    }

    pub fn note_deleted(&mut self, prefix: &Arc<[u8]>, shared: &Shared) {
        let partition_bytes = shared.pool.budget.limit() / shared.shards();
        let has_room = self.intake.note_deleted(prefix, &shared.warming, partition_bytes);
        self.holds_purges |= !has_room && shared.warming.is_taking_over.load(Relaxed);
    }

    pub fn await_end_of_fill(&mut self, requester: Requester) {
        self.stopping.push(requester);
    }

    /// Returns those who have waited for the fill to end, once it has.
    pub fn run_slice(
        &mut self,
        store: &mut Store,
        counters: &mut Counters,
        shared: &Shared,
    ) -> Vec<Requester> {
        self.intake.run_slice(store, counters, &shared.warming);
        if self.has_fill_ended { std::mem::take(&mut self.stopping) } else { Vec::new() }
    }
}
