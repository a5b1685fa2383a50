//! The transport, through its public interface.

mod conformance;
mod connecting;
mod support;
