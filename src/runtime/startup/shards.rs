//! How many shards to run, and on which CPUs.

use std::thread;

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

use super::cgroup;
use crate::config::{Config, Failure, Pinning, SHARDS_MAX};

/// The least of `-m` that makes a shard worth having.
const CACHE_BYTES_PER_SHARD_MIN: usize = 4 << 20;
/// What a shard uses beside `-m`: buffers, rings and its stack.
const SHARD_OVERHEAD_BYTES: usize = 2 << 20;
/// What the process uses beside `-m` and its shards, in a fixed part and a share of `-m`.
const PROCESS_OVERHEAD_BYTES: usize = 8 << 20;
const PROCESS_OVERHEAD_PERCENT: usize = 2;

pub struct HostLimits {
    /// The affinity mask, or under `--cpus` all that the cpuset has.
    pub cpus: Vec<usize>,
    /// How many of them the cgroup's quota can keep busy.
    pub parallelism: usize,
    pub memory_limit_bytes: Option<usize>,
}

impl HostLimits {
    /// `isolcpus=` and systemd's `CPUAffinity=` reserve CPUs by leaving them out of the inherited mask, and
    /// those are the ones that `--cpus` is for.
    pub fn detect(config: &Config) -> Result<Self, Failure> {
        const THIS_THREAD: Pid = Pid::from_raw(0);
        let mut all = CpuSet::new();
        (0..CpuSet::count()).for_each(|cpu| all.set(cpu).expect("it is below the count"));
        // The kernel narrows the mask to the cpuset.
        if matches!(config.pinning, Pinning::Cpus(_))
            && let Ok(inherited) = sched_getaffinity(THIS_THREAD)
            && sched_setaffinity(THIS_THREAD, &all).is_ok()
        {
            let limits = Self::within_mask();
            sched_setaffinity(THIS_THREAD, &inherited)
                .map_err(|error| Failure::system(format!("cannot restore the affinity mask: {error}")))?;
            return limits;
        }
        Self::within_mask()
    }

    fn within_mask() -> Result<Self, Failure> {
        let cores = core_affinity::get_core_ids().unwrap_or_default();
        let parallelism = thread::available_parallelism()
            .map_err(|error| Failure::system(format!("cannot count the usable CPUs: {error}")))?;
        Ok(Self {
            cpus: cores.iter().map(|core| core.id).collect(),
            parallelism: parallelism.get(),
            memory_limit_bytes: cgroup::memory_limit_bytes(),
        })
    }
}

/// One entry for each shard: the CPU to pin it to.
pub fn plan(config: &Config, host: &HostLimits) -> Result<Vec<Option<usize>>, Failure> {
    let count = |cpus: usize| config.shards.unwrap_or_else(|| cpus.min(affordable(config, host)).max(1));
    if let Pinning::Cpus(cpus) = &config.pinning {
        if let Some(cpu) = cpus.iter().find(|cpu| !host.cpus.contains(cpu)) {
            return Err(Failure::usage(format!(
                "--cpus names CPU {cpu}, but the cpuset of this process has only {:?}",
                host.cpus
            )));
        }
        return Ok(cpus
            .iter()
            .copied()
            .map(Some)
            .cycle()
            .take(count(cpus.len().min(host.parallelism)))
            .collect());
    }
    let count = count(host.parallelism);
    // With any other count, pinning would crowd some CPUs, or the same few in every container of a host.
    if config.pinning == Pinning::Auto && count == host.cpus.len() {
        Ok(host.cpus.iter().copied().map(Some).collect())
    } else {
        Ok(vec![None; count])
    }
}

/// The most shards that memory allows.
fn affordable(config: &Config, host: &HostLimits) -> usize {
    let cache_bytes = config.memory_bytes;
    let taken_bytes = cache_bytes + PROCESS_OVERHEAD_BYTES + cache_bytes * PROCESS_OVERHEAD_PERCENT / 100;
    let spare_bytes = host.memory_limit_bytes.unwrap_or(usize::MAX).saturating_sub(taken_bytes);
    (cache_bytes / CACHE_BYTES_PER_SHARD_MIN).min(spare_bytes / SHARD_OVERHEAD_BYTES).min(SHARDS_MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config;

    fn planned(flags: &str, host: &HostLimits) -> Result<Vec<Option<usize>>, Failure> {
        plan(&config::parse(format!("shardcached {flags}").split_whitespace().map(Into::into))?, host)
    }

    #[test]
    fn the_count_fits_cpus_quota_and_memory() {
        // Flags, CPUs, quota, memory limit in MiB; then shards, and whether they are pinned.
        let cases = [
            ("", 8, 8, None, 8, true),
            ("", 64, 64, None, 16, false),
            ("-m 256", 64, 64, None, 64, true),
            ("-m 2", 8, 8, None, 1, false),
            ("-m 1024", 64, 4, None, 4, false),
            ("-m 256", 64, 64, Some(307), 18, false),
            ("-m 8192", 64, 64, Some(9830), 64, true),
            ("-m 1024", 8, 8, Some(512), 1, false),
            ("-m 8 -t 7", 2, 2, Some(8), 7, false),
            ("-t 2", 2, 1, None, 2, true),
            ("--no-pin", 8, 8, None, 8, false),
            ("--cpus 0-5", 8, 2, None, 2, true),
        ];
        for (flags, cpus, parallelism, limit, count, pinned) in cases {
            let memory_limit_bytes = limit.map(|mebibytes: usize| mebibytes << 20);
            let host = HostLimits { cpus: (0..cpus).collect(), parallelism, memory_limit_bytes };
            let expected: Vec<_> = (0..count).map(|cpu| pinned.then_some(cpu)).collect();
            assert_eq!(planned(flags, &host).unwrap(), expected, "{flags:?} on {cpus} CPUs");
        }
    }

    #[test]
    fn shards_are_pinned_only_to_allowed_cpus() {
        let host = HostLimits { cpus: vec![2, 3, 6], parallelism: 3, memory_limit_bytes: None };
        let cases =
            [("", vec![2, 3, 6]), ("--cpus 6,2", vec![6, 2]), ("--cpus 2-3 -t 5", vec![2, 3, 2, 3, 2])];
        for (flags, cpus) in cases {
            assert_eq!(planned(flags, &host).unwrap(), cpus.into_iter().map(Some).collect::<Vec<_>>());
        }
        assert!(planned("--cpus 2-4", &host).unwrap_err().message.contains("CPU 4"));
    }
}
