//! Takes each request to the partition that has its key, in the order that its connection sent them.

mod awaited;
mod execute;
mod hot_reads;
mod housekeeping;
mod parked;
mod prefetch;
mod round;
mod router;
mod steps;
mod visitor;

pub use housekeeping::{Housekeeping, OwnPartition, SLICES_PER_TURN};
pub use round::{Round, RoundBatch, RoutedPartitions};
pub use router::{Router, Staged};
pub use visitor::Attempt;
