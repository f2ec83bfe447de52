//! `--handover`: one server passes its sockets and its items to the next. `docs/handover.md` describes it.

mod giving;
mod listener;
mod program;
mod taking;

pub use giving::give;
pub use listener::{Event, HandoverListener};
pub use program::Program;
pub use taking::{ItemReceiver, Takeover};
