//! The router's behaviour on virtual time, run natively and as wasm.

mod admission;
mod backpressure;
mod bookings;
mod buckets;
mod cache_aware;
mod caches;
mod classes;
mod config;
mod faults;
mod gate_config;
mod gates;
mod health;
mod hints;
mod interleavings;
mod policies;
mod pools;
mod prefixes;
mod queue_config;
mod reservations;
mod rig;
mod selection;
mod sessions;
#[path = "../common/shim.rs"]
mod shim;
mod site;
mod stages;
mod waiting;
mod wire;
