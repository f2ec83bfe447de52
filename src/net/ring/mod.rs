//! The io_uring driver.

mod streams;
mod tls;

pub use streams::RingStreams;
