//! Finds the memory limit of this process's control group, in version 1 or 2.

use std::fs;
use std::path::Path;

/// Version 1 writes "no limit" as a number close to `i64::MAX`.
const UNLIMITED_FROM_BYTES: usize = 1 << 60;

pub fn memory_limit_bytes() -> Option<usize> {
    tightest_limit(|path| fs::read_to_string(path).ok())
}

/// The lowest limit on the way from our group up to the top of what is mounted.
fn tightest_limit(read: impl Fn(&Path) -> Option<String>) -> Option<usize> {
    let groups = read(Path::new("/proc/self/cgroup"))?;
    let mounts = read(Path::new("/proc/self/mountinfo"))?;
    let limit_under = |mount: &str| {
        let (place, filesystem) = mount.split_once(" - ")?;
        let mut place = place.split(' ').skip(3);
        let (root, mount_point) = (place.next()?, Path::new(place.next()?));
        let (controller, file) = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => ("", "memory.max"),
            ["cgroup", _, options] if lists(options, "memory") => ("memory", "memory.limit_in_bytes"),
            _ => return None,
        };
        let group = groups.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            lists(controllers, controller).then_some(Path::new(group))
        })?;
        let levels = group.strip_prefix(root).ok()?.ancestors();
        levels.filter_map(|level| read(&mount_point.join(level).join(file))?.trim().parse().ok()).min()
    };
    mounts.lines().filter_map(limit_under).min().filter(|&bytes| bytes < UNLIMITED_FROM_BYTES)
}

fn lists(list: &str, name: &str) -> bool {
    list.split(',').any(|entry| entry == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_is_found_in_every_layout() {
        let v2 = "30 24 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";
        let v1 = "39 36 0:35 / /cg/cpu rw - cgroup cgroup rw,cpu\n\
                  40 36 0:36 / /cg/memory rw - cgroup cgroup rw,memory\n\
                  46 36 0:42 / /cg/unified rw - cgroup2 cgroup2 rw";
        let v1_container = "40 36 0:36 /docker/abc /cg/memory ro - cgroup cgroup rw,memory";
        let v1_top = "/cg/memory/memory.limit_in_bytes";
        let cases = [
            ("v2 container", "0::/", v2, vec![("/cg/memory.max", "500\n")], Some(500)),
            ("v2 unlimited", "0::/a", v2, vec![("/cg/a/memory.max", "max\n")], None),
            (
                "v2 parent",
                "0::/a/b",
                v2,
                vec![("/cg/a/b/memory.max", "900"), ("/cg/a/memory.max", "7")],
                Some(7),
            ),
            (
                "v1",
                "5:cpu:/x\n4:memory:/a\n0::/",
                v1,
                vec![("/cg/memory/a/memory.limit_in_bytes", "8")],
                Some(8),
            ),
            ("v1 unlimited", "4:memory:/\n0::/", v1, vec![(v1_top, "9223372036854771712\n")], None),
            ("v1 container", "4:memory:/docker/abc", v1_container, vec![(v1_top, "600\n")], Some(600)),
            ("nothing mounted", "0::/", "", vec![], None),
        ];
        for (name, groups, mounts, mut files, expected) in cases {
            files.extend([("/proc/self/cgroup", groups), ("/proc/self/mountinfo", mounts)]);
            let read = |path: &Path| Some(files.iter().find(|file| Path::new(file.0) == path)?.1.to_owned());
            assert_eq!(tightest_limit(read), expected, "{name}");
        }
    }
}
