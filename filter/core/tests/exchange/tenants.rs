//! Who may send what, and which key the engines see.

use serde_json::{Value, json};
use warmpath_core::exchange::StreamId;
use warmpath_core::model::KeyHash;
use warmpath_core::model::messages::{Balance, QuotaResponse, RateLimits, ToFilterKind};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::envoy::{COMPLETIONS, Envoy, Pairs, STREAMED, UNSTREAMED};

const KEY: (&str, &str) = ("authorization", "Bearer team-key");
const ENGINE_KEY: &str = "Bearer engine-key";

/// The tenant `team` with these settings, before two replicas of `m` and `secret`.
fn start(mut team: Value, mut settings: Value) -> Envoy {
    team["keys"] = json!([KeyHash::of(b"team-key").to_string()]);
    settings["tenants"] = json!({"team": team, "other": null});
    let mut envoy = Envoy::new(settings, 2);
    envoy.publish(|members| {
        for member in members {
            member.models.push("secret".into());
            member.authorization = Some(ENGINE_KEY.into());
        }
    });
    envoy
}

/// The values of the headers in which the replica could find a key.
fn keys(envoy: &Envoy, id: StreamId) -> Vec<String> {
    assert!(envoy.destination(id).is_some(), "it was not sent");
    let headers = envoy.request(id).headers.into_iter();
    let keys = headers.filter(|(name, _)| name == "authorization" || name.ends_with("api-key"));
    keys.map(|(_, value)| value).collect()
}

#[test]
fn a_key_counts_in_any_of_its_headers_and_the_engine_sees_only_its_own() {
    let mut envoy = start(json!({}), json!({}));
    let placeholder = ("authorization", "Bearer none");
    let accepted: [Pairs; 4] = [
        &[KEY],
        &[("authorization", "bearer  team-key")],
        &[("api-key", "team-key")],
        &[placeholder, ("x-api-key", "team-key")],
    ];
    for headers in accepted {
        let id = envoy.post(COMPLETIONS, headers, STREAMED);
        assert_eq!(keys(&envoy, id), [ENGINE_KEY]);
    }
    let hash = KeyHash::of(b"team-key").to_string();
    let refused: [Pairs; 5] = [
        &[],
        &[placeholder],
        &[("authorization", ENGINE_KEY)],
        &[("x-api-key", &hash)],
        &[
            ("x-team", "team"),
            ("x-warmpath-batch", "9;%3Atenant=team/1"),
        ],
    ];
    for headers in refused {
        let id = envoy.post(COMPLETIONS, headers, STREAMED);
        assert_eq!(envoy.refusal(id), (401, "invalid_api_key".into()));
    }
}

#[test]
fn only_health_checks_need_no_key_and_they_get_none() {
    let mut envoy = start(json!({}), json!({}));
    for (method, path) in [
        ("GET", "/health"),
        ("OPTIONS", COMPLETIONS),
        ("HEAD", "/v1/models"),
    ] {
        let id = envoy.open(method, path, &[("x-api-key", "mistyped")], false);
        assert_eq!(keys(&envoy, id), [""; 0]);
    }
    for path in [
        "/v1/models",
        "/api/tags",
        "/v1/responses/resp_1",
        "/v1/realtime",
    ] {
        let id = envoy.open("GET", path, &[], false);
        assert_eq!(envoy.refusal(id).0, 401, "{path}");
    }
}

#[test]
fn a_trusted_header_names_the_tenant_and_overrules_the_key() {
    let mut envoy = start(json!({}), json!({"tenant_header": "X-Team"}));
    for headers in [
        &[("x-team", "other"), KEY][..],
        &[KEY],
        &[("x-team", "nobody"), KEY],
    ] {
        let id = envoy.post(COMPLETIONS, headers, STREAMED);
        envoy.leave(id);
    }
    let ended = envoy.ended();
    let found = ended.iter().map(|it| (it.tenant(), it.refusal()));
    let expected = [("other", ""), ("team", ""), ("", "invalid_api_key")];
    assert_eq!(Vec::from_iter(found), expected);
}

#[test]
fn a_retry_keeps_its_tenant_and_the_engines_key() {
    let start = || {
        start(
            json!({"models": ["coder"]}),
            json!({"aliases": {"coder": "m"}}),
        )
    };
    let mut envoy = start();
    let first = envoy.post(COMPLETIONS, &[KEY], STREAMED.replace("\"m\"", "\"coder\""));
    let again = envoy.reenter(first);
    assert_eq!(keys(&envoy, again), [ENGINE_KEY]);
    envoy.complete(again);
    envoy.pass_back(again, first);
    let [record] = envoy.ended().try_into().unwrap();
    assert_eq!((record.tenant(), record.model()), ("team", "coder"));

    let mut envoy = start();
    envoy.host.has_relay.set(true);
    envoy.post(COMPLETIONS, &[KEY], STREAMED.replace("\"m\"", "\"coder\""));
    envoy.reply(envoy.legs[0], 503, "{}");
    assert_eq!(keys(&envoy, envoy.legs[1]), [ENGINE_KEY]);
}

#[test]
fn a_tenant_reaches_and_sees_only_its_models_however_it_names_another() {
    let aliases = json!({"aliases": {"mini": "secret", "hidden": "m"}});
    let mut envoy = start(json!({"models": ["m*"]}), aliases);
    let form = "--b\r\ncontent-disposition: form-data; name=\"model\"\r\n\r\nsecret\r\n--b--\r\n";
    let is_form = ("content-type", "multipart/form-data; boundary=b");
    let multiplexed = ("serve_multiplexed_model_id", "secret");
    for (path, header, body, status) in [
        (COMPLETIONS, KEY, UNSTREAMED, None),
        (COMPLETIONS, KEY, r#"{"model": "mini"}"#, None),
        (COMPLETIONS, KEY, r#"{"model": "secret"}"#, Some(404)),
        (COMPLETIONS, KEY, r#"{"model": "hidden"}"#, Some(404)),
        (
            COMPLETIONS,
            KEY,
            r#"{"model": "m", "model": "secret"}"#,
            Some(404),
        ),
        (
            "/v1/completions?model=m",
            KEY,
            r#"{"model": "secret"}"#,
            Some(404),
        ),
        (
            "/v1/completions?model=m",
            KEY,
            r#"{"prompt": "a"}"#,
            Some(400),
        ),
        ("/v1/audio/transcriptions", is_form, form, Some(404)),
        (COMPLETIONS, KEY, r#"{"prompt": "a"}"#, Some(400)),
        (
            COMPLETIONS,
            KEY,
            r#"{"model": "m", "lora_path": "secret"}"#,
            Some(400),
        ),
        (COMPLETIONS, multiplexed, UNSTREAMED, Some(400)),
    ] {
        let id = envoy.post(path, &[KEY, header], body);
        assert_eq!(envoy.status(id), status, "{path} {body}");
    }
    let id = envoy.open("GET", "/v1/models", &[KEY], false);
    let list: Value = serde_json::from_str(envoy.stream(id).reply.text()).unwrap();
    assert_eq!(list["data"], json!([{"id": "m"}, {"id": "mini"}]));
    assert_eq!(envoy.calls().len(), 0, "an engine was asked about the key");
}

#[test]
fn a_waiters_ticket_has_its_tenants_priority_share_and_class_whatever_it_asks_for() {
    let classes = ["a", "b"].map(|name| json!({"name": name, "quantum": 1}));
    let settings = json!({
        "max_ongoing_requests": 1,
        "trust_hints": true,
        "policy_config": {"default_policy_class": "a", "policy_classes": classes},
    });
    let mut envoy = start(json!({"priority": -2, "share": 3, "class": "b"}), settings);
    for name in ["1", "2", "3", "4"] {
        let hints = [
            KEY,
            ("x-dynamo-meta-policy-class", "a"),
            ("x-llm-d-inference-fairness-id", name),
        ];
        envoy.post(COMPLETIONS, &hints, STREAMED);
    }
    let tickets = envoy.reports.iter().flat_map(|it| &it.queue.tickets);
    let [one, other] = Vec::from_iter(tickets).try_into().unwrap();
    assert_eq!(
        (one.strict_priority, one.share, one.class_hint()),
        (-2, 3, "b")
    );
    assert_eq!(one.tenant, other.tenant);
}

#[test]
fn a_reply_says_what_is_left_of_the_quotas() {
    let mut envoy = start(json!({"requests_per_minute": 9}), json!({}));
    for (reset_millis, reset) in [
        (0, "0s"),
        (20, "20ms"),
        (59_001, "1m0s"),
        (3_723_000, "1h2m3s"),
    ] {
        let id = envoy.post(COMPLETIONS, &[KEY], STREAMED);
        let (limit, remaining) = (9, 8);
        let requests = Some(Balance {
            limit,
            remaining,
            reset_millis,
        });
        envoy.tell(ToFilterKind::QuotaResponse(QuotaResponse {
            pool: "default".into(),
            request: id,
            rate_limits: Some(Box::new(RateLimits {
                requests,
                tokens: None,
            })),
            ..QuotaResponse::default()
        }));
        envoy.complete(id);
        let reply = envoy.stream(id).reply;
        let header = |name| reply.header(&format!("x-ratelimit-{name}-requests"));
        assert_eq!(
            ["limit", "remaining", "reset"].map(header),
            ["9", "8", reset].map(Some)
        );
        assert_eq!(reply.header("x-ratelimit-limit-tokens"), None);
    }
}
