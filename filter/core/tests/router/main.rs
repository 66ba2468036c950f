//! The router's behaviour on virtual time, run natively and as wasm.

mod admission;
mod bookings;
mod config;
mod policies;
mod prefixes;
mod rig;
mod wire;
