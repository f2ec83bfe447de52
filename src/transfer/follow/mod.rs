//! The follower's end of `--warm-from`. `docs/moving-a-cache.md` describes it.
//!
//! ```text
//! follower   connects for ever, and decides whether the copies can stay
//! feed       follows a shardcached
//! listing    follows a memcached
//! process    what the stats of an older source say
//! copier     stores what those bring, and keeps the time until which it may be served
//! service    which of the two servers the clients use
//! ```

mod copier;
mod feed;
mod follower;
mod listing;
mod process;
mod service;

pub use follower::Follower;
