//! vllm-router's program scheduling, which holds conversations back while a replica is full.

use serde_json::{Value, json};

/// The flags that turn it on. `settings` are keys of its configuration, on the fleet's clock.
pub fn flags(settings: Value, time_scale: f64) -> String {
    let mut config = json!({
        // Session headers name a program.
        "program_scheduling_enable_key": "auto",
        // Its manual recommends this.
        "global_queue": true,
        // Its defaults, so that they are scaled.
        "metrics_interval_seconds": 1,
        "queue_timeout_seconds": 600,
        "force_resume_timeout_seconds": 300,
        "paused_retention_ttl_seconds": 1800,
        "shared_prefix_freshness_warmup_seconds": 100,
        "max_acting_ttl_seconds": 10,
    });
    for (key, value) in settings.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    scale(&mut config, time_scale);
    // The policy places no program, but `cache_aware` would still have every prompt tokenised.
    format!(
        "--policy consistent_hash --enable-program-scheduling --program-scheduling-config-json {config}"
    )
}

/// Every key that holds a time has `seconds` in its name.
fn scale(config: &mut Value, time_scale: f64) {
    for (key, value) in config.as_object_mut().into_iter().flatten() {
        match value.as_f64() {
            Some(seconds) if key.contains("seconds") => *value = (seconds / time_scale).into(),
            _ => scale(value, time_scale),
        }
    }
}
