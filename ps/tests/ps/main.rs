//! Shards and clients, through the public interface.

mod failures;
mod gpu;
mod one_sided;
mod steps;
mod support;
mod workload;
