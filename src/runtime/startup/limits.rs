//! Resource limits, raised while the process may still be root, and `-k`.

use std::hint::black_box;

use nix::sys::mman::{MlockAllFlags, mlockall, munlockall};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use crate::config::{Config, Failure};

/// Rings, event descriptors, the scheduler's counts and the executor's own.
const FILES_PER_SHARD: u64 = 12;
/// Standard streams, listeners, the metrics endpoint, and clients that are being turned away.
const FILES_SPARE: u64 = 64;

pub fn raise(config: &Config, shards: usize) -> Result<(), Failure> {
    let connections = u64::from(config.connections_max);
    let wanted = connections + FILES_PER_SHARD * shards as u64 + FILES_SPARE;
    let files = raise_towards(Resource::RLIMIT_NOFILE, wanted)?;
    if files < connections {
        return Err(Failure::system(format!(
            "-c {connections} is above the limit of {files} open files: lower -c, or raise `ulimit -n`"
        )));
    }
    if files < wanted {
        log::warn!(
            "only {files} files may be open, and -c {connections} with {shards} shards can take {wanted}"
        );
    }
    raise_towards(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY)?;
    if config.core_dumps && raise_towards(Resource::RLIMIT_CORE, RLIM_INFINITY)? == 0 {
        return Err(Failure::system("-r cannot enable core files: their hard limit is 0"));
    }
    Ok(())
}

/// Lifts the soft limit to the hard one, and both to `wanted` if that is higher and allowed.
fn raise_towards(resource: Resource, wanted: u64) -> Result<u64, Failure> {
    let (soft, hard) =
        getrlimit(resource).map_err(|error| Failure::system(format!("cannot read {resource:?}: {error}")))?;
    let granted =
        [wanted.max(hard), hard].into_iter().find(|&limit| setrlimit(resource, limit, limit).is_ok());
    Ok(granted.unwrap_or(soft))
}

/// Locks pages as they are first touched, so that memory is still taken on demand.
pub fn lock_memory() {
    let flags = MlockAllFlags::MCL_CURRENT
        | MlockAllFlags::MCL_FUTURE
        | MlockAllFlags::from_bits_retain(libc::MCL_ONFAULT);
    if mlockall(flags).is_ok() && !lock_limit_binds() {
        return;
    }
    // Reserved address space counts as locked, so under any limit allocations would fail later on.
    let _ = munlockall();
    log::warn!("-k has no effect: it needs `ulimit -l unlimited` or CAP_IPC_LOCK");
}

/// Asks for more than the limit, which shows whether a capability exempts the process from it.
fn lock_limit_binds() -> bool {
    match getrlimit(Resource::RLIMIT_MEMLOCK) {
        Ok((RLIM_INFINITY, _)) => false,
        Ok((limit_bytes, _)) => {
            let mut untouched = Vec::<u8>::new();
            let refused =
                untouched.try_reserve_exact((limit_bytes as usize).saturating_add(1 << 20)).is_err();
            black_box(untouched);
            refused
        }
        Err(_) => true,
    }
}
