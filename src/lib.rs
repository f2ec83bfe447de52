//! A memcached replacement for Linux hosts with many cores.
//!
//! The product is the `shardcached` binary. This library exists for its tests and benchmarks, and
//! has no public interface.
//!
//! ```text
//! runtime    the process: start-up, threads and signals
//! net        listeners, and the two drivers between a shard and its sockets
//! disk       the flash files and the saved cache
//! host       the clock, secrets from files, and the service manager
//! tls        certificates and sessions
//! shard      connections, and the route of their requests to the partitions
//! observe    stats and metrics
//! protocol   bytes <-> requests and replies
//! transfer   a cache on its way to a file, a successor or a follower, and back
//! partition  a store behind its latch, with its channel and its hot table
//! store      the items of one partition, and the pool that all share
//! config     the command line
//! access     accounts
//! sys, base  wrappers over the kernel and atomics, and the shared vocabulary
//! ```
//!
//! Each imports only from those below it. `docs/architecture.md` gives the design and its reasons.

#[doc(hidden)]
pub mod access;
#[doc(hidden)]
pub mod base;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod observe;
#[doc(hidden)]
pub mod partition;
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
#[doc(hidden)]
pub mod transfer;

mod disk;
mod host;
mod net;
mod tls;

/// The lock-free modules take their atomics from here, so that the loom tests can supply others.
mod sync {
    pub use std::sync::atomic;
}
