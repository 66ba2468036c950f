//! A fleet and its router on virtual time, so that an hour of traffic takes seconds.
//!
//! The engines are those of the simulated fleet. Warmpath is its real routers and the shim's real
//! control, joined by `warmpath-rig`. This crate plays what surrounds them: clients, engines,
//! Prometheus, Redis and indexers. Envoy and the network take no time.
//!
//! ```
//! use warmpath_fleet::engine::EngineConfig;
//! use warmpath_loadgen::{Length, Shape, Workload};
//! use warmpath_sim::{Router, Simulation};
//!
//! let workload = Workload::generate(Shape::Chat, 10.0, Length::Requests(100), 1)?;
//! let simulation = Simulation::new(vec![EngineConfig::default(); 4]);
//! let report = simulation.run(&Router::LlmD, &workload)?.report();
//! assert_eq!((report.requests, report.failed()), (100, 0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod calibration;
mod clients;
mod deployment;
mod dispatcher;
mod fleet;
mod gates;
mod job;
mod llm_d;
mod request;
mod run;
mod simulation;
mod sizing;
mod warmpath;

pub use self::batch::{BatchTrial, Sharing};
pub use self::calibration::{
    Calibration, CalibrationError, Check, EngineLimits, Server, calibrate,
};
pub use self::deployment::fleet_size;
pub use self::dispatcher::{Call, Decision, Destination, Dispatcher};
pub use self::fleet::{Fleet, Load};
pub use self::simulation::{Error, Router, Run, Simulation};
pub use self::sizing::{Metric, Sizing, Target, Trial};
