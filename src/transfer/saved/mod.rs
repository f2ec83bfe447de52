//! A cache in a file. Each partition is written side by side with the others, and loaded so too.

mod block;
mod load;
mod recency;
mod save;

pub use load::{Loaded, load};
pub use save::save;
