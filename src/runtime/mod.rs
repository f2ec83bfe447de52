//! The process: its start, its threads and its signals.
//!
//! ```text
//! server     the main thread: start, wait for a signal, stop
//! startup/   limits, sockets and the user, before any other thread exists
//! threads/   a thread for each shard, which runs a worker
//! monitor/   the thread behind --metrics
//! handover/  passing the sockets and the cache to the next process, over a `channel`
//! peer_fill  the connections of --warm-from
//! importer   the way of items from another server to the shards
//! added_listeners  the addresses that a reload gives to tenants
//! ```

mod added_listeners;
mod channel;
mod handover;
mod importer;
mod monitor;
mod peer_fill;
mod ready_thread;
mod server;
mod startup;
mod threads;

pub use server::run;
