//! A partition's hottest items, in a table that any shard reads without taking the latch.
//!
//! The table is written through: a change to an item reaches its slot before the request goes on, and
//! that store is the moment at which the change takes effect. An item that is in the table has
//! `PUBLISHED` in its header, so changes to the others never look here.

mod admission;
mod table;

pub use admission::Admission;
pub use table::{HotCopy, HotTable, SLOTS};
