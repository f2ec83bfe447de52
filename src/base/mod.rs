//! The vocabulary that the other modules share. It imports none of them.

pub mod classes;
pub mod countdown;
pub mod counters;
pub mod curve;
pub mod flash;
pub mod holdings;
pub mod keys;
pub mod opening;
pub mod operation;
pub mod prefix_set;
pub mod removals;
