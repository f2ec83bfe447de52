//! `--handover`: one server passes its connections and its items to the next.

mod detached;
mod giving;
mod taking;

pub use detached::{Detached, DetachedBytes, DetachedSocket, InheritedState};
pub use giving::{GIVING_TIMEOUT_MICROS, Outgoing, give};
pub use taking::{Taker, Wanted};
