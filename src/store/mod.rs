//! One partition of the cache, and the pool that all partitions share.
//!
//! It knows no protocol and does no I/O: it applies an operation at a time that it is given. One
//! thread uses it at a time, though not always the same one. Requests call [`Store`] itself,
//! and each other caller has a view of its own in `views/`.

mod access;
mod cas;
mod chores;
mod commands;
mod compression;
pub mod flash;
mod flash_read;
mod forms;
mod hot;
mod housekeeping;
mod index;
mod item_counts;
mod items;
mod journal;
mod log;
mod memory;
mod mrc;
mod policy;
mod recent_reads;
mod sampler;
mod scan;
mod state;
mod survey;
mod tenant_sampler;
mod tenants;
mod tracking;
mod views;

pub use chores::Chores;
pub use commands::Applied;
pub use compression::{CompressedValue, Compressor, Dictionaries, Expander, is_needed as needs_compression};
pub use flash_read::{Read, ReadFailure};
pub use hot::{HotCopy, HotTable};
pub use housekeeping::WorkLeft;
pub use index::IndexHint;
pub use journal::Lease;
pub use log::record::HEADER_BYTES;
pub use memory::body::Body;
pub use memory::hasher::{KeyHasher, TenantSeed};
pub use memory::page_cache::PageCache;
pub use memory::pool::Pool;
pub use memory::tenants::Tenants;
pub use memory::transit::{Permit, Transit};
pub use scan::{Verdict, Walk};
pub use state::{Rules, Store};
pub use survey::Survey;
pub use tenant_sampler::TenantSampler;
pub use tracking::CopyState;
pub use views::{Effort, NoRoom, Obstacle, Portable};

/// A partition needs a table and a few segments whatever it holds, so the limit is at least this each.
pub const PARTITION_BYTES_MIN: usize = 256 << 10;
