//! The vocabulary that the other modules share. It imports none of them.

pub mod classes;
pub mod countdown;
pub mod counters;
pub mod curve;
pub mod flash;
pub mod following;
pub mod holdings;
pub mod keys;
pub mod operation;
pub mod prefix_set;
pub mod removals;
pub mod tenant;
pub mod topology;
