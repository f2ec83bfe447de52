//! What the store knows of tenants: how much each holds and may hold, and which of its items are flushed.
//!
//! All tenants share the segments and the queues, so an idle one costs nothing, and the one eviction policy gives
//! memory to whichever items earn hits. Quotas only overrule it.

mod account;
mod hand;
mod ledger;
mod segments;

pub use account::{Account, ITEM_OVERHEAD_BYTES, LedgerEntry, reservable_bytes};
pub use hand::{Hand, HandStep};
pub use ledger::Ledger;
