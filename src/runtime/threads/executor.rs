//! The glommio executor of a shard. Nothing else in the crate names glommio.
//!
//! The shard is the executor's only task, and sleeps in its own ring: glommio's sockets cannot use
//! provided or registered buffers, and parking in glommio on our ring is slow to wake. So nothing
//! may use glommio's timers, channels or blocking pool while the shard is serving.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// glommio's minimums. Its own rings stay idle.
const IO_MEMORY_BYTES: usize = 64 << 10;
const RING_DEPTH: usize = 8;
const MEMLOCK_BYTES_MIN: u64 = 512 << 10;
/// Less than the three registrations of `IO_MEMORY_BYTES` that an executor attempts.
const MEMLOCK_STEP_BYTES: u64 = 128 << 10;
/// Never, in effect. If that timer fires before the task has begun, glommio parks without running it, so a
/// thread that is descheduled at the wrong moment would never serve.
const PREEMPT_AFTER: Duration = Duration::from_secs(u32::MAX as u64);

pub struct Executor(LocalExecutor);

impl Executor {
    /// One thread at a time may call this, since it changes a limit of the process.
    ///
    /// Rings count against the user's memlock limit, and so do buffers that glommio registers if it
    /// can and that we never use. At the usual 8 MiB those would leave no room beyond 30 shards. So
    /// the limit is raised in small steps, to the first at which the rings fit and the buffers do not.
    pub fn new() -> io::Result<Self> {
        static ALLOWED: AtomicU64 = AtomicU64::new(MEMLOCK_BYTES_MIN);
        let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
        let is_scarce = soft <= 64 << 20;
        let made = loop {
            let allowed = if is_scarce { ALLOWED.load(Relaxed).min(soft) } else { soft };
            setrlimit(Resource::RLIMIT_MEMLOCK, allowed, hard)?;
            // It keeps the thread's own pinning. `Fixed` would read the topology of every CPU, for each shard.
            let builder = LocalExecutorBuilder::new(Placement::Unbound).preempt_timer(PREEMPT_AFTER);
            match builder.io_memory(IO_MEMORY_BYTES).ring_depth(RING_DEPTH).make() {
                Err(_) if allowed < soft => ALLOWED.store(allowed + MEMLOCK_STEP_BYTES, Relaxed),
                made => break made,
            }
        };
        setrlimit(Resource::RLIMIT_MEMLOCK, soft, hard)?;
        made.map(Self).map_err(|error| io::Error::other(format!("no executor: {error}")))
    }

    pub fn run<T>(&self, task: impl FnOnce() -> T) -> T {
        self.0.run(async { task() })
    }
}
