//! Warmpath's routing logic, with no I/O, clock or randomness of its own.
//!
//! The filter, the shim and simulations all use this one copy. A request takes this way:
//!
//! 1. [`route`] reads its path, and [`inspect`] turns its body into a [`prompt::Prompt`].
//! 2. The [`Router`] looks the prompt up in the prefix index and reads the replicas' loads from the
//!    ledger. Both live in the [`store`] that all workers share.
//! 3. [`decide()`] narrows the candidates and lets a [`policy`] pick.
//! 4. The router books the choice, and settles the booking when the reply ends. If no replica can
//!    take the request yet, it waits for a grant from the shim's scheduler.
//!
//! The shim and the routers tell each other what they know over the [`link`].

// A panic inside Envoy strands every request that the VM has paused.
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

pub mod admission;
pub mod config;
pub mod inspect;
pub mod link;
pub mod model;
pub mod placement;
pub mod policy;
mod router;
pub mod shared;

pub use self::model::{
    Attempt, CLIENT_ADDRESS, Delivery, Dialect, End, Headers, Leg, MAX_ATTEMPTS, MAX_RUNS,
    Overload, PickReason, Purpose, Refusal, Request, RequestId, Rng, Time, response_key,
};
pub use self::placement::decide::{Decision, Threshold, Turn, View, decide};
pub use self::placement::hints::{SUBSET, subset};
pub use self::router::{
    FLEET_WAIT, Forward, KeyCheck, KeyVerdict, Outcome, Prefill, Probe, RESERVATION_HEADER, Retry,
    Router, TICK, TRACE_HEADER,
};
