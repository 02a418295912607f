//! How much memory the machine and its limits let this process have.

use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs};

/// Names the folder to read in place of `/sys`.
const SYSFS_VARIABLE: &str = "FENCEWORK_SYSFS";

/// The folder in which Linux describes the machine.
pub(crate) fn sysfs() -> PathBuf {
    env::var_os(SYSFS_VARIABLE).map_or("/sys".into(), PathBuf::from)
}

/// The machine's memory, whatever limits the process has.
pub fn physical_bytes() -> u64 {
    // SAFETY: `sysconf` has no preconditions.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    // SAFETY: as above.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) };
    pages as u64 * page_bytes as u64
}

/// The machine's memory, or the limit of the process's cgroup if that is lower.
pub(super) fn memory_bytes() -> u64 {
    let physical = physical_bytes();
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limit = cgroup_limit(&sysfs().join("fs/cgroup"), &memberships);
    limit.map_or(physical, |limit| limit.min(physical))
}

/// The lowest limit on the groups that `memberships` names, and on those above them. A container
/// may see its own group at `root`, so that one counts whatever the names are.
fn cgroup_limit(root: &Path, memberships: &str) -> Option<u64> {
    let mut limits = Vec::new();
    for group in group_of(memberships, "").ancestors() {
        // Above `memory.high` a process is not killed, but is slowed to a crawl.
        for file in ["memory.max", "memory.high"] {
            limits.extend(read_number(&root.join(group).join(file), ""));
        }
    }
    for group in group_of(memberships, "memory").ancestors() {
        let folder = root.join("memory").join(group);
        limits.extend(read_number(&folder.join("memory.limit_in_bytes"), ""));
        // This also covers the groups above a container's, which it cannot see.
        limits.extend(read_number(&folder.join("memory.stat"), "hierarchical_memory_limit"));
    }
    limits.into_iter().min()
}

/// The relative path of the process's group for a controller. Version 2 names no controller.
fn group_of<'a>(memberships: &'a str, controller: &str) -> &'a Path {
    let group = memberships.lines().find_map(|line| {
        let (_hierarchy, rest) = line.split_once(':')?;
        let (controllers, group) = rest.split_once(':')?;
        controllers.split(',').any(|name| name == controller).then_some(group)
    });
    let group = Path::new(group.unwrap_or_default().trim_start_matches('/'));
    let is_visible = group.components().all(|part| part != Component::ParentDir);
    if is_visible { group } else { Path::new("") }
}

/// The number on a line that starts with `key`. The word `max`, for no limit, gives `None`.
fn read_number(file: &Path, key: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
}

/// The most addresses that the process may have, as `ulimit -v` sets it.
pub fn address_limit() -> Option<u64> {
    soft_limit(libc::RLIMIT_AS as _)
}

/// The most writable memory that the process may have, as `ulimit -v` or `ulimit -d` sets it.
pub fn process_limit() -> Option<u64> {
    [address_limit(), soft_limit(libc::RLIMIT_DATA as _)].into_iter().flatten().min()
}

/// Whether the system may refuse ordinary memory. By default Linux grants it, and finds the pages
/// only when they are touched.
pub fn may_refuse_memory() -> bool {
    const NEVER_OVERCOMMITS: u64 = 2;
    static OVERCOMMIT_MODE: LazyLock<Option<u64>> =
        LazyLock::new(|| read_number(Path::new("/proc/sys/vm/overcommit_memory"), ""));
    *OVERCOMMIT_MODE == Some(NEVER_OVERCOMMITS) || process_limit().is_some()
}

fn soft_limit(resource: i64) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the call only fills the struct.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    (limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limit_among(files: &[(&str, &str)], memberships: &str) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        cgroup_limit(root.path(), memberships)
    }

    #[test]
    fn version_2_takes_the_lowest_limit_from_the_group_upward() {
        let files = [
            ("job/memory.max", "3000\n"),
            ("job/step/memory.max", "max\n"),
            ("job/step/task/memory.max", "4000\n"),
            ("job/slow/memory.high", "2000\n"),
            ("other/memory.max", "1000\n"),
        ];
        assert_eq!(limit_among(&files, "0::/job/step/task\n"), Some(3000));
        assert_eq!(limit_among(&files, "0::/job/slow\n"), Some(2000));
        assert_eq!(limit_among(&files, "1:cpu:/other\n0::/\n"), None);
    }

    #[test]
    fn version_1_takes_the_lowest_limit_from_the_group_upward() {
        let files = [
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/job/memory.limit_in_bytes", "3000\n"),
            ("memory/job/task/memory.limit_in_bytes", "4000\n"),
            ("memory/pod/memory.stat", "cache 7\nhierarchical_memory_limit 2000\n"),
        ];
        assert_eq!(limit_among(&files, "5:cpu:/pod\n4:blkio,memory:/job/task\n0::/\n"), Some(3000));
        assert_eq!(limit_among(&files, "4:memory:/pod\n"), Some(2000));
    }

    #[test]
    fn a_container_finds_its_limit_at_the_root() {
        for file in ["memory.max", "memory/memory.limit_in_bytes"] {
            for memberships in ["", "0::/../outside\n", "4:memory:/docker/1f\n0::/docker/1f\n"] {
                assert_eq!(limit_among(&[(file, "5000")], memberships), Some(5000));
            }
        }
    }
}
