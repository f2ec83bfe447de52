//! `stats prefixes`: which key prefixes take the memory, the requests and the evictions.

mod grouping;
mod samples;
mod tally;

pub use grouping::Grouping;
pub use samples::{Samples, SamplingPace};
pub use tally::Usage;
