//! `-e`: the files and the threads that drive `transfer::saved`.

mod files;
mod load;
mod progress;
mod save;

pub use files::MemoryFile;
pub use load::Load;
pub use save::Save;
