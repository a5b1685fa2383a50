//! Which ports to use, and how.

/// Devices and fabric parameters.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct RdmaSettings {}
