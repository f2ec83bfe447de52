//! Reads from sysfs which CPUs share a cache or a NUMA node.

use std::fs;

use crate::base::topology::CpuGroups;
use crate::config::cpu_list;

/// By CPU. Each group is read once. Where sysfs says nothing, all CPUs are in one.
pub fn groups() -> Vec<CpuGroups> {
    groups_in(|path| fs::read_to_string(format!("/sys/devices/system/{path}")).ok())
}

fn groups_in(read: impl Fn(&str) -> Option<String>) -> Vec<CpuGroups> {
    let list = |path: &str| read(path).and_then(|text| cpu_list(text.trim()).ok()).unwrap_or_default();
    let online = list("cpu/online");
    let (mut cpus, mut seen) = (Vec::new(), Vec::new());
    cpus.resize(online.last().map_or(0, |last| last + 1), CpuGroups { cache: 0, node: 0 });
    for node in list("node/has_cpu") {
        let members = list(&format!("node/node{node}/cpulist"));
        for &cpu in members.iter().filter(|cpu| online.contains(cpu)) {
            cpus[cpu] = CpuGroups { cache: members[0], node: members[0] };
        }
    }
    for &cpu in &online {
        if !seen.contains(&cpu) {
            let members = list(&format!("cpu/cpu{cpu}/cache/index3/shared_cpu_list"));
            members.iter().filter(|cpu| online.contains(cpu)).for_each(|&cpu| cpus[cpu].cache = members[0]);
            seen.extend(members);
        }
    }
    cpus
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_are_grouped_by_their_last_cache_and_their_node() {
        let files = [
            ("cpu/online", "0-5\n"),
            ("node/has_cpu", "0,2\n"),
            ("node/node0/cpulist", "0-1,4-5\n"),
            ("node/node2/cpulist", "2-3,6\n"),
            ("cpu/cpu0/cache/index3/shared_cpu_list", "0,4\n"),
            ("cpu/cpu1/cache/index3/shared_cpu_list", "1,5\n"),
        ];
        let groups = groups_in(|path| Some(files.iter().find(|file| file.0 == path)?.1.into()));
        let expected = [(0, 0), (1, 0), (2, 2), (2, 2), (0, 0), (1, 0)];
        assert_eq!(groups, expected.map(|(cache, node)| CpuGroups { cache, node }));
        assert_eq!(groups_in(|_| None), []);
    }
}
