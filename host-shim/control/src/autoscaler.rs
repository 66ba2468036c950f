//! The recommended number of replicas, by Ray Serve's rules.

mod load;

use std::cmp::Ordering;
use std::time::Duration;

use warmpath_core::Time;
use warmpath_core::config::{Autoscaling, PoolConfig};

use self::load::{Load, Sample};
use crate::discovery::LoadReport;
use crate::replicas::Replicas;

/// A sum of averages that is a whole number must not be rounded up for its last bit.
const ROUNDING_ERROR: f64 = 1e-9;

#[derive(Debug, Default)]
pub struct Autoscaler {
    pub load: Load,
    /// How many replicas' caches the conversations would fill.
    pub working_set: f64,
    pub recommended: Option<u32>,
    /// Whether a request waited on an empty pool at the last look.
    is_starved: bool,
    /// Which way the load has pointed, and since when.
    trend: Option<(Ordering, Time)>,
}

/// The number of replicas that `load` calls for at once, with `current` replicas running.
fn desired(config: &Autoscaling, load: f64, current: u32) -> u32 {
    let round_up = |count: f64| (count - ROUNDING_ERROR).ceil();
    let (raw, running) = (load / config.target_ongoing_requests, f64::from(current));
    let gain = if raw >= running {
        config.upscaling_factor
    } else {
        config.downscaling_factor
    };
    let mut desired = round_up(running + gain * (raw - running));
    // A small gain would otherwise never give up the last few.
    if round_up(raw) < running && desired == running {
        desired -= 1.0;
    }
    (desired as u32).clamp(config.min_replicas, config.max_replicas)
}

fn sample(queued: u64, replicas: &Replicas) -> Sample {
    let mut sample = Sample {
        queued,
        ..Sample::default()
    };
    for replica in replicas
        .iter()
        .filter(|replica| replica.booked.requests > 0)
    {
        let running = sample.running.entry(replica.config.name()).or_default();
        *running = running.saturating_add(replica.booked.requests);
    }
    sample
}

impl Autoscaler {
    /// Samples the load, and returns how many requests are running.
    pub fn sample(
        &mut self,
        pool: &PoolConfig,
        queued: u64,
        replicas: &Replicas,
        now: Time,
    ) -> u64 {
        let window =
            Duration::from_secs_f64(pool.autoscaling.unwrap_or_default().look_back_period_s);
        let sample = sample(queued, replicas);
        let running = sample.total_running();
        self.load.sample(window, now, sample);
        running
    }

    pub fn report(&self, queued: u64, replicas: &Replicas) -> LoadReport {
        self.load.report(&sample(queued, replicas))
    }

    /// Takes whether a request waits on an empty pool, and returns whether that has just begun.
    pub fn starts_to_starve(&mut self, is_starved: bool) -> bool {
        !std::mem::replace(&mut self.is_starved, is_starved) && is_starved
    }

    /// Updates the recommendation for a pool with `current` replicas.
    pub fn recommend(&mut self, config: Option<Autoscaling>, queued: u64, current: u32, now: Time) {
        let Some(config) = config else {
            (self.recommended, self.trend) = (None, None);
            return;
        };
        let load = self.load.averages();
        let has_waiters = queued > 0 || self.load.waits_at_a_follower();
        // A conversation between turns is no request, but needs its share of a replica all the same.
        let conversations = self.working_set * config.target_ongoing_requests;
        self.step(
            &config,
            conversations.max(load.queued + load.running),
            has_waiters,
            current,
            now,
        );
    }

    /// `load` is in requests.
    fn step(
        &mut self,
        config: &Autoscaling,
        load: f64,
        has_waiters: bool,
        current: u32,
        now: Time,
    ) {
        let bounded = |count: u32| count.clamp(config.min_replicas, config.max_replicas);
        let recommended = bounded(self.recommended.unwrap_or(current));
        let mut wanted = desired(config, load, current);
        if current == 0 && (has_waiters || load > 0.0) {
            self.recommended = Some(bounded(
                recommended.max(config.upscaling_factor.ceil() as u32),
            ));
            self.trend = None;
            return;
        }
        if wanted == 0 && recommended > 1 {
            wanted = 1;
        }
        let direction = wanted.cmp(&recommended);
        let delay = match direction {
            Ordering::Greater => config.upscale_delay_s,
            _ if wanted == 0 => config
                .downscale_to_zero_delay_s
                .unwrap_or(config.downscale_delay_s),
            _ => config.downscale_delay_s,
        };
        let since = self
            .trend
            .filter(|(trend, _)| *trend == direction)
            .map_or(now, |(_, since)| since);
        let has_lasted = now.since(since).as_secs_f64() >= delay;
        self.trend = (!has_lasted).then_some((direction, since));
        self.recommended = Some(if has_lasted { wanted } else { recommended });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// With Ray Serve's target, which its examples assume.
    fn config(mut settings: serde_json::Value) -> Autoscaling {
        settings["target_ongoing_requests"] = 2.into();
        serde_json::from_value(settings).unwrap()
    }

    /// Each step is a second, a load and the replicas that run.
    fn run<const N: usize>(config: &Autoscaling, steps: [(u64, f64, u32); N]) -> [u32; N] {
        let mut autoscaler = Autoscaler::default();
        steps.map(|(second, load, current)| {
            autoscaler.step(
                config,
                load,
                false,
                current,
                Time::after_origin(Duration::from_secs(second)),
            );
            autoscaler.recommended.unwrap()
        })
    }

    #[test]
    fn example_12_the_gain_damps_a_step_but_never_to_nothing() {
        let config =
            config(json!({"max_replicas": 20, "upscaling_factor": 0.5, "downscaling_factor": 0.3}));
        assert_eq!(desired(&config, 22.0, 4), 8);
        assert_eq!(desired(&config, 18.0, 10), 9);
        assert_eq!(desired(&config, 1000.0, 10), 20);
    }

    #[test]
    fn by_default_a_replica_is_wanted_for_each_batch_of_requests() {
        assert_eq!(desired(&Autoscaling::default(), 64.0, 1), 2);
    }

    #[test]
    fn conversations_between_turns_count_although_no_request_runs() {
        let mut autoscaler = Autoscaler {
            working_set: 5.5,
            ..Autoscaler::default()
        };
        let config = config(json!({"max_replicas": 20, "upscale_delay_s": 0}));
        autoscaler.recommend(Some(config), 0, 2, Time::default());
        assert_eq!(autoscaler.recommended, Some(6));
    }

    #[test]
    fn a_direction_must_last_for_its_delay() {
        let steps = [
            (0, 8.0, 2),
            (29, 4.0, 2),
            (30, 8.0, 2),
            (59, 8.0, 2),
            (60, 10.0, 2),
            (61, 2.0, 5),
            (660, 2.0, 5),
            (661, 2.0, 5),
        ];
        assert_eq!(run(&config(json!({})), steps), [2, 2, 2, 2, 5, 5, 5, 1]);
    }

    #[test]
    fn zero_is_reached_only_from_one_and_left_at_once() {
        let config = config(
            json!({"min_replicas": 0, "downscale_delay_s": 10, "downscale_to_zero_delay_s": 100, "upscaling_factor": 1.5}),
        );
        let steps = [
            (0, 0.0, 3),
            (10, 0.0, 3),
            (11, 0.0, 1),
            (110, 0.0, 1),
            (111, 0.0, 1),
            (112, 0.0, 0),
            (113, 0.01, 0),
        ];
        assert_eq!(run(&config, steps), [3, 1, 1, 1, 0, 0, 2]);
    }
}
