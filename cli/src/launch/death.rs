//! Why a child died without a word.

use std::fs::read_to_string;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

use signal_hook::consts::SIGKILL;

/// The kernel's count of processes killed for memory, as it stood at the start of the job.
pub struct MemoryKills(Option<(PathBuf, u64)>);

impl MemoryKills {
    pub fn now() -> Self {
        Self::under(Path::new("/"))
    }

    /// Our control group's count if there is one, since the host's includes other jobs.
    fn under(root: &Path) -> Self {
        let memberships = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
        let groups =
            memberships.lines().filter_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, "", group] => Some(format!("sys/fs/cgroup{group}/memory.events")),
                [_, "memory", group] => Some(format!("sys/fs/cgroup/memory{group}/memory.oom_control")),
                _ => None,
            });
        let mut files = groups.chain(["proc/vmstat".into()]).map(|file| root.join(file));
        Self(files.find_map(|file| count(&file).map(|count| (file, count))))
    }

    pub fn has_risen(&self) -> bool {
        self.0.as_ref().is_some_and(|(file, before)| count(file).is_some_and(|now| now > *before))
    }
}

fn count(file: &Path) -> Option<u64> {
    read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Ends a sentence that begins with the child's name.
pub fn explain(status: ExitStatus, memory_kills_rose: bool) -> String {
    match status.signal() {
        Some(SIGKILL) if memory_kills_rose => {
            "was killed by the kernel because memory ran out; give the job \
             more memory, or use fewer workers, a smaller --dim or --batch-size, or shards on other hosts"
                .into()
        }
        Some(signal) => format!("was killed by {}", signal_name(signal)),
        None => format!("ended unexpectedly ({status})"),
    }
}

pub fn signal_name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or_else(|| format!("signal {signal}"), Into::into)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_kill_is_blamed_on_memory_only_if_our_own_count_rose() {
        for (membership, counter) in [
            ("0::/job\n", "sys/fs/cgroup/job/memory.events"),
            ("4:memory:/job\n0::/\n", "sys/fs/cgroup/memory/job/memory.oom_control"),
            ("0::/\n", "proc/vmstat"),
        ] {
            let root = tempfile::tempdir().unwrap();
            let write = |file: &str, text: &str| {
                fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
                fs::write(root.path().join(file), text).unwrap();
            };
            write("proc/self/cgroup", membership);
            write("proc/vmstat", "oom_kill 2\n");
            write(counter, "oom_kill_disable 0\noom_kill 2\n");
            let kills = MemoryKills::under(root.path());
            let cause = |signal| explain(ExitStatus::from_raw(signal), kills.has_risen());

            write("proc/vmstat", "oom_kill 9\n");
            write(counter, "oom_kill_disable 0\noom_kill 2\n");
            assert_eq!(cause(SIGKILL), "was killed by SIGKILL");
            write(counter, "oom_kill_disable 0\noom_kill 3\n");
            assert!(cause(SIGKILL).contains("memory ran out"));
            assert_eq!(cause(15), "was killed by SIGTERM");
        }
    }
}
