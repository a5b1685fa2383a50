//! Sharded embedding tables and dense tensors: the parameter server and its client.
