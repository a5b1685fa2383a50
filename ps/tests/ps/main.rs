//! Shards and clients, through the public interface.

mod allocation;
mod failures;
mod gpu;
#[cfg(feature = "simulated-nic")]
mod gpu_direct;
mod one_sided;
#[cfg(feature = "simulated-nic")]
mod simulated;
mod steps;
mod support;
mod workload;
