//! `-e`: the files and the threads that drive `transfer::saved`.

mod files;
mod load;
mod save;
mod threads;

pub use files::MemoryFile;
pub use load::SavedCache;
pub use save::save;
