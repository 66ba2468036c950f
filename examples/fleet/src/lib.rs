//! Simulated vLLM replicas, for tests, benchmarks and the demo.
//!
//! The [`engine`] models what matters to a router: a finite prefix cache, chunked prefill, and
//! decoding that slows with the batch. It does no I/O and reads no clock, so it runs on virtual
//! time as well as behind a [`Replica`], which serves it over vLLM's HTTP API.
//!
//! ```
//! use warmpath_fleet::{Fleet, ReplicaConfig};
//!
//! # #[tokio::main] async fn main() -> std::io::Result<()> {
//! let config = ReplicaConfig { time_scale: 10.0, ..ReplicaConfig::default() };
//! let fleet = Fleet::start(4, config).await?;
//! assert_eq!(fleet.urls().len(), 4);
//! fleet[0].stop().await;
//! # Ok(()) }
//! ```

mod api;
pub mod cli;
mod config;
mod driver;
pub mod engine;
mod events;
mod fault;
mod fleet;
mod process;
mod replica;
mod server;
mod tokenizer;

pub use config::{MetricNames, ReplicaConfig, Stage};
pub use events::encode as encode_events;
pub use fault::Fault;
pub use fleet::Fleet;
pub use process::Stats;
pub use replica::Replica;
