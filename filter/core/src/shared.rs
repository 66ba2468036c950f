//! What all of Envoy's workers share: the store, and the tables that are kept in it.

pub(crate) mod index;
pub(crate) mod ledger;
pub mod store;
