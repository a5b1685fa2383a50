//! Shards and clients, through the public interface.

mod failures;
mod one_sided;
mod steps;
mod support;
mod workload;
