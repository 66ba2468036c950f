//! The life of each request on one worker, from its first byte to its end.
//!
//! The [`Router`] keeps one record for each open request. That record owns all that the request
//! has booked, debited or buffered, and [`Router::close`] is the only way to be rid of it.

mod description;
mod in_flight;
mod open;
mod outcome;
mod retry;
mod router;
mod shim;
mod waiting;

pub use self::in_flight::InFlight;
pub use self::outcome::{Donor, Forward, Outcome, Prefill};
pub use self::retry::Retry;
pub use self::router::{RESERVATION_HEADER, Router, TICK};
