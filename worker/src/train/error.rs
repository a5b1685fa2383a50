//! What can stop a worker.

use crate::data::DataError;
use crate::models::InvalidModel;

/// Why training or prediction failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant passes on another error")]
pub enum Error {
    /// A setting is out of range.
    #[error("{0}")]
    Settings(String),
    #[error(transparent)]
    Model(#[from] InvalidModel),
    #[error(transparent)]
    Data(#[from] DataError),
    #[error(transparent)]
    Parameters(#[from] farpull_ps::Error),
    #[error(transparent)]
    Gpu(#[from] farpull_kernels::cuda::Error),
    #[error(transparent)]
    Saved(#[from] farpull_ps::saved::Error),
}
