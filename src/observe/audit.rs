//! Logs which client ran a command that affects all clients, at a limited rate.

use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::peer::Peer;

/// For each action, so that a flood of one hides no other.
const LINES_PER_PERIOD: u64 = 10;
const PERIOD_SECONDS: u32 = 10;

#[derive(Clone, Copy)]
pub enum AuditedAction {
    Flush,
    DeletePrefix,
    MemoryLimit,
    RefreshCertificates,
    CloseClient,
    Shutdown,
    FailedLogin,
    Replicate,
    StopFill,
}

const NAMES: [&str; 9] = [
    "flush_all",
    "delete_prefix",
    "cache_memlimit",
    "refresh_certs",
    "close_client",
    "shutdown",
    "failed login",
    "replicate",
    "warm_stop",
];

/// How often each action has happened in this period.
#[derive(Default)]
pub struct Audit([AtomicU64; NAMES.len()]);

impl Audit {
    /// Any bytes of users in `outcome` must be escaped.
    pub fn log(&self, action: AuditedAction, peer: &Peer, outcome: impl Display) {
        if self.0[action as usize].fetch_add(1, Relaxed) < LINES_PER_PERIOD {
            log::info!("{} by {peer}: {outcome}", NAMES[action as usize]);
        }
    }

    /// One shard calls it whenever its clock has gone from one second to another.
    pub fn age(&self, last_second: u32, second: u32) {
        if last_second / PERIOD_SECONDS != second / PERIOD_SECONDS {
            for (name, count) in NAMES.iter().zip(&self.0) {
                if let left_out @ 1.. = count.swap(0, Relaxed).saturating_sub(LINES_PER_PERIOD) {
                    log::info!("{name}: {left_out} more in the last {PERIOD_SECONDS} s were not logged");
                }
            }
        }
    }
}
