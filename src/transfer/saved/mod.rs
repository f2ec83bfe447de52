//! A cache in a file. Every shard writes and loads its own items, side by side with the others.

mod blocks;
mod load;
mod recency;
mod save;

pub use blocks::Block;
pub use load::{Loading, ShardLoader};
pub use save::SavedDraft;
