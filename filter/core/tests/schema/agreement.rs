//! The schema accepts what the parser accepts, and rejects its unknown keys and wrong types.

use serde_json::{Value, json};

use crate::rig::{declared_keys, parse, parts, samples, validate, yaml};

/// Each sample with one part changed by `edit`, which may decline, and that part's pointer.
fn edits(edit: impl Fn(&Value) -> Vec<Value>) -> Vec<(String, Value)> {
    let mut edited = Vec::new();
    for sample in samples() {
        for (pointer, part) in parts(&sample) {
            for new in edit(part) {
                let mut document = sample.clone();
                *document.pointer_mut(&pointer).unwrap() = new;
                edited.push((pointer.clone(), document));
            }
        }
    }
    edited
}

#[test]
fn the_samples_are_valid_and_have_every_key() {
    let samples = samples();
    for sample in &samples {
        assert_eq!(parse(sample).and(validate(sample)), Ok(()), "{sample}");
    }
    let text = json!(samples).to_string();
    for (key, _) in declared_keys() {
        assert!(
            text.contains(&format!("\"{key}\":")),
            "add {key} to samples.yaml"
        );
    }
}

#[test]
fn any_value_that_the_parser_takes_is_valid() {
    let others = |part: &Value| {
        let mut others = vec![
            json!(null),
            json!(true),
            json!(0),
            json!(1),
            json!(-1),
            json!(0.5),
        ];
        others.extend([json!(""), json!("1"), json!("x"), json!({})]);
        // Serde would also fill a struct from a list, which nobody means.
        others.extend((!part.is_object()).then(|| json!([])));
        others
    };
    for (pointer, document) in edits(others) {
        if parse(&document).is_ok() {
            assert_eq!(validate(&document), Ok(()), "{pointer} in {document}");
        }
    }
}

#[test]
fn a_key_may_be_left_out_wherever_the_parser_allows() {
    let without_one = |part: &Value| {
        let map = part.as_object().cloned().unwrap_or_default();
        let without = |key| {
            map.clone()
                .into_iter()
                .filter(|(other, _)| other != key)
                .collect()
        };
        map.keys().map(without).collect()
    };
    for (pointer, document) in edits(without_one) {
        if parse(&document).is_ok() {
            assert_eq!(validate(&document), Ok(()), "{pointer} in {document}");
        }
    }
}

#[test]
fn both_agree_on_an_unknown_key_in_every_map() {
    let with_unknown = |part: &Value| {
        let mut map = part.as_object().cloned();
        map.iter_mut()
            .for_each(|map| drop(map.insert("unknown".into(), json!(1))));
        Vec::from_iter(map.map(Value::Object))
    };
    for (pointer, document) in edits(with_unknown) {
        let (parsed, validated) = (parse(&document).is_ok(), validate(&document).is_ok());
        assert_eq!(parsed, validated, "{pointer} in {document}");
    }
}

#[test]
fn both_reject_a_nested_list_in_place_of_any_setting() {
    for (pointer, document) in edits(|_| vec![json!([[[]]])]) {
        if parse(&document).is_err() {
            assert!(validate(&document).is_err(), "{pointer} in {document}");
        }
    }
}

#[test]
fn both_reject_common_mistakes() {
    for settings in [
        "replica: [http://a]",
        "replicas: http://a",
        "replicas: [gpu-1]",
        "replicas: [{url: 'http://a', cache_token: 1}]",
        "replicas: [{url: 'http://a', kv_events: {port: many}}]",
        "replicas: [{id: a}]",
        "trust_hints: 1",
        "queue_timeout: 30",
        "queue_timeout: '30'",
        "max_body_bytes: plenty",
        "refusal_status: 500",
        "api_key: secret",
        "ttft_slo: first",
        "envoy: {eds: null}",
        "policy_params: {block_size: 16}",
        "policy: kv-cost, policy_params: {block_size: 0.5}",
        "policy: cache-aware, policy_params: {indexer: {endpoint: 'unix:i', time_out: 1s}}",
        "pools: [{discovery: api}]",
        "pools: [{name: p, discovery: api, ca_file: ca.pem}]",
        "pools: [{name: p, discovery: {kubernetes: {servce: s}}}]",
        "buckets: [{plain: {}}]",
        "buckets: [{id: b, plain: {policy: eta, policy_params: {block_size: 16}}}]",
        "policy_config: {default_class: c}",
        "router: {use_kv_event: false}",
        "gate: saturation",
        "gate: {gate_type: saturaton}",
        "gate: {gate_type: token-quota}",
        "gate: {gate_type: token-quota, gate_params: {limit: many}}",
        "gate: {gate_type: token-quota, gate_params: {limit: 1, window: 60}}",
        "gate: {gate_type: token-quota, gate_params: {limit: 1, gating_mode: block}}",
        "gate: {gate_type: composite, gate_params: {gates: [{gate_type: saturation, gate_params: {limit: 1}}]}}",
    ] {
        let document = yaml(&format!("{{discovery: api, {settings}}}"));
        assert!(parse(&document).is_err(), "the parser takes {settings}");
        assert!(validate(&document).is_err(), "the schema takes {settings}");
    }
}

#[test]
fn a_policy_of_ones_own_may_have_any_parameters() {
    let own = "policy: pack, policy_params: {depth: 8}";
    let document =
        format!("{{{own}, pools: [{{name: p, {own}}}], buckets: [{{id: b, plain: {{{own}}}}}]}}");
    assert_eq!(validate(&yaml(&document)), Ok(()));
}

#[test]
fn parameters_may_be_those_of_an_inherited_policy() {
    let params = "policy_params: {block_size: 8}";
    let pool =
        format!("{{name: p, discovery: api, {params}, buckets: [{{id: b, plain: {{{params}}}}}]}}");
    let document = yaml(&format!("{{policy: kv-cost, pools: [{pool}]}}"));
    assert_eq!(parse(&document).and(validate(&document)), Ok(()));
}
