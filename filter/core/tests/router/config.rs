//! Documents as people write and save them.

use std::collections::BTreeMap;

use prost::Message;
use prost_types::value::Kind;
use warmpath_core::config::{Config, ReplicaUrl, Secret, Targets, parse_document};

#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

const YAML: &str = "# Two replicas\nreplicas:\n  - http://a:8000\n  - url: https://b\n    cache_tokens: 1000\n\npolicy: round-robin\n";

fn error(document: &str) -> String {
    Config::parse(document.as_bytes()).unwrap_err().to_string()
}

#[test]
fn replicas_alone_give_the_defaults() {
    let config = Config::parse(b"replicas: [http://a:8000]").unwrap();
    assert_eq!(
        (config.pools[0].policy.name(), config.max_body_bytes),
        ("eta", 32 << 20)
    );
}

#[test]
fn a_document_loads_the_same_however_it_was_saved() {
    let json = "{\n\t\"replicas\": [\"http:\\/\\/a:8000\", {\"url\": \"https://b\", \"cache_tokens\": 1000}],\n\t\"policy\":\"round-robin\"\n}";
    let expected = Config::parse(YAML.as_bytes()).unwrap();
    assert_eq!(expected.pools[0].replicas.len(), 2);
    for text in [YAML, json, &format!("\n{YAML}"), &format!("---\n{YAML}")] {
        let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect();
        for bytes in [
            text.into(),
            marked.clone().into_bytes(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            assert_eq!(Config::parse(&bytes).as_ref(), Ok(&expected), "{text}");
        }
    }
}

#[test]
fn envoys_struct_loads_like_its_text() {
    let value = |kind| prost_types::Value { kind: Some(kind) };
    let text = |text: &str| value(Kind::StringValue(text.into()));
    let second = BTreeMap::from([
        ("url".into(), text("https://b")),
        ("cache_tokens".into(), value(Kind::NumberValue(1000.0))),
    ]);
    let values = vec![
        text("http://a:8000"),
        value(Kind::StructValue(prost_types::Struct { fields: second })),
    ];
    let fields = [
        (
            "replicas".into(),
            value(Kind::ListValue(prost_types::ListValue { values })),
        ),
        ("policy".into(), text("round-robin")),
    ];
    let wire = prost_types::Struct {
        fields: fields.into(),
    }
    .encode_to_vec();
    assert_eq!(
        Config::parse(&wire).unwrap(),
        Config::parse(YAML.as_bytes()).unwrap()
    );
}

#[test]
fn a_replicas_own_settings_override_the_pools() {
    let document = "{replicas: [http://a, {url: http://b, cache_tokens: 5, api_key: {file: k}}], cache_tokens: 9, api_key: {env: K}}";
    let config = Config::parse(document.as_bytes()).unwrap();
    let settings = config.pools[0].replicas.iter().map(|replica| {
        let replica = config.pools[0].complete(replica.clone());
        (
            replica.cache_tokens.unwrap().get(),
            replica.api_key.clone().unwrap(),
        )
    });
    assert_eq!(
        settings.collect::<Vec<_>>(),
        [(9, Secret::Env("K".into())), (5, Secret::File("k".into()))]
    );
}

#[test]
fn errors_name_the_place_and_the_cure_in_one_line() {
    for (document, expected) in [
        ("", "replicas: none given"),
        ("replicas:", "replicas: none given"),
        ("{replicas: [http://a], envoy: []}", "envoy: must be a map"),
        ("- http://a", "must be a map"),
        ("replicas: [http://a", "not valid YAML or JSON"),
        ("replicas: [http://a]\nreplicas: [http://b]", "duplicate"),
        (
            "replica: [http://a]",
            "replica: unknown key `replica`; did you mean `replicas`?",
        ),
        (
            "replicas: [{url: http://a, cache_token: 1}]",
            "replicas[0].cache_token: unknown key `cache_token`; did you mean `cache_tokens`?",
        ),
        (
            "{replicas: [http://a], policy: round_robin}",
            "policy: unknown value `round_robin`; did you mean `round-robin`?",
        ),
        (
            "{replicas: [http://a], policy: best}",
            "use one of eta, power-of-two, least-request, round-robin",
        ),
        (
            "replicas: [http://a, 'HTTP://A:80/']",
            "replicas[1]: http://a:80 is listed twice",
        ),
        (
            "{replicas: [http://a], max_body_byte: 1}",
            "did you mean `max_body_bytes`?",
        ),
        (
            "{replicas: [http://a], policy_params: {depth: 1}}",
            "policy_params.depth: ",
        ),
        (
            "{replicas: [http://a], policy: prefix-aware, policy_params: {match_rate_threshold: 2}}",
            "policy_params.match_rate_threshold: must be from 0 to 1",
        ),
        (
            "replicas: [{url: http://a, id: x}, {url: http://b, id: x}]",
            "replicas[1]: the id `x` is listed twice",
        ),
        (
            "pools: [{replicas: [http://a]}]",
            "pools[0].name: give a name",
        ),
        ("pools: [{name: a}]", "pools[0].replicas: none given"),
        (
            "pools: [{name: a, discovery: api, polcy: eta}]",
            "pools[0].polcy: unknown key `polcy`; did you mean `policy`?",
        ),
        (
            "{discovery: api, pools: [{name: default, discovery: api}]}",
            "pools[0].name: `default` is the name of another pool",
        ),
        (
            "discovery: {dns: {url: 'http://a', interval: 0s}}",
            "discovery.dns.interval: must be between",
        ),
        (
            "discovery: {controler: {url: 'http://a'}}",
            "did you mean `controller`?",
        ),
        (
            "discovery: {controller: {url: 'a:1'}}",
            "discovery.controller.url: write it like",
        ),
        (
            "discovery: {kubernetes: {}}",
            "give either this or inference_pool",
        ),
        (
            "discovery: {kubernetes: {service: 'a,b=c'}}",
            "is not the name of a Kubernetes object",
        ),
        (
            "{discovery: api, autoscaling: {min_replicas: 5, max_replicas: 2}}",
            "autoscaling.max_replicas: must be at least",
        ),
        ("replicas: ['a:8000']", "start it with http://"),
        ("replicas: ['http://a:99999']", "port from 1 to 65535"),
        ("replicas: [http://a/chat]", "leave out the path"),
        ("{replicas: [http://a], cache_tokens: 0}", "cache_tokens: "),
        (
            "{replicas: [http://a], max_body_bytes: 2GiB}",
            "max_body_bytes: must be between",
        ),
        (
            "{replicas: [http://a], poll_interval: 1ms}",
            "poll_interval: must be between",
        ),
        (
            "{replicas: [http://a], allow_control_routes: [SEND /sleep]}",
            "\"SEND /sleep\" is not a route",
        ),
        (
            "{replicas: [http://a], envoy: {reentry_address: '0.0.0.0:1'}}",
            "must be a loopback address",
        ),
    ] {
        let error = error(document);
        assert!(
            error.contains(expected) && !error.contains('\n'),
            "{document}: {error}"
        );
    }
}

#[test]
fn a_secret_written_by_mistake_is_not_repeated() {
    for document in [
        "{replicas: [http://a], api_key: hunter2}",
        "replicas: ['http://me:hunter2@a']",
    ] {
        let error = error(document);
        assert!(
            error.contains("api_key") && !error.contains("hunter2"),
            "{error}"
        );
    }
}

#[test]
fn urls_are_normalised() {
    for (written, normal) in [
        ("http://GPU-1:8000/v1/", "http://gpu-1:8000"),
        ("https://gpu", "https://gpu:443"),
        ("http://[0:0::1]:8000", "http://[::1]:8000"),
        (" http://vllm_1 ", "http://vllm_1:80"),
    ] {
        assert_eq!(written.parse::<ReplicaUrl>().unwrap().to_string(), normal);
    }
}

#[test]
fn pools_inherit_the_top_levels_settings_but_not_its_replicas() {
    let document = "
        replicas: [http://a]
        models: [m]
        max_queued_requests: 7
        policy: kv-cost
        policy_params: {block_size: 32}
        pools: [{name: other, replicas: [http://b], policy: round-robin}]";
    let pools = Config::parse(document.as_bytes()).unwrap().pools;
    assert_eq!([&pools[0].name, &pools[1].name], ["default", "other"]);
    let other = &pools[1];
    assert_eq!(
        (other.admission.max_queued_requests, other.policy.name()),
        (7, "round-robin")
    );
    assert_eq!((other.replicas.len(), other.models.len()), (1, 0));
}

#[test]
fn live_settings_cannot_change_whom_the_proxy_trusts() {
    let pool = &Config::parse(b"discovery: api").unwrap().pools[0];
    for live in [
        "api_key: {file: /etc/passwd}",
        "trust_hints: true",
        "discovery: {file: f}",
        "replicas: [http://a]",
    ] {
        let error = pool
            .with_settings(&parse_document(live.as_bytes()).unwrap())
            .unwrap_err();
        assert!(
            error
                .to_string()
                .ends_with("only the document may set this"),
            "{error}"
        );
    }
}

fn targets(text: &str) -> Result<(Vec<String>, Vec<String>), String> {
    let (targets, skipped) = Targets::read(&parse_document(text.as_bytes()).unwrap())
        .map_err(|error| error.to_string())?;
    Ok((
        targets
            .replicas
            .iter()
            .map(|replica| replica.name())
            .collect(),
        skipped.iter().map(ToString::to_string).collect(),
    ))
}

#[test]
fn targets_may_be_a_map_a_list_or_lines() {
    for text in [
        "replicas: [http://a, {url: http://b}]",
        "- http://a\n- http://b",
        "\u{feff}# fleet\r\nhttp://a\r\n\r\nhttp://b\r\n",
    ] {
        assert_eq!(
            targets(text),
            Ok((vec!["a:80".into(), "b:80".into()], vec![])),
            "{text}"
        );
    }
    assert_eq!(targets("[]"), Ok((vec![], vec![])));
}

#[test]
fn an_invalid_target_is_named_and_skipped() {
    let text = "[{url: http://a, id: x}, 'b:1', {url: http://c, id: x}, {url: http://d, api_key: {env: K}}, 'https://10.0.0.1', 7, http://e]";
    let (kept, skipped) = targets(text).unwrap();
    assert_eq!(kept, ["x", "e:80"]);
    let causes = [
        "[1]: `b:1` is not",
        "[2]: the id `x` is listed twice",
        "[3].api_key",
        "[4].server_name",
        "[5]: invalid type",
    ];
    assert_eq!(skipped.len(), causes.len());
    for (error, cause) in skipped.iter().zip(causes) {
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_snapshot_that_names_no_good_target_is_no_empty_pool() {
    for text in ["", "replicas:", "replcas: []", "[nonsense]", "replicas: 3"] {
        assert!(targets(text).is_err(), "{text}");
    }
}

#[test]
fn cache_aware_is_not_the_policy_of_sglangs_released_router() {
    let document = b"{discovery: api, policy: cache-aware, policy_params: {cache_threshold: 0.3}}";
    let error = Config::parse(document).unwrap_err().to_string();
    assert!(error.contains("unknown key `cache_threshold`"), "{error}");
    let page = include_str!("../../../../docs/reference/policies.md");
    assert!(page.contains("SGLang's experimental `sgl-router`"));
}

#[test]
fn a_mistake_in_tenants_names_its_place_and_never_prints_a_key() {
    let hash = format!("sha256:{}", "ab".repeat(32));
    let twice = format!("tenants: {{a: {{keys: [{hash}]}}, b: {{keys: [{hash}]}}}}");
    for (settings, expected) in [
        (
            "tenants: {a: {keys: [sk-secret]}}",
            "tenants.a.keys: give a list of hashes",
        ),
        (
            "tenants: {a: {keys: sk-secret}}",
            "tenants.a.keys: give a list of hashes",
        ),
        (
            "tenants: {a: {tokens_per_day: 5M}}",
            "written in digits alone",
        ),
        (
            "tenants: {a: {share: 5000000000}}",
            "expected a smaller number",
        ),
        ("tenants: {a: {models: m}}", "expected a list"),
        ("tenants: {a: sk-secret}", "tenants.a: "),
        (
            "tenants: {a: {share: 0}}",
            "tenants.a.share: must be from 1",
        ),
        (
            "tenants: {a: {tokens_per_day: 0}}",
            "tenants.a.tokens_per_day: invalid value: integer `0`, expected a whole number above 0",
        ),
        (
            "tenants: {a: {models: ['*b']}}",
            "tenants.a.models: each must be a name",
        ),
        (
            "tenants: {a: {class: gold}}",
            "tenants.a.class: no policy file has",
        ),
        (
            "tenants: {a: {}}\ntenant_header: X-Api-Key",
            "tenant_header: must be the name",
        ),
        ("tenant_header: x-team", "tenant_header: "),
        (&twice, "tenants.b.keys: one of them is a key of `a` too"),
    ] {
        let error = error(&format!("replicas: [http://a]\n{settings}"));
        assert!(
            error.contains(expected) && !error.contains("sk-secret"),
            "{error}"
        );
    }
}

#[test]
fn a_list_whose_entries_are_commented_out_allows_nothing_and_says_so() {
    for (settings, warning) in [
        ("tenants:\n  # a: {}", "every request gets 401"),
        (
            "tenant_header: x-team\ntenants:\n  a:\n    models:\n      # - m",
            "lists no models",
        ),
    ] {
        let config = Config::parse(format!("replicas: [http://a]\n{settings}").as_bytes()).unwrap();
        assert!(config.warnings()[0].contains(warning), "{settings}");
        assert!(!config.tenants.unwrap().iter().any(|it| it.may_use("m")));
    }
}
