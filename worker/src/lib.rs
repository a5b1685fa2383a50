//! Data readers, click models and the training loop.

mod batch;

pub use batch::{Batch, Shape};
