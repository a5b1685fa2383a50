//! Arithmetic for embedding tables and click models.

pub mod cpu;
mod optimizer;

pub use optimizer::{InvalidOptimizer, Optimizer, Rows};
