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
pub mod text;

pub use self::model::attempt::{Attempt, Holder};
pub use self::model::refusal::{Dialect, Overload, Refusal, Shut};
pub use self::model::request::{Delivery, Purpose, Request, RequestId, response_key};
pub use self::model::time::Time;
pub use self::placement::decide::{
    Cause, Decision, Leg, MAX_ATTEMPTS, MAX_RUNS, PickReason, Threshold, Turn, View, decide,
};
pub use self::placement::hints::{CLIENT_ADDRESS, Headers, SUBSET, subset};
pub use self::router::{
    FLEET_WAIT, Forward, KeyCheck, KeyVerdict, Outcome, Prefill, Probe, RESERVATION_HEADER, Retry,
    Router, TICK, TRACE_HEADER,
};
pub use self::shared::ledger::{End, Owner};

/// The source of all randomness. One seed gives the same choices natively and in wasm.
pub type Rng = rand::rngs::Xoshiro256PlusPlus;
