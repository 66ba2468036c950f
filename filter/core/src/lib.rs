//! Warmpath's routing logic, with no I/O, clock or randomness of its own.
//!
//! The filter, the shim and the simulator all use this one copy. The modules stand in the order of a
//! request's way, and each uses only those before it:
//!
//! 1. [`model`] has the types that all share, and the messages between a filter and the shim.
//! 2. [`shared`] has the tables that Envoy's workers share, such as the ledger of load and the prefix index.
//! 3. [`inspect`] reads a request's route and body into a [`Request`].
//! 4. [`policy`] has the ways to pick a replica.
//! 5. [`config`] reads and validates the configuration document.
//! 6. [`placement`] finds the eligible replicas, lets the policy pick, and books the pick.
//! 7. [`admission`] decides whether the request goes, waits or is refused.
//! 8. [`link`] and [`telemetry`] keep what goes to and comes from the shim.
//! 9. [`lifecycle`] has the [`Router`], with one record for each open request.
//! 10. [`exchange`] follows each HTTP exchange through a proxy, and is what a host drives.

// A panic inside Envoy strands every request that the VM has paused.
#![deny(
    clippy::unwrap_used,
    clippy::expect_used,
    clippy::panic,
    clippy::indexing_slicing
)]

pub mod admission;
pub mod config;
pub mod exchange;
pub mod inspect;
pub mod lifecycle;
pub mod link;
pub mod model;
pub mod placement;
pub mod policy;
pub mod shared;
pub mod telemetry;

pub use self::admission::keys::{KeyCheck, KeyChecker, KeyVerdict, Probe};
pub use self::admission::queue::FLEET_WAIT;
pub use self::lifecycle::{
    Forward, InFlight, Outcome, Prefill, RESERVATION_HEADER, Retry, Router, TICK,
};
pub use self::model::{
    Attempt, CLIENT_ADDRESS, Delivery, Dialect, End, Headers, Leg, MAX_ATTEMPTS, MAX_RUNS,
    Overload, PickReason, Purpose, Refusal, Request, RequestId, Rng, Time, response_key,
};
pub use self::placement::hints::{SUBSET, subset};
pub use self::telemetry::TRACE_HEADER;
