//! The decisions of Warmpath's shim, with no I/O, clock or randomness of their own.

pub mod discovery;
pub mod engine;
pub mod kv_events;
pub mod peers;
pub mod queue;
pub mod scheduler;
