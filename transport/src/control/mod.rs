//! The control plane: handshake, choice of link, heartbeats and recovery, all on one tokio thread.

mod channel;
mod dial;
mod handshake;
mod health;
mod listener;
mod negotiate;
mod runtime;
mod service;
mod session;
#[cfg(test)]
mod tests;

use std::os::unix::fs::MetadataExt;

use sha2::{Digest, Sha256};

pub(crate) use channel::{Channel, MESSAGE_BYTES_MAX, Setback};
pub(crate) use dial::connect;
pub use listener::Listener;
pub(crate) use runtime::Runtime;

/// Which end made the connection. The dialer also makes it again.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    Dialer,
    Acceptor,
}

#[derive(Debug, Clone)]
pub(crate) struct Peer {
    pub(crate) name: String,
    pub(crate) instance: u64,
}

/// Containers with their own processes or network count as hosts of their own.
pub(crate) fn host_id() -> u64 {
    let Ok(boot) = std::fs::read("/proc/sys/kernel/random/boot_id") else { return crate::config::random() };
    let mut hash = Sha256::new_with_prefix(boot);
    for namespace in ["/proc/self/ns/pid", "/proc/self/ns/net"] {
        hash.update(std::fs::metadata(namespace).map_or(0, |file| file.ino()).to_le_bytes());
    }
    bytemuck::pod_read_unaligned(&hash.finalize()[..8])
}
