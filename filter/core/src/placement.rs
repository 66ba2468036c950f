//! Placement: which replicas are eligible for a request, which one is picked, and its booking.
//!
//! A `Planner` takes one request through these steps, on the state that a
//! pool's `Balancer` keeps. The fast path, grants, reservations and
//! explanations all use it.

pub(crate) mod affinity;
mod anchors;
pub(crate) mod balancer;
pub(crate) mod batch;
pub(crate) mod booking;
mod cache;
mod candidates;
pub(crate) mod context;
pub(crate) mod conversations;
mod decide;
pub mod eligibility;
pub(crate) mod explain;
pub(crate) mod hints;
pub(crate) mod peers;
pub(crate) mod planner;
mod preferences;
pub(crate) mod report;
mod shortlist;
pub(crate) mod split;
mod tiers;
