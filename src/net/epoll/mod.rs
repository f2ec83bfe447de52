//! The epoll driver, for hosts that forbid io_uring.

mod stream;
mod streams;

pub use streams::PolledStreams;
