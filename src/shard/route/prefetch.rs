//! Loads the items of staged requests ahead, so that their trips to memory overlap.

use std::ops::Range;

use super::parked::Parked;
use super::steps::Steps;
use super::visitor::{Attempt, Visitor};
use crate::shard::context::Context;
use crate::sys::mapping::prefetch_for_write;

/// Requests whose trips to memory overlap. With many more, the processor drops prefetches.
pub const PREFETCH_GROUP: usize = 16;

/// Starts loading the items of a group of steps, whose buckets have been loading since they were staged.
/// Reading a bucket takes its partition for a moment; one that is taken is passed over.
#[inline(always)]
pub fn prefetch_items(
    steps: &Steps,
    group: Range<usize>,
    parked: &Parked,
    visitor: &mut Visitor,
    cx: &mut Context,
) {
    // Leaving between groups is what bounds a stay in one partition.
    visitor.leave(cx);
    if group.len() == 1 {
        return;
    }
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
                    visitor.store().prefetch_item(target.hash);
                }
            }
            unseen ^= bit;
        }
    }
    visitor.leave(cx);
}
