//! `--handover`: the sockets, the processes and the threads that drive `transfer::handover`.

mod giving;
mod listener;
mod program;
mod taking;

pub use giving::give;
pub use listener::{HandoverEvent, HandoverListener};
pub use program::Program;
pub use taking::{ItemReceiver, Takeover};
