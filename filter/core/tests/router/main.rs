//! The router's behaviour on virtual time, run natively and as wasm.

mod admission;
mod backpressure;
mod bookings;
mod classes;
mod config;
mod faults;
mod hints;
mod interleavings;
mod policies;
mod prefixes;
mod queue_config;
mod rig;
#[path = "../common/shim.rs"]
mod shim;
mod site;
mod waiting;
mod wire;
