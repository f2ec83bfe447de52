//! How a cache leaves one process and enters another: as a file, to a successor, or to a follower.
//!
//! ```text
//! formats/    the bytes. `item::write` writes every record.
//! saved/      saving and loading
//! handover/   both ends of a handover
//! frozen      what those two pass on beside the items
//! feed/       the source's end of following
//! follow/     the follower's end
//! sink        gathers the items that arrive, for the `intake` of each partition
//! warming     where it all stands, for the shards and the stats
//! link        what a driver supplies
//! ```
//!
//! Nothing here touches a socket, a file or a clock. Each end that waits is an `async fn`, and so a state
//! machine, which gets its bytes and the time from the traits in [`link`]. A thread of the server answers
//! those by blocking, and the simulation by leaving the machine pending.

pub mod feed;
pub mod follow;
pub mod formats;
mod frozen;
pub mod handover;
pub mod intake;
pub mod key_map;
pub mod link;
pub mod saved;
pub mod sink;
pub mod warming;
