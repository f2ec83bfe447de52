//! Finds the keys that this shard reads often, and answers reads from the partitions' hot tables.

use super::execute::{self, RequestOrigin};
use super::steps::{Heat, StepExtras};
use crate::base::operation::{Item, Key, PAGE_BYTES};
use crate::partition::Partitions;
use crate::protocol::Request;
use crate::protocol::reply::{Rendered, ReplyBuffer};
use crate::shard::context::Context;
use crate::store::{HotCopy, HotTable};

const GAUGES: usize = 2048;
/// A gauge rises with each read of its key and falls with each read of another. It nominates its key at
/// the first of these, and goes back there from the second.
const LEVEL_HOT: u8 = 4;
const LEVEL_MAX: u8 = 19;
/// Once so many reads in a row have found no gauge hot, only about one in eight is gauged.
const COLD_READS_MAX: u32 = 4096;

#[derive(Clone, Copy, Default)]
struct Gauge {
    tag: u16,
    level: u8,
}

pub struct HotReads {
    gauges: Box<[Gauge; GAUGES]>,
    /// Those that have been gauged since one was hot, and those that are still to pass ungauged.
    cold_reads: u32,
    skipped_reads: u32,
    copy: HotCopy,
}

impl HotReads {
    pub fn new() -> Self {
        Self {
            gauges: Box::new([Gauge::default(); GAUGES]),
            cold_reads: 0,
            skipped_reads: 0,
            copy: HotCopy::default(),
        }
    }

    /// Notes a request that is going to run.
    #[inline(always)]
    pub fn classify(&mut self, table: &HotTable, hash: u64, is_read: bool) -> Heat {
        match (table.locate(hash).is_some(), is_read) {
            (true, true) => Heat::HotRead,
            (true, false) => Heat::HotWrite,
            (false, true) if self.skipped_reads > 0 => {
                self.skipped_reads -= 1;
                Heat::ColdRead
            }
            (false, true) => self.gauge(hash),
            (false, false) => Heat::Other,
        }
    }

    #[inline(always)]
    fn gauge(&mut self, hash: u64) -> Heat {
        self.cold_reads = self.cold_reads.wrapping_add(1);
        if self.cold_reads > COLD_READS_MAX {
            // Uneven gaps keep a periodic load from hiding its hot key.
            self.skipped_reads = self.cold_reads.wrapping_mul(0x9e37_79b9) >> 28;
        }
        let (gauge, tag) = (&mut self.gauges[hash as usize % GAUGES], (hash >> 16) as u16);
        if gauge.tag != tag {
            *gauge = if gauge.level > 1 {
                Gauge { level: gauge.level - 1, ..*gauge }
            } else {
                Gauge { tag, level: 1 }
            };
            return Heat::ColdRead;
        }
        gauge.level = if gauge.level == LEVEL_MAX { LEVEL_HOT } else { gauge.level + 1 };
        if gauge.level < LEVEL_HOT {
            return Heat::ColdRead;
        }
        (self.cold_reads, self.skipped_reads) = (0, 0);
        // The table may have the key by the time that a later read has its turn.
        if gauge.level == LEVEL_HOT { Heat::Nominee } else { Heat::HotRead }
    }

    /// Renders the reply to a read, if the table can answer it. The thread must be in no partition.
    ///
    /// Also returns the bytes that belong at `body_at`. There are some only if it `has_room_for_pages`.
    #[inline(never)]
    pub fn answer(
        &mut self,
        (partitions, partition, key): (&Partitions<impl Send>, usize, Key),
        (request, extras): (Request, Option<&StepExtras>),
        (origin, cx): (RequestOrigin, &mut Context),
        (room, has_room_for_pages): (&mut ReplyBuffer, bool),
    ) -> Option<(Rendered, &[u8])> {
        let options = match extras {
            Some(StepExtras::Options(options, _)) => *options,
            _ => request.expand(|options, _| *options),
        };
        let table = partitions.get(partition).hot_table().filter(|_| !options.dialect.shows_use())?;
        if !has_room_for_pages && table.may_have_pages(key.hash) {
            return None;
        }
        let second = cx.now.seconds;
        let item =
            table.read(key, partitions.pool().flushes.read(second).version(), second, &mut self.copy)?;
        let (pages, inline) = item.inline.split_at(item.inline.len() / PAGE_BYTES * PAGE_BYTES);
        if !pages.is_empty() && !has_room_for_pages {
            return None;
        }
        let rendered =
            execute::from_hot_table(Item { inline, ..item }, cx, (request.key, &options), origin, room);
        Some((rendered, if rendered.body_at.is_some() { pages } else { &[] }))
    }
}
