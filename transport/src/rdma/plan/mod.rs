//! Every RDMA decision that needs no device: plain functions from facts to choices.

pub(crate) mod agreement;
pub(crate) mod gid;
pub(crate) mod memlock;
pub(crate) mod pairing;
pub(crate) mod placement;
pub(crate) mod state;
