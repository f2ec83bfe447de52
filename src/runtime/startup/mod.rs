//! Everything between the command line and the first thread.

mod cgroup;
mod check;
mod daemon;
mod limits;
mod predecessor;
mod sequence;
mod shards;
mod sockets;
mod status_files;
mod user;

pub use check::check;
pub use predecessor::Predecessor;
pub use sequence::{Prepared, prepare};
pub use sockets::bind_added;
pub use status_files::PidFile;
