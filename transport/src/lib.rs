//! One-sided reads and writes over RDMA, shared memory and TCP.
