//! Warmpath's routing logic.

// A panic inside Envoy strands every request that the VM has paused.
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

pub mod inspect;
pub mod prompt;
