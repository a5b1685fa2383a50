//! Explains a refusal to pin memory.

use std::io;

use rustix::process::{Resource, getrlimit};

/// Where this process stands against `RLIMIT_MEMLOCK`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Memlock {
    pub(crate) pinned_bytes: u64,
    /// `None` if unlimited.
    pub(crate) limit_bytes: Option<u64>,
}

impl Memlock {
    pub(crate) fn of_this_process() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        Self { pinned_bytes: pinned_bytes(&status), limit_bytes: getrlimit(Resource::Memlock).current }
    }

    /// Why pinning `wanted_bytes` more failed with `error`, and the fix.
    pub(crate) fn explain(self, wanted_bytes: u64, error: &io::Error) -> String {
        let Self { pinned_bytes, limit_bytes } = self;
        let limit = limit_bytes.map_or("unlimited".into(), |bytes| format!("{bytes} bytes"));
        let may_be_the_limit = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
        let fix = match limit_bytes {
            Some(limit) if may_be_the_limit && pinned_bytes.saturating_add(wanted_bytes) > limit => {
                "raise the limit (`ulimit -l unlimited`, `--ulimit memlock=-1` in Docker, \
                 `LimitMEMLOCK=infinity` in systemd, `PropagateResourceLimitsExcept=MEMLOCK` in Slurm) \
                 or use TCP"
            }
            _ => "the limit is not the cause: check free memory and the kernel log, or use TCP",
        };
        format!(
            "cannot pin {wanted_bytes} bytes: {error}; this process has {pinned_bytes} bytes pinned \
             (each device counts separately) and its locked-memory limit is {limit}; {fix}"
        )
    }
}

fn pinned_bytes(status: &str) -> u64 {
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmPin:")?.split_whitespace().next());
    kibibytes.and_then(|text| text.parse::<u64>().ok()).map_or(0, |kibibytes| kibibytes << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_message_has_all_three_figures_and_the_fix() {
        let memlock = Memlock { pinned_bytes: 8192, limit_bytes: Some(65536) };
        let message = memlock.explain(16 << 20, &io::Error::from_raw_os_error(libc::ENOMEM));
        for part in ["16777216 bytes", "8192 bytes pinned", "limit is 65536 bytes", "ulimit -l unlimited"] {
            assert!(message.contains(part), "{message}");
        }
    }

    #[test]
    fn the_limit_is_blamed_only_when_it_is_at_fault() {
        for (limit_bytes, errno) in
            [(None, libc::ENOMEM), (Some(1 << 30), libc::ENOMEM), (Some(0), libc::EFAULT)]
        {
            let message =
                Memlock { pinned_bytes: 0, limit_bytes }.explain(4096, &io::Error::from_raw_os_error(errno));
            assert!(!message.contains("ulimit"), "{message}");
        }
    }

    #[test]
    fn pinned_memory_is_read_from_the_status_file() {
        assert_eq!(pinned_bytes("VmLck:\t 4 kB\nVmPin:\t    12 kB\nVmHWM:\t 9 kB\n"), 12288);
        assert_eq!(pinned_bytes(""), 0);
    }
}
