//! The settings of the recommended number of replicas, under Ray Serve's names.

use serde::Deserialize;

use super::ConfigError;
use crate::model::settings::require;

/// How load becomes a number of replicas. Times are in seconds.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Autoscaling {
    /// The fewest replicas that are recommended.
    pub min_replicas: u32,
    /// The most replicas that are recommended.
    pub max_replicas: u32,
    /// The requests, queued or running, that one replica should have.
    pub target_ongoing_requests: f64,
    /// The share of a shortfall that one step makes up.
    pub upscaling_factor: f64,
    /// The share of a surplus that one step removes.
    pub downscaling_factor: f64,
    /// How long a shortfall must last.
    pub upscale_delay_s: f64,
    /// How long a surplus must last.
    pub downscale_delay_s: f64,
    /// How long a surplus must last to remove the last replica, if not `downscale_delay_s`.
    pub downscale_to_zero_delay_s: Option<f64>,
    /// The window over which load is averaged.
    pub look_back_period_s: f64,
    /// How often load is pushed to a controller.
    pub metrics_interval_s: f64,
}

impl Default for Autoscaling {
    fn default() -> Self {
        Self {
            min_replicas: 1,
            max_replicas: 100,
            // Ray Serve has 2, which would leave an engine's batches nearly empty.
            target_ongoing_requests: 32.0,
            upscaling_factor: 1.0,
            downscaling_factor: 1.0,
            upscale_delay_s: 30.0,
            downscale_delay_s: 600.0,
            downscale_to_zero_delay_s: None,
            look_back_period_s: 30.0,
            metrics_interval_s: 10.0,
        }
    }
}

impl Autoscaling {
    pub(super) fn validate(&self) -> Result<(), ConfigError> {
        require(
            self.max_replicas >= self.min_replicas.max(1),
            "max_replicas",
            "must be at least 1, and at least min_replicas",
        )?;
        for (key, value, least, most) in [
            (
                "target_ongoing_requests",
                self.target_ongoing_requests,
                0.001,
                1e6,
            ),
            ("upscaling_factor", self.upscaling_factor, 0.001, 1e3),
            ("downscaling_factor", self.downscaling_factor, 0.001, 1e3),
            ("upscale_delay_s", self.upscale_delay_s, 0.0, 1e6),
            ("downscale_delay_s", self.downscale_delay_s, 0.0, 1e6),
            (
                "downscale_to_zero_delay_s",
                self.downscale_to_zero_delay_s.unwrap_or(0.0),
                0.0,
                1e6,
            ),
            ("look_back_period_s", self.look_back_period_s, 0.1, 3600.0),
            ("metrics_interval_s", self.metrics_interval_s, 0.1, 3600.0),
        ] {
            require(
                (least..=most).contains(&value),
                key,
                &format!("must be from {least} to {most}"),
            )?;
        }
        Ok(())
    }
}
