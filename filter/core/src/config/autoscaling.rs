//! The settings for the recommended number of replicas, with Ray Serve's names.

use serde::Deserialize;
use smart_default::SmartDefault;

use super::checks::require_range;
use crate::model::settings::{ConfigError, require};

/// How the recommended number of replicas follows from the load.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, SmartDefault)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Autoscaling {
    /// The fewest replicas that are recommended.
    #[default(1)]
    pub min_replicas: u32,
    /// The most replicas that are recommended, at least 1 and at least `min_replicas`.
    #[default(100)]
    pub max_replicas: u32,
    /// The number of requests, queued or running, that each replica should have. Ray Serve's
    /// default is 2, which would leave an engine's batches nearly empty.
    #[default(32.0)]
    pub target_ongoing_requests: f64,
    /// The share of the missing replicas that one step adds, from 0.001 to 1,000.
    #[default(1.0)]
    pub upscaling_factor: f64,
    /// The share of the surplus replicas that one step removes, from 0.001 to 1,000.
    #[default(1.0)]
    pub downscaling_factor: f64,
    /// How many seconds a shortage must last before replicas are added.
    #[default(30.0)]
    pub upscale_delay_s: f64,
    /// How many seconds a surplus must last before replicas are removed.
    #[default(600.0)]
    pub downscale_delay_s: f64,
    /// How many seconds a surplus must last before the last replica is removed. By default,
    /// `downscale_delay_s`.
    pub downscale_to_zero_delay_s: Option<f64>,
    /// The window over which load is averaged, from 0.1 to 3,600 seconds.
    #[default(30.0)]
    pub look_back_period_s: f64,
    /// How often load is pushed to a controller, from 0.1 to 3,600 seconds.
    #[default(10.0)]
    pub metrics_interval_s: f64,
}

impl Autoscaling {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        require(
            self.max_replicas >= self.min_replicas.max(1),
            "max_replicas",
            "must be at least 1, and at least min_replicas",
        )?;
        let target = self.target_ongoing_requests;
        require_range("target_ongoing_requests", target, 0.001..=1e6)?;
        require_range("upscaling_factor", self.upscaling_factor, 0.001..=1e3)?;
        require_range("downscaling_factor", self.downscaling_factor, 0.001..=1e3)?;
        require_range("upscale_delay_s", self.upscale_delay_s, 0.0..=1e6)?;
        require_range("downscale_delay_s", self.downscale_delay_s, 0.0..=1e6)?;
        let to_zero = self.downscale_to_zero_delay_s.unwrap_or(0.0);
        require_range("downscale_to_zero_delay_s", to_zero, 0.0..=1e6)?;
        require_range("look_back_period_s", self.look_back_period_s, 0.1..=3600.0)?;
        require_range("metrics_interval_s", self.metrics_interval_s, 0.1..=3600.0)
    }
}
