//! Warmpath as its users meet it: the built binary, a real Envoy, and replicas on loopback.
//!
//! Every port is the kernel's choice. No test asserts on time: each polls for what it expects,
//! and fails at a deadline that a busy machine does not reach.

mod addresses;
mod admin;
mod alarms;
mod aliases;
mod backpressure;
mod batches;
mod bodies;
mod broken_replicas;
mod cache_aware;
mod cache_events;
mod calibrate;
mod check;
mod continuation;
mod controller;
mod conversations;
mod crashes;
mod discovery;
mod eds;
mod engines;
mod explanations;
mod failures;
mod files;
mod gates;
mod guards;
mod guides;
mod harness;
mod keys;
mod lifecycle;
mod live_fleet;
mod local_users;
mod manual;
mod objects;
mod own_envoy;
mod pass_through;
mod picker;
mod policy_classes;
mod pools;
mod queue_limits;
mod queue_order;
mod reservations;
mod responses;
mod routing;
mod scale;
mod secrets;
mod selection;
mod shim_outage;
mod simulate;
mod spans;
mod spare_capacity;
mod stages;
mod start_up;
mod steering;
mod stories;
#[cfg(feature = "system-tests")]
mod system;
mod tenants;
mod tiers;
mod transfers;
mod trial;
mod upgrades;
