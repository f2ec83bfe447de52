//! `stats prefixes`: which key prefixes take the memory, the reads and the evictions.

mod grouping;
mod samples;
mod tally;

pub use grouping::Grouping;
pub use samples::Samples;
pub use tally::Usage;
