//! Tells whether an object was inherited through `fork`. The child has our handles but not our threads,
//! and must leave the parent's connections and memory alone.

use std::sync::Once;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::Error;

/// A counter in place of `getpid`, which would cost a system call per operation.
static FORK_DEPTH: AtomicU32 = AtomicU32::new(0);

extern "C" fn count_fork() {
    FORK_DEPTH.fetch_add(1, Relaxed);
}

/// The process in which an object was made.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Origin(u32);

impl Origin {
    pub(crate) fn here() -> Self {
        static REGISTER: Once = Once::new();
        // SAFETY: the handler only increments an atomic, which is allowed in a forked child.
        REGISTER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(count_fork)) });
        Self(FORK_DEPTH.load(Relaxed))
    }

    #[inline]
    pub(crate) fn is_inherited(self) -> bool {
        self.0 != FORK_DEPTH.load(Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<(), Error> {
        if self.is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }
}
