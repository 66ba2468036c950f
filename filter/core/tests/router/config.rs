//! Documents as people write and save them.

use std::collections::BTreeMap;

use prost::Message;
use prost_types::value::Kind;
use warmpath_core::config::{Config, ReplicaUrl, Secret};
use warmpath_core::policy::PolicyName;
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
        (config.pools[0].policy, config.max_body_bytes),
        (PolicyName::Eta, 32 << 20)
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
            "{replicas: [http://a], allow_control_routes: [/slep]}",
            "\"/slep\" is not a control route",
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
