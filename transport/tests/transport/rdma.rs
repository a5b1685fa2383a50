//! Tests on a real RDMA device. `lab/test` runs them, on soft-RoCE if this host has no other.

use farpull_transport::Transport;

use crate::conformance::Subject;

suite!(
    #[ignore = "needs an RDMA device; run lab/test"]
    conformance,
    Subject::of(Transport::Rdma)
);
