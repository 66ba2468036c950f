//! The decisions of Warmpath's shim, with no I/O, clock or randomness of their own.
//!
//! A driver gives [`Control`] each event with the current time, carries out the [`Output`]s of
//! [`Control::poll`], and sleeps until the next event or [`Control::next_deadline`]. The shim, the
//! simulator, the core's tests and the fuzzers are all such drivers.
//!
//! Each module uses only those above it in this table.
//!
//! | Modules | Job |
//! |---|---|
//! | `throttle`, `histogram`, [`problems`], [`spans`], [`reasons`] | Small tools and buffers |
//! | [`engine`], [`discovery`], [`kv_events`], `peer_messages` | What drivers find |
//! | `mirror`, `conversations`, `spare_capacity`, [`queue`], [`scheduler`] | What is booked, cached and spare, and the order in which waiters start |
//! | [`quotas`] | Each request's use of its tenant's quotas |
//! | `event`, `endpoints`, `output`, `link` | The inputs, and what Envoy and each filter are sent |
//! | `outcomes`, [`requests`], [`story`], `tenants` | What became of each request |
//! | `token_ratio`, `caches`, `replica`, `replicas` | What is known of each replica |
//! | `board`, `deployment`, `models`, `membership`, `readings` | From a pool's targets to what the filters know of its members |
//! | `gates`, [`peers`], `autoscaler`, [`decision`], `journal` | A pool's other components |
//! | `aliases` | The aliases of the whole proxy, and their use |
//! | `pool`, `control` | Pass each event to the components |
//! | `guesses`, `alarms`, [`status`], [`metrics`] | Show the state |

mod alarms;
mod aliases;
mod autoscaler;
mod board;
mod caches;
mod control;
mod conversations;
pub mod decision;
mod deployment;
pub mod discovery;
mod endpoints;
pub mod engine;
mod event;
mod gates;
mod guesses;
mod histogram;
mod journal;
pub mod kv_events;
mod link;
mod membership;
pub mod metrics;
mod mirror;
mod models;
mod outcomes;
mod output;
mod peer_messages;
pub mod peers;
mod pool;
pub mod problems;
pub mod queue;
pub mod quotas;
mod readings;
pub mod reasons;
mod replica;
mod replicas;
pub mod requests;
pub mod scheduler;
pub mod spans;
mod spare_capacity;
pub mod status;
pub mod story;
mod tenants;
mod throttle;
mod token_ratio;

pub use self::aliases::Aliases;
pub use self::control::{BatchJob, Control, Options};
pub use self::deployment::{Deployment, Drain};
pub use self::endpoints::Assignment;
pub use self::event::{PoolEvent, Rewrite, Script};
pub use self::histogram::Histogram;
pub use self::link::{Mismatch, read_hello};
pub use self::membership::Locality;
pub use self::output::{Output, StreamId};
pub use self::pool::Pool;
pub use self::replica::{Replica, silence_limit};
