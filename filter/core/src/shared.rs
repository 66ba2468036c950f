//! What all of Envoy's workers share: the store, and the tables that are kept in it.

pub(crate) mod adapters;
pub(crate) mod bindings;
pub(crate) mod body_memory;
pub(crate) mod debits;
pub(crate) mod eviction;
pub(crate) mod index;
pub(crate) mod leases;
pub(crate) mod ledger;
pub(crate) mod queue_depth;
pub(crate) mod reservations;
pub mod store;
