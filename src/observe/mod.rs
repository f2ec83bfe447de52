//! What the shards count, and the views of it: stats, key dumps, metrics and `watch`.

pub mod audit;
pub mod clients;
pub mod detail;
pub mod dump;
mod escape;
pub mod hot_keys;
pub mod latency;
mod logging;
pub mod metrics;
pub mod observer;
pub mod peer;
pub mod report;
pub mod stats;
pub mod tenant_counts;
pub mod usage;
pub mod watch;

pub use escape::escape;
pub use logging::log_level;
