//! Finds the settings with which the simulated engine behaves like a real one.
//!
//! `bursts` decides what to send, and `client` sends it. `timing` runs the same requests on the
//! simulated engine, and `fit` finds the costs that make the two agree. `check` then compares them on
//! other traffic. Nothing here reads a clock, so the real engine may be a simulated one too.

mod bursts;
mod check;
mod client;
mod fit;
mod least_squares;
mod run;
mod timing;

pub use self::check::Check;
pub use self::client::{CalibrationError, EngineLimits, Server};
pub use self::run::{Calibration, calibrate};
