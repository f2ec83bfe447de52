//! Takes each request to the partition that has its key, in the order that its connection sent them.

mod awaited;
mod copies;
mod execute;
mod housekeeping;
mod parked;
mod partitions;
mod round;
mod router;
mod steps;
mod visitor;

pub use housekeeping::Housekeeping;
pub use partitions::Partitions;
pub use round::Round;
pub use router::{Router, Staged};
pub use visitor::Attempt;
