//! The thread of each shard: starting it, pinning it, and giving it an executor.

mod executor;
mod group;
mod shard_thread;

pub use group::ShardThreads;
pub use shard_thread::Restart;
