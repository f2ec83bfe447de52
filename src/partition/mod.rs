//! A partition: a store behind its latch, with its channel and its table of hot items.
//!
//! Any shard may enter it, one at a time, and nobody waits for it without a bound. A thread that cannot
//! get in posts its work to the channel, where a holder of the latch finds it.

mod all;
mod one;
mod stay;

pub use all::Partitions;
pub use one::Partition;
pub use stay::{Held, Stay};
