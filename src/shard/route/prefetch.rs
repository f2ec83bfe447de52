//! Loads the items of staged requests ahead, so that their trips to memory overlap.

use std::ops::Range;

use super::parked::Parked;
use super::steps::Steps;
use super::visitor::{Attempt, Visitor};
use crate::shard::context::Context;
use crate::store::Store;
use crate::sys::mapping::prefetch_for_write;

/// Requests whose trips to memory overlap. With many more, the processor drops prefetches.
pub const PREFETCH_GROUP: usize = 16;
/// Beyond this, the lines of a group would push each other out of the first-level cache.
const ITEM_BYTES_MAX: usize = 2560;
/// For how many groups after a large value bodies are loaded too.
const BODY_GROUPS: u8 = 4;

#[derive(Default)]
pub struct Prefetcher {
    body_groups: u8,
}

impl Prefetcher {
    #[inline]
    pub fn note_body(&mut self) {
        self.body_groups = BODY_GROUPS;
    }

    /// Starts loading the items of a group of steps, whose buckets have been loading since they were staged.
    /// `item_len` is a guess, since an item's header would have to be waited for.
    #[inline(always)]
    pub fn load(
        &mut self,
        (steps, group): (&Steps, Range<usize>),
        item_len: impl FnOnce() -> usize,
        parked: &Parked,
        visitor: &mut Visitor,
        cx: &mut Context,
    ) {
        // Leaving between groups is what bounds a stay in one partition.
        visitor.leave(cx);
        if group.len() == 1 {
            return;
        }
        let len = item_len().min(ITEM_BYTES_MAX);
        visit_each(steps, group.clone(), parked, visitor, cx, |store, hash| store.prefetch_item(hash, len));
        if self.body_groups > 0 {
            self.body_groups -= 1;
            load_bodies(steps, group, parked, visitor, cx);
        }
    }
}

#[inline(never)]
fn load_bodies(steps: &Steps, group: Range<usize>, parked: &Parked, visitor: &mut Visitor, cx: &mut Context) {
    visit_each(steps, group, parked, visitor, cx, Store::prefetch_body);
}

/// Takes each key's partition for a moment. One that is taken is passed over, and so is a hot key.
#[inline(always)]
fn visit_each(
    steps: &Steps,
    group: Range<usize>,
    parked: &Parked,
    visitor: &mut Visitor,
    cx: &mut Context,
    load: impl Fn(&Store, u64),
) {
    let (partitions, mut left) = (visitor.partitions(), 0u32);
    for (bit, target) in steps.targets(group.clone()).enumerate() {
        if !target.is_answer()
            && !target.heat.is_hot()
            && !parked.must_wait(target.partition.into(), visitor, true)
        {
            left |= 1 << bit;
            prefetch_for_write(std::ptr::from_ref(partitions.get(target.partition.into()).latch()).cast());
        }
    }
    let target_at = |bits: u32| steps.target(group.start + bits.trailing_zeros() as usize);
    while left != 0 {
        let partition = usize::from(target_at(left).partition);
        let has_entered = visitor.enter(partition, Attempt::Once, cx);
        // Among many partitions few keys share one, and looking for them costs more than entering again.
        let mut unseen = if partitions.count() < PREFETCH_GROUP { left } else { left & left.wrapping_neg() };
        while unseen != 0 {
            let (target, bit) = (target_at(unseen), unseen & unseen.wrapping_neg());
            if usize::from(target.partition) == partition {
                left ^= bit;
                if has_entered {
                    load(visitor.store(), target.hash);
                }
            }
            unseen ^= bit;
        }
    }
    visitor.leave(cx);
}
