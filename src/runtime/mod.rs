//! All that touches the system: threads, sockets, TLS, signals and files.
//!
//! ```text
//! server      the main thread: start, wait for a signal, stop
//! startup/    limits, sockets and the user, before any other thread exists
//! threads/    a thread for each shard, which runs a worker
//! worker/     the event loop between one shard and its sockets
//! monitor/    the thread behind --metrics
//! flash/      the flash files, and the threads that write and read them
//! snapshot/   saving and loading the cache
//! handover/   passing the sockets and the cache to the next process, over a `channel`
//! peer_fill   the thread behind --warm-from
//! importer    the way of items from another server to the shards
//! secrets     passwords and certificates, and reloading them
//! notify      what systemd is told
//! tls/        certificates and sessions
//! clock, host the time, and the answers to what shards ask of the system
//! ```

mod channel;
mod clock;
mod flash;
mod followed_files;
mod handover;
mod host;
mod importer;
mod monitor;
mod notify;
mod peer_fill;
mod secrets;
mod server;
mod snapshot;
mod startup;
mod threads;
mod tls;
mod worker;

pub use server::run;
