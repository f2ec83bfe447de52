//! Which CPUs share a cache or a NUMA node, and which of them each shard has.

/// A group is named by its first CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuGroups {
    pub cache: usize,
    pub node: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    SameCpu,
    SameCache,
    SameNode,
    Remote,
}

#[derive(Clone, Debug, Default)]
pub struct Topology {
    /// By CPU.
    pub cpus: Vec<CpuGroups>,
    /// By shard, or empty if the shards are not pinned.
    pub shard_cpus: Vec<usize>,
}

impl Topology {
    /// What is not known is remote.
    pub fn distance(&self, shard: usize, cpu: usize) -> Distance {
        let own = self.shard_cpus.get(shard);
        match own.and_then(|&own| self.cpus.get(own)).zip(self.cpus.get(cpu)) {
            _ if own == Some(&cpu) => Distance::SameCpu,
            Some((ours, theirs)) if ours == theirs => Distance::SameCache,
            Some((ours, theirs)) if ours.node == theirs.node => Distance::SameNode,
            _ => Distance::Remote,
        }
    }
}
