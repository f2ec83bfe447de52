//! The commands that concern the whole server: stats, flushes, dumps and `delete_prefix`.

mod admin;
mod broadcasts;
mod dumps;
mod purges;
mod report;
mod rights;
mod surveys;
mod tasks;

pub use admin::administer;
pub use broadcasts::Broadcasts;
pub use report::{Inventory, report};
pub use tasks::Tasks;
