//! Carries the cache over a restart, in the file that `-e` names. `docs/restart.md` describes it.

mod blocks;
mod files;
mod format;
mod load;
mod progress;
mod recency;
mod save;

pub use files::MemoryFile;
pub use load::Load;
pub use save::Save;
