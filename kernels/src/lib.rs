//! Arithmetic for embedding tables and click models.

pub mod cpu;
pub mod cuda;
mod optimizer;

pub use optimizer::{InvalidOptimizer, Optimizer, Rows};
