//! The RDMA back end.

mod absent;
mod settings;

pub(crate) use absent::{Fabric, Registration, negotiate};
pub use settings::RdmaSettings;
