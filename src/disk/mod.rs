//! The files that hold items, and the threads that read and write them.

pub mod flash;
pub mod saved;
