//! Everything between the command line and the first thread.

mod cgroup;
mod check;
mod daemon;
mod limits;
mod sequence;
mod shards;
mod sockets;
mod status_files;
mod user;

pub use check::check;
pub use sequence::prepare;
pub use sockets::Listener;
