//! What the shards count, and the views of it: stats, key dumps and metrics.

pub mod dump;
pub mod hot_keys;
pub mod latency;
pub mod metrics;
pub mod prefixes;
pub mod report;
mod settings;
pub mod stats;

use log::LevelFilter;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode};

/// A key as one printable word, escaped as in a URI and as memcached's `metadump` does.
pub fn escape(key: &[u8]) -> PercentEncode<'_> {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    percent_encoding::percent_encode(key, ESCAPED)
}

pub fn log_level(verbosity: u8) -> LevelFilter {
    match verbosity {
        0 => LevelFilter::Info,
        1 => LevelFilter::Debug,
        _ => LevelFilter::Trace,
    }
}
