//! Gates say *when* a request may start, whichever replica would take it.
//!
//! Users write llm-d's tree of gates, which is flattened to a list of [`Check`]s. A check is one
//! [`Limit`], and what happens to a request that reaches it. Budgets are debited in shared data, on
//! the fast path. Quotas are counted for each tenant, by the shim.
//!
//! To add a type of gate, list it in `types.rs`, and describe its keys in `keys.rs`.

mod check;
mod keys;
mod leased_rate;
mod meter;
mod params;
mod pool_gates;
pub mod promql;
mod quota;
#[cfg(feature = "schema")]
mod schema;
mod tenant_limits;
mod types;

pub use self::check::{Check, Classification, Limit, MAX_CHECKS, Verdict};
pub use self::leased_rate::LeasedRate;
pub use self::meter::{Meter, Reduce, Scrape, Source};
pub use self::pool_gates::Gates;
pub use self::quota::{Quota, RedisAddress, Unit};
pub use self::types::Gate;
