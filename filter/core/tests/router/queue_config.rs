//! The settings of the queues, as people write them.

use warmpath_core::config::{Config, ConfigError};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

const POLICY: &str = "default_policy_family: f, uncached_isl_buckets: [{min_tokens: 0, bucket: b}], policy_classes: [{name: c, policy_family: f, cache_bucket: b, quantum: 1}]";

fn parse(settings: &str) -> Result<Config, ConfigError> {
    Config::parse(format!("{{replicas: [http://a], {settings}}}").as_bytes())
}

#[test]
fn a_wrong_setting_is_named_with_its_cure() {
    for (settings, expected) in [
        (
            "max_queued_requests: -2",
            "max_queued_requests: must be from 0",
        ),
        (
            "max_queued_requests: 100001",
            "max_queued_requests: must be from 0",
        ),
        ("max_queued_bytes: plenty", "max_queued_bytes: "),
        ("max_ongoing_requests: 0", "max_ongoing_requests: "),
        ("queue_timeout: 0s", "queue_timeout: must be above 0"),
        ("queue_timeout: 21m", "queue_timeout: must be above 0"),
        (
            "refusal_status: 500",
            "refusal_status: must be 429, 503 or 529",
        ),
        ("initial_backoff_s: -1", "initial_backoff_s: must be from 0"),
        ("max_backoff_s: 61", "max_backoff_s: must be from 0"),
        (
            "backoff_multiplier: 0.5",
            "backoff_multiplier: must be from 1",
        ),
        (
            "objectives: {a: {priorty: 1}}",
            "objectives.a.priorty: unknown key",
        ),
        ("policy_config: {}", "policy_config: no profile given"),
        (
            "default_policy_family: f",
            "policy_config: default_policy_family, ",
        ),
        (
            "policy_config: {}, policy_classes: []",
            "policy_classes: a policy file is also given",
        ),
    ] {
        let error = parse(settings).unwrap_err().to_string();
        assert!(
            error.starts_with(expected) && !error.contains(".: "),
            "{settings}: {error}"
        );
    }
}

#[test]
fn a_policy_file_may_be_pasted_at_the_top_level() {
    for policy in [POLICY.to_owned(), format!("models: {{m: {{{POLICY}}}}}")] {
        assert_eq!(
            parse(&policy).unwrap(),
            parse(&format!("policy_config: {{{policy}}}")).unwrap()
        );
    }
}

#[test]
fn settings_without_effect_draw_a_warning() {
    let warnings = |settings: &str| parse(settings).unwrap().warnings().join("\n");
    assert_eq!(warnings("policy: eta"), "");
    assert_eq!(warnings(&format!("{POLICY}, trust_hints: true")), "");
    assert!(warnings(POLICY).contains("set trust_hints"));
    assert!(warnings("objectives: {a: {priority: 1}}").contains("set trust_objectives"));
    assert!(warnings("worker_selection: {}").contains("worker_selection is ignored"));
}

#[test]
fn a_fractional_threshold_without_a_batch_size_draws_a_warning() {
    let warns = |fraction: &str, pool: &str| {
        let class = format!("quantum: 1, prefill_busy_threshold_frac: {fraction}");
        let policy = POLICY.replace("quantum: 1", &class);
        let config = Config::parse(format!("{{{pool}, {policy}}}").as_bytes()).unwrap();
        config
            .warnings()
            .join("\n")
            .contains("without max_num_batched_tokens")
    };
    let sized = "{url: 'http://a', max_num_batched_tokens: 8192}";
    assert!(warns("2", "replicas: [http://a]"));
    assert!(warns("2", &format!("replicas: [{sized}, http://b]")));
    assert!(warns("2", &format!("replicas: [{sized}], discovery: api")));
    assert!(warns("2", "pools: [{name: p, discovery: api}]"));
    assert!(!warns("2", &format!("replicas: [{sized}]")));
    assert!(!warns("2", "discovery: api, max_num_batched_tokens: 8192"));
    assert!(!warns("0", "replicas: [http://a]"));
    assert!(!warns("null", "replicas: [http://a]"));
}
