//! Everything between the command line and the first thread.

mod cgroup;
mod daemon;
mod limits;
mod pid_file;
mod secrets;
mod sequence;
mod shards;
mod sockets;
mod user;

pub use sequence::prepare;
pub use sockets::Listener;
