//! A memcached replacement for Linux hosts with many cores.
//!
//! The product is the `shardcached` binary. This library exists for its tests and benchmarks, and
//! has no public interface.
//!
//! ```text
//! runtime  ->  shard  ->  protocol     bytes <-> requests and replies
//! sockets,     rounds,    store        one partition, and the pool that all share
//! threads,     routing,   observe      counters, stats and metrics
//! signals      order      operation    what protocol and store say to each other
//! ```
//!
//! `docs/architecture.md` gives the design and its reasons.

#[doc(hidden)]
pub mod base;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod observe;
#[doc(hidden)]
pub mod protocol;
#[doc(hidden)]
pub mod runtime;
#[doc(hidden)]
pub mod shard;
#[doc(hidden)]
pub mod store;
#[doc(hidden)]
pub mod sys;

/// The lock-free modules take their atomics from here, so that the loom tests can supply others.
mod sync {
    pub use std::sync::atomic;
}
